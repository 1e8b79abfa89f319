"""Run passes over a pipeline, each at most once and in forked processes that stand for the ranks.

A fork needs no main guard and no pickling, and nothing that a pass changes reaches the caller.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from safeloader.auditing.reading import Parallelism, PassConfig, PassReader, Pipeline, ranks_in
from safeloader.auditing.samples import Delivery, Epoch, digests_in
from safeloader.auditing.taps import drawn_alike
from safeloader.channel.failures import describe_exit
from safeloader.errors import ConfigError, LintError, LoaderTimeoutError, RankError
from safeloader.graph.callables import code_objects, reachable_functions
from safeloader.graph.flow import Flow
from safeloader.services.topology import has_process_group
from safeloader.upstream.stages import forget_process_groups, forget_traversal
from safeloader.workers.startup import STACK_SIGNAL, exit_with_parent

# With workers the loader's own timeout should come first, since it knows their stacks.
_GRACE_SECONDS = {None: 0.2, "fork": 5}
_GRACE_FOR_IMPORTS = 120
_LOOK_UP_SECONDS = 0.2
_STACK_SECONDS = 0.5
_ROOT_CAUSE_SECONDS = 2
_EXIT_SECONDS = 6
# Takes a rank, and a place to leave what must be undone once every rank has finished. Yields messages.
Job = Callable[[int, contextlib.ExitStack], Iterator[Any]]
# A frame as a traceback writes it, with its source lines, or as faulthandler does.
_FRAME = re.compile(r'^  File "(?P<path>.*)", line (?P<line>\d+),? in .*\n?(?:    .*\n?)*', re.MULTILINE)
_INTERNAL = (f"{Path(__file__).parents[1]}{os.sep}", f"{os.sep}_hook_iterator.py")
_EMPTIED = re.compile(r"^Traceback \(most recent call last\):\n(?!  File )", re.MULTILINE)
_CALLERS_FRAMES = re.compile(r"^  File .* in _rank_main\n?(?:  File .*\n?)*", re.MULTILINE)
_WATCHDOG = re.compile(r"^Thread .*\n(?:  File .*\n)*?  File .* in watch\n(?:  File .*\n?)*\n?", re.MULTILINE)
_LOADERS_ADVICE = re.compile(r" [A-Z][^.\n]*\bmax_restarts=[^.\n]*\.")  # The audit has no such argument.


@dataclass(frozen=True)
class Record:
    """What one pass found."""

    epochs: list[Epoch]
    drawn_alike: tuple[str, ...]


class PassFailed(Exception):
    """The pipeline crashed or hung, or a run-time rule stopped it. The message says how."""

    def __init__(self, message: str, *, by_rule: bool = False, stage: str | None = None) -> None:
        super().__init__(message)
        self.by_rule, self.stage = by_rule, stage


class Passes:
    """Runs the passes over one pipeline, and keeps what each found."""

    def __init__(self, pipeline: Pipeline, *, progress: bool = False, deadline: float = math.inf) -> None:
        self.pipeline = pipeline
        self.progress, self.deadline = progress, deadline
        self._started = time.monotonic()
        self._records: dict[PassConfig, Record] = {}

    def run(self, config: PassConfig) -> Record:
        if config.at:
            record = self.run(replace(config, at=frozenset()))
            return replace(record, epochs=[[each.at(config.at) for each in epoch] for epoch in record.epochs])
        if config not in self._records:
            try:
                self._records[config] = self._run(config)
            except PassFailed:
                # Code that only ever runs in workers may take `get_worker_info()` for granted.
                is_serial = config.parallelism is Parallelism.SERIAL and not config.as_worker
                if not (is_serial and self.pipeline.streams.workers):
                    raise
                self._records[config] = self.run(replace(config, as_worker=True))
        return self._records[config]

    def run_checked(self, config: PassConfig) -> PassFailed | None:
        """Run a pass under the loader's run-time rules, and return the error of any that stops it."""
        try:
            self._records[config] = self._run(replace(config, checked=True))
        except PassFailed as failure:
            if failure.by_rule:
                return failure
            raise
        return None

    def digests(self, config: PassConfig) -> Tensor:
        """The samples of a pass's first epoch."""
        return digests_in(self.run(config).epochs[0])

    def for_pipeline(self, pipeline: Pipeline) -> Passes:
        """For the same pipe under another loader. The serial passes need not be run again."""
        passes = Passes(pipeline, progress=self.progress, deadline=self.deadline)
        passes._records = {
            config: record
            for config, record in self._records.items()
            if config.parallelism is Parallelism.SERIAL
        }
        return passes

    def labels(self) -> dict[int, str]:
        return {
            digest: label
            for record in self._records.values()
            for epoch in record.epochs
            for delivery in epoch
            for digest, label in delivery.labels.items()
        }

    def _run(self, config: PassConfig) -> Record:
        pipeline, ranks = self.pipeline, ranks_in(self.pipeline, config)
        epochs = [[Delivery() for _ in range(ranks)] for _ in range(config.epochs)]

        def read(rank: int, cleanup: contextlib.ExitStack) -> Iterator[tuple[int, Delivery]]:
            reader = PassReader(pipeline, config, rank, folder)
            cleanup.callback(reader.close)
            return reader.parts()

        def collect(rank: int, message: tuple[int, Delivery]) -> None:
            epochs[message[0]][rank].extend(message[1])
            bar.update(len(message[1].digests))

        start_method = None if config.parallelism is Parallelism.SERIAL else pipeline.topology.start_method
        timeout = pipeline.timeout + _GRACE_SECONDS.get(start_method, _GRACE_FOR_IMPORTS)
        if config.states:  # A replay is silent, and takes no longer than the passes so far.
            timeout += time.monotonic() - self._started
        grouped = pipeline.topology.shards_ranks or pipeline.world_size > 1
        with tempfile.TemporaryDirectory(prefix="safeloader-audit-") as name, self._bar(config) as bar:
            folder = Path(name)
            try:
                RankProcesses(read, ranks, folder, grouped=grouped).run(collect, timeout, self.deadline)
            except PassFailed as failure:
                text = without_internals(str(failure))
                stage = _stage_named_in(text, pipeline.flow)
                where = "" if config.parallelism is Parallelism.FULL else "In the serial pass. "
                raise PassFailed(where + text, by_rule=failure.by_rule, stage=stage) from None
            return Record(epochs, drawn_alike(folder))

    def _bar(self, config: PassConfig) -> _Bar:
        first = next(iter(self._records.values()), None)
        what = "the pipeline" if config.parallelism is Parallelism.FULL else "a serial pass"
        return _Bar(
            desc=f"Pass {len(self._records) + 1}, {what}",
            total=len(digests_in(first.epochs[0])) * config.epochs if first else None,
            unit=" samples",
            leave=False,
            disable=not self.progress,
        )


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's thread would outlive the audit.


