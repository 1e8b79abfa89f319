import random

import numpy as np
import pytest
import torch

from safeloader.isolation.copying import isolate
from safeloader.rng import drawn_since, generators_untouched, global_states

from tests.support import run_script

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_draw_is_noticed_and_undone(draw):
    before = global_states()
    with generators_untouched():
        first = draw()
        assert drawn_since(before)
    assert not drawn_since(before)
    assert draw() == first


def test_the_generator_of_each_cuda_device_is_kept(monkeypatch):
    # CPU generators stand in for the devices', so that this much runs without a GPU.
    devices = (torch.Generator(), torch.Generator())
    monkeypatch.setattr(torch.cuda, "default_generators", devices)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    test_a_draw_is_noticed_and_undone(lambda: torch.rand(1, generator=devices[1]))
    assert isolate([devices[1]]).value[0] is devices[1]


@needs_gpu
def test_cudas_generator_is_kept_without_initialising_cuda(tmp_path):
    source = """
        import torch
        from safeloader.rng import drawn_since, generators_untouched, global_states

        torch.manual_seed(0)
        with generators_untouched():
            assert not drawn_since(global_states())
        assert not torch.cuda.is_initialized()
        for _ in range(2):  # CUDA starts inside the first block.
            before = global_states()
            with generators_untouched():
                first = torch.rand(4, device="cuda")
                assert drawn_since(before)
            assert torch.equal(torch.rand(4, device="cuda"), first)
    """
    result = run_script(tmp_path, source)
    assert result.returncode == 0, result.stderr
