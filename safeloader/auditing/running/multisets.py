"""Compare bags of digests, in a few bytes for each."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from safeloader.auditing.running.records import Delivery


@dataclass(frozen=True)
class Counts:
    """How often each distinct sample occurs, on the two sides."""

    digests: Tensor
    expected: Tensor
    arrived: Tensor

    @property
    def extra(self) -> Tensor:
        """A sample that should not be there at all counts as a duplicate only from its second copy on."""
        return (self.arrived - self.expected.clamp(min=1)).clamp(min=0)

    @property
    def missing(self) -> Tensor:
        return (self.expected - self.arrived).clamp(min=0)

    @property
    def unexpected(self) -> Tensor:
        return (self.expected == 0) & (self.arrived > 0)


def as_tensor(values: array[int]) -> Tensor:
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize]
    return torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype, device="cpu")


def digests_in(epoch: Iterable[Delivery]) -> Tensor:
    return torch.cat([as_tensor(delivery.digests) for delivery in epoch])


def count_both(expected: Tensor, arrived: Tensor) -> Counts:
    digests, places = torch.cat([expected, arrived]).unique(return_inverse=True)
    sides = places[: len(expected)], places[len(expected) :]
    return Counts(digests, *(side.bincount(minlength=len(digests)) for side in sides))


def same_samples(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.sort().values, second.sort().values)


def copies_ceiling(bags: Iterable[Tensor]) -> int | None:
    """The most copies that any sample has, if so many have as many that chance cannot have stopped there."""
    copies = torch.cat([bag.unique(return_counts=True)[1] for bag in bags])
    most = int(copies.max()) if len(copies) else 1
    return most if 4 * int((copies == most).sum()) >= len(copies) else None


def capped(digests: Tensor, most_copies: int) -> Tensor:
    distinct, copies = digests.unique(return_counts=True)
    return torch.repeat_interleave(distinct, copies.clamp(max=most_copies))
