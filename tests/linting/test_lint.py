"""lint(), the Lint adapter and the Report."""

import json
import pickle
import time
import warnings
from xml.etree import ElementTree

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from safeloader import ConfigError, Lint, LintError, LintWarning, SafeDataLoader2, Shuffle, lint

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.map import SequenceWrapper

from tests.linting.stages import (
    WORKER_GROUP,
    ByWorkerInfo,
    Custom,
    MyFilter,
    S,
    alarms,
    decode,
    files,
    findings_of,
    forked,
    members,
    needs_absent_package,
    same,
)
from tests.support import DI, MP, SEQ, W, dispatched, on_ranks, sharded

PIPES = {
    "error": lambda: W(24).shuffle().batch(2).collate(),
    "warning": lambda: sharded(24).shuffle().batch(2).collate(),
    "advice": lambda: sharded(24).batch(2).collate(),
}
STRICTNESS_TABLE = {
    "strict": {"error": "raises", "warning": "raises", "advice": "warns"},
    "standard": {"error": "raises", "warning": "warns", "advice": "silent"},
    "lenient": {"error": "warns", "warning": "warns", "advice": "silent"},
    "off": {"error": "silent", "warning": "silent", "advice": "silent"},
}


def outcome(adapter, pipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            assert adapter(pipe) is pipe
        except LintError:
            return "raises"
    assert all((each.category, each.filename) == (LintWarning, __file__) for each in caught)
    return "warns" if caught else "silent"


@pytest.mark.parametrize("strictness", STRICTNESS_TABLE)
@pytest.mark.parametrize("severity", PIPES)
def test_strictness_decides_what_a_finding_does(strictness, severity):
    adapter = Lint(MP(2), strictness=strictness)
    assert outcome(adapter, PIPES[severity]()) == STRICTNESS_TABLE[strictness][severity]
    assert [each.severity for each in adapter.report.findings] == ([] if strictness == "off" else [severity])


@pytest.mark.parametrize(
    ("level", "expected"), [("error", "raises"), ("advice", "silent"), ("off", "silent")]
)
def test_rules_override_a_severity(level, expected):
    assert outcome(Lint(MP(2), rules={"shuffle-after-sharding": level}), PIPES["warning"]()) == expected


def test_a_second_lint_does_not_repeat_a_warning():
    adapter, pipe = Lint(MP(2)), PIPES["warning"]()
    assert [outcome(adapter, pipe), outcome(adapter, pipe)] == ["warns", "silent"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Lint(rules={"missing_sharding": "off"}), "Did you mean 'missing-sharding'"),
        (lambda: Lint(rules={"missing-sharding": "warn"}), "Did you mean 'warning'"),
        (lambda: Lint(rules=["missing-sharding"]), "must be a dict"),
        (lambda: Lint(strictness=True), "strictness must be one of"),
        (lambda: Lint("workers"), "must be a reading service"),
        (lambda: lint([1, 2]), "IterableWrapper"),
        (lambda: lint(W(4), world_size=0), "world_size must be"),
        (lambda: lint(DataLoader(W(4)), MP(2)), "takes no reading service"),
    ],
)
def test_a_wrong_argument_is_refused(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_the_adapter_guards_upstreams_loader_and_its_error_survives_pickling():
    with pytest.raises(LintError) as refusal:
        DataLoader2(W(24), [Lint(MP(2))], MP(2))
    restored = pickle.loads(pickle.dumps(refusal.value))
    assert restored.report == refusal.value.report
    assert "error[missing-sharding]" in str(restored)


def test_a_finding_shows_where_what_and_the_fix():
    pipe = members(files("*.tar")).map(decode).batch(32)
    assert str(lint(pipe, MP(4)).findings[0]) == (
        "error[missing-sharding]: each of the 4 workers reads all of FileLister, so every sample arrives "
        "4 times per epoch\n"
        "  FileLister > open_files > load_from_tar > map(decode) > batch(32)\n"
        "  ^^^^^^^^^^\n"
        "  fix: add .sharding_filter() after FileLister\n"
        '  intended? rules={"missing-sharding": "off"}'
    )


def test_a_finding_gives_the_line_of_the_users_code():
    code = needs_absent_package.__code__
    finding = lint(W(4).map(needs_absent_package)).findings[0]
    assert finding.location == f"{code.co_filename}:{code.co_firstlineno + 1}"


def test_names_stay_text_in_html_json_and_the_terminal():
    def function(item):
        return item

    function.__name__ = 'a<script>"&\x1b[2J\nb'
    report = lint(W(24).map(function), MP(2))
    page = ElementTree.fromstring(report._repr_html_())
    assert page.find(".//script") is None
    assert 'a<script>"&' in "".join(page.itertext())
    assert function.__name__ in json.loads(report.to_json())["findings"][0]["pipeline"]
    assert "\x1b" not in str(report)


def test_loaders_are_linted_after_their_adapters_with_their_own_service():
    pipe = sharded(24).shuffle()
    assert alarms(lint(DataLoader2(pipe, None, MP(2))).findings) == [("shuffle-after-sharding", "warning")]
    assert alarms(lint(DataLoader2(pipe, Shuffle(False), MP(2))).findings) == []
    assert lint(DataLoader2(None)).note


def test_our_loader_is_linted_with_its_rules_also_while_it_runs():
    with SafeDataLoader2(
        sharded(24).shuffle(), None, MP(2), rules={"shuffle-after-sharding": "off"}
    ) as loader:
        next(iter(loader))
        assert alarms(lint(loader).findings) == []
        assert alarms(lint(loader, world_size=2).findings) == [("ranks-not-sharded", "warning")]


def test_what_is_shared_is_not_large():
    table = numpy.empty((300, 2**20), "uint8")
    pipe = SequenceWrapper(table, deepcopy=False)
    assert "SequenceWrapper.sequence holds 300 MB" in lint(pipe).findings[0].message
    assert alarms(SafeDataLoader2(pipe, share=[table]).report.findings) == []


def test_worker_info_is_trusted_only_under_a_loader_that_provides_it():
    assert alarms(lint(DataLoader2(ByWorkerInfo(), None, MP(2))).findings) == [
        ("missing-sharding", "warning")
    ]
    assert alarms(lint(SafeDataLoader2(ByWorkerInfo(), None, MP(2))).findings) == []


def test_the_world_size_comes_from_the_process_group_or_the_argument():
    expected = "each of the 4 workers (2 ranks x 2)"
    assert expected in lint(W(24), SEQ(DI(), MP(2)), world_size=2).findings[0].message
    assert expected in on_ranks(lambda rank: lint(W(24), SEQ(DI(), MP(2))).findings[0].message)[0]


@pytest.mark.parametrize(
    ("build", "world_size", "rules"),
    [
        (lambda: DataLoader(W(24), num_workers=2), 1, ["missing-sharding"]),
        (lambda: DataLoader(W(24)), 2, ["missing-sharding"]),
        (lambda: DataLoader(dispatched(W(24)), num_workers=2), 1, ["missing-sharding"]),
        (lambda: DataLoader(W(24).sharding_filter(WORKER_GROUP), num_workers=2), 1, ["missing-sharding"]),
        (lambda: DataLoader(ByWorkerInfo().sharding_filter(), num_workers=2), 1, ["double-sharding"]),
        (lambda: DataLoader(W(24).batch(4).collate()), 1, ["duplicate-batch"]),
        (lambda: DataLoader(W(24).batch(4).map(same)), 1, ["duplicate-batch"]),
        (lambda: DataLoader(S(24).batch(4), batch_size=2), 1, ["duplicate-batch"]),
        (lambda: DataLoader(W(24).batch(4).collate(), None, collate_fn=same), 1, ["duplicate-collate"]),
        (lambda: DataLoader(S(24), 4, num_workers=2), 2, ["ranks-not-sharded"]),
        (lambda: DataLoader(S(24), 4, sampler=DistributedSampler(S(24), 2, 0), num_workers=2), 2, []),
        (lambda: DataLoader(S(24), 24, shuffle=True, num_workers=2), 1, []),
        (lambda: DataLoader(W(24).batch(4).collate(), batch_size=None), 1, []),
        (lambda: DataLoader(MyFilter(W(24).shuffle()), 4, shuffle=True, num_workers=2), 2, []),
    ],
)
def test_a_classic_loaders_arguments_are_part_of_the_pipeline(build, world_size, rules):
    assert [rule for rule, _ in alarms(lint(build(), world_size=world_size).findings)] == rules


def test_a_classic_loader_that_shuffles_batches_and_collates_gets_no_advice():
    assert lint(DataLoader(S(24), 4, shuffle=True)).findings == ()


def test_a_plain_dataset_has_no_graph():
    report = lint(DataLoader(torch.utils.data.TensorDataset(torch.ones(3))))
    assert report.findings == ()
    assert "no graph to check" in str(report)


def test_nothing_is_read_called_or_changed():
    calls = []

    def pair(item):
        calls.append(item)
        return [(item, item)]

    table = W(8).flatmap(pair).to_map_datapipe()
    pipe = W(8).shuffle().zip_with_map(table, pair).shuffled_flatmap().filter(pair).header(3)
    before = [dict(vars(each)) for each in (table, pipe)], torch.get_rng_state()
    for setup in ("serial", "spawn", "both"):
        findings_of(pipe, setup), findings_of(table, setup)
    lint(DataLoader(table, num_workers=2, collate_fn=pair))
    assert calls == []
    assert [vars(table), vars(pipe)] == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


class BadLength(Custom):
    def __len__(self):
        raise OSError("no index file")


class BadAttributes(Custom):
    def __getattr__(self, name):
        raise KeyError(name)


class BadPlacement(Custom):
    def is_replicable(self):
        raise KeyError("undecided")


@pytest.mark.parametrize("odd", [BadLength, BadAttributes, BadPlacement])
def test_an_odd_stage_gives_a_warning_and_stops_nothing(odd):
    findings = alarms(lint(MyFilter(odd(sharded(24))), MP(2)).findings)
    assert findings[0] == ("double-sharding", "error")
    assert [severity for _, severity in findings[1:]] == ["warning"]


def test_deep_graphs_and_stacked_diamonds_take_no_recursion_and_little_time():
    pipe = IterableWrapper(range(8)).shuffle().sharding_filter()
    for _ in range(500):
        pipe = forked(pipe, lambda a, b: a.zip(b))
    start = time.process_time()
    assert alarms(findings_of(pipe, "both")) == []
    assert time.process_time() - start < 5
