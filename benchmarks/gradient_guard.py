"""What the guard against faulty workers costs, and whether it blames a healthy one.

    python benchmarks/gradient_guard.py [--device cuda] [--only cost replicas spikes recompute]

`cost` and `replicas` turn the guard on and off from step to step in the same processes. On a GPU
the model is a Llama of 1.1B parameters, and the workers share the card. Figures are medians, with
the quartiles. Steps vary by more than the guard costs, so the target is held against the time of
its parts: its functions on the host, and what its kernel adds on the GPU.

`spikes` trains a small model with dropout, atomics and 16 bits, on data of which a few samples have
up to a million times the loss. `recompute` does so with `recompute_share=0.1`.
"""

import argparse
import logging
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import elastic_comm as ec
from elastic_comm.torch import Elastic, Replicas
from elastic_comm.torch.guard.guard import Guard
from elastic_comm.torch.guard.summary import Summariser

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.services import ControllerProcess

WARM_UP_STEPS, MICRO_BATCH, MICRO_BATCHES = 4, 2, 2  # For each worker.
COST_MAX = 0.005


def llama(device, layers):
    width, inner, words = (256, 704, 2000) if device == "cpu" else (2048, 5632, 32000)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers or (4 if device == "cpu" else 22),
        num_attention_heads=width // 64,
        num_key_value_heads=4,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM(config), torch.randint(words, (4096, 512), device=device)


def spread(values, scale):
    low, middle, high = (scale * value for value in statistics.quantiles(values))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def time_the_guards_functions(spent):
    def timed(function):
        def call(*arguments, **keywords):
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            spent[-1] += time.perf_counter() - began
            return result

        return call

    Guard.plan, Guard.stands = timed(Guard.plan), timed(Guard.stands)


def seconds_of_the_pass(model, comm, *, sharded):
    """On the host and on the GPU. `Elastic` weights its gradient in it, as it would have to anyway.

    `Replicas` reads each micro-batch's whole gradient, a layer at a time, and then its shard.
    """
    pieces = [getattr(each.grad, "_local_tensor", each.grad) for each in model.parameters()]
    summariser, on_gpu = Summariser(pieces[0].device, detailed=False), pieces[0].is_cuda

    def once(function, pieces):
        start, end = (torch.cuda.Event(enable_timing=True) if on_gpu else None for _ in range(2))
        if on_gpu:
            torch.cuda._sleep(40_000_000)  # So that all launches are queued before the first runs.
            start.record()
        began = time.perf_counter()
        for piece in pieces:
            function(piece)
        on_host = time.perf_counter() - began
        if on_gpu:
            end.record()
            end.synchronize()
        return on_host, start.elapsed_time(end) / 1e3 if on_gpu else 0.0

    def seconds(function, pieces=pieces):
        return np.min([once(function, pieces) for _ in range(9)], axis=0)

    if sharded:
        lengths = [sum(x.numel() for x in layer.parameters()) for layer in model.model.layers]
        lengths.append(sum(x.numel() for x in model.parameters()) - sum(lengths))
        inputs = [torch.randn(length, device=pieces[0].device) for length in lengths]
        own = seconds(summariser.add, inputs) * MICRO_BATCHES
        return own + seconds(summariser.add_all, [pieces])
    return seconds(lambda x: summariser.add(x, 0.5)) - seconds(lambda x: x.mul_(0.5))


