import pytest
from support.workers import LONG_TIMEOUTS


@pytest.fixture
def patient(monkeypatch):
    """Commands keep a worker that only waits for a core."""
    for name, value in LONG_TIMEOUTS.items():
        monkeypatch.setenv(f"ELASTIC_COMM_{name.upper()}", str(value))
