"""Shorthand for pipelines and services, and real processes to run them in."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

ROOT = Path(__file__).parent.parent
MP, DI, IP, SEQ = (
    MultiProcessingReadingService,
    DistributedReadingService,
    InProcessReadingService,
    SequentialReadingService,
)
FORK = multiprocessing.get_context("fork")
START_METHODS = ["fork", "spawn", "forkserver"]
LOCAL_SERVICES = {"none": lambda: None, "IP": IP, "MP0": lambda: MP(0), "MP2": lambda: MP(2, "fork")}
RANK_SERVICES = {
    "DI": DI,
    "DI+IP": lambda: SEQ(DI(), IP()),
    "DI+MP": lambda: SEQ(DI(), MP(2, "fork")),
}

# The server then imports torch once, and not again in each of its workers.
multiprocessing.set_forkserver_preload(["safeloader"])


def soak(*values):
    """One case of a parametrized test, which only `.ci/dev soak` runs."""
    return pytest.param(*values, marks=pytest.mark.soak)


def W(count):
    return IterableWrapper(range(count))


def sharded(count):
    return W(count).sharding_filter()


def dispatched(pipe):
    return pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)


class InMainProcess(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def is_replicable(self):
        return False

    def __iter__(self):
        yield from self.source

    def __len__(self):
        return len(self.source)


class SelfSharding(IterDataPipe):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        yield from range(12) if info is None else range(info.id, 12, info.num_workers)

    def __len__(self):
        return 12


def worker_pids(loader):
    services = getattr(loader.reading_service, "reading_services", [loader.reading_service])
    return [process.pid for process, _, _ in services[-1]._worker_processes]


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.005)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def within(seconds):
    """For promised deadlines, with the slack that a busy machine needs."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


def shared_segments():
    return Path("/proc/self/maps").read_text().count("memfd:safeloader")


@dataclass
class Resources:
    children: set
    threads: set
    descriptors: int
    segments: int

    @classmethod
    def now(cls):
        # multiprocessing keeps these three for the life of the program.
        multiprocessing.resource_tracker.ensure_running()
        multiprocessing.forkserver.ensure_running()
        FORK.RawValue("q")
        gc.collect()
        me = psutil.Process()
        return cls(
            {p.pid for p in me.children(recursive=True)},
            set(threading.enumerate()),
            me.num_fds(),
            shared_segments(),
        )

    def assert_restored(self):
        now = Resources.now()
        assert now.children <= self.children
        assert now.threads <= self.threads
        assert now.descriptors <= self.descriptors
        assert now.segments <= self.segments


class Crashed:
    def __init__(self, exitcode):
        self.exitcode = exitcode


def in_processes(*functions, seconds=60):
    """Each function's result, from a process of its own. Whatever is left at the deadline is killed."""

    def run(function, sender):
        os.setpgid(0, 0)
        torch.set_num_threads(1)
        try:
            sender.send_bytes(pickle.dumps((True, function())))
        except BaseException:
            sender.send_bytes(pickle.dumps((False, traceback.format_exc())))

    started = []
    for function in functions:
        receiver, sender = FORK.Pipe(duplex=False)
        process = FORK.Process(target=run, args=(function, sender))
        process.start()
        sender.close()
        started.append((process, receiver))
    deadline = time.monotonic() + seconds
    try:
        outcomes = []
        for process, receiver in started:
            ready = multiprocessing.connection.wait([receiver, process.sentinel], deadline - time.monotonic())
            try:
                outcomes.append(pickle.loads(receiver.recv_bytes()) if ready else (False, "hung"))
            except EOFError:
                process.join()
                outcomes.append((True, Crashed(process.exitcode)))
    finally:
        for process, receiver in started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            process.close()
            receiver.close()
    failures = [result for succeeded, result in outcomes if not succeeded]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def on_ranks(function, world_size=2, seconds=60):
    """`function(rank)` on real gloo ranks."""

    def as_rank(rank):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
        return function(rank)

    with tempfile.TemporaryDirectory() as folder:
        return in_processes(*(lambda rank=rank: as_rank(rank) for rank in range(world_size)), seconds=seconds)


def under_service(name, function):
    """`function(make_service)` on each rank that the named service calls for."""
    if name in RANK_SERVICES:
        return on_ranks(lambda rank: function(RANK_SERVICES[name]))
    return [function(LOCAL_SERVICES[name])]


def script_environment():
    paths = filter(None, [str(ROOT), os.getenv("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


@contextlib.contextmanager
def script(folder, source, *arguments):
    """A script running in a new interpreter and its own process group, which is ended on leaving."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    process = subprocess.Popen(
        [sys.executable, str(path), *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        env=script_environment(),
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_script(folder, source, *arguments):
    with script(folder, source, *arguments) as process:
        output, errors = process.communicate(timeout=100)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
