import pytest

from tests.runtime.stress import FAULTS, run_rounds


@pytest.mark.soak
def test_random_faults_give_the_right_items_or_the_right_exception():
    assert set(run_rounds(range(30))) == set(FAULTS)
