"""Notice what a stage remembers: within a pass, which rules out a seek, and from one pass to the next."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections.abc import Collection, Iterator
from itertools import takewhile
from types import FunctionType
from typing import Any

import torch

from safeloader.execution.hooks import OwnIteration
from safeloader.execution.node import EpochAware
from safeloader.execution.state.rollback import is_generator_fact
from safeloader.execution.state.snapshots import (
    CONTAINERS,
    Fact,
    Snapshot,
    Unreadable,
    snapshot_of,
)
from safeloader.isolation.arrays import is_array
from safeloader.plan.model import Stage
from safeloader.plan.parts import PLAIN_TYPES
from safeloader.stages import Role
from safeloader.upstream.stages import is_stage, is_upstream, settings_of

_SEED_SIZED = 1 << 20
_REWINDS = ("seed", "manual_seed", "setstate", "set_state", "clear")


class Watch:
    """One stage, from just before an epoch is seeded."""

    def __init__(self, stage: Stage, ignored: Collection[int], *, in_main_process: bool) -> None:
        self.stage = stage
        self._class = stage.pipe.__class__
        self.ignored = ignored
        self._in_main_process = in_main_process
        self._unseeded = self._snapshot()
        self.start, self.latest = dict(self._unseeded), dict(self._unseeded)
        self.seeded: set[str] = set()  # The paths that seeding changed.
        self._afresh: frozenset[str] = frozenset()
        self.change: str | None = None  # The path of the first thing that has differed from `start`.

    @property
    def is_empty(self) -> bool:
        return not self.start and (not self.stage.spec.opaque or isinstance(self.stage.pipe, OwnIteration))

    @property
    def has_empty_cache(self) -> bool:
        """As the epoch began."""
        return is_cache(self.stage) and not self.start[".cache"].summary

    @contextlib.contextmanager
    def setting_epoch(self) -> Iterator[None]:
        """What `set_epoch` changes follows from the epoch's number, so it is not carried over."""
        before = self._snapshot()
        yield
        after = self._snapshot()
        for path in _differences(before, after, moves=False):
            self._unseeded.pop(path, None)
            self._unseeded |= {path: after[path]} if path in after else {}

    def after_seeding(self) -> None:
        if self.is_empty:
            return
        self.start_again()
        self.seeded = set(_differences(self._unseeded, self.start, moves=False))
        if not is_upstream(self._class):
            self._afresh = _set_afresh(self._class, bool(self.seeded))

    def start_again(self) -> None:
        self.start = self._snapshot()
        self.latest = dict(self.start)

    def look(self) -> None:
        if self.is_empty:
            return
        self.latest = self._snapshot()
        loaded: tuple[str, ...] = (
            "\0",
        )  # What has just been made, as a tokenizer or a file is on first use.
        for path in list(_differences(self.start, self.latest)):
            fact, old = self.latest.get(path), self.start.get(path)
            if fact is None:
                self.change = self.change or path
                continue
            is_part = path.startswith(loaded)
            # What a stage with an input has put in an attribute of its own may be a cache of the items.
            may_be_items = fact.holder is self.stage.pipe and self.stage.inputs and _is_data(fact.value)
            if is_part or ((old is None or old.value is None) and _may_be_loaded(fact) and not may_be_items):
                self.start[path] = self._unseeded[path] = fact
                loaded += (f"{path}.", f"{path}[", f"{path}(")
                if is_part or not _is_data(fact.value):  # Data may as well be the last item.
                    continue
            self.change = self.change or path

    def carried(self) -> list[str]:
        """The paths that the last look found changed in a way that the next pass would notice."""
        found = []
        for path in _differences(self._unseeded, self.latest):
            fact = self.latest.get(path) or self._unseeded[path]
            is_generator = is_generator_fact(fact)
            if path in self.seeded and (is_generator or _is_seed(self.start.get(path))):
                continue
            if self._is_afresh(path):
                continue
            # What the script holds, the script may have changed. It does not draw from a stage's generator.
            if is_generator or not (fact.scripts and self._in_main_process and not _is_variable(fact)):
                found.append(path)
        return found

    def is_passing(self, path: str) -> bool:
        """Whether it is, or belongs to, an item that has come into a collection since the epoch began."""
        items = (path[: place + 1] for place, letter in enumerate(path) if letter == "]")
        pairs = ((self.start.get(item), self.latest.get(item)) for item in items)
        return any((old and id(old.value)) != (new and id(new.value)) for old, new in pairs)

    def counters(self) -> list[tuple[str, Fact]]:
        """The numbers that `__iter__` assigns and the next pass would notice. They may change only late."""
        pipe = self.stage.pipe
        if isinstance(pipe, OwnIteration):
            names = set(pipe.counters)
        else:
            code = [] if is_upstream(self._class) else _instructions(self._class, "__iter__")
            names = {each.argval for each in code if each.opname == "STORE_ATTR"} - self._afresh
        values = {name: inspect.getattr_static(pipe, name, None) for name in sorted(names)}
        return [
            (f".{name}", Fact(value, value, pipe, name, False))
            for name, value in values.items()
            if type(value) in (int, float, bool)
        ]

    def may_change_late(self) -> bool:
        """Whether it has a counter, a generator or an empty cache that the next pass would notice."""
        if isinstance(self.stage.pipe, OwnIteration):
            return False
        generators = (
            path
            for path, fact in self.start.items()
            if is_generator_fact(fact) and not fact.scripts and path not in self.seeded
        )
        return self.has_empty_cache or bool(self.counters()) or not all(map(self._is_afresh, generators))

    def differences(self) -> list[str]:
        return list(_differences(self.start, self.latest))

    def name(self, path: str) -> str:
        return f"{self.stage.name}{path}".replace(".__self__", "").replace("()", "")

    def _is_afresh(self, path: str) -> bool:
        return path.removeprefix("()")[1:].replace("[", ".").partition(".")[0] in self._afresh

    def _snapshot(self) -> Snapshot:
        pipe, spec = self.stage.pipe, self.stage.spec
        if isinstance(pipe, OwnIteration) or (spec.syncs_ranks and not spec.opaque):  # Only plumbing.
            return {}
        roots = settings_of(pipe)
        if is_upstream(self._class):
            # Their numbers and collections are settings and data. What can change is what the user gave them.
            roots = {
                name: value
                for name, value in roots.items()
                if type(value) not in PLAIN_TYPES and name not in ("_rng", "reset") and not _is_data(value)
            }
        elif isinstance(pipe, EpochAware):  # It starts each epoch afresh, except in what the user gave it.
            roots = {name: value for name, value in roots.items() if not name.startswith("_")}
        holds_more = spec.opaque or not all(map(is_stage, roots.values()))
        facts = snapshot_of(pipe, roots, self.ignored) if holds_more else {}
        if is_cache(self.stage):
            cache = vars(pipe)["cache"]
            facts[".cache"] = Fact(len(cache or ()), cache, pipe, "cache", False)
        return facts


