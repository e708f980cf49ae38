# docker compose -f deploy/compose.yaml up
# docs/deployment.md explains the variables.
name: shoal

# No `image`: services that build one tag at the same time collide. They share every layer.
x-container: &container
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      TORCH: ${TORCH:-cpu}
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-settings: &settings
  SHOAL_ETCD: http://etcd:2379
  # A script of your own gets another name, so that it does not meet the demo's checkpoints.
  SHOAL_JOB: ${SHOAL_JOB:-${SHOAL_SCRIPT:+my-}job}
  SHOAL_DIR: /shoal/${SHOAL_JOB:-${SHOAL_SCRIPT:+my-}job}
  SHOAL_PSERVERS: ${SHOAL_PSERVERS:-2}
  SHOAL_TOKEN_FILE: /etc/shoal/token/token

x-role: &role
  <<: *container
  environment: *settings
  working_dir: /app
  volumes:
    - jobs:/shoal
    - token:/etc/shoal/token:ro
    - {type: bind, source: "${PWD:-..}", target: /app, read_only: true}
  # Not on one another: an ended job goes on only if its roles start together.
  depends_on:
    etcd: {condition: service_healthy}
    token: {condition: service_completed_successfully}
  # Bounded, because every role of a failed job exits with 1.
  restart: on-failure:5
  # A leaving shard waits up to 25 s for its checkpoint.
  stop_grace_period: 40s

x-server: &server
  <<: *role
  environment:
    <<: *settings
    SHOAL_LISTEN: 0.0.0.0:7070
    SHOAL_TCP_PORT: 7071
    SHOAL_METRICS: 0.0.0.0:9090
  healthcheck:
    test: [CMD, shoal, health]
    interval: 15s
    timeout: 10s
    start_period: 2m

services:
  token:
    <<: *container
    command:
      - sh
      - -c
      - >-
        umask 077 && cd /etc/shoal/token &&
        if [ ! -s token ]; then python -c 'import secrets; print(secrets.token_hex(32))' > token; fi
    volumes: ["token:/etc/shoal/token"]
    network_mode: none

  etcd:
    <<: *container
    command: [etcd]
    environment:
      ETCD_DATA_DIR: /var/lib/etcd/data
      ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd:2379
      ETCD_AUTO_COMPACTION_MODE: periodic
      ETCD_AUTO_COMPACTION_RETENTION: 1h
      ETCD_LOGGER: zap
      ETCD_LOG_LEVEL: error
    volumes: ["etcd:/var/lib/etcd"]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 2s
      timeout: 10s
      start_period: 30s
    restart: on-failure

  master:
    <<: *server
    command: [shoal, master]

  pserver:
    <<: *server
    command: [shoal, pserver]
    deploy:
      replicas: ${SHOAL_PSERVERS:-2}

  trainer:
    <<: *role
    environment:
      <<: *settings
      # Or each trainer would start a thread for every core of the one machine.
      SHOAL_THREADS: ${SHOAL_THREADS:-1}
    command: shoal trainer ${SHOAL_SCRIPT:-/opt/shoal/examples/digits.py --data /shoal/digits}
    deploy:
      replicas: 2

  # docker compose run --rm console shoal status
  console:
    <<: *role
    command: [shoal, status]
    profiles: [console]
    restart: "no"

volumes:
  etcd:
  jobs:
  token:
