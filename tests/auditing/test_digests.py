import copy
import pickle
import threading
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy
import pytest
import torch

from safeloader.auditing.samples import label_of
from safeloader.engine.digests import full_digest


@dataclass
class Box:
    content: object


def with_one_changed(values):
    values[len(values) // 2] += 1
    return values


DISTINCT = [
    *(None, 0, 1, -1, 2**70, 1.0, True, "1", b"1", "", "\ud800", float("nan")),
    *([], [[]], [1, 2], [2, 1], [[1], 2], [1, [2]], [12], ["a", "b"], ["ab"]),
    *({}, {1: 2}, {2: 1}, {1, 2}, deque([1]), deque([2]), Path("a"), Path("b"), Decimal(1), Decimal(2)),
    *(
        torch.zeros(4),
        torch.zeros(2, 2),
        torch.zeros(4, dtype=torch.int32),
        torch.zeros(0),
        torch.tensor(0.0),
    ),
    *(torch.ones(2, dtype=torch.bfloat16), torch.zeros(9999), with_one_changed(torch.zeros(9999))),
    *(numpy.zeros(4), numpy.zeros(9999), with_one_changed(numpy.zeros(9999)), numpy.int64(1), numpy.int64(2)),
    *(numpy.array([[1], "a"], dtype=object), numpy.array([[2], "a"], dtype=object)),
    *(Box(torch.ones(1)), Box(torch.zeros(1))),
]


def test_different_content_has_different_digests():
    assert len(set(map(full_digest, DISTINCT))) == len(DISTINCT)


def test_a_digest_survives_the_way_from_a_worker():
    assert [full_digest(pickle.loads(pickle.dumps(each))) for each in DISTINCT] == list(
        map(full_digest, DISTINCT)
    )


def test_an_image_counts_by_its_pixels():
    image = pytest.importorskip("PIL.Image")
    first, same, other = (full_digest(image.new("L", (2, 2), shade)) for shade in (0, 0, 1))
    assert first == same != other


def test_layout_and_identity_do_not_count():
    grid = torch.arange(6.0).reshape(2, 3)
    assert (
        full_digest(grid.T)
        == full_digest(grid.T.contiguous().requires_grad_())
        == full_digest(grid.T.to_sparse())
    )
    assert full_digest(grid.numpy().T) == full_digest(grid.numpy().T.copy())
    assert full_digest({"a": 1, "b": 2}) == full_digest({"b": 2, "a": 1})
    assert full_digest(Box(threading.Lock())) == full_digest(Box(threading.Lock()))
    loop = [1]
    loop.append(loop)
    assert full_digest(loop) == full_digest(copy.deepcopy(loop))


def test_a_label_is_one_short_line():
    assert label_of({"x": torch.zeros(9, 9)}) == "{'x': tensor([0.0, 0.0, 0.0, 0.0], shape=(9, 9))}"
    assert all(len(label) <= 120 and "\n" not in label for label in map(label_of, [*DISTINCT, DISTINCT]))
