"""Nodes that hold items between two yields. They save an earlier checkpoint, and read those items again.

Reading again runs only the stages before the node. So it gives the same random draws only if no other stage
drew in between. That holds if the reading draws nothing, or leaves each generator as the saved run had it.
"""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice, repeat
from operator import length_hint
from time import monotonic
from typing import Any, ClassVar, NamedTuple

from safeloader import rng
from safeloader.engine.node import OPEN, UNOPENED, CannotSeek, Counted, Node, Record, State, Wrapper
from safeloader.rng import SharedGenerators

_CHECKPOINT_COST_FACTOR = 100
_LEAST_COST = 0.001  # A quick one costs more than the clock shows, because it cools the CPU's caches.
_EARLY_CHECKPOINTS = 32  # Input items that may get one whatever the time, so that a short epoch has some too.


class Checkpoint(NamedTuple):
    taken: int  # Items that the node had read in this pass.
    memo: Any
    state: State
    inputs: list[Record]
    generators: rng.SavedStates  # Those that had been drawn from in this epoch.


class Resumption(NamedTuple):
    """What `start` gives a `Buffered` node. Its inputs are where they were at the checkpoint."""

    taken: int  # At the checkpoint.
    memo: Any  # At the checkpoint.
    progress: Any  # When it was saved.


class Buffered(Node):
    """`items` counts what it reads in `taken`, and calls `checkpoint` before it reads anything in a new pass.

    After a restore it catches up with the saved `progress`, and yields `discards` items that nobody gets.
    """

    __slots__ = ("taken",)

    spacing = 1  # The least number of items between two checkpoints that `save` makes.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.taken = 0
        self._history: deque[Checkpoint] = deque()
        self._problem: str | None = None
        self._primed: Iterator[Any] | None = None
        self._generators: rng.SavedStates = {}  # As the reading that is being repeated began.

    def oldest(self) -> int:
        """How many items it had read before the oldest one that it still holds."""
        raise NotImplementedError

    def counted(self) -> Counted:
        return ((self.key, self.taken),)

    def memo(self) -> Any:
        """Its own state for a checkpoint, without the items that it holds."""

    def progress(self) -> Any:
        """How far it has to go on from a checkpoint."""
        return self.taken

    def discards(self, resumption: Resumption) -> int:
        return 1

    def start(self) -> Resumption | None:
        position = super().start()
        if position is None:
            self.taken = 0
            self._history.clear()
            return None
        self.taken = position["read"]
        return Resumption(position["read"], position["memo"], position["progress"])

    def checkpoint(self, memo: Any = None) -> None:
        if not self.seeks:
            return
        try:
            with self.executor.threads_paused(self):
                inputs = [node.save() for node in self.inputs]
                state = self.executor.state_of(self)
                self._history.append(Checkpoint(self.taken, memo, state, inputs, self.executor.drawn()))
        except (CannotSeek, RecursionError) as problem:
            self._problem = str(problem)

    def save_open(self) -> Record:
        history, oldest = self._history, self.oldest()
        if self.spacing and (not history or self.taken >= history[-1].taken + self.spacing):
            self.checkpoint(self.memo())
        while len(history) > 1 and history[1].taken <= oldest:
            history.popleft()
        if not history or history[0].taken > oldest:
            raise CannotSeek(self._problem or f"{self.label} has no checkpoint yet")
        base = history[0]
        position = {
            "read": base.taken,
            "memo": base.memo,
            "generators": base.generators,
            "progress": self.progress(),
            "generators_after": rng.checksums(rng.saved_states()),
            "threads": {thread.key: thread.taken for thread in self.executor.threads_before(self)},
        }
        return self.record(position, base.state, base.inputs)

    def restore(self, saved: Record) -> None:
        super().restore(saved)
        if saved["status"] != OPEN:
            return
        position = saved["position"]
        taken, memo, generators = position["read"], position["memo"], position["generators"]
        self._history = deque([Checkpoint(taken, memo, saved["state"], saved["inputs"], generators)])
        self._generators = self.executor.first_draws | generators
        rng.load_states(self._generators)
        self._primed, items = None, self.open()
        count = self.discards(Resumption(taken, memo, position["progress"]))
        if self.discard(items, count) < count:
            raise CannotSeek(f"{self.label} has fewer items than it had")
        threads, counts = self.executor.threads_before(self), position["threads"]
        for place, thread in enumerate(threads if self.executor.reads_ahead else ()):
            thread.read_up_to(counts.get(thread.key, 0) if isinstance(counts, dict) else counts[place])
        self.check_draws(position["generators_after"])
        self._primed = items

    def check_draws(self, digests: dict[str, int]) -> None:
        now = rng.saved_states()
        for name, digest in rng.checksums(rng.changed_states(now, self._generators)).items():
            if digest != digests.get(name):
                raise CannotSeek(
                    f"the global generator of {name} is drawn from both before {self.label} and elsewhere. "
                    f"Move the random functions to one side of {self.label}"
                )
        self._generators = now

    def open(self) -> Iterator[Any]:
        primed, self._primed = self._primed, None
        return primed or super().open()

    def forget_pass(self) -> None:
        super().forget_pass()
        self._primed = None


