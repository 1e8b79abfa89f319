"""Tell the I/O errors that may pass from the rest, without importing the libraries that raise them."""

from __future__ import annotations

import contextlib
import errno
import socket
import ssl
from collections.abc import Iterator, Mapping
from typing import Any

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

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
