"""Run passes over a pipeline, each in processes of its own and at most once."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from safeloader.auditing.running.batches import asks_for_its_place
from safeloader.auditing.running.draws import drawn_alike
from safeloader.auditing.running.multisets import digests_in
from safeloader.auditing.running.processes import RankProcesses
from safeloader.auditing.running.reading import Reader, ranks_in
from safeloader.auditing.running.records import (
    Delivery,
    Parallelism,
    PassConfig,
    PassFailed,
    Pipeline,
    Record,
)
from safeloader.auditing.running.traces import step_named_in, without_internals

# With workers the loader's own timeout should come first, since it knows their stacks.
_GRACE_SECONDS = {None: 0.2, "fork": 5}
_GRACE_FOR_IMPORTS = 120


class Passes:
    """Runs the passes over one pipeline, and keeps what each found."""

    def __init__(self, pipeline: Pipeline, *, progress: bool = False, deadline: float = math.inf) -> None:
        self.pipeline = pipeline
        self.progress, self.deadline = progress, deadline
        self._started = time.monotonic()
        self._records: dict[PassConfig, Record] = {}

    def run(self, config: PassConfig) -> Record:
        if config not in self._records:
            try:
                with (
                    tempfile.TemporaryDirectory(prefix="safeloader-audit-") as folder,
                    self._bar(config) as bar,
                ):
                    self._records[config] = self._run(config, Path(folder), bar)
            except PassFailed:
                if (
                    config.parallelism is not Parallelism.SERIAL
                    or config.as_worker
                    or not self._asks_for_worker()
                ):
                    raise
                self._records[config] = self.run(replace(config, as_worker=True))
        return self._records[config]

    def digests(self, config: PassConfig) -> Tensor:
        """The samples of a pass's first epoch."""
        return digests_in(self.run(config).epochs[0])

    def for_pipeline(self, pipeline: Pipeline) -> Passes:
        """For the same pipe under another loader, which has the same serial passes."""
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

    def _asks_for_worker(self) -> bool:
        """Code that only ever runs in workers may take `get_worker_info()` for granted."""
        steps = self.pipeline.flow.steps if self.pipeline.topology.workers else ()
        return any(map(asks_for_its_place, steps))

    def _run(self, config: PassConfig, folder: Path, bar: _Bar | None) -> Record:
        pipeline, ranks = self.pipeline, ranks_in(self.pipeline, config)
        epochs = [[Delivery() for _ in range(ranks)] for _ in range(config.epochs)]

        def read(rank: int, cleanup: contextlib.ExitStack) -> Iterator[tuple[int, Delivery]]:
            reader = Reader(pipeline, config, rank, folder)
            cleanup.callback(reader.close)
            return reader.parts()

        def collect(rank: int, message: tuple[int, Delivery]) -> None:
            epochs[message[0]][rank].extend(message[1])
            if bar is not None:
                bar.update(len(message[1].digests))

        start_method = None if config.parallelism is Parallelism.SERIAL else pipeline.topology.start_method
        timeout = pipeline.timeout + _GRACE_SECONDS.get(start_method, _GRACE_FOR_IMPORTS)
        if config.states:  # A replay is silent, and takes no longer than the passes so far.
            timeout += time.monotonic() - self._started
        grouped = pipeline.topology.shards_ranks or pipeline.world_size > 1
        try:
            RankProcesses(read, ranks, folder, grouped=grouped).run(collect, timeout, self.deadline)
        except PassFailed as failure:
            text = without_internals(str(failure))
            step = step_named_in(text, pipeline.flow)
            where = "" if config.parallelism is Parallelism.FULL else "In the serial pass. "
            raise PassFailed(f"{where}{text}", step.label if step else None) from None
        return Record(epochs, drawn_alike(folder))

    def _bar(self, config: PassConfig) -> contextlib.AbstractContextManager[_Bar | None]:
        if not self.progress:
            return contextlib.nullcontext()
        first = next(iter(self._records.values()), None)
        per_epoch = first and sum(len(delivery.digests) for delivery in first.epochs[0])
        what = "the pipeline" if config.parallelism is Parallelism.FULL else "a serial pass"
        return _Bar(
            desc=f"Pass {len(self._records) + 1}, {what}",
            total=per_epoch * config.epochs if per_epoch else None,
            unit=" samples",
            leave=False,
        )


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's thread would outlive the audit.
