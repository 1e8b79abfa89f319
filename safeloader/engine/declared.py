"""The state that user code declares with `state_dict` and `load_state_dict`, and the data that it may hold.

`dumps` and `loads` serialise plain data, arrays and tensors in a form whose loading runs no code.
"""

from __future__ import annotations

import collections
import io
import pickle
import random
import sys
from functools import partial
from types import MethodType
from typing import Any

import torch

from safeloader.engine.node import CannotSeek
from safeloader.errors import raise_if_from_handler
from safeloader.graph.model import Stage
from safeloader.graph.parts import attributes_of
from safeloader.graph.table import has_method
from safeloader.isolation.arrays import tensor_bytes

_SCALARS = (type(None), bool, int, float)


def declaring(value: Any) -> Any:
    """The object behind `value` that has both methods, or None. A module's weights are no position."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__self__
    declares = has_method(value, "state_dict") and has_method(value, "load_state_dict")
    return value if declares and not isinstance(value, torch.nn.Module) else None


def declared_by(stage: Stage) -> Any:
    """The stage itself, its function or its data, whichever declares a state."""
    spec, settings = stage.spec, vars(stage.pipe)
    if (itself := declaring(stage.pipe)) is not None or spec.opaque or "scheduled_tasks" in settings:
        return itself  # The calls of a thread pool are in no fixed order.
    data = None if settings.get("deepcopy") else settings.get(spec.data or "")
    return declaring(settings.get(spec.function) if spec.function else data)


def scalars_of(value: object) -> dict[str, Any]:
    return {name: each for name, each in attributes_of(value).items() if type(each) in _SCALARS}


class Declared:
    """Saves and loads one object's state."""

    def __init__(self, target: Any, initial: dict[str, Any]) -> None:
        """`initial` has its scalar attributes as they were before the first epoch."""
        self.target = target
        self._initial = initial

    def dump(self) -> Any:
        now = scalars_of(self.target)
        moved = {name: each for name, each in now.items() if self._initial.get(name, ...) != each}
        try:
            data = dumps(self.target.state_dict())
        except pickle.PicklingError as error:
            problem = f"cannot be saved: {error}"
        except Exception as error:  # Such as a stage that has a state only once it runs.
            raise_if_from_handler(error)
            problem = f"raised {error!r}"
        else:
            return data, moved, [name for name in now if name not in moved]
        raise CannotSeek(f"{type(self.target).__name__}.state_dict() {problem}")

    def is_empty(self) -> bool:
        return bool(self.dump()[0] == dumps({}))

    def load(self, saved: Any, *, idle: bool) -> None:
        data, moved, unmoved = saved
        self.target.load_state_dict(loads(data))
        if idle:
            # Many a load_state_dict only notes where the next pass starts, and no pass was under way.
            initial = {name: self._initial[name] for name in unmoved if name in self._initial}
            attributes_of(self.target).update(initial | moved)


def dumps(value: object) -> bytes:
    """Raises a `pickle.PicklingError` that names the type of anything else."""
    file = io.BytesIO()
    _PlainPickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(data)).load()


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if data:
        tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return tensor


def _array(data: bytes, dtype: str, shape: tuple[int, ...] | None) -> Any:
    import numpy

    values = numpy.frombuffer(bytearray(data), dtype)
    return values[0] if shape is None else values.reshape(shape)


_ALLOWED: dict[str, Any] = {
    each.__name__: each
    for each in (
        *(_tensor, _array, random.Random, complex, range, slice, bytearray, list, dict, set, int, float),
        *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
    )
}


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if any(each is value or each is kind for each in _ALLOWED.values()):
            return NotImplemented
        if kind is torch.Tensor and value.layout is torch.strided and not value.is_quantized:
            return _tensor, (tensor_bytes(value), str(value.dtype).partition(".")[2], tuple(value.shape))
        numpy = sys.modules.get("numpy")
        is_numpys = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
        if numpy and is_numpys and value.dtype.kind not in "OV" and value.dtype.itemsize:
            return _array, (value.tobytes(), value.dtype.str, value.shape if kind is numpy.ndarray else None)
        raise pickle.PicklingError(f"a {kind.__name__} is not plain data, a tensor or an array")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return _ALLOWED[name]
