"""What the GPU backends of one communicator share: the GPU, their checks and their warnings."""

import logging
import threading

from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.core.arrays import View
from elastic_comm.core.gpu_probe import require_gpu
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import arrays
from elastic_comm.cuda.device.driver import check, cu, device_at
from elastic_comm.cuda.device.staging import Staging, require_on
from elastic_comm.errors import ConfigError, Timeout

logger = logging.getLogger(__name__)

# A backend makes its caller wait once this many calls are unfinished.
PENDING_MAX = _engine.DeviceQueue.PENDING_MAX
# How long the work of a failed call may take to end. It may be queued behind the user's work.
GRACE_SECONDS = 2.0
STUCK = "work that was queued on its GPU did not end in time"
# Closed backends whose work may still run, from a graph or behind the user's work.
never_freed: set[object] = set()


class GpuContext:
    def __init__(self, ordinal: int) -> None:
        count = require_gpu()
        if not 0 <= ordinal < count:
            raise ConfigError(f"there is no GPU {ordinal}: this process sees {count}")
        self.ordinal, self.device = ordinal, device_at(ordinal)
        # Whoever holds this lock decides which call is next on the GPU.
        self.launch_lock = threading.RLock()
        self.staging = Staging(ordinal)
        self.stage, self.unstage = self.staging.stage, self.staging.unstage
        self.delivery = self.staging.delivery
        self._warnings_told: set[str] = set()

    def stream_of(self, call: Call) -> int:
        """The caller's current stream. It raises if the arrays are on another GPU."""
        view = view_of(call)
        require_on(self.ordinal, view)
        return arrays.current_stream(view)

    def require_uncaptured(self, call: Call, because: str) -> int:
        """As `stream_of`, for a call that cannot be part of a CUDA graph."""
        with self.device:
            if is_capturing(stream := self.stream_of(call)):
                raise ValueError(f"{call.signature} {because}, so no graph can capture it")
        return stream

    def warn_through_host(self, reason: str) -> None:
        self.warn_once(f"GPU arrays travel through the host, because {reason}")

    def warn_once(self, warning: str) -> None:
        if warning not in self._warnings_told:
            self._warnings_told.add(warning)
            logger.warning("%s", warning)


def view_of(call: Call) -> View:
    """Returns one of the arrays of a call on the GPU."""
    view = call.input or call.output
    assert view is not None
    return view


def is_capturing(stream: int) -> bool:
    """The device's context must be current."""
    return bool(check(cu.cuStreamIsCapturing(stream)))


def closed_error(group: Group) -> BaseException:
    return group.poll_error() or RuntimeError("the communicator is closed")


def give_up(group: Group) -> BaseException:
    """Revokes the generation because its GPU work does not end, and returns what to raise."""
    group.report_failure(STUCK)
    return group.poll_error() or Timeout(STUCK)
