from pathlib import Path

import numpy as np
import pytest
from support.commands import Command
from support.workers import LONG_TIMEOUTS

from elastic_comm.core.arrays import describe

pytestmark = pytest.mark.gpu

WORKER = Path(__file__).with_name("restarted_on_gpu.py")
SETTINGS = {f"ELASTIC_COMM_{name.upper()}": str(value) for name, value in LONG_TIMEOUTS.items()}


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


@pytest.mark.gpu_alone
def test_a_read_of_the_step_overtakes_the_copy_of_a_snapshot():
    import cupy

    from elastic_comm.cuda.device.driver import cu, is_ready
    from elastic_comm.cuda.device.snapshot_copy import SnapshotCopy

    state = cupy.arange((1 << 29) + 3, dtype=np.int64)
    slot = np.zeros(state.nbytes, np.uint8)
    copy = SnapshotCopy(0, [slot])
    try:
        copy.begin(slot.ctypes.data, [(describe(state, "state"), 0)], frozenset())
        assert state[7].item() == 7
        assert not is_ready(cu.cuStreamQuery(copy._stream))
        copy.finish()
    finally:
        copy.close()
    assert np.array_equal(slot.view(np.int64), np.arange(len(state)))
