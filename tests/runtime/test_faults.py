"""Each fault becomes an exception that names its cause, and leaves nothing behind."""

import functools
import os
import resource
import signal
import sys
import threading
import time

import psutil
import pytest
import torch

from safeloader import ConfigError, LoaderTimeoutError, SafeDataLoader2, WorkerError

from torchdata.datapipes.iter import IterDataPipe

from tests.support import (
    IP,
    MP,
    START_METHODS,
    InMainProcess,
    W,
    dispatched,
    is_gone,
    sharded,
    wait_until,
    within,
    worker_pids,
)

pytestmark = pytest.mark.usefixtures("leaves_nothing")
start_methods = pytest.mark.parametrize("method", START_METHODS)


def at(position, action, item):
    if item == position:
        action()
    return item


def failing(pipe, position, action):
    return pipe.map(functools.partial(at, position, action))


def send_self(number):
    return lambda: os.kill(os.getpid(), number)


def raising(error):
    def action():
        raise error()

    return action


def stalled_here():
    time.sleep(600)


def read_until(error, loader, match=None):
    items = []
    with pytest.raises(error, match=match) as caught:
        items.extend(iter(loader))
    return items, caught.value


@start_methods
@pytest.mark.one_in(3)
def test_a_killed_worker_is_named_with_its_signal_and_the_next_iter_works(method):
    with SafeDataLoader2(sharded(10**6), reading_service=MP(2, method)) as loader:
        iterator = iter(loader)
        next(iterator)
        os.kill(worker_pids(loader)[1], signal.SIGKILL)
        with within(2), pytest.raises(WorkerError, match=r"worker process 1 .*SIGKILL.*out of memory"):  # noqa: PT012
            for _ in iterator:
                time.sleep(0.01)  # The items that are already here would last far longer than the deadline.
        assert next(iter(loader)) == 0


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: sys.exit(0), "exited with code 0"),
        (send_self(signal.SIGTERM), "killed by SIGTERM"),
        (send_self(signal.SIGUSR1), "killed by SIGUSR1"),
    ],
)
def test_a_worker_that_exits_is_named_with_its_code(action, message):
    with SafeDataLoader2(failing(sharded(10), 4, action), reading_service=MP(2)) as loader:
        read_until(WorkerError, loader, f"worker process 0 .*{message}")


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_dead_dispatcher_is_named(method):
    pipe = dispatched(failing(W(10), 4, send_self(signal.SIGKILL)))
    with SafeDataLoader2(pipe, reading_service=MP(2, method)) as loader:
        read_until(WorkerError, loader, "dispatching process 0 .*SIGKILL")


def test_a_death_is_seen_while_waiting_for_another_worker():
    pipe = failing(failing(sharded(10), 0, stalled_here), 1, send_self(signal.SIGKILL))
    with SafeDataLoader2(pipe, reading_service=MP(2)) as loader, within(3):
        read_until(WorkerError, loader, "worker process 1")


def test_a_death_is_seen_though_a_child_of_the_worker_holds_its_pipes():
    release, hold = os.pipe()

    def fork_and_die():
        if os.fork() == 0:
            os.close(hold)
            os.read(release, 1)
        os._exit(9)

    try:
        with (
            SafeDataLoader2(failing(sharded(4), 2, fork_and_die), reading_service=MP(2, "fork")) as loader,
            within(3),
        ):
            read_until(WorkerError, loader, "code 9")
    finally:
        os.close(hold)
        os.close(release)


def test_a_worker_killed_in_mid_write_does_not_block_the_read():
    def without_shared_memory(pipe, info):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        return pipe

    pipe = sharded(4).map(lambda item: b"x" * (50_000_000 if item else 1))
    with SafeDataLoader2(pipe, reading_service=MP(1, worker_init_fn=without_shared_memory)) as loader:
        iterator = iter(loader)
        next(iterator)
        worker = psutil.Process(worker_pids(loader)[0])
        wait_until(lambda: worker.memory_info().rss and worker.status() == psutil.STATUS_SLEEPING)
        worker.kill()
        with within(2), pytest.raises(WorkerError, match="SIGKILL"):
            next(iterator)


@start_methods
@pytest.mark.one_in(3)
def test_an_exception_comes_after_the_items_before_it_and_the_next_iter_works(method):
    pipe = failing(sharded(10), 7, raising(lambda: ValueError("bad sample")))
    with SafeDataLoader2(pipe, reading_service=MP(2, method)) as loader:
        for _ in range(2):
            items, error = read_until(ValueError, loader)
            assert items == list(range(7))
            assert str(error).startswith("Caught ValueError in worker process 1.\nOriginal Traceback")
            assert "bad sample" in str(error)
            assert "in action" in str(error)


