"""What upstream's scripts rely on, and the correct pipelines that upstream breaks."""

import bisect
import copy
import functools
import os
import pickle
import threading

import pytest

import safeloader
from safeloader import ConfigError, LintError, LintWarning, ReadingServiceInterface, SafeDataLoader2, Shuffle
from safeloader.graph.model import build_graph, check_depth

import torchdata.dataloader2 as upstream
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, Zipper
from torchdata.datapipes.map import SequenceWrapper

from tests.support import (
    DI,
    IP,
    LOCAL_SERVICES,
    MP,
    RANK_SERVICES,
    SEQ,
    START_METHODS,
    InMainProcess,
    SelfSharding,
    W,
    dispatched,
    in_processes,
    on_ranks,
    sharded,
    under_service,
    wait_until,
)

every_service = pytest.mark.parametrize("service", [*LOCAL_SERVICES, *RANK_SERVICES])
local_services = pytest.mark.parametrize("make_service", LOCAL_SERVICES.values(), ids=LOCAL_SERVICES)


def gathered(service, make_pipe, epochs=1, **options):
    """Everything that all ranks get, epoch by epoch."""

    def read(make_service):
        with SafeDataLoader2(make_pipe(), reading_service=make_service(), **options) as loader:
            return [list(loader) for _ in range(epochs)]

    return [
        [item for part in parts for item in part] for parts in zip(*under_service(service, read), strict=True)
    ]


def test_it_is_upstreams_loader_and_keeps_its_attributes():
    service = MP(2)
    with safeloader.DataLoader2(sharded(4), reading_service=service) as loader:
        assert isinstance(loader, upstream.DataLoader2)
        assert isinstance(iter(loader), upstream.DataLoader2Iterator)
        assert isinstance(loader.reading_service, MP)
        assert loader.reading_service._end_datapipe is loader.datapipe
        assert service._end_datapipe is None
    with pytest.raises(RuntimeError, match="shut down"):
        iter(loader)


def test_an_upstream_loader_in_the_same_process_is_unchanged():
    def run():
        with SafeDataLoader2(sharded(4), reading_service=MP(2)) as ours:
            list(ours)
            theirs = upstream.DataLoader2(sharded(4), reading_service=MP(2, None, 0, 0))
            return list(theirs), type(theirs.datapipe).__name__

    assert in_processes(run) == [([0, 1, 2, 3], "_IterateQueueDataPipes")]


@local_services
def test_a_second_iter_invalidates_the_first(make_service):
    with SafeDataLoader2(sharded(6), reading_service=make_service()) as loader:
        first = iter(loader)
        assert next(first) == 0
        second = iter(loader)
        with pytest.raises(RuntimeError, match="invalidated"):
            next(first)
        assert list(second) == list(range(6))


def test_the_iterator_passes_on_unknown_attributes():
    class Counting:
        def __iter__(self):
            return self

        def __next__(self):
            raise StopIteration

        def rows_read(self):
            return 42

    class Source(IterDataPipe):
        def __iter__(self):
            return Counting()

    iterator = iter(SafeDataLoader2(Source()))
    assert iterator.rows_read() == 42
    assert not hasattr(iterator, "missing")


@pytest.mark.parametrize("make_service", [IP, lambda: MP(2), lambda: SEQ(MP(2))])
@pytest.mark.parametrize(
    "source", [sharded, lambda count: dispatched(W(count)), lambda count: sharded(count).prefetch(2)]
)
def test_limit_pause_and_resume(make_service, source):
    with SafeDataLoader2(source(12), reading_service=make_service()) as loader:
        iterator = iter(loader)
        iterator.limit(3)
        assert list(iterator) == [0, 1, 2]
        assert list(iterator) == []
        iterator.resume()
        assert list(iterator) == [3, 4, 5]
        iterator.limit(None)
        iterator.resume()
        assert next(iterator) == 6
        iterator._pause()
        assert list(iterator) == []
        iterator.resume()
        assert list(iterator) == [7, 8, 9, 10, 11]

        iterator = iter(loader)
        iterator.limit(5)
        assert len(list(iterator)) == 5
        assert list(loader) == list(range(12))


def test_pause_and_resume_reach_stages_in_the_workers(tmp_path):
    class Pausing(IterDataPipe):
        def __iter__(self):
            yield from range(4)

        def pause(self):
            (tmp_path / f"paused-{os.getpid()}").touch()

        def resume(self):
            (tmp_path / f"paused-{os.getpid()}").unlink()

    with SafeDataLoader2(Pausing().sharding_filter(), reading_service=MP(2)) as loader:
        iterator = iter(loader)
        iterator._pause()
        assert len(list(tmp_path.iterdir())) == 2
        iterator.resume()
        assert not list(tmp_path.iterdir())


def test_a_custom_service_may_return_a_plain_iterable_and_sees_upstreams_calls():
    class Listing(ReadingServiceInterface):
        def __init__(self):
            self.calls = []

        def initialize(self, datapipe):
            return [item * 2 for item in datapipe]

        def initialize_iteration(self, seed_generator, iter_reset_fn=None):
            self.calls.append("begin")

        def finalize_iteration(self):
            self.calls.append("end")

        def finalize(self):
            self.calls.append("finalize")

    with SafeDataLoader2(W(3), reading_service=Listing()) as loader:
        assert list(loader) == list(loader) == [0, 2, 4]
    assert loader.reading_service.calls == ["begin", "end", "begin", "end", "end", "finalize"]


def test_a_subclass_of_a_service_keeps_its_overrides_and_is_supervised():
    class Doubling(MP):
        def initialize(self, datapipe):
            return super().initialize(datapipe.map(lambda item: item * 2))

        def initialize_iteration(self, seed_generator, iter_reset_fn=None):
            return super().initialize_iteration(seed_generator, lambda pipe: pipe.map(lambda item: item + 1))

    with SafeDataLoader2(sharded(5), reading_service=Doubling(2)) as loader:
        assert list(loader) == list(loader) == [1, 3, 5, 7, 9]
        assert isinstance(loader.reading_service, Doubling)


def test_a_subclass_that_bypasses_super_still_runs_and_is_told():
    class Direct(MP):
        def initialize(self, datapipe):
            return MP.initialize(self, datapipe)

    def run():
        with pytest.warns(safeloader.LoaderWarning, match="unsupervised"):
            return list(SafeDataLoader2(sharded(4), reading_service=Direct(2, None, 0, 0)))

    assert in_processes(run) == [[0, 1, 2, 3]]


