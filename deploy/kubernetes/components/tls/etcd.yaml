apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shoal-etcd
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - {name: ETCD_LISTEN_CLIENT_URLS, value: "https://0.0.0.0:2379"}
            - {name: ETCD_ADVERTISE_CLIENT_URLS, value: "https://shoal-etcd:2379"}
            - {name: ETCD_CLIENT_CERT_AUTH, value: "true"}
            - {name: ETCD_TRUSTED_CA_FILE, value: /etc/shoal/tls/ca.crt}
            - {name: ETCD_CERT_FILE, value: /etc/shoal/tls/tls.crt}
            - {name: ETCD_KEY_FILE, value: /etc/shoal/tls/tls.key}
