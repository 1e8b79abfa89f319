"""Tell the loader where items came from: each sample under `track_origins`, and the counts of a `mix`.

Nodes that read files or look up indices know their last item's origin, for error messages. This module
follows those origins through the other nodes, from the outside, so they do no work when it is off. An origin
is None, a text, a tuple of words, or a list of origins.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from safeloader.engine.node import Node, describe_origin
from safeloader.engine.nodes.control import Join, Mux, Zip
from safeloader.engine.nodes.maps import Batch
from safeloader.engine.nodes.sources import Wrapped
from safeloader.graph.spec import Role

if TYPE_CHECKING:
    from safeloader.engine.executor import Executor

Getter = Callable[[], Any]  # Gives the origin of a node's last item.
Counts = dict[tuple[int, str], tuple[int, float, int]]  # Items, size and passes, by a mix's key and a name.
Mixed = tuple[int, Counts]  # A stream's count, and those that its last item changed.


class SourceLog:
    """One stream's counts. It has read ahead, so the later ones wait until their items are delivered."""

    def __init__(self) -> None:
        self._later: deque[Mixed] = deque()
        self._counts: Counts = {}
        self._lock = threading.Lock()  # A prefetching thread may take in the stream's news.

    def extend(self, news: Iterable[Mixed]) -> None:
        self._later.extend(news)

    def advance(self, delivered: float) -> None:
        with self._lock:
            while self._later and self._later[0][0] <= delivered:
                self._counts |= self._later.popleft()[1]

    def at(self, delivered: float) -> Counts:
        self.advance(delivered)
        return self._counts.copy()


class Tracked(NamedTuple):
    """An item on its way to the user, which is unwrapped just before it is delivered."""

    item: Any
    origins: list[str]


class Unwrapper:
    """Gives the item of a `Tracked`, and keeps its origins."""

    def __init__(self) -> None:
        self.origins: list[str] = []

    def __call__(self, item: Any) -> Any:
        item, self.origins = (
            item if type(item) is Tracked else (item, ["unknown: hidden by the reading service"])
        )
        return item


def track(executor: Executor) -> Callable[[Any], Tracked]:
    """Call it before any node is opened. The result wraps the item that the output has just given."""
    getters: list[Getter] = []
    for stage in executor.graph.stages:
        getters.append(_getter_of(executor.inner_node(stage), [getters[each.index] for each in stage.inputs]))
    last = getters[-1] if executor.optimizes else lambda: "unknown while torch's profiler runs"
    return lambda item: Tracked(item, list(_texts(last())))


def _texts(origin: Any) -> Iterator[str]:
    if isinstance(origin, list):
        for each in origin:
            yield from _texts(each)
    else:
        yield describe_origin(origin or "unknown")


def _getter_of(node: Any, inputs: list[Getter]) -> Getter:
    spec = node.stage.spec
    if hasattr(node, "origin_input"):  # It holds items, and keeps their origins beside them.
        node.origin_input = _Lazy(inputs[0])
        return lambda: node.origin
    if isinstance(node, Join):
        return _of_join(node, inputs)
    if node.sets_origin:
        return lambda: node.origin
    if hasattr(type(node.pipe), "last_origin"):  # Its items come from other processes.
        return lambda: node.pipe.last_origin()
    if isinstance(node, Wrapped):
        return lambda: ("index", count - 1) if type(count := node.position()) is int else _hidden(node)
    if spec.function and getattr(type(vars(node.pipe).get(spec.function)), "looks_up_samples", False):
        return _of_lookup(node)
    if isinstance(node, Batch):
        return _of_batch(node, inputs[0])
    if spec.role is Role.UNBATCH and node.follows_origin:
        return _of_unbatch(node, inputs[0])
    if (len(inputs) == 1 and node.follows_origin) or (spec.role is Role.LOOKUP and not spec.opaque):
        return inputs[0]
    if spec.role is Role.PASS and not spec.opaque:
        return _of_queue(node, inputs[0])
    return lambda: _hidden(node)


def _hidden(node: Node) -> str:
    return f"unknown: hidden by {node.label}"


def _of_join(node: Any, inputs: list[Getter]) -> Getter:
    if isinstance(node, Zip):
        return lambda: [each() for each in inputs]
    if isinstance(node, Mux):
        return lambda: inputs[node.given - 1]()
    named = node.stage.spec.named_inputs
    names = dict(zip(node.inputs, named(node.pipe), strict=True)) if named else {}
    getters = dict(zip(node.inputs, inputs, strict=True))

    def origin() -> Any:
        found = getters[node._current]()
        return _in_source(names[node._current], found) if names else found

    return origin


def _in_source(name: str, origin: Any) -> Any:
    """Every source of a `mix` has an index 0, so an index needs the source's name."""
    if isinstance(origin, list):
        return _BatchOrigins((_in_source(name, each) for each in origin), getattr(origin, "samples", ()))
    return (f"{name},", *origin) if type(origin) is tuple and origin[0] == "index" else origin


def _of_lookup(node: Any) -> Getter:
    """`from_dataset`, whose input gives indices or lists of them. `format` gives a tensor's plain number."""
    if node.stage.spec.role is not Role.BATCH:
        last = _last_item(node.inputs[0])
        return lambda: ("index", format(last()))
    samples: list[Any] = []

    def note(batch: Any) -> None:
        samples[:] = batch if type(batch) is list and len(batch) == len(node.indices) else ()

    _watch(node, note)
    return lambda: _BatchOrigins((("index", format(each)) for each in node.indices), samples)


def _of_batch(node: Any, source: Getter) -> Getter:
    read: list[tuple[Any, Any]] = []
    _watch(node.inputs[0], lambda item: read.append((item, source())))
    open_batches = node.open

    def batches() -> Iterator[Any]:
        read.clear()
        for batch in open_batches():
            yield batch
            read.clear()

    node.open = batches
    return lambda: _BatchOrigins((each for _, each in read), (item for item, _ in read))


def _of_queue(node: Any, source: Getter) -> Getter:
    """A stage such as `pin_memory`, which reads ahead and keeps the order."""
    waiting: deque[Any] = deque()
    last, open_node = [None], node.open
    _watch(node.inputs[0], lambda item: waiting.append(source()))

    def items() -> Iterator[Any]:
        waiting.clear()
        for item in open_node():
            last[0] = waiting.popleft()
            yield item

    node.open = items
    return lambda: last[0]


def _of_unbatch(node: Any, source: Getter) -> Getter:
    """A function may have changed or reordered the batch, so only a sample that is still there is known."""
    last = _last_item(node)

    def origin() -> Any:
        origins, place = source(), node.given - 1
        if not isinstance(origins, list):
            return origins
        samples = getattr(origins, "samples", ())
        if place < len(samples) and samples[place] is last():
            return origins[place]
        found = [each for each, sample in zip(origins, samples, strict=False) if sample is last()]
        return found[0] if len(found) == 1 else f"one of {'; '.join(_texts(found or origins))}"

    return origin


class _BatchOrigins(list[Any]):
    def __init__(self, origins: Iterable[Any], samples: Iterable[Any]) -> None:
        super().__init__(origins)
        self.samples = list(samples)


class _Lazy:
    def __init__(self, getter: Getter) -> None:
        self._getter = getter

    @property
    def origin(self) -> Any:
        return self._getter()


class _Watched(map):  # type: ignore[type-arg]
    pass


def _watch(node: Any, note: Callable[[Any], object]) -> None:
    """Have `note` called with each item of the node."""
    notes, open_node = vars(node).setdefault("_notes", []), node.open
    notes.append(note)

    def noted(item: Any) -> Any:
        for each in notes:
            each(item)
        return item

    def open_watched() -> Iterator[Any]:
        items = open_node()
        # A node that has sought gives back the iterator that it opened for that.
        return items if isinstance(items, _Watched) else _Watched(noted, items)

    node.open = open_watched


def _last_item(node: Node) -> Getter:
    last = [None]
    _watch(node, lambda item: last.__setitem__(0, item))
    return lambda: last[0]
