"""Turn states of formats 1 and 2 into the current one. No other module knows how they differ.

All formats have the same keys. They differ in the JSON text of `pipeline`, called `inner` here, and in the
epochs of `history`.

- Format 2 does not say in which format an epoch began. Its fingerprint holds strings and not their checksums.
  How the current epoch is dealt is part of `streams`, and the lengths of the ranks are in their progress.
- Format 1 also has no marks, contents, streams or checksum, and its fingerprint has every path in full. An
  epoch of its history is a list: the values of `_EPOCH_1`, the shufflers' seeds, and perhaps a flag that says
  that mixtures were reseeded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safeloader.errors import Checks, warn_user
from safeloader.resume.fingerprint import PORTABLE, Style, without_root
from safeloader.resume.progress import known_lengths

VERSION = 3
_STYLES = {1: Style(str, hides_file_lists=False, longest=160), 2: Style(without_root, longest=160)}
_EPOCH_1 = ("number", "seed", "generator", "repeat", "seeds_stages", "delivered", "finished")

Json = dict[str, Any]


def has_checksum(version: int, inner: Json) -> bool:
    return version > 1 or "checksum" in inner


def fingerprint_style(version: int) -> Style:
    """How a pipeline has to be described, to compare it with the fingerprint in such a state."""
    return _STYLES.get(version, PORTABLE)


def on_other_content(version: int, checks: Checks) -> Callable[[str], None]:
    """A state that its own release loaded with a warning must not be refused now."""
    return warn_user if version < 3 and checks.action("resume-differs") == "raise" else checks.resume_differs


def upgraded(own: Json, inner: Json, history: list[Any]) -> tuple[Json, list[Json]]:
    """`inner` and `history` as the current format has them."""
    version = own["version"]
    if version < 2:
        inner, history = _from_1(own, inner, history)
    if version < 3:
        inner, history = _from_2(own, inner, history)
    return inner, history


def _from_2(own: Json, inner: Json, history: list[Json]) -> tuple[Json, list[Json]]:
    inner = {"streams": None, "job_size": own["world_size"], "fixed": None} | inner
    streams = dict(inner["streams"] or {"ranks": own["world_size"], "in_step": own["lockstep"]})
    ranks, length = streams["ranks"] if streams["in_step"] else 1, streams.pop("epoch_length", None)
    balanced, moved_lengths = streams.pop("balanced", False), streams.pop("lengths", [])

    def added(progress: list[str]) -> Json:
        lengths = list(known_lengths(progress)) or [None] * ranks
        dealt = {"ranks": ranks, "balanced": balanced, "lengths": lengths, "end": length and length * ranks}
        return {"format": own["version"], "dealt": dealt}

    epoch = inner["epoch"] | added(inner["progress"])
    dealt_to, offset = streams.pop("dealt_to", ranks), streams.pop("offset", 0)
    if moved_lengths:
        epoch["dealt"] |= {"ranks": dealt_to, "offset": offset, "lengths": moved_lengths, "has_moved": True}
    history = [past | added(past.get("skips", [])) for past in history]
    return inner | {"epoch": epoch, "streams": inner["streams"] and streams}, history


def _from_1(own: Json, inner: Json, history: list[Any]) -> tuple[Json, list[Json]]:
    """Without marks, its epoch is replayed, as is every earlier one that left something behind."""

    def extras(number: int, finished: bool, reseeded: bool) -> Json:
        return {"reseeds": None if reseeded else [], "label": number, "whole": finished}

    label = own["epoch"] if own["epoch_label"] is None else own["epoch_label"]
    epoch = extras(label, own["finished"], inner.get("reseeds_mixtures", False))
    epochs = [
        dict(zip(_EPOCH_1, past, strict=False), draws={"seeds": past[7]})
        | extras(past[0], past[6], any(past[8:]))
        for past in history
    ]
    for past, following in zip(epochs, [*epochs[1:], epoch], strict=False):
        # Mixtures that were left in step had made all their draws, even for items that were dropped.
        drawn_out = inner["ranks_alike"] and following["reseeds"] == []
        past["exhausted"] = past["finished"] and (drawn_out or not own["lockstep"])
    # Whether an unfinished epoch leaves anything behind shows only once it has been read.
    remembers = not own["finished"] and (bool(epochs) or own["epoch"] == 0)
    added: Json = {"epoch": epoch, "remembers": remembers, "progress": [], "drawn_by": []}
    return inner | added | {"contents": None, "own_generator": None}, epochs
