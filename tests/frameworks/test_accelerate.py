import contextlib
import os

import pytest
import torch

from safeloader import SafeDataLoader2

from tests.frameworks.recipes import Interrupted, Model, recipe
from tests.support import DI, MP, W, in_processes, on_ranks

accelerate = pytest.importorskip("accelerate")

EPOCHS, BATCHES, GROUP = 2, 5, 2
STEPS_AFTER = [2, 4, 5, 7, 9, 10]  # Each epoch's fifth batch is a group of its own.


def train(folder, ranks, interrupt_after=None):
    """The batches, how many of them had been seen at each optimizer step, and the final weight."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=GROUP)
    assert accelerator.num_processes == ranks
    model, steps = Model(interrupt_after), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.register_step_post_hook(lambda *_: steps.append(len(model.seen)))
    pipe = W(ranks * BATCHES * 4).shuffle().batch(4).sharding_filter().collate()
    service = DI() if ranks > 1 else MP(2, "fork")
    with SafeDataLoader2(pipe, reading_service=service) as loader:
        assert accelerator.prepare(loader) is loader
        loader.seed(0)
        with contextlib.suppress(Interrupted):
            recipe("Hugging Face Accelerate").train_accelerated(
                accelerator, model, optimizer, loader, EPOCHS, folder
            )
    accelerator.wait_for_everyone()
    return model.seen, steps, model.weight.item()


def assert_syncs_and_resumes(folder, ranks):
    seen, steps, weight = train(folder / "unbroken", ranks)
    assert steps == STEPS_AFTER
    for interrupt_after, saved_after in [(3, 2), (5, 5), (8, 7)]:
        train(folder / str(interrupt_after), ranks, interrupt_after)
        rest, _, resumed_weight = train(folder / str(interrupt_after), ranks)
        assert rest == seen[saved_after:]
        assert resumed_weight == weight
    return [sample for batch in seen[:BATCHES] for sample in batch], weight


def test_one_process_syncs_on_the_last_batch_and_resumes(tmp_path):
    # In a process of its own, since Accelerate keeps global state.
    ((samples, _),) = in_processes(lambda: assert_syncs_and_resumes(tmp_path, ranks=1))
    assert sorted(samples) == list(range(20))


def test_two_ranks_sync_on_the_last_batch_and_resume(tmp_path):
    def as_launched(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        return assert_syncs_and_resumes(tmp_path, ranks=2)

    (samples, weight), (other_samples, other_weight) = on_ranks(as_launched)
    assert sorted(samples + other_samples) == list(range(40))
    assert weight == other_weight
