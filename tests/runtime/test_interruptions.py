"""An exception from a signal handler, at any line of the main process, is the user's and spoils nothing."""

import contextlib
import dis
import linecache
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import safeloader
from safeloader import SafeDataLoader2
from safeloader.channel.chunks import Receiver
from safeloader.errors import raise_if_interruption

from tests.support import MP, sharded

pytestmark = pytest.mark.usefixtures("leaves_nothing")
PACKAGE = str(Path(safeloader.__file__).parent) + os.sep
RECEIVING = tuple(PACKAGE + folder for folder in ("channel", "workers"))
COUNT = 8


class Injector:
    """Notes the lines of our code that this process runs, and raises `error` at the first visit to one."""

    def __init__(self, folders, target=None, error=None):
        self.folders, self.target, self.error = folders, target, error
        self.lines, self.has_fired, self._pid = {}, False, os.getpid()

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(self.folders) or os.getpid() != self._pid:
            return None
        # No handler runs while they are deferred, nor as a `with` statement is left.
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and not is_leaving_with(frame) and not handlers_are_deferred():
            self.lines[line] = None
            if line == self.target:
                self.has_fired = True
                raise self.error
        return self._trace


def is_leaving_with(frame):
    """Python visits the line of a `with` again to call `__exit__`, and checks for no signal before that."""
    name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
    return is_with and name in ("LOAD_CONST", "PUSH_EXC_INFO", "WITH_EXCEPT_START", "POP_BLOCK", "SWAP")


def handlers_are_deferred():
    return signal.getsignal(signal.SIGINT) is not signal.default_int_handler


def batch_of(index):
    return {"index": index, "data": torch.full((40_000,), float(index))}


def read_epoch(loader, kept):
    """It drops some batches, so that segments are reused, and keeps the others."""
    for index, batch in enumerate(loader):
        assert (batch["index"], *batch["data"].aminmax()) == (index, index, index)
        if index % 3 == 0:
            kept.append(batch)
    return index + 1


def interrupt_each_line(folders, make_error, *, every=1, workers=1, after=lambda loader: None):
    def scenario(injector):
        after(loader)
        with injector:
            read_epoch(loader, kept)

    kept, fired = [], 0
    with SafeDataLoader2(sharded(COUNT).map(batch_of), None, MP(workers, "fork", 1, 0), timeout=30) as loader:
        read_epoch(loader, kept)
        scenario(survey := Injector(folders))
        for line in list(survey.lines)[::every]:
            injector, caught = Injector(folders, line, make_error()), None
            try:
                scenario(injector)
            except BaseException as error:
                caught = error
            assert caught is (injector.error if injector.has_fired else None), line
            assert not injector.has_fired or (caught.args, vars(caught)) == (("mine",), {}), line
            fired += injector.has_fired
            assert read_epoch(loader, kept) == COUNT, line
            assert all((each["data"] == each["index"]).all() for each in kept), line
            del kept[:-4]
            injector.error = caught = None  # Python can leak a trace function that raises.
    assert fired > len(survey.lines) / every * 0.7


def interrupted(loader):
    """So that the next epoch starts new processes."""
    with pytest.raises(TimeoutError), Injector(RECEIVING, FIRST_READ, TimeoutError):
        list(loader)


FIRST_READ = (
    sys.modules["safeloader.channel.chunks"].__file__,
    next(line for _, _, line in list(Receiver.accept.__code__.co_lines())[2:] if line),
)


@pytest.mark.soak
def test_a_timeout_at_a_sample_of_the_receiving_lines():
    interrupt_each_line(RECEIVING, lambda: TimeoutError("mine"), every=19)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_timeout_at_every_receiving_line():
    interrupt_each_line(RECEIVING, lambda: TimeoutError("mine"))


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("error", "every"), [(TimeoutError, 17), (KeyboardInterrupt, 19)])
def test_an_exception_at_a_sample_of_all_lines_of_an_epoch(error, every):
    interrupt_each_line((PACKAGE,), lambda: error("mine"), every=every, workers=2)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_an_exception_at_a_sample_of_the_lines_of_the_recovery_from_another():
    interrupt_each_line(RECEIVING, lambda: TimeoutError("mine"), every=11, workers=2, after=interrupted)


def test_a_real_alarm_is_never_lost_and_spoils_no_later_epoch():
    def ring(number, frame):
        raise TimeoutError("mine")

    def read_until_alarm(seconds):
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        for _ in range(5000):
            read_epoch(loader, [])

    before = signal.signal(signal.SIGVTALRM, ring)  # pytest-timeout has SIGALRM.
    try:
        with SafeDataLoader2(sharded(COUNT).map(batch_of), None, MP(2, "fork")) as loader:
            for attempt in range(6):
                with pytest.raises(TimeoutError, match=r"^mine$"):
                    read_until_alarm(0.001 + attempt * 0.004)
                assert read_epoch(loader, []) == COUNT
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.soak
def test_without_workers_the_loaders_own_work_between_items_swallows_no_timeout():
    class Counter:
        calls = 0

        def __call__(self, index):
            self.calls += 1
            return batch_of(index)

    folders = tuple(PACKAGE + each for each in ("engine/digests", "engine/snapshots"))
    loader = SafeDataLoader2(sharded(COUNT).map(Counter()))
    with Injector(folders) as survey:
        read_epoch(loader, [])
    assert survey.lines
    for line in survey.lines:
        with contextlib.suppress(TimeoutError), Injector(folders, line, TimeoutError) as injector:
            read_epoch(loader, [])
            assert not injector.has_fired, line
        assert read_epoch(loader, []) == COUNT


def test_dropping_a_batch_runs_no_python_code_that_could_swallow_ctrl_c():
    with SafeDataLoader2(sharded(COUNT).map(batch_of), None, MP(1, "fork")) as loader:
        batches = list(loader)
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    del batches  # This ends their loans and unmaps their segments.
    sys.setprofile(None)
    assert calls == []


@pytest.mark.parametrize(
    ("outcomes", "raised"),
    [
        ([ValueError, ValueError], None),
        ([TimeoutError, None], TimeoutError),
        ([TimeoutError, ValueError, ValueError], TimeoutError),
        ([ValueError, TimeoutError, ValueError], TimeoutError),
    ],
)
def test_an_interruption_is_told_from_a_failure_by_trying_again(outcomes, raised):
    first, *later = outcomes

    def operation():
        if outcome := later.pop(0):
            raise outcome

    with pytest.raises(raised) if raised else contextlib.nullcontext():
        raise_if_interruption(first(), operation)
    assert later == []