@dataclass(frozen=True)
class _Ended:
    failure: str | None
    secondary: bool = False  # Probably caused by another rank's failure.
    by_rule: bool = False


class RankProcesses:
    """Runs a job in one forked process for each rank, and ends them all whatever it does.

    With `grouped` they form a gloo group. `folder` is for their store and their stacks.
    """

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
                # A child of a dead process may still hold its pipe open, so check the process too.
                if connection not in ready and self._processes[rank].is_alive():
                    continue
                message, heard = self._receive(rank), time.monotonic()
                if not isinstance(message, _Ended):
                    on_message(rank, message)
                    continue
                del running[connection]
                if message.failure:
                    failure = PassFailed(f"{self._name(rank)} {message.failure}", by_rule=message.by_rule)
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
            except LintError as error:
                ended = _Ended(f"would be stopped in training. {error}", by_rule=True)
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


def without_internals(text: str) -> str:
    """Leaves out our own frames, and those that a forked process has from the caller."""
    if "most recent call first" in text:
        text = _WATCHDOG.sub("", _CALLERS_FRAMES.sub("", text))
    text = _FRAME.sub(lambda frame: "" if any(map(frame["path"].count, _INTERNAL)) else frame[0], text)
    return _LOADERS_ADVICE.sub("", _EMPTIED.sub("", text)).strip()


def _stage_named_in(text: str, flow: Flow) -> str | None:
    """The earliest step whose own code is on a stack in `text`. The later ones are only waiting for it."""
    frames = {(frame["path"], int(frame["line"])) for frame in _FRAME.finditer(text)}
    for step in flow.steps:
        codes = (
            code for function in reachable_functions(step.pipe) for code in code_objects(function.__code__)
        )
        if any((code.co_filename, line) in frames for code in codes for *_, line in code.co_lines()):
            return step.label
    return None
