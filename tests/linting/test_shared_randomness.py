"""Stages that draw from the global generators before the sharder are right under our loader."""

import random
import warnings

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from safeloader import SafeDataLoader2, audit, lint

from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, Sampler

from tests.linting.stages import alarms, findings_of
from tests.support import DI, MP, SEQ, W

COUNT = 120


class Permuted(IterDataPipe):
    def __init__(self, permutation):
        self.permutation = permutation

    def __iter__(self):
        yield from map(int, self.permutation(COUNT))


def shuffled_block(start):
    return random.sample(range(start * 10, start * 10 + 10), 10)


SAMPLERS = {
    "RandomSampler": lambda: IterableWrapper(RandomSampler(range(COUNT))),
    "SubsetRandomSampler": lambda: IterableWrapper(SubsetRandomSampler(range(COUNT))),
    "WeightedRandomSampler": lambda: IterableWrapper(WeightedRandomSampler([1] * COUNT, COUNT, False)),
    "Sampler": lambda: Sampler(W(COUNT), RandomSampler),
}
SOURCES = {
    **SAMPLERS,
    "random": lambda: Permuted(lambda count: random.sample(range(count), count)),
    "numpy": lambda: Permuted(lambda count: numpy.random.permutation(count)),
    "torch": lambda: Permuted(lambda count: torch.randperm(count)),
    "flatmap": lambda: W(COUNT // 10).flatmap(shuffled_block),
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("finish", [lambda pipe: pipe, lambda pipe: pipe.shuffle()], ids=["", "shuffle"])
def test_the_strictest_lint_has_nothing_to_say_of_their_order(name, finish):
    pipe = finish(SOURCES[name]().sharding_filter()).batch(4).collate()
    rules = {"slow-resume": "off", "work-before-sharding": "off"}  # This advice on speed still holds.
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        SafeDataLoader2(pipe, reading_service=MP(2, "fork"), strictness="strict", rules=rules).shutdown()
    assert not lint(pipe, SEQ(DI(), MP(2, "fork")), world_size=2, rules=rules).findings


@pytest.mark.parametrize("name", SAMPLERS)
def test_other_loaders_are_refused_a_random_sampler(name):
    pipe = SAMPLERS[name]().sharding_filter()
    assert alarms(findings_of(pipe, upstream=True)) == [("unsynced-randomness", "error")]
    assert alarms(lint(DataLoader(pipe, num_workers=2)).findings) == [("unsynced-randomness", "error")]


def test_a_sampler_with_its_own_generator_is_right_under_every_loader():
    sampler = RandomSampler(range(COUNT), generator=torch.Generator().manual_seed(0))
    assert alarms(findings_of(IterableWrapper(sampler).sharding_filter(), upstream=True)) == []


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.one_in(4)
def test_the_audit_passes_them_in_full(name):
    report = audit(SOURCES[name]().sharding_filter(), MP(2, "fork"))
    assert (report.outcome, report.order_changes, report.seed_repeats) == ("passed", True, True), report
    assert (report.same_draws, report.resume.exact) == ((), True), report
