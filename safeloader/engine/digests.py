"""Checksums of items, field by field, and the one comparison that is made of them.

It tells whether two workers, two ranks, or a saved run and its resume have read the same samples. Only a
bounded part of a large item is read, except for the audit, and no file or iterator in it is touched.
"""

from __future__ import annotations

import ctypes
import hashlib
import io
import sys
import zlib
from collections.abc import Collection, Mapping, Set
from enum import Enum, IntEnum, auto
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.errors import raise_if_from_handler
from safeloader.graph.parts import named_parts
from safeloader.isolation.arrays import is_array, tensor_bytes

_PARTS, _DEPTH = 512, 6
_ENDS = 16  # Items at each end of a long list.
_BYTES = 32 * 1024  # At each end of a large buffer.
_FIELDS = 24  # Further parts of an item count as one field.
_PLAIN = frozenset({int, float, str, bool, type(None)})
_PRIME = (1 << 61) - 1
# A label of sorted data stays the same for a while, so a field that has not varied yet may still be one.
_LABEL_RUN, _LONG_LABEL_RUN = 32, 1 << 16


class Kind(IntEnum):
    """What a part of an item is."""

    INTEGER = auto()
    TEXT = auto()  # Or other exact content, such as tokens.
    SIGNAL = auto()  # Floating-point numbers or pixels, to which an augmentation may add noise.
    SHAPE = auto()  # A length, a shape or a class.
    FILE = auto()  # The last name of a path.
    FOLDER = auto()  # The rest of the path. Only its change from item to item is the same on every host.
    FOLDERS = auto()  # Those that are not compared: of a list of paths, or of a pass that was resumed.
    HIDDEN = auto()  # Something that cannot be read, such as an open file.


Part = tuple[Kind, bytes]
_MERGED = {Kind.INTEGER: Kind.TEXT, Kind.FILE: Kind.TEXT, Kind.FOLDER: Kind.FOLDERS}


def parts_of(item: Any) -> list[Part]:
    return _FieldReader().read(item)


def quick_digest(item: Any) -> int:
    """One checksum of a whole item, which is the same under another root. Saved states contain it."""
    digest = 0
    for kind, data in _PartReader().read(item):
        if kind < Kind.FOLDER:
            digest = zlib.crc32(data, digest)
    return digest


def full_digest(item: Any) -> int:
    """64 bits that depend on all of an item's content, so that an audit can tell millions of them apart."""
    reader = _FullReader()
    reader.add_value(item, 0)
    hasher = hashlib.blake2b(digest_size=8)
    for kind, data in reader.parts:
        hasher.update(b"%d %d " % (kind, len(data)))
        hasher.update(data)
    return int.from_bytes(hasher.digest(), "little", signed=True)


