"""Notice sources that differ among the ranks, though a sharder divides them as if they were the same."""

from __future__ import annotations

import hashlib
import os
import sys
from collections import deque
from itertools import islice, takewhile
from numbers import Integral
from typing import Any

from safeloader.datasets.order import Reader
from safeloader.datasets.ranks import asks_for_rank, own_ranks, settings_read
from safeloader.datasets.streams import Stream
from safeloader.errors import warn_user
from safeloader.plan.model import build_graph
from safeloader.ranks.group import Ranks
from safeloader.upstream.api import DataPipe

_COMPARING = "was comparing its sources"
_SAMPLED = 50_000  # Of a longer list, this many are compared, and all of them only if those differ.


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
