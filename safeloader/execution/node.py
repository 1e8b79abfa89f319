"""A node runs one stage. It can save where it is between two items, and start again from there.

The executor makes new nodes for each epoch. A subclass writes `items`, a generator that calls `start` first
and reads its inputs with `open`. If it holds nothing while it waits at a `yield`, that is all. Otherwise:

- `position` gives what it needs to go on in this pass, which `start` hands back after a `restore`;
- `keep` and `load` carry what outlives a pass, such as a generator;
- a node that holds items derives from `Buffered` or `Expanding` in buffered.py.

Whatever a node saves must be plain data, and never a sample.
"""

from __future__ import annotations

import contextlib
import math
import re
import reprlib
import weakref
from collections.abc import Generator, Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

from safeloader.errors import SafeLoaderError
from safeloader.plan.callables import name_of_callable
from safeloader.plan.model import Stage
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.iteration import THROWN_BY, begin_pass

if TYPE_CHECKING:
    from safeloader.execution.executor import Executor
    from safeloader.execution.skips import Gap
    from safeloader.execution.state.declared import Declared

# A status, the position, what is kept, and the same for each input. Unless the status is OPEN, the third
# part has what this node and all before it keep, by their keys.
Saved = tuple[int, Any, Any, list[Any]]
UNOPENED, OPEN, ENDED = range(3)
SKIPPING_HINT = (
    "The loader's max_skipped=n leaves out samples on which a map, a filter or a file's reader fails."
)


class CannotSeek(Exception):
    """A position cannot be saved or reached. The message names the stage, and says why."""


class Busy(CannotSeek):
    """A position cannot be saved just now."""


class EpochAware:
    """A stage of ours on which the executor calls `set_epoch` before each epoch."""

    def set_epoch(self, epoch: int) -> None:
        raise NotImplementedError


