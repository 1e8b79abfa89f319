"""Stages that make other items from a worker's share than from all the data: packers and batch readers."""

import os
import random

import pytest
import torch
from torch.utils.data import get_worker_info

from safeloader import from_dataset, from_files, mix, pack
from safeloader.testing import assert_loadable

from torchdata.datapipes.iter import IterDataPipe, SampleMultiplexer

from tests.auditing.stages import ByHand, Custom, audit
from tests.support import DI, MP, W, sharded

TWO = MP(2, "fork")


def worker():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class PicksInputs(IterDataPipe):
    def __init__(self, *sources):
        self.sources = list(sources)

    def __iter__(self):
        index, count = worker()
        for source in self.sources[index::count]:
            yield from source


class PicksItems(Custom):
    def __iter__(self):
        index, count = worker()
        yield from (item for place, item in enumerate(self.source) if place % count == index)


class Passes(Custom):
    def __iter__(self):
        yield from self.source


class Packs(Custom):
    def __init__(self, source, flush=False):
        super().__init__(source)
        self.flush = flush

    def __iter__(self):
        tokens = []
        for document in self.source:
            tokens += document
            while len(tokens) >= 16:
                yield tokens[:16]
                del tokens[:16]
        if tokens and self.flush:
            yield tokens


class StopsEarly(Custom):
    def __iter__(self):
        yield from list(Packs(self.source))[:40]


def document(number):
    return [number] * 5


def batches(pipe):
    return pipe.batch(5).collate()


@pytest.mark.soak
def test_a_stage_that_picks_among_sharded_inputs_loses_half_of_their_batched_samples():
    report = audit(PicksInputs(batches(ByHand(20)), batches(ByHand(20).map(float))), TWO)
    assert (report.outcome, report.missing, report.stage) == ("failed", 20, "PicksInputs")
    # Beside a sharder, only torch's DataLoader tells a stage which worker it is in.
    with pytest.raises(AssertionError, match='DataLoader with num_workers=2" failed at PicksInputs'):
        assert_loadable(PicksInputs(batches(sharded(20)), batches(sharded(20).map(float))))


@pytest.mark.parametrize(
    ("finish", "outcome", "stage"),
    [
        (PicksItems, "failed", "PicksItems"),
        (
            lambda pipe: pipe.map(lambda batch: batch[worker()[0] :: worker()[1]]),
            "inconclusive",
            "map(lambda)",
        ),
        (lambda pipe: Passes(pipe).header(6), "failed", "header(6)"),
        (lambda pipe: pipe.filter(lambda batch: not get_worker_info().id), "inconclusive", "filter(lambda)"),
    ],
    ids=["stage", "function", "header", "filter"],
)
@pytest.mark.soak
def test_what_a_worker_drops_after_the_batch_is_never_ok(finish, outcome, stage):
    report = audit(finish(batches(ByHand(104))), TWO, epochs=1)
    assert (report.ok, report.outcome, report.stage) == (False, outcome, stage)


@pytest.mark.soak
def test_stages_that_read_batches_and_lose_nothing_stay_ok():
    def logs(batch):
        assert worker()
        return batch

    class NeedsFullBatches(Custom):
        def __iter__(self):
            yield from (batch.view(2, 2) for batch in self.source)

    for pipe in Passes(batches(sharded(23))), batches(sharded(23)).map(logs):
        report = audit(pipe, TWO, epochs=1)
        assert (report.outcome, report.epochs[0].samples) == ("partial", 23)
        assert [(share.worker, share.samples) for share in report.epochs[0].shares] == [(0, 12), (1, 11)]
    report = audit(NeedsFullBatches(sharded(23).batch(4, drop_last=True).collate()), TWO, epochs=1)
    assert (report.outcome, report.dropped_by_drop_last) == ("partial", 3)


PACKED = {
    "plain": (lambda: Packs(sharded(100).map(document)), 1),
    "flushed": (lambda: Packs(sharded(100).map(document), flush=True), 0),
    "equal blocks": (lambda: Packs(sharded(100).map(lambda number: [1] * 5)), 1),
    "shuffled and batched": (
        lambda: Packs(sharded(100).shuffle().map(document)).map(torch.tensor).batch(4, True).collate(),
        1,
    ),
    "two of them mixed": (
        lambda: SampleMultiplexer({Packs(sharded(100).map(document)): 1 for _ in range(2)}, seed=0),
        2,
    ),
}


