"""`pack`: rows of one length, made of tokenized documents."""

from __future__ import annotations

import contextlib
import importlib.util
import struct
from bisect import bisect_left, bisect_right, insort
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain, islice
from numbers import Integral
from typing import Any, NamedTuple

import torch

from safeloader.engine.buffered import Buffered, Expanding
from safeloader.engine.node import Node
from safeloader.engine.nodes import register_form
from safeloader.engine.nodes.maps import called_on_each
from safeloader.errors import ConfigError
from safeloader.graph import table
from safeloader.graph.spec import Role, Spec, unknown
from safeloader.upstream.api import IterDataPipe

with contextlib.suppress(ImportError):  # `pack` names the extra that brings it.
    import numpy as np

Row = dict[str, torch.Tensor]
BUFFER = 512  # The documents among which `split=False` looks for one that fits.
_IGNORED_LABEL = -100
_MOST_EMPTY = 100_000


def pack(documents: IterDataPipe[Any], length: int, *, split: bool = True, pad: int = 0) -> IterDataPipe[Row]:
    """A pipe of rows, each a dict of tensors of exactly `length`, with `position_ids` for each document.

        batches = pack(texts.map(tokenize), 4096).batch(8).collate()

    Args:
        documents: Each is a list, array or tensor of tokens, or a dict of such sequences of one length that
            has `input_ids`. An `attention_mask` is left out, since a model would then ignore `position_ids`.
        length: The tokens in a row.
        split: True cuts documents across rows, and pads only a stream's last row. False keeps each document
            whole, and raises a ValueError for one that is longer than a row.
        pad: The padding of `input_ids`. That of `labels` is -100, and that of other fields is 0.
    """
    if not isinstance(documents, IterDataPipe):
        raise ConfigError(
            f"pack needs a pipe, not a {type(documents).__name__}. Make one with from_files or from_dataset."
        )
    if isinstance(length, bool) or not isinstance(length, Integral) or int(length) < 1:
        raise ConfigError(f"length must be a positive whole number of tokens, not {length!r}.")
    if not isinstance(split, bool):
        raise ConfigError(f"split must be True or False, not {split!r}.")
    if isinstance(pad, bool) or not isinstance(pad, Integral):
        raise ConfigError(f"pad must be a token's number, not {pad!r}. If there is no pad token, use any.")
    if importlib.util.find_spec("numpy") is None:
        raise ConfigError('pack needs numpy: pip install "torch-safeloader[files]"')
    return (Packer if split else WholePacker)(documents, int(length), split, int(pad))


class Document(NamedTuple):
    fields: dict[str, Any]  # Arrays of one length.
    size: int
    origin: Any


class Rows:
    """Checks documents, and gathers parts of them into one row after another."""

    def __init__(self, pipe: Packer, origins: Any = None) -> None:
        """`origins.origin` says where the last document came from."""
        self.room = pipe.length
        self.end = 0  # Of the last part, within its document.
        self.origins: list[Any] = []  # Of the last row.
        self._pipe, self._source = pipe, origins
        self._parts: list[tuple[Document, int, int]] = []
        self._names: Any = None
        self._empty = 0
        self._positions = np.arange(pipe.length, dtype=np.int64)

    def document(self, item: Any) -> Document:
        """A copy, because the pipeline may use the item's memory again."""
        fields = _fields_of(item) if hasattr(item, "keys") else {"input_ids": _array_of("input_ids", item)}
        size, length = len(fields["input_ids"]), self._pipe.length
        if size > length and not self._pipe.split:
            raise ValueError(
                f"A document has {size:,} tokens, and pack(split=False) makes rows of {length:,}. Truncate "
                "it when you tokenize, or skip it with max_skipped."
            )
        self._empty = 0 if size else self._empty + 1
        if self._empty > _MOST_EMPTY:  # An endless input of them would never fill a row.
            raise ConfigError(
                f"pack has read {_MOST_EMPTY:,} documents in a row without a token. Check the tokenizer, or "
                "filter empty documents out."
            )
        if fields.keys() != self._names:
            if self._names:
                raise ConfigError(
                    f"pack needs the same fields in every document. One has {sorted(fields)}, and an "
                    f"earlier one had {sorted(self._names)}."
                )
            self._names = set(fields)
        return Document(fields, size, self._source and self._source.origin)

    def add(self, document: Document, start: int, stop: int) -> None:
        self._parts.append((document, start, stop))
        self.room -= stop - start
        self.end = stop

    def cut(self, document: Document | None, start: int = 0) -> Iterator[Row]:
        """The rows that the document completes. None stands for the end of the documents."""
        if document is None:
            if self._parts:
                yield self.finish()
            return
        while start < document.size:
            self.add(document, start, min(document.size, start + self.room))
            start = self.end
            if not self.room:
                yield self.finish()

    def finish(self) -> Row:
        parts, room = self._parts, self.room
        self._parts, self.room = [], self._pipe.length
        if self._source:
            self.origins = [document.origin for document, _, _ in parts]
        padding = {"input_ids": self._pipe.pad, "labels": _IGNORED_LABEL}
        row = {}
        for name in parts[0][0].fields:
            arrays = [document.fields[name][start:stop] for document, start, stop in parts]
            if room:
                arrays.append(np.full(room, padding.get(name, 0), arrays[0].dtype))
            row[name] = torch.from_numpy(np.concatenate(arrays))
        # The padding counts as one more document, so that no token attends to it.
        positions = [self._positions[: stop - start] for _, start, stop in parts]
        row["position_ids"] = torch.from_numpy(np.concatenate([*positions, self._positions[:room]]))
        return row