class Node:
    """Runs one stage of a plan, without torch's wrapper."""

    # What changes with each item is in a slot, which Python reaches several times faster.
    __slots__ = ("__dict__", "__weakref__", "origin")

    # Whether `origin` is this node's own. It then has to be up to date at each `yield`.
    sets_origin: ClassVar[bool] = False
    # Where the last item came from: None, or parts such as (path, "line", 7), which are joined for display.
    origin: Any

    opens_inputs: ClassVar[bool] = True  # False if the stage's own code calls `iter()` on them.
    is_required: ClassVar[bool] = False  # The stage's own code will not do, even under `optimize=False`.
    declares_all: ClassVar[bool] = False  # `keep` covers whatever the stage's attributes remember.

    def __init__(self, stage: Stage, inputs: list[Node], executor: Executor) -> None:
        self.stage = stage
        self.pipe: Any = stage.pipe
        self.inputs = inputs
        self.executor = executor
        self.readers: list[Node] = []
        self.key = stage.index
        with contextlib.suppress(AttributeError):  # Some subclasses compute it.
            self.origin = None
        self.seeks = False  # Whether a position is ever asked of it.
        self.declared: Declared | None = None  # The user's object that has `state_dict`.
        self.calls = 0  # The input items of this epoch, counted where skips may have to be recorded.
        self.pass_number = -1
        self._used = False  # It has been started in the current pass of its reader.
        self._pending: Saved | None = None
        self._generator: weakref.ref[Any] | None = None

    @classmethod
    def reads(cls, stage: Stage) -> bool:
        """Whether the stage has the inputs that this form expects. Some stages also take a plain list."""
        source = stage.inputs[0].pipe if len(stage.inputs) == 1 else None
        return isinstance(source, IterDataPipe) and any(each is source for each in vars(stage.pipe).values())

    @classmethod
    def fits(cls, pipe: Any) -> bool:
        """False for settings that this form does not cover. The stage then runs its own code."""
        return True

    @staticmethod
    def examples() -> list[Any]:
        """Small pipelines that end in this stage. The form is used only if it gives what torch gives."""
        return []

    def items(self) -> Generator[Any, Any, None]:
        raise NotImplementedError

    def position(self) -> Any:
        """Anything but None."""
        return True

    def counted(self) -> tuple[tuple[Any, Any], ...]:
        """How far it has read, as keys and counts. A key has the same count in every run that has it."""
        return ()

    def keep(self) -> Any:
        """What outlives a pass, or None."""
        return None

    def load(self, kept: Any) -> None:
        raise NotImplementedError

    def all_kept(self) -> Any:
        seeds = self.executor.reshuffles.keep(self.stage) if self.stage.spec.self_seeding else None
        kept = self.keep(), seeds, self.declared and self.declared.dump(), self.calls or None
        return kept if any(part is not None for part in kept) else None

    def load_all(self, kept: Any) -> None:
        own, seeds, declared, calls = kept
        self.calls = calls or 0
        if own is not None:
            self.load(own)
        if seeds is not None:
            self.executor.reshuffles.load(self.stage, seeds)
        if declared is not None and self.declared:
            self.declared.load(declared, idle=self._pending is None or self._pending[0] != OPEN)

    def evidence(self) -> Any:
        """What a resume must find unchanged outside the pipeline, such as a list of files; or None."""
        return None

    def check(self, evidence: Any) -> None:
        """Raise a StateError unless `evidence` still holds. It is called before the pass starts."""

    def input_skipped(self, gap: Gap) -> bool:
        """Hear that a stage before this one left an item out. True keeps the news from later stages."""
        return False

    def open(self) -> Iterator[Any]:
        """An iterator over a new pass or, after a `restore`, over the rest of the saved one."""
        self._generator, self._used = None, False
        if self._pending and self._pending[0] == ENDED:
            self._pending, self._used = None, True
            return iter(())
        generator = self.items()
        # Weak, so that a pass that its reader drops is closed at once, with its files.
        self._generator = weakref.ref(generator)
        return generator

    def open_input(self) -> Iterator[Any]:
        """For a form that `is_required`, whose input runs as torch wrote it under `optimize=False`."""
        return self.inputs[0].open() if self.executor.optimizes else iter(self.inputs[0].pipe)

    def start(self) -> Any:
        """Returns the position to go on from, or None for a new pass, before which the stage is reset."""
        saved, self._pending, self._used = self._pending, None, True
        if saved:
            return saved[1]
        for node in self.inputs:
            node.forget_pass()
        self.reset()
        return None

    def reset(self) -> None:
        self.pass_number = begin_pass(self.pipe)

    def discard(self, items: Iterator[Any], count: float) -> int:
        """Read up to `count` items that a resume does not deliver. Returns how many there were."""
        done, report = 0, self.executor.on_progress
        for done, _ in enumerate(islice(items, None if count == math.inf else int(count)), 1):
            if done < 64 or not done % 16:
                report(done, count)
        return done

    def forget_pass(self) -> None:
        self._pending, self._used = None, False

    @property
    def is_suspended(self) -> bool:
        generator = self._generator() if self._generator else None
        return self._used and generator is not None and generator.gi_frame is not None

    def save(self) -> Saved:
        if self._pending:
            return self._pending
        return self.save_open() if self.is_suspended else self.save_idle(ENDED if self._used else UNOPENED)

    def save_open(self) -> Saved:
        return OPEN, self.position(), self.all_kept(), [node.save() for node in self.inputs]

    def save_idle(self, status: int) -> Saved:
        return status, None, self.executor.kept_by(self), []

    def restore(self, saved: Saved) -> None:
        status, position, kept, inputs = saved
        self._pending, self._used = None if status == UNOPENED else saved, False
        if status != OPEN:
            self.executor.load_kept(kept)
            return
        for node, its_own in zip(self.inputs, inputs, strict=True):
            node.restore(its_own)
        self.reset_for(position)
        if kept is not None:
            self.load_all(kept)

    def reset_for(self, position: Any) -> None:
        """Reset the stage as it was reset for the pass that `position` is in."""
        self.reset()

    @cached_property
    def label(self) -> str:
        attribute = self.stage.spec.function
        if "shown_as" in vars(self.pipe):
            return str(self.pipe.shown_as)
        if attribute is None or self.stage.spec.opaque:
            return self.stage.name
        return f"{self.stage.name}({name_of_callable(vars(self.pipe)[attribute])})"

    @cached_property
    def origin_source(self) -> Node | None:
        """The node whose `origin` says where this node's last item came from."""
        node = self
        while not node.sets_origin and len(node.inputs) == 1 and node.follows_origin:
            node = node.inputs[0]
        return node if node.sets_origin else None

    @property
    def follows_origin(self) -> bool:
        """Whether each item comes from the item that this node read last."""
        return True

    def origin_of(self, item: Any) -> str:
        """Where `item`, which this node has just read, came from; or else the best hint that there is."""
        source = self.origin_source if self.sets_origin else self.inputs and self.inputs[0].origin_source
        if source and source.origin:
            return describe_origin(source.origin)
        files = [
            describe_origin(node.origin)
            for node in self.executor.nodes_before(self)
            if node.origin and node.stage.spec.opens_streams
        ]
        hints = [f"the item {_VIEW.repr(item)}"] if item is not NO_ITEM else []
        return ", ".join([*hints, *(f"while reading {each}" for each in dict.fromkeys(files[-4:]))])

    def blame(self, error: BaseException, item: Any, origin: str | None = None) -> None:
        """Name this stage and the sample in `error`, unless an earlier stage has. The type stays."""
        texts = (*error.args[:1], getattr(error, "strerror", None), *getattr(error, "__notes__", ()))
        if any(isinstance(text, str) and THROWN_BY in text for text in texts):
            return
        origin = self.origin_of(item) if origin is None else origin
        text = f"{THROWN_BY} {type(self.pipe).__name__}: the stage {self.label}{origin and ', at '}{origin}"
        if not (self.executor.options.max_skipped or isinstance(error, SafeLoaderError)):
            text += f"\n{SKIPPING_HINT}"
        if isinstance(error, OSError) and isinstance(error.strerror, str):
            error.strerror += f" ({text})"
        elif not error.args or isinstance(error.args[0], str):
            error.args = (f"{error.args[0] if error.args else ''}\n{text}", *error.args[1:])
        if THROWN_BY not in str(error):  # Its class makes the message by itself.
            vars(error).setdefault("__notes__", []).append(text)


NO_ITEM = object()
_VIEW = reprlib.Repr()
_VIEW.maxstring = _VIEW.maxother = 100
_VIEW.maxlevel = 2


def describe_origin(origin: Any) -> str:
    """The path of a member is normalised, which takes a slash from the URL at its start."""
    text = " ".join(map(str, origin)) if type(origin) is tuple else str(origin)
    return re.sub(r"^(\w{2,}):/(?!/)", r"\1://", text) if ":/" in text else text
