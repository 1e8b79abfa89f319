"""A node runs one stage. It can save where it is between two items, and start again from there.

The executor makes new nodes for each epoch. A subclass writes `items`, a generator that calls `start` first
and reads its inputs with `open`. If it holds nothing while it waits at a `yield`, that is all. Otherwise:

- `position` gives what it needs to go on in this pass, which `start` hands back after a `restore`;
- `keep` and `load` save what the next pass needs too, such as a generator;
- a node that holds items derives from `Buffered` or `Expanding` in buffered.py.

Whatever a node saves must be plain data, and never a sample. docs/state-format.md lists all of it.
"""

from __future__ import annotations

import contextlib
import math
import re
import reprlib
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Protocol

from safeloader import rng
from safeloader.engine.reshuffles import Reshuffles, ThreadSeeds
from safeloader.errors import SafeLoaderError, warn_user
from safeloader.graph.callables import name_of_callable
from safeloader.graph.model import Graph, Stage
from safeloader.options import Options
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.files import cache_parts
from safeloader.upstream.stages import THROWN_BY, begin_pass

Record = dict[str, Any]  # Where a stage and those before it are.
State = dict[str, Any]  # What one stage has besides its position.
Counted = tuple[tuple[Any, Any], ...]  # Pairs of a key and a count.
UNOPENED, OPEN, ENDED = "unopened", "open", "ended"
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


class Gap(NamedTuple):
    """What later stages hear of a skip."""

    node: Node
    item: Any
    origin: str
    recorded_origin: str  # As the run that first skipped it saw it.


class SkipPolicy(Protocol):
    """What nodes use of `skips.Skips`."""

    met_mended: bool

    @property
    def are_possible(self) -> bool: ...
    def mention(self, name: str) -> bool: ...
    def calling(self, node: Node, function: Callable[[Any], Any]) -> Callable[[Any], Any]: ...
    def expanding(self, node: Any, item: Any, expand: Callable[[], Iterable[Any]]) -> Iterator[Any]: ...
    def pass_on(self, node: Node, skip: Any, error: Exception) -> None: ...


class Context:
    """What the nodes of one epoch share, and what they ask of the executor that made them."""

    skips: SkipPolicy
    optimizes: bool

    def __init__(self, graph: Graph, options: Options, reshuffles: Reshuffles, peers: Any) -> None:
        self.graph, self.options, self.reshuffles, self.peers = graph, options, reshuffles, peers
        self.has_drawn = False  # From a global generator, in this epoch.
        self.is_seeking = self.wants_checkpoints = False
        self.wants_mark = False  # A node has passed data that a resume should not read again.
        self.reads_ahead = True  # False while the stream is taken to an exact item, which threads would pass.
        self.draws_from_script = False  # In the epoch that is being resumed.
        self.slow_because: str | None = None  # Why the last position that was saved has to be replayed.
        self.warn: Callable[[str], object] = warn_user
        self.on_progress: Callable[[int, float], object] = lambda done, total: None
        self.on_file: Callable[[Any], object] = lambda file: None
        self.on_sampled: Callable[[Any], object] = lambda sampled: None
        self.on_other_samples: Callable[[str], object] = lambda cause: None
        self._has_threads = any(stage.spec.reads_in_thread for stage in graph.stages)
        self._before: dict[Node, list[Node]] = {}

    @cached_property
    def first_draws(self) -> rng.SavedStates:
        """The global generators as the epoch began. A stream sets this before its first item."""
        return rng.saved_states()

    @cached_property
    def thread_seeds(self) -> ThreadSeeds:
        return ThreadSeeds(self.graph, self.reshuffles)

    @cached_property
    def has_disk_cache(self) -> bool:
        return any(cache_parts(stage.pipe) for stage in self.graph.stages)

    @cached_property
    def sources(self) -> int:
        return sum(not stage.inputs for stage in self.graph.stages)

    def drawn(self) -> rng.SavedStates:
        """The global generators that have moved in this epoch."""
        moved = rng.changed_states(rng.saved_states(), self.first_draws)
        self.has_drawn |= bool(moved)
        return moved

    def nodes_before(self, node: Node) -> list[Node]:
        """Each comes after its inputs."""
        if node not in self._before:
            found: dict[Node, None] = {}
            pending = list(node.inputs)
            while pending:
                if (each := pending.pop()) not in found:
                    found[each] = None
                    pending += each.inputs
            # A stage's inner node is found after those that wrap it.
            order = {each: (each.stage.index, -place) for place, each in enumerate(found)}
            self._before[node] = sorted(found, key=order.__getitem__)
        return self._before[node]

    def threads_before(self, node: Node) -> list[Any]:
        """The nodes that have a thread of ours, nearest first. `node` itself may be among them."""
        nodes = (node, *reversed(self.nodes_before(node))) if self._has_threads else ()
        return [each for each in nodes if each.has_thread]

    @contextlib.contextmanager
    def threads_paused(self, node: Node) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for thread in self.threads_before(node):
                stack.enter_context(thread.paused())
            yield

    def on_release(self, undo: Callable[[], object]) -> None:
        """Have `undo` called when the epoch is left."""
        raise NotImplementedError

    def inner_node(self, stage: Stage) -> Node:
        """The one that runs the stage, under any that samples or replays it."""
        raise NotImplementedError

    def inner(self, graph: Graph, forms: Mapping[Stage, type[Node]]) -> Any:
        """An executor for stages that one node runs as a whole. None of them seeks or skips."""
        raise NotImplementedError

    def state_of(self, node: Node) -> State:
        """The node's own state, with what the user's code in its stage declares or has recorded."""
        raise NotImplementedError

    def load_state(self, node: Node, state: State, *, is_idle: bool) -> None:
        raise NotImplementedError

    def states_up_to(self, node: Node) -> dict[int, State]:
        """Those of `node` and all before it, by their keys, while none of them is in a pass."""
        raise NotImplementedError

    def load_states(self, states: Mapping[int, State]) -> None:
        raise NotImplementedError

    def change_in(self, stage: Stage) -> str | None:
        """Why the stage's position is not enough to go on from, if its user's code remembers something."""
        raise NotImplementedError

    def remembers(self, stage: Stage) -> bool:
        """Whether a call of the stage's function may depend on the earlier ones."""
        raise NotImplementedError

    def may_carry(self, stages: Iterable[Stage]) -> bool:
        """Whether it matters to a later pass how far these stages have been read."""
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
    has_thread: ClassVar[bool] = False

    def __init__(self, stage: Stage, inputs: list[Node], executor: Context) -> None:
        self.stage = stage
        self.pipe: Any = stage.pipe
        self.inputs = inputs
        self.executor = executor
        self.readers: list[Node] = []
        self.key = stage.key
        with contextlib.suppress(AttributeError):  # Some subclasses compute it.
            self.origin = None
        self.seeks = False  # Whether a position is ever asked of it.
        self.calls = 0  # The input items of this epoch, counted where skips may have to be recorded.
        self.pass_number = -1
        self._used = False  # It has been started in the current pass of its reader.
        self._pending: Record | None = None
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

    def counted(self) -> Counted:
        """How far it has read, as keys and counts. A key has the same count in every run that has it."""
        return ()

    def keep(self) -> Any:
        """State that the next pass needs, such as a random generator. None if there is none."""
        return None

    def load(self, kept: Any) -> None:
        raise NotImplementedError

    def state(self) -> State:
        seeds = self.executor.reshuffles.keep(self.stage) if self.stage.spec.self_seeding else None
        state = {"own": self.keep(), "seeds": seeds, "calls": self.calls or None}
        return {name: value for name, value in state.items() if value is not None}

    def set_state(self, state: State) -> None:
        self.calls = state.get("calls", 0)
        if "own" in state:
            self.load(state["own"])
        if "seeds" in state:
            self.executor.reshuffles.load(self.stage, state["seeds"])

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
        if self._pending and self._pending["status"] == ENDED:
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
            return saved["position"]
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

    def save(self) -> Record:
        if self._pending:
            return self._pending
        return self.save_open() if self.is_suspended else self.save_idle(ENDED if self._used else UNOPENED)

    def save_open(self) -> Record:
        return self.record(
            self.position(), self.executor.state_of(self), [node.save() for node in self.inputs]
        )

    def save_idle(self, status: str) -> Record:
        return {"stage": self.key, "status": status, "states": self.executor.states_up_to(self)}

    def record(self, position: Any, state: State, inputs: list[Record]) -> Record:
        return {"stage": self.key, "status": OPEN, "position": position, "state": state, "inputs": inputs}

    def restore(self, saved: Record) -> None:
        self._pending, self._used = None if saved["status"] == UNOPENED else saved, False
        if saved["status"] != OPEN:
            self.executor.load_states(saved["states"])
            return
        if saved.get("replayed") and self.executor.inner_node(self.stage) is self:
            raise CannotSeek(f"{self.label} had no position of its own when the state was saved")
        by_key = {node.key: node for node in self.inputs}  # An input that is new starts from its beginning.
        for place, record in enumerate(saved["inputs"]):
            (self.inputs[place] if record["stage"] is None else by_key[record["stage"]]).restore(record)
        self.reset_for(saved["position"])
        self.executor.load_state(self, saved["state"], is_idle=False)

    def reset_for(self, position: Any) -> None:
        """Reset the stage as it was reset for the pass that `position` is in."""
        self.reset()

    @cached_property
    def label(self) -> str:
        attribute = self.stage.spec.function
        if attribute is None or self.stage.spec.opaque or "shown_as" in vars(self.pipe):
            return self.stage.shown_name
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


class Wrapper(Node):
    """Stands after the node that runs a stage. Both have one record, to whose state it adds its own."""

    def reset(self) -> None:
        """The inner node resets the stage."""

    def save_open(self) -> Record:
        record = self.inputs[0].save()
        if record["status"] != OPEN:
            return self.save_idle(record["status"])
        return record | {"state": record["state"] | self.state()}

    def restore(self, saved: Record) -> None:
        if saved["status"] != OPEN:
            super().restore(saved)
            return
        self._pending, self._used = saved, False
        self.set_state(saved["state"])  # The inner node may need it to make its current items again.
        self.inputs[0].restore(saved)
        self.set_state(saved["state"])


NO_ITEM = object()
_VIEW = reprlib.Repr()
_VIEW.maxstring = _VIEW.maxother = 100
_VIEW.maxlevel = 2


def describe_origin(origin: Any) -> str:
    """The path of a member is normalised, which takes a slash from the URL at its start."""
    text = " ".join(map(str, origin)) if type(origin) is tuple else str(origin)
    return re.sub(r"^(\w{2,}):/(?!/)", r"\1://", text) if ":/" in text else text
