"""The code of docs/frameworks.md, and a model to run it with."""

import re
from types import SimpleNamespace

import torch

from tests.support import ROOT, W


def source_of(heading):
    sections = (ROOT / "docs/frameworks.md").read_text().split("\n## ")
    (section,) = (each for each in sections if each.startswith(f"{heading}\n"))
    return "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))


def recipe(heading):
    names = {"__name__": __name__}
    exec(compile(source_of(heading), f"docs/frameworks.md, {heading}", "exec"), names)
    return SimpleNamespace(**names)


def batches(count, size):
    return W(count).shuffle().sharding_filter().batch(size).collate()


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
