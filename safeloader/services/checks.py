"""Refuse a reading service that can never work, before any process starts."""

from __future__ import annotations

import inspect
import multiprocessing
import sys
from numbers import Integral, Real
from typing import Any

from safeloader.errors import ConfigError
from safeloader.services.topology import INIT_HOOKS, RESET_HOOKS, has_process_group, leaves, workers_of
from safeloader.upstream.api import (
    Adapter,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)
from safeloader.upstream.services import arguments_of, has_started

_EXAMPLE = "MultiProcessingReadingService(num_workers=2)"
_RIGHT_ORDER = "SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(...))"
_PROTOCOL = ("initialize", "initialize_iteration", "finalize_iteration", "finalize")


def check_service(service: object) -> None:
    if service is not None:
        _check_one(service, "reading_service")
        _check_order(list(leaves(service)))


def check_unused(service: object) -> None:
    for part in leaves(service):
        if has_started(part):
            name = type(part).__name__
            raise ConfigError(
                f"This {name} is running or has been shut down, and a service runs only once. "
                f"Pass a new {name}(...), not another loader's .reading_service."
            )


def check_process_group(service: object) -> None:
    if not has_process_group() and any(
        isinstance(part, DistributedReadingService) for part in leaves(service)
    ):
        raise ConfigError(
            "DistributedReadingService needs a process group. Call torch.distributed.init_process_group(...) "
            "before the first iter(loader), or leave that service out for a single process."
        )


def is_service(value: object) -> bool:
    return not isinstance(value, type) and (
        isinstance(value, ReadingServiceInterface)
        or all(callable(getattr(type(value), method, None)) for method in _PROTOCOL)
    )


def check_count(name: str, value: Any, *, least: int = 0, example: int = 2) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(
            f"{name} must be a whole number, {least} or more, not {value!r}. Write {name}={example}."
        )
    if int(value) > sys.maxsize:
        raise ConfigError(f"{name} must be at most {sys.maxsize}. Write {name}={example}.")


def check_seconds(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise ConfigError(f"{name} must be a number of seconds above 0, not {value!r}. Write {name}=60.")


def _check_one(service: Any, where: str) -> None:
    if not is_service(service):
        raise ConfigError(f"{where} must be a reading service, {_instead(service)}")
    if isinstance(service, SequentialReadingService):
        for part in service.reading_services:
            _check_one(part, "Each argument of SequentialReadingService")
        return
    try:
        arguments = arguments_of(service)
    except AttributeError as error:
        raise ConfigError(
            f"{type(service).__name__} is not set up ({error}). Call super().__init__(...) in its __init__."
        ) from None
    for name, value in arguments.items():
        _check_argument(name, value)


def _instead(value: Any) -> str:
    if isinstance(value, type):
        return f"not the class {value.__name__}. Make an instance: {value.__name__}(...)."
    if isinstance(value, list | tuple):
        return f"not a {type(value).__name__}. Chain services as separate arguments: {_RIGHT_ORDER}."
    if isinstance(value, Adapter):
        return f"not the adapter {type(value).__name__}. Pass that as datapipe_adapter_fn=."
    shown = repr(value) if value is None or isinstance(value, str | int) else f"a {type(value).__name__}"
    return f"not {shown}. Write, for example, {_EXAMPLE}."


def _check_argument(name: str, value: Any) -> None:
    if name == "num_workers" or name.endswith("prefetch_cnt"):
        check_count(name, value)
    elif name == "timeout":
        check_seconds(name, value)
    elif value is None:
        return
    elif name in INIT_HOOKS:
        _check_hook(name, value, ("datapipe", "worker_info"))
    elif name in RESET_HOOKS:
        _check_hook(name, value, ("datapipe", "worker_info", "seed_generator"))
    elif value not in multiprocessing.get_all_start_methods():
        raise ConfigError(f"{name} must be one of {multiprocessing.get_all_start_methods()}, not {value!r}.")


def _check_hook(name: str, hook: Any, parameters: tuple[str, ...]) -> None:
    fix = f"Write: def {name}({', '.join(parameters)}): ...; return datapipe"
    if not callable(hook):
        raise ConfigError(f"{name} must be a function, not {hook!r}. {fix}")
    try:
        signature = inspect.signature(hook)
    except ValueError:  # Some built-in functions have no signature to check.
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        raise ConfigError(
            f"{name} takes {signature}, but it is called with {len(parameters)} arguments, "
            f"unlike the worker_init_fn of torch's DataLoader. {fix}"
        ) from None


def _check_order(parts: list[Any]) -> None:
    if len({id(part) for part in parts}) < len(parts):
        raise ConfigError("One service object is in the SequentialReadingService twice. List it once.")
    if sum(isinstance(part, DistributedReadingService) for part in parts) > 1:
        raise ConfigError(f"There are two DistributedReadingServices. Keep one: {_RIGHT_ORDER}.")
    pools = [index for index, part in enumerate(parts) if workers_of(part)]
    if len(pools) > 1:
        raise ConfigError(
            "Two MultiProcessingReadingServices with workers cannot be chained. Keep one, and give it "
            f"all the workers: num_workers={sum(workers_of(part) for part in parts)}."
        )
    if not pools:
        return
    if any(isinstance(part, DistributedReadingService) for part in parts[pools[0] :]):
        raise ConfigError(
            "DistributedReadingService comes after the workers have started, so every rank would get all "
            f"the data. Put it first: {_RIGHT_ORDER}."
        )
    for part in parts[: pools[0]]:
        if isinstance(part, InProcessReadingService | MultiProcessingReadingService) and (
            arguments_of(part).get("prefetch_cnt") or any(map(arguments_of(part).get, RESET_HOOKS))
        ):
            raise ConfigError(
                f"{type(part).__name__} comes before the workers, so its prefetching and reset function "
                "would act on a graph that no longer runs here. Put it after MultiProcessingReadingService."
            )
