"""With default settings nothing is lost, leaked or waited for without end."""

import base64
import itertools
import json
import pickle
import threading
import time
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

import cloudpickle
import pytest
import torch

from safeloader import (
    CheckpointableReadingServiceInterface,
    ConfigError,
    LoaderTimeoutError,
    LoaderWarning,
    RankError,
    ReadingServiceInterface,
    SafeDataLoader2,
    SafeLoaderError,
    Shuffle,
    StateError,
)
from safeloader.workers import supervisor

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer

from tests.checkpoint import recorded
from tests.support import DI, IP, LOCAL_SERVICES, MP, SEQ, InMainProcess, W, dispatched, on_ranks, sharded

pytestmark = pytest.mark.timeout(60)
SERVICES = pytest.mark.parametrize("service", [IP, lambda: MP(2, "fork")], ids=["IP", "MP2"])
OFF = {"resume-differs": "off"}


def epoch(pipe, service=None, count=None, **options):
    with SafeDataLoader2(pipe, None, service, **options) as loader:
        return list(islice(loader, count))


def state_of(pipe, count=3, service=None, **options):
    with SafeDataLoader2(pipe, None, service, **options) as loader:
        loader.seed(1)
        list(islice(loader, count))
        return loader.state_dict(include_datapipe=False)


def resumed(pipe, state, service=None, **options):
    with SafeDataLoader2(pipe, None, service, **options) as loader:
        loader.load_state_dict(state)
        return list(loader)


def shards_of_90_and_10():
    return IterableWrapper([range(90), range(90, 100)]).sharding_filter().flatmap(list)


def test_uneven_ranks_deliver_every_sample():
    first, second = on_ranks(lambda rank: epoch(shards_of_90_and_10(), DI()))
    assert len(first) == len(second)
    assert sorted(first + second) == list(range(100))


def test_ranks_that_share_no_data_need_no_argument():
    assert on_ranks(lambda rank: epoch(W(3 + rank), strictness="off")) == [[0, 1, 2], [0, 1, 2, 3]]


def test_a_fullsync_in_the_pipeline_still_ends_the_epoch_at_the_shortest_rank():
    def run(rank):
        with SafeDataLoader2(sharded(8).fullsync().batch(2), None, DI()) as loader:
            return len(loader), list(loader)

    assert on_ranks(run, 3) == [(1, [[0, 3]]), (1, [[1, 4]]), (1, [[2, 5]])]


def test_an_item_that_cannot_pass_between_ranks_is_an_error_with_the_way_out():
    def run(rank):
        with pytest.raises((ConfigError, RankError), match='uneven_ranks="drop"'):
            epoch(shards_of_90_and_10().map(lambda item: threading.Lock()), DI())
        return len(epoch(sharded(7).map(lambda item: threading.Lock()), DI()))

    assert on_ranks(run) == [3, 3]


@pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
def test_an_epoch_that_an_older_release_began_ends_as_it_would_have_and_the_next_is_balanced():
    recording = recorded.load("ranks-drop", 2)

    def run(rank):
        with SafeDataLoader2(recorded.uneven(), None, DI()) as loader:
            loader.load_state_dict(recording["states"][0])
            first, state = list(islice(loader, 5)), loader.state_dict(include_datapipe=False)
            loader.load_state_dict(state)
            return recorded.summary(first + list(loader)), len(list(loader))

    assert on_ranks(run) == [(epochs[0], 475) for epochs in recording["epochs"]]


def fails_on_5(item):
    return 1 // (item != 5) * item


class Failing(IterDataPipe):
    def __iter__(self):
        yield from map(fails_on_5, range(9))


@pytest.mark.parametrize("make_service", LOCAL_SERVICES.values(), ids=LOCAL_SERVICES)
@pytest.mark.parametrize(
    "pipe", [sharded(9).map(fails_on_5), Failing().sharding_filter()], ids=["map", "stage"]
)
@pytest.mark.parametrize("optimize", [True, False])
def test_an_epoch_that_an_error_cut_short_does_not_pass_for_a_whole_one(make_service, pipe, optimize):
    with SafeDataLoader2(pipe, None, make_service(), optimize=optimize) as loader:
        items = iter(loader)
        with pytest.raises(ZeroDivisionError) as first:
            list(items)
        assert "max_skipped" in str(first.value)
        with pytest.raises(SafeLoaderError, match=r"ZeroDivisionError ended this epoch.*max_skipped"):
            next(items)
        assert list(items) == []
        assert next(iter(loader)) == 0


@SERVICES
@pytest.mark.parametrize("count", [3, None])
def test_only_the_last_seed_before_iter_counts(service, count):
    pipe = W(20).shuffle().sharding_filter()
    state = state_of(pipe, count, service())

    def after(*seeds):
        with SafeDataLoader2(pipe, None, service()) as loader:
            loader.load_state_dict(state)
            for seed in seeds:
                loader.seed(seed)
            return list(loader), list(loader)

    assert after(0, 1) == after(0, 2, 1, 1) == after() != after(0) == after(1, 0) == after(0, 1, 0)


class Fetch:
    def __init__(self, api_key, offset=0, **_):
        self.api_key, self.offset = api_key, offset

    def __call__(self, item, **_):
        return item


class Client(IterDataPipe):
    def __init__(self, source, api_key):
        self.source, self.api_key = source, api_key

    def __iter__(self):
        yield from self.source


WITH_KEY = {
    "object": lambda key: W(9).map(Fetch(key)),
    "partial": lambda key: W(9).map(partial(Fetch(None), api_key=key)),
    "stage": lambda key: Client(W(9), key),
    "mapping": lambda key: Client(W(9), {key: [key]}),
    "path": lambda key: Client(W(9), Path(f"/keys/{key}.pem")),
    "long": lambda key: Client(W(9), "x" * 5000 + key),
}


@pytest.mark.parametrize("make", WITH_KEY.values(), ids=WITH_KEY)
def test_a_changed_key_is_named_but_never_shown_and_can_be_accepted(make):
    state = state_of(make("hunter2"))
    assert b"hunter" not in pickle.dumps(state)
    with pytest.raises(
        StateError, match=r'(?s)argument \S*api_key of.*rules=\{"resume-differs": "off"\}'
    ) as error:
        resumed(make("hunter3"), state)
    assert "hunter" not in str(error.value)
    assert resumed(make("hunter3"), state, rules=OFF) == list(range(3, 9))


def test_the_strictness_governs_changed_arguments():
    state, pipe = state_of(W(9).map(Fetch("a"))), W(9).map(Fetch("a", 1))
    for options in {"rules": {"resume-differs": "warning"}}, {"strictness": "lenient"}:
        with pytest.warns(LoaderWarning, match=r"fn\.offset"):
            assert resumed(pipe, state, **options) == list(range(3, 9))


def test_the_strings_of_an_older_state_are_not_shown_either():
    state, pipe = recorded.load("draws-numpy", 2)["states"][0], recorded.CASES["draws-torch"].make()
    with pytest.raises(StateError, match=r"(?s)argument library of.*resume-differs") as error:
        SafeDataLoader2(pipe, None, MP(2), rules=recorded.RULES).load_state_dict(state)
    assert not {"numpy", "torch"} & set(str(error.value).split('"'))
    SafeDataLoader2(pipe, None, MP(2), rules=recorded.RULES | OFF).load_state_dict(state)


def far_apart(key, size):
    pipe = W(9).map(Fetch(key))
    for _ in range(150):
        pipe = pipe.map(Fetch("same"))
    return pipe.batch(size)


@pytest.mark.parametrize(
    ("saved", "now"),
    [
        (W(9).map(Fetch("a")).batch(2), W(9).map(Fetch("b")).batch(3)),
        (W(9).map(Fetch("a")), W(9).map(Fetch("a")).map(str)),
        (W(9).shuffle(buffer_size=3), W(9).shuffle(buffer_size=4)),
        (far_apart("a", 2), far_apart("b", 3)),
    ],
    ids=["batch", "stage", "buffer", "beyond the stages that are shown"],
)
def test_other_stages_or_settings_of_built_in_ones_cannot_be_accepted(saved, now):
    with pytest.raises(StateError, match="another pipeline") as error:
        resumed(now, state_of(saved), rules=OFF)
    assert "resume-differs" not in str(error.value)


@pytest.mark.parametrize("kind", [list, torch.tensor, lambda items: [f"/data/{each}" for each in items]])
def test_other_data_in_a_source_can_be_accepted(kind):
    state, other = state_of(IterableWrapper(kind(range(90)))), kind([*range(50), 0, *range(51, 90)])
    with pytest.raises(StateError, match="resume-differs"):
        resumed(IterableWrapper(other), state)
    assert resumed(IterableWrapper(other), state, rules=OFF) == list(other[3:])


def test_the_credentials_in_a_list_of_urls_are_neither_saved_nor_shown():
    def urls(count):
        return IterableWrapper(
            [f"https://me:hunter@host{n}/{n}.tar?signature=hunter/{n}" for n in range(count)]
        )

    state = state_of(urls(6))
    (_, _, names), *_ = json.loads(state["safeloader"]["pipeline"])["contents"]["files"].values()
    assert b"hunter" not in pickle.dumps(state) + zlib.decompress(base64.b64decode(names))
    with pytest.raises(StateError, match=r"5\.tar\S* \(gone\)") as error:
        resumed(urls(5), state)
    assert "hunter" not in str(error.value)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class Restoring(CheckpointableReadingServiceInterface):
    def initialize(self, datapipe):
        return datapipe

    def checkpoint(self):
        return b"position"

    def restore(self, datapipe, serialized_state):
        return datapipe


@pytest.fixture
def code(tmp_path):
    """A pickle, and a check that it has not run."""
    yield pickle.dumps(Touches(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def test_a_loader_with_its_own_pipe_takes_only_the_seeds_from_upstreams_state(code):
    theirs = DataLoader2(W(12).shuffle(), None, IP())
    theirs.seed(4)
    state = theirs.state_dict() | {"serialized_datapipe": code}
    with SafeDataLoader2(W(12).shuffle(), None, IP()) as loader:
        loader.load_state_dict(state)
        assert code not in loader.state_dict().values()
        assert list(loader) == list(theirs)
        with pytest.raises(StateError, match="randomness_state"):
            loader.load_state_dict(state | {"randomness_state": (4, True, code, code)})
    with pytest.warns(LoaderWarning, match="only the seeds"):
        resumed(W(12), state | {"reading_service_state": code}, SEQ(Restoring()))


@pytest.mark.parametrize("is_nested", [False, True])
def test_no_code_runs_from_the_state_of_a_chain_of_services(code, is_nested):
    service = SEQ(SEQ(Restoring())) if is_nested else SEQ(Restoring())
    state = state_of(W(9), service=service)
    assert resumed(W(9), state, service)
    with pytest.raises(StateError, match="reading_service_state"):
        resumed(W(9), state | {"reading_service_state": pickle.dumps([code]) if is_nested else code}, service)


def is_even(item):
    return item % 2 == 0


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (sharded(4).filter(is_even).cycle(), [0, 2] * 3),
        (sharded(1).cycle(), [0] * 6),
        (dispatched(W(1)).cycle(), [0] * 6),
    ],
    ids=["filtered", "too few shards", "dispatched"],
)
def test_a_cycle_over_an_empty_share_ends_and_the_others_go_on(pipe, expected, optimize):
    assert epoch(pipe, MP(2, "fork"), 6, optimize=optimize, strictness="off") == expected


@SERVICES
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("limit", [None, 5])
def test_a_cycle_that_is_empty_everywhere_raises(service, optimize, limit):
    with pytest.raises(ConfigError, match="nothing to repeat"):
        epoch(
            sharded(4).filter(lambda item: False).cycle().header(limit),
            service(),
            optimize=optimize,
            strictness="off",
        )


def test_an_empty_cycle_in_a_mixture_raises():
    with pytest.raises(ConfigError, match="nothing to repeat"):
        epoch(SampleMultiplexer({W(4).cycle(): 1, W(0).cycle(): 1}, seed=0), count=50, strictness="off")


def test_a_pass_that_is_empty_by_chance_does_not_end_a_cycle():
    calls = itertools.count(1)
    assert epoch(W(1).filter(lambda item: next(calls) in (3, 40)).cycle(), count=2, strictness="off") == [
        0,
        0,
    ]


