import gc
import os
import signal

import pytest

import safeloader  # noqa: F401 (repairs torchdata for every test module)

from tests.support import Resources

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.path.exists("/proc") else "lo0")
# A shell's background job ignores Ctrl-C, and so would the scripts that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each leak check spends its time collecting among the imported modules.


@pytest.fixture
def leaves_nothing():
    """Fails the test if it leaves a process, thread, descriptor or shared memory behind."""
    before = Resources.now()
    yield
    before.assert_restored()
