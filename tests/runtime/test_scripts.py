"""Faults that need an interpreter of their own: its end, Ctrl-C, and its being killed."""

import os
import signal

import pytest

from tests.support import START_METHODS, is_gone, run_script, script, soak, wait_until, within

# Every spawned worker, and every fork server, takes seconds to import torch.
start_methods = pytest.mark.parametrize("method", ["fork", soak("spawn"), soak("forkserver")])

TRAINING = """
    import sys, threading, time
    from safeloader import MultiProcessingReadingService, SafeDataLoader2
    from torchdata.datapipes.iter import IterableWrapper

    LOCK = threading.Lock()  # A spawned worker must find its own, not a pickled one.

    def load(item):
        with LOCK:
            return item if item < 2 else sum(range(10**12))  # Stuck, and holding the GIL.

    if __name__ == "__main__":
        def guarded(item):
            return item

        pipe = IterableWrapper(range(9)).sharding_filter().map(load).map(guarded)
        service = MultiProcessingReadingService(2, sys.argv[1], 0, 0)
        loader = SafeDataLoader2(pipe, reading_service=service)
        for item in loader:
            if item == 1:
                print(*(worker.pid for worker, _, _ in loader.reading_service._worker_processes), flush=True)
                if sys.argv[2] == "break":
                    break
"""


def workers_of(process):
    pids = [int(pid) for pid in process.stdout.readline().split()]
    assert len(pids) == 2, process.stderr.read()
    return pids


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.soak
def test_a_script_that_breaks_ends_quietly(tmp_path, method):
    with script(tmp_path, TRAINING, method, "break") as process:
        pids = workers_of(process)
        _, errors = process.communicate(timeout=15)
        assert (process.returncode, errors) == (0, "")
        assert all(map(is_gone, pids))


@start_methods
@pytest.mark.soak
def test_ctrl_c_gives_one_traceback(tmp_path, method):
    with script(tmp_path, TRAINING, method, "wait") as process:
        pids = workers_of(process)
        os.killpg(process.pid, signal.SIGINT)
        with within(2):
            assert "Traceback" in process.stderr.readline()
        errors = process.stderr.read()
        assert (errors.count("Traceback"), errors.count("KeyboardInterrupt")) == (0, 1)
        assert all(map(is_gone, pids))


@start_methods
def test_workers_exit_when_the_parent_is_killed(tmp_path, method):
    with script(tmp_path, TRAINING, method, "wait") as process:
        pids = workers_of(process)
        process.kill()
        wait_until(lambda: all(map(is_gone, pids)), 5)


@pytest.mark.soak
def test_a_spawning_script_without_a_main_guard_is_told_so(tmp_path):
    source = """
        from safeloader import MultiProcessingReadingService, SafeDataLoader2
        from torchdata.datapipes.iter import IterableWrapper

        pipe = IterableWrapper(list(range(10**6))).sharding_filter()
        list(SafeDataLoader2(pipe, reading_service=MultiProcessingReadingService(1, "spawn")))
    """
    result = run_script(tmp_path, source)
    assert "WorkerError: worker process 0" in result.stderr
    assert '`if __name__ == "__main__":`' in result.stderr.splitlines()[-1]


@pytest.mark.soak
def test_a_script_that_leaves_live_loaders_in_globals_ends_quietly(tmp_path):
    pytest.importorskip("dill")  # It keeps the script's globals alive while other modules are emptied.
    source = """
        from safeloader import InProcessReadingService, MultiProcessingReadingService, SafeDataLoader2
        from torchdata.datapipes.iter import IterableWrapper
        import dill

        pipe = IterableWrapper(range(90)).shuffle().sharding_filter().prefetch(2)
        services = None, InProcessReadingService(prefetch_cnt=2), MultiProcessingReadingService(2, "fork")
        unread = [SafeDataLoader2(pipe, reading_service=each) for each in services]
        iterators = [iter(SafeDataLoader2(pipe, reading_service=each)) for each in services]
        print(len([next(each) for each in iterators]))
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "3\n", "")


@pytest.mark.soak
def test_a_script_that_leaves_a_copied_loader_in_globals_ends_quietly(tmp_path):
    pytest.importorskip("dill")
    source = """
        import copy
        from safeloader import SafeDataLoader2
        from torchdata.datapipes.iter import IterableWrapper
        import dill

        iterator = iter(copy.deepcopy(SafeDataLoader2(IterableWrapper(range(90)).prefetch(2))))
        print(next(iterator))
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")
