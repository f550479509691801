"""Joins whose state travels beside a step, alike on the CPU and on CUDA."""

import threading

import torch
from elastic_models import outcome, prepare_worker
from support.transfer_cases import MIB, posing
from support.workers import die, hear, tell, until
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from elastic_comm.torch import Elastic
from elastic_comm.torch.elastic import trainer
from elastic_comm.training.transfer import on_host, protocol

STEPS, JOINED_AT, MICRO_BATCHES = 5, 2, 6


def _data():
    """Some labels are padding, so the ranks must tell each other their counts."""
    source = torch.Generator().manual_seed(1)
    x = torch.randn(60, 4, generator=source, dtype=torch.float64)
    y = torch.randint(3, (60,), generator=source)
    return TensorDataset(x, torch.where(torch.arange(60) % 5 == 0, -100, y))


def _model(device, has_buffers):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(200) if has_buffers else nn.Identity()
    layers = nn.Linear(4, 200), norm, nn.Tanh(), nn.Linear(200, 200), nn.Linear(200, 3)
    return nn.Sequential(*layers).to(device, torch.float64)


class Interruption:
    """Strikes a party between two pieces of what travels beside the step."""

    def __init__(self, device, strike):
        self._strike, self._pieces, self._is_later = strike, 0, False
        self._wrap(protocol._Mover, "move", self._note_phase)
        on_host.PIECE_BYTES = 64 << 10
        if device == "cpu":
            self._wrap(on_host, "_copy", self._note_piece)
        else:
            from elastic_comm.training.transfer import on_gpu

            on_gpu.BROADCAST_PIECE_BYTES = MIB // 16
            self._wrap(on_gpu, "_copy", self._note_piece)

    @staticmethod
    def _wrap(owner, name, before):
        real = getattr(owner, name)
        setattr(owner, name, lambda *all, **named: (before(*all), real(*all, **named))[1])

    def _note_phase(self, mover, when, checksums):
        self._is_later = bool(when)

    def _note_piece(self, *_):
        self._pieces += self._is_later
        if self._pieces == 2:
            self._pieces += 1
            self._strike()


def train(comm, device="cpu", *, exact=True, fault=None, waits=True, **options):
    """Returns each attempt's index, verdict and count of micro-batches, and the state.

    With the fault "slow", a donor sends no further piece until it has computed a micro-batch.
    """
    prepare_worker()
    trainer.BESIDE_STEP_BYTES_MIN, has_computed = 1, threading.Event()
    if not options.get("sampled"):  # There the second donor has nothing to send.
        protocol.STRIPED_BYTES_MIN = 0
    strikes = {"die": die, "slow": lambda: until(has_computed.is_set, "a micro-batch"), None: bool}
    Interruption(device, strikes[fault])
    model, attempts, data = _model(device, has_buffers=exact), [], _data()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    source = (DataLoader(data, 2, shuffle=True), 12) if options.get("sampled") else (data, 12, 2)
    source = (data, 12) if options.get("whole") else source
    for step in Elastic(model, optimizer, comm=comm, exact=exact).steps(*source, max_steps=STEPS):
        count, weight = 0, model[3].weight.data
        with step:
            if options.get("perturbs"):
                weight.neg_()
            try:
                for x, y in step.batches():
                    step.backward(nn.functional.cross_entropy(model(x.to(device)), y.to(device)))
                    count += 1
                    if step.index == JOINED_AT:
                        has_computed.set()
            finally:
                if options.get("perturbs"):
                    weight.neg_()
        if not step.rehearsal:
            attempts.append((step.index, step.committed, count))
        if step.committed:
            optimizer.step()
            if step.index == JOINED_AT - 2 and waits and not comm.joined_late:
                tell()
                joiners = hear()
                until(lambda count=joiners: comm._worker.agent.joiners >= count, "the joiners")
    return attempts, outcome(model, optimizer)


def train_on(host, device, options):
    gpu = 0 if device == "cuda" else None
    return posing(
        host, options.get("settings", {}), lambda comm: train(comm, device, **options), device=gpu
    )


def join(job, device, members, joiners, **options):
    """Each is a host and a fault. Returns the workers."""

    def start(host, fault, **settings):
        return job.start(train_on, host, device, options | {"fault": fault}, init=False, **settings)

    workers = [start(*each, size=len(members)) for each in members]
    for worker in workers:
        worker.hear()
    for worker in workers:
        worker.tell(len(joiners))
    return workers + [start(*each) for each in joiners]


def undisturbed(job, device, **options):
    options |= {"waits": False}
    return job.start(train_on, "a", device, options, init=False, controller=None).result()[1]
