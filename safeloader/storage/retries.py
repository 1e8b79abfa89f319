"""Try again after an I/O error that may pass, with backoff. tenacity runs the policy."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import itertools
import logging
import random
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

from torch.utils.data.datapipes.utils.common import StreamWrapper
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from safeloader.errors import warn_user
from safeloader.isolation.generators import (
    ON_CPU,
    GlobalStates,
    global_states,
    moved_since,
    restore_global_states,
)
from safeloader.storage.notes import explain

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


_WATCHED_CALLS = 32
_SLOW_SECONDS = 0.0005  # Saving every generator costs a few percent of this.


class Company(NamedTuple):
    """Other threads that share the generators with a function. Taking back their draws would repeat them."""

    hold: Callable[[ExitStack], bool]  # Keeps them still until the stack closes. False if it cannot.
    names_random: bool  # The function's code does, so a draw while they run may be its own.


class Draws:
    """Learns from a function's first calls which generators to save before each later one.

    A quick function that has never drawn is not worth the cost, and `names` is then empty.
    """

    def __init__(self) -> None:
        self.names = set(global_states(ON_CPU))
        self._drawn: set[str] = set()
        self._calls = 0
        self._seconds = 0.0

    @property
    def has_watched(self) -> bool:
        return self._calls > 0

    @property
    def is_learning(self) -> bool:
        return self._calls < _WATCHED_CALLS

    def stop_learning(self) -> None:
        self._calls, self.names = _WATCHED_CALLS, self._drawn

    def watch(self, call: Callable[[], Any], before: GlobalStates) -> Any:
        start = time.perf_counter()
        result = call()
        self._seconds += time.perf_counter() - start
        self._drawn |= moved_since(before)
        self._calls += 1
        if threading.current_thread() is not threading.main_thread():
            # From the second item on, the thread that takes the items may be the one that draws.
            self.stop_learning()
        elif not self.is_learning and self._seconds < _SLOW_SECONDS * self._calls:
            self.names = self._drawn
        return result


_ERRNOS = frozenset(
    getattr(errno, name)
    for name in "EAGAIN EBUSY EHOSTDOWN EHOSTUNREACH EIO ENETDOWN ENETRESET ENETUNREACH ESTALE".split()  # noqa: SIM905
)
# By the library that defines the class or one of its bases.
_CLASSES = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "asyncio": {"TimeoutError"},
    "azure": {"ServiceRequestError", "ServiceResponseError", "IncompleteReadError"},
    "botocore": {"ConnectionError", "HTTPClientError", "IncompleteReadError"},
    "builtins": {"ConnectionError", "TimeoutError"},
    "concurrent": {"TimeoutError"},
    "http": {"IncompleteRead"},
    "httpx": {"TimeoutException", "NetworkError", "RemoteProtocolError"},
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},
    "ssl": {"SSLEOFError", "SSLZeroReturnError"},
    "urllib": {"ContentTooShortError"},
    "urllib3": {"ProtocolError", "TimeoutError", "ResponseError"},
}
_S3_CODES = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException")


def may_pass(error: BaseException) -> bool:
    """Whether another attempt could succeed: a time-out, a broken connection, or HTTP 408, 429 or 5xx.

    The causes count too, since fsspec reports a 503 as a `FileNotFoundError` from the server's answer.
    """
    causes = list(causes_of(error))
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return False
    for cause in causes:
        if _boto(cause, "Error").get("Code") in _S3_CODES:
            return True
        if (status := _status(cause)) is not None:
            return status in (408, 429) or (status >= 500 and status not in (501, 505))
    return any(map(_is_passing_kind, causes))


def retry_after(error: BaseException) -> float:
    """The seconds that the server asked us to wait, or 0."""
    for cause in causes_of(error):
        own: list[Any] = [_attribute(holder, "headers") for holder in (cause, _attribute(cause, "response"))]
        for headers in (*own, _boto(cause, "ResponseMetadata").get("HTTPHeaders", {})):
            if hasattr(headers, "get") and (
                value := headers.get("Retry-After") or headers.get("retry-after")
            ):
                with contextlib.suppress(InvalidHeader):
                    return float(Retry().parse_retry_after(str(value)))
    return 0


def url_of(error: BaseException) -> str | None:
    for cause in causes_of(error):
        for holder in (_attribute(cause, "request"), _attribute(cause, "request_info"), cause):
            if "://" in (url := str(_attribute(holder, "url"))):
                return url
    return None


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps. One that merely came up while another was handled wraps nothing."""
    found = [error]
    for cause in found:
        yield cause
        for inner in (cause.__cause__, _attribute(cause, "reason"), *cause.args):
            if isinstance(inner, BaseException) and not any(inner is seen for seen in found):
                found.append(inner)


def _is_passing_kind(error: BaseException) -> bool:
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_AGAIN
    if isinstance(error, OSError) and error.errno in _ERRNOS:
        return True
    return any(cls.__name__ in _CLASSES.get(_library(cls), ()) for cls in type(error).__mro__)


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0].replace("httpx2", "httpx")


def _status(error: BaseException) -> int | None:
    response = _attribute(error, "response")
    for value in (
        *(_attribute(holder, name) for holder in (response, error) for name in ("status_code", "status")),
        _boto(error, "ResponseMetadata").get("HTTPStatusCode"),
        _attribute(error, "code") if _library(type(error)) in ("gcsfs", "google") else None,
    ):
        if isinstance(value, int) and 400 <= value < 600:
            return int(value)
    return None


def _boto(error: BaseException, key: str) -> Mapping[str, Any]:
    response = _attribute(error, "response")
    part = response.get(key) if isinstance(response, Mapping) else None
    return part if isinstance(part, Mapping) else {}


def _attribute(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # httpx raises RuntimeError for a request that is not set.
        return None
