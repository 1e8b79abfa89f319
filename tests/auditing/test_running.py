"""Where the audit runs, what it does with crashes and hangs, and what it leaves behind."""

import os
import random
import signal
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

from safeloader import ConfigError, SafeDataLoader2, audit, lint
from safeloader.auditing import engine

from tests.support import DI, MP, SEQ, W, is_gone, on_ranks, run_script, script, sharded, wait_until, within


def stall(item):
    threading.Event().wait()


@pytest.mark.soak
def test_the_pipe_the_service_and_the_generators_are_untouched(leaves_nothing):
    pipe, service = (
        W(8).shuffle().sharding_filter().batch(3, drop_last=True).collate(),
        SEQ(DI(), MP(2, "fork")),
    )
    before = random.getstate(), torch.get_rng_state().tolist(), dict(vars(pipe)), lint(pipe).findings
    assert audit(pipe, service, world_size=2, uneven_ranks="keep", epochs=1).ok
    assert (random.getstate(), torch.get_rng_state().tolist(), vars(pipe), lint(pipe).findings) == before
    assert not dist.is_initialized()
    assert service.reading_services[1].worker_reset_fn is None


@pytest.mark.parametrize(("service", "ranks"), [(None, 1), (MP(2, "fork"), 1), (DI(), 2)])
def test_a_crash_is_reported_with_its_stage(service, ranks, leaves_nothing):
    def decode(item):
        return 1 / (item - 3)

    report = audit(sharded(8).map(decode), service, world_size=ranks)
    assert not report.ok
    assert "ZeroDivisionError" in report.failure
    assert report.failed_stage == "map(decode)"


@pytest.mark.parametrize("service", [None, MP(2, "fork")])
def test_a_death_is_reported(service, leaves_nothing):
    report = audit(sharded(8).map(lambda item: os.kill(os.getpid(), signal.SIGKILL)), service)
    assert "SIGKILL" in report.failure
    assert "max_restarts" not in report.failure


@pytest.mark.parametrize("service", [None, MP(2, "fork")])
def test_a_hang_is_reported_with_its_stack(service, leaves_nothing):
    with within(10):
        report = audit(sharded(8).map(stall), service, timeout=0.5)
    assert "hung" in report.failure
    assert "in stall" in report.failure
    assert (report.ok, report.failed_stage) == (False, "map(stall)")


def test_what_cannot_be_copied_is_reported_unless_it_is_shared():
    pipe = W(3)
    pipe.lock = threading.Lock()
    assert "IsolationError" in audit(pipe).failure
    assert audit(pipe, share=[pipe.lock]).ok


def test_the_callers_own_process_group_is_left_working():
    def on_rank(rank):
        if rank == 0:
            assert audit(sharded(9), DI(), world_size=3, epochs=1).ok
            assert audit(W(4), DI()).ok
        total = torch.ones(1)
        dist.all_reduce(total)
        return total.item()

    assert on_ranks(on_rank) == [2, 2]


@pytest.mark.soak
def test_a_script_needs_no_main_guard_even_for_workers_that_import_it(tmp_path):
    source = """
        import multiprocessing
        import safeloader as sl
        from torchdata.datapipes.iter import IterableWrapper

        def double(item):
            return 2 * item

        multiprocessing.set_forkserver_preload(["safeloader"])
        service = sl.MultiProcessingReadingService(2, "forkserver")
        print(sl.audit(IterableWrapper(range(6)).map(double), service, progress=True).duplicated)
    """
    result = run_script(tmp_path, source)
    assert result.stdout == "6\n", result.stderr
    assert "samples" in result.stderr


def test_its_processes_end_when_the_caller_is_killed(tmp_path):
    source = """
        import os, time
        import safeloader as sl
        from torchdata.datapipes.iter import IterableWrapper

        pipe = IterableWrapper([0]).map(lambda item: (os.write(1, b"reading\\n"), time.sleep(100)))
        sl.audit(pipe, sl.MultiProcessingReadingService(1, "fork"), world_size=2)
    """
    with script(tmp_path, source) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["reading\n"] * 2
        started = psutil.Process(process.pid).children(recursive=True)
        assert len(started) == 4
        process.kill()
        wait_until(lambda: all(is_gone(each.pid) for each in started))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"datapipe": [1]}, "IterableWrapper"),
        ({"datapipe": None}, "not None"),
        ({"datapipe": SafeDataLoader2(W(1))}, "not a loader"),
        ({"datapipe": W(3).cycle()}, "endless"),
        ({"datapipe": W(10**9)}, "needs a limit"),
        ({"reading_service": MP}, "Make an instance"),
        ({"world_size": 0}, "world_size"),
        ({"epochs": 1.5}, "epochs"),
        ({"key": "id"}, "function of one sample"),
        ({"key": lambda: 0}, "function of one sample"),
        ({"limit": 0}, "limit"),
        ({"timeout": 0}, "timeout"),
        ({"seed": "1"}, "seed"),
        ({"uneven_ranks": "pad"}, "uneven_ranks"),
        ({"share": 3}, "share"),
        ({"progress": "yes"}, "progress"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        audit(**{"datapipe": W(3), **arguments})


def test_a_pipe_that_only_reading_shows_to_be_huge_needs_a_limit(monkeypatch):
    monkeypatch.setattr(engine, "MOST_WITHOUT_LIMIT", 100)
    with pytest.raises(ConfigError, match="needs a limit"):
        audit(W(1000).filter(bool))
