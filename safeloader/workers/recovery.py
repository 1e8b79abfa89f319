"""Replace workers that die, and bring the new ones to where the old ones were.

A restart sends the same requests as a resume: `Begin` with a bookmark, and then `Skip`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from safeloader.channel.messages import Skip
from safeloader.errors import StateError, WorkerError, warn_user
from safeloader.workers.passes import EpochOrders, Pass
from safeloader.workers.process import Child
from safeloader.workers.requests import Reported, Requests
from safeloader.workers.supervisor import ProcessDied, Supervisor

T = TypeVar("T")


class Recovery:
    """Runs the pool's steps. `after_step` is called when one has succeeded."""

    def __init__(
        self,
        supervisor: Supervisor,
        requests: Requests,
        after_step: Callable[[], object],
        orders: Callable[[], EpochOrders],
    ) -> None:
        self.passes: list[Pass] = []  # The current one, after those that a replacement must read first.
        self._supervisor, self._requests = supervisor, requests
        self._after_step, self._orders = after_step, orders

    def run(self, step: Callable[[], T]) -> T:
        """Run a step that does no harm when repeated, replacing the processes that die meanwhile."""
        supervisor = self._supervisor
        with supervisor.lock:
            while True:
                supervisor.unfinished_steps += 1
                try:
                    if supervisor.lost:
                        supervisor.launch(supervisor.lost)
                    if new := [child for child in self._requests.children if child.is_new]:
                        self._bring_up_to_date(new)
                    result = step()
                except Reported as reported:
                    failure: BaseException = reported.error
                except ProcessDied as death:
                    failure = death
                else:
                    supervisor.unfinished_steps -= 1
                    self._after_step()
                    return result
                supervisor.unfinished_steps -= 1
                if not isinstance(failure, ProcessDied):
                    raise failure
                supervisor.charge_restart(failure)

    def replace_all(self) -> None:
        """After a fault that ended an epoch, start new processes, and give them what the old ones carried."""
        if any(each.was_replayed_in_vain for each in self.passes):
            self.passes = []
            warn_user(
                "The new workers could not read the earlier epochs again, so what the stages carried from "
                "those is lost. If it decides their order, samples may repeat or be lost."
            )
        self._supervisor.unfinished_steps, self._supervisor.lost = 0, list(self._supervisor.processes)
        try:
            self.run(lambda: None)
        except WorkerError:
            for each in self.passes:
                each.was_replayed_in_vain = True
            raise

    def _bring_up_to_date(self, group: list[Child]) -> None:
        requests = self._requests
        workers = [child for child in group if child is not requests.dispatcher]
        requests.forget(group)
        # Should this fail half-way, they are in no known state.
        self._supervisor.lost = list({child.host for child in group})
        for past in self.passes:
            requests.ask({child: past.begin_again(child, self._orders().delivered()) for child in group})
            if past.was_read:
                self._catch_up(past, workers)
                if past.is_over:
                    requests.settle(past, group)
        if self.passes and self.passes[-1].going and not self.passes[-1].is_over:
            requests.go(self.passes[-1], workers)
        for child in group:
            child.is_new = False
        self._supervisor.lost = []

    def _catch_up(self, past: Pass, workers: list[Child]) -> None:
        lanes, cause, leaving_at = past.lanes, None, self._orders().leaving_at()
        totals = {
            each: Skip(math.inf if lane.ended else lane.taken, past.delivered_by(lane, leaving_at))
            for each, lane in lanes.items()
            if each in workers
        }
        try:
            if all(total >= lanes[each].taken for each, total in self._requests.skip(totals).items()):
                return
        except Reported as reported:
            if not isinstance(reported.error, StateError):
                raise
            cause = reported.error
        death = "".join(self._supervisor.deaths[-1:]) or "A worker was stopped"
        raise self._supervisor.give_up(
            f"{death}, and its replacement has other files or fewer items than it had. A restart needs a "
            "pipeline that gives the same items for the same seed."
        ) from cause
