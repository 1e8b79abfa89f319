"""What user code remembers as it runs, and how each such thing comes back in a resume.

- An object with `state_dict` and `load_state_dict` comes back through those.
- A random generator is recorded at the epoch's start and in each mark. So is a number, unless something else
  in its object has changed.
- Anything else comes back by reading again the epochs that changed it.

Three things are not carried to the next epoch: what is opened on first use, what `reset` undoes, and what
`__iter__` begins by overwriting.
"""

from __future__ import annotations

import re
import threading
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from safeloader import rng
from safeloader.engine.hooks import OwnIteration
from safeloader.engine.node import EpochAware
from safeloader.engine.snapshots import (
    Fact,
    Snapshot,
    assigned_by_each_pass,
    differences,
    is_data,
    snapshot_of,
)
from safeloader.graph.model import Graph, Stage
from safeloader.graph.parts import PLAIN_TYPES, attributes_of
from safeloader.graph.spec import Role
from safeloader.upstream.api import SHARDING_PRIORITIES
from safeloader.upstream.stages import is_stage, is_upstream, settings_of

_NUMBERS = (int, float)  # A flag often stands for work that has been done, so it is not among them.
_LEAST_SEED = 1 << 20  # A smaller number that seeding has changed may count the epochs.
_MOST_COPIED = 1024
_memories: weakref.WeakSet[Memory] = weakref.WeakSet()  # Those of this process.
_STEP = re.compile(r"[.\[(]")


@dataclass
class _History:
    """What earlier epochs have shown of a stage, as paths."""

    moved: set[str] = field(default_factory=set)  # Its numbers and generators that have changed.
    opened: set[str] = field(default_factory=set)  # What it made on first use.
    mixed: set[str] = field(default_factory=set)  # The objects in which more than plain values has changed.


class Watch:
    """One stage in one epoch. The properties tell what the last `look` found."""

    def __init__(self, stage: Stage, memory: Memory, unseeded: Snapshot | None, history: _History) -> None:
        """Make it once the epoch is seeded, and call `begin` once the stages know the epoch's number."""
        self.stage = stage
        self.start = self.latest = memory.snapshot(stage)
        self._memory, self._history = memory, history
        self._before = dict(self.start if unseeded is None else unseeded)  # As the last epoch left it.
        self.seeded = set(differences(self._before, self.start, was_read=False))
        self.changed: list[str] = []  # Since `start`.
        self.unrecorded: str | None = None  # The first change in this epoch that a mark cannot hold.
        self.has_carried = False  # Whether any look found that reading had left something for the next pass.
        self._scripts: set[str] = set()  # What the training script has been seen to change.
        self._noted = self.start
        self._changes: dict[str, tuple[int, float]] = {}  # How often after the first item, and last when.
        self._lock = threading.RLock()

    @property
    def is_empty(self) -> bool:
        return not self.start and (not self.stage.spec.opaque or isinstance(self.stage.pipe, OwnIteration))

    @property
    def moved(self) -> list[str]:
        """Those of its changes that a mark holds."""
        return [path for path in self.changed if self._is_recorded(path) and not self._is_overwritten(path)]

    def begin(self) -> None:
        """Take the stage as it is now for the epoch's start.

        What `set_epoch` or a mark has changed since the seeding is no trace of this epoch.
        """
        now = self._memory.snapshot(self.stage)
        for path in differences(self.start, now, was_read=False):
            self._before.pop(path, None)
            self._before |= {path: now[path]} if path in now else {}
        self.start, self.latest, self._noted = now, dict(now), dict(now)
        self._history.moved.update(filter(self._is_recorded, self.seeded))

    def look(self) -> None:
        if self._memory.stands_still:
            return
        with self._lock:
            self.latest, history = self._memory.snapshot(self.stage), self._history
            self.changed = self._without_first_use(differences(self.start, self.latest))
            lasting = [path for path in self.changed if not self._is_overwritten(path)]
            for path in lasting:
                if not (self._is_plain(path) or self._is_generator(path)):
                    history.mixed.update(_holders(path))
            for path in lasting:
                if self._is_recorded(path):
                    history.moved.add(path)
                else:
                    self.unrecorded = self.unrecorded or path
            self.has_carried |= bool(lasting) and not set(lasting).isdisjoint(self.carried())

    def note(self, count: float) -> None:
        """Remember at which of the stream's counts the last look found each change."""
        for path in differences(self._noted, self.latest):
            self._changes[path] = self._changes.get(path, (0, 0))[0] + (count > 1), count
        self._noted = self.latest

    def blame_script(self, *, only_new: bool) -> None:
        """Look again after the script has run. The stage did not make the changes that show now."""
        earlier, known = self.latest, set(self.changed if only_new else ())
        self.look()
        for path in set(differences(earlier, self.latest, was_read=False)) - known:
            fact = self._fact(path) or earlier[path]
            if fact.is_shared and not fact.is_variable:
                self._scripts.add(path)
                self._history.moved.discard(path)

    def carried(self) -> list[str]:
        """The paths at which the next epoch would find something else than this one did."""
        return [
            path
            for path in differences(self._before, self.latest)
            if not (self._is_seed(path) or self._is_overwritten(path) or path in self._scripts)
        ]

    @property
    def remembers(self) -> bool:
        """Whether the next epoch may depend on this one, or on what a mark has recorded of earlier ones."""
        is_seeded_only = all(map(self._is_seed, self._history.moved))
        return bool(self.has_carried or self.carried() or self.may_change_late or not is_seeded_only)

    def unrecorded_carried(self) -> str | None:
        """The name of something that it carries and that no mark holds."""
        return next((self.name(path) for path in self.carried() if not self._is_recorded(path)), None)

    def changed_after(self, count: int) -> dict[str, bool]:
        """What may have changed after so many items, apart from generators, and whether it keeps changing."""
        return {
            path: times > 1
            for path, (times, last) in self._changes.items()
            if last > count and (fact := self._fact(path)) and not (fact.is_generator or self.is_cache)
            if not (self._is_overwritten(path) or path in self._scripts or path in self._history.opened)
        }

    def values(self, *, at_start: bool) -> dict[str, int | float | bytes]:
        """Its recorded numbers and generators: all at the epoch's start, and later those that differ."""
        if at_start:
            paths = {*self._history.moved, *self.own_generators()}
            paths = {path for path in paths if not (path in self.seeded and self._is_generator(path))}
        else:
            self.look()
            paths = set(self.moved)
        facts = {path: self.latest[path] for path in sorted(paths) if self._is_recorded(path)}
        return {path: fact.summary.data if fact.is_generator else fact.value for path, fact in facts.items()}

    def load(self, values: Mapping[str, int | float | bytes]) -> None:
        facts = {"": Fact(None, self.stage.pipe), **self._memory.snapshot(self.stage)}
        for path, value in values.items():
            fact, (holder, _, name) = facts.get(path), path.rpartition(".")
            if isinstance(value, bytes):
                if fact and fact.is_generator:
                    rng.set_state(fact.value, value)
            elif fact and type(fact.value) in PLAIN_TYPES:
                fact.assign(value)
            elif not fact and holder in facts:
                Fact(None, None, facts[holder].value, name).assign(value)
            self._history.moved.add(path)

    @property
    def can_restart(self) -> bool:
        """Whether `restart` undoes all that this epoch has changed."""
        return all(map(self._can_reset, self.changed))

    def restart(self) -> None:
        """Give the generators and plain values those of the epoch's start, and empty a cache again."""
        self.look()
        for path in filter(self._can_reset, self.changed):
            old, new = self.start.get(path), self.latest.get(path)
            if old and new and old.is_generator and new.is_generator:
                rng.set_state(new.value, old.summary.data)
            elif old and type(old.value) in PLAIN_TYPES:
                (new or old).assign(old.value)
            elif new and not old and not self._is_overwritten(path):
                attributes_of(new.holder).pop(new.name, None)
        self.changed, self.unrecorded = [], None

    def undoing(self) -> Callable[[], None]:
        """A function that undoes a seek, which may fail because a `state_dict` has left something out.

        It holds a copy of the stage's small collections, which is what such a seek has mostly added to.
        """
        copies = {
            path: fact.value.copy()
            for path, fact in self.start.items()
            if isinstance(fact.value, list | dict | set | deque) and len(fact.value) <= _MOST_COPIED
        }

        def undo() -> None:
            self.look()
            for path in copies.keys() & self.changed:
                fact, contents = self.start[path], copies[path]
                fact.value.clear()
                (fact.value.update if isinstance(contents, dict | set) else fact.value.extend)(contents)
                if fact.holder is not None and (new := self.latest.get(path)) and new.value is not fact.value:
                    fact.assign(fact.value)
            self.restart()

        return undo

    def own_generators(self) -> dict[str, Fact]:
        """Those that go on into the next epoch. The script may draw from one that it shares, and keeps it."""
        return {
            path: fact
            for path, fact in self.start.items()
            if fact.is_generator and not (path in self.seeded or self._is_overwritten(path))
            if not (fact.is_shared and self._memory.has_company) or path in self._history.moved
        }

    def reseed(self) -> None:
        """Give each generator a state that follows from the one in which this epoch found it."""
        for path, fact in self.own_generators().items():
            if self._is_generator(path):
                rng.reseed(self.latest[path].value, f"after {zlib.crc32(fact.summary.data)}")

    @cached_property
    def is_cache(self) -> bool:
        return _is_cache(self.stage)

    @property
    def has_empty_cache(self) -> bool:
        """As the epoch began."""
        return self.is_cache and not self.start[".cache"].summary

    @property
    def is_within_scripts_reach(self) -> bool:
        return any(fact.is_shared and not fact.is_variable for fact in self.start.values())

    def shared_change(self) -> str | None:
        """The name of something that it has changed, and that other streams in this process see too."""
        for path in self.changed:
            fact = self._fact(path)
            if (
                fact
                and path not in self._scripts
                and (fact.is_shared or _is_in_two_streams(path, fact.value))
            ):
                return self.name(path)
        return None

    @property
    def may_change_late(self) -> bool:
        """Whether the rest of a pass could change something, though nothing has changed so far."""
        if is_upstream(cls := self.stage.pipe.__class__) or isinstance(self.stage.pipe, EpochAware):
            return bool(self.own_generators()) or self.has_empty_cache
        return bool(self.own_generators() or assigned_by_each_pass(cls).later)

    def places(self, paths: Iterable[str]) -> set[object]:
        """What another stage would have to hold to notice a change at those paths."""
        facts = filter(None, map(self._fact, paths))
        return {
            id(fact.value)
            if type(fact.value) not in PLAIN_TYPES
            else (id(fact.holder), fact.name)
            if fact.is_variable or isinstance(fact.holder, type)
            else id(fact.holder)
            for fact in facts
        }

    def name(self, path: str) -> str:
        return (self.stage.shown_name + path).replace(".__self__", "").replace("()", "")

    def _without_first_use(self, paths: list[str]) -> list[str]:
        """What has just been made, as a tokenizer or a file is on first use, joins the epoch's start."""
        rest: list[str] = []
        made: set[str] = set()
        for path in paths:
            fact, old = self.latest.get(path), self.start.get(path)
            is_part = not made.isdisjoint(_holders(path))
            if fact and (is_part or ((old is None or old.value is None) and self._may_be_opened(path, fact))):
                self.start[path] = self._before[path] = self._noted[path] = fact
                made.add(path)
                self._history.opened.add(path)
                self._history.mixed.update(_holders(path))
                # An array or a list may be the last item, which the stage would lack after a seek.
                if not is_part and is_data(fact.value):
                    self.unrecorded = self.unrecorded or path
            else:
                rest.append(path)
        return rest

    def _may_be_opened(self, path: str, fact: Fact) -> bool:
        # What a stage with an input has put in an attribute of its own may be a cache of the items.
        may_be_items = fact.holder is self.stage.pipe and self.stage.inputs and is_data(fact.value)
        is_value = type(fact.value) in PLAIN_TYPES or fact.is_generator
        return not (is_value or may_be_items or self._is_overwritten(path))

    def _fact(self, path: str) -> Fact | None:
        return self.latest.get(path) or self.start.get(path) or self._before.get(path)

    def _is_plain(self, path: str) -> bool:
        facts = filter(None, (self.start.get(path), self.latest.get(path)))
        return all(type(fact.value) in PLAIN_TYPES for fact in facts)

    def _is_generator(self, path: str) -> bool:
        """Whether there is one now, and a new process would have one of the same kind to put its state in."""
        old, new = self.start.get(path), self.latest.get(path)
        return bool(old and new and new.is_generator and type(old.value) is type(new.value))

    def _is_recorded(self, path: str) -> bool:
        old, new, history = self.start.get(path), self.latest.get(path), self._history
        if new is None or path in self._scripts or not history.opened.isdisjoint(_holders(path)):
            return False
        if new.is_generator:
            return self._is_generator(path)
        holder = path.rpartition(".")[0]
        has_place = type(old.value) in _NUMBERS if old else not holder or holder in self.start
        return has_place and type(new.value) in _NUMBERS and self._is_alone(path, new)

    def _is_alone(self, path: str, fact: Fact) -> bool:
        """Whether a plain value can be set by itself, without spoiling its object or the script's."""
        is_scripts = fact.is_shared and not fact.is_variable and self._memory.has_company
        return not is_scripts and (path in self.seeded or path.rpartition(".")[0] not in self._history.mixed)

    def _can_reset(self, path: str) -> bool:
        if self.is_cache or self._is_overwritten(path):
            return True
        if path in self._scripts or not self._history.opened.isdisjoint(_holders(path)):
            return False
        fact = self._fact(path)
        return self._is_generator(path) or bool(fact and self._is_plain(path) and self._is_alone(path, fact))

    def _is_seed(self, path: str) -> bool:
        fact = self.start.get(path)
        if fact is None or path not in self.seeded:
            return False
        return fact.is_generator or (type(fact.value) is int and abs(fact.value) > _LEAST_SEED)

    def _is_overwritten(self, path: str) -> bool:
        """Whether it is in an attribute that each pass begins by overwriting."""
        if self.stage.spec.function:  # Nothing iterates what a function holds.
            return False
        facts = filter(None, map(self._fact, (*_holders(path), path)))
        return any(fact.name in assigned_by_each_pass(fact.holder.__class__).first for fact in facts)


