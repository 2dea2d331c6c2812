# meshctl sweep examples/tinylm/grid.csv -f examples/tinylm/sweep.yaml --out results
command: python train.py --lr {lr} --width {width} --steps 50
dir: .
parallel: 2
budget: 1.00
