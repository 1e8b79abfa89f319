"""Stages, functions and shorthand for the linter's tests."""

import itertools
import random

import torch
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from safeloader import lint

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import (
    FileLister,
    IterableWrapper,
    IterDataPipe,
    Mapper,
    ShardingFilter,
    Shuffler,
)
from torchdata.datapipes.map import SequenceWrapper

from tests.support import DI, MP, SEQ

RANK_GROUP, WORKER_GROUP = SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING
HALVES = {"train": 0.5, "valid": 0.5}

# A reading service and a world size.
SETUPS = {
    "serial": lambda: (None, 1),
    "one worker": lambda: (MP(1, "fork"), 1),
    "workers": lambda: (MP(2, "fork"), 1),
    "spawn": lambda: (MP(2, "spawn"), 1),
    "hook": lambda: (MP(2, "fork", worker_init_fn=lambda pipe, info: pipe), 1),
    "ranks": lambda: (DI(), 2),
    "both": lambda: (SEQ(DI(), MP(2, "fork")), 2),
    "workers in a group": lambda: (MP(2, "fork"), 2),
}


def findings_of(pipe, setup="workers", upstream=False):
    service, world_size = SETUPS[setup]()
    findings = lint(DataLoader2(pipe) if upstream else pipe, service, world_size=world_size).findings
    assert not [each for each in findings if "could not finish" in each.message]
    return findings


def alarms(findings):
    return [(each.rule, each.severity) for each in findings if each.severity != "advice"]


def same(item):
    return item


async def fetch(item):
    return item


def is_even(number):
    return number % 2 == 0


def parity(number):
    return number % 2


def twice(item):
    return [item, item]


def read(stream):
    return stream.read()


def decode(sample):
    return {key: value if key == "__key__" else value.read() for key, value in sample.items()}


def copy_path(path):
    return path + ".copy"


def S(count):
    return SequenceWrapper(range(count))


def dicts():
    return IterableWrapper([{"x": number} for number in range(8)])


def files(mask="*.txt"):
    return FileLister("data", mask)


def members(archives):
    return archives.open_files("b").load_from_tar()


def forked(pipe, join, **arguments):
    return join(*pipe.fork(2, **arguments))


def both(pipe, join):
    return join(pipe, pipe)


def train(pipe, seed=0, **arguments):
    return pipe.random_split(HALVES, seed=seed, target="train", **arguments)


def peeked(pipe, count=1):
    list(itertools.islice(pipe, count))
    return pipe


def finished(pipe):
    for _ in pipe:
        pass
    return pipe


def with_share(pipe, *share):
    torch.utils.data.graph_settings.apply_sharding(pipe, *share)
    return pipe


class Custom(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class CustomSource(IterDataPipe):
    def __iter__(self):
        yield from range(24)


class ByWorkerInfo(IterDataPipe):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        yield from range(info.id, 24, info.num_workers) if info else range(24)


class CustomSharder(Custom):
    count, place = 1, 0

    def apply_sharding(self, count, place):
        self.count, self.place = count, place

    def __iter__(self):
        yield from itertools.islice(self.source, self.place, None, self.count)


class Jitter(Custom):
    def __init__(self, source):
        self.source, self.generator = source, random.Random(0)

    def __iter__(self):
        return (item + self.generator.random() for item in self.source)


class SeededJitter(Jitter):
    def set_seed(self, seed):
        self.generator.seed(seed)


class Counter(IterDataPipe):
    def __init__(self):
        self.count = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.count == 10:
            raise StopIteration
        self.count += 1
        return self.count


class ResetCounter(Counter):
    def reset(self):
        self.count = 0


class MyFilter(ShardingFilter):
    pass


class MyShuffler(Shuffler):
    pass


class MyMapper(Mapper):
    pass


def needs_absent_package(item):
    import an_absent_package

    return an_absent_package.decode(item)
