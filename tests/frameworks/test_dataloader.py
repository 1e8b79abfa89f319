"""A loader in a place that is meant for a dataset or for torch's DataLoader."""

import inspect

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from safeloader import SafeDataLoader2

from tests.support import W


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"shuffle": True}, {"sampler": [0]}], ids=str)
def test_a_dataloader_over_a_loader_says_what_to_do(sized, options):
    loader = SafeDataLoader2(W(4) if sized else W(4).filter(bool))
    with pytest.raises(TypeError, match="Loop over it in the DataLoader's place"):
        next(iter(DataLoader(loader, **options)))
    with pytest.raises(TypeError, match="is not a dataset"):
        DistributedSampler(loader, 2, 0)


def test_code_that_probes_a_loader_finds_no_dataset():
    loader = SafeDataLoader2(W(4))
    for name in ("__getitem__", "dataset", "batch_size"):
        assert not hasattr(loader, name)
        assert not hasattr(SafeDataLoader2, name)
    assert "seed" in dict(inspect.getmembers(loader))


def test_a_script_may_set_those_attributes():
    loader = SafeDataLoader2(W(4))
    loader.dataset, loader.batch_size = range(4), 1
    assert (loader.dataset, loader.batch_size, list(loader)) == (range(4), 1, [0, 1, 2, 3])
