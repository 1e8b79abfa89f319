import itertools

import pytest

from safeloader.graph.plan import Plan

from tests.linting.stages import fetch, same
from tests.support import W


def labels(pipe):
    return [step.label for step in Plan(pipe).flow.steps[1:]]


@pytest.mark.parametrize(
    ("buckets", "key", "inner"), list(itertools.product((1, 3), (None, sorted), (True, False)))
)
def test_bucketbatch_is_one_step(buckets, key, inner):
    plain_shuffle = ["shuffle"] if not inner and (buckets > 1 or not key) else []
    expected = [*plain_shuffle, "bucketbatch(2)" if key or inner else "batch(2)"]
    assert labels(W(8).shuffle().bucketbatch(2, False, 5, buckets, key, inner)) == ["shuffle", *expected]


def test_other_expanded_calls_are_one_step_each():
    assert labels(W(8).max_token_bucketize(9).async_map_batches(fetch, 2)) == [
        "max_token_bucketize(9)",
        "async_map_batches(fetch)",
    ]
    assert labels(W(8).round_robin_demux(2)[1]) == ["round_robin_demux", "round_robin_demux[1]"]
    cached = W(8).on_disk_cache(str, hash_dict={}).map(same).end_caching(same_filepath_fn=True)
    assert labels(cached) == ["on_disk_cache", "map(same)", "end_caching"]
