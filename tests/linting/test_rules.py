"""For each rule: pipelines that it catches, the same with its fix applied, and near neighbours."""

import contextlib
import functools
import io
import itertools
import random
import sys
import threading

import numpy
import pytest
import torch
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import Shuffle
from safeloader.linting.catalogue import RULES, RUN_TIME

from torchdata.datapipes.iter import FileLister, IterableWrapper, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper

from tests.linting.stages import (
    HALVES,
    RANK_GROUP,
    WORKER_GROUP,
    ByWorkerInfo,
    Counter,
    Custom,
    CustomSharder,
    CustomSource,
    Jitter,
    MyFilter,
    MyMapper,
    MyShuffler,
    ResetCounter,
    S,
    SeededJitter,
    alarms,
    both,
    copy_path,
    decode,
    dicts,
    fetch,
    files,
    findings_of,
    finished,
    forked,
    is_even,
    members,
    needs_absent_package,
    parity,
    peeked,
    read,
    same,
    train,
    twice,
    with_share,
)
from tests.support import ROOT, InMainProcess, W, dispatched, sharded

E, WARN, A = "error", "warning", "advice"
NUMPY_GENERATOR = numpy.random.default_rng(0)
BIG = 300 * 2**20


def draws_from_a_global(item):
    return item + NUMPY_GENERATOR.random()


def add_noise(item, generator):
    return item


def imports_if_asked(item):
    if item < 0:
        import an_absent_package  # noqa: F401
    return item


def imports_in_a_helper(item):
    return needs_absent_package(item)


def imports_under_try(item):
    try:
        import an_absent_package  # noqa: F401
    except ImportError:
        return item


def imports_under_suppress(item):
    with contextlib.suppress(ImportError):
        import an_absent_package  # noqa: F401


class ImportsInIter(Custom):
    def __iter__(self):
        from an_absent_package.reader import decode

        yield from map(decode, self.source)


class Holds(Custom):
    def __init__(self, source, payload):
        self.source, self.payload = source, payload


