import random

import pytest

from safeloader.plan.analysis.seeding import was_seeded


@pytest.mark.parametrize("seed", [0, 1, -7, 2**32, 2**200, 0.5, "a name", b"bytes"])
def test_any_seed_is_recognised(seed):
    assert was_seeded(random.Random(seed)) is True


def test_no_seed_is_recognised():
    assert {was_seeded(random.Random()) for _ in range(20)} == {False}


def test_a_generator_that_was_drawn_from_tells_nothing():
    generator = random.Random(0)
    generator.random()
    assert was_seeded(generator) is None
