"""Reduce a sample to 64 bits that depend on its content alone, in whichever process it was made."""

from __future__ import annotations

import contextlib
import copyreg
import ctypes
import io
import reprlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from hashlib import blake2b
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.errors import ConfigError
from safeloader.isolation.arrays import is_array

_BY_REPR = frozenset({type(None), bool, float, complex, str, range})
_SHOWN_VALUES = 4
_LABEL_LENGTH = 120
_LABELLED = 128  # The first samples are described, in case they turn out to be examples.


@dataclass
class Digester:
    """Gives the digests of the samples in an item, and descriptions of a few."""

    split: Callable[[Any], list[Any]]
    key: Callable[[Any], Any] | None
    key_may_fail: bool  # The samples may have another form here than the one that the key was written for.
    wanted: set[int]  # To be described. Each is taken out when it has been.
    count: int = 0

    def __call__(self, item: Any) -> tuple[list[int], dict[int, str]]:
        digests, labels = [], {}
        for identity in map(self._identify, self.split(item)):
            digests.append(digest := digest_of(identity))
            self.count += 1
            if self.count <= _LABELLED or digest in self.wanted:
                self.wanted.discard(digest)
                with contextlib.suppress(Exception):  # An example is not worth failing for.
                    labels[digest] = label_of(identity)
        return digests, labels

    def _identify(self, sample: Any) -> Any:
        try:
            return sample if self.key is None else self.key(sample)
        except Exception as error:
            if self.key_may_fail:
                return sample
            raise ConfigError(
                f"key= raised {type(error).__name__} for the sample {label_of(sample)}. It gets one sample, "
                "as it is before any batch or collate."
            ) from error


def digest_of(sample: object) -> int:
    return int.from_bytes(_hashed(sample, []), "little", signed=True)


def label_of(sample: object) -> str:
    """A short description, for a report's examples."""
    text = " ".join(_LABELS.repr(sample).split())
    return text if len(text) <= _LABEL_LENGTH else f"{text[: _LABEL_LENGTH - 3]}..."


def _hashed(value: object, parents: list[int]) -> bytes:
    hasher = blake2b(digest_size=8)
    _feed(value, hasher.update, parents)
    return hasher.digest()


def _feed(value: Any, write: Callable[[Any], None], parents: list[int]) -> None:
    """Every part says where it ends, so that no two different values write the same bytes."""
    kind = type(value)
    if kind is int:
        write(b"%x;" % value)
    elif kind in _BY_REPR:
        write(f"={value!a};".encode())
    elif isinstance(value, bytes | bytearray | memoryview):
        write(b"bytes %d;" % len(value))
        write(bytes(value))
    elif id(value) in parents:
        write(b"parent %d;" % parents.index(id(value)))
    else:
        parents.append(id(value))
        _feed_composite(value, write, parents)
        parents.pop()


def _feed_composite(value: Any, write: Callable[[Any], None], parents: list[int]) -> None:
    if isinstance(value, list | tuple):
        write(b"[")
        for part in value:
            _feed(part, write, parents)
        write(b"]")
    elif isinstance(value, dict) and all(
        type(name) is str for name in value
    ):  # The usual sample, made quick.
        names = sorted(value)
        write(f"fields {names!a};".encode())
        for name in names:
            _feed(value[name], write, parents)
    elif isinstance(value, Mapping | Set):
        parts = value.items() if isinstance(value, Mapping) else value
        write(b"{%d;" % len(value) + b"".join(sorted(_hashed(part, parents) for part in parts)))
    elif isinstance(value, torch.Tensor) and not value.is_nested:
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        dense = dense.detach().cpu().resolve_conj().resolve_neg().contiguous()
        write(f"tensor {value.dtype} {tuple(value.shape)};".encode())
        write(ctypes.string_at(dense.data_ptr(), dense.nbytes))
    elif is_array(value) and not value.dtype.hasobject:
        write(f"array {value.dtype.newbyteorder('=')} {value.shape};".encode())
        write(value.astype(value.dtype.newbyteorder("="), copy=False).tobytes())
    else:
        write(f"<{type(value).__qualname__}>".encode())
        _feed(_contents_of(value), write, parents)


def _contents_of(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.unbind()
    if is_array(value):
        return value.tolist()
    if isinstance(value, type | FunctionType | ModuleType):
        return value.__name__
    if isinstance(value, StreamWrapper | io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        return str(getattr(value, "name", None))  # Reading it could block, or spoil the streams after it.
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # A lock or a handle, which has no content to compare.
        return None
    if isinstance(recipe, str):
        return recipe
    return [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]


class _Labels(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, bytes):
            return f"{x[:24]!r}{'...' if len(x) > 24 else ''}"
        if is_array(x) or (isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested):
            name, flat = "array" if is_array(x) else "tensor", x.reshape(-1)
            values = self.repr1(flat[:_SHOWN_VALUES].tolist() if x.ndim else x.tolist(), level)
            return f"{name}({values}, shape={tuple(x.shape)})" if x.ndim else f"{name}({values})"
        return super().repr1(x, level)


_LABELS = _Labels()
