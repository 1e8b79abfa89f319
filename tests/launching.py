"""Run a script as a user would, or in forks of this process, which saves importing torch for each rank."""

import contextlib
import io
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from dataclasses import dataclass

import psutil
from tqdm import tqdm

from tests.support import Crashed, in_processes, is_gone, on_ranks, wait_until

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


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


@dataclass(frozen=True)
class Launcher:
    ranks: int
    forks: bool

    def __str__(self):
        return f"{self.ranks} forked" if self.forks else "torchrun" if self.ranks > 1 else "python"

    def run(self, folder, script, *arguments, kill_at=None):
        """The output and the errors. `kill_at` is the start of the line after which it gets SIGKILL."""
        if self.forks:
            return self._fork(folder, [script, *arguments], kill_at)
        launcher = [*TORCHRUN, f"--nproc-per-node={self.ranks}"] if self.ranks > 1 else []
        with started(folder, *launcher, script, *arguments) as process:
            if kill_at:
                assert any(line.startswith(kill_at) for line in process.stdout), process.stderr.read()
                output = errors = ""
            else:
                output, errors = process.communicate(timeout=100)
        assert process.returncode == (-signal.SIGKILL if kill_at else 0), errors
        return output, errors

    def _fork(self, folder, command, kill_at):
        def function(rank=0):
            sys.argv, tempfile.tempdir = command, str(folder)
            sys.stdout, sys.stderr = _Output(kill_at), io.StringIO()
            tqdm.set_lock(threading.RLock())  # A kill would leave the one that forks share locked for good.
            warnings.resetwarnings()
            warnings.showwarning = lambda *parts: sys.stderr.write(warnings.formatwarning(*parts[:4]))
            with contextlib.suppress(*[Exception] if kill_at and rank else []):  # Rank 0 has died.
                runpy.run_path(command[0], run_name="__main__")
            return sys.stdout.getvalue(), sys.stderr.getvalue()

        results = (
            on_ranks(function, self.ranks, 100) if self.ranks > 1 else in_processes(function, seconds=100)
        )
        assert isinstance(results[0], Crashed) == bool(kill_at)
        return ("", "") if kill_at else tuple(map("".join, zip(*results, strict=True)))


class _Output(io.StringIO):
    def __init__(self, kill_at):
        super().__init__()
        self._kill_at = kill_at

    def write(self, text):
        if self._kill_at and text.startswith(self._kill_at):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().write(text)
