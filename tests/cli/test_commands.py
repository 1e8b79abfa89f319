import json
import os
import shutil
import subprocess
import sys

import pytest

from safeloader.cli import main
from safeloader.linting.catalogue import RULES

from tests.support import script_environment

SCRIPT = """
import safeloader
from torch.utils.data import DataLoader
from torchdata.datapipes.iter import IterableWrapper

print("loading")
unsharded = IterableWrapper(range(24))
number = 3

def right():
    return unsharded.shuffle().sharding_filter()

def doubtful():
    return unsharded.sharding_filter().shuffle()

def classic():
    return DataLoader(unsharded, num_workers=2)

def loader():
    return safeloader.SafeDataLoader2(unsharded)

def hooked():
    service = safeloader.MultiProcessingReadingService(1, worker_init_fn=lambda pipe, info: pipe)
    return safeloader.SafeDataLoader2(unsharded, reading_service=service)

def refused():
    return safeloader.SafeDataLoader2(unsharded, reading_service=safeloader.MultiProcessingReadingService(2))

def needs(argument):
    return unsharded

def broken():
    raise KeyError("no such corpus")

def leaves():
    raise SystemExit(0)

if __name__ == "__main__":
    raise AssertionError("the training ran")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "corpora").mkdir()
    (tmp_path / "corpora" / "text.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("train", "corpora", "corpora.text"):
        sys.modules.pop(name, None)


@pytest.fixture
def run(capsys):
    def run(line):
        try:
            code = main(line.split())
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("train.py:unsharded", 0),
        ("train.py:unsharded --workers 2", 1),
        ("corpora.text:unsharded --world-size 2", 1),
        ("train.py:unsharded --workers 2 --strictness lenient", 0),
        ("train.py:unsharded --workers 2 --strictness off", 0),
        ("train.py:right --workers 2 --world-size 4 --strictness strict", 0),
        ("train.py:doubtful --workers 2", 0),
        ("train.py:doubtful --workers 2 --strictness strict", 1),
        ("train.py:classic", 1),
        ("train.py:classic --workers 0", 0),
        ("train.py:loader", 0),
        ("train.py:loader --workers 2", 1),
        ("train.py:hooked --workers 2", 0),
        ("train.py:refused", 1),
    ],
)
def test_lint_exits_with_1_for_what_the_strictness_would_raise(run, line, code):
    assert run(f"lint {line}")[0] == code


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("lint train.py", "Write train.py:make_pipe"),
        ("lint absent.py:pipe", "no file absent.py"),
        ("lint absent.module:pipe", "No module named 'absent'"),
        ("lint train.py:rihgt", "It has: unsharded, right"),
        ("lint train.py:number", "not a DataPipe"),
        ("lint train.py:needs", "must take no arguments"),
        ("lint train.py:broken", "no such corpus"),
        ("lint train.py:leaves", "SystemExit"),
        ("lint train.py:right --workers -1", "--workers must be"),
        ("graph train.py:right --world-size 0", "--world-size must be"),
        ("graph train.py:refused", "name the pipe"),
        ("rule missing-shard", "Did you mean 'missing-sharding'"),
    ],
)
def test_a_wrong_call_exits_with_2_and_says_why(run, line, message):
    code, output, errors = run(line)
    assert (code, output) == (2, "")
    assert message in errors


def test_json_is_all_that_is_printed(run):
    finding = json.loads(run("lint train.py:unsharded --workers 3 --format json")[1])["findings"][0]
    assert (finding["rule"], finding["severity"], finding["stage"]) == (
        "missing-sharding",
        "error",
        "IterableWrapper",
    )
    assert "3 times" in finding["message"]


def test_colour_is_for_a_terminal_only(run, monkeypatch):
    line = "lint train.py:unsharded --workers 2"
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[" not in run(line)[1]
    controller, terminal = os.openpty()
    with open(terminal, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        main(line.split())
        screen.flush()
        assert os.read(controller, 64).startswith(b"\x1b[1;31merror")
    os.close(controller)


@pytest.mark.parametrize(
    ("form", "start"),
    [
        ("text", "2 worker processes"),
        ("dot", "digraph"),
        pytest.param("svg", "<?xml", marks=pytest.mark.skipif(not shutil.which("dot"), reason="needs dot")),
    ],
)
def test_graph_marks_the_findings(run, form, start):
    code, output, _ = run(f"graph train.py:unsharded --workers 2 --format {form}")
    assert code == 0
    assert output.startswith(start)
    assert "error[missing-sharding]" in output.replace("&#45;", "-")


def test_graph_says_what_to_install(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "dot program" in run("graph train.py:right --format svg")[2]
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert "pip install graphviz" in run("graph train.py:right --format dot")[2]


def test_rule_lists_all_or_explains_one(run):
    listing = run("rule")[1]
    assert all(name in listing for name in RULES)
    assert RULES["stale-cache"].page in run("rule stale-cache")[1]


@pytest.mark.soak
def test_the_package_runs_as_a_program():
    command = [sys.executable, "-m", "safeloader", "lint", "train.py:unsharded", "--workers", "2"]
    environment = script_environment()
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert (done.returncode, done.stderr) == (1, "loading\n")
    assert done.stdout.startswith("error[missing-sharding]")
