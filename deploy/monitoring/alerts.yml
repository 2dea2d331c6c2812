groups:
  - name: meshpeer
    rules:
      - alert: AgentDown
        expr: up{job="meshpeer-agent"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The agent is down. Hosts hold its unpaid jobs for as little as 5 minutes."
      - alert: HostDown
        expr: up{job="meshpeer-hosts"} == 0 and on () up{job="meshpeer-agent"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Host {{ $labels.instance }} does not answer."
      - alert: GpuFailed
        expr: meshpeer_gpu_failed == 1
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} has failed, and is not offered."
      - alert: GpuHot
        expr: meshpeer_gpu_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is at {{ $value }} C."
      - alert: GpuThrottled
        expr: meshpeer_gpu_throttled == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is held back by heat or power."
      - alert: CannotClaim
        expr: meshpeer_chain_warnings > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Host {{ $labels.instance }} is short of gas or cannot reach the chain. See meshpeer status."
      - alert: DiskLow
        expr: meshpeer_disk_free_bytes < 20e9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Host {{ $labels.instance }} has under 20 GB of disk left."
      - alert: HostIsolated
        expr: meshpeer_providers_known{job="meshpeer-hosts"} <= 1 and max_over_time(meshpeer_providers_known[1d]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Host {{ $labels.instance }} no longer sees other hosts."
      - alert: JobPaused
        expr: meshpeer_jobs{state="paused"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A job is paused, and its host may stop it within minutes. See meshctl ps."
      - alert: JobsWaiting
        expr: meshpeer_jobs{state="queued"} > 0 and ignoring (state) meshpeer_jobs{state="running"} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Jobs are queued, and none runs."
