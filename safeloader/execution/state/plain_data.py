"""Serialise plain data, arrays and tensors in a form whose loading runs no code."""

from __future__ import annotations

import collections
import io
import pickle
import random
import sys
from typing import Any

import torch

from safeloader.execution.state.draws import tensor_bytes


def dumps(value: object) -> bytes:
    """Raises a `pickle.PicklingError` that names the type of anything else."""
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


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


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if any(each is value or each is kind for each in _ALLOWED.values()):
            return NotImplemented
        if kind is torch.Tensor and value.layout is torch.strided and not value.is_quantized:
            dense = value.detach().cpu().resolve_conj().contiguous()
            return _tensor, (tensor_bytes(dense), str(value.dtype).partition(".")[2], tuple(value.shape))
        numpy = sys.modules.get("numpy")
        is_numpys = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
        if numpy and is_numpys and value.dtype.kind not in "OV" and value.dtype.itemsize:
            return _array, (value.tobytes(), value.dtype.str, value.shape if kind is numpy.ndarray else None)
        raise pickle.PicklingError(f"a {kind.__name__} is not plain data, a tensor or an array")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return _ALLOWED[name]
