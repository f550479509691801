"""Allots the ids of a generation's groups. A group's id gives its lanes in the engine.

| Ids | Groups |
|---|---|
| 0 | The whole generation |
| From 1 | Those whose ranks agree on an id: children of `split`, and graphs across hosts |
| From 2**28 | Those that each rank derives from a name, without meeting: PyTorch's |
| From 2**29 | The companion of each of the above, which carries NCCL's confirmations |
"""

import zlib
from collections.abc import Iterable, Sequence

WHOLE = 0
_FIRST_NAMED, _FIRST_COMPANION = 1 << 28, 1 << 29


class AgreedIds:
    """Ranks may have been in different groups, so each proposes its first free id."""

    def __init__(self) -> None:
        self.proposal = WHOLE + 1

    def take(self, proposals: Iterable[int], count: int = 1) -> range:
        """Ids that are free on all who have proposed."""
        first = max(proposals)
        self.proposal = first + count
        return range(first, self.proposal)


def named(name: str, members: Sequence[int]) -> int:
    """Two names may get one id, which the caller must detect."""
    return _FIRST_NAMED + zlib.crc32(repr((name, tuple(members))).encode()) % _FIRST_NAMED


def companion(group_id: int) -> int:
    """No call of the group itself can be ahead of a call in its companion."""
    return _FIRST_COMPANION + group_id
