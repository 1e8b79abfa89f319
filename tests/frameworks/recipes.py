"""The code of docs/frameworks.md, and a model to run it with."""

import contextlib
import os
import re
import signal
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support import ROOT, W


def source_of(heading):
    """The code under a heading, or for "" the code above the first."""
    opening, *sections = (ROOT / "docs/frameworks.md").read_text().split("\n## ")
    (section,) = (each for each in [f"\n{opening}", *sections] if each.startswith(f"{heading}\n"))
    return "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))


def recipe(heading):
    names = {"__name__": __name__}
    exec(compile(source_of(heading), f"docs/frameworks.md, {heading}", "exec"), names)
    return SimpleNamespace(**names)


def batches(count, size):
    return W(count).shuffle().sharding_filter().batch(size).collate()


def launched(function, ranks=2):
    """For `on_ranks`: what a launcher sets, so that no framework starts processes of its own."""

    def on_rank(rank):
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
        return function(rank)

    return on_rank


def kill_self():
    """With its workers, once every rank has got this far, so that none reports the death of another."""
    assert os.getpgid(0) == os.getpid(), "only in a process of `in_processes`"
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError):
            dist.barrier()
    os.killpg(0, signal.SIGKILL)


class Interrupted(Exception):
    pass


class Model(torch.nn.Module):
    """Returns a loss whose gradient depends on the weight, so that the order of the batches shows."""

    def __init__(self, interrupt_after=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []
        self.interrupt_after = interrupt_after

    def forward(self, batch):
        if len(self.seen) == self.interrupt_after:
            raise Interrupted
        self.seen.append(batch.tolist())
        return (self.weight - batch).square().mean()
