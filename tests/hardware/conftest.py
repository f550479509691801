import os
import tempfile
from pathlib import Path

import pytest
from support import hardware


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("NCCL_"):
            monkeypatch.delenv(name)


@pytest.fixture
def trees():
    """In memory, since a tree has hundreds of files."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.path.isdir("/dev/shm") else None
    ) as folder:
        yield Path(folder)


@pytest.fixture
def dgx(trees, monkeypatch):
    return hardware.dgx_h100(trees / "dgx").install(monkeypatch)


@pytest.fixture
def pairs(trees, monkeypatch):
    return hardware.bridged_pairs(trees / "pairs").install(monkeypatch)


@pytest.fixture
def pcie(trees, monkeypatch):
    return hardware.pcie_only(trees / "pcie").install(monkeypatch)
