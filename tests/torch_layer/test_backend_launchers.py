"""The examples for the backend and for replicas, started as a user would start them."""

import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.commands import ROOT, Command
from support.hosts import Cluster

DDP = ROOT / "examples/stock_ddp.py"
SETTINGS = {
    "ELASTIC_COMM_HEARTBEAT_TIMEOUT": "20",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def cluster():
    """PyTorch's store listens on all interfaces."""
    with Cluster() as hosts:
        yield hosts


def launch(host, launcher, *arguments, **settings):
    program = host.command(sys.executable, "-m", *launcher.split())
    return Command(*arguments, program=program, env=SETTINGS | settings)


@pytest.mark.slow
def test_stock_ddp_ends_alike_under_torchrun_on_two_hosts_and_through_a_kill(cluster, tmp_path):
    a, b = cluster.add_host(), cluster.add_host()
    example = DDP, "--epochs", 8, "--checkpoint"

    def torchrun(host, number):
        options = "--nnodes", 2, "--node-rank", number, "--master-addr", a.ipv4
        return launch(host, "torch.distributed.run", *options, *example, tmp_path / "calm.pt")

    with torchrun(a, 0) as first, torchrun(b, 1) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    losses = list(map(float, first.find(r"loss (\S+)")))
    assert losses[-1] < 0.6 * losses[0]
    assert "controller" not in first.output + second.output

    with launch(
        a, "elastic_comm run", "--nproc-per-node", 2, *example, tmp_path / "kill.pt"
    ) as run:
        [pid] = run.expect(r"rank 0 of 2 has pid (\d+)")
        run.expect("epoch 0:")
        os.kill(int(pid), signal.SIGKILL)
        assert run.wait() == 0
    assert run.find(r"^\[1\].*PeerLost: .* rank 0 on .* died")
    assert len(run.find("all workers start again")) == len(run.find("epoch 0:")) == 1
    calm, killed = (torch.load(tmp_path / name)["network"] for name in ("calm.pt", "kill.pt"))
    torch.testing.assert_close(killed, calm, rtol=0, atol=0)


@pytest.mark.soak
def test_the_replicas_example_learns_and_saves(tmp_path):
    example = ROOT / "examples/sharded_replicas.py", "--epochs", 2, "--checkpoint-dir", tmp_path
    with Command("run", "-n", 2, *example, env=SETTINGS) as run:
        assert run.wait() == 0
    assert float(run.find(r"loss (\S+),")[-1]) < 0.5
    with Command("export", tmp_path, tmp_path / "w.safetensors") as export:
        assert export.wait() == 0
    assert load_file(tmp_path / "w.safetensors")["head.weight"].shape == (10, 32)
