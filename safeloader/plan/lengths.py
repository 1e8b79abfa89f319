"""How many items each stage yields, worked out without reading any.

Upstream's `__len__` knows nothing of workers, guesses for `header`, reads the whole source for
`to_map_datapipe`, and takes exponential time on diamonds. So its stages get formulas here, and
`__len__` is called only on sources and on the user's own stages.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from safeloader.plan.model import Graph, Stage
from safeloader.upstream import stages
from safeloader.upstream.api import DATAPIPE_TYPES, IterDataPipe, iter_pipes, map_pipes

ENDLESS = math.inf


@dataclass(frozen=True)
class Hidden:
    """A length that cannot be known, and the stage that hides it."""

    by: Stage
    why: str = "does not say how many items it yields"


Length = float | Hidden  # A whole number, or ENDLESS.


def share_of(count: float, shards: int, shard: int) -> float:
    """How many of `count` items, dealt in turn, go to `shard`."""
    return count if count == ENDLESS else (count + shards - 1 - shard) // shards


def whole_lengths(graph: Graph) -> dict[Stage, Length]:
    """The length of each stage in a plain serial pass."""
    lengths: dict[Stage, Length] = {}
    for stage in graph.stages:
        lengths[stage] = length_of(stage, lengths, divided=False)
    return lengths


def length_of(stage: Stage, known: dict[Stage, Length], *, divided: bool) -> Length:
    """The length of `stage`, given those before it. `divided`: it sees only one replica's share."""
    pipe: Any = stage.pipe
    cls = behaves_as(type(pipe))
    if cls is None or not stage.inputs or cls in _OWN_COUNT:
        return _declared(stage, known, divided)
    if cls is stages.Child:
        return _child_length(stage, known)
    if cls is stages.SplitChild:
        return _split_length(stage, known, divided)
    if cls is iter_pipes.UnBatcher or stages.flattens_only(pipe):
        return _unbatched_length(stage, known)
    if cls is iter_pipes.LengthSetter and isinstance(known[stage.inputs[0]], Hidden):
        return Hidden(stage, _AMBIGUOUS) if divided else pipe.length
    if cls not in _FORMULAS:
        return _declared(stage, known, divided)
    inputs = [known[each] for each in (stage.inputs[:1] if cls in _FIRST_INPUT else stage.inputs)]
    hidden = next((length for length in inputs if isinstance(length, Hidden)), None)
    return hidden or _FORMULAS[cls](pipe, inputs)


def behaves_as(cls: type) -> type | None:
    """The upstream class whose way of yielding items `cls` has, if it has not changed that."""
    for base in cls.__mro__:
        if base in DATAPIPE_TYPES:
            return None
        if stages.is_upstream(base):
            return base
        if vars(base).keys() & {"__iter__", "__next__", "__getitem__"}:
            return None
    return None


_AMBIGUOUS = "comes after the sharder, where its length could be that of one share or of all of them"


def _batches(pipe: Any, inputs: Sequence[Any]) -> Any:
    if inputs[0] == ENDLESS:
        return ENDLESS
    return inputs[0] // pipe.batch_size if pipe.drop_last else -(-inputs[0] // pipe.batch_size)


def _cycled(pipe: Any, inputs: Sequence[Any]) -> Any:
    if pipe.count is None:
        return ENDLESS
    return inputs[0] * pipe.count if pipe.count else 0


_KEEP_ITEMS = (
    iter_pipes.FullSync,
    iter_pipes.InBatchShuffler,
    iter_pipes.InMemoryCacheHolder,
    iter_pipes.PinMemory,
    iter_pipes.Prefetcher,
    iter_pipes.Shuffler,
    stages.AsyncBatchMapper,
)
_FIRST_INPUT = (
    *_KEEP_ITEMS,
    iter_pipes.AISFileLoader,
    iter_pipes.Bz2FileLoader,
    iter_pipes.Collator,
    iter_pipes.Decompressor,
    iter_pipes.Dropper,
    iter_pipes.Enumerator,
    iter_pipes.FileOpener,
    iter_pipes.Flattener,
    iter_pipes.FSSpecFileOpener,
    iter_pipes.FSSpecSaver,
    iter_pipes.HashChecker,
    iter_pipes.IndexAdder,
    iter_pipes.IoPathFileOpener,
    iter_pipes.IoPathSaver,
    iter_pipes.IterKeyZipper,
    iter_pipes.JsonParser,
    iter_pipes.LengthSetter,
    iter_pipes.MapKeyZipper,
    iter_pipes.Mapper,
    iter_pipes.RoutedDecoder,
    iter_pipes.Rows2Columnar,
    iter_pipes.S3FileLoader,
    iter_pipes.Saver,
    iter_pipes.ShardingRoundRobinDispatcher,
    iter_pipes.Slicer,
    iter_pipes.ThreadPoolMapper,
    iter_pipes.XzFileLoader,
    map_pipes.InMemoryCacheHolder,
    map_pipes.Mapper,
    stages.ForkContainer,
    stages.MapUnzipChild,
    stages.RoundRobinContainer,
    stages.SplitContainer,
    stages.UnzipContainer,
)
_FORMULAS: dict[type, Callable[[Any, Sequence[Any]], Any]] = {
    **dict.fromkeys(_FIRST_INPUT, lambda pipe, inputs: inputs[0]),
    **dict.fromkeys(
        (
            iter_pipes.Concater,
            iter_pipes.MultiplexerLongest,
            iter_pipes.SampleMultiplexer,
            map_pipes.Concater,
        ),
        lambda pipe, inputs: sum(inputs),
    ),
    **dict.fromkeys((iter_pipes.Zipper, map_pipes.Zipper), lambda pipe, inputs: min(inputs)),
    **dict.fromkeys((iter_pipes.Batcher, map_pipes.Batcher), _batches),
    iter_pipes.Cycler: _cycled,
    iter_pipes.Header: lambda pipe, inputs: min(
        inputs[0], ENDLESS if pipe.limit is None else max(pipe.limit, 0)
    ),
    iter_pipes.Multiplexer: lambda pipe, inputs: min(inputs) * len(inputs),
    iter_pipes.Repeater: lambda pipe, inputs: inputs[0] * pipe.times,
    iter_pipes.ShardingFilter: lambda pipe, inputs: share_of(
        inputs[0], pipe.num_of_instances, pipe.instance_id
    ),
    iter_pipes.ZipperLongest: lambda pipe, inputs: max(inputs),
}
_OWN_COUNT = (iter_pipes.IterableWrapper, map_pipes.SequenceWrapper, iter_pipes.MapToIterConverter)

# Their `__len__` reads the source, or counts items that they may skip or merge.
_UNRELIABLE = (
    iter_pipes.GDriveReader,
    iter_pipes.HttpReader,
    iter_pipes.OnlineReader,
    iter_pipes.ShuffledFlatMapper,
    map_pipes.IterToMapConverter,
)


def _child_length(stage: Stage, known: dict[Stage, Length]) -> Length:
    container: Any = stage.inputs[0].pipe
    whole = known[stage.inputs[0]]
    if isinstance(container, stages.RoundRobinContainer) and not isinstance(whole, Hidden):
        return share_of(whole, container.num_instances, vars(stage.pipe)["instance_id"])
    return whole


def _split_length(stage: Stage, known: dict[Stage, Length], divided: bool) -> Length:
    container: Any = stage.inputs[0].pipe
    whole = known[stage.inputs[0]]
    weights = container.norm_weights
    exact = all(weight.is_integer() for weight in weights) and sum(weights) == container.total_length
    if divided or not exact or not (isinstance(whole, Hidden) or whole == container.total_length):
        return Hidden(stage, "splits by chance here")
    return int(weights[container.key_to_index[vars(stage.pipe)["target"]]])


def _unbatched_length(stage: Stage, known: dict[Stage, Length]) -> Length:
    level = vars(stage.pipe).get("unbatch_level", 1)
    source = stage.inputs[0]
    if level == 0:
        return known[source]
    while behaves_as(type(source.pipe)) in _KEEP_ITEMS:
        source = source.inputs[0]
    batcher: Any = source.pipe
    if level != 1 or behaves_as(type(batcher)) is not iter_pipes.Batcher or not source.inputs:
        return Hidden(stage)
    samples = known[source.inputs[0]]
    if isinstance(samples, Hidden) or samples == ENDLESS or not batcher.drop_last:
        return samples
    return samples - samples % int(batcher.batch_size)


def _declared(stage: Stage, known: dict[Stage, Length], divided: bool) -> Length:
    """Ask the stage's own `__len__`, with its inputs standing in at the lengths that we know."""
    cls: Any = type(stage.pipe)
    if behaves_as(cls) is map_pipes.Shuffler:
        return len(vars(stage.pipe)["indices"])
    inputs = {id(each.pipe): known[each] for each in stage.inputs}
    fallback = next((each for each in inputs.values() if isinstance(each, Hidden)), Hidden(stage))
    if behaves_as(cls) in _UNRELIABLE or not _counts_what_it_yields(cls):
        return fallback
    asked: list[Length] = []
    try:
        count = int(cls.__len__(_WithInputs(stage.pipe, inputs, asked) if inputs else stage.pipe))
    except (TypeError, NotImplementedError):
        return fallback
    except Exception as error:
        return Hidden(stage, f"has a __len__ that raises {type(error).__name__}")
    if divided and not asked:
        return Hidden(stage, _AMBIGUOUS)
    return count if count >= 0 else fallback


def _counts_what_it_yields(cls: type) -> bool:
    """False where `__len__` is missing, or is upstream's for an `__iter__` that the user replaced."""
    owner = next((base for base in cls.__mro__ if "__len__" in vars(base)), None)
    return owner is not None and (behaves_as(cls) is not None or not stages.is_upstream(owner))


class _WithInputs:
    """A stage as its `__len__` sees it: the real attributes, but inputs of a given length."""

    def __init__(self, pipe: object, inputs: dict[int, Length], asked: list[Length]) -> None:
        self.__dict__.update(pipe=pipe, inputs=inputs, asked=asked)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name == "__dict__":
            return own

        def stand_in(value: Any) -> Any:
            if id(value) in own["inputs"]:
                return _OfLength(value, own["inputs"][id(value)], own["asked"])
            if type(value) in (list, tuple) and len(value) <= 4096:
                return type(value)(map(stand_in, value))
            if type(value) is dict and len(value) <= 4096:
                return {stand_in(key): stand_in(each) for key, each in value.items()}
            return value

        member = inspect.getattr_static(own["pipe"], name, None)
        if name not in vars(own["pipe"]) and (inspect.isfunction(member) or isinstance(member, property)):
            return member.__get__(self)
        return stand_in(getattr(own["pipe"], name))


class _OfLength(IterDataPipe[Any]):
    def __init__(self, pipe: object, length: Length, asked: list[Length]) -> None:
        self._facts = (pipe, length, asked)

    def __len__(self) -> int:
        _, length, asked = self._facts
        asked.append(length)
        if isinstance(length, Hidden) or length == ENDLESS:
            raise TypeError
        return int(length)

    def __iter__(self) -> Any:
        raise TypeError  # A `__len__` that counts by reading gets no answer.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._facts[0], name)
