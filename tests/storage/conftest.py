import os

import pytest

from safeloader.storage import retries

from tests.storage.server import serving


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.001)


@pytest.fixture
def server(short_waits, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as running:
        yield running


@pytest.fixture
def attributes(tmp_path):
    try:
        os.setxattr(tmp_path, "user.test", b"1")
    except (OSError, AttributeError):
        pytest.skip("needs extended attributes")