def is_cache(stage: Stage) -> bool:
    return stage.spec.role in (Role.CACHE, Role.PASS) and "cache" in vars(stage.pipe)


def _differences(before: Snapshot, after: Snapshot, moves: bool = True) -> Iterator[str]:
    """`moves`: an iterator that does not show its place has been read in between."""
    for path, fact in after.items():
        old = before.get(path)
        if isinstance(fact.summary, Unreadable):
            if old is not None and moves == (old.summary == fact.summary):
                yield path
        elif old is None or old.summary != fact.summary:
            yield path
    yield from (path for path in before if path not in after)


def _is_data(value: Any) -> bool:
    return isinstance(value, (*CONTAINERS, frozenset, torch.Tensor)) or is_array(value)


def _may_be_loaded(fact: Fact) -> bool:
    return type(fact.value) not in PLAIN_TYPES and not is_generator_fact(fact)


def _is_seed(fact: Fact | None) -> bool:
    return fact is not None and type(fact.value) is int and abs(fact.value) > _SEED_SIZED


def _is_variable(fact: Fact) -> bool:
    """Whether it is a number that a function assigns, as with `nonlocal`."""
    return type(fact.holder) is FunctionType and type(fact.value) in PLAIN_TYPES


@functools.lru_cache(maxsize=512)
def _instructions(cls: Any, name: str) -> list[dis.Instruction]:
    method = inspect.unwrap(getattr(cls, name, len))
    return list(dis.get_instructions(method)) if inspect.isfunction(method) else []


@functools.lru_cache(maxsize=512)
def _set_afresh(cls: Any, was_seeded: bool) -> frozenset[str]:
    """The attributes that each pass overwrites or rewinds before it could have looked at them.

    After a branch nothing is certain, except that a stage that has just been given a seed will use it.
    """
    used: set[str] = set()
    afresh: set[str] = set()
    for name in "reset", "__iter__":
        code, certain = _instructions(cls, name), True
        for place, instruction in enumerate(code):
            certain &= instruction.opcode not in dis.hasjrel and instruction.opcode not in dis.hasjabs
            attribute = instruction.argval
            if "ATTR" not in instruction.opname or attribute in used:
                continue
            used.add(attribute)
            rest = takewhile(lambda each: each.opname != "POP_TOP", code[place + 1 :])
            statement = [each.argval for each in rest]
            rewinds = bool(statement) and statement[0] in _REWINDS and attribute not in statement
            if (certain and instruction.opname == "STORE_ATTR") or (rewinds and (certain or was_seeded)):
                afresh.add(attribute)
    return frozenset(afresh)
