global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: meshpeer-agent
    authorization: {credentials_file: token}
    static_configs:
      - targets: ["127.0.0.1:4803"]
  # The agent lists the hosts that have its operator key, and fetches their metrics over the mesh.
  - job_name: meshpeer-hosts
    authorization: {credentials_file: token}
    http_sd_configs:
      - url: http://127.0.0.1:4803/v1/discovery
        refresh_interval: 15s
        authorization: {type: Bearer, credentials_file: token}  # Prometheus 2.42 has no default type here
