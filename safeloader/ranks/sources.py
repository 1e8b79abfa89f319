"""Notice sources that differ among the ranks, though a sharder divides them as if they were the same."""

from __future__ import annotations

import hashlib
import os
import sys
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from numbers import Integral
from typing import Any

from torch.utils.data import Dataset

from safeloader.datasets.order import Reader
from safeloader.datasets.ranks import asks_for_rank, own_ranks, settings_read
from safeloader.datasets.streams import Stream
from safeloader.errors import warn_user
from safeloader.plan.callables import names_in, reachable_functions
from safeloader.plan.model import Stage, build_graph
from safeloader.ranks.group import Ranks
from safeloader.upstream.api import SHARDING_PRIORITIES, DataPipe

_COMPARING = "was comparing its sources"
_SAMPLED = 50_000  # Of a longer list, this many are compared, and all of them only if those differ.


def compare_sources(pipe: DataPipe, ranks: Ranks) -> None:
    """Warn on every rank about a list before the sharder that differs among the ranks only in its order."""
    if ranks.size == 1:
        return
    lists = dict(_lists_before_sharders(pipe))
    digests = {
        name: [len(items), _digest(_names(islice(items, 0, None, len(items) // _SAMPLED + 1)))]
        for name, items in lists.items()
    }
    answers = ranks.exchange(_COMPARING, digests)
    for name, first in answers[0].items():
        differing = [rank for rank, theirs in enumerate(answers) if theirs.get(name) != first]
        if not any(answers[rank].get(name, [0])[0] == first[0] for rank in differing):
            continue
        contents = ranks.exchange(_COMPARING, name in lists and _digest(sorted(_names(lists[name]))))
        if reordered := [rank for rank in differing if contents[rank] == contents[0]]:
            warn_user(
                f"{name} holds the same {first[0]:,} entries on {ranks.named(reordered)} as on "
                f"{ranks.named([0])}, but in another order. The sharder takes every n-th of them, so some "
                "samples will arrive twice and as many never. Sort them: sorted(os.listdir(folder))."
            )


def compare_datasets(pipe: DataPipe, ranks: Ranks) -> None:
    """`from_dataset` tells from a dataset's code whether it divides itself by rank. Warn if it may be wrong.

    One that does has to know its rank, by asking or from a setting. One that does not has no use for it.
    """
    if ranks.size == 1:
        return
    readers = [stage.pipe for stage in build_graph(pipe).stages if isinstance(stage.pipe, Reader)]
    answers = ranks.exchange(_COMPARING, [_settings_of(reader) for reader in readers])
    for reader, ours, *others in zip(readers, answers[ranks.rank], *answers, strict=False):
        dataset, is_stream = reader.handle.dataset, isinstance(reader, Stream)
        name, divides = type(dataset).__name__, is_stream and own_ranks(dataset) > 1
        differing = [key for key, value in ours.items() if any(each.get(key) != value for each in others)]
        knows_rank = bool(differing) or (is_stream and asks_for_rank(dataset))
        if knows_rank and not divides:
            sign = f"differs among the ranks in {differing[0]}" if differing else "asks for its rank"
            warn_user(
                f"{name} {sign}, and from_dataset divides it as if every rank had the same samples. If it "
                "holds only this rank's share, most samples are lost. Give every rank the whole dataset."
            )
        elif divides and not knows_rank:
            warn_user(
                f"{name} reads the number of ranks, so from_dataset leaves the division by rank to it, but "
                "it is the same on every rank. Unless it divides itself, every rank gets every sample. "
                "Remove the number of ranks from the dataset."
            )


def _settings_of(reader: Reader) -> dict[str, Any]:
    dataset = reader.handle.dataset
    if not isinstance(reader, Stream):
        return {"length": len(dataset)}
    settings = {}
    for name, value in settings_read(dataset).items():
        if isinstance(value, int | str | os.PathLike):
            settings[name] = os.path.basename(str(value))
        elif (_is_sequence(value) or type(value) is range) and len(value):
            step = len(value) // _SAMPLED + 1
            settings[name] = _digest(sorted(_names(islice(value, 0, None, step))))
    return settings


def _lists_before_sharders(pipe: DataPipe) -> Iterator[tuple[str, Collection[Any]]]:
    graph = build_graph(pipe)
    before = graph.before(*filter(_divides_ranks, graph.stages))
    for stage in graph.stages:
        if stage.inputs or not (stage in before or _divides_ranks(stage)) or _sorts(stage):
            continue
        for name, value in _held(stage.pipe, depth=2):
            # Elsewhere a dict or a set is more likely a table to look things up in.
            iterated = name == stage.spec.data == "iterable" and isinstance(value, dict | set | frozenset)
            if (iterated or _is_sequence(value)) and len(value) > 1:
                yield f"{stage.name}.{name} (stage {stage.index})", value


def _divides_ranks(stage: Stage) -> bool:
    if stage.spec.has_shard_groups:
        return vars(stage.pipe).get("sharding_group_filter") in (None, SHARDING_PRIORITIES.DISTRIBUTED)
    return hasattr(type(stage.pipe), "apply_sharding")


def _sorts(stage: Stage) -> bool:
    return stage.spec.opaque and any(
        not {"sort", "sorted"}.isdisjoint(names_in(function)) for function in reachable_functions(stage.pipe)
    )


def _held(owner: object, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        yield name, value
        if depth > 1 and isinstance(value, Dataset):
            yield from ((f"{name}.{inner}", each) for inner, each in _held(value, depth - 1))


def _is_sequence(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        return bool(value.ndim == 1 and value.dtype.kind in "UOiu")
    return type(value) in (list, tuple, deque)


def _names(items: Any) -> list[str]:
    """The entries as text, without the folder that they share, which is mounted anywhere."""
    names = list(map(_name_of, items))
    first, last = (name.split("/")[:-1] for name in (min(names), max(names)))
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    start = sum(len(part) + 1 for part, _ in shared)
    return [name[start:] for name in names] if start else names


def _name_of(item: Any) -> str:
    """A row is known by its first text, since a label may be numbered in each host's own order."""
    if type(item) is str:
        return item
    if isinstance(item, list | tuple | dict):
        parts = islice(item.values() if isinstance(item, dict) else item, 8)
        return next((str(part) for part in parts if isinstance(part, str | os.PathLike)), "")
    return str(item) if isinstance(item, str | os.PathLike | Integral) else ""


def _digest(names: list[str]) -> str:
    return hashlib.sha256("\0".join(names).encode(errors="surrogatepass")).hexdigest()[:12]