def test_a_script_may_assign_the_datapipe():
    loader = SafeDataLoader2(None)
    with pytest.raises(RuntimeError, match="no pipe"):
        iter(loader)
    loader.datapipe = W(3)
    assert list(loader) == [0, 1, 2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_an_unstarted_loader_can_be_sent_to_another_process(clone):
    with clone(SafeDataLoader2(sharded(4), Shuffle(False), MP(2))) as loader:
        assert list(loader) == [0, 1, 2, 3]


def test_a_forked_process_starts_its_own_workers_and_leaves_its_parents_alone():
    with SafeDataLoader2(sharded(6), reading_service=MP(2)) as loader:
        iterator = iter(loader)
        assert next(iterator) == 0
        assert in_processes(lambda: (list(loader), loader.shutdown())[0]) == [list(range(6))]
        assert list(iterator) == [1, 2, 3, 4, 5]


def test_a_bare_map_datapipe_is_read_in_order():
    assert list(SafeDataLoader2(SequenceWrapper("abc"))) == ["a", "b", "c"]


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_unequal_counts_are_merged_in_turn(workers):
    keep = {0, 1, 3, 6, 7, 9, 12, 15}
    shares = [[item for item in range(worker, 16, workers) if item in keep] for worker in range(workers)]
    expected = [share[turn] for turn in range(8) for share in shares if turn < len(share)]
    with SafeDataLoader2(sharded(16).filter(keep.__contains__), reading_service=MP(workers)) as loader:
        assert list(loader) == list(loader) == expected


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.soak
def test_lambdas_closures_and_local_classes_reach_the_workers(method):
    class Sample:
        def __init__(self, value):
            self.value = value

    offset = 100
    service = MP(1, method, worker_init_fn=lambda pipe, info: pipe.map(lambda item: Sample(item + offset)))
    with SafeDataLoader2(sharded(3).map(lambda item: item * 2), reading_service=service) as loader:
        assert [(type(each), each.value) for each in loader] == [(Sample, 100), (Sample, 102), (Sample, 104)]


@pytest.mark.parametrize("make_service", [*LOCAL_SERVICES.values(), lambda: IP(prefetch_cnt=2)])
def test_an_item_that_is_an_exception_is_delivered(make_service):
    items = [ValueError("a"), StopIteration("b"), 3, KeyError("d")]
    with SafeDataLoader2(IterableWrapper(items).sharding_filter(), reading_service=make_service()) as loader:
        assert list(map(repr, loader)) == list(map(repr, items))


@every_service
@pytest.mark.one_in(3)
def test_a_stage_may_hold_what_cannot_be_pickled(service):
    lock = threading.Lock()

    class Holding(IterDataPipe):
        def __init__(self, source):
            self.source = source
            self.steps = [lambda item: item + 1]
            self.state = {"lock": lock}

        def __iter__(self):
            self.state["reading"] = (self.steps[0](item) for item in self.source)
            yield from self.state["reading"]

    epochs = gathered(
        service,
        lambda: Holding(W(8).shuffle().sharding_filter()),
        2,
        share=[lock],
        datapipe_adapter_fn=Shuffle(True),
    )
    assert [sorted(epoch) for epoch in epochs] == [list(range(1, 9))] * 2


@every_service
def test_adapters_are_applied_once_and_may_come_from_a_generator(service):
    def read(make_service):
        adapters = (each for each in [Shuffle(False), lambda pipe: pipe.map(lambda item: item + 1)])
        with SafeDataLoader2(W(8).shuffle().sharding_filter(), adapters, make_service()) as loader:
            loader.load_state_dict(loader.state_dict())
            return list(loader)

    results = under_service(service, read)
    assert all(each == sorted(each) for each in results)
    assert sorted(item for each in results for item in each) == list(range(1, 9))


@every_service
def test_strictness_and_rules_take_effect(service):
    def check(make_service):
        source = W(8).sharding_filter()
        wrong = source.zip(source)
        with pytest.raises(LintError, match="shared-datapipe") as refusal:
            SafeDataLoader2(wrong, reading_service=make_service())
        assert "shared-datapipe" in [each.rule for each in refusal.value.report.findings]
        for options in {"strictness": "lenient"}, {"rules": {"shared-datapipe": "warning"}}:
            with pytest.warns(LintWarning, match="shared-datapipe") as caught:
                SafeDataLoader2(wrong, reading_service=make_service(), **options)
            assert {each.filename for each in caught if each.category is LintWarning} == {__file__}
        assert not SafeDataLoader2(wrong, reading_service=make_service(), strictness="off").report.findings
        with pytest.raises(LintError, match="missing-batch"):
            SafeDataLoader2(source, reading_service=make_service(), rules={"missing-batch": "error"})
        return True

    assert all(under_service(service, check))


def test_the_lint_runs_again_if_the_process_group_has_changed():
    loader = SafeDataLoader2(W(8), reading_service=DI())

    def first_iter(rank):
        with pytest.raises(LintError, match="missing-sharding"):
            iter(loader)
        return [each.rule for each in loader.report.findings if each.severity == "error"]

    assert on_ranks(first_iter) == [["missing-sharding"]] * 2


def note_call(folder, kind, pipe, info, *seeds):
    with open(folder / f"{kind}-{info.worker_id}-of-{info.num_workers}", "a") as file:
        file.write("x")
    return pipe.map(lambda item: item + 100) if seeds else pipe


def hooks_for(folder, names):
    return {
        name: functools.partial(note_call, folder, kind)
        for name, kind in zip(names, ["init", "reset"], strict=True)
    }


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("workers", [None, 0, 2])
def test_hooks_run_once_per_worker_and_once_per_worker_and_epoch(tmp_path, workers, distributed):
    def read(rank=0):
        folder = tmp_path / str(rank)
        folder.mkdir()
        if workers is None:
            service = IP(**hooks_for(folder, ["init_fn", "reset_fn"]))
        else:
            service = MP(workers, **hooks_for(folder, ["worker_init_fn", "worker_reset_fn"]))
        with SafeDataLoader2(
            sharded(8), reading_service=SEQ(DI(), service) if distributed else service
        ) as loader:
            assert {item // 100 for _ in range(3) for item in loader} == {1}
        return {path.name: len(path.read_text()) for path in folder.iterdir()}

    count = workers or 1
    expected = {f"{kind}-{i}-of-{count}": n for kind, n in [("init", 1), ("reset", 3)] for i in range(count)}
    assert all(calls == expected for calls in (on_ranks(read) if distributed else [read()]))


def test_in_process_prefetching_reads_ahead_by_its_count(leaves_nothing):
    read = []
    with SafeDataLoader2(
        W(100).map(lambda item: read.append(item) or item), None, IP(prefetch_cnt=5)
    ) as loader:
        assert next(iter(loader)) == 0
        wait_until(lambda: len(read) >= 6)
        assert len(read) <= 7
        assert list(loader) == list(range(100))


@pytest.mark.parametrize(
    ("pipe", "init_fn"),
    [
        (SelfSharding(), None),
        (SelfSharding().sharding_filter(), None),
        (dispatched(SelfSharding()), None),
        (SelfSharding(), lambda pipe, info: pipe.filter(lambda item: item % 2 == info.worker_id)),
    ],
)
@pytest.mark.filterwarnings(r"ignore:warning\[missing-sharding\]")
def test_a_source_that_asks_for_its_worker_is_sharded_exactly_once(pipe, init_fn):
    with SafeDataLoader2(pipe, reading_service=MP(2, worker_init_fn=init_fn), strictness="lenient") as loader:
        assert list(loader) == list(loader) == list(range(12))


def test_a_stage_in_the_main_process_may_read_the_workers_again():
    with SafeDataLoader2(InMainProcess(sharded(5)).cycle(2), reading_service=MP(2)) as loader:
        assert list(loader) == list(loader) == [0, 1, 2, 3, 4] * 2


def test_a_disk_cache_of_more_than_a_thousand_files_is_read_again(tmp_path):
    names = [str(tmp_path / f"{index}.txt") for index in range(1100)]
    for name in names:
        with open(name, "w") as file:
            file.write("cached")
    pipe = IterableWrapper(names).on_disk_cache(filepath_fn=str).map(lambda name: (name, [b"new"]))
    assert list(SafeDataLoader2(pipe.end_caching(same_filepath_fn=True))) == names


@pytest.mark.parametrize("make_service", [IP, lambda: MP(2)])
def test_stacked_diamonds_take_no_exponential_time(make_service):
    pipe = W(4).shuffle().sharding_filter()
    for _ in range(60):
        left, right = pipe.fork(2)
        pipe = left.zip(right).map(lambda pair: pair[0])
    with SafeDataLoader2(InMainProcess(pipe), Shuffle(False), make_service()) as loader:
        assert len(loader) == 4
        assert (
            list(loader)
            == list(SafeDataLoader2.from_state(loader.state_dict(), make_service()))
            == [0, 1, 2, 3]
        )


@local_services
@pytest.mark.parametrize("deepen", [lambda pipe: pipe.map(id), lambda pipe: Zipper(*pipe.fork(2))])
@pytest.mark.one_in(7)
def test_the_deepest_accepted_graph_runs_and_a_deeper_one_is_refused(make_service, deepen):
    pipes = [sharded(2)]
    for _ in range(3000):
        pipes.append(deepen(pipes[-1]))

    def is_refused(pipe):
        try:
            check_depth(build_graph(pipe))
        except ConfigError:
            return True
        return False

    deepest = bisect.bisect(pipes, False, key=is_refused) - 1
    assert deepest > 100
    with SafeDataLoader2(pipes[deepest], None, make_service()) as loader:
        assert len(list(loader)) == 2
    with pytest.raises(ConfigError, match=r"stages in a row.*setrecursionlimit"):
        SafeDataLoader2(pipes[-1], reading_service=make_service())


@pytest.mark.parametrize("name", [name for name in safeloader.__all__ if name.endswith("Error")])
def test_errors_share_a_base_and_survive_pickling(name):
    error = pickle.loads(pickle.dumps(getattr(safeloader, name)("why")))
    assert isinstance(error, safeloader.SafeLoaderError)
    assert (type(error).__name__, str(error)) == (name, "why")
