"""One GPU worker under `Elastic` against a plain loop, with steps of about 100 ms.

The model has the shape of GPT-2's smallest, under bf16 autocast, with clipping and fused AdamW. The
loops take turns. It takes about 20 s, and exits with status 1 if it misses its target.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import elastic_comm as ec
from elastic_comm.torch import Elastic

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
import gpt

TARGET = 1.02
STEP_SECONDS = 0.1


def loss_of(model, x, y):
    device = model.positions.device
    x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
    with torch.autocast(device.type, torch.bfloat16):
        return torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())


def update(model, optimizer):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def plain_steps(model, optimizer, dataset, samples, micro_batches):
    loader = DataLoader(dataset, samples, True, drop_last=True, pin_memory=model.positions.is_cuda)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    while True:
        optimizer.zero_grad()
        for _ in range(micro_batches):
            (loss_of(model, *next(batches)) / micro_batches).backward()
        update(model, optimizer)
        yield


def elastic_steps(model, optimizer, dataset, samples, micro_batches, comm, exact):
    for step in Elastic(model, optimizer, comm=comm, exact=exact).steps(
        dataset,
        samples * micro_batches,
        samples,
        max_steps=10**9,
        drop_last=True,
        pin_memory=model.positions.is_cuda,
    ):
        with step:
            for x, y in step.batches():
                step.backward(loss_of(model, x, y))
        assert step.committed
        update(model, optimizer)
        yield


def seconds_a_step(steps, count, device):
    """The first step is not timed, but keeps the GPU busy while the next is queued."""
    next(steps)
    if device == "cpu":
        start = time.perf_counter()
        list(itertools.islice(steps, count))
        return (time.perf_counter() - start) / count
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    list(itertools.islice(steps, count))
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a dry run"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="timed in each turn")
    options = parser.parse_args()
    device, gpt.HEAD_WIDTH = options.device, 64
    context, width, layers = (1024, 768, 12) if device == "cuda" else (16, 64, 1)
    with torch.device(device):
        model = gpt.GPT(context, width, layers)
    tokens = torch.randint(256, (1024, context + 1))
    dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    probe = plain_steps(model, optimizer, dataset, 16, 1)
    next(probe)
    samples = min(2 * max(round(8 * STEP_SECONDS / seconds_a_step(probe, 3, device)), 1), 128)
    missed = False
    with ec.init(device=device) as comm:
        for micro_batches, exact in ((1, False), (2, False), (2, True)):
            twin = copy.deepcopy(model)
            twins_optimizer = torch.optim.AdamW(twin.parameters(), lr=1e-5, fused=True)
            cut = dataset, samples // micro_batches, micro_batches
            plain = plain_steps(model, optimizer, *cut)
            elastic = elastic_steps(twin, twins_optimizer, *cut, comm, exact)
            times = {plain: [], elastic: []}
            for number in range(options.rounds):
                for loop in list(times)[:: 1 if number % 2 else -1]:
                    times[loop].append(seconds_a_step(loop, options.steps, device))
            elastic.close()
            ratios = [a / b for a, b in zip(times[elastic], times[plain], strict=True)]
            ratio = statistics.median(ratios)
            verdict = (
                "no target" if exact else f"<= {TARGET}: {'MISSED' if ratio > TARGET else 'met'}"
            )
            missed |= "MISSED" in verdict
            print(
                f"{micro_batches} x {samples // micro_batches} samples, exact={exact}: plain "
                f"{1e3 * statistics.median(times[plain]):.1f} ms, Elastic / plain {ratio:.3f} "
                f"({min(ratios):.3f} to {max(ratios):.3f}), {verdict}",
                flush=True,
            )
    sys.exit(missed and device == "cuda")


if __name__ == "__main__":
    main()
