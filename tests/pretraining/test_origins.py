import json
import re
from itertools import islice

import pytest
import torch

from safeloader import ConfigError, SafeDataLoader2, from_dataset, from_files, mix, pack

from torchdata.datapipes.iter import FileLister, IterableWrapper

from tests.pretraining.corpora import pieces, read
from tests.pretraining.test_steering import Passing
from tests.support import DI, MP, SEQ, InMainProcess, W, on_ranks, sharded


def tracked(pipe, count=None, service=None, state=None, **options):
    with SafeDataLoader2(pipe, reading_service=service, track_origins=True, **options) as loader:
        loader.seed(1)
        if state:
            loader.load_state_dict(state)
        return [(item, loader.origins) for item in islice(loader, count)]


def flat(item):
    item = item.tolist() if isinstance(item, torch.Tensor) else item
    return [number for each in item for number in flat(each)] if hasattr(item, "__iter__") else [int(item)]


NUMBERS = {
    "map and filter": lambda: sharded(90).map(int).filter(lambda number: number % 5 > 0),
    "shuffle and batch": lambda: sharded(90).shuffle(buffer_size=9).batch(4).shuffle(buffer_size=3).collate(),
    "nested batches": lambda: sharded(90).batch(2).batch(3),
    "unbatch": lambda: sharded(90).batch(4).shuffle(buffer_size=3).unbatch().batch(3),
    "bucketbatch": lambda: W(90).shuffle().sharding_filter().bucketbatch(3, batch_num=4, sort_key=sorted),
    "threads": lambda: sharded(90).threadpool_map(int).batch(2).prefetch(3),
    "zip": lambda: sharded(90).zip(sharded(90).shuffle()).shuffle(buffer_size=4),
    "concat and mux": lambda: sharded(30).mux(sharded(30).shuffle()).concat(sharded(30).batch(2)),
    "dataset": lambda: from_dataset(range(90), shuffle=True).batch(2),
    "dataset in batches": lambda: from_dataset(range(90), shuffle=True, batch_size=4).collate(),
    "dataset unbatched": lambda: from_dataset(range(90), shuffle=True, batch_size=4).unbatch(),
    "tensor of indices": lambda: from_dataset(range(90), sampler=torch.arange(90).flip(0)),
}


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_each_sample_has_its_index_also_after_a_resume_from_a_run_without_origins(name, workers):
    items, _ = read(NUMBERS[name](), service=MP(workers, "fork"))
    _, state = read(NUMBERS[name](), 17 if len(items) > 20 else 5, MP(workers, "fork"))
    for start in None, state:
        found = tracked(NUMBERS[name](), None, MP(workers, "fork"), start)
        assert [flat(item) for item, _ in found] == list(map(flat, items[-len(found) :]))
        for item, origins in found:
            assert sorted(origins) == sorted(f"index {number}" for number in flat(item))


@pytest.fixture
def corpora(tmp_path):
    for base, name in enumerate("ab", 1):
        lines = (json.dumps({"tokens": [1000 * base + line] * (1 + line % 9)}) for line in range(1, 301))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    return tmp_path


def assert_lines_match(found, folder):
    for batch, origins in found:
        tokens = [piece[0] for row in batch for piece in pieces(row) if piece[0]]
        assert origins == [f"{folder}/{' ab'[token // 1000]}.jsonl line {token % 1000}" for token in tokens]


def packed(folder, split=True):
    def source(name):
        files = from_files(folder / f"{name}.jsonl", shuffle=True, cache_dir=folder)
        return files.map(lambda sample: sample["tokens"])

    texts = mix({name: source(name) for name in "ab"}, {"a": 1, "b": 2}, size=len)
    return pack(texts.shuffle(buffer_size=5), 12, split=split).batch(2)


@pytest.mark.parametrize("split", [True, False])
def test_files_and_lines_pass_through_mixing_and_packing(corpora, split):
    _, state = read(packed(corpora, split), 50, MP(2, "fork"))
    for start in None, state:
        assert_lines_match(tracked(packed(corpora, split), 40, MP(2, "fork"), start), corpora)


def test_they_go_with_items_that_pass_between_ranks(corpora):
    def rank(_):
        assert_lines_match(tracked(packed(corpora), 30, SEQ(DI(), MP(1, "fork")), num_streams=3), corpora)
        uneven = sharded(60).filter(lambda number: number % 2 > 0 or number < 10)
        return tracked(uneven, None, DI())

    for found in on_ranks(rank):
        assert len(found) == 17
        assert all(origins == [f"index {item}"] for item, origins in found)


def test_they_pass_from_the_workers_to_stages_in_the_main_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    pinned = sharded(20).batch(2).pin_memory(device=0, pin_memory_fn=lambda item, device: item)
    monkeypatch.undo()
    found = tracked(pinned, None, MP(2, "fork"))
    assert len(found) == 10
    assert all(origins == [f"index {number}" for number in batch] for batch, origins in found)
    assert tracked(InMainProcess(sharded(2)), None, MP(2, "fork")) == [
        (number, ["unknown: hidden by InMainProcess"]) for number in range(2)
    ]


def test_torchdatas_readers_give_their_lines(corpora):
    pipe = FileLister(str(corpora), "a.jsonl").open_files().readlines(return_path=False).batch(2)
    assert tracked(pipe, 2)[1][1] == [f"{corpora}/a.jsonl line {line}" for line in (3, 4)]


def test_an_index_in_a_mix_has_its_sources_name():
    pipe = mix({"a": IterableWrapper("x"), "b": from_dataset(["y"])}, {"a": 1, "b": 1}).batch(2)
    assert tracked(pipe, 1) == [(["x", "y"], ["a, index 0", "b, index 0"])]
    batches = mix({"a": from_dataset(["x", "y"], batch_size=2)}, {"a": 1})
    assert tracked(batches, 1) == [(["x", "y"], ["a, index 0", "a, index 1"])]


class Damaged:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index in (1, 3, 4, 5):
            raise ValueError("damaged")
        return index


class DamagedInBatches(Damaged):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("dataset", [Damaged(), DamagedInBatches()], ids=["each", "together"])
def test_a_skipped_index_is_not_listed(dataset):
    assert tracked(from_dataset(dataset, batch_size=3), max_skipped=4) == [
        ([0, 2], ["index 0", "index 2"]),
        ([6, 7, 8], ["index 6", "index 7", "index 8"]),
    ]


def test_what_hides_an_origin_is_named_in_its_place():
    assert tracked(Passing(W(1)).concat(W(1)).batch(2)) == [
        ([0, 0], ["unknown: hidden by Passing", "index 0"])
    ]
    rebuilt = W(2).batch(2).map(lambda batch: [str(each) for each in reversed(batch)]).unbatch()
    assert tracked(rebuilt)[0] == ("1", ["one of index 0; index 1"])


def test_it_needs_the_option():
    with SafeDataLoader2(W(3)) as loader, pytest.raises(ConfigError, match=re.escape("track_origins=True")):
        loader.origins  # noqa: B018
    with pytest.raises(ConfigError, match="optimize=False"):
        SafeDataLoader2(W(3), track_origins=True, optimize=False)
