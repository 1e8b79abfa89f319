import collections
import gc
import itertools
import os
import signal

import pytest

import safeloader  # noqa: F401 (repairs torchdata for every test module)

from tests.support import Resources

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.path.exists("/proc") else "lo0")
# A shell's background job ignores Ctrl-C, and so would the scripts that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `one_in(n)`, all but every nth case are left to the soak."""
    numbers = collections.defaultdict(itertools.count)
    for item in items:
        marker = item.get_closest_marker("one_in")
        if marker and not item.get_closest_marker("soak") and next(numbers[item.function]) % marker.args[0]:
            item.add_marker("soak")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each leak check spends its time collecting among the imported modules.


@pytest.fixture
def leaves_nothing():
    """Fails the test if it leaves a process, thread, descriptor or shared memory behind."""
    before = Resources.now()
    yield
    before.assert_restored()
