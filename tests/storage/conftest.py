import pytest

from safeloader.storage import retries


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.001)