def _fields_of(item: Mapping[str, Any]) -> dict[str, Any]:
    if "input_ids" not in item:
        raise ValueError(f"pack needs 'input_ids', and a document has only {list(item)}. Tokenize it first.")
    fields = {name: _array_of(name, values) for name, values in item.items() if name != "position_ids"}
    size = len(fields["input_ids"])
    for name, values in fields.items():
        if len(values) != size:
            raise ValueError(f"A document's {name!r} has {len(values)} values, and its 'input_ids' {size}.")
    if "attention_mask" in fields and not fields.pop("attention_mask").all():
        raise ValueError(
            "A document is padded already, as its attention_mask shows. Tokenize without padding."
        )
    return fields


def _array_of(name: str, values: Any) -> Any:
    """A copy in the type that a model expects: int64 for whole numbers, and float32 for a list of others."""
    if type(values) is list and (not values or type(values[0]) is int):
        try:  # Three times as fast as NumPy's conversion.
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
        except struct.error:
            pass
    if isinstance(values, torch.Tensor):  # NumPy has no bfloat16.
        values = (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    kind = array.dtype.kind
    if array.ndim != 1 or (len(array) and kind not in ("iu" if name == "input_ids" else "iubf")):
        shape = f" of shape {array.shape} and type {array.dtype}" if array.ndim else ""
        wanted = "Give it a flat sequence of tokens" if name == "input_ids" else "Remove it before pack"
        raise ValueError(f"pack cannot use a {type(values).__name__}{shape} as {name!r}. {wanted}.")
    if kind in "iu":
        return array.astype(np.int64)
    return array.astype(np.float32 if kind == "f" and isinstance(values, list | tuple) else array.dtype)


class Buffer:
    """The documents that wait for a row, under `split=False`.

    A row starts with the oldest one, so that none waits for long, and is filled with the largest that fit.
    """

    def __init__(self, documents: Iterator[Document], taken: int = 0) -> None:
        self.held: dict[int, Document] = {}  # By their numbers, from 1.
        self.taken = taken
        self._documents = documents
        self._by_size: list[tuple[int, int]] = []  # Among equal sizes, the oldest is last.

    def read(self, count: int, wanted: Any = None) -> None:
        for self.taken, document in enumerate(islice(self._documents, count), self.taken + 1):  # noqa: B020
            if wanted is None or self.taken in wanted:
                self.held[self.taken] = document
                insort(self._by_size, (document.size, -self.taken))

    def fill(self, rows: Rows) -> Iterator[Row]:
        held, by_size = self.held, self._by_size
        self.read(BUFFER - len(held))
        while held:
            oldest = next(iter(held))
            place = bisect_left(by_size, (held[oldest].size, -oldest))
            while place >= 0:
                size, number = by_size.pop(place)
                rows.add(held.pop(-number), 0, size)
                self.read(1)
                place = bisect_right(by_size, (rows.room, 0)) - 1
            yield rows.finish()


class Packer(IterDataPipe[Row]):
    """The stage of `pack`. This `__iter__` serves other loaders, and ours runs a node."""

    def __init__(self, documents: IterDataPipe[Any], length: int, split: bool, pad: int) -> None:
        self.documents, self.length, self.split, self.pad = documents, length, split, pad

    def __iter__(self) -> Iterator[Row]:
        rows = Rows(self)
        documents = (each for each in map(rows.document, self.documents) if each.size)
        if self.split:
            yield from chain.from_iterable(map(rows.cut, chain(documents, [None])))
        else:
            yield from Buffer(documents).fill(rows)


class WholePacker(Packer):
    """`split=False`. It has a class of its own because it has another node."""


class Packing(Node):
    """What the two nodes have in common. Neither saves a token: a resume reads the documents again."""

    is_required = True
    origin_input: Any = None  # Set under `track_origins`.
    rows: Rows

    @property
    def origin(self) -> Any:
        return self.origin_input and "rows" in vars(self) and self.rows.origins

    @property
    def follows_origin(self) -> bool:
        return False

    def documents(self) -> Iterator[Document]:
        self.rows = Rows(self.pipe, self.origin_input)
        return (each for each in called_on_each(self, self.rows.document, self.open_input()) if each.size)


class Cutting(Packing, Expanding):
    """`Packer`. Between two rows it holds only the rest of the last document."""

    def read(self) -> Iterator[Any]:
        return chain(self.documents(), [None])

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if offset is not None:
            self.rows.end = offset
        return self.rows.cut(item, offset or 0)

    def offset(self) -> Any:
        return self.rows.end


class Fitting(Packing, Buffered):
    """`WholePacker`. Its position has the numbers of the documents in the buffer."""

    def oldest(self) -> int:
        return next(iter(self._buffer.held), self.taken + 1) - 1

    def progress(self) -> Any:
        return self.taken, list(self._buffer.held)

    def items(self) -> Generator[Any, Any, None]:
        resumption = self.start()
        if resumption is None:
            self.checkpoint()
        buffer = self._buffer = Buffer(self.documents(), self.taken)
        if resumption:
            taken, held = resumption.progress
            buffer.read(taken - self.taken, set(held))
            self.taken = buffer.taken
            if self.taken < taken:
                return  # The seek then fails.
            yield None
        for row in buffer.fill(self.rows):
            self.taken = buffer.taken
            yield row


register_form("pack", Cutting)
register_form("pack_whole", Fitting)
table.register(
    Spec(Packer, "pack", Role.GROUP, unknown, node="pack"),
    Spec(WholePacker, "pack", Role.GROUP, unknown, node="pack_whole"),
)
