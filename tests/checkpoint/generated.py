"""Pipelines made up from a seed. Everything in them can be pickled, for workers that are spawned."""

import collections
import gzip
import io
import random
import tarfile
import zipfile
import zlib
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from safeloader import from_dataset

from torchdata.datapipes.iter import FileLister, IterableWrapper, IterDataPipe, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper

from tests.support import InMainProcess, W, dispatched


def number(item):
    """Any item as a number that depends on all of it."""
    return item if type(item) is int else zlib.crc32(repr(item).encode())


def is_kept(modulus, item):
    return number(item) % modulus != 0


def pieces(item):
    return [number(item) * 4 + index for index in range(number(item) % 4)]


def with_draw(kind, item):
    draw = {"random": random.random, "torch": lambda: torch.rand(()).item(), "numpy": np.random.rand}[kind]()
    return number(item) * 100 + int(draw * 100)


def by_luck(item):
    return random.random() < 0.8


def second(pair):
    return pair[1]


def member_number(pair):
    return int(pair[1].read())


def sample_number(sample):
    return int(sample[".txt"])


def read_member(pair):
    return pair[0], pair[1].read()


class Packer(IterDataPipe):
    """Holds a leftover, and says nothing of it."""

    def __init__(self, source):
        self.source, self.leftover = source, []

    def __iter__(self):
        self.leftover = []
        yield from self.pack()

    def pack(self):
        items = iter(self.source)
        while True:
            while len(self.leftover) >= 3:
                block, self.leftover = self.leftover[:3], self.leftover[3:]
                yield number(block)
            if (item := next(items, None)) is None:
                return
            self.leftover += pieces(item)


class DeclaredPacker(Packer):
    """Its leftover goes on into the next epoch."""

    def __iter__(self):
        yield from self.pack()

    def state_dict(self):
        return {"leftover": list(self.leftover)}

    def load_state_dict(self, state):
        self.leftover = list(state["leftover"])


class DeclaredSource(IterDataPipe):
    def __init__(self, size):
        self.size, self.index, self.start = size, 0, 0

    def __iter__(self):
        self.index, self.start = self.start, 0
        while self.index < self.size:
            self.index += 1
            yield self.index - 1

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.start = state["index"]


class ShufflesByEpoch(IterDataPipe):
    def __init__(self, size):
        self.size, self.epochs = size, 0

    def __iter__(self):
        self.epochs += 1
        yield from random.Random(self.epochs).sample(range(self.size), self.size)


class CountsAtTheEnd(IterDataPipe):
    epochs = 0  # The instance has none of its own until an epoch has ended.

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        yield from range(self.epochs, self.epochs + self.size)
        self.epochs += 1


class ShufflesInPlace(IterDataPipe):
    def __init__(self, size):
        self.rows = list(range(size))

    def __iter__(self):
        random.Random(0).shuffle(self.rows)
        yield from self.rows


class OwnShuffle(IterDataPipe):
    def __init__(self, source, rewinds):
        self.source, self.rewinds, self.generator = source, rewinds, random.Random(3)

    def __iter__(self):
        if self.rewinds:
            self.generator.seed(3)
        buffer = []
        for item in self.source:
            buffer.append(item)
            if len(buffer) > 9:
                yield buffer.pop(self.generator.randrange(10))
        yield from buffer


class Seeded(IterDataPipe):
    def __init__(self, source):
        self.source, self.seed, self.seed_offset = source, 0, 0

    def set_seed(self, seed):
        self.seed = seed
        return self

    def __iter__(self):
        self.seed_offset += 1
        for item in self.source:
            yield number((item, self.seed, self.seed_offset))


class Unseen:
    """Drops what it has seen, in this epoch or an earlier one."""

    def __init__(self):
        self.seen = set()

    def __call__(self, item):
        key = number(item) % 997
        is_new = key not in self.seen
        self.seen.add(key)
        return is_new or key % 3 == 0


class Counter:
    def __init__(self):
        self.counts = [0] * 50

    def __call__(self, item):
        self.counts[40] += 1
        return number((item, self.counts[40]))


class DeclaredCounter(Counter):
    def state_dict(self):
        return {"count": self.counts[40]}

    def load_state_dict(self, state):
        self.counts[40] = state["count"]


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __call__(self, item):
        return number((item, int(self.generator.integers(100))))


