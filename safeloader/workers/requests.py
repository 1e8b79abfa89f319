"""Ask the workers something, and bring a dead one's replacement to where it was.

A restart sends the same requests as a resume: `Begin` with a bookmark, and then `SkipTo`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from safeloader.channel.failures import rebuild
from safeloader.channel.messages import Begin, Done, End, Go, Settle, SkipTo, Warned
from safeloader.errors import StateError, WorkerError, warn_user
from safeloader.workers.passes import EpochOrders, WorkerPass
from safeloader.workers.process import Child
from safeloader.workers.supervisor import ProcessDied, Supervisor

_UNKNOWN_USE = (
    "The stages before sharding_round_robin_dispatch carry something over to the next epoch, and a "
    "prefetching thread had read them ahead by an unknown amount. The next epoch, or a resume in it, may "
    "repeat or lose samples. Remove the prefetch, since the workers prefetch already."
)


class Reported(Exception):
    """Wraps an error that arrived whole. Any other exception may have torn a message."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Requests:
    """The workers, the dispatcher, and the last request that each of them has been sent."""

    def __init__(self, supervisor: Supervisor, on_news: Callable[[Child, Any], None]) -> None:
        self.workers: list[Child] = []
        self.dispatcher: Child | None = None
        self._supervisor = supervisor
        self._on_news = on_news
        self._asked: dict[Child, object] = {}
        self._answers: dict[Child, Any] = {}

    @property
    def children(self) -> list[Child]:
        return [*self.workers, *filter(None, [self.dispatcher])]

    def forget(self, group: Sequence[Child]) -> None:
        """Their process has been replaced, so they have been asked nothing yet."""
        for child in group:
            self._asked.pop(child, None)

    def ask(self, requests: Mapping[Child, object]) -> dict[Child, Any]:
        """Send each child its request, unless it has it already, and wait for the answers."""
        while True:
            for child, request in requests.items():
                if self._asked.get(child) is not request and child.host.booted:
                    self._asked[child] = request
                    self._answers.pop(child, None)
                    if isinstance(request, Begin):
                        child.receiver.begin(request.number)
                    child.line.send(request)
            silent = [child for child in requests if not child.host.booted or child not in self._answers]
            if not silent:
                return {child: self._answers[child] for child in requests}
            self.listen(silent)

    def skip(self, requests: Mapping[Child, SkipTo]) -> dict[Child, int]:
        """How many items each worker has passed over."""
        reached = self.ask(requests)
        for worker, request in requests.items():
            # A check of the resume may fail at the very last item that is passed over.
            for message in worker.receiver.arrived if request.total < math.inf else ():
                if isinstance(message, End) and message.failure:
                    raise Reported(rebuild(message.failure))
        return reached

    def go(self, current: WorkerPass, workers: Sequence[Child]) -> None:
        for worker in workers:
            worker.line.send(Go(current.number))

    def settle(self, current: WorkerPass, group: Sequence[Child]) -> None:
        """Have `group` leave the pass as planned, and note what it carries over."""
        lanes, dispatcher = current.lanes, self.dispatcher
        ends = [lane.marks.last for lane in lanes.values() if lane.ended]
        is_finished = all(lane.leaving and lane.leaving.finished for lane in lanes.values())
        if is_finished and len(ends) == len(lanes):  # Nobody has read ahead, and the last marks say all.
            current.carried = next((mark.carried for mark in ends if mark and mark.carried), None)
            return
        for lane in lanes.values() if current.carried else ():  # A replacement has not read ahead.
            lane.leaving = lane.leaving and lane.leaving._replace(must_read_on=True)
        workers = (child for child in group if child is not dispatcher)
        answers = self.ask({child: Settle(each) for child in workers if (each := lanes[child].leaving)})
        if dispatcher and (leaving := lanes[dispatcher].leaving):
            fed = sum(each.fed for each in answers.values())
            scale = len(self.workers) * (fed // max(leaving.taken, 1) + 1)
            answers |= self.ask({dispatcher: Settle(leaving._replace(taken=fed, failed=False, scale=scale))})
            if answers[dispatcher].remembers and any(each.is_estimate for each in answers.values()):
                self._on_news(dispatcher, Warned(current.number, _UNKNOWN_USE))
        current.carried = next((each.carried for each in answers.values() if each.carried), current.carried)

    def listen(self, awaited: Sequence[Child] = ()) -> None:
        children = self.children
        if awaited:
            self._supervisor.raise_if_late([*awaited, *filter(None, [self.dispatcher])])
        # Another pool on the same processes may have taken in what is awaited.
        self._supervisor.poll(() if any(child.inbox for child in children) else awaited)
        for child in children:
            while child.inbox:
                message = child.inbox.popleft()
                if isinstance(message, Done) and message.failure:
                    raise Reported(rebuild(message.failure))
                if message.number != child.receiver.number:
                    continue
                if isinstance(message, Done):
                    self._answers[child] = message.result
                else:
                    self._on_news(child, message)
        self._supervisor.raise_if_dead()


T = TypeVar("T")


class Recovery:
    """Runs the pool's steps, and replaces the workers that die in them.

    `after_step` is called when a step has succeeded.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        requests: Requests,
        after_step: Callable[[], object],
        orders: Callable[[], EpochOrders],
    ) -> None:
        self.passes: list[WorkerPass] = []  # The current one, after those that a replacement must read first.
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

    def _catch_up(self, past: WorkerPass, workers: list[Child]) -> None:
        lanes, cause, leaving_at = past.lanes, None, self._orders().leaving_at()
        totals = {
            each: SkipTo(math.inf if lane.ended else lane.taken, past.delivered_by(lane, leaving_at))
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
