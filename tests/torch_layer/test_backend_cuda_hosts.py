"""The backend's messages on CUDA tensors, between processes that pose as hosts."""

import os
import tempfile
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from backend_checks import check_messages, check_pipeline, use
from backend_workers import warm_job
from support.workers import results

pytestmark = pytest.mark.gpu


def on_host(host, path, rank, size):
    import elastic_comm.torch  # noqa: F401 - For a checkout, which has no entry point.
    from elastic_comm.cuda.device.staging import Staging

    use("cuda")
    staged, stage = [], Staging.stage

    def note_staged(staging, view):
        staged.append(view.nbytes)
        return stage(staging, view)

    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: host),
        mock.patch.object(Staging, "stage", note_staged),
    ):
        place = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=40)}
        dist.init_process_group("elastic", f"file://{path}", **place)
        check_messages("cuda")
        check_pipeline("cuda")
        dist.destroy_process_group()
    return max(staged, default=0)


def test_batches_tags_any_source_and_a_pipeline():
    with warm_job() as job, tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "store")
        workers = [
            job.start(on_host, host, path, rank, 4, init=False, host=host)
            for rank, host in enumerate("abba")
        ]
        assert max(results(workers)) < 32 << 10
