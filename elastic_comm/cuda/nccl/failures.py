"""Revokes the generation when NCCL fails."""

import time

from elastic_comm.backend.generation import Generation
from elastic_comm.cuda.nccl.communicator import wait_until
from elastic_comm.cuda.nccl.library import NcclError

# NCCL may notice a dead peer or a mismatch first, but only the engine can name the rank. So the
# engine gets this long to do so.
DIAGNOSIS_SECONDS = 0.25


def fail_generation(generation: Generation, problem: BaseException) -> None:
    """Revokes the generation, unless the engine does so with a better reason in a moment."""
    deadline = time.monotonic() + DIAGNOSIS_SECONDS * isinstance(problem, NcclError)
    wait_until(lambda: generation.native.stopped or time.monotonic() >= deadline, lambda: None)
    if not generation.native.stopped:
        generation.revoke_because(f"failed: {str(problem) or type(problem).__name__}")
