"""The audit's trial of a resume, and its list of bad samples."""

import json
import random

import pytest
from torch.utils.data import get_worker_info

from safeloader import ConfigError, audit

from torchdata.datapipes.iter import IterableWrapper

from tests.auditing.stages import ByHand, Custom
from tests.support import DI, MP, SEQ, W, sharded

TWO = MP(2, "fork")


def augment(item):
    return item, random.random()


@pytest.mark.parametrize(("service", "ranks"), [(None, 1), (SEQ(DI(), TWO), 2)])
def test_built_in_stages_resume_exactly_and_by_seeking(service, ranks):
    pipe = W(81).shuffle().sharding_filter().map(augment).batch(2).collate()
    report = audit(pipe, service, world_size=ranks, key=lambda sample: sample[0])
    assert (report.resume.exact, report.resume.slow_because, report.resume.epoch) == (True, None, 2)
    assert f"fine: a resume after item {20 // ranks} of epoch 2 is exact" in str(report)


def test_an_endless_pipeline_is_resumed_within_its_limit():
    assert audit(sharded(7).cycle(), TWO, limit=40, epochs=1).resume.exact


class Doubles(Custom):
    def __iter__(self):
        yield from (2 * item for item in self.source)


class Remembers:
    def __init__(self):
        self.seen = set()

    def __call__(self, item):
        self.seen.add(item)
        return item


@pytest.mark.parametrize(
    ("finish", "name"), [(Doubles, "Doubles"), (lambda pipe: pipe.map(Remembers()), "map.fn.seen")]
)
def test_the_stage_that_makes_a_resume_slow_is_named(finish, name):
    report = audit(finish(sharded(80).map(abs)), TWO, epochs=1)
    assert (report.outcome, report.resume.exact) == ("passed", True)
    assert name in report.resume.slow_because
    assert "check: a resume reads the epoch again" in str(report)


def test_the_stage_that_makes_a_resume_inexact_is_named():
    def unseeded(item):
        return item, random.SystemRandom().random()

    pipe = sharded(20).map(abs).map(unseeded).map(list)
    report = audit(pipe, TWO, key=lambda sample: sample[0], epochs=1)
    assert (report.ok, report.resume.exact, report.resume.stage) == (True, False, "map(unseeded)")
    assert "may repeat or lose samples. Look at map(unseeded)" in str(report)
    assert json.loads(report.to_json())["resume"]["exact"] is False


class Counts:
    """Its state lacks the count, which shows in every item after number `quiet`."""

    def __init__(self, quiet):
        self.seen, self.quiet = [], quiet

    def __call__(self, item):
        self.seen.append(item)
        return item, max(len(self.seen), self.quiet)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_a_state_that_leaves_something_out_is_named():
    unnoticed = audit(W(70).map(Counts(quiet=60)), epochs=1).resume
    assert (unnoticed.exact, unnoticed.stage) == (False, "map(Counts)")
    # The resume's own check notices this one, and replays.
    noticed = audit(sharded(70).map(Counts(quiet=0)), MP(1, "fork"), epochs=1).resume
    assert noticed.exact
    assert noticed.slow_because.endswith("Check what their state_dict() holds (map(Counts))")


def test_no_resume_is_tried_if_that_is_not_wanted_or_not_possible():
    assert audit(W(4), resume=None).resume is None
    assert audit(W(1)).resume is None
    assert audit(W(4), TWO).resume is None
    with pytest.raises(ConfigError, match="resume"):
        audit(W(4), resume="later")


def decode(item):
    return 1 / (item % 10 - 3), item


def scan(pipe, service=TWO, **arguments):
    return audit(pipe, service, **{"max_skipped": 5, "resume": None, **arguments})


def test_bad_samples_are_listed_once_and_apart_from_lost_ones():
    report = scan(ByHand(20, slip=-1).map(decode))
    assert (report.missing, [each.stage for each in report.skipped]) == (2, ["map(decode)"] * 2)
    assert "the item 13 in map(decode): ZeroDivisionError" in str(report)
    assert json.loads(report.to_json())["skipped"][0]["origin"] == "the item 3"


def test_the_budget_is_each_ranks_and_past_it_the_audit_fails():
    pipe = IterableWrapper([3, 13, 0, 1, 2, 4]).sharding_filter().map(decode)
    report = scan(pipe, DI(), world_size=2, max_skipped=1, resume="auto")
    assert (report.outcome, len(report.skipped), report.resume.exact) == ("passed", 2, True)
    assert "max_skipped=1 is used up" in scan(pipe, max_skipped=1).failure


def test_a_sample_that_fails_only_in_a_worker_is_bad_and_not_lost():
    def fails_in_workers(item):
        return 1 / (item - 3) and item if get_worker_info() else item

    report = scan(ByHand(10).map(fails_in_workers))
    assert (report.ok, len(report.skipped)) == (True, 1)


def test_a_batch_that_is_skipped_is_listed_under_its_function():
    def decode_all(batch):
        return list(map(decode, batch))

    report = scan(sharded(10).batch(2).map(decode_all))
    assert (report.ok, [each.stage for each in report.skipped]) == (True, ["map(decode_all)"])
