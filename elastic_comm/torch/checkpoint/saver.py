"""Writes one loop's snapshots as checkpoints. It needs no script, and may outlive its loop."""

import logging
import math
from typing import Any, TypedDict

from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.entries import Flat, shortened
from elastic_comm.torch.checkpoint.file import Description, Place, as_tensor
from elastic_comm.torch.checkpoint.finite import not_finite
from elastic_comm.torch.checkpoint.writer import Checkpoints

log = logging.getLogger("elastic_comm")


class Terms(TypedDict):
    """All that it takes beside a snapshot. It is plain JSON, and each slot has a copy."""

    directory: str
    keep: int
    job: str
    run: str
    description: Description
    weights: list[str]  # The paths of arrays that must be finite.
    without_nan: list[str]  # And how those begin that must be numbers.


class Saver:
    def __init__(self, terms: Terms, checkpoints: Checkpoints | None = None) -> None:
        self.terms = terms
        self.checkpoints = checkpoints or Checkpoints(terms["directory"], keep=terms["keep"])

    def describe(self, steps: int, seeds: Any, *, stopped: bool = False) -> Description:
        description = self.terms["description"].copy()
        description["steps"], description["seeds"] = steps, list(seeds)
        description["stopped"] = stopped
        return description

    def save(self, snapshot: Snapshot, group: str, seconds: float) -> Exception | None:
        """Waits for it. Returns why the directory has none that is as new, if it has none."""
        checkpoints, steps = self.checkpoints, snapshot.position.steps
        place = Place(self.terms["description"]["loop"], steps)
        try:
            with checkpoints.claimed(self.terms["job"], self.terms["run"]):
                if checkpoints.wait(seconds):
                    if not steps or checkpoints.has_reached(place):
                        return None
                    self._require_finite(snapshot.flat, steps)
                    log.warning("saving a checkpoint of %d steps", steps)
                    checkpoints.save(self.describe(steps, snapshot.seeds), group, snapshot.flatten)
                return checkpoints.problem_after(seconds)
        except Exception as problem:
            return problem

    def _require_finite(self, flat: Flat, steps: int) -> None:
        terms = self.terms
        weights, beginnings = set(terms["weights"]), tuple(terms["without_nan"])
        exempt = set(terms["description"]["began_not_finite"])
        found = not_finite(
            (path, as_tensor(view))
            for path, view in zip(flat.paths, flat.arrays, strict=True)
            if path.startswith(beginnings) and path not in exempt
        )
        if paths := [path for path, value in found.items() if path in weights or math.isnan(value)]:
            raise FloatingPointError(
                f"no checkpoint was saved, since training has diverged; after {steps} steps these "
                f"are not finite: {shortened(paths, ', ')}"
            )
