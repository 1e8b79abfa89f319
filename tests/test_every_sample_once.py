"""The rules that are checked at run time, and the generators that are shared before a sharder."""

import io
import os
import random
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import RandomSampler, WeightedRandomSampler, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import LintError, LintWarning, LoaderWarning, RankError, SafeDataLoader2, StateError

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe, SampleMultiplexer
from torchdata.datapipes.map import MapDataPipe

from tests.support import DI, MP, SEQ, W, on_ranks

COUNT = 1000
QUIET = {"missing-sharding": "advice", "unsynced-randomness": "off", "unseeded-generator": "off"}


class Source(IterDataPipe):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        yield from self.make()


class Stage(IterDataPipe):
    def __init__(self, source, make=iter):
        self.source, self.make = source, make

    def __iter__(self):
        yield from self.make(self.source)


def shuffled(items):
    items = list(items)
    random.shuffle(items)
    return items


def unseeded(items):
    items = list(items)
    random.Random().shuffle(items)
    return items


def noise():
    return random.Random().random()


def in_chunks():
    for start in range(0, COUNT, 250):
        yield from shuffled(range(start, start + 250))


def buffered(source, size=20):
    held = []
    for item in source:
        held.append(item)
        if len(held) > size:
            yield held.pop(random.randrange(size))
    yield from held


def ten_of(start):
    return shuffled(range(10 * start, 10 * start + 10))


