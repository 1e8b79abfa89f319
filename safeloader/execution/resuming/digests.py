"""A quick checksum of an item, with which a resume checks itself. It reads a bounded part of a large one."""

from __future__ import annotations

import ctypes
import io
import zlib
from collections.abc import Iterator, Mapping, Set
from itertools import islice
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
    digest = 0
    try:
        for part in islice(_parts(item, 6), _PARTS):
            digest = zlib.crc32(part, digest)
    except Exception as error:  # Such an item is known by what could be read of it.
        raise_if_from_handler(error)
    return digest


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if type(value) in _NUMBERS:
        yield f"{value!r};".encode()
    elif isinstance(value, str | PurePath):
        yield _without_folder(str(value)[:_BYTES]).encode(errors="replace")
    elif isinstance(value, bytes | bytearray):
        yield bytes(value[:_BYTES]) + value[-_BYTES:]
    elif isinstance(value, torch.Tensor):
        yield from _tensor_parts(value)
    elif is_array(value) or type(value).__module__ == "numpy":
        count = _BYTES // max(value.itemsize, 1)
        yield repr(value.shape).encode()
        if not value.dtype.hasobject:
            yield value.flat[:count].tobytes() + value.flat[-count:].tobytes()
    elif isinstance(value, StreamWrapper | io.IOBase):  # Reading it would take it from the user.
        name = getattr(value, "name", None)
        yield from _parts(name if isinstance(name, str) else None, 0)
    elif depth:
        for each in _contents(value):
            yield from _parts(each, depth - 1)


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
    if isinstance(value, Set):  # Its order differs from process to process.
        return [len(value), sum(map(quick_digest, value)) if len(value) <= _PARTS else 0]
    if isinstance(value, Mapping):
        return [len(value), *(value[key] for key in sorted(value, key=str)[: 2 * _ENDS])]
    if isinstance(value, list | tuple):
        return [len(value), *(value if len(value) <= 2 * _ENDS else [*value[:_ENDS], *value[-_ENDS:]])]
    public = {name: each for name, each in named_parts(value).items() if not name.startswith("_")}
    return [type(value).__name__, *(public[name] for name in sorted(public))]
