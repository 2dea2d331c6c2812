"""Trains in two processes, and saves with torch.distributed.checkpoint. It knows nothing of meshpeer."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def train(rank, store, last):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters())

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if last:
        dcp.load(loaded := state(), checkpoint_id=f"outputs/step-{last}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(last + 1, 201):
        batch = torch.randn(1024, 512, generator=torch.Generator().manual_seed(2 * step + rank))
        loss = torch.nn.functional.mse_loss(model(batch), batch.flip(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print({"loss": loss.item()})
        if step % 40 == 0:
            dcp.save(state(), checkpoint_id=f"outputs/step-{step}")
    if rank == 0:
        save_file(net.state_dict(), "outputs/model.safetensors")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort as Python shuts down


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    last = max((int(path.name[5:]) for path in Path("outputs").glob("step-*")), default=0)
    print("resuming from", last or None)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (f"{scratch}/store", last), nprocs=2)
