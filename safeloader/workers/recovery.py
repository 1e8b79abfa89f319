"""Replace workers that die, and bring the new ones to where the old ones were.

A restart sends the same requests as a resume: `Begin` with a bookmark, and then `Skip`.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import TypeVar

from safeloader.channel.messages import Skip
from safeloader.errors import StateError, WorkerError, warn_user
from safeloader.workers.passes import EpochOrders, Pass
from safeloader.workers.process import ChildProcess
from safeloader.workers.requests import Reported, Requests
from safeloader.workers.supervisor import ProcessDied, Supervisor, kill

T = TypeVar("T")


class Recovery:
    """Runs the pool's steps. `after_step` is called when one has succeeded."""

    def __init__(
        self,
        supervisor: Supervisor,
        requests: Requests,
        max_restarts: int,
        after_step: Callable[[], object],
        orders: Callable[[], EpochOrders],
    ) -> None:
        self.passes: list[Pass] = []  # The current one, after those that a replacement must read first.
        self.deaths: list[str] = []  # In this epoch.
        self.lock = threading.RLock()  # A prefetching stage merges in a thread of its own.
        self._supervisor, self._requests = supervisor, requests
        self._max_restarts, self._after_step, self._orders = max_restarts, after_step, orders
        self._lost: list[ChildProcess] = []
        self._unfinished_steps = 0  # An exception that interrupts one may have torn a message.

    @property
    def is_sound(self) -> bool:
        return not self._unfinished_steps and all(child.alive for child in self._supervisor.children)

    def run(self, step: Callable[[], T]) -> T:
        """Run a step that does no harm when repeated, replacing the processes that die meanwhile."""
        with self.lock:
            while True:
                self._unfinished_steps += 1
                try:
                    if self._lost:
                        self._replace_lost()
                    result = step()
                except Reported as reported:
                    error: BaseException | None = reported.error
                except ProcessDied as death:
                    self.deaths.append(str(death))
                    # What the dispatcher had dealt to the dead worker can only be dealt again to all.
                    group = self._supervisor.children if self._requests.dispatcher else [death.child]
                    self._lost, error = list({*self._lost, *group}), None
                else:
                    self._unfinished_steps -= 1
                    self._after_step()
                    return result
                self._unfinished_steps -= 1
                if error:
                    raise error
                self._charge_restart()

    def replace_all(self) -> None:
        """After a fault that ended an epoch, start new processes, and give them what the old ones carried."""
        if any(each.was_replayed_in_vain for each in self.passes):
            self.passes = []
            warn_user(
                "The new workers could not read the earlier epochs again, so what the stages carried from "
                "those is lost. If it decides their order, samples may repeat or be lost."
            )
        self._unfinished_steps, self._lost = 0, list(self._supervisor.children)
        try:
            self.run(lambda: None)
        except WorkerError:
            for each in self.passes:
                each.was_replayed_in_vain = True
            raise

    def _charge_restart(self) -> None:
        most, deaths = self._max_restarts, self.deaths
        if len(deaths) <= most:
            warn_user(
                f"{deaths[-1]}. Replacing it and fast-forwarding: "
                f"restart {len(deaths)} of {most} in this epoch."
            )
            return
        if not most:
            raise self._give_up(f"{deaths[-1]}. To replace a dead worker and carry on, pass max_restarts=1.")
        history = "".join(f"\n  {index}. {death}" for index, death in enumerate(deaths, 1))
        raise self._give_up(f"max_restarts={most} is used up. In this epoch:{history}")

    def _replace_lost(self) -> None:
        requests = self._requests
        group = [child for child in self._supervisor.children if child in self._lost]
        workers = [child for child in group if child in requests.workers]
        requests.launch(group)
        self._supervisor.note_progress()
        for past in self.passes:
            requests.ask({child: past.begin_again(child, self._orders().delivered()) for child in group})
            if past.was_read:
                self._catch_up(past, workers)
                if past.is_over:
                    requests.settle(past, group)
        if self.passes and self.passes[-1].going and not self.passes[-1].is_over:
            requests.go(self.passes[-1], workers)
        self._lost = []

    def _catch_up(self, past: Pass, workers: list[ChildProcess]) -> None:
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
        raise self._give_up(
            f"{''.join(self.deaths[-1:]) or 'A worker was stopped'}, and its replacement has other files or "
            "fewer items than it had. A restart needs a pipeline that gives the same items for the same seed."
        ) from cause

    def _give_up(self, message: str) -> WorkerError:
        self._lost = []
        kill(self._supervisor.children)
        return WorkerError(message)
