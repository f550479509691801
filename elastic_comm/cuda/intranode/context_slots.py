"""How a rank's groups share its one scratch. kernels/context_switch.cu switches between them."""

from ctypes import Structure, c_uint64, sizeof
from dataclasses import dataclass
from typing import Any

from elastic_comm.core import _engine
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import Arguments
from elastic_comm.cuda.intranode import copy_engine
from elastic_comm.cuda.intranode.semaphores import StreamSemaphores

CONTEXT_SLOTS_MAX = 256
_CONTEXT_SLOT_BYTES = abi.CHANNELS_MAX * abi.PACK_BYTES
_CONTEXT_SLOTS_OFFSET = copy_engine.AREA_OFFSET + copy_engine.AREA_BYTES
# Where the whole group's parameters are kept.
WHOLE_PARAMS_OFFSET = _CONTEXT_SLOTS_OFFSET + CONTEXT_SLOTS_MAX * _CONTEXT_SLOT_BYTES
# The scratch holds the kernels' own data, a bounce buffer, the copy engine's area and the context
# slots.
ALL_BYTES = WHOLE_PARAMS_OFFSET + sizeof(abi.GroupParams)
# The count of barriers wraps within the first calls, where tests see it, rather than after days.
_FIRST_BARRIER = (1 << 32) - 8


class _ContextSwitch(Structure):
    _fields_ = (
        ("outgoing", c_uint64),
        ("incoming", c_uint64),
        ("first_flag", c_uint64),
        ("whole_group", c_uint64),
    )


@dataclass(eq=False)
class ContextSlot:
    """Holds an inactive group's channel counters.

    Groups with the same ranks in the same order share a slot, and the first slot is the whole
    group's.
    """

    index: int
    parameters: abi.GroupParams
    lane: int = 0  # The lane under which a fault is reported during a switch away from this slot.
    semaphores: StreamSemaphores | None = None

    @property
    def first_flag(self) -> int:
        return int(self.parameters.epoch << 32 | _FIRST_BARRIER)

    @property
    def address(self) -> int:
        return int(self.parameters.own + _CONTEXT_SLOTS_OFFSET + self.index * _CONTEXT_SLOT_BYTES)


class ContextSwitcher:
    """Tracks which slot of a generation is active, in the order in which the host queues calls."""

    def __init__(self, whole_slot: ContextSlot) -> None:
        self.whole_slot = self.active = whole_slot
        # The host cannot see a graph's replay. So after a capture, each call ends by switching back
        # to `whole_slot`.
        self.returns_to_whole = False
        self.function: Any = None
        self._launch = abi.Launch(first_phase=1, end_phase=abi.ALL_PHASES)
        self._kernels: dict[tuple[ContextSlot, ContextSlot], tuple[Arguments, _engine.Kernel]] = {}

    def switch_to(
        self, context_slot: ContextSlot, stream: int, timeout: float, ticket: int = 0
    ) -> None:
        """Queues the switch, on a stream that is ordered after the last call."""
        if self.active.semaphores:
            self.active.semaphores.wait_until_closed(stream)
        self.launch(self.active, context_slot, stream, timeout, ticket)
        self.active = context_slot

    def launch(
        self,
        outgoing: ContextSlot,
        incoming: ContextSlot,
        stream: int,
        timeout: float,
        ticket: int = 0,
    ) -> None:
        if (outgoing, incoming) not in self._kernels:
            whole_group = (
                outgoing.parameters.own + WHOLE_PARAMS_OFFSET if outgoing is self.whole_slot else 0
            )
            slots = _ContextSwitch(
                outgoing.address, incoming.address, incoming.first_flag, whole_group
            )
            arguments = Arguments(outgoing.parameters, self._launch, slots)
            self._kernels[outgoing, incoming] = (
                arguments,
                arguments.kernel(self.function, 1, abi.CHANNELS_MAX),
            )
        launch = self._launch
        launch.call_number, launch.ticket = outgoing.lane << 32, ticket
        launch.timeout_nanoseconds = int(timeout * 1e9)
        self._kernels[outgoing, incoming][1].launch(stream)

    def set_up(
        self,
        context_slot: ContextSlot,
        parameters: abi.GroupParams,
        semaphores: StreamSemaphores | None,
        lane: int,
    ) -> None:
        """Gives a slot its group's peers. Until then it has none to wait for."""
        context_slot.parameters = parameters
        context_slot.semaphores = semaphores
        context_slot.lane = lane
        self._kernels.clear()
