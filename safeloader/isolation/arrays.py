"""Tensors, NumPy arrays and memory maps, handled without importing NumPy."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any

import torch


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)


def is_dense_tensor(value: Any) -> bool:
    """Whether it is an ordinary tensor on the CPU, whose bytes are all there is to it."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    return is_plain and not (value.is_nested or value.is_quantized)


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def is_read_only(value: Any) -> bool:
    if is_array(value):
        return not value.flags.writeable
    if (numpy := sys.modules.get("numpy")) and issubclass(type(value), numpy.generic):
        return not isinstance(value, numpy.void)
    if type(value) in (mmap.mmap, memoryview):
        with memoryview(value) as view:
            return view.readonly
    return False


def root_of(array: Any) -> Any:
    """The array that `array` is a view of, or itself."""
    while is_array(array.base):
        array = array.base
    return array


def layout_in(root: Any, view: Any) -> tuple[Any, ...]:
    offset = view.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    return view.shape, view.dtype, offset, view.strides


def view_on(root: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return sys.modules["numpy"].ndarray(shape, dtype, root.ravel(order="K"), offset, strides)


def reopen(file: tuple[Any, ...], layout: tuple[Any, ...]) -> Any:
    """A view of a read-only memory map, in another process."""
    import numpy

    path, dtype, offset, shape, order = file
    return view_on(numpy.memmap(path, dtype, "r", offset, shape, order), *layout).view(numpy.memmap)


def reduce_memory_map(array: Any) -> Any:
    root = root_of(array)
    if not is_read_only(root) or not isinstance(root.base, mmap.mmap) or not getattr(root, "filename", None):
        return NotImplemented
    file = (root.filename, root.dtype, root.offset, root.shape, "C" if root.flags.c_contiguous else "F")
    return reopen, (file, layout_in(root, array))
