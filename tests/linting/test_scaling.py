"""The lint and the plan take time in proportion to the number of stages. Calls are counted, not timed."""

import functools
import sys

import pytest

from safeloader import lint
from safeloader.checkpoint.fingerprint import fingerprint_of
from safeloader.graph.model import build_graph

from torchdata.datapipes.iter import Concater, Multiplexer, Zipper

from tests.linting.stages import Custom, files, forked, is_even, peeked, same
from tests.support import MP, W, sharded


def chain(pipe, count, step):
    return functools.reduce(lambda each, _: step(each), range(count), pipe)


def side_branches(count):
    pipe, sides = sharded(8), []
    for _ in range(count):
        pipe, side = pipe.fork(2)
        sides.append(side)
    return pipe.zip(*sides)


SHAPES = {
    "maps": lambda n: chain(files(), n, lambda pipe: pipe.map(same)).sharding_filter(),
    "renames": lambda n: chain(files().open_files(), n, lambda pipe: pipe.prefetch(1).map(same, input_col=0)),
    "custom stages": lambda n: chain(sharded(8), n, Custom),
    "shuffles and limits": lambda n: (
        chain(W(8), n, lambda pipe: pipe.shuffle().header(99)).cycle().sharding_filter()
    ),
    "sharded sources": lambda n: Concater(*(W(8).shuffle().map(same).sharding_filter() for _ in range(n))),
    "unsharded sources": lambda n: Multiplexer(sharded(8), *(W(8).map(same) for _ in range(n))),
    "constants": lambda n: Zipper(sharded(8), *(W(1).cycle(2) for _ in range(n))),
    "nested joins": lambda n: chain(sharded(8), n, lambda pipe: pipe.concat(W(8).set_length(8))),
    "diamonds": lambda n: chain(sharded(8), n, lambda pipe: forked(pipe, Zipper)),
    "one wide fork": lambda n: Zipper(*sharded(8).fork(n)),
    "side branches": side_branches,
    "read before": lambda n: Concater(*(peeked(Custom(W(8)).filter(is_even), 2) for _ in range(n))),
}


def calls_for(pipe):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        findings = lint(pipe, MP(2, "fork")).findings
        fingerprint_of(build_graph(pipe))
    finally:
        sys.setprofile(None)
    assert not [each for each in findings if "could not finish" in each.message]
    return calls


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.one_in(11)
def test_four_times_the_stages_take_four_times_the_work(shape):
    calls_for(SHAPES[shape](2))  # This fills the caches.
    assert calls_for(SHAPES[shape](200)) < 4.6 * calls_for(SHAPES[shape](50))
