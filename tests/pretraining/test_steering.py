"""A resume under other weights, and with added sources."""

import json
import logging
import os
import signal
from collections import Counter
from itertools import chain, islice

import pytest

from safeloader import SafeDataLoader2, StateError, from_dataset, from_files, mix, pack
from safeloader.runtime.iterator import SourceStats

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe

from tests.pretraining.corpora import Calls, named, read
from tests.support import DI, MP, SEQ, InMainProcess, on_ranks, worker_pids

FIRST, SECOND, THIRD = {"b": 3, "d": 1}, {"a": 2, "b": 1, "c": 1, "d": 0}, {"a": 0, "b": 1, "c": 1, "d": 6}


class Passing(IterDataPipe):
    """It has no state_dict, so a resume reads everything before it again."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


def blend(weights, count=5000):
    return mix({name: named(name, count) for name in weights}, weights)


def counting(weights):
    """Source `a` gives ("a", 0), ("a", 1) and so on, so that a gap or a repeat shows."""
    sources = {name: IterableWrapper(range(10**6)).sharding_filter().map(Name(name)) for name in weights}
    return mix(sources, weights)


class Name:
    def __init__(self, name):
        self.name = name

    def __call__(self, number):
        return self.name, number


def shares(items):
    return {name: count / len(items) for name, count in Counter(name for name, _ in items).items()}


def assert_nothing_is_lost(items, streams, held=0):
    """Each stream has given the first items of each source once, but for `held` in its buffers."""
    assert len(set(items)) == len(items)
    for stream in range(streams):
        own = [(name, number // streams) for name, number in items if number % streams == stream]
        assert sum(number + 1 for number in dict(sorted(own)).values()) - len(own) <= held


AFTER_THE_MIX = {
    "nothing": (lambda pipe: pipe, 0),
    "shuffle": (lambda pipe: pipe.shuffle(buffer_size=20), 20),
    "two shuffles": (lambda pipe: pipe.shuffle(buffer_size=9).batch(3).shuffle(buffer_size=4).unbatch(), 24),
    "prefetch": (lambda pipe: pipe.prefetch(7).shuffle(buffer_size=5), 5),
    "flatmap": (lambda pipe: pipe.flatmap(lambda item: [item]), 0),
    "own stage": (lambda pipe: Passing(pipe).shuffle(buffer_size=20), 20),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("after", AFTER_THE_MIX)
@pytest.mark.parametrize(
    ("workers", "options"), [(0, {}), (2, {}), (0, {"resume": "replay"})], ids=["alone", "workers", "replay"]
)
def test_the_weights_change_any_number_of_times(after, workers, options):
    then, held = AFTER_THE_MIX[after]

    def go(weights, count, state):
        return read(then(counting(weights)), count, MP(workers, "fork"), state, **options)

    items, state = [], None
    for weights, count in (FIRST, 601), (SECOND, 3), (THIRD, 0), (SECOND, 801), (THIRD, 1000):
        # A run that stops on the way, soon after the change, is the same as one that does not.
        whole, _ = go(weights, count + 50, state)
        some, state = go(weights, count // 100, state)
        rest, state = go(weights, count - len(some), state)
        assert some + rest == whole[:count]
        items += some + rest
        if count > 500:
            expected = {name: weight / sum(weights.values()) for name, weight in weights.items() if weight}
            assert shares(rest[400:]) == pytest.approx(expected, abs=0.08 if held else 0.02)
    assert_nothing_is_lost(items, workers or 1, held)


def test_shuffled_sources_go_on_in_their_own_order():
    unbroken, _ = read(blend(FIRST, 40), 800)
    first, state = read(blend(FIRST, 40), 301)
    second, _ = read(blend(THIRD | {"d": 1}, 40), 90, state=state)
    for name in FIRST:
        ours, theirs = ([item for item in items if item[0] == name] for items in (first + second, unbroken))
        assert ours == theirs[: len(ours)]


@pytest.mark.parametrize("split", [True, False])
def test_through_pack_no_token_is_lost_and_the_resume_seeks(split, tmp_path):
    calls = Calls(tmp_path / "calls")

    def tokens(item):
        return [ord(item[0]) * 10**7 + 10 * item[1] + place for place in range(1 + item[1] % 7)]

    def pipe(weights):
        return pack(counting(weights).map(calls.note).map(tokens), 16, split=split)

    first, state = read(pipe(FIRST), 1500, marks=(1100, 1400))
    calls.reset()
    second, state = read(pipe(SECOND), 5, state=state)
    third, _ = read(pipe(SECOND), 600, state=state)
    assert calls.count() < 10_000
    found = [token for row in first + second + third for token in row["input_ids"].tolist() if token]
    retired = sorted(token for token in found if token // 10**7 == ord("d"))
    assert retired == list(chain(*(tokens(("d", n)) for n in range(retired[-1] % 10**7 // 10 + 1))))
    assert len(set(found)) == len(found)


def test_files_and_datasets_are_sources(tmp_path):
    def pipe(weights):
        sources = {
            name: from_files(tmp_path / f"{name}.jsonl", shuffle=True, cache_dir=tmp_path) for name in "ab"
        }
        sources["c"] = from_dataset([{"id": f"c{n}"} for n in range(300)], shuffle=True)
        return mix({name: sources[name] for name in weights}, weights).map(lambda sample: sample["id"])

    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(
            "\n".join(json.dumps({"id": f"{name}{n}"}) for n in range(300))
        )
    first, state = read(pipe({"b": 1, "c": 1}), 400, MP(2, "fork"))
    second, _ = read(pipe({"a": 3, "b": 1, "c": 1}), 500, MP(2, "fork"), state)
    assert len(set(first + second)) == 900


@pytest.mark.parametrize("options", [{}, {"num_streams": 4}], ids=str)
def test_the_change_may_come_with_another_cluster(options):
    def go(weights, steps, state, ranks, workers):
        def rank(_):
            pipe = counting(weights).shuffle(buffer_size=10)
            return read(pipe, steps, SEQ(DI(), MP(workers, "fork")), state, **options)

        results = on_ranks(rank, ranks)
        return list(chain(*zip(*(items for items, _ in results), strict=True))), results[0][1]

    first, state = go(FIRST, 151, None, 2, 2)
    second, later = go(SECOND, 9, state, 3, 1)
    third, _ = go(SECOND, 200, later, 2, 1)
    assert second + third == go(SECOND, 427, state, 1, 2)[0]
    assert_nothing_is_lost(first + second + third, 4, held=10)
    assert shares(third[200:]) == pytest.approx({"a": 0.5, "b": 0.25, "c": 0.25}, abs=0.08)


@pytest.mark.filterwarnings("ignore::safeloader.LoaderWarning")
def test_a_worker_that_is_replaced_repeats_the_change():
    _, state = read(counting(FIRST).shuffle(buffer_size=30), 300, MP(2, "fork"))
    pipe = counting(SECOND).shuffle(buffer_size=30)
    expected, _ = read(pipe, 30_000, MP(2, "fork"), state)
    with SafeDataLoader2(pipe, reading_service=MP(2, "fork"), max_restarts=1) as loader:
        loader.load_state_dict(state)
        items = iter(loader)
        found = list(islice(items, 5))
        os.kill(worker_pids(loader)[0], signal.SIGKILL)
        assert found + list(islice(items, 29_995)) == expected


def test_the_change_is_logged_and_equal_shares_are_no_change(caplog):
    items, _ = read(blend(FIRST), 200)
    _, state = read(blend(FIRST), 101)
    with caplog.at_level(logging.INFO, "safeloader"):
        assert read(blend({"d": 0.25, "b": 0.75, "a": 0}), 99, state=state)[0] == items[101:]
        assert not caplog.records
        read(blend(SECOND), 1, state=state)
    assert "a from 0 to 0.5, b from 0.75 to 0.25, c from 0 to 0.25, d from 0.25 to 0" in caplog.text


def test_a_missing_or_changed_source_is_refused():
    _, state = read(blend(FIRST), 10)
    with pytest.raises(StateError, match=r"'d', which is missing.*weight 0"):
        read(blend({"a": 1, "b": 1}), 1, state=state)
    with pytest.raises(StateError, match="another pipeline"):
        read(blend(SECOND, 4999), 1, state=state)


def test_a_change_is_refused_where_the_mix_is_not_in_the_last_process():
    _, state = read(InMainProcess(blend(FIRST)).batch(3), 10, MP(2, "fork"))
    with pytest.raises(StateError, match="weights of mix cannot change"):
        read(InMainProcess(blend(SECOND)).batch(3), 10, MP(2, "fork"), state)


def counted(items, passes_of):
    found = Counter(name for name, _ in items)
    return {name: SourceStats(found[name], 2 * found[name], passes_of(name)) for name in found}


@pytest.mark.parametrize(("workers", "options"), [(0, {}), (2, {}), (1, {"num_streams": 2})], ids=str)
def test_stats_count_the_delivered_items_across_resumes_and_epochs(workers, options):
    def loader(weights):
        pipe = mix({name: named(name, 40) for name in weights}, weights, size=len).batch(4)
        return SafeDataLoader2(pipe, reading_service=MP(workers, "fork"), epoch_length=50, **options)

    with loader(FIRST) as first:
        assert first.stats.sources == {"b": SourceStats(), "d": SourceStats()}
        items = [item for batch in first for item in batch]
        assert first.stats.sources == counted(items, {"b": 3, "d": 1}.get)
        items += [item for batch in islice(first, 21) for item in batch]
        state, sources = first.state_dict(), first.stats.sources
    assert sources == first.stats.sources == counted(items, {"b": 5, "d": 1}.get)

    with loader({"a": 1, "b": 1, "d": 0}) as second:
        second.load_state_dict(state)
        assert second.stats.sources == sources | {"a": SourceStats()}
        items += next(iter(second))
        assert second.stats.sources == counted(items, {"a": 0, "b": 5, "d": 1}.get)


def test_each_rank_counts_its_own_streams():
    def rank(_):
        pipe = mix({name: named(name, 400) for name in FIRST}, FIRST, size=len)
        with SafeDataLoader2(pipe, reading_service=SEQ(DI(), MP(1, "fork")), num_streams=4) as loader:
            return list(islice(loader, 37)), loader.stats.sources

    for items, sources in on_ranks(rank):
        assert sources == counted(items, lambda name: 0)
