import re
import runpy
import tempfile
from dataclasses import dataclass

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
    ("first", "second", "steps"),
    [
        (TWO_RANKS, ALONE, 40),
        pytest.param(ALONE, THREE_RANKS, 40, marks=SOAK),
        pytest.param(PYTHON, TORCHRUN, 300, marks=SOAK),
    ],
    ids=str,
)
@pytest.mark.soak
def test_the_language_model_resumes_with_the_same_tokens_on_other_ranks(
    folder, tmp_path, first, second, steps
):
    command = [folder, LANGUAGE_MODEL, f"--steps={steps}"]
    output, errors = first.run(*command)
    expected = steps_in(output)
    assert expected[steps][0] < min(expected[10][0], 2)
    assert not re.search("(Lint|Loader)Warning", errors)
    command.append(f"--checkpoint={tmp_path / 'model.pt'}")
    first.run(*command, kill_at="step 20:")

    output, errors = second.run(*command)

    (done,) = map(int, re.findall(r"resumed after step (\d+)", output))
    assert 20 <= done < steps
    resumed = steps_in(output)
    assert list(resumed) == [step for step in expected if step > done]
    for step, (loss, tokens) in resumed.items():
        assert (loss, tokens) == (pytest.approx(expected[step][0], abs=0.05), expected[step][1])
    assert all(re.search(r"\d ranks?", each) for each in re.findall("LoaderWarning: (.*)", errors))


@pytest.mark.parametrize(
    ("script", "audited", "bad_samples"),
    [(DIGITS, "make_pipe", 1), pytest.param(LANGUAGE_MODEL, "one_pass", 0, marks=SOAK)],
    ids=["digits", "language model"],
)
def test_the_pipes_lint_clean_and_pass_the_audit(folder, script, audited, bad_samples):
    def check():
        tempfile.tempdir = str(folder)
        names = runpy.run_path(script)
        assert not lint(names["make_pipe"](), MP(2)).findings
        report = audit(names[audited](), MP(2, "fork"), max_skipped=bad_samples)
        assert report.ok, report
        assert len(report.skipped) == bad_samples

    in_processes(check, seconds=100)


@SOAK
@pytest.mark.parametrize("script", [DIGITS, LANGUAGE_MODEL], ids=["digits", "language model"])
def test_the_command_line_finds_nothing_wrong_with_its_pipe(folder, script):
    with started(folder, "-m", "safeloader", "lint", f"{script}:make_pipe", "--workers", "2") as process:
        output, errors = process.communicate(timeout=100)
    assert process.returncode == 0, errors
    assert "no findings" in output
