rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="meshpeer-agent", instance="a"}', values: "1x20 0x20"}
      - {series: 'up{job="meshpeer-hosts", instance="h"}', values: "1x5 0x35"}
      - {series: 'meshpeer_gpu_temperature_celsius{instance="h", gpu="0"}', values: "90x40"}
      - {series: 'meshpeer_jobs{instance="a", state="queued"}', values: "2x40"}
      - {series: 'meshpeer_jobs{instance="a", state="running"}', values: "0x40"}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="HostDown"}', value: 1}
          - {labels: '{alertname="GpuHot"}', value: 1}
      # With the agent down, its hosts cannot be scraped, and that is not their fault.
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="AgentDown"}', value: 1}
          - {labels: '{alertname="GpuHot"}', value: 1}
          - {labels: '{alertname="JobsWaiting"}', value: 1}
