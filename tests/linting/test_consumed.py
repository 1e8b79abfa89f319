import copy

import pytest
from torch.utils.data.graph import traverse_dps

from safeloader import LintError, SafeDataLoader2

from torchdata.datapipes.iter import IterableWrapper

from tests.linting.stages import (
    Counter,
    Custom,
    CustomSource,
    ResetCounter,
    S,
    alarms,
    files,
    findings_of,
    finished,
    forked,
    is_even,
    parity,
    peeked,
    same,
    train,
    twice,
)
from tests.support import W

SHAPES = {
    "source": lambda: W(10),
    "map": lambda: W(10).map(same),
    "filter": lambda: W(10).filter(is_even),
    "filter shuffle batch": lambda: W(20).filter(is_even).shuffle().batch(2),
    "header": lambda: W(10).header(4),
    "uneven zip": lambda: W(10).zip(W(4)),
    "filtered mux": lambda: W(10).filter(is_even).mux(W(20)),
    "concat": lambda: W(4).filter(is_even).concat(W(4)),
    "fork zip": lambda: forked(W(10), lambda a, b: a.zip(b)),
    "demux mux": lambda: (lambda a, b: a.mux_longest(b))(*W(10).demux(2, parity)),
    "split": lambda: train(W(10)),
    "cache": lambda: W(10).in_memory_cache(),
    "map-style shuffle": lambda: S(10).shuffle(),
    "lookup": lambda: W(10).zip_with_map(W(10).enumerate().flatmap(lambda x: [x]).to_map_datapipe(), same),
    "files": files,
    "bucketbatch": lambda: W(10).bucketbatch(2),
}


def verdict(pipe):
    return [
        severity for rule, severity in alarms(findings_of(pipe, "serial")) if rule == "partially-consumed"
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pipe_that_was_read_to_its_end_is_accepted(shape):
    pipe = SHAPES[shape]()
    assert verdict(finished(pipe)) == []
    assert verdict(finished(pipe).map(same)) == []


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pipe_that_was_stopped_part_way_is_an_error(shape):
    assert verdict(peeked(SHAPES[shape]())) == ["error"]
    assert verdict(peeked(finished(SHAPES[shape]())).map(same).batch(2)) == ["error"]


class Rewinding(CustomSource):
    """Keeps its place, as a source with a `state_dict` does."""

    place = passes = 0

    def __iter__(self):
        self.passes += 1
        for item in range(self.place, 24):
            self.place += 1
            yield item
        self.place = 0


class Thinned(Custom):
    def __len__(self):
        return len(self.source)

    def __iter__(self):
        yield from filter(is_even, self.source)


WITHOUT_LENGTH = {
    "source": CustomSource,
    "source with a place": Rewinding,
    "custom stage": lambda: Custom(W(10)).map(same),
    "length that counts too many": lambda: Thinned(W(10)).map(same),
    "lines": lambda: files("0.txt").open_files().readlines().shuffle().sharding_filter(),
    "flatmap": lambda: W(1).flatmap(twice).filter(lambda item: True),
    "batches": lambda: CustomSource().batch(5).map(tuple),
}


@pytest.mark.parametrize("shape", WITHOUT_LENGTH)
@pytest.mark.parametrize("read", [set, list, sorted, lambda pipe: sum(1 for _ in pipe)])
def test_without_a_length_a_whole_pass_is_accepted_and_a_peek_is_not(shape, read):
    pipe = WITHOUT_LENGTH[shape]()
    read(pipe)
    assert verdict(pipe) == []
    assert verdict(peeked(pipe)) != []


@pytest.mark.parametrize(
    "build",
    [
        lambda: CustomSource().batch(100),
        lambda: CustomSource().filter(lambda item: False),
        lambda: W(4).zip_with_iter(W(100), same),
    ],
)
def test_a_whole_pass_with_few_items_or_an_unfinished_table_is_accepted(build):
    assert verdict(finished(build())) == []


def test_a_source_that_would_carry_on_from_its_place_is_warned_about():
    assert verdict(peeked(Rewinding().map(same), 5)) == ["warning"]


def test_looking_without_reading_is_accepted():
    pipe = W(10).map(same)
    len(pipe), repr(pipe), traverse_dps(pipe), next(iter(copy.deepcopy(pipe)))
    with SafeDataLoader2(pipe) as loader:
        next(iter(loader))
    assert verdict(pipe) == []


def test_the_message_says_how_far():
    with pytest.raises(LintError, match="stopped after 3 of its 10 items"):
        SafeDataLoader2(peeked(W(10), 3).map(same))


def test_a_source_that_was_peeked_after_a_full_pass_is_an_error():
    source = W(10)
    pipe = finished(source.map(same))
    peeked(source)
    assert verdict(pipe) == ["error"]


def test_a_sibling_child_of_a_fork_counts():
    left, right = W(10).fork(2)
    peeked(left, 3)
    assert verdict(right) == verdict(right.zip(left)) == ["error"]


def test_without_a_length_a_peek_is_only_a_warning():
    assert verdict(peeked(CustomSource())) == ["warning"]


@pytest.mark.parametrize("build", [Counter, lambda: IterableWrapper(iter(range(10)), deepcopy=False)])
def test_a_source_that_cannot_start_again_is_an_error_even_at_its_end(build):
    assert verdict(finished(build().map(same))) == ["error"]


def test_a_source_with_a_reset_is_not_used_up():
    assert verdict(finished(ResetCounter())) == []