class Remembers:
    """Mixes what it has kept of earlier items into each one. It keeps them in one of several ways."""

    __slots__ = ("kept", "way")
    WAYS = ("slot", "nested", "deque", "tally", "array", "tensor", "generator", "seldom")

    def __init__(self, way):
        self.way = way
        self.kept = {
            "nested": {"inner": SimpleNamespace(total=0)},
            "deque": collections.deque(maxlen=3),
            "tally": collections.Counter(),
            "array": np.zeros(5, int),
            "tensor": torch.zeros(5, dtype=int),
            "generator": torch.Generator().manual_seed(1),
        }.get(way, 0)

    def __call__(self, item):
        return number((item, self.update(number(item), self.kept)))

    def update(self, value, kept):
        if self.way == "nested":
            kept["inner"].total += value
            return kept["inner"].total
        if self.way == "deque":
            kept.append(value)
            return sum(kept)
        if self.way == "generator":
            return int(torch.randint(100, (), generator=kept))
        if self.way in ("tally", "array", "tensor"):
            kept[value % 5] += 1
            return int(kept[value % 5])
        self.kept += self.way == "slot" or value % 41 == 40
        return self.kept


def write_files(folder):
    for shard in range(5):
        values = range(shard * 100, shard * 100 + 17 * shard + 9)
        (folder / f"{shard}.txt").write_text("".join(f"{value}\n" for value in values))
        (folder / f"{shard}.gz").write_bytes(gzip.compress((folder / f"{shard}.txt").read_bytes()))
        with (
            tarfile.open(folder / f"{shard}.tar", "w") as tar,
            zipfile.ZipFile(folder / f"{shard}.zip", "w") as zip_,
        ):
            for value in values:
                info, data = tarfile.TarInfo(f"{value}.txt"), str(value).encode()
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
                zip_.writestr(info.name, data)


class Maker:
    """`story` says what was chosen, for the report of a failure."""

    IN_MAIN = 0.2  # How often a pipeline with workers ends in the main process.
    DISPATCHES = 0.15

    def __init__(self, rng, folder, *, workers, draws):
        self.rng, self.folder, self.workers, self.draws = rng, str(folder), workers, draws
        self.story = []
        self.threads = rng.random() < 0.3  # A thread and a random function would race for the generators.
        self.draws &= not self.threads

    def pipeline(self):
        pipe = self.branch()
        if self.rng.random() < 0.35:
            pipe = self.stages(self.choose(JOINS)(self, pipe, self.branch()), AFTER_SHARDING, 2)
        if self.workers and self.rng.random() < self.IN_MAIN:
            self.story.append("in the main process:")
            self.draws = False
            pipe = self.stages(InMainProcess(pipe), IN_MAIN_PROCESS, 3)
        return pipe

    def branch(self):
        if self.rng.random() < 0.25:
            self.story.append("files")
            pipe = self.choose(READERS)(self, self.listed)
        else:
            dispatches = self.workers and self.rng.random() < self.DISPATCHES
            source = self.choose(SOURCES)(self, self.rng.choice([7, 60, 150, 400]))
            # The dispatcher is the only one to run its stages, so they may remember anything.
            pipe = self.stages(source, AFTER_SHARDING if dispatches else PURE, 2)
            if self.rng.random() < 0.1:
                self.story.append("mixed")
                pipe = JOINS["mixture"](self, pipe, W(90))
            self.story.append("dispatch" if dispatches else "shard")
            pipe = dispatched(pipe) if dispatches else pipe.sharding_filter()
        return self.stages(pipe, AFTER_SHARDING | (DRAWING if self.draws else {}), 3)

    def listed(self, mask):
        return FileLister(self.folder, mask).shuffle().sharding_filter()

    def stages(self, pipe, kinds, most):
        for _ in range(self.rng.randint(0, most)):
            pipe = self.choose(kinds)(self, pipe)
            if self.threads and self.rng.random() < 0.3:
                self.story.append("prefetch")
                pipe = pipe.prefetch(self.rng.randint(1, 9))
        return pipe

    def choose(self, kinds):
        name = self.rng.choice(sorted(kinds))
        self.story.append(name)
        return kinds[name]


