"""Pickle an item, with its large tensors and arrays set aside as raw buffers."""

from __future__ import annotations

import importlib
import operator
import pickle
import sys
import weakref
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from safeloader.channel.segments import span_at, view_of
from safeloader.errors import WorkerError
from safeloader.isolation.pickling import find_culprit

# Name a class that cannot be imported, such as a local one, so that the main process finds its own.

_ids_in_parent: dict[type, int] = {}
_found: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()


def adopt(ids_in_parent: dict[type, int]) -> None:
    """In a spawned process. A forked one needs nothing: its classes are where the parent's are."""
    _ids_in_parent.update(ids_in_parent)


def is_importable(cls: type) -> bool:
    try:
        return operator.attrgetter(cls.__qualname__)(sys.modules[cls.__module__]) is cls
    except (AttributeError, KeyError):
        return False


def token_of(cls: type) -> tuple[int, str]:
    return _ids_in_parent.get(cls, id(cls)), cls.__name__


def find_class(address: int, name: str) -> type:
    found = _found.get((address, name))
    if found is not None:
        return found
    pending: list[type] = [object]
    seen: set[int] = set()
    while pending:
        cls = pending.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            if cls.__name__ == name and token_of(cls) == (address, name):
                _found[address, name] = cls
                return cls
            pending.extend(type.__subclasses__(cls))
    raise LookupError(f"the class {name} was made inside the worker; define it at the top of a module")


LARGE_BYTES = 128 * 1024

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# A tensor subclass that overrides one of these may keep its data anywhere.
_SELF_PICKLING = ("__reduce__", "__reduce_ex__", "__torch_dispatch__")


class Encoder:
    """Pickles one item at a time."""

    def __init__(self) -> None:
        # The last item's large buffers. They alias its memory: copy them before the source runs again.
        self.buffers: list[memoryview] = []
        self._written: list[Any] = []
        self._pickler = self._new_pickler()

    def encode(self, item: object) -> bytes:
        written = self._written
        try:
            self._pickler.dump(item)
        except BaseException:
            self._start_afresh()
            self.buffers.clear()
            raise
        if len(written) == 1:
            self._pickler.clear_memo()
            return written.pop()  # type: ignore[no-any-return]
        data = b"".join(written)
        self._start_afresh()  # Clearing the memo that a big item has grown would slow every later one.
        return data

    def _start_afresh(self) -> None:
        self._written.clear()
        self._pickler = self._new_pickler()

    def _new_pickler(self) -> pickle.Pickler:
        file = SimpleNamespace(write=self._written.append)
        return _ItemPickler(file, protocol=5, buffer_callback=self._stays_inline)

    def _stays_inline(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) < LARGE_BYTES:
            return True
        self.buffers.append(raw)
        return False


def unsendable(item: object, where: str, error: Exception) -> WorkerError:
    path, culprit = find_culprit(item, Encoder().encode) or ("", item)
    inside = f": item{path} is a {type(culprit).__name__}" if path else ""
    return WorkerError(
        f"An item of type {type(item).__name__} from {where} cannot be pickled{inside} ({error}). "
        "Turn it into plain data, or drop it, before it leaves the process."
    )


class _ItemPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is FunctionType:
            return NotImplemented
        if issubclass(cls, torch.Tensor):
            return _reduce_tensor(value)
        if issubclass(cls, type):
            if value.__module__ == "builtins" or is_importable(value):
                return NotImplemented
            return find_class, token_of(value)
        numpy = sys.modules.get("numpy")
        if numpy and cls is numpy.ndarray:
            return _reduce_array(value)
        if numpy and isinstance(value, numpy.number) and value.dtype.type is cls and value.dtype.kind != "m":
            return _scalar_from, (value.tobytes(), value.dtype.char)
        return NotImplemented


def _reduce_array(array: Any) -> Any:
    flags, dtype = array.flags, array.dtype
    if not (flags.writeable and flags.forc):
        # As it is, it would arrive read-only, or be copied into the pickle.
        return _reduce_array(array.copy())
    if flags.c_contiguous and dtype.isbuiltin == 1 and dtype.kind in "biufc" and array.size:
        # NumPy's own recipe spends most of a small array's time on the dtype.
        return _array_from, (pickle.PickleBuffer(array), dtype.char, array.shape)
    return array.__reduce_ex__(5)


def _array_from(buffer: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    return (sys.modules.get("numpy") or importlib.import_module("numpy")).ndarray(shape, dtype, buffer)


def _scalar_from(data: bytes, dtype: str) -> Any:
    return _array_from(data, dtype, ())[()]


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Only the tensor's own elements. torch would pickle the whole storage that it is a view of."""
    cls = type(tensor)
    if cls is torch.Tensor and not tensor.requires_grad and not vars(tensor):
        return _reduce_plain_tensor(tensor)
    if any(getattr(cls, name) is not getattr(torch.Tensor, name) for name in _SELF_PICKLING):
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.layout is not torch.strided or tensor.is_nested:
            return NotImplemented
        # torch's own recipe knows how a subclass gets its class and attributes back.
        state = torch._utils._get_obj_state(tensor)
        contents = (tensor.detach(), tensor.requires_grad)
    return torch._tensor._rebuild_from_type_v2, (_with_requires_grad, cls, contents, state)


def _reduce_plain_tensor(tensor: torch.Tensor) -> Any:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    if not tensor.is_cpu or tensor.is_quantized:
        return tensor.clone().__reduce_ex__(5)
    if not tensor.numel():
        return _empty_tensor, (_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    strides = None
    if not tensor.is_contiguous():
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if tensor.permute(order).is_contiguous():  # Dense in another order, as channels_last is.
            strides = tensor.stride()
        else:
            tensor = tensor.contiguous()
    buffer = pickle.PickleBuffer(view_of(span_at(tensor.data_ptr(), tensor), tensor.nbytes))
    return _tensor_from, (buffer, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), strides)


def _with_requires_grad(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.requires_grad_(requires_grad)


def _empty_tensor(dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")


def _tensor_from(buffer: Any, dtype: str, shape: tuple[int, ...], strides: Any) -> torch.Tensor:
    flat = torch.frombuffer(buffer, dtype=_DTYPES[dtype])
    if len(shape) == 1:
        return flat
    # In place, because a view could not be detached in place.
    return flat.resize_(shape) if strides is None else flat.as_strided_(shape, strides)
