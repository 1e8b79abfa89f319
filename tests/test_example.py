import contextlib
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass

import psutil
import pytest

from tests.support import ROOT, is_gone, wait_until

pytest.importorskip("sklearn")
pytest.importorskip("PIL")

EXAMPLE = str(ROOT / "examples/train_digits.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
LAUNCHERS = {"one process": [], "torchrun": TORCHRUN}


def kill_with_descendants(pid):
    """torchrun gives each rank a session of its own, so no one process group holds them all."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        processes = [root, *root.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in processes))


@contextlib.contextmanager
def started(folder, *arguments):
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder)},
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                kill_with_descendants(process.pid)


def run(folder, *arguments):
    with started(folder, *arguments) as process:
        output, errors = process.communicate(timeout=100)
    assert process.returncode == 0, errors
    return output, errors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("example")


@dataclass
class Run:
    command: list[str]
    output: str
    errors: str


@pytest.fixture(scope="module", params=LAUNCHERS)
def unbroken(request, folder):
    command = [*LAUNCHERS[request.param], EXAMPLE]
    return Run(command, *run(folder, *command))


def weights_in(output):
    (digest,) = re.findall(r"SHA-256 of the weights: (\w{64})", output)
    return digest


def test_it_learns_from_every_sample_once_per_epoch(unbroken):
    counts = re.findall(r"^epoch \d: (.*)$", unbroken.output, re.MULTILINE)
    assert counts == ["1440 samples, 1440 distinct, of 1440"] * 3
    assert len(re.findall(r"step 12: training accuracy \S+ of 1440 samples", unbroken.output)) == 3
    (held_out,) = re.findall(r"held-out accuracy (\S+)% of 357 samples", unbroken.output)
    assert float(held_out) > 90


def test_it_shows_the_refusal_and_a_progress_bar_and_no_warning(unbroken):
    copies = 4 if unbroken.command[:-1] == TORCHRUN else 2
    assert re.search(rf"error\[missing-sharding\].* arrives {copies} times", unbroken.output)
    assert re.search(r"epoch 1: \d+it \[", unbroken.errors)
    assert not re.search("(Lint|Loader)Warning", unbroken.errors)


def test_killed_in_mid_epoch_it_ends_with_the_same_weights(unbroken, folder, tmp_path):
    command = [*unbroken.command, "--checkpoint", str(tmp_path / "checkpoint.pt")]
    with started(folder, *command) as process:
        assert any(line.startswith("epoch 2, step 12") for line in process.stdout), process.stderr.read()
    assert process.returncode == -signal.SIGKILL

    output, _ = run(folder, *command)

    assert re.search(r"resuming epoch [23] after step [1-9]", output)
    assert set(re.findall(r"(\d+) samples, (\d+) distinct", output)) == {("1440", "1440")}
    assert weights_in(output) == weights_in(unbroken.output)


def test_the_command_line_finds_nothing_wrong_with_its_pipe(folder):
    output, _ = run(folder, "-m", "safeloader", "lint", f"{EXAMPLE}:make_pipe", "--workers", "2")
    assert "no findings" in output
