"""What the linter calls clean passes the audit, and what it refuses for its samples fails it."""

import pytest
from hypothesis import HealthCheck, given, seed, settings

from tests.auditing.graphs import Case, cases, disagreement, verdict_of

HALVES = "rejoin(stream(24).sharding_filter().{}, lambda a, b: {})"

# Each of these once contradicted the other side. The linter's verdict, and whether the audit passes.
SHRUNK = {
    "mux of a share's classes": (Case(HALVES.format("demux(2, parity)", "a.mux(b)"), 2), "warned", False),
    "zip of a share's classes": (Case(HALVES.format("demux(2, parity)", "a.zip(b)"), 2), "warned", False),
    "mux in different units": (
        Case("stream(26).sharding_filter().mux(stream(26).sharding_filter().flatmap(twice))", 2),
        "warned",
        False,
    ),
    "a share dealt by position": (
        Case(HALVES.format("round_robin_demux(2)", "a.map(wrap).mux_longest(b)"), 2),
        "warned",
        False,
    ),
    "a filter of batches": (Case("stream(24).sharding_filter().batch(2).filter(most)", 2), "clean", True),
    "the same in one branch": (
        Case("stream(24).sharding_filter().batch(2).filter(most).concat(stream(24).sharding_filter())", 2),
        "clean",
        True,
    ),
    "random batches of batches": (
        Case(
            "mixture(stream(25).sharding_filter(), stream(31).sharding_filter(), seed=None)"
            ".batch(3).collate(tuple).batch(3).in_batch_shuffle().unbatch()",
            3,
        ),
        "clean",
        True,
    ),
    "a second sharder on one path of a diamond": (
        Case(
            "rejoin(same(stream(24).sharding_filter().map(wrap)), "
            "lambda a, b: a.sharding_filter(RANKS).concat(b))",
            2,
        ),
        "refused",
        False,
    ),
    "an unsharded shuffle in the middle of a zip": (
        Case(
            "stream(24).sharding_filter().zip(table(31).to_iter_datapipe().shuffle())"
            ".zip(stream(24).sharding_filter())",
            2,
        ),
        "refused",
        False,
    ),
    "a buffer that holds all of a source's buckets": (
        Case("rejoin(same(stream(25).bucketbatch(3)), lambda a, b: a.shuffle(buffer_size=99).mux(b))"),
        "warned",
        True,
    ),
    "a buffer of batches that holds the whole source": (
        Case(
            "rejoin(same(stream(25)), lambda a, b: a.batch(4).shuffled_flatmap(list, buffer_size=8).mux(b))"
        ),
        "warned",
        True,
    ),
    "copies beyond the honest ones in a random choice": (
        Case("stream(31).shuffled_flatmap(twice).zip(stream(24).repeat(2).sharding_filter())", 3),
        "refused",
        False,
    ),
    "a second pass that a limit never reaches": (
        Case("stream(25).concat(stream(8).shuffle().cycle(2)).header(18).sharding_filter()", 2),
        "clean",
        True,
    ),
    "a second pass that a later limit cuts off": (
        Case("stream(8).shuffle().cycle(2).header(12).header(6).sharding_filter()", 2),
        "clean",
        True,
    ),
    "a mixture that a join leaves at different draws": (
        Case(
            "mixture(stream(31), stream(25), seed=1).sharding_filter().mux(stream(25).sharding_filter())", 2
        ),
        "clean",
        True,
    ),
    "a mixture that reads its second side first": (
        Case("rejoin(same(stream(24)), lambda a, b: mixture(a, b.shuffle(), seed=2))"),
        "warned",
        True,
    ),
}


@pytest.mark.soak
@seed(0)
@settings(max_examples=20, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(cases())
def test_the_audit_bears_the_linter_out(case):
    assert disagreement(case)[1] is None


@pytest.mark.parametrize(("case", "verdict", "passes"), SHRUNK.values(), ids=SHRUNK)
@pytest.mark.one_in(7)
def test_a_former_disagreement(case, verdict, passes):
    assert verdict_of(case.lint()) == verdict
    assert case.audit().ok == passes