class _PartReader:
    """Collects the first parts of a value."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._left = _PARTS

    def read(self, item: Any) -> list[Part]:
        try:
            self.add_value(item, _DEPTH)
        except Exception as error:  # Such an item is known by what could be read of it.
            raise_if_from_handler(error)
            self.parts.append((Kind.HIDDEN, b""))
        return self.parts

    def add_value(self, value: Any, depth: int) -> None:
        cls = type(value)
        if cls in (int, bool, type(None), range):
            self._add(Kind.INTEGER if cls is int else Kind.TEXT, f"{value!r};".encode())
        elif cls in (float, complex):
            self._add(Kind.SIGNAL, f"{value!r};".encode())
        elif isinstance(value, (str, PurePath)):
            self._add_text(str(value)[:_BYTES])
        elif isinstance(value, (bytes, bytearray)):
            self._add(Kind.TEXT, bytes(value[:_BYTES]) + value[-_BYTES:])
        elif cls in (dict, list, tuple):  # The checks below are slow, and these are common.
            self._add_contents(value, depth)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif is_array(value) or cls.__module__ == "numpy":
            self._add_array(value)
        elif isinstance(value, StreamWrapper | io.IOBase):
            name = getattr(value, "name", None)
            self.add_value(name if isinstance(name, str) else None, 0)
            self.parts.append((Kind.HIDDEN, b""))
        else:
            self._add_contents(value, depth)

    def _add_text(self, text: str) -> None:
        if "/" not in text or "\n" in text or len(text) >= 1024:
            self._add(Kind.TEXT, text.encode(errors="replace"))
            return
        folder, _, name = text.encode(errors="replace").rpartition(b"/")
        self._add(Kind.FILE, name)
        self.parts.append((Kind.FOLDER, folder))

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self._add(Kind.SHAPE, repr(tuple(tensor.shape)).encode())
        if not (tensor.is_cpu and tensor.layout is torch.strided):
            self.parts.append((Kind.HIDDEN, b""))
        elif tensor.numel():
            dense = tensor.detach().contiguous()
            size = min(dense.nbytes, _BYTES)
            kind = Kind.SIGNAL if dense.is_floating_point() or dense.dtype is torch.uint8 else Kind.TEXT
            # `data_ptr` would make a copy of a whole tensor that the loader copies only on a write.
            address = getattr(dense, "const_data_ptr", dense.data_ptr)()
            for offset in 0, dense.nbytes - size:
                self._add(kind, ctypes.string_at(address + offset, size))

    def _add_array(self, array: Any) -> None:
        count = _BYTES // max(array.itemsize, 1)
        self._add(Kind.SHAPE, repr(array.shape).encode())
        if array.dtype.hasobject:
            self.parts.append((Kind.HIDDEN, b""))
        else:
            kind = Kind.SIGNAL if array.dtype.kind == "f" or array.dtype == "uint8" else Kind.TEXT
            self._add(kind, array.flat[:count].tobytes() + array.flat[-count:].tobytes())

    def _add_contents(self, value: Any, depth: int) -> None:
        contents, is_whole = _contents(value) if depth else ([], False)
        if contents:
            first, *contents = contents
            self._add(Kind.SHAPE, (first if type(first) is str else f"{first};").encode())
        for each in contents:
            if self._left:
                self.add_value(each, depth - 1)
        if not (is_whole and self._left):
            self.parts.append((Kind.HIDDEN, b""))

    def _add(self, kind: Kind, data: bytes) -> None:
        if self._left:
            self.parts.append((kind, data))
            self._left -= 1


class _FieldReader(_PartReader):
    """Reads a little more than the checksums in saved states do.

    It makes a fixed number of parts of a list in an item, so that later fields keep their places.
    """

    def _add_contents(self, value: Any, depth: int) -> None:
        start = len(self.parts)
        super()._add_contents(value, depth)
        if type(value) in (list, tuple):
            if len(value) > 2 * _ENDS and set(map(type, tokens := value[:_BYTES])) == {int}:
                self._add(Kind.TEXT, b"%d" % hash(tuple(tokens)))  # Its ends may be a prompt and padding.
        elif depth and not isinstance(value, Collection):
            named = named_parts(value)
            if all(name.startswith("_") for name in named):  # It shows its content through properties.
                for name in sorted(named):
                    self.add_value(named[name], depth - 1)
        if type(value) is not list or depth == _DEPTH or len(set(map(type, value[:_ENDS]))) > 1:
            return
        joined = {Kind.SHAPE: b"", Kind.TEXT: b"", Kind.SIGNAL: b""}
        for kind, data in self.parts[start:]:
            merged = _MERGED.get(kind, kind)
            joined[merged] = joined.get(merged, b"") + data
        self.parts[start:] = joined.items()


class _FullReader(_PartReader):
    """Collects every part of a value. Other objects count by what pickle would save of them."""

    def __init__(self) -> None:
        super().__init__()
        self._left = sys.maxsize
        self._parents: list[int] = []  # A value may contain itself.

    def add_value(self, value: Any, depth: int) -> None:
        if type(value) in _PLAIN or (type(value) is list and _PLAIN.issuperset(map(type, value))):
            self.parts.append((Kind.TEXT, ascii(value).encode()))
        elif type(value) in (dict, list, tuple):
            self._add_contents(value, depth)
        elif isinstance(value, bytes | bytearray | memoryview):
            self.parts.append((Kind.SIGNAL, bytes(value)))
        elif isinstance(value, io.BytesIO | io.StringIO) and not value.closed:
            self.add_value(value.getvalue(), depth)
        else:
            super().add_value(value, depth)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        for each in tensor.unbind() if tensor.is_nested else [tensor]:
            self.add_value((f"{each.dtype} {each.shape}", tensor_bytes(each.to_dense())), 0)

    def _add_array(self, array: Any) -> None:
        content = array.tolist() if array.dtype.hasobject else array.tobytes()
        self.add_value((array.dtype.str, array.shape, content), 0)

    def _add_contents(self, value: Any, depth: int) -> None:
        if id(value) in self._parents:
            return
        if isinstance(value, list | tuple):
            contents = value
        elif isinstance(value, dict | Mapping):
            keys = sorted(value, key=str)
            contents = ["mapping", *keys, *[value[key] for key in keys]]
        elif isinstance(value, Set):
            contents = ["set", *sorted(map(full_digest, value))]
        else:
            contents = [type(value).__name__, *_pickled_parts(value)]
        self._add(Kind.SHAPE, b"%d" % len(contents))
        self._parents.append(id(value))
        for each in contents:
            self.add_value(each, depth)
        self._parents.pop()


def _pickled_parts(value: Any) -> list[Any]:
    try:
        _, *recipe = value.__reduce_ex__(4)
    except Exception:  # A class or function is known by its name, and a lock has no content.
        return [getattr(value, "__qualname__", None)]
    return [*recipe[:2], *(list(items or ()) for items in recipe[2:4])]


def _contents(value: Any) -> tuple[list[Any], bool]:
    """A length or a class's name, followed by the contents; and whether they tell it from other values."""
    if isinstance(value, (list, tuple)):
        ends = value if len(value) <= 2 * _ENDS else [*value[:_ENDS], *value[-_ENDS:]]
        return [len(value), *ends], True
    if isinstance(value, (dict, Mapping)):
        keys = sorted(value, key=str)
        return [len(keys), *[value[key] for key in keys[: 2 * _ENDS]]], len(keys) <= 2 * _ENDS
    if isinstance(value, Set):  # Its order differs from process to process.
        is_small = len(value) <= _PARTS
        return [len(value), sum(map(quick_digest, value)) if is_small else 0], is_small
    named = named_parts(value)
    public = sorted(name for name in named if not name.startswith("_"))
    return [type(value).__name__, *(named[name] for name in public)], 0 < len(public) == len(named)