class Expanding(Buffered):
    """Makes any number of items of each item that it reads. A subclass writes `expand`.

    Errors get their origin here, and `max_skipped` leaves out the rest of the item that failed.
    """

    __slots__ = ("given",)

    runs_users_code: ClassVar[bool] = False  # Then a resume may not leave out a call that drew numbers.
    spacing = 0  # Its checkpoints are made between two input items.
    # An early input item that gave this many is followed by one, so that a resume does not open it again.
    worth_a_checkpoint: ClassVar[float] = math.inf

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.given = 0  # Items made of the current input item.
        self.generators: SharedGenerators | None = None  # For its calls, if a sharder comes later.
        self._due = 0.0
        self._remembers = False  # In the run that is being resumed.
        self._after_call: dict[str, int] | None = None  # If the current item follows a checkpoint.

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        """The items that `item` gives. With an `offset`, only those after it. `given` is then set already."""
        raise NotImplementedError

    def offset(self) -> Any:
        """Where `expand` can go on without making the earlier items again, or None."""

    def pass_over(self, item: Any) -> None:
        """Release an item that a resume does not need to expand."""

    def read(self) -> Iterator[Any]:
        return self.open_input()

    @property
    def follows_checkpoint(self) -> bool:
        return self._after_call is not None or not self.is_suspended

    def oldest(self) -> int:
        return self.taken - 1

    def progress(self) -> Any:
        return self.taken, self.given, self.offset(), self._after_call

    def save_open(self) -> Record:
        record = super().save_open()
        record["position"]["remembers"] = self.runs_users_code and self.executor.remembers(self.stage)
        return record

    def restore(self, saved: Record) -> None:
        if saved["status"] == OPEN:
            self._remembers = saved["position"].get("remembers") or "declared" in saved["state"]
        super().restore(saved)

    def items(self) -> Generator[Any, Any, None]:
        resumption, executor = self.start(), self.executor
        self._due = 0.0 if self.seeks else float("inf")
        source = self.read()
        if resumption:
            rest = self._catch_up(source, resumption)
            yield None
            yield from rest
        while True:
            is_early = self.taken < _EARLY_CHECKPOINTS and self.given >= self.worth_a_checkpoint
            fresh = monotonic() > self._due or ((is_early or executor.wants_checkpoints) and self.seeks)
            if fresh:
                self._checkpoint_now()
            for item in source:  # noqa: B007 (takes one item)
                break
            else:
                return
            self.taken += 1
            self.given = 0
            outputs = self._outputs(item, None)
            may_have_drawn = executor.has_drawn or self.taken == 1
            self._after_call = rng.checksums(rng.saved_states()) if fresh and may_have_drawn else None
            try:
                for self.given, output in enumerate(outputs, 1):
                    yield output
            except Exception as error:
                self.blame(error, item)
                raise

    def _checkpoint_now(self) -> None:
        started = monotonic()
        self._history.clear()
        self.checkpoint()
        now = monotonic()
        self._due = now + _CHECKPOINT_COST_FACTOR * max(now - started, _LEAST_COST)

    def _outputs(self, item: Any, offset: Any) -> Iterator[Any]:
        self.calls += 1
        if self.executor.skips.are_possible:
            return self.executor.skips.expanding(self, item, partial(self._expand, item, offset))
        try:
            return iter(self._expand(item, offset))
        except Exception as error:
            self.blame(error, item)
            raise

    def _expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if not (self.generators and self.generators.is_needed):
            return self.expand(item, offset)
        self.generators.begin_item(self.taken)
        return self.generators.inside(self.generators.call(lambda: iter(self.expand(item, offset))))

    def _catch_up(self, source: Iterator[Any], resumption: Resumption) -> Iterator[Any]:
        taken, given, offset, after_call = resumption.progress
        repeats_calls = self.runs_users_code and (self._remembers or self.executor.has_drawn)
        for self.taken, item in enumerate(islice(source, taken - self.taken), self.taken + 1):
            self.given = 0
            if self.taken == taken:
                break
            if repeats_calls:
                deque(self._counted(self._outputs(item, None), item), maxlen=0)
            else:
                self.calls += 1
                self.pass_over(item)
        else:
            raise CannotSeek(f"{self.label} has fewer items to read than it had")
        self.given = 0 if offset is None else given
        outputs = self._counted(self._outputs(item, offset), item)
        if after_call:
            self.check_draws(after_call)
        self._after_call = after_call
        self.discard(outputs, given - self.given)
        if self.given < given:
            raise CannotSeek(f"{self.label} makes fewer items of {self.origin_of(item)} than it did")
        return outputs

    def _counted(self, outputs: Iterator[Any], item: Any) -> Iterator[Any]:
        try:
            for self.given, output in enumerate(outputs, self.given + 1):
                yield output
        except Exception as error:
            self.blame(error, item)
            raise


