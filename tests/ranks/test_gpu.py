"""Each runs a script of its own, because a process that has used CUDA cannot be forked to use it again."""

import pytest
import torch

from tests.support import run_script

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

NCCL = """
    import os, sys
    import torch, torch.distributed as dist
    import safeloader
    from torchdata.datapipes.iter import IterableWrapper

    def train(rank, size):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=size)
        pipe = IterableWrapper(range(400)).shuffle().sharding_filter().batch(5).collate()
        service = safeloader.SequentialReadingService(
            safeloader.DistributedReadingService(60), safeloader.MultiProcessingReadingService(2, "fork")
        )
        with safeloader.SafeDataLoader2(pipe, reading_service=service, uneven_ranks="balance") as loader:
            for _ in range(2):
                counts = torch.zeros(400, device="cuda")
                for batch in loader:
                    step = torch.zeros_like(counts).index_fill_(0, batch.cuda(), 1)
                    dist.all_reduce(step)
                    counts += step
                assert counts.eq(1).all()
        dist.destroy_process_group()

    if __name__ == "__main__":
        size = min(torch.cuda.device_count(), 2)
        torch.multiprocessing.spawn(train, (size,), size)
"""

COPIES = """
    import sys
    import torch
    import safeloader
    from torchdata.datapipes.iter import IterableWrapper

    pinned = sys.argv[1] == "pinned"
    pipe = IterableWrapper(range(200)).sharding_filter().map(lambda number: torch.full((500_000,), number))
    pipe = pipe.pin_memory() if pinned else pipe
    busy, copies = torch.rand(4096, 4096, device="cuda"), []
    service = safeloader.MultiProcessingReadingService(2, "fork")
    with safeloader.SafeDataLoader2(pipe, reading_service=service) as loader:
        for batch in loader:
            assert batch.is_pinned() == pinned
            busy @ busy  # The copy waits behind this, while the worker refills the batch's shared memory.
            copies.append(batch.to("cuda", non_blocking=True))
    assert [each.unique().tolist() for each in copies] == [[number] for number in range(200)]
"""


def test_every_sample_arrives_once_when_the_default_group_is_nccl(tmp_path):
    result = run_script(tmp_path, NCCL)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("memory", ["pinned", "shared"])
def test_non_blocking_copies_hold_their_own_batch_though_its_memory_is_reused(memory, tmp_path):
    result = run_script(tmp_path, COPIES, memory)
    assert result.returncode == 0, result.stderr