DRAWING = {
    "random": lambda: Source(lambda: shuffled(range(COUNT))),
    "numpy": lambda: Source(lambda: np.random.permutation(COUNT).tolist()),
    "torch": lambda: Source(lambda: torch.randperm(COUNT).tolist()),
    "chunks": lambda: Source(in_chunks),
    "sampler": lambda: IterableWrapper(RandomSampler(range(COUNT))),
    "weighted": lambda: IterableWrapper(WeightedRandomSampler([1.0] * COUNT, COUNT, replacement=False)),
    "filter": lambda: W(COUNT).filter(lambda item: random.random() < 0.5),
    "flatmap": lambda: W(COUNT // 10).flatmap(ten_of),
    "stage": lambda: Stage(W(COUNT).map(lambda item: item + int(random.random())), buffered),
    "long buffer": lambda: Stage(W(COUNT).map(lambda item: item), partial(buffered, size=300)),
    "prefetched": lambda: Source(in_chunks).prefetch(7),
}


def loader_of(pipe, service=None, **options):
    return SafeDataLoader2(pipe, None, service or MP(2, "fork"), **{"rules": QUIET, **options})


def two_epochs_and_a_resume(make_pipe, make_service, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoaderWarning)
        with loader_of(make_pipe(), make_service(), **options) as loader:
            loader.seed(3)
            first, items = list(loader), iter(loader)
            start = list(islice(items, 150))
            state = loader.state_dict(include_datapipe=False)
            rest = list(items)
        with loader_of(make_pipe(), make_service(), **options) as loader:
            loader.load_state_dict(state)
            assert list(loader) == rest
    return first, start + rest


def assert_once(name, epochs):
    for items in epochs:
        assert len(set(items)) == len(items)
        assert 400 < len(items) < 600 if name == "filter" else len(items) == COUNT
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", DRAWING)
def test_workers_share_the_generators_before_the_sharder(name, optimize):
    make = lambda: DRAWING[name]().sharding_filter()  # noqa: E731
    assert_once(name, two_epochs_and_a_resume(make, partial(MP, 2, "fork"), optimize=optimize))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.one_in(2)
def test_ranks_that_are_seeded_differently_share_them_too(workers):
    names = [name for name in DRAWING if workers or name != "prefetched"]

    def run(rank):
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(rank)
        service = lambda: SEQ(DI(), MP(workers, "fork"))  # noqa: E731
        return [
            two_epochs_and_a_resume(lambda name=name: DRAWING[name]().sharding_filter(), service)
            for name in names
        ]

    for name, ours, theirs in zip(names, *on_ranks(run), strict=True):
        assert_once(name, [one + other for one, other in zip(ours, theirs, strict=True)])


def test_a_drawing_flatmap_is_not_read_again_by_a_resume():
    calls = torch.zeros((), dtype=torch.int64).share_memory_()

    def counted(start):
        calls.add_(1)
        return ten_of(start)

    pipe = W(2000).flatmap(counted).sharding_filter()
    with loader_of(pipe, resume="seek") as loader:
        items = iter(loader)
        list(islice(items, 19_000))
        state, rest = loader.state_dict(include_datapipe=False), list(items)
    calls.zero_()
    with loader_of(pipe, resume="seek") as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest
    assert calls < 3900


def with_draws(item):
    return item, random.random(), torch.rand(()).item(), np.random.rand()


def test_maps_get_upstreams_draws_on_both_sides_of_the_sharder():
    pipe = Stage(Source(partial(range, 200)).map(with_draws))
    pipe = pipe.filter(bool).shuffle().sharding_filter().map(with_draws)
    results = []
    for cls in DataLoader2, SafeDataLoader2:
        loader = cls(pipe, reading_service=MP(2, "fork"))
        loader.seed(1)
        results.append(list(loader))
        loader.shutdown()
    assert results[0] == results[1]
    assert len({item[1] for item in results[1]}) == 200


def test_one_stream_draws_from_the_scripts_generator():
    random.seed(5)
    expected = shuffled(range(COUNT))
    random.seed(5)
    with SafeDataLoader2(DRAWING["random"]().sharding_filter()) as loader:
        assert list(loader) == expected


class Lookup(MapDataPipe):
    def __init__(self):
        self.rows = None

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.rows = self.rows or unseeded(range(COUNT))
        return self.rows[index]


class Private:
    def __init__(self, key):
        self._key = key


DISAGREEING = {
    "unseeded": lambda: Source(lambda: unseeded(range(COUNT))),
    "late": lambda: Source(lambda: [*range(2000), *unseeded(range(2000, 2300))]),
    "late draws": lambda: Source(lambda: (x for part in (iter, shuffled) for x in part(range(2000)))),
    "positions": lambda: Source(lambda: enumerate(unseeded(range(COUNT)))),
    "tensors": lambda: Source(lambda: enumerate(torch.full((3,), x / 7) for x in unseeded(range(COUNT)))),
    "constant": lambda: Source(lambda: ({"split": "train", "text": f"t{x}"} for x in unseeded(range(COUNT)))),
    "labels": lambda: Source(
        lambda: ((f"/d/{c}/{x}.jpg", c) for c in range(9) for x in unseeded(range(c * 50, c * 50 + 50)))
    ),
    "short labels": lambda: Source(
        lambda: ((f"s{x}", c) for c in range(60) for x in unseeded(range(c * 9, c * 9 + 9)))
    ),
    "counting keys": lambda: Source(lambda: ((f"{i:06}", x) for i, x in enumerate(unseeded(range(300))))),
    "map, flatmap": lambda: W(50).map(ten_of).flatmap(lambda items: items),
    "length": lambda: Source(lambda: range(500 + os.getpid() % 1000)),
    "filter": lambda: W(COUNT).map(lambda item: noise()).filter(lambda item: noise() < 0.5),
    "flatmap": lambda: W(9).flatmap(lambda start: unseeded(range(start * 99, start * 99 + 99))),
    "after noise": lambda: Stage(W(COUNT).map(lambda item: (f"k{item}", noise())), unseeded),
    "lookup": lambda: Lookup().to_iter_datapipe(),
    "folders": lambda: Source(lambda: (f"/d/{x}/{i}.jpg" for x in unseeded(range(99)) for i in range(3))),
    "deep folders": lambda: Source(lambda: (f"/d/{x}/raw/audio/clip.wav" for x in unseeded(range(300)))),
    "padded tokens": lambda: Source(lambda: ([1] * 40 + [x] + [0] * 40 for x in unseeded(range(300)))),
    "private": lambda: Source(lambda: map(Private, unseeded(range(300)))),
}


@pytest.mark.parametrize("name", DISAGREEING)
def test_workers_that_disagree_are_an_error(name):
    with loader_of(DISAGREEING[name]().sharding_filter()) as loader, pytest.raises(LintError) as caught:
        list(loader)
    (finding,) = caught.value.report.findings
    assert finding.rule == "streams-disagree"
    assert all(text in finding.message for text in (finding.stage, "worker 0", "worker 1"))
    assert "set_seed" in finding.hint


REGROUPED = {
    "unbatch": lambda draw: (
        W(50).map(lambda start: sorted(range(10 * start, 10 * start + 10), key=draw)).unbatch()
    ),
    "bucketbatch": lambda draw: (
        W(COUNT).map(lambda x: (draw(x), x, noise())).bucketbatch(2, 10, sort_key=sorted).unbatch()
    ),
    "max_token_bucketize": lambda draw: (
        W(COUNT).map(lambda x: (x, noise(), draw(x))).max_token_bucketize(9, lambda row: 1 + row[2] % 5)
    ),
    "demux": lambda draw: (lambda one, other: one.concat(other))(
        *W(600).map(lambda x: (x, noise())).demux(2, lambda row: draw(row[0]) % 2)
    ),
}


@pytest.mark.parametrize("name", REGROUPED)
def test_draws_by_which_a_built_in_stage_regroups_are_an_error(name):
    pipe = REGROUPED[name](lambda _: random.randrange(1000)).sharding_filter()
    with loader_of(pipe) as loader, pytest.raises(LintError, match=r"(?s)streams-disagree.*move \.sharding"):
        list(loader)
    with loader_of(REGROUPED[name](lambda x: x).sharding_filter()) as loader:
        assert list(loader)


def test_equal_keys_from_other_shards_give_a_warning():
    pipe = Source(lambda: ((f"/d/{x}.tar", f"{i:06}") for x in unseeded(range(999)) for i in range(9)))
    with loader_of(pipe.sharding_filter()) as loader, pytest.warns(LintWarning, match="streams-disagree"):
        list(islice(loader, 200))


def test_an_endless_source_that_disagrees_stops_soon():
    with loader_of(DISAGREEING["unseeded"]().cycle().sharding_filter()) as loader:
        items = iter(loader)
        with pytest.raises(LintError, match=r"on worker 0, item 8 is \d+, and on worker 1, item 8 is"):
            list(islice(items, 50))


@pytest.mark.parametrize(
    "options", [{"strictness": "lenient"}, {"rules": {"streams-disagree": "warning", **QUIET}}]
)
def test_the_rule_can_be_turned_down(options):
    pipe = DISAGREEING["unseeded"]().sharding_filter()
    with loader_of(pipe, **options) as loader, pytest.warns(LintWarning, match="streams-disagree"):
        assert len(list(loader)) == COUNT


def outcome(loader, epochs=1):
    """The error's class and text, and the items that came before it."""
    items = []
    with loader:
        try:
            for _ in range(epochs):
                for item in loader:
                    items.append(item)
        except (LintError, RankError) as error:
            return type(error), str(error), len(items)
    return None, "", len(items)


def paths(rank, change=list):
    names = [f"{index:03}.tar" for index in range(100)]
    return [f"/host{rank}/data/{name}" for name in (change(names) if rank else names)]


def listed(folder, rank, change):
    for path in paths(rank, change):
        (file := folder / path.lstrip("/")).parent.mkdir(exist_ok=True, parents=True)
        file.touch()
    return FileLister(str(folder / f"host{rank}"), recursive=True)


def lacking(names):
    return names[:70] + names[71:]


def renamed(names):
    return [*names[:70], "070.tmp", *names[71:]]


@pytest.mark.parametrize("uneven_ranks", ["balance", "keep"])
def test_lists_and_topologies_that_differ_raise_before_the_first_batch(tmp_path, uneven_ranks):
    def run(rank):
        cases = {
            "100 entries on rank 0 and 99 on rank 1": (IterableWrapper(paths(rank, lacking)), 0),
            "entry 70 is '070.tar' on rank 0 and '070.tmp'": (IterableWrapper(paths(rank, renamed)), 2),
            "in another order": (IterableWrapper([(path, 1) for path in paths(rank, unseeded)]), 0),
            "'data/071.tar' on rank 1": (listed(tmp_path / "a", rank, lacking), 2),
            "'data/070.tmp' on rank 1": (listed(tmp_path / "b", rank, renamed), 0),
            "range(0, 101)": (W(100 + rank), 0),
            "seed=1)' on rank 1": (W(99).random_split({"a": 0.7, "b": 0.3}, rank, 99, "a"), 0),
            "buffer_size=11": (W(99).shuffle(buffer_size=10 + rank), 2),
            "batch(batch_size=3": (W(99).batch(2 + rank), 0),
            "None on rank 0 and 'shuffle(": (W(99).shuffle() if rank else W(99), 0),
            "4 shares on rank 0 and 6 on rank 1": (W(2400), 2 + rank),
            "2 shares on rank 0 and 4 on rank 1": (W(2400), 2 * rank),
        }
        for text, (pipe, workers) in cases.items():
            service = SEQ(DI(), MP(workers, "fork"))
            kind, message, count = outcome(
                loader_of(pipe.sharding_filter(), service, uneven_ranks=uneven_ranks)
            )
            assert (kind, count) == (LintError, 0)
            assert text in message

    on_ranks(run)


def test_ranks_that_disagree_as_they_read_are_an_error():
    def run(rank):
        sources = [make() for make in DISAGREEING.values()]
        sources += [Source(partial(paths, rank, change)) for change in (lacking, renamed)]
        sources.append(SampleMultiplexer({W(500): 1, W(500).map(str): 1}, seed=rank))
        for pipe in sources:
            kind, message, _ = outcome(loader_of(pipe.sharding_filter(), DI()))
            assert kind is LintError
            assert all(text in message for text in ("streams-disagree", "rank 0", "rank 1"))
        pipe = DISAGREEING["unseeded"]().sharding_filter()
        assert outcome(loader_of(pipe, DI(), uneven_ranks="keep"), 2)[::2] == (LintError, 500)
        pipe = DISAGREEING["late"]().sharding_filter()
        assert outcome(loader_of(pipe, DI(), epoch_length=1149))[0] is LintError

    on_ranks(run)


def test_other_ranks_hear_of_one_whose_workers_disagree():
    def run(rank):
        # Each rank has data of its own, so that no rank but the one at fault can notice anything.
        own = range(rank * COUNT, (rank + 1) * COUNT)
        source = Source(lambda: unseeded(own) if rank else own)
        pipe = source.sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING)
        rules = {**QUIET, "ranks-not-sharded": "off"}
        return outcome(loader_of(pipe, SEQ(DI(), MP(2, "fork")), rules=rules))[:2]

    outcomes = on_ranks(run)
    assert [kind for kind, _ in outcomes] == [RankError, LintError]
    assert all("streams-disagree" in message for _, message in outcomes)


