import itertools

import pytest
import torch
from torch.distributed.checkpoint.stateful import Stateful

from safeloader import SafeDataLoader2

from tests.frameworks import released
from tests.frameworks.recipes import Model, batches, recipe
from tests.support import MP, RANK_SERVICES, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
checkpoints = recipe("torch.distributed.checkpoint")


def read(loader, count=None):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


def assert_resumes(folder, make_loader, seeded, checkpoints=checkpoints, **key):
    """From the middle of the second epoch, into a loader that has never run."""
    model, restored = Model(), Model()
    torch.nn.init.constant_(model.weight, 7)
    with make_loader() as loader, make_loader() as resumed:
        if seeded:
            loader.seed(5)
        read(loader)
        running = iter(loader)
        read(running, 2)
        checkpoints.save(folder, model, loader, **key)
        rest = [read(running), read(loader)]
        checkpoints.load(folder, restored, resumed, **key)
        assert isinstance(resumed, Stateful)
        assert [read(resumed), read(resumed)] == rest
    assert restored.weight.item() == 7
    return [len(epoch) for epoch in rest]


@pytest.mark.parametrize("version", [checkpoints, released], ids=["current", "released"])
@pytest.mark.parametrize("seeded", [True, False])
def test_one_process_resumes(tmp_path, seeded, version):
    def make_loader():
        return SafeDataLoader2(batches(24, 2), reading_service=MP(2, "fork"))

    assert assert_resumes(tmp_path, make_loader, seeded, version) == [10, 12]


@pytest.mark.parametrize("seeded", [True, False])
def test_ranks_in_lockstep_resume_from_one_key(tmp_path, seeded):
    def make_loader():
        return SafeDataLoader2(batches(24, 2), reading_service=RANK_SERVICES["DI+MP"]())

    def resume(rank):
        torch.manual_seed(rank)
        return assert_resumes(tmp_path, make_loader, seeded, checkpoints if seeded else released)

    assert on_ranks(resume) == [[4, 6], [4, 6]]


def make_uneven_loader():
    return SafeDataLoader2(batches(9, 1), reading_service=RANK_SERVICES["DI+MP"](), uneven_ranks="keep")


def test_uneven_ranks_resume_from_a_key_each(tmp_path):
    lengths = on_ranks(lambda rank: assert_resumes(tmp_path, make_uneven_loader, True, key=f"loader-{rank}"))
    assert lengths == [[3, 5], [2, 4]]


@pytest.mark.parametrize("seeded", [True, False])
def test_a_rank_that_had_run_out_gets_nothing_more_of_the_resumed_epoch(tmp_path, seeded):
    def resume(rank):
        with make_uneven_loader() as loader, make_uneven_loader() as resumed:
            if seeded:
                loader.seed(5)
            running = iter(loader)
            read(running, 3 if rank == 0 else None)
            checkpoints.save(tmp_path, Model(), loader, key=f"loader-{rank}")
            rest = [read(running), read(loader)]
            checkpoints.load(tmp_path, Model(), resumed, key=f"loader-{rank}")
            assert [read(resumed), read(resumed)] == rest
        return [len(epoch) for epoch in rest]

    assert on_ranks(resume) == [[2, 5], [0, 4]]
