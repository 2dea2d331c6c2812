"""Train the model, or fine-tune it with --base. It runs alone, or under torchrun on any number of hosts."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from model import Model, batch, corpus
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--data", help="a text file")
parser.add_argument("--base", help="weights to start from")
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--pause", type=float, default=0, help="seconds a step, to stand for a large model")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
checkpoint = Path(os.environ.get("MESH_CHECKPOINT", ".")) / "state.pt"
output = Path(os.environ.get("MESH_OUTPUT", "."))

torch.manual_seed(0)
text, model, done = corpus(args.data), Model(args.width).to(device), 0
optimiser = torch.optim.Adam(model.parameters(), args.lr)
if checkpoint.exists():
    weights, moments, done = torch.load(checkpoint, map_location=device)
    model.load_state_dict(weights)
    optimiser.load_state_dict(moments)
elif args.base:
    model.load_state_dict(torch.load(args.base, map_location=device))
trained = model
if ranks > 1:
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    trained = DistributedDataParallel(model)
print(f"rank {rank} of {ranks} starts at step {done}")

for step in range(done + 1, args.steps + 1):
    windows = batch(text, 16, seed=step * ranks + rank).to(device)
    loss = torch.nn.functional.cross_entropy(trained(windows[:-1])[0].flatten(0, 1), windows[1:].flatten())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    time.sleep(args.pause)
    if rank == 0 and step % args.save_every == 0:
        torch.save(
            (model.state_dict(), optimiser.state_dict(), step), partial := checkpoint.with_suffix(".part")
        )
        partial.replace(checkpoint)
        print(f"step {step}/{args.steps}: loss {loss.item():.3f}")

if rank == 0:
    torch.save(model.state_dict(), output / "model.pt")
    final = model.loss(batch(text, 256, seed=0).to(device)).item()
    (output / "metrics.json").write_text(json.dumps({"loss": final}))
if ranks > 1:
    dist.destroy_process_group()
