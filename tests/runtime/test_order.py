import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from safeloader.workers.passes import shares, turn_order


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 6) | st.just(math.inf), min_size=1, max_size=5), st.integers(0, 30))
def test_shares_and_the_next_turn_match_a_merge_item_by_item(lengths, count):
    merged = [worker for turn in range(40) for worker, length in enumerate(lengths) if turn < length]
    supplied = Counter(merged[:count])
    taken = shares(count, lengths)
    assert taken == [supplied[worker] for worker in range(len(lengths))]
    following = [worker for worker in turn_order(taken) if taken[worker] < lengths[worker]]
    assert following == merged[count : count + len(following)]
