"""Rank 0 reaches the end of this script with a call queued, and only then does rank 1 die."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import elastic_comm.torch  # noqa: F401 - For a checkout, which has no entry point.

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("elastic", f"file://{folder}/store", rank=rank, world_size=2)
dist.all_reduce(x := torch.ones(1 << 16, device="cuda"))
dist.barrier()
if rank == 1:
    while not (folder / "ended").exists():  # The test ends it otherwise.
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(x)
(folder / "ended").touch()
