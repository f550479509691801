"""One rank's part in a call between hosts. It has no addresses, so it serves any arrays.

A call runs in *rounds*, each on the next piece of the data, and many rounds are under way at once.
A schedule says what happens in every round: the GPU runs *steps*, and the engine *transfers*.
engine/proxy/schedule.h has the same fields.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

from elastic_comm.util.integers import ceil_div

STEPS_MAX, RESIDENT_BLOCKS_MAX = 24, 16


class Extent(NamedTuple):
    """Round r has `left - r * stride` bytes, but at most `piece`."""

    left: int
    stride: int
    piece: int

    @property
    def rounds(self) -> int:
        """One that is empty still has a round, in which its ends compare their calls."""
        return max(ceil_div(self.left, self.stride), 1)

    @property
    def nbytes(self) -> int:
        """Of all rounds."""
        full = self.rounds - 1
        return full * self.piece + min(self.left - full * self.stride, self.piece)

    def part(self, offset: int, piece: int) -> "Extent":
        """Those bytes of each round."""
        return Extent(max(self.left - offset, 0), self.stride, piece)

    @classmethod
    def always(cls, piece: int, rounds: int) -> Self:
        return cls(piece * rounds, piece, piece)


class Area(IntEnum):
    INPUT = 0
    OUTPUT = 1
    NETWORK = 2
    WORK = 3
    NEIGHBOURS = 4  # From here on, the work area of each rank of the P2P domain.


class Place(NamedTuple):
    """Where something is in the first round. In an array, offsets count bytes in C order."""

    area: int
    offset: int
    stride: int  # To the next round.
    depth: int = 0  # A buffer comes back to its first slot after this many rounds.
    pitch: int = 0  # To the next row of a copy, or to the next summand.
    summands: int = 1
    shift: int = 0  # A summand counts 2 ** shift times.
    buffer: int = -1  # Which of the builder's it is.

    def plus(self, nbytes: int) -> "Place":
        return self._replace(offset=self.offset + nbytes)

    def distance_to(self, other: "Place") -> int:
        """0 unless that is further on in the same array or buffer."""
        is_alike = (self.area, self.stride, self.buffer) == (other.area, other.stride, other.buffer)
        return max(other.offset - self.offset, 0) if is_alike else 0


class Move(NamedTuple):
    """A copy, or with a divisor a reduction of the sources from left to right."""

    target: Place
    sources: tuple[Place, ...]
    extent: Extent
    rows: int = 1
    divisor: int = 0


class After(NamedTuple):
    """Round r may begin once that node has completed round `r - lag`, or else its last."""

    node: int  # They are numbered through the steps and then the transfers.
    lag: int


class Step(NamedTuple):
    rounds: int
    after: tuple[After, ...]
    moves: tuple[Move, ...]
    level: int  # Its round r is queued with round r + level of the first step.
    stream: int  # 0 is the caller's.
    blocks: int
    is_gated: bool  # It waits for the engine. If not, the order of its stream is enough.
    uses_copy_engine: bool


class Kind(IntEnum):
    PUT = 0
    RECEIVE = 1
    SIGNAL = 2
    RELEASE = 3  # A signal that this rank has finished reading the peer's buffer.
    AWAIT = 4


class Transfer(NamedTuple):
    rounds: int
    after: tuple[After, ...]
    kind: Kind
    peer: int
    tag: int  # Pairs it with one of the peer's, which must have as many bytes in all.
    place: Place
    extent: Extent


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    transfers: tuple[Transfer, ...]
    is_resident: bool


def copy(source: Place, target: Place, extent: Extent) -> Move:
    return Move(target, (source,), extent)


def total(sources: Iterable[Place], target: Place, extent: Extent, divisor: int) -> Move:
    """Summands that are equally far apart become one source."""
    runs: list[Place] = []
    for source in sources:
        last = runs[-1] if runs else None
        apart = last.distance_to(source) if last and last.shift == source.shift else 0
        if last and apart and (last.summands == 1 or apart == last.pitch * last.summands):
            runs[-1] = last._replace(pitch=last.pitch or apart, summands=last.summands + 1)
        else:
            runs.append(source)
    return Move(target, tuple(runs), extent, divisor=divisor)


def merged(moves: Sequence[Move]) -> tuple[Move, ...]:
    """As few as possible, since a copy for each of many ranks is slow."""
    found: list[Move] = []
    for move in moves:
        if move.extent.left:
            longer = found and (_joined(found[-1], move) or _with_row(found[-1], move))
            found[-1:] = [longer] if longer else [*found[-1:], move]
    return tuple(found)


def _pitches(first: Move, second: Move) -> tuple[int, int]:
    if first.divisor or second.divisor:
        return 0, 0
    return first.sources[0].distance_to(second.sources[0]), first.target.distance_to(second.target)


def _joined(run: Move, move: Move) -> Move | None:
    piece = run.extent.piece
    if run.rows > 1 or move.extent != run.extent.part(piece, move.extent.piece):
        return None
    longer = run.extent._replace(piece=piece + move.extent.piece)
    return run._replace(extent=longer) if _pitches(run, move) == (piece, piece) else None


def _with_row(table: Move, row: Move) -> Move | None:
    apart, (source,) = _pitches(table, row), table.sources[:1]
    if not all(apart) or row.extent != table.extent:
        return None
    if table.rows > 1 and apart != (source.pitch * table.rows, table.target.pitch * table.rows):
        return None
    from_pitch, to_pitch = (each // table.rows for each in apart)
    ends = table.target._replace(pitch=to_pitch), (source._replace(pitch=from_pitch),)
    return Move(*ends, table.extent, table.rows + 1)
