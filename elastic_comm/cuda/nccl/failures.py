"""Turns what goes wrong in NCCL into the end of a generation."""

import time

from elastic_comm.backend.generation import Generation
from elastic_comm.cuda.nccl.communicator import wait_until
from elastic_comm.cuda.nccl.library import NcclError

# NCCL may see a peer's death or a differing call first, but the engine can say whose it was.
DIAGNOSIS_SECONDS = 0.25


def fail_generation(generation: Generation, problem: BaseException) -> None:
    """Stops the generation, unless a better reason does so in a moment."""
    deadline = time.monotonic() + DIAGNOSIS_SECONDS * isinstance(problem, NcclError)
    wait_until(lambda: generation.native.stopped or time.monotonic() >= deadline, lambda: None)
    if not generation.native.stopped:
        generation.revoke_because(f"failed: {str(problem) or type(problem).__name__}")
