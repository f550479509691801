"""Ranks that fork from a process which has imported PyTorch's distributed packages."""

import contextlib
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from support.workers import LONG_TIMEOUTS, Job, results, torch_preloaded

from elastic_comm.host import links


@contextlib.contextmanager
def warm_job(controller=None, **settings):
    settings = {**LONG_TIMEOUTS, "metrics_port": "off", **settings}
    with torch_preloaded(), Job(controller, **settings) as job:
        yield job


def _as_rank(path, rank, size, options, is_apart, function, *arguments):
    import elastic_comm.torch  # noqa: F401 - For a checkout, which has no entry point.

    if is_apart:  # Ranks then share memory only with those of their own host.
        links.memory_domain = lambda: os.environ["ELASTIC_COMM_HOST"]
    torch.set_num_threads(1)
    options = {"timeout": timedelta(seconds=40), **options}
    dist.init_process_group("elastic", f"file://{path}", rank=rank, world_size=size, **options)
    result = function(*arguments)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


@contextlib.contextmanager
def ranks(size, function, *arguments, hosts=None, options=None, is_apart=False, **settings):
    """Starts a process group whose ranks each call `function(*arguments)`."""
    with warm_job(**settings) as job, tempfile.TemporaryDirectory() as folder:
        place = os.path.join(folder, "store")
        yield [
            job.start(
                *(_as_rank, place, rank, size, options or {}, is_apart, function, *arguments),
                init=False,
                host=hosts and hosts[rank],
            )
            for rank in range(size)
        ]


def run_ranks(size, function, *arguments, **options):
    with ranks(size, function, *arguments, **options) as workers:
        return results(workers)
