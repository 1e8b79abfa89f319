"""Turn states of formats 1 and 2 into the current one. No other module knows how they differ.

All formats have the same keys. They differ in the JSON text of `pipeline`, called `inner` here, and in the
epochs of `history`.

- Format 2 does not say in which format an epoch began. Its fingerprint holds strings and not their checksums.
  How the current epoch is dealt is part of `streams`, and the lengths of the ranks are in their progress.
  Its marks are nested tuples. A stage that may have to be replayed has a second record around its own, under
  the complement of its key.
- Format 1 also has no marks, contents, streams or checksum, and its fingerprint has every path in full. An
  epoch of its history is a list: the values of `_EPOCH_1`, the shufflers' seeds, and perhaps a flag that says
  that mixtures were reseeded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safeloader.checkpoint.fingerprint import PORTABLE, Style, without_root
from safeloader.checkpoint.progress import SKIP_COLUMNS, decoded, encoded
from safeloader.datasets.handles import has_state
from safeloader.datasets.hugging_face import is_streaming
from safeloader.datasets.streams import Stream
from safeloader.engine import declared
from safeloader.errors import Checks, warn_user
from safeloader.graph.model import Stage

VERSION = 3
_EPOCH_1 = ("number", "seed", "generator", "repeat", "seeds_stages", "delivered", "finished")
_MARK_2 = (
    *("count", "body", "digests", "ended", "remembers", "carried", "slow_because", "first_draws", "files"),
    "counters",
)
_STATE_2 = ("own", "seeds", "declared", "calls")
_REFILL_2 = ("read", "memo", "progress", "generators", "generators_after", "threads")
_STATUS_2 = ("unopened", "open", "ended")

Json = dict[str, Any]


def has_checksum(version: int, inner: Json) -> bool:
    return version > 1 or "checksum" in inner


def fingerprint_style(version: int) -> Style:
    """How a pipeline has to be described, to compare it with the fingerprint in such a state."""
    if version == 1:
        return Style(str, hides_file_lists=False, longest=160)
    return Style(without_root, longest=160, name_of=_name_in_2) if version == 2 else PORTABLE


def _name_in_2(stage: Stage) -> str:
    """Format 2 took a dataset with a `state_dict` for seekable even if it held a shuffled stream."""
    dataset = stage.pipe.handle.dataset if isinstance(stage.pipe, Stream) else None
    return "SeekableStream" if has_state(dataset) and not is_streaming(dataset) else stage.name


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
        lengths = list(_known_lengths(progress)) or [None] * ranks
        dealt = {"ranks": ranks, "balanced": balanced, "lengths": lengths, "end": length and length * ranks}
        return {"format": own["version"], "dealt": dealt}

    epoch = inner["epoch"] | added(inner["progress"])
    dealt_to, offset = streams.pop("dealt_to", ranks), streams.pop("offset", 0)
    if moved_lengths:
        epoch["dealt"] |= {"ranks": dealt_to, "offset": offset, "lengths": moved_lengths, "has_moved": True}
    history = [
        past | added(past.get("skips", [])) | {"skips": list(map(_progress, past.get("skips", [])))}
        for past in history
    ]
    progress = list(map(_progress, inner["progress"]))
    return inner | {"epoch": epoch, "streams": inner["streams"] and streams, "progress": progress}, history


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


def _known_lengths(progress: list[str]) -> tuple[int | None, ...]:
    """The lengths of the ranks' streams. The rank that saved a state knows more than the others shared."""
    every = (decoded(head)[1] for head in {text.partition(" ")[0] for text in progress} if head)
    return tuple(max(every, key=lambda lengths: sum(each is not None for each in lengths), default=()))


def _progress(text: str) -> str:
    """One rank's skips and marks, from format 2."""
    if not text:
        return text
    (skips, _, counters), *marks = map(decoded, text.split(" "))
    rows = [(stream, at, *skip[0], *skip[1:]) for stream, at, skip in skips]
    columns = dict(zip(SKIP_COLUMNS, map(list, zip(*rows, strict=True)), strict=False))
    head = {"skips": columns, "counters": _counters(counters)}
    return " ".join(map(encoded, [head, *(mark and _mark(mark) for mark in marks)]))


def _counters(counters: Any) -> Any:
    return counters and (counters[0], counters[2], b"")


def _mark(fields: tuple[Any, ...]) -> Json:
    mark = dict(zip(_MARK_2, fields, strict=False))  # The earliest ones lack the last fields.
    start, evidence, _, position, generators = declared.loads(mark["body"])
    body = {
        "start": _states(start),
        "evidence": evidence,
        "position": position and _record(*position),
        "generators": generators,
    }
    return mark | {"body": declared.dumps(body), "counters": _counters(mark.get("counters"))}


def _states(kept: dict[int, Any]) -> dict[int, Json]:
    states: dict[int, Json] = {}
    for key, each in kept.items():
        states.setdefault(max(key, ~key), {}).update(_state(each))
    return states


def _state(kept: tuple[Any, ...] | None) -> Json:
    if kept and len(kept) == 2:
        return {"passes": kept}
    return {name: value for name, value in zip(_STATE_2, kept or (), strict=False) if value is not None}


def _record(status: int, position: Any, kept: Any, inputs: list[Any]) -> Json:
    """Format 2 does not say whose a record is, so they go by their order."""
    record: Json = {"stage": None, "status": _STATUS_2[status]}
    if record["status"] != "open":
        return record | {"states": _states(kept)}
    records, size = [_record(*each) for each in inputs], len(position) if type(position) is tuple else 0
    if size == 3 and position[1] is None and position[2] is None:  # The stage's own position was enough.
        (inner,) = records
        return inner | {"given": position[0], "state": inner.get("state", {}) | _state(kept)}
    if size == 6 and type(position[3]) is dict:
        position = dict(zip(_REFILL_2, position, strict=True))
        progress = position["progress"]
        if type(progress) is tuple and list(map(type, progress)) == [int, int, int]:
            record["replayed"] = True
    return record | {"position": position, "state": _state(kept), "inputs": records}
