# The demo, Prometheus and Grafana: run `docker compose up` here, then open http://127.0.0.1:3000
name: obsrt

services:
  demo:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    ports: ["127.0.0.1:${DEMO_PORT:-9495}:9494"]  # 9494 stays free for a program on the host
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9494/metrics')"]
      interval: 5s
      start_period: 60s

  prometheus:
    image: prom/prometheus:v2.53.0
    command:
      - --config.file=/etc/obsrt/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    volumes:
      - ./prometheus:/etc/obsrt/prometheus:ro
      - ./rules.yml:/etc/obsrt/rules.yml:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 30s

  grafana:
    image: grafana/grafana:10.4.19
    # Anyone on this machine may look. The admin's password is yours if you set one, else random.
    entrypoint:
      - sh
      - -c
      - |
        export GF_SECURITY_ADMIN_PASSWORD="$${GRAFANA_ADMIN_PASSWORD:-$$(head -c 24 /dev/urandom | base64)}"
        exec /run.sh
    environment:
      GRAFANA_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:-}
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/obsrt/dashboards/overview.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../dashboards:/etc/obsrt/dashboards:ro
    depends_on:
      prometheus:
        condition: service_healthy
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 60s

volumes:
  prometheus:
