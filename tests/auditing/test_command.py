import json
import textwrap

import pytest

from safeloader.cli import main

SOURCE = """
    import random
    import torch
    import safeloader as sl
    from torchdata.datapipes.iter import IterableWrapper

    def noisy(item):
        print("decoding")
        return item, random.random()

    def first(sample):
        return sample[0]

    unsharded = IterableWrapper(range(5)).map(noisy)
    sharded = IterableWrapper(range(5)).sharding_filter()
    unclear = sharded.batch(2).filter(bool).enumerate()
    damaged = sharded.map(lambda item: 1 / item)
    classic = torch.utils.data.DataLoader(sharded)

    def loader():
        service = sl.MultiProcessingReadingService(3, "fork")
        return sl.SafeDataLoader2(unsharded, reading_service=service, strictness="off")
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    (tmp_path / "audited.py").write_text(textwrap.dedent(SOURCE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda line: (main(["audit", *line.split()]), *capfd.readouterr())


def test_a_sound_pipeline_exits_with_0(run):
    code, output, _ = run("audited.py:sharded --world-size 2 --epochs 1")
    assert code == 0
    assert "uneven ranks leave out 1" in output


def test_a_fault_exits_with_1_and_the_json_holds_nothing_else(run):
    code, output, errors = run("audited.py:unsharded --workers 2 --key audited.py:first --format json")
    content = json.loads(output)
    assert (code, content["duplicated"], content["needs_key"]) == (1, 5, False)
    assert "decoding" in errors


@pytest.mark.parametrize(
    ("line", "code", "outcome"),
    [
        ("audited.py:unclear --workers 2", 3, "inconclusive"),
        ("audited.py:sharded --limit 2", 0, "partial"),
        ("audited.py:sharded --limit 2 --strict", 3, "partial"),
        ("audited.py:sharded --strict", 0, "passed"),
    ],
)
@pytest.mark.soak
def test_what_could_not_be_checked_has_an_exit_status_of_its_own(run, line, code, outcome):
    status, output, _ = run(f"{line} --epochs 1 --format json")
    assert (status, json.loads(output)["outcome"]) == (code, outcome)


def test_it_scans_for_bad_samples(run):
    assert run("audited.py:damaged --epochs 1")[0] == 1
    code, output, _ = run("audited.py:damaged --epochs 1 --max-skipped 9 --no-resume")
    assert (code, "the item 0 in map(lambda): ZeroDivisionError" in output) == (0, True)


def test_a_loader_is_run_with_its_own_service(run):
    code, output, _ = run("audited.py:loader --key audited.py:first")
    assert (code, output.splitlines()[0]) == (1, "audit failed: 10 duplicated")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("audited.py:nothing", "has no 'nothing'"),
        ("audited.py:classic", "Name its pipe"),
        ("audited.py:sharded --epochs 0", "epochs"),
        ("audited.py:sharded --key audited.py:sharded", "function of one sample"),
    ],
)
def test_a_wrong_call_exits_with_2(run, line, cause):
    code, output, errors = run(line)
    assert (code, output) == (2, "")
    assert cause in errors
