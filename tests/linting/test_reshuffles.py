"""A shuffle that is read twice before the sharder is right under our loader, and only under ours."""

import pytest
from torch.utils.data import DataLoader

from safeloader import SafeDataLoader2, lint

from tests.linting.stages import MyShuffler, S, alarms, both, findings_of, same
from tests.support import MP, W

SPELLINGS = {
    "cycle, then shard": lambda count: W(24).shuffle().cycle(count).sharding_filter(),
    "shard, then cycle": lambda count: W(24).shuffle().sharding_filter().cycle(count),
    "map-style": lambda count: S(24).shuffle().sharding_filter().map(same).cycle(count),
    "subclass": lambda count: MyShuffler(W(24)).cycle(count).sharding_filter(),
    "buckets": lambda count: W(24).bucketbatch(2).unbatch().cycle(count).sharding_filter(),
    "concat": lambda count: both(W(24).shuffle(), lambda a, b: a.concat(b)).sharding_filter(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.soak
def test_our_lint_is_clean_and_each_pass_has_every_sample(spelling):
    for setup in ("workers", "ranks", "both"):
        assert alarms(findings_of(SPELLINGS[spelling](None), setup)) == []
    with SafeDataLoader2(SPELLINGS[spelling](2), reading_service=MP(2, "fork")) as loader:
        items = list(loader)
    assert sorted(items[:24]) == sorted(items[24:]) == list(range(24))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_loaders_keep_the_finding(spelling):
    build, rule = SPELLINGS[spelling], "unsynced-randomness"
    assert alarms(findings_of(build(2), "workers", upstream=True)) == [(rule, "error")]
    assert alarms(findings_of(build(2), "ranks", upstream=True)) == [(rule, "warning")]
    assert alarms(lint(DataLoader(build(2), None, num_workers=2)).findings) == [(rule, "error")]
