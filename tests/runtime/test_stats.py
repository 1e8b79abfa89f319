import itertools
import sys
import time

import pytest

from safeloader import SafeDataLoader2, Stats
from safeloader.runtime import iterator as iterators

from tests.support import MP, W, sharded


@pytest.mark.parametrize("workers", [0, 2])
def test_waiting_is_the_time_inside_next(workers):
    pipe = sharded(12).map(lambda _: time.sleep(0.02))
    with SafeDataLoader2(pipe, None, MP(workers, "fork") if workers else None) as loader:
        assert loader.stats == Stats(0, 0, 0)
        for _ in range(2):
            began, inside = time.perf_counter(), 0
            iterator = iter(loader)
            for count in range(1, 14):
                inside -= time.perf_counter()
                next(iterator, None)
                inside += time.perf_counter()
                assert loader.stats.items == min(count, 12)
                time.sleep(0.004)
            assert 0.7 * inside < loader.stats.waiting <= inside
            assert loader.stats.waiting + 12 * 0.004 < loader.stats.seconds < time.perf_counter() - began
    assert loader.stats.items == 12


def test_the_figures_stand_after_a_break_and_leave_out_what_a_resume_skips():
    loader = SafeDataLoader2(W(50_000))
    assert len(list(itertools.islice(loader, 30_000))) == loader.stats.items == 30_000
    assert loader.stats == loader.stats
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == loader.stats.items == 20_000


@pytest.mark.parametrize(("inside", "outside"), [(3e-6, 1e-6), (1e-6, 9e-6)])
def test_light_items_are_sampled_and_the_estimate_is_close(inside, outside, monkeypatch):
    now = readings = 0

    def clock():
        nonlocal readings
        readings += 1
        return now

    def items():
        nonlocal now
        for index in range(100_000):
            now += inside * (128 if index % 256 == 0 else 128 / 255)  # As when items come in chunks.
            yield index

    monkeypatch.setattr(iterators, "perf_counter", clock)
    timer, tally = iterators.EpochTimer(), itertools.repeat(True, sys.maxsize)
    timer.count_with(tally)
    for _ in itertools.compress(timer.read(items, lambda: None), tally):
        now += outside
    found = timer.stats()
    assert (found.items, found.seconds) == (100_000, pytest.approx(now))
    assert found.waiting / found.seconds == pytest.approx(inside / (inside + outside), abs=0.05)
    assert readings < 2.2 * (now / 40e-6 + 1000)
