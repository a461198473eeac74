# One machine, with Prometheus and Grafana. Run `deploy/make-secrets deploy/secrets` first.
name: embedserve

services:
  embedserve:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [TORCH_INDEX]
    environment:
      EMBEDSERVE_SHARDS: 2
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:50051:50051
      - ${PUBLISH_ON:-127.0.0.1}:9500-9501:9500-9501 # one for each shard
      - ${PUBLISH_ON:-127.0.0.1}:9600-9601:9600-9601 # and each shard's stream port
    secrets:
      - { source: certificate, target: /etc/embedserve/secrets/tls.crt }
      - { source: key, target: /etc/embedserve/secrets/tls.key }
      - { source: tokens, target: /etc/embedserve/secrets/tokens }
    volumes: [data:/var/lib/embedserve]
    tmpfs: [/tmp]
    shm_size: 512m # Ray's object store
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    init: true
    stop_grace_period: 90s # 10 s to drain and up to 60 s to flush
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/embedserve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: [127.0.0.1:3000:3000]
    secrets: [grafana-password]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/embedserve.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/embedserve.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/embedserve.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  certificate: { file: secrets/tls.crt }
  key: { file: secrets/tls.key }
  tokens: { file: secrets/tokens }
  grafana-password: { file: secrets/grafana-password }

volumes:
  data:
  prometheus:
  grafana:
