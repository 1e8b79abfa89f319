"""Try again after an I/O error that may pass, with backoff. tenacity runs the policy."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import logging
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.errors import warn_user
from safeloader.isolation.generators import (
    ON_CPU,
    GlobalStates,
    global_states,
    moved_since,
    restore_global_states,
)
from safeloader.storage.draws import Company, Draws
from safeloader.storage.notes import explain
from safeloader.storage.transient import causes_of, may_pass, retry_after, url_of

T = TypeVar("T")

FIRST_WAIT = 0.1
LONGEST_WAIT = 30
LONGEST_RETRY_AFTER = 300

_logger = logging.getLogger("safeloader")
_jitter = random.SystemRandom()  # The global generator belongs to the user's augmentations.
_GAVE_UP = "_safeloader_gave_up"
_END = object()


def attempt(call: Callable[[], T], retries: int, url: str | None = None) -> T:
    try:
        return call()
    except Exception as error:
        return again(call, error, retries, url)


def again(call: Callable[[], T], error: Exception, retries: int, url: str | None = None) -> T:
    """Go on from a first attempt at `call` that raised `error`. The last failure is raised as it is."""
    if not retries or not _is_worth_retrying(error):
        raise error
    import tenacity

    backoff = tenacity.wait_exponential(multiplier=FIRST_WAIT, max=LONGEST_WAIT)

    def wait(state: Any) -> float:
        failure = state.outcome.exception()
        asked = min(retry_after(failure), LONGEST_RETRY_AFTER)
        seconds = max(backoff(state) * _jitter.uniform(1, 1.5), asked)
        _logger.info("Attempt %d for %s failed: %r", state.attempt_number, url or url_of(failure), failure)
        return seconds

    attempts = 0

    def counted() -> T:
        nonlocal attempts
        attempts += 1
        if attempts == 1:
            raise error
        return call()

    policy = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_worth_retrying),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=wait,
        reraise=True,
    )
    try:
        return policy(counted)
    except Exception as last:
        if _is_worth_retrying(last):
            url = url or url_of(last)
            _give_up(last, f"gave up{f' on {url}' if url else ''} after {attempts} attempts")
        raise


def retrying(function: Callable[..., T], retries: int, company: Company | None = None) -> Callable[..., T]:
    """`function`, called up to `retries` more times. Each attempt gets the same random draws."""
    if not retries:
        return function
    seen = Draws()

    def call(*args: Any) -> T:
        before = global_states(seen.names) if seen.names else None
        try:
            if before is None or not seen.is_learning:
                return function(*args)
            result: T = seen.watch(functools.partial(function, *args), before)
            return result
        except Exception as error:
            if not _is_worth_retrying(error):
                raise
            first = error
        is_alone = company is None and threading.current_thread() is threading.main_thread()
        states = global_states(ON_CPU) | (before or {})
        result = _call_again(function, args, first, retries, states if is_alone else before or {})
        missed = moved_since(states) - seen.names
        if missed and (is_alone or (company and company.names_random and not seen.names)):
            seen.names |= missed if is_alone else set()
            warn_user(
                f"{getattr(function, '__qualname__', function)} was retried, and drew random numbers that "
                "could not be taken back. If the failed attempt drew too, later draws differ from those of a "
                "run without the failure. Put the I/O and the random part in separate map() calls."
            )
        return result

    def call_in_company(*args: Any) -> T:
        """Only a call that has the generators to itself shows which of them it uses."""
        if seen.is_learning:
            with contextlib.ExitStack() as stack:
                if company and not seen.has_watched and company.hold(stack):
                    return call(*args)
            seen.stop_learning()
        return call(*args)

    return call_in_company if company else call


def retrying_items(
    function: Callable[..., Iterable[T]], retries: int, company: Company | None = None
) -> Callable[..., Iterable[T]]:
    """`retrying` for a function that gives many items, and may fail between two of them.

    It is then called again, and the items that it already gave are left out.
    """
    if not retries:
        return function
    start = retrying(function, retries, company)
    step = retrying(_Reading.advance, retries, company)

    def rest(reading: _Reading) -> Iterator[T]:
        while (item := step(reading, reading.args)) is not _END:
            yield item

    def call(*args: Any) -> Iterable[T]:
        items = start(*args)
        return (
            items
            if isinstance(items, list | tuple)
            else rest(_Reading(function, args, items, company is None))
        )

    return call


class _Reading:
    """An iterator that starts over after a failure."""

    def __init__(self, function: Any, args: tuple[Any, ...], items: Iterable[Any], rewind: bool) -> None:
        self.args = args
        self._function = function
        self._items: Iterator[Any] | None = iter(items)
        self._count = 0
        self._rewind = rewind

    def advance(self, args: tuple[Any, ...]) -> Any:
        items, self._items = self._items, None
        if items is None:
            items = self._start_over(args)
        item = next(items, _END)
        self._items = items
        self._count += 1
        return item

    def _start_over(self, args: tuple[Any, ...]) -> Iterator[Any]:
        states = (
            global_states(ON_CPU)
            if self._rewind and threading.current_thread() is threading.main_thread()
            else {}
        )
        items: Iterator[Any] = iter(self._function(*args))
        given = sum(1 for _ in itertools.islice(items, self._count))
        if given < self._count:
            raise RuntimeError(f"The function gave {self._count} items and failed, and then only {given}.")
        if moved_since(states):
            warn_user(
                f"{getattr(self._function, '__qualname__', self._function)} draws random numbers, and was "
                f"called again after it had given {given} items. If the draws decide which items it gives, "
                "some may be repeated or lost. Make it return a list, which is retried as a whole."
            )
            restore_global_states(states)
        return items


def _call_again(
    function: Callable[..., T], args: tuple[Any, ...], error: Exception, retries: int, states: GlobalStates
) -> T:
    def check(failure: Exception) -> None:
        if _is_worth_retrying(failure) and _holds_used_stream(args):
            _give_up(failure, "not tried again, because the function has read from the stream it was given")

    def once_more() -> T:
        restore_global_states(states)
        try:
            return function(*args)
        except Exception as failure:
            check(failure)
            raise

    check(error)
    return again(once_more, error, retries)


def _holds_used_stream(value: Any, depth: int = 4) -> bool:
    """A second attempt would see only the rest of such a stream."""
    if isinstance(value, StreamWrapper | io.IOBase):
        try:
            return bool(value.tell())
        except Exception:
            return True
    if isinstance(value, dict):
        value = list(value.values())
    return (
        bool(depth)
        and isinstance(value, list | tuple)
        and any(_holds_used_stream(v, depth - 1) for v in value)
    )


def _is_worth_retrying(error: BaseException) -> bool:
    if not isinstance(error, Exception) or any(_GAVE_UP in vars(cause) for cause in causes_of(error)):
        return False
    return may_pass(error)


def _give_up(error: BaseException, reason: str) -> None:
    """Also keeps a function that reads one of our streams from multiplying the stream's attempts."""
    vars(error)[_GAVE_UP] = True
    explain(error, reason)
