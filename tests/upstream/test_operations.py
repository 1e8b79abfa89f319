import functools
import itertools
import random
import sys

import pytest

from safeloader import SafeDataLoader2
from safeloader.graph.model import OPERATIONS, build_graph

from torchdata.dataloader2.graph import set_graph_random_seed
from torchdata.dataloader2.random import SeedGenerator

from tests.support import IP, W


@pytest.mark.parametrize("seed", range(20))
def test_stages_get_the_seeds_that_upstream_gives_them(seed):
    draw, pipes = random.Random(seed), [W(1), W(1)]
    for _ in range(12):
        first, second = draw.choice(pipes[-4:]), draw.choice(pipes)
        pipes.append(draw.choice([first.shuffle(), first.sharding_filter(), first.concat(second).shuffle()]))
    output = pipes[-1].concat(*draw.sample(pipes, 3))
    shufflers = [stage.pipe for stage in build_graph(output).stages if hasattr(stage.pipe, "set_seed")]
    OPERATIONS.seed_graph(output, SeedGenerator(seed))
    ours = [each._seed for each in shufflers]
    set_graph_random_seed(output, SeedGenerator(seed))
    assert ours == [each._seed for each in shufflers]


def joined(pipes):
    return pipes[0].concat(*pipes[1:])


@pytest.mark.parametrize(
    "make",
    [
        lambda size: joined([W(1).shuffle().sharding_filter() for _ in range(size)]),
        lambda size: joined(
            [each.sharding_filter() for each in joined([W(1) for _ in range(size)]).fork(size)]
        ),
        lambda size: functools.reduce(lambda pipe, _: pipe.concat(W(1).sharding_filter()), range(size), W(1)),
    ],
    ids=["separate", "shared-inputs", "deep"],
)
def test_starting_an_epoch_takes_linear_work(make):
    def calls(pipe):
        events = itertools.count()
        with SafeDataLoader2(pipe, None, IP(), strictness="off") as loader:
            next(iter(loader))
            sys.setprofile(lambda *_: next(events))
            try:
                next(iter(loader))
            finally:
                sys.setprofile(None)
        return next(events)

    assert calls(make(100)) < 11 * calls(make(10))
