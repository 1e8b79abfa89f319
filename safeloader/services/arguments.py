"""Refuse arguments and reading services that can never work, before any process starts."""

from __future__ import annotations

import importlib.util
import inspect
import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Integral, Real
from typing import Any

import torch.utils.data

from safeloader.errors import ConfigError
from safeloader.graph.callables import iterable_of
from safeloader.graph.model import OPERATIONS, Graph, Stage
from safeloader.graph.placement import Topology
from safeloader.graph.spec import Role
from safeloader.options import Default, Options
from safeloader.services.topology import INIT_HOOKS, RESET_HOOKS, has_process_group, leaves, workers_of
from safeloader.upstream import stages
from safeloader.upstream.api import (
    DATAPIPE_TYPES,
    Adapter,
    DataLoader2,
    DataPipe,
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


_MOST_STREAMS = 1 << 16
_UNEVEN_RANKS = ("drop", "balance", "keep", "error")
_MOST_ADAPTERS, _MOST_SHARED = 1000, 100_000


def check_datapipe(value: Any) -> None:
    if value is None or isinstance(value, DATAPIPE_TYPES):
        return
    if isinstance(value, type):
        fix = f"Make an instance: {value.__name__}(...)"
    elif isinstance(value, DataLoader2):
        fix = "Pass the DataPipe that it was given"
    elif isinstance(value, torch.utils.data.DataLoader):
        fix = "Pass the DataPipe that it was given, or safeloader.from_dataset(its_dataset)"
    elif isinstance(value, list | tuple) and value and isinstance(value[0], DATAPIPE_TYPES):
        fix = "Pass one of its DataPipes, or join them with .concat, .zip or .mux"
    elif _is_dataset(value):
        fix = "Wrap it: safeloader.from_dataset(dataset, shuffle=True)"
    elif callable(value) and not isinstance(value, Iterable):
        fix = "If it builds the pipe, call it"
    else:
        fix = "Wrap it: torchdata.datapipes.iter.IterableWrapper(data)"
    raise ConfigError(f"datapipe must be an IterDataPipe or a MapDataPipe, not {_kind(value)}. {fix}.")


def _is_dataset(value: Any) -> bool:
    indexed = hasattr(type(value), "__getitem__") and not isinstance(value, Iterable)
    return (
        indexed
        or isinstance(value, torch.utils.data.Dataset)
        or type(value).__module__.startswith("datasets.")
    )


def adapters_from(value: Any) -> list[Any]:
    """A list, so that a generator of adapters is not used up by its first use."""
    many = isinstance(value, Iterable) and not isinstance(value, (str, type, *DATAPIPE_TYPES))
    adapters = (
        [] if value is None else _listed(value, "datapipe_adapter_fn", _MOST_ADAPTERS) if many else [value]
    )
    for adapter in adapters:
        if is_service(adapter):
            raise ConfigError(
                f"The second argument is for adapters, and {type(adapter).__name__} is a reading service. "
                f"Write reading_service={type(adapter).__name__}(...)."
            )
        if isinstance(adapter, type) and not issubclass(adapter, DATAPIPE_TYPES):
            where = "reading_service=" if hasattr(adapter, "initialize_iteration") else "datapipe_adapter_fn="
            raise ConfigError(
                f"An adapter cannot be the class {adapter.__name__}. Write {where}{adapter.__name__}(...)."
            )
        if not callable(adapter):
            raise ConfigError(
                f"An adapter takes a DataPipe and returns one; {_kind(adapter)} cannot be called. "
                "Write, for example, datapipe_adapter_fn=Shuffle(False)."
            )
    return adapters


def apply_adapters(adapters: Iterable[Any], pipe: DataPipe) -> DataPipe:
    for adapter in adapters:
        pipe = OPERATIONS.adapt(adapter, pipe)
        if not isinstance(pipe, DATAPIPE_TYPES):
            name = getattr(adapter, "__name__", type(adapter).__name__)
            raise ConfigError(f"The adapter {name} returned {_kind(pipe)}. End it with `return datapipe`.")
    return pipe


def shared_from(value: Any) -> tuple[object, ...]:
    # A list could as well be the one object to share, but then its items would be data, not objects.
    if not isinstance(value, list | tuple | set | frozenset | Iterator) or hasattr(value, "fileno"):
        raise ConfigError(f"share must be a list of objects, not {_kind(value)}. Write share=[the_object].")
    shared = tuple(_listed(value, "share", _MOST_SHARED) if isinstance(value, Iterator) else value)
    for each in shared:
        if isinstance(each, DATAPIPE_TYPES):
            raise ConfigError(
                "A DataPipe cannot be in share: the loader shards, seeds and reads its stages, which would "
                "change the original. Share the data that it holds: share=[pipe.the_attribute]."
            )
        if isinstance(each, int | float | str | bytes | None):
            raise ConfigError(
                f"share lists {_kind(each)}, which is never copied anyway. To share a whole list, put it in "
                "another: share=[the_list]."
            )
    return shared


def _listed(values: Iterable[Any], name: str, most: int) -> list[Any]:
    if len(found := list(islice(values, most + 1))) > most:
        raise ConfigError(f"{name} gives more than {most:,} items, and may never end. Pass a short list.")
    return found


def check_options(options: Options, topology: Topology) -> None:
    timeout, uneven_ranks = options.timeout, options.uneven_ranks
    for name in "max_restarts", "max_skipped", "retries":
        check_count(name, getattr(options, name), example=1)
    if options.epoch_length is not None:
        check_count("epoch_length", options.epoch_length, least=1, example=1000)
    if options.num_streams is not None:
        check_count("num_streams", options.num_streams, least=1, example=64)
        if options.num_streams > _MOST_STREAMS:
            raise ConfigError(
                f"num_streams is {options.num_streams:,}, and the limit is {_MOST_STREAMS:,}. Pass the "
                "number of workers on all ranks of your largest cluster."
            )
    _check_executor(options)
    if timeout is not None and timeout is not ...:
        check_seconds("timeout", timeout)
        if not (topology.workers or topology.shards_ranks):
            raise ConfigError(
                "timeout limits the wait for worker processes or other ranks, and this loader has none. "
                "Leave it out, or pass reading_service=MultiProcessingReadingService(num_workers=1)."
            )
    if not isinstance(uneven_ranks, str) or uneven_ranks not in _UNEVEN_RANKS:
        raise ConfigError(f'uneven_ranks must be "balance", "drop", "keep" or "error", not {uneven_ranks!r}.')
    needs_lockstep = uneven_ranks in ("error", "balance") and not isinstance(uneven_ranks, Default)
    if needs_lockstep and topology.group_size > 1 and not topology.shards_ranks:
        raise ConfigError(
            f'uneven_ranks="{uneven_ranks}" compares the ranks, which takes a DistributedReadingService. '
            "Add one, or leave the argument out."
        )
    if options.process_group is not None and not topology.shards_ranks:
        raise ConfigError(
            "process_group says which ranks a DistributedReadingService divides the data among, and this "
            "loader has none. Pass reading_service=DistributedReadingService(), or put one first in a "
            "SequentialReadingService."
        )


def _check_executor(options: Options) -> None:
    for name, flag in ("optimize", options.optimize), ("track_origins", options.track_origins):
        if not isinstance(flag, bool):
            raise ConfigError(f"{name} must be True or False, not {flag!r}.")
    if not isinstance(options.resume, str) or options.resume not in ("auto", "seek", "replay"):
        raise ConfigError(f'resume must be "auto", "seek" or "replay", not {options.resume!r}.')
    if options.retries and importlib.util.find_spec("tenacity") is None:
        raise ConfigError("retries needs tenacity. Install it with: pip install tenacity")
    wanted = {
        'resume="seek"': options.resume == "seek",
        "max_skipped": options.max_skipped,
        "retries": options.retries,
        "track_origins": options.track_origins,
    }
    for name in () if options.optimize else filter(wanted.get, wanted):
        raise ConfigError(
            f"{name} has to act inside the stages, and optimize=False runs them as torch wrote them. "
            "Leave out one of the two."
        )


def check_against_graph(graph: Graph, options: Options, topology: Topology) -> None:
    max_restarts, uneven_ranks = options.max_restarts, options.uneven_ranks
    asks_for_balance = uneven_ranks == "balance" and not isinstance(uneven_ranks, Default)
    group = options.process_group
    beyond_group = group is not None and len(group.members) < group.world_size
    for stage in graph.stages[:-1]:  # The loader takes the place of one at the end.
        if stage.spec.syncs_ranks and beyond_group:
            raise ConfigError(
                "fullsync waits for every rank of the job, and not only for those of process_group. Remove "
                "it: the loader keeps the group's ranks in step."
            )
        if stage.spec.syncs_ranks and asks_for_balance and topology.ranks > 1:
            raise ConfigError('fullsync drops the items that uneven_ranks="balance" deals out. Remove it.')
    for stage in graph.stages:
        if uneven_ranks == "keep" and topology.ranks > 1 and stage.spec.syncs_ranks:
            raise ConfigError(
                'fullsync drops the items that uneven_ranks="keep" asks for. Remove one of them.'
            )
        if max_restarts and topology.workers and (why := _why_unrepeatable(stage, topology)):
            raise ConfigError(
                f"max_restarts needs a replacement worker to read the same items again, but "
                f"{stage.name} {why}, or leave max_restarts out."
            )


def check_seed(seed: Any) -> int:
    if isinstance(seed, torch.Tensor) and seed.numel() == 1:
        seed = seed.item()
    if not isinstance(seed, Integral) or int(seed) >= 2**64:
        raise ConfigError(f"A seed must be a whole number no larger than a uint64, not {seed!r}.")
    return int(seed)


def _why_unrepeatable(stage: Stage, topology: Topology) -> str | None:
    pipe = stage.pipe
    if stage.spec.role is Role.SPLIT and stages.seed_of(pipe) is None:
        return "has seed=None. Give it a seed"
    if stage.spec.lists_files and vars(pipe).get("non_deterministic"):
        return "lists files in no fixed order. Remove non_deterministic=True"
    data = iterable_of(pipe)
    hashed_anew = isinstance(data, set | frozenset) and topology.start_method == "spawn"
    if hashed_anew and not all(isinstance(each, int) for each in data):
        return "reads a set, whose order differs in each spawned process. Pass sorted(the_set)"
    for value in stages.settings_of(pipe).values():
        if type(value).__module__ == "multiprocessing.queues" or (value is data and hasattr(data, "fileno")):
            return (
                f"reads from a {type(value).__name__}, which gives each item only once. Read a list or files"
            )
    return None


def _kind(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return "None" if value is None else f"an object of type {type(value).__name__}"
