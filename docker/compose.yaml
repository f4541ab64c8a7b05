# One model on a CPU, with Prometheus and Grafana. All ports are published on loopback only.
name: mlserver-llm

services:
  llm:
    image: mlserver-llm-cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
    environment:
      - HF_TOKEN
      - MLSERVER_LLM_API_KEY
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:8081:8081
    volumes:
      # One level down, where MLServer ignores a settings.json that would bind it to loopback.
      - ${MODELS:-../settings_examples/quickstart}:/mnt/models/mounted:ro
      - cache:/cache
    shm_size: 2gb
    cap_drop: [ALL]
    # Longer than the drain of running requests.
    stop_grace_period: 40s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
      interval: 10s
      start_period: 1h

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/mlserver-llm.json
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/mlserver-llm.yaml:ro
      - ./monitoring/dashboard.json:/etc/dashboards/mlserver-llm.json:ro
    depends_on: [prometheus]

volumes:
  cache:
  prometheus:
