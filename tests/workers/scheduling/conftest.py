import pytest

from tests.support import simulation as simulated


@pytest.fixture
def no_faults(monkeypatch):
    monkeypatch.setattr(simulated, "is_faulty", lambda prefix: False)
    monkeypatch.setattr(simulated, "next_token", lambda prefix: simulated.digest(prefix) % 2)
