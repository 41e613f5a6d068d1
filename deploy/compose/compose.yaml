# decisiond on port 8080 and Grafana on 3000, both on loopback. Set the three variables below, then:
#   docker compose -f deploy/compose/compose.yaml up --build
name: decisiond

services:
  decisiond:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [serve, --config, /etc/decisiond/demo.yaml, --host, 0.0.0.0]
    environment:
      DECISIOND_API_KEY: ${DECISIOND_API_KEY:?choose a key for callers}
      DECISIOND_METRICS_KEY: ${DECISIOND_METRICS_KEY:?choose a key for Prometheus}
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      - ../../config:/etc/decisiond:ro
      - cache:/cache
    # A request may take 120 s.
    stop_grace_period: 135s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [metrics_key]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../grafana/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/decisiond.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/decisiond.yaml:ro
      - ../../grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

secrets:
  metrics_key: {environment: DECISIOND_METRICS_KEY}

volumes:
  cache:
  prometheus:
