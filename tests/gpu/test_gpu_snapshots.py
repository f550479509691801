from pathlib import Path

import pytest
from support.commands import Command
from support.workers import PATIENT

pytestmark = pytest.mark.gpu

WORKER = Path(__file__).with_name("restarted_on_gpu.py")
SETTINGS = {f"ELASTIC_COMM_{name.upper()}": str(value) for name, value in PATIENT.items()}


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_restart_from_the_gpus_snapshot_gives_the_undisturbed_bits(tmp_path, library):
    with (
        Command("run", "-n", "2", WORKER, library, tmp_path, env=SETTINGS) as killed,
        Command("run", WORKER, library, env=SETTINGS) as undisturbed,
    ):
        assert (killed.wait(), undisturbed.wait()) == (0, 0)
        assert killed.find(r"result (\w+)") == undisturbed.find(r"result (\w+)") * 2
        assert killed.find(r"resuming from the snapshot of loop 0 after (\d+)") == ["20"] * 2
        assert not killed.find("damaged")
