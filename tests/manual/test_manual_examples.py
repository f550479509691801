"""Runs each Python example of the manual as it stands, on two workers."""

import manual_scenes as scenes
import pytest
from manual_pages import blocks
from support.services import ControllerProcess, free_port
from support.workers import Job, results

# The first phrase that an example holds tells its scene.
ON_GPU = {
    'init(device="cuda")': scenes.descent_on_gpu,
    "init_all(": scenes.one_process,
    "comm.window(": scenes.window,
    "comm.empty(": scenes.symmetric,
}
ON_HOST = {
    "with ec.init() as comm": scenes.descent,
    "blocking=True": scenes.signature_of_init,
    "comm.batch()": scenes.exchange,
    "evaluate(model)": scenes.epochs,
}
WITH_TORCH = {
    "Replicas(": scenes.replicas,
    "Elastic(": scenes.elastic,
    "mean_loss": scenes.mean_loss,
    "init_process_group(": scenes.backend,
}


def examples():
    for block in blocks("python"):
        phrase = next((p for p in ON_GPU | ON_HOST | WITH_TORCH if p in block.code), None)
        marks = [pytest.mark.gpu] if phrase in ON_GPU else []
        yield pytest.param(block, phrase, id=str(block), marks=marks)


@pytest.fixture(scope="module")
def controller():
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


@pytest.mark.parametrize(("block", "phrase"), list(examples()))
def test_an_example_does_what_it_shows(controller, monkeypatch, block, phrase):
    assert phrase, "give this example a scene"
    if phrase in WITH_TORCH:
        pytest.importorskip("torch")
    scene = (ON_GPU | ON_HOST | WITH_TORCH)[phrase]
    with Job(controller.address, size=scenes.SIZE, heartbeat_timeout=20) as job:
        monkeypatch.setenv("MASTER_PORT", str(free_port()))
        for rank in range(scenes.SIZE):
            if scene is scenes.backend:
                for name, value in (("RANK", rank), ("WORLD_SIZE", scenes.SIZE)):
                    monkeypatch.setenv(name, str(value))
                monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
            job.start(scenes.play, scene, block, init=False)
        results(job.workers)
