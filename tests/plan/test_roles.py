import itertools

import pytest
import torch.utils.data.datapipes as torch_pipes

from safeloader.linting.scene import Scene
from safeloader.plan.roles import ROLES, Role, is_opaque, role_of

import torchdata.datapipes as torchdata_pipes

from tests.linting.stages import Custom, CustomSharder, MyMapper, MyShuffler, fetch, same
from tests.support import W


def labels(pipe):
    return [step.label for step in Scene(pipe).flow.steps[1:]]


@pytest.mark.parametrize(
    "module", [torch_pipes.iter, torch_pipes.map, torchdata_pipes.iter, torchdata_pipes.map]
)
def test_every_exported_datapipe_has_a_role(module):
    names = set(module.__all__) - {"IterDataPipe", "MapDataPipe"}
    assert [name for name in names if getattr(module, name) not in ROLES] == []


@pytest.mark.parametrize(
    ("pipe", "role", "opaque"),
    [
        (MyMapper(W(4), same), Role.TRANSFORM, False),
        (MyShuffler(W(4)), Role.SHUFFLE, False),
        (W(4).batch(2).flatmap(), Role.UNBATCH, False),
        (CustomSharder(W(4)), Role.SHARD, True),
        (Custom(W(4)), Role.UNKNOWN, True),
    ],
)
def test_a_stage_is_known_by_its_base_or_its_methods(pipe, role, opaque):
    assert (role_of(pipe), is_opaque(pipe)) == (role, opaque)


@pytest.mark.parametrize(
    ("buckets", "key", "inner"), list(itertools.product((1, 3), (None, sorted), (True, False)))
)
def test_bucketbatch_is_one_step(buckets, key, inner):
    expected = ["bucketbatch(2)"] if key or inner else ["shuffle", "batch(2)"]
    assert labels(W(8).shuffle().bucketbatch(2, False, 5, buckets, key, inner)) == ["shuffle", *expected]


def test_other_expanded_calls_are_one_step_each():
    assert labels(W(8).max_token_bucketize(9).async_map_batches(fetch, 2)) == [
        "max_token_bucketize(9)",
        "async_map_batches(fetch)",
    ]
    assert labels(W(8).round_robin_demux(2)[1]) == ["round_robin_demux", "round_robin_demux[1]"]
    cached = W(8).on_disk_cache(str, hash_dict={}).map(same).end_caching(same_filepath_fn=True)
    assert labels(cached) == ["on_disk_cache", "map(same)", "end_caching"]
