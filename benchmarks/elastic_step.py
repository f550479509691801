"""A training step under `Elastic` against one under DistributedDataParallel on Gloo.

Both run in the same processes and take turns, on the same model, data and micro-batches. A step
includes loading and the optimizer, and its time is that of the slowest rank. Cells give the median
of the rounds, and the quartiles.
"""

import argparse
import contextlib
import copy
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import elastic_comm as ec
from elastic_comm.torch import Elastic

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]
from gpt import GPT  # noqa: E402
from support.services import ControllerProcess  # noqa: E402

SAMPLES = 4096
WARM_UP_STEPS = 3  # DDP lays its buckets out again at its second.


def gpt(width, layers, context):
    tokens = torch.randint(256, (SAMPLES, context + 1))
    return GPT(context, width, layers), TensorDataset(tokens[:, :-1], tokens[:, 1:])


def wide():
    layers = [part for _ in range(12) for part in (nn.Linear(1024, 1024), nn.ReLU())]
    data = torch.randn(SAMPLES, 1024), torch.randint(1024, (SAMPLES,))
    return nn.Sequential(*layers), TensorDataset(*data)


def convolutional():
    def block():
        return nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()

    layers = [part for _ in range(8) for part in block()]
    data = torch.randn(SAMPLES, 64, 8, 8), torch.randint(10, (SAMPLES,))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 10)), TensorDataset(*data)


# The model and its data, the samples in a micro-batch, and each rank's micro-batches.
CASES = {
    "small-gpt": (lambda: gpt(64, 2, 64), 4, 1),
    "large-gpt": (lambda: gpt(256, 4, 64), 2, 1),
    "large-gpt-4": (lambda: gpt(256, 4, 64), 2, 4),
    "wide-mlp": (wide, 8, 1),
    "batch-norm": (convolutional, 8, 1),
}


def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def ddp_steps(model, dataset, micro_batch_size, micro_batches):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    loader = DataLoader(dataset, micro_batch_size, sampler=DistributedSampler(dataset))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    while True:
        optimizer.zero_grad()
        for left in reversed(range(micro_batches)):
            with model.no_sync() if left else contextlib.nullcontext():
                (loss_of(model, *next(batches)) / micro_batches).backward()
        optimizer.step()
        yield


def elastic_steps(model, dataset, micro_batch_size, micro_batches, settings, exact):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with ec.init(config=settings) as comm:
        elastic = Elastic(model, optimizer, comm=comm, exact=exact)
        batch_size = micro_batch_size * micro_batches * comm.size
        for step in elastic.steps(dataset, batch_size, micro_batch_size, max_steps=10**9):
            with step:
                for x, y in step.batches():
                    step.backward(loss_of(model, x, y))
            assert step.committed
            optimizer.step()
            yield


def seconds_a_step(steps, count):
    torch.distributed.barrier()
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    seconds = torch.tensor((time.perf_counter() - start) / count)
    torch.distributed.all_reduce(seconds, torch.distributed.ReduceOp.MAX)
    return seconds.item()


def spread(values, scale=1):
    low, middle, high = (scale * value for value in statistics.quantiles(values))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def measure(name, settings, options):
    build, *cut = CASES[name]
    torch.manual_seed(0)
    model, dataset = build()
    loops = {"ddp": ddp_steps(copy.deepcopy(model), dataset, *cut)}
    for kind in ("elastic", "exact"):
        job = {**settings, "job": f"{name}-{kind}-{settings['size']}"}
        loops[kind] = elastic_steps(copy.deepcopy(model), dataset, *cut, job, kind == "exact")
    first = [seconds_a_step(loop, WARM_UP_STEPS) for loop in loops.values()]
    count, times = max(round(options.seconds / min(first)), 1), {kind: [] for kind in loops}
    for number in range(options.rounds):
        for kind in list(loops)[:: 1 if number % 2 else -1]:
            times[kind].append(seconds_a_step(loops[kind], count))
    for loop in loops.values():
        loop.close()
    ratios = {k: [a / b for a, b in zip(times[k], times["ddp"], strict=True)] for k in times}
    megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    verdict = "met" if statistics.median(ratios["elastic"]) <= 1 else "MISSED"
    return (
        f"| {name}, {megabytes:.1f} MB | {settings['size']} | {spread(times['ddp'], 1e3)} | "
        f"{spread(ratios['elastic'])} | {spread(ratios['exact'])} | {verdict} |"
    )


def work(rank, settings, store, options):
    torch.set_num_threads(max(os.cpu_count() // settings["size"], 1))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=settings["size"]
    )
    for name in options.only:
        row = measure(name, {**settings, "local_rank": rank}, options)
        if rank == 0:
            print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--seconds", type=float, default=0.05, help="of each turn")
    parser.add_argument("--transports", default="shm,tcp")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    print(
        "| Model | Ranks | DDP, ms | Elastic / DDP | exact / DDP | Elastic / DDP <= 1 |", flush=True
    )
    with ControllerProcess() as controller, tempfile.TemporaryDirectory() as folder:
        for size in options.ranks:
            settings = {"controller": controller.address, "size": size}
            settings["transports"] = options.transports
            arguments = settings, Path(folder, str(size)), options
            torch.multiprocessing.start_processes(work, arguments, size, start_method="fork")


if __name__ == "__main__":
    main()
