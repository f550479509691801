"""A training job whose faults can be switched while it runs, and ways to ask how it is seen."""

import asyncio
import time

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from elastic_comm.config import Config
from elastic_comm.tools.monitor.client import summaries
from support.services import http_get
from support.workers import LONG_TIMEOUTS

WORKERS_MAX = 8
_ROW = np.dtype([("factor", "f8"), ("extra_seconds", "f8"), ("steps", "i8"), ("stop", "i8")])


def make_dials(path):
    """A row for each local rank, in a file that the workers map too."""
    dials = np.memmap(path, _ROW, "w+", shape=WORKERS_MAX)
    dials["factor"] = 1
    return dials


def compute(seconds):
    """A fixed amount of arithmetic, which takes about that long on an idle core."""
    for _ in range(round(seconds * 1e4)):
        sum(range(6000))


def spin(seconds):
    """Keeps a core busy for that long, however fast the core is."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def train(comm, path, seconds, nbytes=1024, work=time.sleep, loads=None):
    """Returns the group's size and the work's time at each step, and how many were discarded."""
    dial = np.memmap(path, _ROW, "r+")[comm.local_rank]
    gradient, sizes, times, discarded = np.zeros(nbytes // 4, np.float32), [], [], 0
    for step in comm.steps(10**9):
        with step:
            if loads:
                step.load = loads[comm.local_rank]
            began = time.perf_counter()
            work(seconds * dial["factor"] * step.load + dial["extra_seconds"])
            times.append(time.perf_counter() - began)
            comm.all_reduce(gradient)
            if dial["stop"]:
                step.stop()
        if step.committed:
            dial["steps"] = step.index + 1
            sizes.append(comm.size)
        else:
            discarded += 1
    return sizes, times, discarded


def seen(controller, job):
    """The job as `status --json` gives it; None before the controller knows it."""
    jobs = asyncio.run(summaries(Config(controller=controller.address, **LONG_TIMEOUTS), None))
    return next((each for each in jobs if each["job"] == job), None)


def scrape(address):
    families = text_string_to_metric_families(http_get(f"http://{address}/metrics"))
    return [sample for family in families for sample in family.samples]


def values(samples, name, by, **labels):
    """Of the series `elastic_comm_NAME` that have those labels, by the label `by`."""
    return {
        sample.labels[by]: sample.value
        for sample in samples
        if sample.name == f"elastic_comm_{name}" and labels.items() <= sample.labels.items()
    }
