import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from safeloader import ConfigError, LintError, SafeDataLoader2, from_dataset, from_files, lint, mix, pack
from safeloader.sources.mix import Schedule

from torchdata.datapipes.iter import IterableWrapper

from tests.pretraining.corpora import named, read
from tests.support import MP, W


def blend(count=50, **weights):
    return mix({name: named(name, count) for name in weights}, weights)


def numbers_of(name, items):
    return [number for source, number in items if source == name]


@pytest.mark.parametrize("options", [{}, {"optimize": False}], ids=str)
def test_shares_are_exact_and_each_pass_is_shuffled_anew(options):
    items, _ = read(blend(a=3, b=1, c=0), 400, **options)
    assert Counter(name for name, _ in items) == {"a": 300, "b": 100}
    passes = [tuple(numbers_of("a", items)[start : start + 50]) for start in range(0, 300, 50)]
    assert all(sorted(each) == list(range(50)) for each in passes)
    assert len(set(passes)) == 6


def test_it_runs_without_a_loader():
    pipe = mix({"a": IterableWrapper("ab"), "c": IterableWrapper("c")}, {"a": 2, "c": 1})
    assert Counter(islice(pipe, 30)) == {"a": 10, "b": 10, "c": 10}
    with pytest.raises(ConfigError, match="'c' of mix has a weight, but no sample"):
        list(islice(mix({"c": W(0)}, {"c": 1}), 1))


@pytest.mark.parametrize("seed", range(12))
def test_no_source_is_ever_more_than_three_of_the_largest_items_from_its_share(seed):
    generator = random.Random(seed)
    count = (2, 5, 40, 1000)[seed % 4]
    weights = {str(n): generator.lognormvariate(0, 2) for n in range(count)} | {"0": count * (1 + seed % 3)}
    means = {name: generator.choice([1, 10, 100]) for name in weights}
    schedule = Schedule(weights, stream=seed)
    shares, used, largest = np.array([*weights.values()]) / sum(weights.values()), np.zeros(count), 0
    for step in range(4000):
        name = schedule.choose()
        size = int(means[name] * generator.lognormvariate(0, 1)) + 1 if seed < 8 else 7
        schedule.count(name, size)
        used[int(name)] += size
        largest = max(largest, size)
        assert abs(used - shares * used.sum()).max() <= 3 * largest
        if step % 1000 == 999:
            again = Schedule(weights, seed, schedule.state())
            assert again.choose() == schedule.choose()
            schedule = Schedule(weights, seed, schedule.state())


@pytest.mark.parametrize("wrap", [list, np.array, lambda tokens: {"input_ids": tokens, "labels": tokens}])
def test_len_counts_tokens(wrap):
    sources = {"long": IterableWrapper([wrap([1] * 90)]), "short": IterableWrapper([wrap([2] * 10)])}
    rows, _ = read(pack(mix(sources, {"long": 1, "short": 1}, size=len), 100), 90)
    assert sum(row["input_ids"].eq(1).sum() for row in rows) == pytest.approx(4500, abs=90)


@pytest.mark.parametrize("weights", [{"a": 1, "b": 1}, {"a": 3, "b": 1}], ids=str)
def test_streams_do_not_all_pick_the_same_source(weights):
    items, _ = read(blend(**weights), 200, MP(4, "fork"))
    for start in range(0, 200, 4):
        assert {name for name, _ in items[start : start + 4]} == {"a", "b"}


def test_a_sharder_may_follow_it():
    sources = {name: IterableWrapper([(name, n) for n in range(60)]).shuffle() for name in "ab"}
    items, _ = read(mix(sources, {"a": 1, "b": 1}).sharding_filter(), 120, MP(3, "fork"))
    assert len(set(items)) == 120


@pytest.mark.parametrize("workers", [0, 2])
def test_a_source_has_the_same_order_whatever_the_others_are(workers):
    def order(*names):
        sources = {name: named(name, 10).shuffle(buffer_size=3) for name in names}
        items, _ = read(mix(sources, dict.fromkeys(names, 1)), 400, MP(workers, "fork"))
        return {name: numbers_of(name, items[:: workers or 1])[:40] for name in names}

    few, more = order("b", "d"), order("e", "d", "c", "b", "a")
    assert (few["b"], few["d"]) == (more["b"], more["d"])
    assert few["b"] != few["d"]


