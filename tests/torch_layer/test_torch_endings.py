"""How process groups, `Elastic` and `Replicas` end."""

import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from backend_workers import ranks
from support.leaks import held_by_the_library
from support.workers import hear, results

from elastic_comm.proto import control_pb2 as pb
from elastic_comm.torch import Elastic, Replicas


def destroy_and_keep():
    gc.disable()
    kept = dist.group.WORLD, dist.new_group([0, 1])
    for group in kept:
        dist.all_reduce(torch.ones(1 << 18), group=group)
    assert all(held_by_the_library())
    dist.destroy_process_group()
    assert held_by_the_library() == ([], [])


def test_destroy_process_group_frees_at_once():
    with ranks(2, destroy_and_keep) as workers:
        results(workers)


def return_early(path, rank):
    import elastic_comm.torch  # noqa: F401 - For a checkout, which has no entry point.

    dist.init_process_group("elastic", f"file://{path}", rank=rank, world_size=3)
    x = torch.full((2,), float(rank))
    dist.barrier()
    if rank < 2:
        hear()
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    return x.tolist()


def test_a_forked_rank_that_returns_has_left_and_has_not_died(warm_job, tmp_path):
    workers = [warm_job.start(return_early, tmp_path / "store", r, init=False) for r in range(3)]
    assert workers[2].exit_code() == 0
    for worker in workers[:2]:
        worker.tell()
    assert results(workers[:2]) == [[0, 0], [0, 0]]


def train(kind, last, folder):
    model, data = torch.nn.Linear(2, 1), torch.ones(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if kind == "replicas":
        steps = Replicas(device="cpu").steps(model, optimizer, data, 2)
    else:
        steps = Elastic(model, optimizer, checkpoint_dir=folder).steps(data, 2)
    for step in steps:
        with step:
            for x in step.batches():
                loss = model(x).mean()
                step.backward(loss) if kind == "replicas" else loss.backward()
        if step.committed:
            optimizer.step()
            if step.index == last:
                break


@pytest.mark.parametrize(
    ("kind", "last", "has_checkpoints", "outcome"),
    [
        ("elastic", None, True, pb.FINISHED),
        ("elastic", 1, False, pb.ENDED),
        ("elastic", 3, False, pb.FINISHED),
        ("elastic", 3, True, pb.ENDED),
        ("replicas", None, False, pb.FINISHED),
        ("replicas", 1, False, pb.ENDED),
    ],
)
def test_a_break_finishes_only_if_nothing_is_left_to_do(
    warm_job, warm_controller, tmp_path, kind, last, has_checkpoints, outcome
):
    folder = tmp_path if has_checkpoints else None
    worker = warm_job.start(train, kind, last, folder, init=False, size=1)
    worker.result()
    assert worker.exit_code() == 0
    assert warm_controller.status(warm_job.name).record.outcome == outcome


_WITH_A_FULL_DISK = """
import resource, torch
from elastic_comm.torch import Elastic
model = torch.nn.Linear(100, 100)
optimizer = torch.optim.SGD(model.parameters())
elastic = Elastic(model, optimizer, checkpoint_dir=DIRECTORY)
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
for step in elastic.steps(torch.ones(4, 100), 2):
    with step:
        for x in step.batches():
            step.backward(model(x).mean())
    assert step.committed
print("the script goes on")
"""


@pytest.mark.slow
def test_a_script_without_with_fails_if_its_last_checkpoint_is_missing(tmp_path):
    script = _WITH_A_FULL_DISK.replace("DIRECTORY", repr(str(tmp_path)))
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stdout) == (1, "the script goes on\n")
    assert "OSError: the last checkpoint was not saved" in done.stderr
