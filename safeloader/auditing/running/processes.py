"""Run a job in forked processes that stand for ranks, and end them whatever it does.

A fork needs no main guard and no pickling, and nothing that the job changes reaches the caller.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import time
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from safeloader.auditing.running.records import PassFailed
from safeloader.channel.failures import describe_exit
from safeloader.errors import ConfigError, LoaderTimeoutError, RankError
from safeloader.services.topology import has_process_group
from safeloader.upstream.forks import forget_process_groups
from safeloader.upstream.stages import forget_traversal
from safeloader.workers.child.startup import STACK_SIGNAL, exit_with_parent

_LOOK_UP_SECONDS = 0.2
_STACK_SECONDS = 0.5
_ROOT_CAUSE_SECONDS = 2
_EXIT_SECONDS = 6

# Takes a rank, and a place to leave what must be undone once every rank has finished. Yields messages.
Job = Callable[[int, contextlib.ExitStack], Iterator[Any]]


@dataclass(frozen=True)
class _Ended:
    failure: str | None
    secondary: bool = False  # Probably caused by another rank's failure.


class RankProcesses:
    """`grouped`: the processes form a gloo group. `folder` is for their store and their stacks."""

    def __init__(self, job: Job, count: int, folder: Path, *, grouped: bool) -> None:
        if multiprocessing.current_process().daemon:
            raise ConfigError(
                "The audit starts processes, which a daemonic process may not. Call it from the main process."
            )
        self._job, self._count, self._folder = job, count, folder
        self._grouped = grouped or count > 1 or has_process_group()
        self._processes: list[Any] = []
        self._connections: list[Any] = []

    def run(self, on_message: Callable[[int, Any], None], timeout: float, deadline: float) -> None:
        """Raises PassFailed on a failure, after `timeout` seconds of silence, or at the deadline."""
        try:
            for rank in range(self._count):
                self._start(rank)
            self._listen(on_message, timeout, deadline)
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.send(None)
            for process in self._processes:
                process.join(_EXIT_SECONDS)
        finally:
            self._end()

    def _start(self, rank: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        self._connections.append(ours)
        process = multiprocessing.get_context("fork").Process(target=self._rank_main, args=(rank, theirs))
        with theirs:
            process.start()
            self._processes.append(process)

    def _listen(self, on_message: Callable[[int, Any], None], timeout: float, deadline: float) -> None:
        running = dict(zip(self._connections, range(self._count), strict=True))
        heard, secondary = time.monotonic(), None
        while running:
            ready: list[Any] = multiprocessing.connection.wait(list(running), _LOOK_UP_SECONDS)
            for connection, rank in list(running.items()):
                # A process that it forked may hold its end open, so a quiet one is asked outright.
                if connection not in ready and self._processes[rank].is_alive():
                    continue
                message, heard = self._receive(rank), time.monotonic()
                if not isinstance(message, _Ended):
                    on_message(rank, message)
                    continue
                del running[connection]
                if message.failure:
                    failure = PassFailed(f"{self._name(rank)} {message.failure}")
                    if not message.secondary:
                        raise failure
                    secondary, deadline = secondary or failure, min(deadline, heard + _ROOT_CAUSE_SECONDS)
            late = time.monotonic() > min(heard + timeout, deadline)
            if secondary and (late or not running):
                raise secondary
            if running and late:
                why = "had not finished at the deadline" if time.monotonic() > deadline else "hung"
                raise PassFailed("\n".join(self._stuck(rank, why, heard) for rank in running.values()))

    def _receive(self, rank: int) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if self._connections[rank].poll():
                return self._connections[rank].recv()
        process = self._processes[rank]
        process.join(_EXIT_SECONDS)
        return _Ended(f"crashed: {describe_exit('its main process', process.pid, process.exitcode)}")

    def _stuck(self, rank: int, why: str, heard: float) -> str:
        silence, path = time.monotonic() - heard, self._folder / f"stack-{rank}"
        os.kill(self._processes[rank].pid, STACK_SIGNAL)
        self._processes[rank].join(_STACK_SECONDS)
        stack = path.read_text(errors="replace").strip() if path.exists() else ""
        return f"{self._name(rank)} {why}; nothing came for {silence:.1f} seconds.\n{stack}"

    def _name(self, rank: int) -> str:
        return f"Rank {rank}" if self._count > 1 else "The pipeline"

    def _end(self) -> None:
        for process in self._processes:
            process.kill()  # It may not have its own group yet.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes:
            process.join()
            process.close()
        for connection in self._connections:
            connection.close()

    def _rank_main(self, rank: int, connection: Any) -> None:
        _leave_caller()
        with (self._folder / f"stack-{rank}").open("w") as stack, contextlib.ExitStack() as cleanup:
            faulthandler.register(STACK_SIGNAL, stack, all_threads=True)
            ended = _Ended(None)
            try:
                if self._grouped:
                    _join_group(rank, self._count, self._folder)
                for message in self._job(rank, cleanup):
                    connection.send(message)
            except LoaderTimeoutError as error:
                ended = _Ended(f"hung. {error}")
            except BaseException as error:
                text = "".join(traceback.format_exception(error))
                ended = _Ended(f"crashed.\n{text}", secondary=isinstance(error, RankError))
            connection.send(ended)
            connection.recv()  # Leaving now would break the exchange that another rank is still in.


def _leave_caller() -> None:
    os.setpgid(0, 0)  # So that one signal ends all that the job starts.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    exit_with_parent()
    forget_traversal()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # Every pass and rank would repeat them.
    if has_process_group():
        forget_process_groups()
    server: Any = multiprocessing.forkserver._forkserver
    server._forkserver_pid = None  # The caller's server is no child of this process.
    if _script_is_unguarded():  # A spawned worker would import it, and start the audit again.
        main = types.ModuleType("__main__")
        vars(main).update(vars(sys.modules["__main__"]), __spec__=None)
        vars(main).pop("__file__", None)
        sys.modules["__main__"] = main


def _script_is_unguarded() -> bool:
    return any(
        frame.f_code.co_name == "<module>"
        and frame.f_globals.get("__name__") == "__main__"
        and "__main__" not in frame.f_code.co_consts
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _join_group(rank: int, count: int, folder: Path) -> None:
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
    )
    store = dist.FileStore(str(folder / "store"), count)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
