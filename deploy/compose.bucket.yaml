# docker compose -f deploy/compose.yaml -f deploy/compose.bucket.yaml up
# The job's folder is in a bucket of a SeaweedFS service, and the roles share no volume for it.

# They are no secret: the service publishes no port.
x-credentials: &credentials
  AWS_ACCESS_KEY_ID: shoal
  AWS_SECRET_ACCESS_KEY: shoal

x-role: &role
  environment:
    <<: *credentials
    AWS_ENDPOINT_URL: http://bucket:8333
    SHOAL_DIR: s3://shoal/${SHOAL_JOB:-${SHOAL_SCRIPT:+my-}job}
  volumes: !override
    - token:/etc/shoal/token:ro
    - {type: bind, source: "${PWD:-..}", target: /app, read_only: true}
  depends_on:
    bucket: {condition: service_healthy}

services:
  # It makes the bucket at the first put.
  bucket:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir
      - /data
      - -s3
      - -ip.bind=0.0.0.0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment: *credentials
    tmpfs: ["/tmp:mode=1777"]
    volumes: ["bucket:/data"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      start_period: 1m
    restart: on-failure

  master: *role
  pserver: *role
  console: *role
  trainer:
    <<: *role
    command: shoal trainer ${SHOAL_SCRIPT:-/opt/shoal/examples/digits.py --data s3://shoal/digits}

volumes:
  bucket:
