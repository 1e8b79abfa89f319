"""A quick checksum of an item, with which a resume checks itself. It reads a bounded part of a large one."""

from __future__ import annotations

import ctypes
import io
import zlib
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any

import torch
from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.interruptions import raise_if_from_handler
from safeloader.isolation.arrays import is_array
from safeloader.plan.parts import PLAIN_TYPES, named_parts

_NUMBERS = PLAIN_TYPES - {str, bytes}
_PARTS = 512
_ENDS = 16  # Items at each end of a long list.
_BYTES = 32 * 1024  # At each end of a large buffer.


def quick_digest(item: Any) -> int:
    digest = _Digest()
    try:
        digest.add_value(item, 6)
    except Exception as error:  # Such an item is known by what could be read of it.
        raise_if_from_handler(error)
    return digest.value


class _Digest:
    """The checksum of a value's first parts."""

    value = 0
    _parts_left = _PARTS

    def add_value(self, value: Any, depth: int) -> None:
        if type(value) in _NUMBERS:
            self._add(f"{value!r};".encode())
        elif isinstance(value, (str, PurePath)):
            self._add(_without_folder(str(value)[:_BYTES]).encode(errors="replace"))
        elif isinstance(value, (bytes, bytearray)):
            self._add(bytes(value[:_BYTES]) + value[-_BYTES:])
        elif type(value) in (dict, list, tuple):  # The checks below are slow, and these are common.
            self._add_contents(value, depth)
        elif isinstance(value, torch.Tensor):
            for part in _tensor_parts(value):
                self._add(part)
        elif is_array(value) or type(value).__module__ == "numpy":
            count = _BYTES // max(value.itemsize, 1)
            self._add(repr(value.shape).encode())
            if not value.dtype.hasobject:
                self._add(value.flat[:count].tobytes() + value.flat[-count:].tobytes())
        elif isinstance(value, StreamWrapper | io.IOBase):  # Reading it would take it from the user.
            name = getattr(value, "name", None)
            self.add_value(name if isinstance(name, str) else None, 0)
        else:
            self._add_contents(value, depth)

    def _add_contents(self, value: Any, depth: int) -> None:
        contents = _contents(value) if depth else []
        if 0 < len(contents) <= self._parts_left and _NUMBERS.issuperset(map(type, contents)):
            self._add(f"{';'.join(map(repr, contents))};".encode(), len(contents))
            return
        for each in contents:
            if self._parts_left:
                self.add_value(each, depth - 1)

    def _add(self, data: bytes, parts: int = 1) -> None:
        if self._parts_left:
            self.value = zlib.crc32(data, self.value)
            self._parts_left -= parts


def _without_folder(text: str) -> str:
    """The same files give the same digest under another root."""
    return text.rpartition("/")[2] if "/" in text and "\n" not in text and len(text) < 1024 else text


def _tensor_parts(tensor: torch.Tensor) -> Iterator[bytes]:
    yield repr(tuple(tensor.shape)).encode()
    if tensor.is_cpu and tensor.layout is torch.strided and tensor.numel():
        dense = tensor.detach().contiguous()
        size = min(dense.nbytes, _BYTES)
        for offset in 0, dense.nbytes - size:
            yield ctypes.string_at(dense.data_ptr() + offset, size)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [len(value), *(value if len(value) <= 2 * _ENDS else [*value[:_ENDS], *value[-_ENDS:]])]
    if isinstance(value, (dict, Mapping)):
        return [len(value), *[value[key] for key in sorted(value, key=str)[: 2 * _ENDS]]]
    if isinstance(value, Set):  # Its order differs from process to process.
        return [len(value), sum(map(quick_digest, value)) if len(value) <= _PARTS else 0]
    public = {name: each for name, each in named_parts(value).items() if not name.startswith("_")}
    return [type(value).__name__, *(public[name] for name in sorted(public))]
