"""The lint, the audit, the profile and the commands under `num_streams`."""

import json
import time

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from safeloader import ConfigError, SafeDataLoader2, audit, lint, pack, profile
from safeloader.cli import main
from safeloader.testing import assert_loadable

from tests.auditing.stages import ByHand
from tests.auditing.test_regrouping import Packs, document
from tests.pipelines import Jitter
from tests.support import DI, MP, SEQ, W, on_ranks, sharded

TWO = MP(2, "fork")
unsharded = W(6)


def rules_of(report):
    return [each.rule for each in report.findings if each.severity != "advice"]


def test_the_lint_counts_streams_and_not_workers():
    assert rules_of(lint(W(6))) == rules_of(lint(W(6), TWO, num_streams=1)) == []
    assert "every sample arrives 5 times" in lint(W(6), num_streams=5).findings[0].message
    assert rules_of(lint(sharded(6), SEQ(DI(), MP(4)), world_size=4, num_streams=6)) == []
    loader = SafeDataLoader2(sharded(6), num_streams=8, strictness="off")
    assert rules_of(lint(loader)) == ["too-few-shards"]
    assert rules_of(lint(loader, num_streams=3)) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: lint(W(6), num_streams=0),
        lambda: lint(DataLoader(W(6)), num_streams=2),
        lambda: audit(W(6), num_streams=1.5),
        lambda: profile(W(6), num_streams=0),
        lambda: assert_loadable(W(6), num_streams="2"),
    ],
)
def test_a_wrong_number_of_streams_is_refused(call):
    with pytest.raises(ConfigError, match="num_streams"):
        call()


@pytest.mark.parametrize("service", [None, TWO], ids=["no workers", "workers"])
def test_the_audit_counts_and_names_streams(service):
    report = audit(W(6), service, num_streams=3, epochs=1)
    assert report.duplicated == 12
    assert "arrived 3, from stream 0 and stream 1 and stream 2" in str(report)
    assert [(share.worker, share.samples) for share in report.epochs[0].shares] == [(0, 6), (1, 6), (2, 6)]


@pytest.mark.soak
def test_the_audit_passes_streams_that_the_ranks_do_not_divide():
    report = audit(W(61).shuffle().sharding_filter().batch(2), SEQ(DI(), TWO), world_size=2, num_streams=3)
    assert (report.outcome, report.seed_repeats, report.resume.exact) == ("passed", True, True), report
    assert report.dropped_by_uneven_ranks == 1


@pytest.mark.soak
def test_the_audit_finds_code_that_divides_by_rank_under_streams():
    pipe = sharded(40).filter(lambda item: item % dist.get_world_size() == dist.get_rank())
    report = audit(pipe.map(str), DI(), world_size=2, num_streams=3, resume=None)
    assert report.outcome in ("failed", "inconclusive"), report


@pytest.mark.soak
def test_each_stream_has_its_own_leftover_share_and_draws():
    report = audit(Packs(sharded(100).map(document)), TWO, num_streams=4, epochs=1, resume=None)
    assert (report.outcome, report.left_over) == ("partial", 3), report
    report = audit(pack(sharded(100).map(document), 16), TWO, num_streams=4, epochs=1, resume=None)
    assert (report.outcome, [share.samples for share in report.epochs[0].shares]) == ("passed", [25] * 4)
    report = audit(sharded(40).map(Jitter()), MP(1, "fork"), num_streams=2, epochs=1, resume=None)
    assert report.same_draws == ("map(Jitter).fn.generator",)


@pytest.mark.soak
def test_assert_loadable_runs_the_streams():
    assert_loadable(ByHand(12), num_streams=3)
    with pytest.raises(AssertionError, match='SafeDataLoader2 with num_workers=0" failed at ByHand'):
        assert_loadable(ByHand(12), num_streams=5)


def slow(item):
    time.sleep(0.002)
    return item


@pytest.mark.parametrize("service", [None, TWO], ids=["no workers", "workers"])
def test_the_profile_sums_over_streams(service):
    report = profile(W(30).map(slow).sharding_filter(), service, num_streams=5, seconds=60)
    assert (report.items, report.bottleneck.name, report.bottleneck.items) == (30, "map(slow)", 150)
    assert "each of 5 " in report.advice[0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.one_in(2)
def test_ranks_end_a_profile_of_endless_streams_by_their_own_clocks(workers):
    def on_rank(rank):
        service = SEQ(DI(), MP(workers, "fork")) if workers else DI()
        report = profile(sharded(30).cycle().map(slow), service, num_streams=3, seconds=0.3 + rank * 0.3)
        return report.bottleneck.name

    assert on_ranks(on_rank) == ["map(slow)"] * 2


def test_the_commands_take_streams(capfd):
    target = [f"{__name__}:unsharded", "--num-streams", "3", "--format", "json"]
    assert main(["lint", *target]) == 1
    assert "arrives 3 times" in capfd.readouterr().out
    assert main(["audit", *target, "--epochs", "1"]) == 1
    assert json.loads(capfd.readouterr().out)["duplicated"] == 12
    assert main(["profile", *target]) == 0
    assert json.loads(capfd.readouterr().out)["items"] == 18
