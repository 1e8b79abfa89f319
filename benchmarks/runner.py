"""Run measurements in forks of another interpreter, which may belong to another environment.

A measurement is a generator function. Its processes are stopped between two of its results, so that several
loaders can stay open and take turns without disturbing each other.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parent.parent
PEERS = ["torch==2.13.0", "torchdata==0.11.0", "webdataset==1.0.2", "grain==0.2.19", "spdl==0.8.0", "pillow"]
DEADLINE_SECONDS = 600
# Whether glibc hands a freed block back to the kernel depends on where it happens to lie. For large items
# that changes a loader's speed severalfold, so no loader's blocks are handed back.
ENVIRONMENT = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def peers_python():
    """The peers need a torchdata that has no DataPipes, so they get an environment of their own."""
    folder = ROOT / ".venv" / "peers"
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text().split() != PEERS:
        print(f"Installing the peers in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
        stamp.write_text("\n".join(PEERS))
    return python


class Runner:
    """An interpreter that has imported `module`, and starts that module's generator functions."""

    def __init__(self, python, module):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [python, "-m", "benchmarks.runner", module, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=ENVIRONMENT, pass_fds=[theirs.fileno()], stdout=sys.stderr
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._connection.close()
        self._process.wait()

    def start(self, function, *arguments):
        return self._ask("start", function, arguments)

    def next(self, job):
        return self._ask("next", job)

    def stop(self, job):
        self._ask("stop", job)

    def once(self, function, *arguments):
        job = self.start(function, *arguments)
        result = self.next(job)
        self.stop(job)
        return result

    def _ask(self, *request):
        self._connection.send_bytes(pickle.dumps(request))  # `send` would move tensors to shared memory.
        error, result = self._connection.recv()
        if error:
            raise RuntimeError(f"A measurement failed.\n{error}")
        return result


def serve(module, connection):
    jobs = {}

    def start(function, arguments):
        ours, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            try:
                work(getattr(module, function)(*arguments), theirs)
            finally:
                os._exit(1)
        os.setpgid(pid, pid)
        theirs.close()
        jobs[pid] = ours
        return pickle.dumps((None, pid))

    def advance(pid):
        os.killpg(pid, signal.SIGCONT)
        jobs[pid].send(None)
        in_time = jobs[pid].poll(DEADLINE_SECONDS)
        answer = jobs[pid].recv_bytes() if in_time else pickle.dumps(("It hung.", None))
        os.killpg(pid, signal.SIGSTOP)  # Only now, because a long answer is written in parts.
        return answer

    def stop(pid):
        # Not a shutdown, since DataLoader2's can hang. Python's resource tracker ignores this signal, and
        # outlives the rest to remove their shared memory.
        os.killpg(pid, signal.SIGTERM)
        os.killpg(pid, signal.SIGCONT)
        os.waitpid(pid, 0)
        jobs.pop(pid).close()
        return pickle.dumps((None, None))

    try:
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                action, *arguments = connection.recv()
                connection.send_bytes({"start": start, "next": advance, "stop": stop}[action](*arguments))
    finally:
        for pid in list(jobs):
            stop(pid)


def work(results, connection):
    os.environ["PYTHONWARNINGS"] = "ignore"  # The resource tracker would list what it removes.
    while True:
        connection.recv()
        try:
            connection.send_bytes(pickle.dumps((None, next(results))))
        except Exception:
            connection.send_bytes(pickle.dumps((traceback.format_exc(), None)))


if __name__ == "__main__":
    serve(importlib.import_module(sys.argv[1]), Connection(int(sys.argv[2])))