def test_cycles_over_empty_shares_on_ranks():
    def run(rank):
        with pytest.raises(ConfigError, match="nothing to repeat"):
            epoch(sharded(4).filter(lambda item: False).cycle(), DI())
        return epoch(sharded(4).filter(is_even).cycle(), DI(), 3)

    assert on_ranks(run) == [[0] * 3, [2] * 3]


def slow(item, seconds):
    time.sleep(seconds if item == 2 or seconds < 0.5 else 0)
    return item


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_stalled_worker_is_an_error_unless_timeout_is_none(monkeypatch, prefetch):
    def run(seconds, **options):
        pipe = sharded(6).map(partial(slow, seconds=seconds))
        return epoch(InMainProcess(pipe).prefetch(2) if prefetch else pipe, MP(1, "fork"), **options)

    monkeypatch.setattr(supervisor, "_STALL_SECONDS", 0.8)
    with pytest.raises(LoaderTimeoutError, match=r"(?s)timeout.*in slow"):
        run(60)
    assert run(1.1, timeout=None) == run(0.2) == list(range(6))


def test_the_default_timeout_does_not_count_a_training_step(monkeypatch):
    monkeypatch.setattr(supervisor, "_STALL_SECONDS", 0.8)
    pipe = InMainProcess(sharded(4).map(partial(slow, seconds=1.1))).prefetch(4)
    with SafeDataLoader2(pipe, None, MP(1, "fork")) as loader:
        items = iter(loader)
        next(items)
        time.sleep(1.1)
        assert list(items) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
@pytest.mark.parametrize("delivered", [10**18, 2**63 - 1, 2**63])
@pytest.mark.parametrize("uneven_ranks", ["drop", "balance"])
def test_a_position_far_past_the_end_is_refused_on_another_topology(delivered, uneven_ranks):
    state = state_of(sharded(100), service=MP(2, "fork"), uneven_ranks=uneven_ranks)
    state["safeloader"]["delivered"] = delivered
    with pytest.raises(StateError, match=r"only 100|delivered"):
        resumed(sharded(100), state, uneven_ranks=uneven_ranks)


def test_a_position_past_the_end_is_refused_once_every_rank_has_run_out():
    state = on_ranks(lambda rank: state_of(sharded(100), None, DI()))[0]
    state["safeloader"] |= {"delivered": 51, "finished": False}
    with pytest.raises(StateError, match="only 100"):
        resumed(sharded(100), state)


@pytest.mark.parametrize(
    "arguments",
    [
        {"share": itertools.repeat([])},
        {"datapipe_adapter_fn": itertools.repeat(Shuffle())},
        {"epoch_length": 2**63},
    ],
    ids=lambda each: next(iter(each)),
)
def test_an_argument_without_end_is_refused(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        SafeDataLoader2(W(3), **arguments)


@pytest.mark.parametrize("optimize", [True, False])
def test_the_iterator_passes_on_the_attributes_of_a_services_own(optimize):
    class Reader:
        def __init__(self, pipe):
            self.pipe, self.count = pipe, 0

        def __iter__(self):
            self.items = iter(self.pipe)
            return self

        def __next__(self):
            self.count += 1
            return next(self.items)

    class Service(ReadingServiceInterface):
        def initialize(self, datapipe):
            return Reader(datapipe)

    items = iter(SafeDataLoader2(W(3), None, Service(), optimize=optimize))
    assert (items.count, next(items), items.count) == (0, 0, 1)


@SERVICES
@pytest.mark.parametrize("optimize", [True, False])
def test_a_users_stage_keeps_its_class_while_the_loader_runs(service, optimize):
    class Names(InMainProcess):
        def __iter__(self):
            for item in self.source:
                yield item, type(self) is self.__class__, type(self.source) is self.source.__class__

    class Derived(Names):
        pass

    before = dict(vars(Names))
    with SafeDataLoader2(
        Derived(Names(InMainProcess(sharded(4)))), None, service(), optimize=optimize
    ) as loader:
        items = iter(loader)
        item, *kept = next(items)
        assert [*item[:2], *kept] == [0, True, True, True]
        assert [each[0] for each in Names(W(2))] == [0, 1]
        assert b"safeloader.engine" not in cloudpickle.dumps(Names)
        assert len(list(items)) == 3
    assert vars(Names)["__iter__"] is before["__iter__"]