def test_every_rank_stops_if_the_workers_of_one_disagree_with_all_the_others():
    def run(rank):
        source = Source(lambda: unseeded(range(COUNT)) if rank else range(COUNT))
        return outcome(loader_of(source.sharding_filter(), SEQ(DI(), MP(2, "fork"))))[:2]

    outcomes = on_ranks(run)
    # Either rank may be the first to hold both sides of a difference.
    assert {kind for kind, _ in outcomes} in ({LintError}, {LintError, RankError})
    assert all("streams-disagree" in message for _, message in outcomes)


def test_ranks_that_begin_two_loaders_in_different_orders_are_an_error():
    def run(rank):
        loaders = [loader_of(W(COUNT).shuffle().sharding_filter(), DI()) for _ in range(2)]
        return [outcome(loader) for loader in (loaders[::-1] if rank else loaders)][1]

    for kind, message, count in on_ranks(run):
        assert (kind, count) == (LintError, 0)
        assert "two loaders in different orders" in message


def own_share():
    info = get_worker_info()
    return range(info.id, COUNT, info.num_workers)


def keep_as_it_is(pipe, info):
    return pipe


@pytest.mark.parametrize(
    ("pipe", "hook"),
    [
        (Source(lambda: range(COUNT)), None),
        (Source(lambda: range(5)).map(lambda item: noise()).shuffle().batch(2), None),
        (Source(lambda: shuffled(range(COUNT))), None),
        (Stage(W(COUNT), buffered), None),
        (Stage(W(COUNT)), None),
        (Stage(W(COUNT).shuffle()), None),
        (W(COUNT).shuffle().batch(2), keep_as_it_is),
        (W(10).sharding_filter().concat(Source(lambda: "abc")), None),
    ],
)
def test_streams_that_nothing_divides_are_an_error(pipe, hook):
    expected = r"(?s)streams-identical.*worker 0 and worker 1.*sharding_filter"
    with (
        loader_of(pipe, MP(2, "fork", worker_init_fn=hook)) as loader,
        pytest.raises(LintError, match=expected),
    ):
        list(loader)
    with loader_of(pipe, MP(2, "fork", worker_init_fn=hook), rules={"missing-sharding": "off"}) as loader:
        assert list(loader)


