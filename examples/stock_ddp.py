"""An ordinary DDP script. The name of the backend is all that it knows of elastic-comm.

    elastic-comm run --nproc-per-node 2 examples/stock_ddp.py --checkpoint model.pt
    torchrun --nproc-per-node 2 examples/stock_ddp.py --checkpoint model.pt

When a worker dies, the others raise and name it, and all start again from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--backend", default="elastic")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--checkpoint", type=Path)
arguments = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group(arguments.backend)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has pid {os.getpid()}", flush=True)

torch.manual_seed(0)
inputs = torch.randn(2048, 16)
data = TensorDataset(inputs, (inputs[:, :4] > 0).sum(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=64, sampler=sampler)

network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 5)).to(device)
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
first_epoch = 0
if arguments.checkpoint and arguments.checkpoint.exists():
    saved = torch.load(arguments.checkpoint, map_location=device)
    network.load_state_dict(saved["network"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epoch"] + 1
model = DistributedDataParallel(network)

for epoch in range(first_epoch, arguments.epochs):
    sampler.set_epoch(epoch)
    mean_loss = torch.zeros((), device=device)
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        mean_loss += loss.detach() / len(loader) / dist.get_world_size()
    dist.all_reduce(mean_loss)
    if dist.get_rank() == 0:
        if arguments.checkpoint:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            partial = arguments.checkpoint.with_suffix(".partial")
            torch.save({**state, "epoch": epoch}, partial)
            partial.replace(arguments.checkpoint)
        print(f"epoch {epoch}: loss {mean_loss:.6f}", flush=True)

dist.destroy_process_group()
