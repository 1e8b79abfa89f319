"""What the audit finds, and what it leaves alone."""

import itertools
import json
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import WeightedRandomSampler, get_worker_info

from safeloader import ConfigError

from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer

from tests.auditing.stages import ByHand, Custom, GlobalShuffle, UnseededShuffle, Unseen, audit
from tests.pipelines import CountsEpochs, Jitter
from tests.support import DI, MP, SEQ, InMainProcess, W, sharded

TWO = MP(2, "fork")  # One object for all tests, since an audit leaves it unused.


def counts(report):
    assert report.failure is None, report
    return report.duplicated, report.missing, report.unexpected


def test_a_missing_sharder_is_counted_and_its_workers_are_named():
    report = audit(W(12), MP(3, "fork"))
    assert not report.ok
    assert counts(report) == (24, 0, 0)
    example = report.epochs[0].examples[0]
    assert (example.expected, example.arrived, example.delivered_by) == (1, 3, ((0, 0), (0, 1), (0, 2)))
    assert int(example.sample) in range(12)


@pytest.mark.parametrize(("service", "ranks"), [(TWO, 1), (DI(), 2)], ids=["workers", "ranks"])
def test_a_shuffle_by_an_unseeded_generator_duplicates_as_much_as_it_loses(service, ranks):
    report = audit(UnseededShuffle(W(1000)).sharding_filter(), service, world_size=ranks, epochs=1)
    assert 150 < report.duplicated == report.missing < 350
    assert (report.failure, report.stage) == (None, "UnseededShuffle")
    assert "the loader would stop with a LintError" in str(report)


@pytest.mark.parametrize(("service", "ranks"), [(TWO, 1), (DI(), 2)], ids=["workers", "ranks"])
def test_a_shuffle_by_the_global_generator_is_right(service, ranks):
    pipe = GlobalShuffle(W(1000)).sharding_filter()
    report = audit(pipe.prefetch() if ranks == 1 else pipe, service, world_size=ranks)
    assert (report.outcome, report.order_changes, report.seed_repeats) == ("passed", True, True)


def test_a_fault_that_random_content_hides_from_the_counts_is_found_by_the_run_time_rules():
    pipe = UnseededShuffle(W(200)).sharding_filter().map(lambda item: (item, random.random()))
    report = audit(pipe, TWO, epochs=1)
    assert (report.outcome, report.duplicated) == ("failed", 0)
    assert "error[streams-disagree]: UnseededShuffle" in report.failure
    assert audit(pipe, TWO, epochs=1, rules={"streams-disagree": "off"}).outcome == "partial"


@pytest.mark.soak
@pytest.mark.parametrize(
    "source",
    [
        lambda: W(400).filter(lambda item: random.random() < 0.5),
        lambda: IterableWrapper(WeightedRandomSampler(range(1, 401), 400)),
    ],
    ids=["filter", "weighted sampler"],
)
def test_a_random_choice_before_the_sharder_is_no_fault(source):
    report = audit(source().sharding_filter(), SEQ(DI(), TWO), world_size=2, key=int)
    assert (report.ok, report.seed_repeats, report.same_draws) == (True, True, ()), report


@pytest.mark.parametrize(("slip", "expected"), [(1, (1, 0, 0)), (-1, (0, 2, 0)), (0, (0, 0, 0))])
def test_sharding_by_hand_is_checked_to_the_sample(slip, expected):
    report = audit(ByHand(1000, slip), TWO)
    assert counts(report) == expected
    examples = {example.sample for example in report.epochs[0].examples}
    assert examples == {1: {"500"}, -1: {"499", "999"}, 0: set()}[slip]


@pytest.mark.soak
def test_code_that_takes_its_worker_for_granted_gets_one_in_the_serial_pass():
    pipe = W(9).filter(lambda item: item % get_worker_info().num_workers == get_worker_info().id)
    assert audit(pipe, TWO).ok


def test_state_kept_across_epochs_shows_in_the_second():
    report = audit(Unseen(sharded(10)), TWO)
    assert [epoch.missing for epoch in report.epochs] == [0, 10]
    assert "keeps state" in str(report)
    assert (report.order_changes, report.stage) == (None, "Unseen")
    assert counts(audit(CountsEpochs(W(10)))) == (0, 10, 10)
    assert audit(Unseen(W(10)), epochs=1).ok