class Field(NamedTuple):
    """One place in the items of a sequence."""

    kind: int
    checksum: int  # Of its values so far, in order.
    first: int
    step: int  # What each position has added to an integer, or 0 if it does not count positions.
    varies: bool


class Summary(NamedTuple):
    """The items that have been sampled from one pass of a stage. It holds none of their content."""

    position: int = 0  # Of the last one, from 1.
    fields: tuple[Field, ...] = ()

    def with_item(self, position: int, values: list[tuple[Kind, int]]) -> Summary:
        fields = list(self.fields)
        for index, (kind, value) in enumerate(values):
            if index == len(fields):
                fields.append(Field(int(kind), 0, value, 0, position > 1))
            known, checksum, first, step, varies = fields[index]
            if position == 2 and kind is Kind.INTEGER:
                step = value - first
            elif step and value != first + step * (position - 1):
                step = 0
            root = first if kind is Kind.FOLDER else 0
            checksum = (checksum * 1_000_003 + value - root) % _PRIME
            fields[index] = Field(known, checksum, first, step, varies or value != first)
        return Summary(position, tuple(fields))

    def without_folders(self) -> Summary:
        """For a pass that goes on in another run, whose root may not be that of the first item."""
        fields = (
            each._replace(kind=int(Kind.FOLDERS)) if each.kind == Kind.FOLDER else each
            for each in self.fields
        )
        return Summary(self.position, tuple(fields))

    def matches(self, other: Summary) -> bool:
        """Whether the items were equal in every field, though perhaps under another root."""
        return self.position == other.position and (
            len(agreeing(self, other)) == len(self.fields) == len(other.fields)
        )

    def plain(self) -> tuple[int, tuple[tuple[Any, ...], ...]]:
        return self.position, tuple(map(tuple, self.fields))

    @classmethod
    def from_plain(cls, plain: Any) -> Summary:
        return cls(plain[0], tuple(Field(*each) for each in plain[1]))


