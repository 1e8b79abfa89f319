"""Processes that a stage starts, and failures of the loader's own code in a worker."""

import concurrent.futures
import errno
import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil
import pytest

from safeloader import SafeDataLoader2, WorkerError
from safeloader.channel.chunks import Sender
from safeloader.workers.process import handlers_deferred

from torchdata.datapipes.iter import IterDataPipe

from tests.support import FORK, MP, W, is_gone, sharded, wait_until, worker_pids

pytestmark = pytest.mark.usefixtures("leaves_nothing")


class Pooled(IterDataPipe):
    def __init__(self, source, make_pool):
        self.source, self.make_pool = source, make_pool

    def __iter__(self):
        with self.make_pool(2) as pool:
            yield from pool.map(abs, list(self.source))


@pytest.mark.parametrize("make_pool", [multiprocessing.Pool, concurrent.futures.ProcessPoolExecutor])
def test_a_stage_may_use_a_pool_of_processes(make_pool):
    pipe = Pooled(sharded(8), lambda size: make_pool(size))
    with SafeDataLoader2(pipe, reading_service=MP(2, "fork")) as loader:
        assert list(loader) == list(loader) == list(range(8))


def start_stubborn_children(item):
    def stay():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(60)

    FORK.Process(target=stay).start()
    start_stubborn_children.pool = FORK.Pool(1)
    start_stubborn_children.pool.apply_async(time.sleep, (60,))
    return item


@pytest.mark.parametrize("end", ["shutdown", "worker killed", "main process killed"])
def test_a_workers_children_end_with_it(end):
    ours, theirs = FORK.Pipe()

    def train():
        with SafeDataLoader2(sharded(1).map(start_stubborn_children), None, MP(1, "fork")) as loader:
            list(loader)
            theirs.send(worker_pids(loader))
            theirs.recv()

    trainer = FORK.Process(target=train)
    trainer.start()
    with ours, theirs:
        assert ours.poll(30)
        worker = psutil.Process(*ours.recv())
        children = worker.children(recursive=True)
        assert len(children) >= 2
        if end == "shutdown":
            ours.send(None)
        else:
            (worker if end == "worker killed" else trainer).kill()
        try:
            wait_until(lambda: all(is_gone(each.pid) for each in [worker, *children]))
        finally:
            trainer.kill()
            trainer.join()
            trainer.close()


@pytest.mark.parametrize("method", ["taken", "flush_stranded"])
def test_a_failure_of_the_workers_own_loop_or_thread_is_reported_with_its_cause(method, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOBUFS, "No buffer space available")

    monkeypatch.setattr(Sender, method, fail)
    pipe = sharded(1000).map(lambda item: time.sleep(0.05))
    with (
        SafeDataLoader2(pipe, reading_service=MP(1, "fork")) as loader,
        pytest.raises(WorkerError, match=r"worker process 0 .* after OSError: .*No buffer space"),
    ):
        list(loader)


def test_a_deferred_handler_runs_after_the_block_though_another_thread_gets_the_signal():
    def handler(number, frame):
        raise TimeoutError

    def receive_in_a_thread():
        with handlers_deferred():
            thread = threading.Thread(
                target=lambda: signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
            )
            thread.start()
            thread.join()
            os.kill(os.getpid(), signal.SIGUSR1)
            steps.append("finished")

    steps, before = [], signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            receive_in_a_thread()
        assert (steps, signal.getsignal(signal.SIGUSR1)) == (["finished"], handler)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_idle_worker_gives_back_the_memory_of_its_shuffle_buffer():
    kept = []

    def load(index):
        item = bytes([1]) * 50_000
        kept.append(bytes(600))  # Something that stays, so that the heap cannot simply shrink from its end.
        return item

    pipe = sharded(3000).map(load).shuffle(buffer_size=3000).map(len)
    with SafeDataLoader2(pipe, None, MP(1, "fork", 0, 0), strictness="off") as loader:
        items = iter(loader)
        next(items)
        worker = psutil.Process(*worker_pids(loader))
        full = worker.memory_info().rss
        assert len(list(items)) == 2999
        wait_until(lambda: worker.memory_info().rss < full - 110_000_000)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this policy")
def test_only_the_workers_run_as_batch_jobs():
    pipe = W(2).sharding_filter().map(lambda _: os.sched_getscheduler(0))
    with SafeDataLoader2(pipe, reading_service=MP(2, "fork")) as loader:
        assert list(loader) == [os.SCHED_BATCH] * 2
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