def test_mispaired_samples_are_unexpected():
    report = audit(sharded(8).zip(W(8)), TWO)
    assert counts(report) == (0, 7, 7)


def test_honest_repeats_are_no_fault_and_do_not_hide_one():
    labels = IterableWrapper([0, 0, 0, 1, 1, 2])
    assert audit(labels.sharding_filter(), TWO).ok
    assert counts(audit(labels, TWO)) == (6, 0, 0)


def test_a_service_that_does_not_shard_for_ranks_duplicates():
    assert counts(audit(sharded(6), None, world_size=2)) == (6, 0, 0)


@pytest.mark.soak
def test_a_source_may_shard_by_its_rank():
    pipe = W(10).filter(lambda item: item % dist.get_world_size() == dist.get_rank())
    assert audit(pipe, DI(), world_size=2).ok


def test_a_set_of_strings_has_another_order_on_each_rank():
    assert (
        audit(IterableWrapper(set(map(str, range(60)))).sharding_filter(), DI(), world_size=2).duplicated > 0
    )


def mixture_cut_short(join="zip", before_sharder=lambda pipe: pipe):
    sources = {IterableWrapper(range(start, start + 90)): 1 for start in (100, 200)}
    return getattr(before_sharder(SampleMultiplexer(sources, seed=2)).sharding_filter(), join)(sharded(81))


@pytest.mark.parametrize(("join", "service", "ranks"), [("zip", TWO, 1), ("mux", TWO, 1), ("zip", DI(), 2)])
@pytest.mark.soak
def test_a_mixture_that_is_cut_short_may_pick_other_samples_in_a_later_epoch(join, service, ranks):
    report = audit(mixture_cut_short(join), service, world_size=ranks)
    assert counts(report) == (0, 0, 0)
    assert report.needs_key


@pytest.mark.soak
def test_a_later_epoch_of_such_a_mixture_is_still_counted():
    report = audit(mixture_cut_short(before_sharder=Unseen), TWO, epochs=3)
    assert not report.epochs[0].faults
    assert report.epochs[2].missing > 0


@pytest.mark.soak
def test_a_key_finds_duplicates_in_a_later_epoch_of_such_a_mixture():
    class ShufflesFromEpochTwo(Custom):
        epochs = 0

        def __iter__(self):
            items = list(self.source)
            self.epochs += 1
            if self.epochs > 1:
                random.Random().shuffle(items)
            yield from items

    def audited(**stages):
        return audit(mixture_cut_short(**stages), TWO, key=lambda pair: pair[0])

    assert audited().ok
    first, second = audited(before_sharder=ShufflesFromEpochTwo).epochs
    assert (first.faults, second.duplicated > 0) == (0, True)


def test_stages_that_a_hook_adds_are_in_the_serial_pass_too():
    assert audit(sharded(8), MP(2, "fork", worker_init_fn=lambda pipe, info: pipe.map(str))).ok
    only_first = MP(
        2, "fork", worker_reset_fn=lambda pipe, info, seeds: pipe.header(0 if info.worker_id else 8)
    )
    assert counts(audit(sharded(8), only_first)) == (0, 4, 0)


def test_shares_and_drops_are_named_and_are_no_fault():
    report = audit(sharded(23).batch(3, drop_last=True), SEQ(DI(), MP(2, "fork")), world_size=2)
    assert report.ok
    assert (report.dropped_by_drop_last, report.dropped_by_uneven_ranks) == (2, 3)
    shares = [(share.rank, share.worker, share.samples, share.items) for share in report.epochs[0].shares]
    assert shares == [(0, 0, 6, 2), (0, 1, 6, 2), (1, 0, 6, 2), (1, 1, 3, 1)]
    assert "drop_last leaves out 2" in str(report)
    assert "uneven ranks leave out 3" in str(report)


def test_uneven_ranks_are_treated_as_the_loader_will_treat_them():
    assert audit(sharded(5), DI(), world_size=2, uneven_ranks="keep").dropped_by_uneven_ranks == 0
    assert "RankError" in audit(sharded(5), DI(), world_size=2, uneven_ranks="error").failure
    report = audit(sharded(5).fullsync(), DI(), world_size=2)
    assert (report.ok, report.dropped_by_uneven_ranks) == (True, 1)


