"""Trains a small GPT on the bytes of a text file. Kill or add workers while it runs.

    python examples/gpt.py input.txt
    elastic-comm run -n 4 examples/gpt.py input.txt --exact --checkpoint-dir checkpoints

With --exact both end with the same weights, whatever happened to the workers.
"""

import argparse
import hashlib
import math
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import elastic_comm as ec
from elastic_comm.torch import Elastic

VOCABULARY = 256
HEAD_WIDTH = 16


class Text(torch.utils.data.Dataset):
    """Windows of the file, each with the byte that follows each of its bytes."""

    def __init__(self, path, context):
        self.bytes, self.context = np.memmap(path, np.uint8, "r"), context

    def __len__(self):
        return (len(self.bytes) - 1) // self.context

    def __getitem__(self, index):
        window = self.bytes[index * self.context : (index + 1) * self.context + 1]
        tokens = torch.from_numpy(window.astype(np.int64))
        return tokens[:-1], tokens[1:]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        query, key, value = self.attend(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self, context, width, layers, dropout=0.1):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(
            nn.Dropout(dropout),
            *(Block(width, dropout) for _ in range(layers)),
            nn.LayerNorm(width),
        )
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


def warm_up_and_decay(steps):
    return lambda step: min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(comm, device, options):
    torch.manual_seed(0)
    model = GPT(options.context, options.width, options.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay(options.steps))
    elastic = Elastic(
        model,
        optimizer,
        state={"scheduler": scheduler},
        comm=comm,
        exact=options.exact,
        checkpoint_dir=options.checkpoint_dir,
    )
    for step in elastic.steps(
        Text(options.text, options.context),
        options.batch_size,
        options.micro_batch_size,
        max_steps=options.steps,
        num_workers=options.loaders,
    ):
        with step:
            for x, y in step.batches():
                logits = model(x.to(device))
                loss = functional.cross_entropy(logits.flatten(0, 1), y.to(device).flatten())
                step.backward(loss)
        if step.committed:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if comm.rank == 0 and step.index % options.log_every == 0:
                print(f"step {step.index}: loss {step.loss:.3f} on {comm.size} workers")
    return model


@torch.no_grad()
def continue_text(model, device, context, length=200):
    model.eval()
    tokens = torch.tensor([[ord("\n")]], device=device)
    for _ in range(length):
        chances = model(tokens[:, -context:])[:, -1].softmax(-1).cpu()
        tokens = torch.cat([tokens, torch.multinomial(chances, 1).to(device)], 1)
    return bytes(tokens[0, 1:].tolist()).decode(errors="replace")


def fingerprint(model):
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    return hashlib.sha256(weights.cpu().numpy()).hexdigest()[:16]


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--output", type=Path, help="where to save the weights")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--loaders", type=int, default=1, help="processes that load data ahead")
    parser.add_argument("--log-every", type=int, default=10)
    options = parser.parse_args(arguments)
    if not options.text.is_file() or options.text.stat().st_size <= options.context:
        parser.error(f"{options.text} must be a file of more than {options.context} bytes")
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    return options


def main():
    options = parse()
    if options.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.set_num_threads(1)  # Sums on the CPU depend on the number of threads.
    with ec.init(device=options.device) as comm:
        print(f"pid {os.getpid()}")
        device = torch.device("cpu")
        if options.device == "cuda":
            device = torch.device("cuda", comm.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
        model = train(comm, device, options)
        print(f"weights {fingerprint(model)}")
        if comm.rank == 0:
            if options.output:
                torch.save(model.state_dict(), options.output)
            print(ascii(continue_text(model, device, options.context)))


if __name__ == "__main__":
    main()
