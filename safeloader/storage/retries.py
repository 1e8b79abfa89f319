"""Retry I/O errors that may pass, with backoff, and give each attempt the same random draws.

Errors are recognised by their names and attributes, so that no HTTP or cloud library has to be imported.
"""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import logging
import random
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data.datapipes.utils.common import StreamWrapper
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from safeloader.errors import explain, warn_user
from safeloader.rng import (
    ON_CPU,
    GlobalStates,
    global_states,
    moved_since,
    restore_global_states,
)

T = TypeVar("T")
# Pauses the threads that share the random generators until the stack closes. Returns False if it cannot.
PauseThreads = Callable[[contextlib.ExitStack], bool]

FIRST_WAIT = 0.1
LONGEST_WAIT = 30
LONGEST_RETRY_AFTER = 300

_logger = logging.getLogger("safeloader")
_jitter = random.SystemRandom()  # The global generator belongs to the user's augmentations.
_GAVE_UP = "_safeloader_gave_up"
_END = object()
_WATCHED_CALLS = 32

_ERRNOS = frozenset(
    getattr(errno, name)
    for name in "EAGAIN EBUSY EHOSTDOWN EHOSTUNREACH EIO ENETDOWN ENETRESET ENETUNREACH ESTALE".split()  # noqa: SIM905
)
# Classes of errors that may pass, by the library that defines them.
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


def attempt(call: Callable[[], T], retries: int, url: str | None = None) -> T:
    """The result of `call`, which is repeated up to `retries` times."""
    try:
        return call()
    except Exception as error:
        return _again(call, error, retries, url)


def _again(call: Callable[[], T], error: Exception, retries: int, url: str | None = None) -> T:
    """Go on from a first attempt at `call` that raised `error`. The last failure is raised as it is."""
    if not retries or not _is_worth_retrying(error):
        raise error
    import tenacity

    backoff = tenacity.wait_exponential(multiplier=FIRST_WAIT, max=LONGEST_WAIT)

    def wait(state: Any) -> float:
        failure = state.outcome.exception()
        asked = min(retry_after(failure), LONGEST_RETRY_AFTER)
        seconds = max(backoff(state) * _jitter.uniform(1, 1.5), asked)
        _logger.info("Attempt %d for %s failed: %r", state.attempt_number, url or _url_of(failure), failure)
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
            url = url or _url_of(last)
            _give_up(last, f"gave up{f' on {url}' if url else ''} after {attempts} attempts")
        raise


def retrying(function: Callable[..., T], retries: int, pause: PauseThreads | None = None) -> Callable[..., T]:
    """`function` with retries. Before each one, the global generators that it uses are set back.

    Saving all generators would slow a quick function, so the first calls show which ones it uses. If other
    threads draw too, only the very first call is watched, while they wait: their draws must not be undone.
    """
    if not retries:
        return function
    saved = set(global_states(ON_CPU))
    drawn: set[str] = set()
    watched = 0

    def call(*args: Any) -> T:
        before = global_states(saved) if saved else {}
        try:
            return function(*args)
        except Exception as error:
            if not _is_worth_retrying(error):
                raise
            first = error
        if pause or not _is_main_thread():
            return _call_again(function, args, first, retries, before)
        states = global_states(ON_CPU) | before
        result = _call_again(function, args, first, retries, states)
        if missed := moved_since(states) - saved:
            saved.update(missed)
            _warn_of_draws(function)
        return result

    def watching(*args: Any) -> T:
        nonlocal watched
        if watched >= _WATCHED_CALLS:
            return call(*args)
        with contextlib.ExitStack() as stack:
            if pause and not pause(stack):
                watched = _WATCHED_CALLS
                saved.clear()
            before = global_states(saved)
            result = call(*args)
            drawn.update(moved_since(before))
        watched += 1 if _is_main_thread() and not pause else _WATCHED_CALLS
        if watched >= _WATCHED_CALLS:
            saved.intersection_update(drawn)
        return result

    return watching