def test_workers_cannot_be_told_apart_behind_a_stage_in_the_main_process():
    [share] = audit(InMainProcess(sharded(6)), TWO).epochs[0].shares
    assert (share.worker, share.samples) == (None, 6)


def test_it_says_whether_the_order_changes_and_the_seed_repeats_it():
    report = audit(W(50).shuffle().sharding_filter(), TWO)
    assert (report.order_changes, report.seed_repeats, report.same_draws) == (True, True, ())
    assert "\nfine: the order changes between epochs\nfine: the same seed repeats" in str(report)
    unshuffled = audit(W(50))
    assert (unshuffled.order_changes, unshuffled.outcome) == (False, "passed")
    assert "\ncheck: the order does not change between epochs. That is fine for evaluation" in str(unshuffled)
    assert audit(W(50), epochs=1).order_changes is None
    by_the_system = W(50).batch(50).flatmap(lambda batch: random.SystemRandom().sample(batch, 50))
    assert audit(by_the_system).seed_repeats is False


def test_a_shuffle_after_the_sharder_is_not_taken_for_alike_draws():
    assert audit(sharded(100).shuffle(buffer_size=10), TWO).same_draws == ()


def test_it_names_the_generators_that_workers_draw_alike_from():
    def seed_alike(pipe, info, seeds):
        numpy.random.seed(0)
        torch.manual_seed(0)  # Nothing draws from this one.
        return pipe

    pipe = sharded(8).map(Jitter()).map(lambda item: (*item, numpy.random.rand(), random.random()))
    report = audit(pipe, MP(2, "fork", worker_reset_fn=seed_alike), key=lambda sample: sample[0])
    assert report.same_draws == ("map(Jitter).fn.generator", "the global generator of numpy")
    assert report.ok


@pytest.mark.parametrize("noise", [lambda item: (item, torch.rand(2)), Jitter()], ids=["global", "held"])
def test_random_content_asks_for_a_key_and_is_no_fault(noise):
    report = audit(sharded(10).map(noise), TWO)
    assert (report.ok, report.needs_key, counts(report)) == (True, True, (0, 0, 0))
    assert "key=" in str(report)
    assert report.order_changes is None


def test_random_content_is_still_counted_and_a_key_finds_the_samples():
    def noisy(item):
        return item, random.random()

    assert counts(audit(W(10).map(noisy), TWO)) == (10, 0, 0)
    report = audit(ByHand(10, -1).map(noisy), TWO, key=lambda sample: sample[0])
    assert (counts(report), report.needs_key) == ((0, 2, 0), False)


@pytest.mark.soak
def test_a_limited_run_asks_for_a_key_if_the_content_is_random_and_not_if_only_the_order_is():
    noisy = W(1000).map(lambda item: (item, torch.rand(2)))
    assert audit(noisy, TWO, limit=50).needs_key
    report = audit(noisy, TWO, limit=50, key=lambda sample: sample[0])
    assert (counts(report), report.needs_key) == ((25, 0, 0), False)
    assert not audit(W(1000).shuffle().sharding_filter().shuffle(), TWO, limit=50).needs_key


def test_an_augmentation_too_rare_for_the_serial_passes_asks_for_a_key():
    def rare(item):
        random.random()
        in_worker = get_worker_info() is not None  # Stands for luck that no serial pass has.
        return -item if item == 7 and in_worker else item

    report = audit(ByHand(20).map(rare), TWO)
    assert (report.ok, report.needs_key) == (True, True)


@pytest.mark.soak
def test_a_comparison_that_could_not_have_failed_is_no_pass():
    assert "a serial pass has none" in audit(sharded(4).filter(callable), TWO).unchecked[0]
    assert "same value for all" in audit(sharded(4), TWO, key=type).unchecked[0]
    with pytest.raises(ConfigError, match="None for every sample"):
        audit(sharded(4), TWO, key=lambda sample: None)


def test_a_key_that_raises_is_named_with_its_sample():
    assert "key= raised TypeError for the sample 0" in audit(W(4), key=len).failure