def cost(comm, options, *, sharded=False):
    device, (model, data) = options.device, llama(options.device, options.layers)
    sizes = MICRO_BATCH * MICRO_BATCHES * comm.size, MICRO_BATCH
    count = WARM_UP_STEPS + 2 * options.pairs
    if sharded:
        job = Replicas(fsdp=comm.size, device=device, comm=comm)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=job.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if sharded:
        steps = job.steps(model, optimizer, data, *sizes, max_steps=count)
    else:
        steps = Elastic(model, optimizer, comm=comm).steps(data, *sizes, max_steps=count)
    seconds, waits, began = {True: [], False: []}, {}, time.perf_counter()
    time_the_guards_functions(spent := [0.0])
    for step in steps:
        is_guarded, counts_waits = step._inspection is not None, step.index in (2, 3)
        with warnings.catch_warnings(record=True, action="always") as caught:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("warn" if counts_waits else "default")
            with step:
                for tokens in step.batches():
                    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                        loss = model(input_ids=tokens, labels=tokens).loss
                    step.backward(loss)
        assert step.committed
        optimizer.step()
        if counts_waits:
            waits[is_guarded] = sum("synchroniz" in str(each.message) for each in caught)
        if device == "cuda":
            torch.cuda.synchronize()
        if step.index >= WARM_UP_STEPS:
            seconds[is_guarded].append(time.perf_counter() - began)
        if is_guarded:
            spent.append(0.0)
        began = time.perf_counter()
        step._progress.guard._is_on = (step.index + 1) % 4 in (0, 3)  # Each comes first in turn.
    shares = [on / off - 1 for on, off in zip(seconds[True], seconds[False], strict=True)]
    # The last to come waits for nobody. On a shared card, each has its part of the step.
    deciding = np.median(comm.all_reduce(np.array(spent[2:-1]), op="min"))
    on_host, on_gpu = (0, 0) if comm.rank else seconds_of_the_pass(model, comm, sharded=sharded)
    on_host += deciding
    comm.barrier()
    step_seconds = statistics.median(seconds[False]) / (comm.size if device == "cuda" else 1)
    share = max(on_host, on_gpu) / step_seconds
    return (
        f"{'Replicas' if sharded else 'Elastic'}: a step takes {spread(seconds[False], 1e3)} ms, "
        f"and with the guard {spread(shares, 100)} % more. The guard takes {1e3 * on_host:.2f} ms "
        f"on the host beside {1e3 * on_gpu:.2f} ms on the GPU, {100 * share:.2f} % of a worker's "
        f"time: {'met' if share <= COST_MAX else 'MISSED'}. Of the host's, {1e3 * deciding:.2f} ms "
        "come after the backward pass. PyTorch waits for the GPU "
        f"{waits[True]} times in a step with it, and {waits[False]} times without."
    )


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(64, 32))
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8))

    def forward(self, tokens):
        # The backward pass of `index_select` adds atomically on a GPU.
        return self.layers(self.table.index_select(0, tokens.flatten()).view(-1, 16, 32)).mean(1)


def spikes(comm, options, count):
    torch.manual_seed(0)
    device, samples = options.device, count * 8 * comm.size
    tokens, is_spike = torch.randint(64, (samples, 16)), torch.rand(samples) < count / samples / 50
    factors = torch.where(is_spike, 10 ** (6 * torch.rand(samples)), 1.0)
    data = torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 8, factors)
    model, named = Small().to(device), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: named.append("comes from the data" in record.getMessage())
    logging.getLogger("elastic_comm").handlers = [handler]
    logging.getLogger("elastic_comm").propagate = False
    size, redone = comm.size, 0
    for step in Elastic(model, optimizer, comm=comm).steps(data, 8 * size, 8):
        with step:
            for batch in step.batches():
                x, y, factor = (each.to(device) for each in batch)
                with torch.autocast(device, torch.bfloat16):
                    losses = nn.functional.cross_entropy(model(x), y, reduction="none")
                step.backward((losses * factor).mean())
        redone += not step.committed
        if step.committed:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    of_data, others = comm.all_reduce(np.array([sum(named), len(named) - sum(named)]))
    return (
        f"{step.index + 1} steps on {size} workers, with {int(is_spike.sum())} spikes: "
        f"{size - comm.size} workers put out: {'met' if comm.size == size else 'MISSED'}. "
        f"{of_data} warnings named samples, and {others} said something else. "
        f"{redone} attempts were discarded."
    )


PARTS = {
    "cost": cost,
    "replicas": lambda comm, options: cost(comm, options, sharded=True),
    "spikes": lambda comm, options: spikes(comm, options, options.steps),
    "recompute": lambda comm, options: spikes(comm, options, options.steps // 5),
}


def work(rank, part, address, options):
    torch.set_num_threads(1)
    settings = {"controller": address, "job": part, "size": options.workers, "local_rank": rank}
    settings["snapshots"] = False  # They would fall on the steps of one kind more than the other.
    settings["recompute_share"] = 0.1 if part == "recompute" else None
    with ec.init(config=settings, device="cuda:0" if options.device == "cuda" else None) as comm:
        line = PARTS[part](comm, options)
        if comm.rank == 0:
            print(f"{part}, {options.device}: {line}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--layers", type=int, help="of the Llama, to make it smaller")
    parser.add_argument("--pairs", type=int, default=40, help="of steps with and without the guard")
    parser.add_argument("--steps", type=int, default=10_000, help="with spikes")
    options = parser.parse_args()
    with ControllerProcess("--heartbeat-timeout", 20) as controller:
        for part in options.only:
            arguments = part, controller.address, options
            torch.multiprocessing.start_processes(
                work, arguments, options.workers, start_method="fork"
            )


if __name__ == "__main__":
    main()