class SharedGenerator(NamedTuple):
    """A generator before a sharder, whose copies have to agree."""

    key: str
    across_workers: bool
    across_ranks: bool
    of_mixture: bool
    was_seeded: bool  # By a hook or a `set_seed`, for this epoch.
    digest: int


class Memory:
    """The watches of one stream. For each epoch, call `before_seeding`, `after_seeding` and `begin`."""

    def __init__(self, share: Collection[object], *, has_company: bool) -> None:
        """`has_company`: the script or other streams run in this process, and reach the same globals."""
        self.has_company = has_company
        self.watches: dict[Stage, Watch] = {}  # Of the stages that could remember something.
        self.stands_still = False  # Nothing has run since the last look.
        self.first_scalars: dict[int, dict[str, Any]] = {}  # Of each object with a state, before any epoch.
        self._share = share
        self._named: set[str] = set()
        self._ignored: set[int] = set()
        self._unseeded: dict[int, Snapshot] = {}
        self._histories: dict[int, _History] = defaultdict(_History)
        _memories.add(self)

    def before_seeding(self, graph: Graph) -> None:
        self._ignored = {*map(id, self._share), *rng.global_generators()}
        self._unseeded = {id(stage.pipe): self.snapshot(stage) for stage in graph.stages}

    def after_seeding(self, graph: Graph) -> None:
        self._graph, unseeded, self._unseeded = graph, self._unseeded, {}
        watches = (
            Watch(stage, self, unseeded.get(id(stage.pipe)), self._histories[stage.key])
            for stage in graph.stages
        )
        self.watches = {watch.stage: watch for watch in watches if not watch.is_empty}

    def begin(self) -> None:
        for watch in self.watches.values():
            watch.begin()

    @contextmanager
    def looked_at(self, count: float) -> Iterator[None]:
        """Look at every stage once, for a block in which none of them runs."""
        for watch in self.watches.values():
            watch.look()
            watch.note(count)
        self.stands_still = True
        try:
            yield
        finally:
            self.stands_still = False

    def is_news(self, name: str) -> bool:
        """True only the first time, so that one warning names each value."""
        is_new = name not in self._named
        self._named.add(name)
        return is_new

    def snapshot(self, stage: Stage) -> Snapshot:
        pipe, spec = stage.pipe, stage.spec
        if isinstance(pipe, OwnIteration) or (spec.syncs_ranks and not spec.opaque):  # Only plumbing.
            return {}
        roots = settings_of(pipe)
        roots.pop("reset", None)  # The executor puts its own there.
        if is_upstream(pipe.__class__):
            # Their numbers and collections are settings and data. What can change is what the user gave them.
            roots = {
                name: value
                for name, value in roots.items()
                if type(value) not in PLAIN_TYPES and name != "_rng" and not is_data(value)
            }
        elif isinstance(pipe, EpochAware):  # It starts each epoch afresh, except in what the user gave it.
            # A function that it holds is watched in the stage that calls it.
            roots = {name: each for name, each in roots.items() if not (name[0] == "_" or callable(each))}
        holds_more = spec.opaque or not all(map(is_stage, roots.values()))
        facts = snapshot_of(pipe, roots, self._ignored, constants=not self.has_company) if holds_more else {}
        if _is_cache(stage):
            cache = vars(pipe)["cache"]
            facts[".cache"] = Fact(len(cache or ()), cache, pipe, "cache")
        return facts

    def shared_generators(self, process: str) -> list[SharedGenerator]:
        return [
            SharedGenerator(
                f"{process} {number}",
                SHARDING_PRIORITIES.MULTIPROCESSING in groups,
                SHARDING_PRIORITIES.DISTRIBUTED in groups,
                watch.stage.spec.mixes_at_random,
                path in watch.seeded,
                zlib.crc32(watch.start[path].summary.data),
            )
            for number, (watch, path, groups) in enumerate(self._before_sharders())
        ]

    def reseed_shared(self, process: str, keys: Collection[str] | None, seed: str) -> None:
        """None for `keys` stands for all the mixtures that no hook seeds."""
        for number, (watch, path, _) in enumerate(self._before_sharders()):
            is_mixture = watch.stage.spec.mixes_at_random and path not in watch.seeded
            if is_mixture if keys is None else f"{process} {number}" in keys:
                rng.reseed(watch.start[path].value, f"{seed} {number}")
        self.begin()

    def _before_sharders(self) -> list[tuple[Watch, str, set[Any]]]:
        groups: dict[Stage, set[Any]] = {stage: set() for stage in self._graph.stages}
        for stage in reversed(self._graph.stages):
            if stage.spec.has_shard_groups:
                pipe: Any = stage.pipe
                obeyed = (key for key, (count, _) in pipe.groups.items() if count > 1)
                groups[stage] |= {key for key in obeyed if pipe.sharding_group_filter in (None, key)}
            for source in stage.inputs:
                groups[source] |= groups[stage]
        found = [
            (watch, path, groups[stage])
            for stage, watch in self.watches.items()
            for path, fact in watch.start.items()
            if groups[stage] and fact.is_generator
        ]
        return sorted(found, key=lambda each: not each[0].stage.spec.mixes_at_random)


def _is_in_two_streams(path: str, value: object) -> bool:
    """Streams in one process have one copy of each large array."""
    found = (watch.start.get(path) for memory in _memories for watch in memory.watches.values())
    return is_data(value) and sum(fact is not None and fact.value is value for fact in found) > 1


def _is_cache(stage: Stage) -> bool:
    return stage.spec.role in (Role.CACHE, Role.PASS) and "cache" in vars(stage.pipe)


def _holders(path: str) -> list[str]:
    """The paths of the objects that it lies in. The stage's own is empty."""
    return [path[: step.start()] for step in _STEP.finditer(path)]
