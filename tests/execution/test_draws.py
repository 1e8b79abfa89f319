"""The saved states of the global generators, which are read again only when their memory has changed."""

import random

import numpy as np
import pytest
import torch

from safeloader.execution.state import draws
from safeloader.isolation.generators import generators_untouched

# Every second normal number comes from a spare, and leaves the words of the state as they were.
DRAWS = {
    "random": [random.random, lambda: random.gauss(0, 1), lambda: random.getrandbits(1)],
    "numpy": [np.random.random, np.random.standard_normal, lambda: np.random.randint(2)],
    "torch": [lambda: torch.rand(()).item(), lambda: torch.randn(()).item()],
}


@pytest.fixture(autouse=True)
def _untouched():
    with generators_untouched():
        yield


@pytest.mark.parametrize(("name", "draw"), [(name, each) for name in DRAWS for each in DRAWS[name]])
def test_each_draw_shows_and_can_be_repeated(name, draw):
    for _ in range(700):  # Past the point where the 624 words are made anew.
        before = draws.current()
        value = draw()
        assert list(draws.changed(after := draws.current(), before)) == [name]
        draws.restore(before)
        assert draws.current() == before
        assert draw() == value
        assert draws.current() == after


def test_a_bit_generator_that_the_script_has_put_in_is_followed():
    own = np.random.get_bit_generator()
    draws.current()
    np.random.set_bit_generator(np.random.MT19937(1))
    try:
        before, value = draws.current(), np.random.random()
        draws.restore(before)
        assert np.random.random() == value
    finally:
        np.random.set_bit_generator(own)
