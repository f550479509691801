"""A transformer in replicas of two FSDP2 workers, which learns to reverse a sequence.

    elastic-comm run -n 4 examples/sharded_replicas.py --checkpoint-dir checkpoints
    elastic-comm export checkpoints reverser.safetensors

Kill a worker. The other replica trains on, and the broken one returns with the replacement.
"""

import argparse
import os

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from elastic_comm.torch import Replicas

SYMBOLS, LENGTH, WIDTH = 10, 8, 32


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layers = [nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True) for _ in range(2)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, SYMBOLS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.symbols(x) + self.places.weight)).transpose(1, 2)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--checkpoint-dir")
arguments = parser.parse_args()
print(f"pid {os.getpid()}")

with Replicas(fsdp=2) as replicas:
    torch.manual_seed(0)
    sequences = torch.randint(SYMBOLS, (4096, LENGTH))
    data = TensorDataset(sequences, sequences.flip(1))
    model = Reverser()
    for module in (*model.layers, model):
        fully_shard(module, mesh=replicas.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    options = {"epochs": arguments.epochs, "checkpoint_dir": arguments.checkpoint_dir}
    for step in replicas.steps(model, optimizer, data, batch_size=64, **options):
        with step:
            for x, y in step.batches():
                x, y = x.to(replicas.device), y.to(replicas.device)
                step.backward(nn.functional.cross_entropy(model(x), y))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step.committed:
            optimizer.step()
            if step.ends_epoch and replicas.index == replicas.position == 0:
                print(f"epoch {step.epoch}: loss {step.loss:.4f}, {replicas.count} replicas")
