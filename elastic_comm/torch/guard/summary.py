"""Condenses a gradient to a few numbers, by which two workers' results can be compared."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from elastic_comm.api.integration import peak_kernel

Tensor = Any

LANES = 64  # Element i counts in lane i % LANES. One wrong element changes one lane.
_CHUNK = LANES << 16  # Elements. It bounds the copies that wider types take.
_NAMES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Summary(NamedTuple):
    peak: float  # The largest magnitude. It is NaN or infinite if any element is.
    # The rest is only in a detailed one.
    norm: float = 0.0
    sums: NDArray[np.float64] | None = None
    checksums: NDArray[np.int64] | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.peak)

    def distance(self, other: "Summary") -> float:
        """Relative to the larger. With details it estimates the norm of the difference."""
        if not (self.is_finite and other.is_finite):
            return 0.0 if self.is_finite == other.is_finite else math.inf
        if self.sums is not None and other.sums is not None:
            scale = max(self.norm, other.norm, math.hypot(*self.sums), math.hypot(*other.sums))
            if 0 < scale < math.inf:
                return math.hypot(*(self.sums - other.sums)) / scale
        return abs(self.peak - other.peak) / (max(self.peak, other.peak) or 1.0)


class Summariser:
    """Takes a gradient in pieces, on whichever stream has made each. Only `result` waits."""

    def __init__(self, device: Any, *, detailed: bool) -> None:
        self.is_detailed = detailed
        self._extremes: list[float] = []  # Of the pieces on the host.
        self._on_gpu: Tensor = None  # The peak of the others.
        if device is not None and device.type == "cuda":
            self._on_gpu = torch.zeros((), dtype=torch.float64, device=device)
        self._sent: tuple[Tensor, Any] | None = (
            None  # Its copy on the host, and when that is there.
        )
        self._details: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, piece: Tensor, factor: float = 1.0) -> None:
        """A contiguous piece can be multiplied first, in place. On a GPU that takes one pass."""
        if not piece.numel():
            return
        piece = (torch.view_as_real(piece) if piece.is_complex() else piece).contiguous()
        if piece.is_cuda:
            self._launch(piece, piece.numel(), factor)
        else:
            weighted = piece.detach() if factor == 1 else piece.mul_(factor)
            self._extremes += map(float, torch.aminmax(weighted))
        for chunk in piece.detach().view(-1).split(_CHUNK) if self.is_detailed else ():
            rows = torch.nn.functional.pad(chunk, (0, -len(chunk) % LANES)).view(-1, LANES)
            bits, wide = rows.view(_INTEGERS[rows.itemsize]), rows.double()
            checksums = bits.sum(0, dtype=torch.int64)
            self._details.append((torch.linalg.vector_norm(wide), wide.sum(0), checksums))

    def add_all(self, pieces: Iterable[Tensor]) -> None:
        """Neighbours in a GPU's memory take one launch. FSDP2's shards of a layer lie so."""
        first, length, end = None, 0, 0
        for piece in pieces:
            is_plain = piece.is_cuda and piece.dtype in _NAMES and piece.is_contiguous()
            if self.is_detailed or not is_plain or not piece.numel():
                self.add(piece)
                continue
            if first is not None and (piece.data_ptr() != end or piece.dtype != first.dtype):
                self._launch(first, length, 1.0)
                first = None
            if first is None:
                first, length = piece, 0
            length, end = length + piece.numel(), piece.data_ptr() + piece.nbytes
        if first is not None:
            self._launch(first, length, 1.0)

    def _launch(self, first: Tensor, length: int, factor: float) -> None:
        if self._on_gpu is None:  # The model is on the host, but something in `state` is not.
            self._on_gpu = first.new_zeros((), dtype=torch.float64)
        gpu, self._sent = first.get_device(), None
        array = first.data_ptr(), length, _NAMES[first.dtype]
        stream = torch._C._cuda_getCurrentRawStream(gpu)
        peak_kernel(gpu).launch(*array, factor, self._on_gpu.data_ptr(), stream)

    def send_to_host(self) -> None:
        """The current stream must have waited for all that `add` has run on."""
        if self._on_gpu is not None and self._sent is None:
            copy = self._on_gpu.to("cpu", non_blocking=True)
            self._sent = copy, torch.cuda.current_stream(self._on_gpu.device).record_event()

    def result(self) -> Summary:
        self.send_to_host()
        extremes = self._extremes
        if self._sent is not None:
            copy, arrival = self._sent
            arrival.synchronize()
            extremes = [*extremes, float(copy)]
        peak = float(np.abs(extremes).max(initial=0.0))
        if not self.is_detailed:
            return Summary(peak)
        sums, checksums = torch.zeros(LANES).double(), torch.zeros(LANES).long()
        for _, own_sums, own_checksums in self._details:
            sums += own_sums.cpu()
            checksums += own_checksums.cpu()
        norm = math.hypot(*(float(norm) for norm, _, _ in self._details))
        return Summary(peak, norm, sums.numpy(), checksums.numpy())


def arithmetic_of(device: Any) -> int:
    """Honest workers with the same number give the same bits. With 0 they need not."""
    threads, is_promised = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    if device is not None and device.type == "cuda":
        is_promised &= not torch.backends.cudnn.benchmark
        kind = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
    else:
        is_promised |= threads == 1
        kind = torch.backends.cpu.get_cpu_capability(), threads
    return (
        xxhash.xxh32_intdigest(repr((torch.__version__, kind)).encode()) + 1 if is_promised else 0
    )
