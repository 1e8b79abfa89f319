"""What a position depends on besides the seeds, and the checks that a state fits this loader."""

from __future__ import annotations

from dataclasses import dataclass

from safeloader.errors import Checks, StateError
from safeloader.plan.model import Graph
from safeloader.resume.fingerprint import Fingerprint, difference
from safeloader.resume.position import Epoch, Position


@dataclass(frozen=True)
class Setup:
    fingerprint: Fingerprint
    adapted: bool
    workers: int
    world_size: int  # The ranks that DistributedReadingService divides the data among.
    distributed: bool
    lockstep: bool
    rank: int
    job_size: int = 1  # All the ranks, which may share a checkpoint whether or not they share the data.
    ranks_digest: str = ""  # Equal on ranks whose pipelines are the same, arguments and data.
    ranks_alike: bool = True  # Every rank is known to have the same pipeline, arguments and all.

    @property
    def may_lack_marks(self) -> bool:
        """Whether a rank may be given a state that holds only another rank's marks."""
        return self.job_size > 1 and not self.lockstep


def check_pipeline(saved: Setup, current: Fingerprint, graph: Graph, rank: int, checks: Checks) -> None:
    # Where each rank passes its own arguments, another rank's state can vouch only for the stages.
    if not saved.ranks_alike and saved.rank != rank and saved.fingerprint.shape == current.shape:
        return
    if found := difference(saved.fingerprint, current, graph):
        message = (
            f"The state is from another pipeline. They differ in {found.text}\n"
            "Build the pipeline as it was, or start afresh without this state."
        )
        if not found.is_users:
            raise StateError(message)
        checks.resume_differs(message)


def check_own_state(saved: Setup, current: Setup, position: Position) -> None:
    if (
        position.is_resuming
        and position.streams
        and not position.streams.in_step
        and saved.rank != current.rank
    ):
        raise StateError(
            f'The state is from rank {saved.rank}, and this is rank {current.rank}. With uneven_ranks="keep" '
            "each rank needs its own state."
        )


def check_topology(
    setup: Setup | None, epoch: Epoch | None, current: Setup, *, has_service: bool, group_known: bool
) -> None:
    if setup is None or epoch is None:  # There is no position that could be misread.
        return
    facts: list[tuple[str, object, object]] = [
        ("number of workers", setup.workers, current.workers),
        ("use of DistributedReadingService", setup.distributed, current.distributed),
    ]
    if group_known:
        facts.insert(0, ("world size", setup.world_size, current.world_size))
    if not epoch.finished:
        if not epoch.seeds_stages:
            facts.append(("use of a reading service", False, has_service))
        if group_known and not (setup.lockstep and current.lockstep) and setup.world_size > 1:
            facts.append(('use of uneven_ranks="keep"', not setup.lockstep, not current.lockstep))
            facts.append(
                ('rank (with uneven_ranks="keep" each needs its own state)', setup.rank, current.rank)
            )
    for what, then, now in facts:
        if then != now:
            raise StateError(
                f"The state was saved with another {what}: saved {then}, current {now}. The order "
                "depends on it. Resume as it was saved, or start a new epoch without this state."
            )
