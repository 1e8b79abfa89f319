"""Our way to collate gives what `default_collate` gives."""

import enum

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataChunk, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from safeloader.upstream.loading import collate

Label = enum.IntEnum("Label", "cat dog")
KINDS = [
    st.integers(-(2**64), 2**64),
    st.integers(0, 9),
    st.floats(),
    st.sampled_from([True, Label.cat, np.float64(1), np.int32(2), torch.tensor(3), None, "a"]),
]
COLUMNS = st.one_of(*(st.lists(each, min_size=1, max_size=4) for each in (*KINDS, st.one_of(KINDS))))
ROWS = st.sampled_from([lambda value: value, lambda value: {"a": value}, lambda value: (1, [value])])


def outcome(function, batch):
    try:
        with torch._tensor_str.printoptions(precision=20):
            return repr(function(batch))
    except Exception as error:
        return type(error), str(error)


@given(COLUMNS, ROWS)
def test_it_gives_the_same_tensors_and_errors(column, row):
    batch = DataChunk(list(map(row, column)))
    assert outcome(collate, batch) == outcome(default_collate, batch)


def test_a_column_owns_its_memory_and_is_on_the_default_device():
    assert collate([1, 2]).resize_(100)[:2].tolist() == [1, 2]
    with torch.device("meta"):
        assert collate([1, 2]).is_meta


def test_a_function_that_the_user_has_registered_is_used(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, int, lambda column, collate_fn_map: sum(column))
    assert collate([{"a": 1}, {"a": 2}]) == {"a": 3}