SOURCES = {
    "range": lambda m, size: W(size),
    "list": lambda m, size: IterableWrapper([f"row {index}" for index in range(size)]),
    "indexed": lambda m, size: SequenceWrapper(list(range(size))).map(number).shuffle(),
    "declared source": lambda m, size: DeclaredSource(size),
    "by epoch": lambda m, size: ShufflesByEpoch(size),
    "counts at the end": lambda m, size: CountsAtTheEnd(size),
    "in place": lambda m, size: ShufflesInPlace(size),
}
REMEMBERING_SOURCES = ("declared source", "by epoch", "counts at the end", "in place")
READERS = {
    "dataset": lambda m, listed: from_dataset(list(range(200)), shuffle=True),
    "lines": lambda m, listed: listed("*.txt").open_files().readlines(return_path=False),
    "csv": lambda m, listed: listed("*.txt").open_files().parse_csv(),
    "gzip": lambda m, listed: listed("*.gz").open_files("b").decompress().readlines().map(second),
    "zip": lambda m, listed: listed("*.zip").open_files("b").load_from_zip().map(member_number),
    "tar": lambda m, listed: (
        listed("*.tar").open_files("b").load_from_tar().map(read_member).webdataset().map(sample_number)
    ),
}
PURE = {
    "shuffle": lambda m, pipe: pipe.shuffle(buffer_size=m.rng.choice([2, 20, 10_000])),
    "map": lambda m, pipe: pipe.map(number),
    "filter": lambda m, pipe: pipe.filter(partial(is_kept, m.rng.randint(2, 5))),
    "flatmap": lambda m, pipe: pipe.flatmap(pieces),
    "batch": lambda m, pipe: pipe.batch(m.rng.randint(1, 4), drop_last=m.rng.random() < 0.3).map(list),
    "unbatch": lambda m, pipe: pipe.map(number).batch(5).unbatch(),
    "header": lambda m, pipe: pipe.header(m.rng.choice([5, 40, 200])),
    "cycle": lambda m, pipe: pipe.cycle(2),
    "enumerate": lambda m, pipe: pipe.enumerate(),
    "threads": lambda m, pipe: pipe.threadpool_map(number, scheduled_tasks=4, max_workers=2),
    "buckets": lambda m, pipe: pipe.map(number).bucketbatch(3, batch_num=4, bucket_num=2).map(list),
    "fork": lambda m, pipe: (arms := pipe.fork(2))[0].zip(arms[1].map(number)),
}
STATEFUL = {
    "packer": lambda m, pipe: Packer(pipe),
    "declared packer": lambda m, pipe: DeclaredPacker(pipe),
    "own shuffle": lambda m, pipe: OwnShuffle(pipe, m.rng.random() < 0.5),
    "seeded": lambda m, pipe: Seeded(pipe),
    "unseen": lambda m, pipe: pipe.filter(Unseen()),
    "counter": lambda m, pipe: pipe.map(Counter()),
    "declared counter": lambda m, pipe: pipe.map(DeclaredCounter()),
    "jitter": lambda m, pipe: pipe.map(Jitter()),
    **{f"remembers, {way}": lambda m, pipe, way=way: pipe.map(Remembers(way)) for way in Remembers.WAYS},
    "cache": lambda m, pipe: pipe.in_memory_cache(),
}
DRAWING = {
    **{
        f"draw {kind}": lambda m, pipe, kind=kind: pipe.map(partial(with_draw, kind))
        for kind in ("random", "torch", "numpy")
    },
    "by luck": lambda m, pipe: pipe.filter(by_luck),
}
AFTER_SHARDING = PURE | STATEFUL | {"shuffle again": PURE["shuffle"]}
IN_MAIN_PROCESS = AFTER_SHARDING | {
    f"passes {count}": lambda m, pipe, count=count: pipe.header(count).cycle(3) for count in (2, 9, 30)
}
JOINS = {
    "concat": lambda m, first, other: first.concat(other),
    "zip": lambda m, first, other: first.zip(other),
    "mux": lambda m, first, other: first.mux(other),
    "mixture": lambda m, first, other: SampleMultiplexer({first: 2, other: 1}, seed=7),
}
