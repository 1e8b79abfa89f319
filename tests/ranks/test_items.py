import collections
import dataclasses
import os

import numpy
import pytest
import torch
from torch.utils.data import Dataset

from safeloader import LintError, RankError, SafeDataLoader2

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

from tests.support import DI, MP, SEQ, InMainProcess, on_ranks, sharded

Pair = collections.namedtuple("Pair", "values label")


@dataclasses.dataclass
class Box:
    values: list


# How to make an item around a buffer, and how to find the buffer in it.
BUFFERS = {
    "tensor": (lambda: torch.zeros(2), lambda item: item),
    "large tensor": (lambda: torch.zeros(300_000), lambda item: item),
    "array": (lambda: numpy.zeros(2), lambda item: item),
    "list": (lambda: [0], lambda item: item),
    "bytearray": (lambda: bytearray(1), lambda item: item),
    "nested": (lambda: ({"x": [torch.zeros(4)[1:]]}, 0), lambda item: item[0]["x"][0]),
    "named tuple": (lambda: Pair([0], 0), lambda item: item.values),
    "object": (lambda: Box([0]), lambda item: item.values),
}


class Refills(IterDataPipe):
    def __init__(self, source, kind):
        self.source, self.kind = source, kind

    def __iter__(self):
        make, buffer_of = BUFFERS[self.kind]
        item = make()
        for number in self.source:
            buffer_of(item)[0] = number
            yield item


@pytest.mark.soak
def test_an_item_that_a_stage_refills_arrives_as_it_was_yielded():
    def read(rank):
        for kind, (make, buffer_of) in BUFFERS.items():
            for source, service, policy, expected in (
                (sharded(18), DI(), "drop", range(rank, 18, 2)),
                (InMainProcess(sharded(18)), SEQ(DI(), MP(1)), "drop", range(rank, 18, 2)),
                (sharded(16).filter(lambda item: item % 2 == 1), DI(), "balance", range(1 + 2 * rank, 16, 4)),
            ):
                with SafeDataLoader2(Refills(source, kind), None, service, uneven_ranks=policy) as loader:
                    got = [(type(item), int(buffer_of(item)[0])) for item in loader]
                assert got == [(type(make()), number) for number in expected], kind

    on_ranks(read)


class Folder(Dataset):
    def __init__(self, paths):
        self.samples = [(path, 0) for path in paths]

    def __getitem__(self, index):
        return self.samples[index]

    def __len__(self):
        return len(self.samples)


class Lists(IterDataPipe):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        yield from self.paths


class Sorts(Lists):
    def __iter__(self):
        yield from sorted(self.paths)


def test_ranks_with_the_same_paths_in_different_orders_are_refused():
    def is_refused(pipe):
        with SafeDataLoader2(pipe, reading_service=DI()) as loader:
            try:
                list(loader)
            except (LintError, RankError) as error:
                return "streams-disagree" in str(error)
        return False

    def check(rank):
        names = [f"{number % 3}/{number}.tar" for number in range(30)]
        swapped = [*names[:17], names[18], names[17], *names[19:]] if rank else names
        mounted = [os.path.join(f"/mnt/{'disk' * rank}/data", name) for name in swapped]
        for source in (
            IterableWrapper(swapped),
            IterableWrapper(mounted),
            IterableWrapper(numpy.array(swapped)),
            IterableWrapper(dict.fromkeys(swapped)),
            IterableWrapper([{"label": 0, "path": name} for name in swapped]),
            SequenceWrapper(Folder(mounted)).to_iter_datapipe(),
            Lists(tuple(swapped)),
            IterableWrapper([f"/data/{rank}-{name}" for name in range(30)]),
            IterableWrapper(names[rank:]),
        ):
            assert is_refused(source.shuffle().sharding_filter()), source
        for source in (
            IterableWrapper(sorted(mounted)),
            Sorts(swapped),
        ):
            assert not is_refused(source.shuffle().sharding_filter()), source

    on_ranks(check)
