"""Stages with faults that no rule can see."""

import random
from functools import partial

from torch.utils.data import get_worker_info

import safeloader

from torchdata.datapipes.iter import IterDataPipe

# For tests of what arrives, which the trial of a resume would only slow.
audit = partial(safeloader.audit, resume=None)


class Custom(IterDataPipe):
    def __init__(self, source):
        self.source = source


class GlobalShuffle(Custom):
    def __iter__(self):
        items = list(self.source)
        random.shuffle(items)
        yield from items


class UnseededShuffle(Custom):
    def __iter__(self):
        items = list(self.source)
        random.Random().shuffle(items)
        yield from items


class Unseen(Custom):
    """Forgets to clear its memory for the next epoch."""

    def __init__(self, source):
        super().__init__(source)
        self.seen = set()

    def __iter__(self):
        for item in self.source:
            if item not in self.seen:
                self.seen.add(item)
                yield item


class ByHand(IterDataPipe):
    """Each worker takes a slice, which ends `slip` items late."""

    def __init__(self, count, slip=0):
        self.count, self.slip = count, slip

    def __iter__(self):
        info = get_worker_info()
        if info is None:
            yield from range(self.count)
            return
        size = self.count // info.num_workers
        yield from range(self.count)[info.id * size : (info.id + 1) * size + self.slip]
