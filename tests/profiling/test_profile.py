"""A stage's share of the time, wherever it stands, and what the report says of it."""

import json
import queue
import threading
import time

import pytest
import torch

from safeloader import ConfigError, profile
from safeloader.cli import main
from safeloader.profiling import engine

from torchdata.datapipes.iter import IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

from tests.support import DI, IP, MP, SEQ, InMainProcess, W, dispatched, on_ranks, sharded

pytestmark = pytest.mark.usefixtures("leaves_nothing")
COUNT = 40


def compute(seconds):
    """By the thread's own clock, so that a busy machine does not change the shares."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def slow(item):
    compute(0.0021)
    return item


def quick(item):
    compute(0.0009)
    return item


def fetch(item):
    time.sleep(0.01)
    return item


class slow_stage(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from map(slow, self.source)


class OwnThread(slow_stage):
    def __iter__(self):
        items = queue.SimpleQueue()
        thread = threading.Thread(target=lambda: [*map(items.put, self.source), items.put(None)])
        thread.start()
        yield from iter(items.get, None)
        thread.join()


def behind_a_demux():
    def slow_classifier(item):
        return slow(item) // 2 % 2

    left, right = sharded(COUNT).demux(2, slow_classifier)
    return left.concat(right).map(quick)


PIPELINES = {
    "function": lambda: sharded(COUNT).map(quick).map(slow).batch(4),
    "users-stage": lambda: slow_stage(sharded(COUNT).map(quick)),
    "before-users-stage": lambda: InMainProcess(sharded(COUNT).map(slow)).map(quick),
    "arm-of-a-join": lambda: sharded(COUNT).map(quick).zip(sharded(COUNT).map(slow)),
    "behind-prefetch": lambda: sharded(COUNT).map(slow).prefetch(4).map(quick),
    "behind-users-thread": lambda: OwnThread(sharded(COUNT).map(quick).map(slow)),
    "map-style": lambda: SequenceWrapper(range(COUNT)).map(slow).map(quick).shuffle().sharding_filter(),
    "demux": behind_a_demux,
    "dispatcher": lambda: dispatched(W(COUNT).map(slow)).map(quick),
}


def row(report, name):
    (found,) = (stage for stage in report.stages if name in stage.name)
    return found


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
def test_a_stage_that_takes_70_percent_is_reported_within_10_points(make, workers, monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 4 * COUNT)  # One stall behind the GIL would decide a short run.
    report = profile(make(), MP(workers, "fork") if workers else None, seconds=60)
    assert report.bottleneck is row(report, "slow")
    # The channel's own cost depends on the machine and its load, so the 70% are of the pipeline's stages.
    stages = sum(stage.share for stage in report.stages if stage.step is not None)
    assert report.bottleneck.share / stages == pytest.approx(0.7, abs=0.1), str(report)
    assert report.bottleneck.cpu > report.bottleneck.waiting
    assert sum(stage.share for stage in report.stages) == pytest.approx(1)


def test_the_threads_of_a_threadpool_map_are_counted():
    report = profile(sharded(COUNT).threadpool_map(slow, max_workers=1).map(quick), seconds=60)
    assert report.bottleneck is row(report, "slow")
    assert report.bottleneck.cpu == pytest.approx(0.0021 * COUNT, rel=0.3)


@pytest.mark.parametrize("service", [IP(), IP(prefetch_cnt=2), MP(2, "fork"), MP(2, "forkserver")])
def test_rows_have_counts_summed_over_workers_and_the_functions_place(service):
    pipe = W(COUNT).sharding_filter().map(slow).filter(lambda item: item < 20).batch(5)
    report = profile(pipe, service, seconds=60)
    counts = [(row(report, name).items_in, row(report, name).items) for name in ("slow", "filter(", "batch")]
    assert (counts, report.items) == ([(40, 40), (40, 20), (20, 4)], 4)
    assert row(report, "slow").location.endswith(f"test_profile.py:{slow.__code__.co_firstlineno}")
    assert row(report, "slow").seconds == pytest.approx(0.0021 * COUNT, rel=0.2)


class Costly:
    def __reduce__(self):
        return quick, (slow(0),)


def test_serialising_has_rows_of_its_own():
    report = profile(sharded(COUNT).map(lambda _: Costly()), MP(2, "fork"), seconds=60)
    channel = [(stage.process, stage.name, stage.items) for stage in report.stages[3:]]
    assert channel == [
        ("worker", "serialising", COUNT),
        ("worker", "channel", COUNT),
        ("main", "deserialising", COUNT),
        ("main", "channel", COUNT),
    ]
    assert report.stages[3].cpu == pytest.approx(0.0021 * COUNT, rel=0.2)
    assert report.stages[5].cpu == pytest.approx(0.0009 * COUNT, rel=0.3)
    assert "fewer and larger" in report.advice[0]


def test_a_stage_that_a_hook_adds_gets_a_row():
    service = MP(2, "fork", worker_init_fn=lambda pipe, info: pipe.map(slow))
    report = profile(sharded(COUNT).map(quick), service, seconds=60)
    assert (report.bottleneck.name, report.bottleneck.items) == ("map(slow)", COUNT)
    assert row(report, "quick").items == COUNT


@pytest.mark.parametrize(
    ("pipe", "workers", "cores", "advice"),
    [
        (sharded(10).map(slow), 0, 8, "Use more workers"),
        (sharded(20).map(slow), 2, 2, "all 2 cores are in use"),
        (sharded(10).map(fetch), 0, 8, "Use threadpool_map in place of map"),
        (sharded(10).threadpool_map(fetch, max_workers=2), 0, 8, "raise its max_workers"),
        (W(10).map(slow).sharding_filter(), 2, 8, "each of 2 workers repeats it for every sample"),
        (dispatched(W(20).map(slow)), 2, 8, "dispatching process alone"),
        (InMainProcess(sharded(20)).map(slow), 2, 8, "main process alone"),
    ],
)
def test_the_advice_fits_the_bottleneck(pipe, workers, cores, advice, monkeypatch):
    monkeypatch.setattr(engine, "_cores", lambda: cores)
    report = profile(pipe, MP(workers, "fork") if workers else None, seconds=60)
    assert advice in report.advice[0], report


@pytest.mark.parametrize("service", [None, MP(2, "fork")])
def test_it_stops_on_time_though_no_item_comes(service):
    report = profile(sharded(10**6).map(fetch).shuffle(buffer_size=10**6), service, seconds=0.1)
    assert (report.items, report.bottleneck.name) == (0, "map(fetch)")
    assert "No item reached the end" in str(report)


def test_each_rank_profiles_its_own_share():
    def run(rank):
        report = profile(W(4).cycle().sharding_filter().map(slow), SEQ(DI(), IP()), seconds=0.1 + rank / 10)
        return report.bottleneck.name

    assert on_ranks(run) == ["map(slow)"] * 2


def test_it_leaves_the_pipe_and_the_generators_as_they_were():
    pipe, before = W(9).shuffle().map(lambda _: torch.rand(1)), torch.get_rng_state()
    assert profile(pipe).items == 9
    assert torch.equal(torch.get_rng_state(), before)
    assert len(list(pipe)) == 9


def test_an_error_in_a_stage_is_raised():
    with pytest.raises(ZeroDivisionError):
        profile(sharded(4).map(lambda item: 1 / item), MP(1, "fork"))


@pytest.mark.parametrize(
    ("pipe", "seconds", "message"),
    [(W(1), 0, "positive"), (W(1), "5", "positive"), (None, 1, "DataPipe"), (W(0), 1, "nothing to profile")],
)
def test_what_cannot_be_profiled_is_refused(pipe, seconds, message):
    with pytest.raises(ConfigError, match=message):
        profile(pipe, seconds=seconds)


def test_a_users_name_stays_text_in_the_table_and_the_picture():
    def named(item):
        return slow(item)

    named.__name__ = 'a<script>"\x1b[2J&b'
    report = profile(W(10).map(named))
    assert "a&lt;script&gt;&quot;\\x1b[2J&amp;b" in report._repr_html_()
    assert "\x1b" not in str(report)
    assert json.loads(report.to_json())["bottleneck"]["name"] == f"map({named.__name__})"
    source = report.to_graphviz().source
    assert '0 [fillcolor="#ff' in source
    assert '1 [fillcolor="#f0' in source or '1 [fillcolor="#f1' in source


def test_the_command_prints_a_table_or_only_json(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "profiled.py").write_text(
        "import time\nfrom torchdata.datapipes.iter import IterableWrapper\n"
        "def load(item):\n    print('noise', flush=True)\n    time.sleep(0.01)\n"
        "def make_pipe():\n    return IterableWrapper(range(8)).sharding_filter().map(load)\n"
    )
    assert main(["profile", "profiled.py:make_pipe", "--workers", "2", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["workers"], report["items"], report["bottleneck"]["location"]) == (2, 8, "profiled.py:3")
    assert main(["profile", "profiled.py:make_pipe"]) == 0
    assert "bottleneck: map(load) at profiled.py:3" in capfd.readouterr().out
    assert main(["profile", "profiled.py:make_pipe", "--seconds", "-1"]) == 2
