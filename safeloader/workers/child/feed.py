"""The stage that stands for the dispatcher in a worker's graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from safeloader.channel import connection as connections
from safeloader.channel.connection import Connection
from safeloader.channel.failures import rebuild
from safeloader.channel.messages import End, Go
from safeloader.channel.receiver import Receiver
from safeloader.errors import WorkerError
from safeloader.execution.hooks import OwnIteration
from safeloader.options import Probe
from safeloader.upstream.api import IterDataPipe
from safeloader.workers.child.producer import DISPATCH_WINDOW

_SMALL_REST = 64
_GOES_ON = (
    "A stage in the workers has stopped reading the items of sharding_round_robin_dispatch and starts again, "
    "as header().cycle() does. The other workers share that pass, so it gets the next items and not the "
    "first ones. Move those stages before sharding_round_robin_dispatch."
)


class Feed(OwnIteration, IterDataPipe[Any]):
    """This worker's turn of the items that the dispatcher deals."""

    counts_items = True

    def __init__(
        self,
        connection: Connection,
        probe: Probe | None,
        warn: Callable[[str], object],
        made: Callable[[], int],
        delivered: Callable[[], int],
    ) -> None:
        """`made` counts the worker's items, and `delivered` those of ours that will not be taken back."""
        self.connection = connection
        self.count = 0  # Items of this pass.
        self._receiver = Receiver(connection, DISPATCH_WINDOW, "the dispatching process", probe)
        self._warn, self._made, self._delivered = warn, made, delivered
        self._pulls: deque[tuple[int, int]] = deque()  # The worker's count and ours, at its first pull.
        self._unread: deque[Any] = deque()
        self._number, self._repeat, self.is_reading = -1, 0, False

    def begin(self, number: int) -> None:
        self._number, self._repeat, self.is_reading, self.count = number, 0, False, 0
        self._unread.clear()
        self._pulls.clear()
        self._receiver.begin(number)

    def used_for(self, made: int) -> int:
        """How many items the worker had taken once it had made that many. It forgets lower counts."""
        pulls = self._pulls
        while pulls and pulls[0][0] < made:
            pulls.popleft()
        return pulls[0][1] if pulls else self.count

    def items(self) -> Iterator[Any]:
        self._note_pull()
        if self.is_reading:
            self._drop_small_rest()
        if not self.is_reading:
            self.connection.send(Go(self._number, self._repeat))
            self.is_reading = True
        unread = self._unread
        while unread or self._receive():
            self.count += 1
            yield unread.popleft()
            self._note_pull()

    def _note_pull(self) -> None:
        made = self._made()
        if not self._pulls or self._pulls[-1][0] != made:
            self._pulls.append((made, self.count))

    def _drop_small_rest(self) -> None:
        """A reader such as `zip` may stop just before the end. A long rest may never end, so it is kept."""
        while len(self._unread) <= _SMALL_REST:
            if not self._receive():
                self.count += len(self._unread)
                self._unread.clear()
                return
        self._warn(_GOES_ON)

    def _receive(self) -> bool:
        """Wait for more items. False at the end of the dispatcher's reading."""
        held = len(self._unread)
        while len(self._unread) == held:
            while not self._receiver.arrived:
                if self.connection.closed:
                    raise WorkerError("The dispatching process has gone.")
                connections.wait([self.connection], None)
                for message in self.connection.receive():
                    self._receiver.accept(message)
            message = self._receiver.arrived.popleft()
            if not isinstance(message, End):
                self._unread += self._receiver.open(message, self._delivered)
            elif message.failure:
                self._receiver.arrived.appendleft(message)  # For a stage that catches it and reads again.
                raise rebuild(message.failure)
            else:
                self._repeat, self.is_reading = self._repeat + 1, False
                return False
        return True
