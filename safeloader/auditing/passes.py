"""Carry out plans, each in processes of its own and at most once."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from safeloader.auditing.draws import drawn_alike
from safeloader.auditing.hosts import Hosts
from safeloader.auditing.plans import Delivery, PassFailed, Plan, Record, Subject, Width
from safeloader.auditing.reading import Reader, ranks_in
from safeloader.auditing.traces import step_named_in, without_plumbing
from safeloader.linting.analysis.sharding import Axis, asks_about

# With workers the loader's own timeout should come first, since it knows their stacks.
_GRACE_SECONDS = {None: 0.2, "fork": 5}
_GRACE_FOR_IMPORTS = 120


class Passes:
    def __init__(self, subject: Subject, *, progress: bool = False, deadline: float = math.inf) -> None:
        self.subject = subject
        self.progress, self.deadline = progress, deadline
        self._records: dict[Plan, Record] = {}

    def run(self, plan: Plan) -> Record:
        if plan not in self._records:
            try:
                with (
                    tempfile.TemporaryDirectory(prefix="safeloader-audit-") as folder,
                    self._bar(plan) as bar,
                ):
                    self._records[plan] = self._carry_out(plan, Path(folder), bar)
            except PassFailed:
                if plan.width is not Width.SERIAL or plan.as_worker or not self._asks_for_worker():
                    raise
                self._records[plan] = self.run(replace(plan, as_worker=True))
        return self._records[plan]

    def turned_to(self, subject: Subject) -> Passes:
        """For the same pipe under another loader, which has the same serial passes."""
        passes = Passes(subject, progress=self.progress, deadline=self.deadline)
        passes._records = {
            plan: record for plan, record in self._records.items() if plan.width is Width.SERIAL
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
        steps = self.subject.flow.steps if self.subject.topology.workers else ()
        return any(Axis.WORKERS in asks_about(step) for step in steps)

    def _carry_out(self, plan: Plan, folder: Path, bar: _Bar | None) -> Record:
        subject, ranks = self.subject, ranks_in(self.subject, plan)
        epochs = [[Delivery() for _ in range(ranks)] for _ in range(plan.epochs)]

        def read(rank: int, cleanup: contextlib.ExitStack) -> Iterator[tuple[int, Delivery]]:
            reader = Reader(subject, plan, rank, folder)
            cleanup.callback(reader.close)
            return reader.parts()

        def collect(rank: int, message: tuple[int, Delivery]) -> None:
            epochs[message[0]][rank].extend(message[1])
            if bar is not None:
                bar.update(len(message[1].digests))

        start_method = None if plan.width is Width.SERIAL else subject.topology.start_method
        patience = subject.timeout + _GRACE_SECONDS.get(start_method, _GRACE_FOR_IMPORTS)
        grouped = subject.topology.shards_ranks or subject.world_size > 1
        try:
            Hosts(read, ranks, folder, grouped=grouped).run(collect, patience, self.deadline)
        except PassFailed as failure:
            text = without_plumbing(str(failure))
            step = step_named_in(text, subject.flow)
            where = "" if plan.width is Width.FULL else "In the serial pass. "
            raise PassFailed(f"{where}{text}", step.label if step else None) from None
        return Record(epochs, drawn_alike(folder))

    def _bar(self, plan: Plan) -> contextlib.AbstractContextManager[_Bar | None]:
        if not self.progress:
            return contextlib.nullcontext()
        first = next(iter(self._records.values()), None)
        per_epoch = first and sum(len(delivery.digests) for delivery in first.epochs[0])
        what = "the pipeline" if plan.width is Width.FULL else "a serial pass"
        return _Bar(
            desc=f"Pass {len(self._records) + 1}, {what}",
            total=per_epoch * plan.epochs if per_epoch else None,
            unit=" samples",
            leave=False,
        )


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's thread would outlive the audit.
