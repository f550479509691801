import pytest
from support.workers import PATIENT


@pytest.fixture
def patient(monkeypatch):
    """Commands keep a worker that only waits for a core."""
    for name, value in PATIENT.items():
        monkeypatch.setenv(f"ELASTIC_COMM_{name.upper()}", str(value))