def retrying_in_pool(function: Callable[..., T], retries: int) -> Callable[..., T]:
    """`function` with retries, for threads that call it at once, so that no draw can be undone.

    A retry warns of that, until some call has been seen to leave the generators alone.
    """
    if not retries:
        return function
    may_draw = True

    def call(*args: Any) -> T:
        nonlocal may_draw
        before = global_states(ON_CPU) if may_draw else {}
        try:
            result, was_retried = function(*args), False
        except Exception as error:
            result, was_retried = _call_again(function, args, error, retries, {}), True
        if not moved_since(before):
            may_draw = False
        if was_retried and may_draw:
            _warn_of_draws(function)
        return result

    return call


def retrying_items(
    function: Callable[..., Iterable[T]], retries: int, pause: PauseThreads | None = None
) -> Callable[..., Iterable[T]]:
    """`retrying` for a function that returns an iterator, which may fail between two items.

    The function is then called again, and the items that it already gave are left out.
    """
    if not retries:
        return function
    start = retrying(function, retries, pause)
    step = retrying(_Restartable.advance, retries, pause)

    def rest(items: _Restartable, args: tuple[Any, ...]) -> Iterator[T]:
        while (item := step(items, args)) is not _END:
            yield item

    def call(*args: Any) -> Iterable[T]:
        items = start(*args)
        if isinstance(items, list | tuple):
            return items
        return rest(_Restartable(function, items, is_alone=pause is None), args)

    return call


class _Restartable:
    """A function's iterator, which is made again after it has failed."""

    def __init__(self, function: Any, items: Iterable[Any], is_alone: bool) -> None:
        self._function = function
        self._items: Iterator[Any] | None = iter(items)
        self._count = 0
        self._is_alone = is_alone  # No other thread draws random numbers.

    def advance(self, args: tuple[Any, ...]) -> Any:
        items, self._items = self._items, None
        if items is None:
            items = self._start_over(args)
        item = next(items, _END)
        self._items = items
        self._count += 1
        return item

    def _start_over(self, args: tuple[Any, ...]) -> Iterator[Any]:
        states = global_states(ON_CPU) if self._is_alone and _is_main_thread() else {}
        items: Iterator[Any] = iter(self._function(*args))
        given = sum(1 for _ in itertools.islice(items, self._count))
        if given < self._count:
            raise RuntimeError(f"The function gave {self._count} items and failed, and then only {given}.")
        if given and moved_since(states):
            raise RuntimeError(
                f"The function had an I/O error after {given} items. It draws random numbers, so a new call "
                "could repeat or lose some. Make it return a list, which is retried as a whole."
            )
        restore_global_states(states)
        return items


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _warn_of_draws(function: Any) -> None:
    warn_user(
        f"{getattr(function, '__qualname__', function)} was retried, and drew random numbers that could not "
        "be taken back. If the failed attempt drew too, later draws differ from those of a run without the "
        "failure. Put the I/O and the random part in separate map() calls."
    )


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
    return _again(once_more, error, retries)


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
    if not isinstance(error, Exception) or any(_GAVE_UP in vars(cause) for cause in _causes_of(error)):
        return False
    return may_pass(error)


def _give_up(error: BaseException, reason: str) -> None:
    """Mark the error, so that an outer retry does not multiply the attempts of an inner one."""
    vars(error)[_GAVE_UP] = True
    explain(error, reason)


def may_pass(error: BaseException) -> bool:
    """Whether another attempt could succeed: a time-out, a broken connection, or HTTP 408, 429 or 5xx.

    The causes count too, since fsspec reports a 503 as a `FileNotFoundError` from the server's answer.
    """
    causes = list(_causes_of(error))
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
    for cause in _causes_of(error):
        own: list[Any] = [_attribute(holder, "headers") for holder in (cause, _attribute(cause, "response"))]
        for headers in (*own, _boto(cause, "ResponseMetadata").get("HTTPHeaders", {})):
            if hasattr(headers, "get") and (
                value := headers.get("Retry-After") or headers.get("retry-after")
            ):
                with contextlib.suppress(InvalidHeader):
                    return float(Retry().parse_retry_after(str(value)))
    return 0


def _url_of(error: BaseException) -> str | None:
    for cause in _causes_of(error):
        for holder in (_attribute(cause, "request"), _attribute(cause, "request_info"), cause):
            if "://" in (url := str(_attribute(holder, "url"))):
                return url
    return None


def _causes_of(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps. `__context__` is left out, since it may be unrelated."""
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
