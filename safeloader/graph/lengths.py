"""How many items each stage yields, worked out without reading any.

Upstream's `__len__` knows nothing of workers, guesses for `header`, reads the whole source for
`to_map_datapipe`, and takes exponential time on diamonds. So built-in stages have formulas in their specs,
and `__len__` is called only on sources and on the user's own stages.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from safeloader.graph.model import Graph, Stage
from safeloader.graph.spec import ENDLESS, Role, same, share_of, unknown
from safeloader.graph.table import batches
from safeloader.upstream.api import IterDataPipe
from safeloader.upstream.stages import is_upstream

_AMBIGUOUS = "comes after the sharder, where its length could be that of one share or of all of them"


@dataclass(frozen=True)
class Hidden:
    """A length that is not known, with the stage that is the reason."""

    by: Stage
    why: str = "does not say how many items it yields"


Length = float | Hidden  # A whole number, or ENDLESS.


def whole_lengths(graph: Graph) -> dict[Stage, Length]:
    """The length of each stage in a plain serial pass."""
    lengths: dict[Stage, Length] = {}
    for stage in graph.stages:
        try:
            lengths[stage] = length_of(stage, lengths, divided=False)
        except Exception:  # A subclass may lack the attributes that its base's formula needs.
            lengths[stage] = Hidden(stage)
    return lengths


def length_of(stage: Stage, known: dict[Stage, Length], *, divided: bool) -> Length:
    """The length of `stage`, given those before it. `divided`: it sees only one replica's share."""
    spec = stage.spec
    if stage.inputs and not spec.opaque and spec.role is Role.BRANCH:
        return _child_length(stage, known, divided)
    if stage.inputs and not spec.opaque and spec.role is Role.UNBATCH:
        return _unbatched_length(stage, known)
    inputs = [known[each] for each in (stage.inputs[:1] if spec.length is same else stage.inputs)]
    hidden = next((length for length in inputs if isinstance(length, Hidden)), None)
    if spec.length is unknown:
        return hidden or Hidden(stage)
    if spec.stated_length and (hidden or not inputs or not spec.length):
        return Hidden(stage, _AMBIGUOUS) if divided else spec.stated_length(stage.pipe)
    if spec.length and inputs:
        return hidden or spec.length(stage.pipe, inputs)
    return _declared(stage, known, divided, hidden or Hidden(stage))


def _child_length(child: Stage, known: dict[Stage, Length], divided: bool) -> Length:
    container: Any = child.inputs[0].pipe
    spec, whole = child.inputs[0].spec, known[child.inputs[0]]
    if spec.role is Role.SPLIT:
        weights = container.norm_weights
        exact = all(weight.is_integer() for weight in weights) and sum(weights) == container.total_length
        if divided or not exact or not (isinstance(whole, Hidden) or whole == container.total_length):
            return Hidden(child, "splits by chance here")
        return int(weights[container.key_to_index[vars(child.pipe)["target"]]])
    if spec.deals_in_turn and not isinstance(whole, Hidden):
        return share_of(whole, container.num_instances, vars(child.pipe)["instance_id"])
    return whole


def _unbatched_length(stage: Stage, known: dict[Stage, Length]) -> Length:
    """The number of samples that went into the batches, if those come unchanged from a `batch`."""
    level = vars(stage.pipe).get("unbatch_level", 1)
    source = stage.inputs[0]
    if level == 0:
        return known[source]
    while source.inputs and _keeps_batch_sizes(source):
        source = source.inputs[0]
    batcher: Any = source.pipe
    if level != 1 or source.spec.length is not batches or not source.inputs:
        return Hidden(stage)
    samples = known[source.inputs[0]]
    if isinstance(samples, Hidden) or samples == ENDLESS or not batcher.drop_last:
        return samples
    return samples - samples % int(batcher.batch_size)


def _keeps_batch_sizes(stage: Stage) -> bool:
    spec = stage.spec
    return spec.length is same and (spec.within_batches or spec.role in (Role.PASS, Role.SHUFFLE, Role.CACHE))


def _declared(stage: Stage, known: dict[Stage, Length], divided: bool, fallback: Hidden) -> Length:
    """Ask the stage's own `__len__`, with its inputs replaced by objects of the lengths that we know."""
    cls: Any = type(stage.pipe)
    owner = next((base for base in cls.__mro__ if "__len__" in vars(base)), None)
    if owner is None or (stage.spec.opaque and is_upstream(owner)):  # It counts for another `__iter__`.
        return fallback
    inputs = {id(each.pipe): known[each] for each in stage.inputs}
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
