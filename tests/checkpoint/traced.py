"""Histories whose samples keep their ids, so that each can be counted. A warning excuses nothing here."""

import random
import warnings
from collections import Counter
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import RandomSampler

from safeloader import LintError, RankError, SafeDataLoader2, StateError, from_dataset
from safeloader.linting.catalogue import RULES, RUN_TIME

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

from tests.checkpoint import generated
from tests.support import DI, MP, SEQ, W, on_ranks

RUN_TIME_RULES = {name: "error" if rule.topic == RUN_TIME else "off" for name, rule in RULES.items()}
EPOCHS = 3


class Permuted(IterDataPipe):
    def __init__(self, size, kind):
        self.size, self.kind = size, kind

    def __iter__(self):
        if self.kind == "numpy":
            yield from np.random.permutation(self.size).tolist()
        elif self.kind == "torch":
            yield from torch.randperm(self.size).tolist()
        else:
            yield from (random.Random() if self.kind == "unseeded" else random).sample(
                range(self.size), self.size
            )


class SwapsNeighbours(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        items = iter(self.source)
        while pair := list(islice(items, 2)):
            yield from random.sample(pair, len(pair))


def in_any_order(batch):
    return random.sample(list(batch), len(batch))


def with_payload(index):
    return index, index


SOURCES = {
    "range": W,
    "sampler": lambda size: IterableWrapper(RandomSampler(range(size))),
    "by epoch": generated.ShufflesByEpoch,
    "in place": generated.ShufflesInPlace,
    "declared": generated.DeclaredSource,
    **{kind: partial(Permuted, kind=kind) for kind in ("random", "numpy", "torch", "unseeded")},
}
ANYWHERE = {
    "shuffle": lambda rng, pipe: pipe.shuffle(buffer_size=rng.choice([2, 20, 1000])),
    "unbatch": lambda rng, pipe: pipe.batch(5).unbatch(),
    "flatmap by luck": lambda rng, pipe: pipe.batch(4).flatmap(in_any_order),
    "swaps by luck": lambda rng, pipe: SwapsNeighbours(pipe),
    "filter by luck": lambda rng, pipe: pipe.filter(generated.by_luck),
}
ON_PAYLOAD = {
    "draw": lambda: partial(generated.with_draw, "random"),
    "counter": generated.Counter,
    "declared counter": generated.DeclaredCounter,
    "jitter": generated.Jitter,
    "deque": partial(generated.Remembers, "deque"),
}
AFTER_SHARDING = ANYWHERE | {
    name: lambda rng, pipe, make=make: pipe.map(make(), input_col=1) for name, make in ON_PAYLOAD.items()
}


class Traced:
    """A run in legs. Each leg loads the last one's state on another cluster, and reads on for a while."""

    def __init__(self, seed):
        rng, self.story = random.Random(seed), []

        def choose(kinds):
            self.story.append(name := rng.choice(sorted(kinds)))
            return kinds[name]

        self.size, self.seed = rng.choice([24, 150, 400]), rng.randrange(100)
        self.num_streams = rng.choice([None, None, 2, 5])
        if rng.random() < 0.15:
            pipe = from_dataset(list(range(self.size)), shuffle=True)
        else:
            pipe = choose(SOURCES)(self.size)
            for _ in range(rng.randint(0, 2)):
                pipe = choose(ANYWHERE)(rng, pipe)
            self.story.append("shard")
            pipe = pipe.sharding_filter()
        pipe = pipe.map(with_payload)
        for _ in range(rng.randint(0, 2)):
            pipe = choose(AFTER_SHARDING)(rng, pipe)
        self.pipe = pipe
        self.limits = [rng.choice([None, None, None, 7]) for _ in range(EPOCHS)]  # Steps before a `break`.
        clusters = [[rng.choice([0, 1, 2, 3])] * rng.choice([1, 1, 1, 1, 1, 2, 3]) for _ in range(3)]
        self.legs = list(zip(clusters, [rng.randint(1, self.size), rng.randint(1, 20), None], strict=True))

    def __str__(self):
        return str({name: value for name, value in vars(self).items() if name != "pipe"})

    def loader(self, workers, **options):
        local = MP(workers, "fork") if workers else None
        service = (SEQ(DI(), local) if local else DI()) if dist.is_initialized() else local
        loader = SafeDataLoader2(self.pipe, None, service, rules=RUN_TIME_RULES, **options)
        loader.seed(self.seed)
        return loader

    def leg(self, workers, state, epoch, steps):
        """The items of each epoch that it touched, and then the state and the epoch that it is in."""
        found = {}
        with self.loader(workers, num_streams=self.num_streams) as loader:
            try:
                if state:
                    loader.load_state_dict(state)
                for epoch in range(epoch, EPOCHS):  # noqa: B020
                    most = min(filter(None, [steps, self.limits[epoch]]), default=None)
                    items = found[epoch] = list(islice(loader, most))
                    if len(items) == steps:
                        break
                    steps = steps and steps - len(items)
                else:
                    epoch = EPOCHS
            except (LintError, RankError, StateError) as error:
                return error
            return found, loader.state_dict(include_datapipe=False), epoch

    def check(self):
        epochs, state, epoch, most_ranks = [[] for _ in range(EPOCHS)], None, 0, 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for cluster, steps in self.legs:
                read = partial(self.leg, cluster[0], state, epoch, steps)
                ranks = on_ranks(lambda _, read=read: read(), len(cluster)) if cluster[1:] else [read()]
                if errors := [each for each in ranks if isinstance(each, Exception)]:
                    assert self.may_raise, f"{errors[0]!r} in {self}"
                    return "refused" if "unseeded" in self.story else "raised"
                for number in ranks[0][0]:
                    epochs[number] += chain(*zip(*(each[0][number] for each in ranks), strict=True))
                (_, state, epoch), most_ranks = ranks[0], max(most_ranks, len(cluster))
            self.check_each_sample_once(epochs, most_ranks)
            if self.num_streams and "unseeded" not in self.story:
                with self.loader(self.num_streams) as oracle:
                    assert epochs[0] == list(islice(oracle, len(epochs[0]))), f"another order in {self}"
        return "once"

    @property
    def may_raise(self):
        """Without workers, a stage draws from the script's generators, which this script does not restore."""
        drawing = {"sampler", "random", "numpy", "torch"} & {*self.story} or "by luck" in str(self.story)
        uses_scripts = drawing and not self.num_streams and any(not cluster[0] for cluster, _ in self.legs)
        remembers = {"by epoch", "in place", "declared"} & {*self.story} and any(self.limits)
        return "unseeded" in self.story or uses_scripts or remembers

    def check_each_sample_once(self, epochs, most_ranks):
        for items, limit in zip(epochs, self.limits, strict=True):
            counts = Counter(index for index, _ in items)
            assert max(counts.values(), default=1) == 1, f"a sample arrived twice in {self}"
            if limit is None and "filter by luck" not in self.story:
                assert len(counts) > self.size - most_ranks, f"samples were lost in {self}"
