"""Add up the processes' recordings into one row for each step of the plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from safeloader.plan.callables import location_of
from safeloader.plan.flow import Step
from safeloader.plan.model import Stage
from safeloader.plan.placement import Process
from safeloader.plan.plan import Plan
from safeloader.profiling.clock import CPU, IN_OTHER_THREAD, ITEMS, POOL_CPU, POOL_SECONDS, WAITING
from safeloader.profiling.recording import CHANNEL_ROWS, Recording, StageRow, channel_row, label_of
from safeloader.profiling.report import StageTime
from safeloader.stages import Role

PROCESSES = {"dispatcher": Process.DISPATCHER, "worker": Process.WORKER, "main": Process.MAIN}


@dataclass
class _Sum:
    name: str
    process: str
    location: str | None = None
    step: int | None = None
    cpu: float = 0.0
    waiting: float = 0.0
    items_in: float = 0
    items: float = 0


def add_up(plan: Plan, recordings: Sequence[Recording]) -> tuple[StageTime, ...]:
    """In the order in which items flow: each process's steps, what hooks added there, and its channel."""
    names = {process: name for name, process in PROCESSES.items()}
    sums: dict[object, _Sum] = {
        step: _Sum(step.label, names[step.process], location_of(step.pipe), step.index)
        for step in plan.flow.steps
    }
    for recording in recordings:
        _add_stages(sums, plan, recording)
        if plan.topology.workers:
            _add_channel(sums, recording)
    for step in plan.flow.with_role(Role.BRANCH):
        _credit_parent(sums[step], sums[step.inputs[0]])

    def place(each: _Sum) -> tuple[int, int]:
        stands = 0 if each.name == "deserialising" else 2 if each.name in CHANNEL_ROWS else 1
        return list(PROCESSES).index(each.process), 1 if each.step is not None else stands

    whole = sum(max(each.cpu, 0) + each.waiting for each in sums.values()) or 1.0
    return tuple(
        StageTime(
            name=each.name,
            process=each.process,
            location=each.location,
            items_in=round(each.items_in),
            items=round(each.items),
            cpu=max(each.cpu, 0.0),
            waiting=each.waiting,
            share=(max(each.cpu, 0) + each.waiting) / whole,
            step=each.step,
        )
        for each in sorted(sums.values(), key=place)
    )


def _add_stages(sums: dict[object, _Sum], plan: Plan, recording: Recording) -> None:
    table, repeats = recording.table, defaultdict[str, int](int)
    planned = _match(plan, recording)
    for stage in recording.stages:
        if stage.is_loaders:
            continue
        step: Step | None = plan.flow.step_of[planned[stage.row]] if stage.row in planned else None
        if step is None:  # A hook or a service added it.
            repeats[stage.label] += 1
            key = recording.process, stage.label, repeats[stage.label]
            total = sums.setdefault(key, _Sum(stage.label, recording.process, stage.location))
        else:
            total = sums[step]
        cpu, waiting = _own_time(stage, table)
        total.cpu += cpu
        total.waiting += waiting
        if step is None or planned[stage.row] is step.members[0]:
            total.items_in += sum(table[each + ITEMS] for each in set(stage.inputs))
        if step is None or planned[stage.row] is step.members[-1]:
            total.items += table[stage.row + ITEMS]


def _own_time(stage: StageRow, table: Sequence[float]) -> tuple[float, float]:
    cpu, waiting = table[stage.row + CPU], table[stage.row + WAITING]
    if any(table[each + IN_OTHER_THREAD] for each in stage.inputs):
        waiting = 0.0  # It waited for a thread that read its input, whose time has been charged there.
    if in_pool := table[stage.row + POOL_SECONDS]:
        # Its threads also work while later stages do, so the wait for their results can be shorter.
        seconds = max(cpu + waiting, in_pool)
        cpu += table[stage.row + POOL_CPU]
        waiting = max(seconds - cpu, 0.0)
    return cpu, waiting


def _add_channel(sums: dict[object, _Sum], recording: Recording) -> None:
    """Only its CPU time counts: a process that waits on the channel waits for another one's stages."""
    table, process = recording.table, recording.process
    received = [each.row for each in recording.stages if each.is_loaders and not each.inputs]
    # If the main process runs no stage, it has received just what the loader delivered.
    items_in = sum(table[row + ITEMS] for row in received or [channel_row("channel")])
    skipped = {"main": "serialising"}.get(process) or (None if received else "deserialising")
    items_out = table[channel_row("serialising") + ITEMS]
    counts = {"serialising": items_out, "channel": items_out or items_in, "deserialising": items_in}
    for name, count in counts.items():
        if name == skipped:
            continue
        total = sums.setdefault((process, name), _Sum(name, process))
        total.cpu += sum(table[row + CPU] for row in [channel_row(name), *(received * (name == "channel"))])
        total.items_in += count
        total.items += count


def _credit_parent(branch: _Sum, parent: _Sum) -> None:
    """The work of a fork or a demux is done inside the `next()` of whichever child is read."""
    parent.cpu += branch.cpu
    parent.waiting += branch.waiting
    parent.items += branch.items
    branch.cpu = branch.waiting = 0.0
    branch.items_in = branch.items


def _match(plan: Plan, recording: Recording) -> dict[int, Stage]:
    """The plan's stage for each row. A process runs a copy of its part, which hooks may have changed."""
    process = PROCESSES[recording.process]
    planned = [stage for stage in plan.graph.stages if plan.processes[stage] is process]
    ran = [stage for stage in recording.stages if not stage.is_loaders]
    ours, theirs = list(map(label_of, planned)), [stage.label for stage in ran]
    blocks: Iterable[tuple[int, int, int]] = [(0, 0, len(ours))]
    if ours != theirs:
        blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return {ran[at + each].row: planned[start + each] for start, at, size in blocks for each in range(size)}
