"""What a run of chaos is asked to do."""

from dataclasses import dataclass

SLACK_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class Options:
    workers: int = 4  # On this host.
    hosts: int = 1
    spares: int = 3  # Warming up on the GPU, since CUDA takes seconds to start.
    device: str = "cpu"
    shared_gpu: bool = False  # Other programs use it, so its free memory says nothing.
    message_bytes: int = 256 << 10
    state_bytes: int = 4 << 20
    step_seconds: float = 0.02
    patience: float = SLACK_SECONDS  # Beyond what timeouts explain, until a wait is a hang.
    controller_pid: int | None = None  # Only ever read about, in /proc.
