"""The workers of elastic_recovery.py. They print a line of JSON for each committed step.

As `elastic` or `torchft`, it forks a worker for each line of settings on stdin.
"""

import importlib
import json
import logging
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch

STEP_SECONDS = 0.02
MICRO_BATCH_SECONDS = 0.01


def emit(**fields):
    os.write(1, json.dumps({"pid": os.getpid(), **fields}).encode() + b"\n")


def small_model():
    model = torch.nn.Linear(500, 500, bias=False)
    return model, torch.optim.SGD(model.parameters(), lr=1e-6)


def wait_and_backward(model, seconds):
    time.sleep(seconds)
    model(torch.ones(1, 500)).sum().backward()


def train(elastic, compute, *arguments):
    """Until SIGUSR1."""
    stop = []
    signal.signal(signal.SIGUSR1, lambda *_: stop.append(True))
    for step in elastic.steps(*arguments, max_steps=10**9, drop_last=True):
        began = time.monotonic()
        with step:
            for batch in step.batches():
                compute(batch)
            if stop:
                step.stop()
        if step.committed:
            elastic.optimizer.step()
            now = time.monotonic()
            emit(time=now, seconds=now - began, size=elastic.comm.size)


def elastic(settings):
    import elastic_comm as ec
    from elastic_comm.torch import Elastic

    model, optimizer = small_model()
    trainer = Elastic(model, optimizer, comm=ec.init(config=settings))
    train(trainer, lambda _: wait_and_backward(model, STEP_SECONDS), range(12_000), 12)


def torchft(settings):
    import torchft

    timeout, (model, optimizer) = timedelta(seconds=settings["timeout"]), small_model()
    store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timeout),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        replica_id=f"replica{os.getpid()}",
        heartbeat_interval=timeout / 5,
    )
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        wait_and_backward(model, STEP_SECONDS)
        manager.allreduce(model.weight.grad).wait()  # Its DDP wrapper crashes on a failure.
        if manager.should_commit():
            optimizer.step()
            emit(time=time.monotonic(), size=manager.num_participants())


def serve_forks(role):
    importlib.import_module("torch._dynamo")
    importlib.import_module("torchft" if role is torchft else "elastic_comm.torch.elastic.trainer")
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    emit()
    for line in sys.stdin:
        if not os.fork():
            if role is torchft:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Its native code logs each quorum.
            emit()
            role(json.loads(line))


def wait():
    from elastic_comm.torch import Elastic

    model, optimizer = small_model()
    trainer = Elastic(model, optimizer)
    train(trainer, lambda _: wait_and_backward(model, MICRO_BATCH_SECONDS), range(12_000), 12, 1)


def gpt():
    sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
    from gpt import GPT

    from elastic_comm.torch import Elastic

    def compute(tokens):
        logits = model(tokens[:, :-1]).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()

    model, tokens = GPT(64, 64, 2), torch.randint(256, (1200, 65))
    train(Elastic(model, torch.optim.AdamW(model.parameters())), compute, tokens, 24, 4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    role = {each.__name__: each for each in (elastic, torchft, wait, gpt)}[sys.argv[1]]
    if role in (elastic, torchft):
        serve_forks(role)
    else:
        role()