def test_an_exception_in_the_dispatcher_is_raised_at_once():
    pipe = dispatched(failing(W(10), 5, raising(lambda: KeyError("no such key"))))
    with SafeDataLoader2(pipe, reading_service=MP(2)) as loader, within(3):
        for _ in range(2):
            items, _ = read_until(KeyError, loader, "(?s)Caught KeyError in dispatching process.*no such key")
            assert items == list(range(5))


class FailsToOpen(IterDataPipe):
    """Not a generator, so it is `iter` that raises."""

    def __init__(self, action):
        self.action = action

    def __iter__(self):
        return self.action()


@pytest.mark.parametrize(
    ("arrange", "service"),
    [
        (lambda pipe: pipe, None),
        (lambda pipe: pipe, IP(prefetch_cnt=2)),
        (lambda pipe: pipe.sharding_filter(), MP(2, "fork")),
        (lambda pipe: pipe.sharding_filter(), MP(2, "forkserver")),
        (dispatched, MP(2, "fork")),
    ],
)
@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (FailsToOpen(raising(lambda: KeyError("no such table"))), KeyError, "no such table"),
        (failing(W(4), 0, lambda: sys.exit(3)), WorkerError, r"SystemExit\(3\) .* prefetching thread"),
    ],
)
def test_whatever_ends_a_prefetching_thread_is_raised(source, error, message, arrange, service):
    with SafeDataLoader2(arrange(source.prefetch(2)), reading_service=service) as loader, within(5):
        for _ in range(2):
            read_until(error, loader, message)


def test_exceptions_keep_their_type_and_attributes():
    class TwoArguments(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code
            self.lock = threading.Lock()

    class Fatal(BaseException):
        pass

    class OwnText(Exception):
        def __init__(self):
            self.lock = threading.Lock()

        def __str__(self):
            return f"locked: {self.lock.locked()}"

    def raised(action):
        with SafeDataLoader2(failing(sharded(2), 0, action), reading_service=MP(1)) as loader:
            return read_until((Exception, Fatal), loader)[1]

    assert type(raised(raising(Fatal))) is Fatal
    error = raised(raising(lambda: TwoArguments(404, "gone")))
    assert (type(error), error.code) == (TwoArguments, 404)
    assert "404: gone" in str(error)
    error = raised(raising(OwnText))
    assert isinstance(error, OwnText)
    assert "locked: False" in str(error)
    error = raised(lambda: open("/no/such/file"))  # noqa: SIM115
    assert (type(error), error.errno, error.filename) == (FileNotFoundError, 2, "/no/such/file")
    assert "Original Traceback" in str(error)
    error = raised(b"\xff".decode)
    assert (type(error), error.object) == (UnicodeDecodeError, b"\xff")
    assert "Original Traceback" in str(error.__cause__)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("hook", ["worker_init_fn", "worker_reset_fn"])
@pytest.mark.one_in(3)
def test_a_hook_that_raises_or_returns_none_is_reported(hook, method):
    def broken(*arguments):
        raise ZeroDivisionError("in the hook")

    for function, error, text in (
        (broken, ZeroDivisionError, "in the hook"),
        (lambda *_: None, ConfigError, f"{hook} returned None"),
    ):
        with SafeDataLoader2(sharded(4), reading_service=MP(2, method, **{hook: function})) as loader:
            read_until(error, loader, text)
            read_until(error, loader, text)


@start_methods
@pytest.mark.one_in(3)
def test_an_item_that_cannot_be_pickled_is_named_with_its_path(method):
    pipe = sharded(6).map(lambda item: {"meta": [0, threading.Lock() if item == 3 else item]})
    with SafeDataLoader2(pipe, reading_service=MP(1, method)) as loader:
        items, _ = read_until(WorkerError, loader, r"type dict .*item\['meta'\]\[1\] is a lock")
    assert len(items) == 3


def test_an_item_that_cannot_be_unpickled_comes_after_the_items_before_it():
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    with SafeDataLoader2(
        sharded(6).map(lambda item: Fragile() if item == 4 else item), None, MP(1)
    ) as loader:
        assert read_until(WorkerError, loader, "cannot be unpickled: ValueError")[0] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("method", "arrange"),
    [
        *((method, lambda stall: stall(sharded(10))) for method in START_METHODS),
        ("fork", lambda stall: stall(sharded(10)).prefetch(3)),
        ("fork", lambda stall: InMainProcess(stall(sharded(10))).prefetch(3)),
        ("fork", lambda stall: dispatched(stall(W(10)))),
    ],
)
@pytest.mark.one_in(5)
def test_a_stall_times_out_with_the_stack_after_the_items_before_it(method, arrange):
    pipe = arrange(lambda pipe: failing(pipe, 6, stalled_here))
    with SafeDataLoader2(pipe, reading_service=MP(2, method), timeout=1) as loader:
        iterator = iter(loader)
        assert [next(iterator) for _ in range(6)] == list(range(6))
        start = time.monotonic()
        with within(3), pytest.raises(LoaderTimeoutError, match=r"(?s)timeout=1 .*in stalled_here"):
            next(iterator)
        assert time.monotonic() - start >= 0.85


