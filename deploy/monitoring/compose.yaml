# Prometheus and Grafana, beside a meshpeer agent on a Linux machine. Steps: docs/monitoring.md
# Both share the machine's network, to reach the agent on loopback, and listen on loopback alone.
name: meshpeer-monitoring
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./token:/etc/prometheus/token:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/meshpeer.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/meshpeer.yml:ro
      - ./grafana/dashboards:/etc/meshpeer-dashboards:ro
      - grafana:/var/lib/grafana
volumes:
  prometheus:
  grafana:
