"""Notice ranks that hold the same samples in different orders, as `os.listdir` gives them on each host."""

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
