import os
import random
import signal
import time
from itertools import islice

import pytest

from safeloader import ConfigError, LoaderWarning, SafeDataLoader2, WorkerError

from torchdata.datapipes.iter import FileLister, IterableWrapper

from tests.pipelines import EPOCH_LIMIT, PIPELINES
from tests.runtime.test_faults import failing, raising, read_until, send_self
from tests.support import DI, MP, SEQ, W, is_gone, on_ranks, sharded, wait_until, worker_pids

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def augment(item):
    return item, random.random()


def make_loader(name, service=None, **options):
    # With no prefetching, a dead worker has not already sent all that it has.
    loader = SafeDataLoader2(
        PIPELINES[name](augment), None, service or MP(2, "fork", 0, 0), strictness="off", **options
    )
    loader.seed(3)
    return loader


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(pid))


def worker(index):
    return lambda loader: worker_pids(loader)[index]


def three_epochs(loader, victim=None, position=None):
    with loader:
        first = list(islice(loader, EPOCH_LIMIT))
        iterator = islice(loader, EPOCH_LIMIT)
        second = list(islice(iterator, position))
        if victim:
            kill(victim(loader))
        return [first, [*second, *iterator], list(islice(loader, EPOCH_LIMIT))]


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.one_in(7)
def test_killing_a_worker_at_each_position_leaves_the_stream_unchanged(name):
    expected = three_epochs(make_loader(name))
    for position in range(len(expected[1]) + 1):
        with pytest.warns(LoaderWarning, match="SIGKILL.*restart 1 of 1") as caught:
            got = three_epochs(make_loader(name, max_restarts=1), worker(position % 2), position)
        assert got == expected, position
        assert [each.category for each in caught].count(LoaderWarning) == 1


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_dead_dispatcher_is_replaced(method):
    expected = three_epochs(make_loader("dispatch"))
    loader = make_loader("dispatch", MP(2, method), max_restarts=1)
    with pytest.warns(LoaderWarning, match="dispatching process"):
        assert (
            three_epochs(loader, lambda loader: loader.reading_service._dispatch_process[0].pid, 3)
            == expected
        )


@pytest.mark.soak
def test_a_spawned_worker_is_replaced():
    expected = three_epochs(make_loader("batches", MP(1)))
    loader = make_loader("batches", MP(1, "spawn", 0, 0), max_restarts=1, timeout=2)
    with pytest.warns(LoaderWarning):
        assert three_epochs(loader, worker(0), 3) == expected


def test_a_worker_is_replaced_on_one_rank_without_the_other_noticing():
    def run(rank):
        expected = three_epochs(make_loader("batches", SEQ(DI(), MP(2))))
        loader = make_loader("batches", SEQ(DI(), MP(2, "fork", 0, 0)), max_restarts=1)
        return three_epochs(loader, rank and worker(0), 1) == expected

    assert on_ranks(run) == [True, True]


def test_when_the_restarts_are_used_up_the_error_tells_the_history():
    pipe = failing(sharded(10), 5, send_self(signal.SIGKILL))
    with SafeDataLoader2(pipe, reading_service=MP(2), max_restarts=2) as loader, pytest.warns(LoaderWarning):
        _, error = read_until(WorkerError, loader, "max_restarts=2 is used up")
    assert [line[:22] for line in str(error).splitlines()[1:]] == [
        f"  {n}. worker process 1 " for n in (1, 2, 3)
    ]


def test_each_epoch_has_its_own_restarts():
    with SafeDataLoader2(sharded(10), reading_service=MP(2, "fork", 0, 0), max_restarts=1) as loader:
        for _ in range(3):
            iterator = iter(loader)
            kill(worker_pids(loader)[0])
            with pytest.warns(LoaderWarning):
                assert list(iterator) == list(range(10))


def test_an_exception_is_not_retried():
    with SafeDataLoader2(failing(sharded(6), 3, raising(KeyError)), None, MP(2), max_restarts=3) as loader:
        iter(loader)
        pids = worker_pids(loader)
        assert read_until(KeyError, loader)[0] == [0, 1, 2]
        assert worker_pids(loader) == pids


def test_timeout_does_not_fire_while_a_replacement_makes_progress():
    pipe = sharded(30).map(lambda item: time.sleep(0.06) or item)
    with SafeDataLoader2(pipe, reading_service=MP(1, "fork", 0, 0), max_restarts=1, timeout=1) as loader:
        iterator = iter(loader)
        head = list(islice(iterator, 25))
        kill(worker_pids(loader)[0])
        with pytest.warns(LoaderWarning):
            assert [*head, *iterator] == list(range(30))


def test_a_replacement_with_less_data_is_an_error(tmp_path):
    for name in "abcdef":
        (tmp_path / name).touch()
    with SafeDataLoader2(FileLister(str(tmp_path)), None, MP(1, "fork", 0, 0), max_restarts=1) as loader:
        iterator = iter(loader)
        for path in islice(iterator, 4):
            os.remove(path)
        kill(worker_pids(loader)[0])
        with pytest.warns(LoaderWarning), pytest.raises(WorkerError, match="fewer items"):
            list(iterator)


@pytest.mark.parametrize(
    ("make_pipe", "reason"),
    [
        (lambda: W(8).random_split({"a": 1, "b": 1}, seed=None, target="a"), "seed=None"),
        (lambda: FileLister(".", non_deterministic=True), "no fixed order"),
        (lambda: IterableWrapper({"a", "b"}), "reads a set"),
    ],
)
def test_max_restarts_is_refused_where_a_restart_cannot_be_exact(make_pipe, reason):
    with pytest.raises(ConfigError, match=f"max_restarts.*{reason}"):
        SafeDataLoader2(make_pipe().sharding_filter(), None, MP(2, "spawn"), max_restarts=1, strictness="off")
