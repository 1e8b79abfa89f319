"""Carry an exception to another process with its type, attributes and traceback."""

from __future__ import annotations

import pickle
import signal
import traceback
from typing import Any, NamedTuple

from safeloader.channel.codec import Encoder
from safeloader.errors import WorkerError, result_or_none


class Failure(NamedTuple):
    """An exception as data that can always be unpickled."""

    text: str
    types: list[bytes]  # Its class and then the bases, since the class itself may not be found over there.
    attributes: dict[str, bytes]
    whole: bytes | None


class RemoteTraceback(Exception):
    """The cause of an exception whose own message cannot show the worker's traceback."""


class _Verbatim(str):
    def __repr__(self) -> str:  # KeyError shows its argument's repr, which would put it all on one line.
        return str(self)


def capture(error: BaseException, where: str) -> Failure:
    trace = "".join(traceback.format_exception(error))
    attributes = dict(vars(error))
    if isinstance(error, OSError) and error.errno is not None:
        attributes |= {"errno": error.errno, "filename": error.filename}
    return Failure(
        f"Caught {type(error).__name__} in {where}.\nOriginal {trace}",
        [data for cls in type(error).__mro__ if issubclass(cls, BaseException) and (data := _pickled(cls))],
        {name: data for name, value in attributes.items() if value is not None and (data := _pickled(value))},
        _pickled(error),
    )


def plainly(error: WorkerError) -> Failure:
    """For an error of our own, where a traceback of our code would be noise."""
    return Failure(str(error), [], {}, None)


def rebuild(failure: Failure) -> BaseException:
    """The exception to raise in this process."""
    cls: Any = next(filter(None, map(_unpickled, failure.types)), Exception)
    # A StopIteration would end the epoch in silence.
    if not failure.types or issubclass(cls, StopIteration) or _is_only_a_base(cls, failure):
        return WorkerError(failure.text)
    error = result_or_none(lambda: _with_text_as_message(cls, failure))
    if error is not None:
        return error
    error = _unpickled(failure.whole)
    if not isinstance(error, cls):
        error = result_or_none(lambda: _with_text_in_subclass(cls, failure))
    if error is None:
        error = WorkerError(failure.text)
    error.__cause__ = RemoteTraceback(failure.text)
    return error


def describe_exit(name: str, pid: int | None, code: int | None) -> str:
    who = f"{name} (pid {pid})"
    if code is None:
        return f"{who} closed its connection to the loader"
    if code >= 0:
        return f"{who} exited with code {code}"
    try:
        cause = signal.Signals(-code).name
    except ValueError:
        cause = f"signal {-code}"
    hint = ", most likely by the kernel because the machine or container ran out of memory"
    return f"{who} was killed by {cause}{hint if -code == signal.SIGKILL else ''}"


def _is_only_a_base(cls: type, failure: Failure) -> bool:
    return cls in (Exception, BaseException) and not failure.text.startswith(f"Caught {cls.__name__} ")


def _with_text_as_message(cls: Any, failure: Failure) -> BaseException | None:
    """None if the class has a `__str__` that does not show it."""
    error: BaseException = cls.__new__(cls)  # Its __init__ may want any arguments at all.
    error.args = (_Verbatim(failure.text) if isinstance(error, KeyError) else failure.text,)
    for name, data in failure.attributes.items():
        setattr(error, name, _unpickled(data))
    if isinstance(error, OSError) and error.errno is not None:
        error.strerror = failure.text
    if isinstance(error, ImportError | SyntaxError):
        error.msg = failure.text
    return error if failure.text in str(error) else None


def _with_text_in_subclass(cls: Any, failure: Failure) -> BaseException:
    """A class that cannot be pickled and has its own `__str__` can show the text only as a subclass."""
    shown: Any = type(cls.__name__, (cls,), {"__str__": lambda self: failure.text})
    return shown.__new__(shown)  # type: ignore[no-any-return]


def _pickled(value: object) -> bytes | None:
    encoder = Encoder()
    try:
        data = encoder.encode(value)
    except Exception:
        return None
    return None if encoder.buffers else data


def _unpickled(data: bytes | None) -> Any:
    return result_or_none(lambda: pickle.loads(data)) if data else None
