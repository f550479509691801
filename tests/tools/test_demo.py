"""`elastic-comm demo`, and the model that it trains."""

import itertools
import sys

import numpy as np
import pytest
from support.commands import Command, assert_refused

from elastic_comm.tools.demo import model
from elastic_comm.tools.demo.display import printable

TEXT = bytes(range(256)) * 4

# The demo, with a replacement that gets one bit of one weight wrong at its end. Steps go on until
# it has started, and each is done twice, so they are paced to keep them few.
FAULTY_WORKER = """
import os, time, numpy as np
from elastic_comm.tools.demo import worker
train = worker.train_elastically
def train_and_flip(model, device):
    update = model.update
    model.update = lambda *arguments: time.sleep(0.1) or update(*arguments)
    train(model, device)
    if "ELASTIC_COMM_RUN_ID" in os.environ:
        model.state["weights"].view(np.int32)[0] ^= 1
worker.train_elastically, worker.STEPS, worker.STEPS_AFTER_JOIN_MIN = train_and_flip, 0, 2
worker.main()
"""
FAULTY_DEMO = f"""
import sys
from elastic_comm import cli
from elastic_comm.tools.demo import director
director.worker_command = lambda: [sys.executable, "-c", {FAULTY_WORKER!r}]
director.KILL_AT_STEP = 2
cli.main()
"""


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_the_demo_learns_through_a_kill_and_a_join(tmp_path, device):
    # A package in the current directory, and a job in the environment, are none of its business.
    (tmp_path / "numpy.py").write_text("raise SystemExit('shadowed')")
    environment = {"ELASTIC_COMM_SIZE": "9", "ELASTIC_COMM_MIN_SIZE": "9"}
    program = (sys.executable, "-P", "-m", "elastic_comm")
    with Command(
        "demo", "--device", device, program=program, cwd=tmp_path, env=environment
    ) as demo:
        assert demo.wait() == 0
    assert demo.find(r"(?s)killed rank 0.*recovered: 2 workers, \d+ ms.*joined: 3 workers, \d+ ms")
    [(first, last)] = demo.find(r"^loss +(\S+) -> (\S+)")
    assert float(first) > 7.5 and float(last) < 3
    assert demo.find(r"^distance +(\S+)") == ["0"]
    assert b"\x1b" not in demo.stdout


def test_one_wrong_bit_fails_the_demo(patient, tmp_path):
    text = tmp_path / "any bytes"
    text.write_bytes(TEXT)
    with Command("demo", "--text", text, program=(sys.executable, "-c", FAULTY_DEMO)) as demo:
        assert demo.wait() == 1
    assert "the weights differ" in demo.last_words
    assert "1,024 bytes" in demo.output


def test_bad_text_gets_one_sentence(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("hello")
    problems = {"missing": "No such file", ".": "directory", "empty": "empty", "short": "5 bytes"}
    for name, sentence in problems.items():
        assert_refused("demo", "--text", name, cwd=tmp_path, sentence=sentence)


def test_cuda_without_a_gpu_gets_one_sentence():
    assert_refused("demo", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}, sentence="GPU")


def test_totals_do_not_depend_on_the_shares():
    network = model.Model(np, TEXT)
    whole = network.totals(3, slice(None))
    for cuts in ([0, 3, 6], [0, 1, 1, 5, 6]):
        parts = [network.totals(3, slice(*ends)) for ends in itertools.pairwise(cuts)]
        assert np.array_equal(sum(parts), whole)


def test_the_gradient_is_that_of_the_loss():
    network = model.Model(np, TEXT)
    weights = network.state["weights"] = network.state["weights"].astype(np.float64)
    gradient = network.totals(0, slice(1))[:-1]
    direction = np.random.default_rng(0).normal(size=weights.shape) * 1e-7
    weights += direction
    above = network.totals(0, slice(1))[-1]
    weights -= 2 * direction
    below = network.totals(0, slice(1))[-1]
    assert (above - below) / 2 == pytest.approx(gradient @ direction, rel=1e-3)


def test_a_sample_cannot_steer_the_terminal():
    assert printable(b"a\x1b[2J\n\xc2\x9b [b]") == "a?[2J ? [b]"
