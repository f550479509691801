"""How a rank's groups take turns in its one scratch. kernels/context_switch.cu hands it over."""

from ctypes import Structure, c_uint64, sizeof
from dataclasses import dataclass
from typing import Any

from elastic_comm.core import _engine
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import Arguments
from elastic_comm.cuda.intranode import copy_engine
from elastic_comm.cuda.intranode.semaphores import StreamSemaphores

SEATS_MAX = 256
_SEAT_BYTES = abi.CHANNELS_MAX * abi.PACK_BYTES
_SEATS_OFFSET = copy_engine.AREA_OFFSET + copy_engine.AREA_BYTES
HOME_OFFSET = _SEATS_OFFSET + SEATS_MAX * _SEAT_BYTES  # Of the whole group's parameters.
# All of the scratch: the kernels' own, a bounce buffer, the area for copies, and the seats.
ALL_BYTES = HOME_OFFSET + sizeof(abi.GroupParams)
# The count of barriers wraps within the first calls, rather than after days where no test looks.
_FIRST_BARRIER = (1 << 32) - 8


class _Seats(Structure):
    _fields_ = (
        ("left", c_uint64),
        ("taken", c_uint64),
        ("first_flag", c_uint64),
        ("home", c_uint64),
    )


@dataclass(eq=False)
class Seat:
    """What all groups with the same ranks in the same order share. The first is the whole's."""

    index: int
    parameters: abi.GroupParams
    lane: int = 0  # Under which a fault is reported while the seat is being left.
    semaphores: StreamSemaphores | None = None

    @property
    def first_flag(self) -> int:
        return int(self.parameters.epoch << 32 | _FIRST_BARRIER)

    @property
    def address(self) -> int:
        return int(self.parameters.own + _SEATS_OFFSET + self.index * _SEAT_BYTES)


class Switch:
    """The seats of one generation, in the order in which the host has queued their calls."""

    def __init__(self, home: Seat) -> None:
        self.home = self.seated = home
        # Nobody knows when a graph is replayed, so then each call returns the scratch to `home`.
        self.returns_home = False
        self.function: Any = None
        self._launch = abi.Launch(first_phase=1, end_phase=abi.ALL_PHASES)
        self._kernels: dict[tuple[Seat, Seat], tuple[Arguments, _engine.Kernel]] = {}

    def move(self, seat: Seat, stream: int, timeout: float, ticket: int = 0) -> None:
        """Queues the change, on a stream that is ordered after the last call."""
        if self.seated.semaphores:
            self.seated.semaphores.wait_until_closed(stream)
        self.launch(self.seated, seat, stream, timeout, ticket)
        self.seated = seat

    def launch(self, left: Seat, taken: Seat, stream: int, timeout: float, ticket: int = 0) -> None:
        if (left, taken) not in self._kernels:
            home = left.parameters.own + HOME_OFFSET if left is self.home else 0
            seats = _Seats(left.address, taken.address, taken.first_flag, home)
            arguments = Arguments(left.parameters, self._launch, seats)
            self._kernels[left, taken] = (
                arguments,
                arguments.kernel(self.function, 1, abi.CHANNELS_MAX),
            )
        launch = self._launch
        launch.call_number, launch.ticket = left.lane << 32, ticket
        launch.timeout_nanoseconds = int(timeout * 1e9)
        self._kernels[left, taken][1].launch(stream)

    def furnish(
        self,
        seat: Seat,
        parameters: abi.GroupParams,
        semaphores: StreamSemaphores | None,
        lane: int,
    ) -> None:
        """Until its group is set up, a seat has no peers to wait for."""
        seat.parameters, seat.semaphores, seat.lane = parameters, semaphores, lane
        self._kernels.clear()