@pytest.mark.parametrize(("make", "left_over"), PACKED.values(), ids=PACKED)
@pytest.mark.one_in(5)
def test_a_packers_leftovers_are_named_and_are_no_loss(make, left_over):
    report = audit(make(), TWO, epochs=1)
    assert (report.outcome, report.left_over, report.stage) == ("partial", left_over, "Packs"), report
    assert ("fine: Packs makes" in str(report)) == bool(left_over)


@pytest.mark.soak
def test_a_packer_passes_on_ranks_and_in_every_loader():
    pipe = Packs(sharded(100).map(document))
    assert audit(pipe, DI(), world_size=3).left_over == 1
    assert_loadable(pipe)


@pytest.mark.soak
def test_real_loss_before_or_in_a_packer_is_no_leftover():
    before = audit(Packs(ByHand(100, slip=-1).map(document)), TWO, epochs=1)
    assert (before.missing, before.left_over) == (2, 0)
    assert {example.sample for example in before.epochs[0].examples} == {str([49] * 5), str([99] * 5)}
    inside = audit(PicksItems(Packs(ByHand(400).map(document))), TWO, epochs=1)
    assert (inside.outcome, inside.missing) == ("failed", 61)
    assert audit(StopsEarly(sharded(400).map(document)), TWO, epochs=1).duplicated == 39


@pytest.mark.soak
def test_a_stage_that_loses_one_item_in_each_worker_is_named_and_is_no_packer():
    class SkipsAHeader(Custom):
        def __iter__(self):
            yield from list(self.source)[1:]

    for finish in str, lambda item: (item, random.random()):
        report = audit(SkipsAHeader(sharded(20)).map(finish), TWO, epochs=1)
        assert (report.missing, report.left_over, report.stage) == (1, 0, "SkipsAHeader")


@pytest.mark.parametrize(("drop_last", "outcome"), [(False, "failed"), (True, "inconclusive")])
@pytest.mark.one_in(2)
def test_a_fault_that_only_the_first_run_has_is_not_ok(tmp_path, drop_last, outcome):
    def cached(item):
        path = tmp_path / str(item)
        found = os.path.exists(path)
        path.touch()
        return found or item % 2 == 1

    report = audit(W(10).sharding_filter().filter(cached).batch(2, drop_last), TWO)
    assert report.outcome == outcome
    assert "first run" in str(report)


def test_finding_a_packer_takes_the_same_few_readings_however_many_stages_there_are(tmp_path):
    def counted(number):
        if number == 0:
            with open(tmp_path / "readings", "a") as file:
                file.write("x")
        return number

    pipe = Passes(Packs(Passes(Passes(Passes(sharded(100).map(counted))).map(document))))
    report = audit(pipe, TWO)
    assert (report.outcome, report.stage, report.left_over) == ("partial", "Packs", 1)
    assert len((tmp_path / "readings").read_text()) == 9


def tokens(number):
    return [number] * (1 + number % 7)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.one_in(2)
def test_pack_is_judged_by_the_documents_that_go_into_it(split):
    def audited(source):
        pipe = pack(source.map(tokens), 16, split=split).batch(4, drop_last=True).collate()
        return audit(pipe, TWO, key=lambda document: document[0], epochs=1)

    right = audited(W(300).shuffle().sharding_filter())
    assert (right.outcome, right.epochs[0].samples) == ("passed", 300), right
    assert right.dropped_by_drop_last < 8
    assert (audited(ByHand(300, slip=1)).duplicated, audited(ByHand(300, slip=-1)).missing) == (1, 2)


@pytest.mark.soak
def test_a_packed_mix_shows_a_source_that_is_not_sharded():
    def audited(second):
        sources = {"a": sharded(5000).map(tokens), "b": second.map(lambda number: tokens(number + 5000))}
        return audit(pack(mix(sources, {"a": 2, "b": 1}, size=len), 16).batch(4).collate(), TWO, limit=80)

    assert audited(W(5000).shuffle().sharding_filter()).outcome == "partial"
    assert audited(W(5000)).duplicated > 0


@pytest.mark.parametrize("source", ["files", "dataset"])
@pytest.mark.one_in(2)
def test_our_own_sources_can_be_followed_into_a_packer(source, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"id": {number}}}\n' for number in range(60)))
    if source == "files":
        rows = from_files(str(tmp_path / "rows.jsonl"), shuffle=True, cache_dir=tmp_path)
    else:
        rows = from_dataset([{"id": number} for number in range(60)], shuffle=True)
    report = audit(pack(rows.map(lambda row: tokens(row["id"])), 16).prefetch(), TWO, epochs=1)
    assert (report.outcome, report.epochs[0].samples) == ("passed", 60), report
