"""Deterministic pipelines that a resume or a restart must reproduce."""

import random

from torchdata.datapipes.iter import IterDataPipe, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper

from tests.support import InMainProcess, W, dispatched


class CountsEpochs(IterDataPipe):
    def __init__(self, source):
        self.source = source
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        for item in self.source:
            yield self.epoch, item


class Jitter:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, item):
        return item, self.generator.random()


def ragged_shard(shard):
    return [(shard, index) for index in range(1 + shard % 3)]


def shuffled(count):
    return W(count).shuffle().sharding_filter()


# Each takes a function to map in the workers.
PIPELINES = {
    "batches": lambda work: shuffled(18).map(work).shuffle(buffer_size=3).batch(2),
    "ragged": lambda work: shuffled(7).flatmap(ragged_shard).map(work),
    "map-style": lambda work: SequenceWrapper(list("abcdefgh")).shuffle().sharding_filter().map(work),
    "dispatch": lambda work: dispatched(shuffled(10)).map(work),
    "tail": lambda work: InMainProcess(shuffled(10).map(work)).shuffle(buffer_size=3),
    "endless": lambda work: shuffled(8).shuffle().cycle().map(work),
    "mixture": lambda work: (
        SampleMultiplexer({W(4): 1, W(4).map(str): 1}, seed=1).sharding_filter().map(work)
    ),
    "cache": lambda work: shuffled(8).map(work).in_memory_cache().shuffle().map(work),
    "counter": lambda work: CountsEpochs(shuffled(8)).map(Jitter()).map(work),
}
CARRYING = {"cache"}  # What they leave for the next epoch is in no mark.
EPOCH_LIMIT = 14  # Where an endless epoch is left.