class Replaying(Wrapper, Buffered):
    """Stands after a stage whose position may be unknown, and reaches it by reading that stage again.

    As long as the stage is not opaque and its functions remember nothing, its own position is saved.
    """

    spacing = 0

    def __init__(self, inner: Node, reason: str | None) -> None:
        """`reason` says why the stage can never seek."""
        super().__init__(inner.stage, [inner], inner.executor)
        self.reason = reason
        self._is_counted = True  # False after a seek to a record that has no count.
        self._begun = self._ended = 0  # Passes in this epoch.

    @property
    def taken(self) -> int:
        return sys.maxsize - length_hint(self._countdown)

    @taken.setter
    def taken(self, count: int) -> None:
        self._countdown = repeat(True, sys.maxsize - count)

    def open(self) -> Iterator[Any]:
        """It follows most functions, so no line of Python runs here for an item."""
        return super().open() if self._primed else chain.from_iterable(super().open())

    def oldest(self) -> int:
        return 0

    def progress(self) -> Any:
        return self.taken, self._begun, self._ended

    def discards(self, resumption: Resumption) -> int:
        return int(resumption.progress[0])

    def state(self) -> State:
        return {"passes": (self._begun, self._ended)} if self._begun else {}

    def set_state(self, state: State) -> None:
        self._begun, self._ended = state.get("passes", (0, 0))

    def items(self) -> Generator[Any, Any, None]:
        """Yields the whole pass as one iterator, which `open` unpacks."""
        inner, saved = self.inputs[0], self._pending
        if saved and not saved.get("replayed"):
            Node.start(self)
        elif resumption := self.start():
            for _ in range(resumption.progress[1] - self._begun - 1):
                self.discard(inner.open(), math.inf)
            _, self._begun, self._ended = resumption.progress
        else:
            self.checkpoint()
            self._begun += 1
        yield compress(inner.open(), self._countdown)
        self._ended += 1

    def save_open(self) -> Record:
        reason = self.reason or self.executor.change_in(self.stage)
        if reason is None:
            return super().save_open() | ({"given": self.taken} if self._is_counted else {})
        if not self._history:  # An earlier pass has left something, so the epoch's passes are all read again.
            if self._ended < self._begun - 1 or not self._is_counted:
                raise CannotSeek(reason)
            unopened = {"stage": self.key, "status": UNOPENED, "states": {}}
            self._history.append(Checkpoint(0, None, {}, [unopened], {}))
        self.executor.slow_because = reason
        return Buffered.save_open(self) | {"replayed": True}

    def restore(self, saved: Record) -> None:
        if saved["status"] != OPEN or saved.get("replayed"):
            Buffered.restore(self, saved)
        elif self.reason:
            raise CannotSeek(self.reason)
        else:
            super().restore(saved)
            self.taken, self._is_counted = saved.get("given", 0), "given" in saved