def fields_of(parts: list[Part]) -> list[tuple[Kind, int]]:
    """A number for each field of an item."""
    values = [(kind, _number_for(kind, data)) for kind, data in parts if kind <= Kind.FOLDER]
    if len(values) > _FIELDS:
        rest = [value for kind, value in values[_FIELDS:] if kind is not Kind.FOLDER]
        values[_FIELDS:] = [(values[_FIELDS][0], zlib.crc32(repr(rest).encode()))]
    return values


def _number_for(kind: Kind, data: bytes) -> int:
    if kind is Kind.FOLDER:  # A sum, so that the root cancels out of the difference between two folders.
        return sum(map(zlib.crc32, data.split(b"/")))
    return int(data[:-1]) if kind is Kind.INTEGER and len(data) < 20 else zlib.crc32(data)


def whole_digest(parts: list[Part]) -> int | None:
    """With every path in full. None for an item that cannot be read well enough to call it a copy."""
    digest = 0
    for kind, data in parts:
        if kind is Kind.HIDDEN:
            return None
        digest = zlib.crc32(data, digest)
    return digest


class Verdict(Enum):
    """What two summaries of the same positions show."""

    SAME = auto()  # The same samples, though perhaps with other content.
    UNCLEAR = auto()  # Other samples, or else noise beside a key.
    DIFFERENT = auto()


def agreeing(one: Summary, other: Summary) -> set[int]:
    """The indices of the fields that are equal in all the items."""
    pairs = enumerate(zip(one.fields, other.fields, strict=False))
    return {
        index
        for index, (ours, theirs) in pairs
        if ours.checksum == theirs.checksum or Kind.FOLDERS in (ours.kind, theirs.kind)
    }


def compare(one: Summary, other: Summary, *, is_last: bool, only: Collection[int] | None = None) -> Verdict:
    """Two sequences differ if no field that varies agrees, apart from any that counts positions.

    Args:
        is_last: No later items will be compared, so there is no waiting for a constant field to vary.
        only: The fields to go by, if the others are known to be noisy.
    """
    equal = agreeing(one, other)
    # Folders often reuse names, so the name of a file agrees only if its folder does.
    equal -= {
        index - 1 for index, each in enumerate(one.fields) if each.kind == Kind.FOLDER and index not in equal
    }
    fields = [
        (index in equal, ours, ours.varies or theirs.varies or _stands_alone(one, ours))
        for index, (ours, theirs) in enumerate(zip(one.fields, other.fields, strict=False))
        if (only is None or index in only) and Kind.FOLDERS not in (ours.kind, theirs.kind)
    ]
    differing = [field for agrees, field, varies in fields if varies and not agrees]
    if not differing:
        return Verdict.SAME
    if any(agrees and varies and not field.step for agrees, field, varies in fields):
        # Shards often reuse keys, so equal keys from other files prove little.
        other_files = any(field.kind in (Kind.FILE, Kind.FOLDER) for field in differing)
        return Verdict.UNCLEAR if other_files else Verdict.SAME
    steady = [field for agrees, field, _ in fields if agrees and field.kind not in (Kind.SHAPE, Kind.FOLDER)]
    may_be_noise = all(field.kind == Kind.SIGNAL for field in differing)
    if may_be_noise and any(field.step for field in steady):
        return Verdict.UNCLEAR
    if steady and not is_last and one.position < (_LONG_LABEL_RUN if may_be_noise else _LABEL_RUN):
        return Verdict.SAME
    return Verdict.DIFFERENT


def _stands_alone(summary: Summary, field: Field) -> bool:
    """A single item shows no variation, so its content has to do. A single path may be a root, though."""
    return summary.position == 1 and field.kind < Kind.SHAPE
