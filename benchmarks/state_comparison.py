"""What it costs that members compare a slice of their state in each vote.

    elastic-comm run -n 2 benchmarks/state_comparison.py [--device cuda]

On the CPU a step takes 20 ms and the state has 1 MB, as one array and as a model with Adam's
moments. On a GPU, which both workers may share, it trains a Llama of 1.1B parameters, with 13 GB of
state; that needs `transformers`.

Steps with and without the comparison take turns. The cost is the time from a step's update to the
next step's work, with the GPU awaited at both ends, less that time without. The whole step's is
given beside it, and is far noisier. It exits with status 1 if it misses its target.
"""

import argparse
import random
import statistics
import sys
import time

import numpy as np
import torch

import elastic_comm as ec
from elastic_comm.state.checksum import Checksum, Slices, leaves_of
from elastic_comm.torch import Elastic

TARGET = 0.005
WARM_UP = 4


class Meter:
    def __init__(self, device):
        self._wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        self._begin, self._chance = Slices.begin, random.Random(0)
        self._order, self._compares = [], True
        self._updated = self._between = None
        self.times = {True: [], False: []}
        Slices.begin = lambda *call: self._begin(*call) if self._compares else None

    def _now(self):
        self._wait()
        return time.perf_counter()

    def before_work(self):
        self._between = self._now() - (self._updated or 0)

    def after_update(self, index):
        now = self._now()
        if index >= WARM_UP:
            self.times[self._compares].append((self._between, now - self._updated))
        self._order = self._order or self._chance.sample([True, False], 2)
        self._compares, self._updated = self._order.pop(), now

    def report(self, comm, name):
        Slices.begin = self._begin
        pairs = np.array(list(zip(self.times[True], self.times[False], strict=False)))
        step = np.median(pairs[:, 1, 1])
        extra = comm.all_gather(((pairs[:, 0] - pairs[:, 1]) / step)[None]).reshape(-1, 2)
        cost, low, high = extra[:, 0].mean(), *np.percentile(extra[:, 0], [25, 75])
        whole = np.percentile(extra[:, 1], [50, 25, 75])
        if comm.rank == 0:
            print(
                f"{name}: steps of {1e3 * step:.1f} ms; the comparison costs {cost:.2%} on average "
                f"(quartiles {low:.2%} to {high:.2%}), <= {TARGET:.1%}: "
                f"{'met' if cost <= TARGET else 'MISSED'}; whole steps differ by "
                "{:.2%} ({:.2%} to {:.2%})".format(*whole),
                flush=True,
            )
        return cost <= TARGET


def one_array(comm, steps):
    weights, gradient, meter = np.zeros(1 << 18, np.float32), np.ones(1 << 18, "f"), Meter("cpu")
    for step in comm.steps(steps, {"weights": weights}):
        meter.before_work()
        with step:
            time.sleep(0.0195)
            comm.all_reduce(gradient, op="avg")
        if step.committed:
            weights -= gradient
            meter.after_update(step.index)
    return meter.report(comm, "One array of 1 MB")


def train(comm, name, model, data, batch, loss_of, steps):
    device = next(model.parameters()).device.type
    optimizer, meter = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), Meter(device)
    with Elastic(model, optimizer, comm=comm) as elastic:
        for step in elastic.steps(data, *batch, max_steps=steps, drop_last=True):
            meter.before_work()
            with step:
                for x in step.batches():
                    step.backward(loss_of(x.to(device)))
            if step.committed:
                optimizer.step()
                meter.after_update(step.index)
        state, checksum, seconds = elastic._state.state, Checksum(), []
    for _ in range(5):
        comm.barrier()
        began = time.perf_counter()
        checksum.of(leaves_of(state))
        seconds.append(time.perf_counter() - began)
    megabytes = sum(view.nbytes for view in state.flatten().arrays) / 1e6
    name = (
        f"{name} with {megabytes:,.0f} MB (all at once {1e3 * statistics.median(seconds):.1f} ms)"
    )
    return meter.report(comm, name)


def eight_layers():
    """The model, its data, the sizes of a batch and a micro-batch, and the loss."""
    model = torch.nn.Sequential(*(torch.nn.Linear(104, 104) for _ in range(8)))

    def loss_of(x):
        time.sleep(0.017)
        return model(x).square().mean()

    return model, torch.randn(256, 104), (8, 4), loss_of


def large_llama(batch_size):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    with torch.device("cuda"):
        model = LlamaForCausalLM(
            LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=4)
        )

    def loss_of(tokens):
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=tokens, labels=tokens).loss

    return model, torch.randint(32000, (1024, 512)), (batch_size, 4), loss_of


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=int, help="1,000 on the CPU, and 64 on a GPU")
    parser.add_argument("--batch-size", type=int, default=16, help="the Llama's, for 0.5 s a step")
    options = parser.parse_args()
    with ec.init(device=options.device) as comm:
        if comm.size == 1:
            parser.error("a worker that is alone compares nothing; use elastic-comm run -n 2")
        if options.device == "cuda":
            torch.cuda.set_device(comm.local_rank % torch.cuda.device_count())
            met = [train(comm, "Llama", *large_llama(options.batch_size), options.steps or 64)]
        else:
            steps = options.steps or 1000
            met = [one_array(comm, steps), train(comm, "Eight layers", *eight_layers(), steps)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