class Dataset(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return range(24)[index]


class Saves:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Stateful(Saves, Custom):
    pass


class StatefulDataset(Saves, Dataset):
    pass


def draws(item):
    return item + random.random()


def adds_key(row):
    row["y"] = torch.zeros(row["x"])
    return row


def copies_first(row):
    row = dict(row)
    row["y"] = 0
    return row


class AddsKey:
    key = "y"

    def __call__(self, row):
        value = [0]
        row[self.key] = value
        return row

    @staticmethod
    def add(key, row):
        row[key] = [0]
        return row


class Lookup(Holds):
    def __iter__(self):
        table = dict(enumerate(self.payload))
        for item in self.source:
            yield table[item]


class LoopLookup(Holds):
    def __iter__(self):
        table = {}
        for key in self.payload:
            table[key] = key
        return (table[item] for item in self.source)


class Chain(Holds):
    def __iter__(self):
        yield from itertools.chain(self.source, self.payload)


class MapperWithTable(MyMapper):
    def __init__(self, source, table):
        self.table = table
        super().__init__(source, same)


def cached(pipe, inside=same):
    return inside(pipe.on_disk_cache(filepath_fn=copy_path)).end_caching(same_filepath_fn=True)


def read_only(array):
    array.flags.writeable = False
    return array


def mixture(**arguments):
    return SampleMultiplexer({W(12): 0.5, W(9): 0.5}, **arguments)


def by_hand(pipe):
    pipe = pipe.sharding_filter()
    pipe.apply_sharding(2, 0, SHARDING_PRIORITIES.DISTRIBUTED)
    return pipe


def zipped(left, right):
    return left.zip(right)


def lines_of_both(left, right):
    return left.readlines().zip(right.readlines())


# For each rule: (severity, setup, the pipeline, the pipeline after the fix that the finding proposes).
CAUGHT = {
    "missing-sharding": [
        (E, "workers", lambda: W(24), lambda: sharded(24)),
        (WARN, "workers", lambda: Lookup(W(24), sharded(24)), lambda: Lookup(sharded(24), W(24))),
        (WARN, "ranks", lambda: Chain(sharded(24), W(8)), lambda: Chain(sharded(24), sharded(8))),
        (WARN, "workers", lambda: Lookup(W(24), W(24)), lambda: Lookup(W(24), W(24)).sharding_filter()),
        (E, "ranks", lambda: S(24), lambda: S(24).to_iter_datapipe().sharding_filter()),
        (E, "workers", lambda: MyMapper(W(24), same).bucketbatch(2), lambda: sharded(24).bucketbatch(2)),
        (E, "workers", lambda: W(24).sharding_filter(RANK_GROUP), lambda: sharded(24)),
        (E, "ranks", lambda: W(24).sharding_filter(WORKER_GROUP), lambda: sharded(24)),
        (E, "both", lambda: W(24).sharding_filter(WORKER_GROUP), lambda: sharded(24)),
        (E, "both", lambda: dispatched(W(24)), lambda: dispatched(sharded(24))),
        (E, "workers", lambda: InMainProcess(W(24)).sharding_filter(), lambda: InMainProcess(sharded(24))),
        (E, "both", lambda: W(24).fullsync().sharding_filter(), lambda: sharded(24).fullsync()),
        (E, "workers", lambda: sharded(24).concat(W(8)), lambda: sharded(24).concat(sharded(8))),
        (
            E,
            "workers",
            lambda: W(24).map(same).zip(sharded(24)),
            lambda: sharded(24).map(same).zip(sharded(24)),
        ),
        (E, "workers", lambda: dispatched(W(24)).mux(W(24)), lambda: dispatched(W(24)).mux(sharded(24))),
        (E, "workers", lambda: W(24).zip(W(24)), lambda: W(24).zip(W(24)).sharding_filter()),
        (E, "workers", lambda: forked(W(24), zipped), lambda: forked(W(24), zipped).sharding_filter()),
        (
            E,
            "workers",
            lambda: cached(files(), lambda p: p.open_files("b")),
            lambda: cached(files().sharding_filter(), lambda p: p.open_files("b")),
        ),
        (
            E,
            "workers",
            lambda: W(24).zip_with_iter(sharded(24), same),
            lambda: sharded(24).zip_with_iter(sharded(24), same),
        ),
        (
            E,
            "workers",
            lambda: sharded(24).zip(W(1).cycle(5)),
            lambda: W(24).zip(W(1).cycle(5)).sharding_filter(),
        ),
        (WARN, "workers", CustomSource, lambda: CustomSource().sharding_filter()),
        (WARN, "workers", lambda: Custom(W(24)), lambda: Custom(sharded(24))),
        (WARN, "hook", lambda: W(24), lambda: sharded(24)),
        (WARN, "both", ByWorkerInfo, lambda: ByWorkerInfo().sharding_filter()),
        (WARN, "both", lambda: CustomSharder(W(24)), lambda: sharded(24)),
    ],
    "double-sharding": [
        (E, "workers", lambda: Custom(sharded(24)).sharding_filter(), lambda: Custom(sharded(24))),
        (
            E,
            "both",
            lambda: W(24).sharding_filter(RANK_GROUP).sharding_filter(WORKER_GROUP),
            lambda: sharded(24),
        ),
        (E, "one worker", lambda: MyFilter(sharded(24).concat(W(4))), lambda: sharded(24).concat(sharded(4))),
        (E, "workers", lambda: CustomSharder(sharded(24)), lambda: sharded(24)),
        (E, "workers", lambda: with_share(sharded(24), 2, 0), lambda: sharded(24)),
        (E, "ranks", lambda: with_share(sharded(24), 4, 0, RANK_GROUP), lambda: sharded(24)),
    ],
    "unsynced-randomness": [
        (
            E,
            "workers",
            lambda: MyFilter(W(24).shuffle().map(same)),
            lambda: W(24).shuffle().sharding_filter(),
        ),
        (E, "ranks", lambda: MyFilter(W(24).bucketbatch(2)), lambda: W(24).bucketbatch(2).sharding_filter()),
        (WARN, "workers", lambda: CustomSharder(W(24).shuffle()), lambda: W(24).shuffle().sharding_filter()),
        (E, "workers", lambda: train(W(24), None).sharding_filter(), lambda: train(W(24)).sharding_filter()),
        (
            E,
            "spawn",
            lambda: IterableWrapper(set("abcd")).sharding_filter(),
            lambda: IterableWrapper(sorted("abcd")).sharding_filter(),
        ),
    ],
    "ranks-not-sharded": [(WARN, "workers in a group", lambda: sharded(24), None)],
    "unshared-shuffle": [
        (A, "workers in a group", lambda: by_hand(W(24).shuffle()), None),
    ],
    "per-shard-operation": [
        (WARN, "workers", lambda: sharded(24).map(same).header(8), lambda: W(24).header(8).sharding_filter()),
        (
            WARN,
            "workers",
            lambda: sharded(24).map(same).groupby(parity, group_size=2),
            lambda: W(24).map(same).groupby(parity, group_size=2).sharding_filter(),
        ),
        (
            WARN,
            "ranks",
            lambda: files().open_files().readlines().sharding_filter().lines_to_paragraphs(),
            lambda: files().sharding_filter().open_files().readlines().lines_to_paragraphs(),
        ),
        (WARN, "ranks", lambda: sharded(24).enumerate(), lambda: W(24).enumerate().sharding_filter()),
        (WARN, "workers", lambda: dispatched(dicts()).add_index(), lambda: dispatched(dicts().add_index())),
        (WARN, "workers", lambda: train(sharded(24)), lambda: train(W(24)).sharding_filter()),
        (
            WARN,
            "workers",
            lambda: members(files("*.tar")).sharding_filter().webdataset().map(decode),
            lambda: members(files("*.tar")).webdataset().sharding_filter().map(decode),
        ),
        (
            WARN,
            "serial",
            lambda: members(files("*.tar")).shuffle().map(same).webdataset(),
            lambda: members(files("*.tar")).webdataset().shuffle(),
        ),
    ],
    "per-shard-drop-last": [
        (A, "workers", lambda: sharded(24).batch(5, True), lambda: W(24).batch(5, True).sharding_filter()),
        (A, "ranks", lambda: sharded(24).bucketbatch(5, True), lambda: sharded(24).bucketbatch(5)),
    ],
    "too-few-shards": [
        (WARN, "both", lambda: sharded(3).flatmap(twice), lambda: W(3).flatmap(twice).sharding_filter()),
        (
            WARN,
            "workers",
            lambda: files("0.txt").shuffle().sharding_filter(),
            lambda: files().shuffle().sharding_filter(),
        ),
        (WARN, "workers", lambda: dispatched(W(4).batch(4)), lambda: dispatched(W(4).batch(2))),
    ],
    "serial-before-join": [
        (
            WARN,
            "workers",
            lambda: dispatched(W(8)).map(same).zip(dispatched(W(8))),
            lambda: dispatched(W(8).zip(W(8))).map(same),
        ),
    ],
    "shuffle-after-sharding": [
        (WARN, "workers", lambda: sharded(24).shuffle(), lambda: W(24).shuffle().sharding_filter().shuffle()),
        (
            WARN,
            "ranks",
            lambda: MyShuffler(Custom(sharded(24)).batch(2)),
            lambda: MyShuffler(W(24).shuffle().sharding_filter().batch(2)),
        ),
        (
            WARN,
            "workers",
            lambda: W(8).shuffle().sharding_filter().concat(sharded(8)).shuffle(),
            lambda: W(8).shuffle().sharding_filter().concat(W(8).shuffle().sharding_filter()).shuffle(),
        ),
    ],
    "missing-shuffle": [(A, "serial", lambda: W(8), lambda: W(8).shuffle())],
    "missing-batch": [
        (A, "serial", lambda: W(8), lambda: W(8).batch(32)),
        (
            A,
            "serial",
            lambda: W(8).async_map_batches(fetch, 2),
            lambda: W(8).async_map_batches(fetch, 2).batch(32),
        ),
    ],
    "missing-collate": [(A, "serial", lambda: W(8).batch(2), lambda: W(8).batch(2).collate())],
    "duplicate-shuffle": [
        (
            WARN,
            "serial",
            lambda: W(8).shuffle().filter(is_even).shuffle().batch(2),
            lambda: W(8).shuffle().filter(is_even),
        ),
        (WARN, "serial", lambda: MyShuffler(S(8).shuffle()), lambda: S(8).shuffle()),
    ],
    "duplicate-batch": [
        (WARN, "serial", lambda: W(8).batch(2).shuffle().batch(2), lambda: W(8).batch(4).shuffle()),
        (
            WARN,
            "serial",
            lambda: W(8).bucketbatch(2, sort_key=sorted).collate().batch(2),
            lambda: W(8).bucketbatch(4, sort_key=sorted),
        ),
    ],
    "duplicate-collate": [
        (
            WARN,
            "serial",
            lambda: W(8).batch(2).collate().prefetch(2).collate(),
            lambda: W(8).batch(2).collate(),
        )
    ],
    "misaligned-zip": [
        (
            WARN,
            "serial",
            lambda: W(8).shuffle().set_seed(1).zip(W(8).shuffle().set_seed(1)),
            lambda: W(8).zip(W(8)).shuffle(),
        ),
        (
            WARN,
            "serial",
            lambda: forked(W(8), lambda a, b: a.filter(is_even).map(same).zip(b)),
            lambda: forked(W(8), zipped).filter(is_even, input_col=0),
        ),
        (
            WARN,
            "workers",
            lambda: sharded(8).batch(2).zip(sharded(4)),
            lambda: W(8).batch(2).zip(W(4)).sharding_filter(),
        ),
    ],
    "split-after-shuffle": [
        (E, "serial", lambda: train(W(24).shuffle().map(same)), lambda: train(W(24).map(same)).shuffle()),
        (E, "serial", lambda: train(S(24).shuffle()), lambda: train(S(24).to_iter_datapipe()).shuffle()),
        (
            WARN,
            "serial",
            lambda: train(Custom(W(24).shuffle()), total_length=24),
            lambda: train(Custom(W(24)), total_length=24).shuffle(),
        ),
    ],
    "shuffle-before-cache": [
        (
            WARN,
            "serial",
            lambda: W(8).shuffle().map(same).in_memory_cache(),
            lambda: W(8).shuffle().in_memory_cache().shuffle(),
        )
    ],
    "unseeded-generator": [
        (WARN, "workers", lambda: Jitter(sharded(8)), lambda: SeededJitter(sharded(8))),
        (
            WARN,
            "workers",
            lambda: sharded(8).map(draws_from_a_global),
            lambda: sharded(8).map(lambda x: x + numpy.random.rand()),
        ),
        (
            WARN,
            "workers",
            lambda: sharded(8).map(functools.partial(add_noise, generator=torch.Generator())),
            lambda: sharded(8).map(functools.partial(add_noise, generator=torch.default_generator)),
        ),
        (
            WARN,
            "workers",
            lambda: sharded(8).batch(2).map(random.Random(0).choice),
            lambda: sharded(8).batch(2).map(random.choice),
        ),
    ],
    "shared-datapipe": [
        (E, "serial", lambda: both(W(8), zipped), lambda: forked(W(8), zipped)),
        (
            E,
            "workers",
            lambda: both(sharded(8), lambda a, b: a.mux(Custom(b.map(same)))),
            lambda: forked(sharded(8), lambda a, b: a.mux(b.map(same))),
        ),
        (
            E,
            "serial",
            lambda: both(W(8), lambda a, b: a.zip_with_iter(b, same)),
            lambda: forked(W(8), lambda a, b: a.zip_with_iter(b, same)),
        ),
        (
            E,
            "serial",
            lambda: zipped(*W(8).random_split(HALVES, 0)),
            lambda: forked(W(8), lambda a, b: train(a).zip(train(b))),
        ),
        (
            WARN,
            "serial",
            lambda: both(W(8), lambda a, b: a.shuffle().mux(b)),
            lambda: forked(W(8), lambda a, b: a.shuffle().mux(b)),
        ),
        (WARN, "serial", lambda: both(W(8).filter(is_even), lambda a, b: a.bucketbatch(2).mux(b)), None),
        (
            WARN,
            "serial",
            lambda: forked(W(8), lambda a, b: a.cycle(2).mux(b)),
            lambda: forked(W(8), lambda a, b: a.in_memory_cache().cycle(2).mux(b)),
        ),
    ],
    "unreachable-child": [
        (WARN, "serial", lambda: W(8).fork(2)[0], lambda: W(8).fork(1)),
        (WARN, "serial", lambda: W(8).demux(2, parity)[1].map(same), lambda: W(8).filter(is_even)),
        (
            WARN,
            "serial",
            lambda: W(8).enumerate().unzip(2)[0],
            lambda: W(8).enumerate().unzip(2, columns_to_skip=[1])[0],
        ),
        (
            WARN,
            "serial",
            lambda: forked(W(10_000), lambda a, b: a.map(same).concat(b)),
            lambda: forked(W(10_000), lambda a, b: a.mux(b)),
        ),
        (
            WARN,
            "serial",
            lambda: forked(W(10_000), lambda a, b: a.shuffle().mux(b)),
            lambda: forked(W(10_000), lambda a, b: a.shuffle().mux(b), buffer_size=-1),
        ),
    ],
    "forked-stream": [
        (
            E,
            "serial",
            lambda: forked(files().open_files().shuffle(), lines_of_both),
            lambda: forked(files(), lambda a, b: lines_of_both(a.open_files(), b.open_files())),
        ),
        (
            E,
            "serial",
            lambda: forked(IterableWrapper([("a", io.StringIO("x"))]), lines_of_both),
            lambda: forked(IterableWrapper([("a", io.StringIO("x"))]).read_from_stream(), zipped),
        ),
        (
            WARN,
            "serial",
            lambda: forked(members(files("*.tar")), lambda a, b: a.map(same).zip(b.map(same))),
            lambda: forked(members(files("*.tar")).map(read, input_col=1), zipped),
        ),
    ],
    "forked-mutation": [
        (
            WARN,
            "serial",
            lambda: forked(dicts(), lambda a, b: a.mux(b.filter(bool).map(str, input_col="x"))),
            lambda: forked(dicts(), lambda a, b: a.mux(b.map(str, input_col="x")), copy="shallow"),
        ),
        (
            WARN,
            "serial",
            lambda: forked(dicts(), lambda a, b: a.add_index().zip(b)),
            lambda: forked(dicts(), lambda a, b: a.add_index().zip(b), copy="shallow"),
        ),
    ],
    "concurrent-fork": [
        (
            E,
            "serial",
            lambda: forked(W(8), lambda a, b: a.map(same).prefetch(2).zip(b.prefetch(2))),
            lambda: forked(W(8), zipped).prefetch(2),
        ),
        (
            WARN,
            "serial",
            lambda: forked(W(8), lambda a, b: a.zip(b.prefetch(2))),
            lambda: forked(W(8).prefetch(2), zipped),
        ),
    ],
    "filter-in-cache": [
        (
            WARN,
            "serial",
            lambda: cached(files(), lambda p: p.open_files("b").filter(bool)),
            lambda: cached(files().filter(bool), lambda p: p.open_files("b")),
        ),
    ],
    "unsupported-placement": [
        (
            E,
            "workers",
            lambda: InMainProcess(sharded(8)).zip(sharded(8)),
            lambda: InMainProcess(sharded(8).zip(sharded(8))),
        ),
        (E, "workers", lambda: InMainProcess(range(8)), lambda: dispatched(InMainProcess(range(8)))),
        (
            E,
            "ranks",
            lambda: sharded(8).fullsync().map(same).filter(is_even),
            lambda: sharded(8).filter(is_even).fullsync(),
        ),
        (
            E,
            "workers",
            lambda: members(files("*.tar").sharding_filter()).webdataset().batch(2),
            lambda: members(files("*.tar").sharding_filter()).webdataset().map(decode),
        ),
        (
            E,
            "workers",
            lambda: dispatched(files().open_files()).readlines(),
            lambda: dispatched(files()).open_files().readlines(),
        ),
    ],
    "partially-consumed": [(E, "serial", lambda: peeked(W(8)).map(same), lambda: W(8).map(same))],
    "one-shot-source": [
        (
            WARN,
            "serial",
            lambda: IterableWrapper(iter(range(8)), deepcopy=False),
            lambda: IterableWrapper(range(8), deepcopy=False),
        ),
        (
            WARN,
            "serial",
            lambda: IterableWrapper(each for each in range(8)).map(same),
            lambda: IterableWrapper(list(range(8))),
        ),
        (WARN, "serial", Counter, ResetCounter),
    ],
    "stale-cache": [
        (
            E,
            "workers",
            lambda: finished(sharded(10).map(same).in_memory_cache()),
            lambda: finished(W(10).in_memory_cache()).sharding_filter(),
        ),
        (
            E,
            "ranks",
            lambda: finished(sharded(10).in_memory_cache()).batch(2),
            lambda: sharded(10).in_memory_cache(),
        ),
    ],
    "unpicklable-stage": [
        (
            E,
            "spawn",
            lambda: Holds(sharded(8), {"lock": threading.Lock()}),
            lambda: Holds(sharded(8), {"lock": None}),
        )
    ],
    "missing-dependency": [
        (E, "serial", lambda: W(8).map(needs_absent_package), None),
        (E, "serial", lambda: W(8).filter(functools.partial(needs_absent_package)), None),
        (E, "serial", lambda: ImportsInIter(W(8)), None),
        (WARN, "serial", lambda: W(8).map(imports_if_asked), None),
        (WARN, "serial", lambda: W(8).map(imports_in_a_helper), None),
    ],
    "large-datapipe": [
        (
            WARN,
            "serial",
            lambda: Holds(W(8), {"table": numpy.empty(BIG, "uint8")}),
            lambda: Holds(W(8), read_only(numpy.empty(BIG, "uint8"))),
        ),
        (
            WARN,
            "serial",
            lambda: SequenceWrapper([torch.empty(2**16) for _ in range(1200)], deepcopy=False),
            None,
        ),
    ],
    "empty-source": [
        (WARN, "workers", lambda: W(0), lambda: sharded(8)),
        (WARN, "serial", lambda: W(8).concat(files("*.text")), lambda: W(8).concat(files("*.txt"))),
        (WARN, "serial", lambda: FileLister(".", "*.txt"), lambda: FileLister(".", "*.txt", recursive=True)),
        (WARN, "serial", lambda: FileLister("nowhere"), lambda: FileLister("data")),
    ],
    "work-before-sharding": [
        (A, "workers", lambda: W(24).map(same).map(same).sharding_filter(), lambda: sharded(24).map(same)),
        (A, "ranks", lambda: W(24).filter(is_even).sharding_filter(), lambda: sharded(24).filter(is_even)),
        (A, "workers", lambda: S(24).map(same).shuffle().sharding_filter(), None),
        (A, "both", lambda: dispatched(W(24).map(same).sharding_filter()), None),
        (A, "workers", lambda: IterableWrapper(Dataset()).sharding_filter(), None),
        (
            A,
            "workers",
            lambda: SequenceWrapper(Dataset()).shuffle().sharding_filter(),
            lambda: S(24).shuffle().sharding_filter().map(Dataset().__getitem__),
        ),
    ],
    "slow-resume": [
        (A, "workers", lambda: Custom(sharded(24)).batch(2), lambda: Stateful(sharded(24)).batch(2)),
        (A, "serial", CustomSource, None),
        (A, "ranks", lambda: sharded(24).map(same).fullsync(), lambda: sharded(24).map(same)),
        (A, "serial", lambda: train(W(24).map(same)), lambda: train(W(24)).map(same)),
        (A, "serial", lambda: IterableWrapper(Dataset()), lambda: IterableWrapper(StatefulDataset())),
        (A, "serial", lambda: forked(W(24), lambda a, b: a.map(same).zip(b.map(same))), None),
        (A, "serial", lambda: forked(W(100_000), zipped), lambda: W(100_000).map(twice)),
        (A, "serial", lambda: W(24).map(twice).to_map_datapipe().map(same).to_iter_datapipe(), None),
        (A, "workers", lambda: dispatched(W(24)).map(same), lambda: sharded(24).map(same)),
        (A, "workers", lambda: InMainProcess(sharded(24)).batch(2), None),
    ],
    "source-mutation": [
        (A, "serial", lambda: dicts().map(twice, "x", "y"), lambda: dicts().map(dict).map(twice, "x", "y")),
        (A, "workers", lambda: dicts().shuffle().sharding_filter().map(adds_key).map(adds_key), None),
        (A, "serial", lambda: dicts().map(lambda row: row.update(y=[0]) or row), None),
        (A, "serial", lambda: dicts().threadpool_map(AddsKey()), None),
        (A, "serial", lambda: dicts().map(functools.partial(AddsKey.add, "y")), None),
        (A, "serial", lambda: SequenceWrapper([{"x": 0}]).to_iter_datapipe().map(adds_key), None),
    ],
}

# For each rule: (setup, a pipeline much like one above, which is right).
PASSED = {
    "missing-sharding": [
        ("one worker", lambda: W(24)),
        ("both", lambda: LoopLookup(W(24).shuffle().sharding_filter().map(same), W(24).map(same)).batch(2)),
        ("workers", lambda: Lookup(dispatched(W(24)), S(24))),
        ("workers", lambda: Holds(sharded(24), {"labels": files().open_files().readlines()})),
        ("workers", lambda: MapperWithTable(sharded(24), W(24))),
        ("workers", ByWorkerInfo),
        ("workers", lambda: W(24).sharding_filter(WORKER_GROUP)),
        ("both", lambda: dispatched(W(24)).sharding_filter()),
        ("workers", lambda: sharded(24).zip(IterableWrapper(itertools.repeat(0)))),
        ("ranks", lambda: InMainProcess(W(24)).sharding_filter()),
    ],
    "double-sharding": [
        ("serial", lambda: sharded(24).sharding_filter()),
        ("workers", lambda: dispatched(sharded(24)).sharding_filter()),
        ("workers in a group", lambda: with_share(sharded(24), 2, 0, RANK_GROUP)),
    ],
    "unsynced-randomness": [
        ("workers", lambda: mixture().sharding_filter()),
        ("workers", lambda: IterableWrapper(set("abcd")).sharding_filter()),
        ("spawn", lambda: IterableWrapper({1, 2, 3}).sharding_filter()),
        ("workers", lambda: MyFilter(W(24).batch(2).in_batch_shuffle())),
        ("workers", lambda: Shuffle(False)(MyFilter(W(24).shuffle()))),
        ("both", lambda: dispatched(W(24).shuffle().cycle(2).sharding_filter())),
        ("workers", lambda: W(24).shuffle().sharding_filter().in_memory_cache().shuffle().cycle(2)),
        ("workers", lambda: forked(W(24).shuffle(), zipped).sharding_filter()),
    ],
    "ranks-not-sharded": [("both", lambda: sharded(24)), ("workers", lambda: sharded(24))],
    "unshared-shuffle": [
        ("workers", lambda: by_hand(W(24).shuffle())),
        ("both", lambda: W(24).shuffle().sharding_filter()),
    ],
    "per-shard-operation": [
        ("one worker", lambda: sharded(24).header(8)),
        ("workers", lambda: sharded(24).groupby(parity, group_size=4, guaranteed_group_size=1)),
        ("workers", lambda: InMainProcess(sharded(24)).groupby(parity)),
        ("workers", lambda: InMainProcess(sharded(24)).header(8).enumerate()),
        ("workers", lambda: sharded(24).header(None)),
        ("workers", lambda: members(files("*.tar")).sharding_filter().map(read, input_col=1)),
    ],
    "per-shard-drop-last": [("serial", lambda: sharded(24).batch(5, True))],
    "too-few-shards": [("both", lambda: sharded(4)), ("both", lambda: files().sharding_filter())],
    "serial-before-join": [("workers", lambda: dispatched(W(8).map(same)).zip(dispatched(W(8))).map(same))],
    "shuffle-after-sharding": [
        ("serial", lambda: sharded(24).shuffle()),
        ("workers", lambda: sharded(24).bucketbatch(2)),
        ("workers", lambda: Shuffle(False)(sharded(24).shuffle())),
    ],
    "missing-shuffle": [("serial", lambda: Shuffle(False)(W(8).shuffle()))],
    "missing-batch": [("serial", lambda: IterableWrapper(["ab"]).max_token_bucketize(4))],
    "missing-collate": [("serial", lambda: W(8).batch(2).map(torch.tensor))],
    "duplicate-shuffle": [
        ("serial", lambda: W(8).shuffle().flatmap(twice).shuffle()),
        ("serial", lambda: W(8).shuffle().bucketbatch(2, use_in_batch_shuffle=False)),
        (
            "serial",
            lambda: W(8).shuffle().bucketbatch(2, bucket_num=2, sort_key=sorted, use_in_batch_shuffle=False),
        ),
    ],
    "duplicate-batch": [
        ("serial", lambda: W(8).batch(2).map(sum).batch(2)),
        ("serial", lambda: W(8).batch(2).batch(2).unbatch()),
    ],
    "duplicate-collate": [
        ("serial", lambda: forked(W(8).batch(2), lambda a, b: a.collate().zip(b.collate())))
    ],
    "misaligned-zip": [
        ("serial", lambda: forked(W(8).shuffle().filter(is_even), zipped)),
        ("serial", lambda: forked(W(8), lambda a, b: a.filter(is_even).zip(b.filter(is_even)))),
        ("serial", lambda: train(W(8)).zip(train(W(8)))),
        ("serial", lambda: W(8).shuffle().zip(W(3).shuffle().cycle())),
        ("serial", lambda: zipped(*W(8).shuffle().demux(2, parity))),
        ("workers", lambda: sharded(8).batch(2).unbatch().zip(sharded(8))),
    ],
    "split-after-shuffle": [
        ("serial", lambda: train(Shuffle(False)(W(8).shuffle()))),
        ("serial", lambda: train(W(8).batch(2).in_batch_shuffle())),
    ],
    "shuffle-before-cache": [("serial", lambda: W(8).in_memory_cache().shuffle())],
    "unseeded-generator": [
        ("serial", lambda: Jitter(sharded(8))),
        ("hook", lambda: Jitter(sharded(8))),
        ("workers", lambda: Jitter(W(8)).sharding_filter()),
        ("workers", lambda: SampleMultiplexer({sharded(8): 1, sharded(4): 1})),
    ],
    "shared-datapipe": [
        ("serial", lambda: forked(both(W(8), lambda a, b: a.concat(b)), zipped)),
        ("serial", lambda: both(S(8), lambda a, b: a.to_iter_datapipe().zip(b.to_iter_datapipe()))),
    ],
    "unreachable-child": [
        ("serial", lambda: forked(W(100), lambda a, b: a.concat(b))),
        ("serial", lambda: zipped(*W(10_000).round_robin_demux(2))),
    ],
    "forked-stream": [
        ("serial", lambda: forked(files().open_files(), lambda a, b: a.drop(1).zip(b.read_from_stream()))),
        ("serial", lambda: zipped(*files().open_files().unzip(2))),
    ],
    "forked-mutation": [
        ("serial", lambda: forked(dicts(), lambda a, b: a.zip(b.map(dict).map(str, input_col="x")))),
        ("serial", lambda: forked(W(8).enumerate(), lambda a, b: a.zip(b.map(str, input_col=1)))),
    ],
    "concurrent-fork": [
        ("serial", lambda: W(8).prefetch(2).zip(W(8).prefetch(2))),
        ("serial", lambda: forked(W(8), lambda a, b: a.prefetch(2).zip(b))),
    ],
    "filter-in-cache": [
        ("serial", lambda: cached(files("*.tar"), lambda p: members(p).filter(bool))),
        ("serial", lambda: cached(files(), lambda p: p.open_files("b")).filter(bool)),
    ],
    "unsupported-placement": [
        ("serial", lambda: InMainProcess(W(8)).zip(files().open_files())),
        ("both", lambda: sharded(8).fullsync().map(same)),
    ],
    "partially-consumed": [("serial", lambda: finished(W(8)).map(same))],
    "one-shot-source": [("serial", lambda: IterableWrapper(iter(range(8))))],
    "stale-cache": [("serial", lambda: finished(sharded(10).in_memory_cache()))],
    "unpicklable-stage": [
        ("workers", lambda: Holds(sharded(8), threading.Lock())),
        ("spawn", lambda: sharded(8).map(lambda x: x)),
    ],
    "missing-dependency": [("serial", lambda: W(8).map(imports_under_try).map(imports_under_suppress))],
    "large-datapipe": [
        ("serial", lambda: Holds(W(8), [numpy.empty(2**20, "uint8")] * 1000)),
        ("serial", lambda: Holds(W(8), list(torch.empty(100, 2**18)))),
    ],
    "empty-source": [("serial", lambda: files("0.txt")), ("serial", CustomSource)],
    "work-before-sharding": [
        ("one worker", lambda: W(24).map(same).sharding_filter()),
        ("workers", lambda: dispatched(W(24).map(same))),
        ("workers", lambda: W(1).flatmap(twice).sharding_filter()),
        ("workers", lambda: SequenceWrapper(torch.arange(24)).shuffle().sharding_filter()),
        ("workers", lambda: files().open_files().readlines().bucketbatch(2).sharding_filter()),
    ],
    "slow-resume": [
        ("serial", lambda: forked(W(24), zipped).map(same)),
        ("both", lambda: sharded(24).map(same).fullsync()),
        ("serial", lambda: cached(files(), lambda pipe: pipe.open_files("b")).open_files().readlines()),
        (
            "workers",
            lambda: members(files("*.tar").sharding_filter()).webdataset().map(decode).bucketbatch(2),
        ),
        ("workers", lambda: dispatched(W(24)).batch(2)),
        (
            "workers",
            lambda: MyMapper(S(24).shuffle().sharding_filter(), draws).batch(2).collate().prefetch(2),
        ),
        ("workers", lambda: SampleMultiplexer({sharded(10**6).map(same): 1, sharded(8).cycle(2): 1})),
    ],
    "source-mutation": [
        ("serial", lambda: dicts().map(copies_first)),
        ("serial", lambda: dicts().map(lambda row: {**row, "y": row["x"]})),
        ("serial", lambda: dicts().map(float, "x")),
        ("serial", lambda: W(8).map(lambda x: {"x": x}).map(adds_key)),
    ],
}


def cases(table):
    return [
        pytest.param(rule, *case, id=f"{rule}-{place}")
        for rule in table
        for place, case in enumerate(table[rule])
    ]


@pytest.fixture(autouse=True)
def salted_hashes(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def test_every_rule_has_cases():
    assert set(CAUGHT) == set(PASSED) == {name for name, rule in RULES.items() if rule.topic != RUN_TIME}
    assert f"each of the {len(RULES)} rules" in (ROOT / "docs" / "linting.md").read_text()


@pytest.mark.filterwarnings("ignore:Unlimited buffer size")
@pytest.mark.parametrize(("rule", "severity", "setup", "wrong", "fixed"), cases(CAUGHT))
def test_one_cause_gives_one_finding_and_its_fix_removes_it(rule, severity, setup, wrong, fixed):
    findings = findings_of(wrong(), setup)
    assert [each.severity for each in findings if each.rule == rule] == [severity]
    assert alarms(findings) == ([] if severity == A else [(rule, severity)])
    if fixed:
        findings = findings_of(fixed(), setup)
        assert rule not in {each.rule for each in findings}
        assert alarms(findings) == []


@pytest.mark.parametrize(("rule", "setup", "right"), cases(PASSED))
def test_near_neighbour_passes(rule, setup, right):
    findings = findings_of(right(), setup)
    assert rule not in {each.rule for each in findings}
    assert alarms(findings) == []


def test_repeated_work_is_counted():
    (finding,) = (
        each for each in findings_of(W(24).map(same).sharding_filter(), "both") if "work" in each.rule
    )
    assert (finding.stage, finding.message[-16:]) == ("map(same)", "4 times the work")


def test_installing_the_package_removes_missing_dependency(tmp_path, monkeypatch):
    (tmp_path / "an_absent_package.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert alarms(findings_of(W(8).map(needs_absent_package), "serial")) == []


def test_an_optional_package_of_torchdata_is_missed(monkeypatch):
    pipe = cached(files(), lambda pipe: pipe.open_files("b"))
    monkeypatch.setitem(sys.modules, "portalocker", None)
    assert alarms(findings_of(pipe, "serial")) == [("missing-dependency", E)]


def test_a_fixed_hash_seed_keeps_a_set_in_order(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert alarms(findings_of(IterableWrapper(set("abcd")).sharding_filter(), "spawn")) == []


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: files().open_files().readlines(), "add .sharding_filter() after FileLister"),
        (lambda: W(24).map(same).shuffle().batch(2), "add .sharding_filter() after shuffle"),
        (
            lambda: W(24).shuffle().batch(2).shuffle(),
            "add .sharding_filter() after IterableWrapper > shuffle",
        ),
        (lambda: W(24).header(8).map(same), "add .sharding_filter() after header(8)"),
        (lambda: files("0.txt").open_files().readlines().map(same), "add .sharding_filter() after readlines"),
        (lambda: members(files("0.tar")).webdataset().map(decode), "add .sharding_filter() after webdataset"),
        (lambda: files().groupby(same).map(same), "add .sharding_filter() after groupby(same)"),
        (lambda: S(24).map(same), "add .to_iter_datapipe().sharding_filter() after map(same)"),
    ],
)
def test_the_proposed_sharder_goes_where_it_causes_no_other_finding(build, fix):
    assert findings_of(build())[0].hint == fix
