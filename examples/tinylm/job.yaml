# meshctl run -f examples/tinylm/job.yaml
command: torchrun train.py --steps 200
gpu: any
needs:
  vram: 8GB
  ram: 1GB
dir: .
budget: 1.00
timeout: 8h
