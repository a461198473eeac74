import pytest

from embedserve.engine.storage import locks, log
from loadtests.simulation.machine.disk import SimulatedDisk


@pytest.fixture(autouse=True)
def no_timers(monkeypatch):
    """The log syncs only when asked to, so that a seed decides the order of all disk operations."""
    monkeypatch.setattr(log, "SYNC_INTERVAL_S", 3600)
    monkeypatch.setattr(log, "MAX_LAG_S", 3600)
    monkeypatch.setattr(locks, "WAIT_S", 0.1)


@pytest.fixture
def disk():
    return SimulatedDisk()