def test_a_stalled_worker_is_at_rest_so_that_its_stacks_can_be_read():
    def wakings():
        return sum(psutil.Process(each.id).num_ctx_switches().voluntary for each in worker.threads())

    with SafeDataLoader2(failing(sharded(10), 6, stalled_here), reading_service=MP(1)) as loader:
        iterator = iter(loader)
        assert [next(iterator) for _ in range(6)] == list(range(6))
        worker = psutil.Process(worker_pids(loader)[0])
        before = wakings()
        time.sleep(0.5)
        assert wakings() - before < 12  # A thread that looked for stranded items would wake 25 times.


def test_a_stopped_worker_times_out():
    with SafeDataLoader2(
        failing(sharded(10), 1, send_self(signal.SIGSTOP)), None, MP(2), timeout=0.5
    ) as loader:
        read_until(LoaderTimeoutError, loader, r"(?s)worker process 1 .*stopped")


def test_a_stalled_hook_times_out():
    service = MP(1, worker_init_fn=lambda pipe, info: stalled_here())
    with SafeDataLoader2(sharded(4), reading_service=service, timeout=0.5) as loader:
        read_until(LoaderTimeoutError, loader, "in stalled_here")


def test_time_that_the_user_does_not_wait_is_not_counted(tmp_path):
    def until_released():
        wait_until((tmp_path / "go").exists, 60)

    pipe = InMainProcess(failing(sharded(4), 1, until_released)).prefetch(2)
    with SafeDataLoader2(pipe, reading_service=MP(1), timeout=1) as loader:
        iterator = iter(loader)
        assert next(iterator) == 0
        time.sleep(1.5)  # A training step, during which the prefetching thread waits for the worker.
        (tmp_path / "go").touch()
        assert list(iterator) == [1, 2, 3]


@start_methods
@pytest.mark.parametrize("source", [sharded, lambda count: dispatched(W(count))])
@pytest.mark.one_in(5)
def test_a_break_leaves_a_full_next_epoch_and_a_quick_shutdown(method, source):
    loader = SafeDataLoader2(source(20_000), reading_service=MP(1 if method == "spawn" else 2, method))
    next(iter(loader))
    assert list(loader) == list(range(20_000))
    next(iter(loader))
    with within(2):
        loader.shutdown()


def test_a_notebook_goes_on_after_ctrl_c():
    def interrupt_parent():
        os.kill(os.getppid(), signal.SIGINT)
        stalled_here()

    with SafeDataLoader2(failing(sharded(10), 3, interrupt_parent), None, MP(1, "fork", 0, 0)) as loader:
        for _ in range(2):
            assert read_until(KeyboardInterrupt, loader)[0][:2] == [0, 1]


def test_dropping_the_last_reference_stops_the_workers():
    loader = SafeDataLoader2(sharded(10**6).map(lambda _: torch.zeros(100_000)), reading_service=MP(2))
    next(iter(loader))
    pids = worker_pids(loader)
    with within(2):
        del loader
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("tail", [lambda pipe: pipe, lambda pipe: InMainProcess(pipe).prefetch(2)])
def test_shutdown_kills_a_worker_that_is_stuck_and_ignores_sigterm(tail):
    def stuck():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stalled_here()

    loader = SafeDataLoader2(tail(failing(sharded(4), 1, stuck)), reading_service=MP(1))
    assert next(iter(loader)) == 0
    with within(5):
        loader.shutdown()


def test_loaders_are_built_and_run_in_several_threads_at_once():
    results = {}

    def read(count):
        pipe = W(count).shuffle().sharding_filter().map(lambda item: -item)
        for attempt in range(4):
            with SafeDataLoader2(pipe, reading_service=MP(2)) as loader:
                results[count, attempt] = sorted(-item for item in loader) == list(range(count))

    threads = [threading.Thread(target=read, args=(count,), daemon=True) for count in (101, 202, 303)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert list(results.values()) == [True] * 12