def test_a_stage_that_may_be_a_batcher_is_named_with_what_to_do():
    class Pairs(Custom):
        def __iter__(self):
            items = iter(self.source)
            yield from map(list, zip(items, items, strict=True))

    assert "if Pairs batches or packs samples" in str(audit(Pairs(sharded(8)), TWO))
    assert audit(Pairs(sharded(8)).unbatch(), TWO).ok


@pytest.mark.soak
def test_a_random_choice_among_honest_repeats_may_not_have_more_copies_than_a_serial_pass():
    def chosen(pipe):
        return pipe.repeat(2).filter(lambda item: random.random() < 0.8)

    assert audit(chosen(sharded(40)), TWO, key=int).ok
    assert audit(chosen(ByHand(40, slip=6)), TWO, key=int).duplicated > 0
    assert audit(sharded(40).map(lambda item: random.randrange(30)), TWO, key=int).ok


@pytest.mark.soak
def test_a_rare_random_choice_is_no_fault():
    assert audit(sharded(4).filter(lambda item: item > 0 or random.random() < 0.5), TWO).ok


@pytest.mark.soak
def test_a_shuffle_that_picks_the_samples_is_followed_epoch_by_epoch():
    report = audit(W(40).shuffle().header(10).sharding_filter(), SEQ(DI(), MP(2, "fork")), world_size=2)
    assert (report.ok, report.unchecked) == (True, ())
    assert counts(audit(W(40).shuffle().header(10), TWO))[0] >= 1


class Pads(Custom):
    def __iter__(self):
        yield from map(pad, self.source)


def pad(batch):
    return torch.nn.utils.rnn.pad_sequence([sample.pop("tokens") for sample in batch])


def record(item):
    return {"id": item, "tokens": torch.arange(item + 1)}


BATCHINGS = {
    "lists": lambda pipe: pipe.batch(2).batch(2),
    "default collate": lambda pipe: pipe.drop("tokens").batch(4).collate().shuffle().prefetch(),
    "padding": lambda pipe: pipe.batch(4).collate(pad).map(torch.neg).filter(lambda batch: batch.ndim == 2),
    "full batches only": lambda pipe: pipe.batch(4, drop_last=True).map(lambda batch: batch[3]),
    "buckets": lambda pipe: pipe.bucketbatch(3, batch_num=2),
    "token budget": lambda pipe: pipe.max_token_bucketize(20, len_fn=lambda sample: len(sample["tokens"])),
    "packing": lambda pipe: pipe.batch(100).flatmap(lambda batch: pad(batch).split(8)),
    "custom stage": lambda pipe: Pads(pipe.batch(4)),
}


@pytest.mark.parametrize("batching", BATCHINGS.values(), ids=BATCHINGS)
@pytest.mark.one_in(7)
def test_batches_are_taken_apart_and_the_key_gets_one_sample(batching):
    report = audit(batching(ByHand(14, slip=1).map(record)), TWO, key=lambda sample: sample["id"], epochs=1)
    assert counts(report) == (1, 0, 0)
    assert bool(report.unchecked) == (batching in (BATCHINGS["custom stage"], BATCHINGS["packing"]))


def test_collated_sides_of_a_zip_are_paired_sample_by_sample():
    assert audit(sharded(9).batch(2).collate().zip(sharded(9).map(str).batch(2)), TWO).ok


@pytest.mark.soak
def test_a_limited_run_finds_duplicates_and_says_what_it_could_not_check():
    class Endless(Custom):
        def __iter__(self):
            yield from itertools.count()

    report = audit(Endless(None).sharding_filter(), TWO, limit=100)
    assert report.ok
    assert "missing" in report.unchecked[0]
    assert counts(audit(Endless(None), TWO, limit=100)) == (50, 0, 0)
    cycled = audit(sharded(5).cycle(), TWO, limit=100)
    assert cycled.ok
    assert "duplicated" in cycled.unchecked[1]
    assert audit(W(100), limit=100).unchecked == ()


def test_the_json_keeps_text_as_text():
    content = json.loads(audit(IterableWrapper(['"\n\x1b[0m']), TWO).to_json())
    assert (content["ok"], content["duplicated"], content["missing"]) == (False, 1, 0)
    [example] = content["epochs"][0]["examples"]
    assert example["sample"] == repr('"\n\x1b[0m')
    assert example["delivered_by"] == [{"rank": 0, "worker": 0}, {"rank": 0, "worker": 1}]
