"""Sets the global random generators from a run's seeds and the place in its training."""

import random
import struct
import sys
from enum import IntEnum

import xxhash
from numpy import random as numpy_random


class Use(IntEnum):
    """What a key is for. Checkpoints rely on these numbers."""

    ORDER = 0
    LOADING = 1
    MICRO_BATCH = 2
    BEFORE = 3
    AFTER = 4
    END = 5


def key_for(seed: int, loop: int, use: Use, step: int, number: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack("<5Q", seed, loop, use, step, number))


class Seeds:
    """What a run's random numbers follow from: a seed each for PyTorch, NumPy and Python.

    `own` are those of this worker's script. `shared` are the job's, which are its first rank's.
    """

    def __init__(self) -> None:
        self.own = self.shared = (0, 0, 0)
        self._known = False

    def read_each(self) -> None:
        """From the three generators as the script has left them. Only the first read counts."""
        if not self._known:
            self._set(_torch_seed(), _hash(numpy_random.bytes(8)), random.getrandbits(64))

    def read_torch(self) -> None:
        """All three from PyTorch's, as in the workers of its DataLoader."""
        if not self._known:
            self._set(*[_torch_seed()] * 3)

    def _set(self, torch: int, numpy: int, python: int) -> None:
        self.own, self._known = (torch, numpy, python), True
        if not any(self.shared):  # A spare may have heard the job's before its script set any.
            self.shared = self.own


def draw_seeds() -> tuple[int, int, int]:
    """The next number of each generator."""
    torch = sys.modules.get("torch")
    number = torch.empty((), dtype=torch.int64, device="cpu").random_().item() if torch else 0
    return number, _hash(numpy_random.bytes(8)), random.getrandbits(64)


def seed_generators(seeds: tuple[int, int, int], key: int, gpu: int | None = None) -> None:
    """Those of the host, and PyTorch's for that GPU."""
    # torch.manual_seed would also go through every kind of device, which takes far longer.
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seeds[0] ^ key)
        if gpu is not None and torch.cuda.is_initialized():
            torch.cuda.default_generators[gpu].manual_seed(seeds[0] ^ key)
    numpy_random.seed((seeds[1] ^ key) >> 32)
    random.seed(seeds[2] ^ key)


def torch_gpu() -> int | None:
    """PyTorch's current GPU, if it uses any."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def _torch_seed() -> int:
    torch = sys.modules.get("torch")
    return _hash(torch.initial_seed() if torch else random.getrandbits(64))


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())
