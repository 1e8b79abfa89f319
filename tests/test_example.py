import gzip
import json
import re
import runpy
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from safeloader import audit, lint

from tests.launching import Launcher, started
from tests.support import MP, ROOT, in_processes

for library in "sklearn.datasets", "PIL.Image", "pyarrow.parquet":
    pytest.importorskip(library)

DIGITS, LANGUAGE_MODEL = (str(ROOT / f"examples/train_{name}.py") for name in ("digits", "language_model"))
ALONE, TWO_RANKS, THREE_RANKS = (Launcher(ranks, forks=True) for ranks in (1, 2, 3))
PYTHON, TORCHRUN = Launcher(1, forks=False), Launcher(2, forks=False)
SOAK = pytest.mark.soak


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("example")


@dataclass
class Run:
    launcher: Launcher
    output: str
    errors: str


@pytest.fixture(
    scope="module",
    params=[ALONE, TWO_RANKS, pytest.param(PYTHON, marks=SOAK), pytest.param(TORCHRUN, marks=SOAK)],
    ids=str,
)
def unbroken(request, folder):
    return Run(request.param, *request.param.run(folder, DIGITS))


def weights_in(output):
    (digest,) = re.findall(r"SHA-256 of the weights: (\w{64})", output)
    return digest


@pytest.mark.one_in(2)
def test_it_learns_from_every_sample_once_per_epoch(unbroken):
    counts = re.findall(r"^epoch \d: (.*)$", unbroken.output, re.MULTILINE)
    assert counts == ["1440 samples, 1440 distinct, of 1440"] * 3
    assert len(re.findall(r"step 12: training accuracy \S+ of 1440 samples", unbroken.output)) == 3
    (held_out,) = re.findall(r"held-out accuracy (\S+)% of 357 samples", unbroken.output)
    assert float(held_out) > 90


def test_it_prints_a_few_lines_and_names_the_corrupt_image_once(unbroken):
    assert len(unbroken.output.splitlines()) == 9
    assert re.search(
        r"^epoch 1 skipped .*train-3.tar.*9999.*decode.*UnidentifiedImage", unbroken.output, re.M
    )
    assert (unbroken.output + unbroken.errors).count("/9999") == 1
    assert not re.search("(Lint|Loader)Warning", unbroken.errors)


@pytest.mark.one_in(2)
def test_killed_in_mid_epoch_it_ends_with_the_same_weights(unbroken, folder, tmp_path):
    command = [folder, DIGITS, "--checkpoint", str(tmp_path / "checkpoint.pt")]
    unbroken.launcher.run(*command, kill_at="epoch 2, step 12")

    output, _ = unbroken.launcher.run(*command)

    assert re.search(r"resuming epoch [23] after step [1-9]", output)
    assert set(re.findall(r"(\d+) samples, (\d+) distinct", output)) == {("1440", "1440")}
    assert weights_in(output) == weights_in(unbroken.output)


def steps_in(output):
    found = re.findall(r"^step (\d+): loss (\S+), sum of its tokens (\d+)", output, re.MULTILINE)
    return {int(step): (float(loss), int(tokens)) for step, loss, tokens in found}


@pytest.mark.parametrize(
    ("first", "second", "single"),
    [(TWO_RANKS, THREE_RANKS, ALONE), (ALONE, TWO_RANKS, ALONE), (PYTHON, TORCHRUN, PYTHON)],
    ids=str,
)
@SOAK
def test_the_language_model_is_killed_steered_explained_and_restarted(
    folder, tmp_path, first, second, single
):
    command = [folder, LANGUAGE_MODEL, "--log-every=1", f"--checkpoint={tmp_path / 'model.pt'}"]
    unbroken = steps_in(single.run(*command[:-1], "--steps=30")[0])
    assert unbroken[30][0] < unbroken[1][0] / 2
    first.run(*command, kill_at="step 21:")
    command += ["--steps=30", "--after=20"]

    # The batches do not depend on the ranks.
    output, errors = second.run(*command)
    assert "Warning" not in errors
    assert list(steps_in(output)) == list(range(21, 31))
    for step, (loss, tokens) in steps_in(output).items():
        assert (loss, tokens) == (pytest.approx(unbroken[step][0], abs=0.05), unbroken[step][1])

    command += ["--weights", "stories=1", "sums=0", "counting=3"]
    output, errors = second.run(*command)
    steered = steps_in(output)
    assert "Warning" not in errors
    assert re.search(r"^counting on rank 0: [1-9]", output, re.MULTILINE)

    origins = re.findall(
        r"^(\S+\.jsonl\.gz) line (\d+)$", single.run(*command, "--explain=25")[0], re.MULTILINE
    )
    assert {Path(path).name.split("-")[0] for path, _ in origins} == {"stories", "counting"}
    texts = [
        json.loads(gzip.decompress(Path(path).read_bytes()).splitlines()[int(n) - 1]) for path, n in origins
    ]
    # The first and last documents of each batch may reach beyond it.
    sums = sorted(
        sum(each["text"].encode()) + 256 for each in {text["text"]: text for text in texts}.values()
    )
    assert sum(sums[:-12]) <= steered[25][1] <= sum(sums)

    again = steps_in(first.run(*command, "--skip=25")[0])
    del steered[25]
    assert {step: tokens for step, (_, tokens) in again.items()} == {
        n: each[1] for n, each in steered.items()
    }


@pytest.mark.parametrize("script", [DIGITS, LANGUAGE_MODEL], ids=["digits", "language model"])
def test_the_pipes_lint_clean(folder, script):
    def check():
        tempfile.tempdir = str(folder)
        assert not lint(runpy.run_path(script)["make_pipe"](), MP(2)).findings

    in_processes(check, seconds=100)


def test_the_digits_pass_the_audit(folder):
    def check():
        tempfile.tempdir = str(folder)
        report = audit(runpy.run_path(DIGITS)["make_pipe"](), MP(2, "fork"), max_skipped=1)
        assert report.ok, report
        assert len(report.skipped) == 1

    in_processes(check, seconds=100)


@SOAK
@pytest.mark.parametrize("script", [DIGITS, LANGUAGE_MODEL], ids=["digits", "language model"])
def test_the_command_line_finds_nothing_wrong_with_its_pipe(folder, script):
    with started(folder, "-m", "safeloader", "lint", f"{script}:make_pipe", "--workers", "2") as process:
        output, errors = process.communicate(timeout=100)
    assert process.returncode == 0, errors
    assert "no findings" in output