def test_a_source_that_divides_only_among_workers_is_an_error_on_ranks():
    def run(rank):
        return outcome(loader_of(Source(own_share).cycle(), SEQ(DI(), MP(2, "fork"))))

    for _, message, _ in on_ranks(run):
        assert "streams-identical" in message


def files_of_worker():
    return ((f"/shard{get_worker_info().id}/{index:06}", index % 3) for index in range(100))


ACCEPTED = {
    "noise before": lambda: (
        Stage(W(COUNT).map(lambda item: noise())).flatmap(lambda x: [x]).sharding_filter()
    ),
    "noise after": lambda: W(COUNT).sharding_filter().map(lambda item: noise()),
    "beside a key": lambda: Source(lambda: ((f"k{x}", noise()) for x in range(COUNT))).sharding_filter(),
    "beside a label": lambda: Source(
        lambda: ((x % 7, int(99 * noise())) for x in range(COUNT))
    ).sharding_filter(),
    "sorted labels": lambda: Source(
        lambda: ((x // 500, torch.tensor([noise()])) for x in range(COUNT))
    ).sharding_filter(),
    "lists before a key": lambda: Source(
        lambda: (([noise() for _ in range(x % 50)], f"k{x}") for x in range(COUNT))
    ).sharding_filter(),
    "coin flips": lambda: Source(lambda: shuffled([0, 1] * 100)),
    "key dropped": lambda: Stage(
        Source(lambda: ((f"k{x}", noise()) for x in range(COUNT))), lambda rows: (row[1] for row in rows)
    ).sharding_filter(),
    "open files": lambda: (
        Source(lambda: (io.BytesIO(b"a") for _ in range(99))).sharding_filter().map(io.BytesIO.read)
    ),
    "constant": lambda: Source(lambda: [torch.zeros(3)] * 200),
    "synthetic": lambda: Source(lambda: (torch.rand(3) for _ in range(200))),
    "synthetic, sharded": lambda: Source(lambda: (torch.rand(3) for _ in range(200))).sharding_filter(),
    "same keys": lambda: Source(files_of_worker),
    "same names": lambda: Source(lambda: ((x, io.BytesIO()) for x in range(200))).map(len),
    "by hand": lambda: Stage(W(COUNT).shuffle(), lambda rows: (x for x in rows if x in own_share())),
    "resampled": lambda: Source(lambda: range(99)).shuffle().cycle().header(300),
    "passes": lambda: Source(partial(shuffled, range(99))).sharding_filter().header(9).cycle(70),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_no_false_alarm(name):
    with warnings.catch_warnings(record=True) as said, loader_of(ACCEPTED[name]()) as loader:
        warnings.simplefilter("always")
        assert list(loader)
    assert not [each for each in said if "streams-" in str(each.message)]


def test_noise_beside_the_position_only_warns():
    pipe = Source(lambda: ((x, noise()) for x in range(COUNT))).sharding_filter()
    with loader_of(pipe) as loader, pytest.warns(LintWarning, match="unless that is noise"):
        assert sorted(x for x, _ in loader) == list(range(COUNT))


def test_data_under_another_root_is_accepted(tmp_path):
    def run(rank):
        root = f"/mnt/{'ab'[rank]}"
        sources = [
            IterableWrapper(paths(rank)),
            Source(partial(paths, rank)),
            listed(tmp_path, rank, list),
            IterableWrapper([root]).flatmap(lambda root: [f"{root}/{x}/data.tar" for x in range(100)]),
        ]
        return [outcome(loader_of(each.sharding_filter(), DI())) for each in sources]

    assert on_ranks(run) == [[(None, "", 50)] * 4] * 2


def test_the_checks_add_no_messages_to_a_step():
    def run(rank):
        with loader_of(Source(lambda: range(40_000)).sharding_filter().batch(100), DI()) as loader:
            items = iter(loader)
            ranks, activities = loader.reading_service.safe_ranks, Counter()
            exchange = ranks.exchange
            ranks.exchange = lambda activity, content: (
                activities.update([activity]) or exchange(activity, content)
            )
            assert len(list(items)) == 200
        dist.barrier()
        return set(activities)

    assert on_ranks(run)[0] == {"was reading an epoch", "was sharing its position"}


def resumed(pipe, state, workers, **options):
    with loader_of(pipe, MP(workers, "fork"), **options) as loader:
        loader.load_state_dict(state)
        return list(loader)


def state_after(pipe, count, workers):
    with loader_of(pipe, MP(workers, "fork")) as loader:
        list(islice(loader, count))
        return loader.state_dict(include_datapipe=False)


class Row:
    def __init__(self, index):
        self.index = index


UNREPEATABLE = {
    "source": lambda: DISAGREEING["unseeded"]().sharding_filter().map(float),
    "list": lambda: IterableWrapper(list(map(Row, unseeded(range(COUNT))))).sharding_filter().map(repr),
    "stage": lambda: Stage(W(COUNT).sharding_filter(), unseeded).batch(1),
    "flatmap": lambda: (
        W(10).sharding_filter().flatmap(lambda start: unseeded(range(start * 99, start * 99 + 99)))
    ),
    "filter": lambda: W(9 * COUNT).sharding_filter().filter(lambda item: noise() < 0.1),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("count", [3, 400])
@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_resume_that_meets_other_samples_is_an_error(name, count, workers):
    state = state_after(UNREPEATABLE[name](), count, workers)
    with pytest.raises(StateError, match=r'rules={"resume-differs": "off"}'):
        resumed(UNREPEATABLE[name](), state, workers)
    assert resumed(UNREPEATABLE[name](), state, workers, rules={"resume-differs": "off", **QUIET})


@pytest.mark.parametrize("resume", ["auto", "replay"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_that_is_missing_between_the_last_mark_and_the_position_is_an_error(workers, resume):
    def make(missing):
        return Source(lambda: (f"k{x}" for x in range(COUNT) if x != missing)).sharding_filter()

    with loader_of(make(None), MP(workers, "fork"), resume=resume) as loader:
        list(islice(loader, 250))
        state = loader.state_dict(include_datapipe=False)
    with pytest.raises(StateError, match="Source gives other samples"):
        resumed(make(140), state, workers, resume=resume)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["noise before", "noise after", "beside a key", "beside a label"])
def test_other_content_in_the_same_samples_only_warns(name, workers):
    state = state_after(ACCEPTED[name](), 400, workers)
    with pytest.warns(LoaderWarning, match="does not give the items"):
        assert len(resumed(ACCEPTED[name](), state, workers)) == COUNT - 400
