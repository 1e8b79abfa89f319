"""The saved states of the global generators, and of any other."""

import random

import numpy as np
import pytest
import torch

from safeloader import rng

# Every second normal number comes from a spare, and leaves the words of the state as they were.
DRAWS = {
    "random": [random.random, lambda: random.gauss(0, 1), lambda: random.getrandbits(1)],
    "numpy": [np.random.random, np.random.standard_normal, lambda: np.random.randint(2)],
    "torch": [lambda: torch.rand(()).item(), lambda: torch.randn(()).item()],
}


@pytest.fixture(autouse=True)
def _untouched():
    with rng.generators_untouched():
        yield


@pytest.mark.parametrize(("name", "draw"), [(name, each) for name in DRAWS for each in DRAWS[name]])
def test_each_draw_shows_and_can_be_repeated(name, draw):
    for _ in range(700):  # Past the point where the 624 words are made anew.
        before = rng.saved_states()
        value = draw()
        assert list(rng.changed_states(after := rng.saved_states(), before)) == [name]
        rng.load_states(before)
        assert rng.saved_states() == before
        assert draw() == value
        assert rng.saved_states() == after


def test_a_bit_generator_that_the_script_has_put_in_is_followed():
    own = np.random.get_bit_generator()
    rng.saved_states()
    np.random.set_bit_generator(np.random.MT19937(1))
    try:
        before, value = rng.saved_states(), np.random.random()
        rng.load_states(before)
        assert np.random.random() == value
    finally:
        np.random.set_bit_generator(own)


BITS = [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64]


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("kind", [np.random.Generator, np.random.RandomState])
def test_each_of_numpys_generators_goes_on_from_a_saved_state(kind, bits):
    saved, other = kind(bits(1)), kind(bits(2))
    saved.standard_normal(3)
    rng.set_state(other, rng.state_of(saved))
    assert other.standard_normal(9).tolist() == saved.standard_normal(9).tolist()
