"""torch's `default_collate`, with a quicker way for columns of Python numbers."""

from __future__ import annotations

import contextlib
from array import array
from typing import Any

import torch
from torch.utils.data import DataChunk
from torch.utils.data._utils import collate as theirs

_FORMATS = {int: ("q", torch.int64), float: ("d", torch.float64)}
_OWN_FUNCTIONS = {int: theirs.collate_int_fn, float: theirs.collate_float_fn}


def collate(batch: Any) -> Any:
    # A `DataChunk` iterates in Python, which torch would pay for once in each column.
    has_columns = type(batch) is DataChunk and batch and type(batch[0]) in (dict, tuple, list)
    functions: dict[Any, Any] = dict(theirs.default_collate_fn_map)
    for kind, function in _OWN_FUNCTIONS.items():
        if functions.get(kind) is function:  # Users may register their own.
            functions[kind] = _collate_numbers
    return theirs.collate(batch.copy() if has_columns else batch, collate_fn_map=functions)


def _collate_numbers(column: Any, *, collate_fn_map: Any = None) -> Any:
    """`torch.tensor` takes five times as long for each number as `array` does."""
    kind = int if isinstance(column[0], int) else float
    if set(map(type, column)) == {kind}:
        code, dtype = _FORMATS[kind]
        with contextlib.suppress(OverflowError):
            return torch.asarray(array(code, column), dtype=dtype, copy=True)
    return _OWN_FUNCTIONS[kind](column)