@pytest.mark.parametrize(("workers", "samples"), [(0, 0), (2, 1)])
def test_a_source_without_a_sample_for_some_stream_is_named(workers, samples):
    sources = {"big": named("big", 9), "tiny": from_dataset(list(range(samples)))}
    with pytest.raises(ConfigError, match="'tiny' of mix has a weight, but no sample"):
        read(mix(sources, {"big": 1, "tiny": 1}), 20, MP(workers, "fork"))
    assert len(read(mix(sources, {"big": 1, "tiny": 0}), 20, MP(workers, "fork"))[0]) == 20


@pytest.mark.parametrize(
    ("item", "size", "message"),
    [([], len, "had the size 0"), (-1, int, "gave -1"), ({"text": "a"}, len, "count the fields")],
)
def test_sizes_that_cannot_give_a_share_are_errors(item, size, message):
    with pytest.raises(ConfigError, match=message):
        read(mix({"a": IterableWrapper([item] * 1000)}, {"a": 1}, size=size), 200_000)


SHARED = W(3)


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ([W(1)], [1], "as a dict"),
        ({}, {}, "as a dict"),
        ({"a": [1]}, {"a": 1}, "'a' is a list"),
        ({"a": W(1)}, [1], "weights as a dict"),
        ({"a": W(1)}, {"a": 1, "b": 1}, "a weight for 'b'"),
        ({"a": W(1), "b": W(1)}, {"a": 1}, "'b' has no weight"),
        ({"a": W(1)}, {"a": -1}, "0 or more"),
        ({"a": W(1)}, {"a": float("nan")}, "0 or more"),
        ({"a": W(1)}, {"a": 0}, "Every weight is 0"),
        ({"a": SHARED.map(str), "b": SHARED}, {"a": 1, "b": 1}, "'a' and 'b' share"),
    ],
)
def test_bad_arguments_are_refused(sources, weights, message):
    with pytest.raises(ConfigError, match=message):
        mix(sources, weights)


def test_the_lint_passes_it_and_refuses_a_source_that_is_not_sharded():
    sources = {name: from_dataset([[1], [2]] * 9, shuffle=True) for name in "ab"}
    pipe = pack(mix(sources, {"a": 1, "b": 2}, size=len), 4).batch(2).collate()
    assert not lint(pipe, MP(2)).findings
    with pytest.raises(LintError, match="missing-sharding"):
        SafeDataLoader2(mix({"a": named("a", 9), "b": W(9)}, {"a": 1, "b": 1}), reading_service=MP(2))


@pytest.mark.parametrize("kind", ["dataset", "files"])
def test_sources_of_one_size_have_their_own_orders_without_a_seed_too(kind, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(f'{{"id": {number}}}' for number in range(50)))

    def source():
        if kind == "dataset":
            return from_dataset(range(50), shuffle=True)
        return from_files(tmp_path / "a.jsonl", shuffle=True, cache_dir=tmp_path)

    with SafeDataLoader2(mix({"a": source(), "b": source()}, {"a": 1, "b": 1})) as loader:
        items = list(islice(loader, 100))
    assert items[::2] != items[1::2]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_max_skipped_leaves_out_an_item_that_has_no_size():
    def make():
        sources = {"a": from_dataset([[1], None, [2, 2]]), "b": from_dataset([[3, 3, 3]])}
        return SafeDataLoader2(mix(sources, {"a": 1, "b": 1}, size=len), max_skipped=100)

    with make() as loader:
        items = iter(loader)
        assert Counter(item[0] for item in islice(items, 30)) == {1: 10, 2: 10, 3: 10}
        assert {each.origin for each in loader.skipped} == {"the source 'a'"}
        state, rest = loader.state_dict(include_datapipe=False), list(islice(items, 9))
    with make() as loader:
        loader.load_state_dict(state)
        assert list(islice(loader, 9)) == rest


JOINS = {
    "mix": lambda first, second: mix({"a": first, "b": second}, {"a": 1, "b": 1}),
    "mux": lambda first, second: first.cycle().mux(second.cycle()),
    "zip": lambda first, second: first.cycle().zip(second.cycle()),
}


@pytest.mark.parametrize("join", JOINS)
def test_epoch_length_goes_on_where_it_stopped_if_a_source_has_no_length(join):
    def make():
        return JOINS[join](named("a", 50).filter(bool), named("b", 50))

    whole, _ = read(make(), 45)
    with SafeDataLoader2(make(), epoch_length=15) as loader:
        loader.seed(1)
        assert [item for _ in range(3) for item in loader] == whole
