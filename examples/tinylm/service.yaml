# meshctl run -f examples/tinylm/service.yaml
command: python serve.py
dir: .
port: 8000
ready: /v1/models
replicas: 1-3
budget: 1.00
