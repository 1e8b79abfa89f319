"""Load `train.py:make_pipe` or `package.module:pipe`, and set it up as the command line's options say."""

from __future__ import annotations

import argparse
import copy
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from safeloader.errors import ConfigError, LintError
from safeloader.graph.parts import attributes_of
from safeloader.graph.plan import Plan
from safeloader.linting.engine import examine
from safeloader.linting.findings import Report
from safeloader.options import Options
from safeloader.services.arguments import check_count
from safeloader.services.topology import leaves, topology_of
from safeloader.upstream.api import (
    DATAPIPE_TYPES,
    DataLoader2,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from safeloader.upstream.internals import unsharded_pipe
from safeloader.upstream.services import arguments_of

_PIPELINES = (*DATAPIPE_TYPES, DataLoader2, DataLoader)


def _check_counts(arguments: argparse.Namespace) -> None:
    if arguments.workers is not None:
        check_count("--workers", arguments.workers)
    if arguments.world_size is not None:
        check_count("--world-size", arguments.world_size, least=1)


def examine_target(arguments: argparse.Namespace) -> tuple[Plan | None, Report]:
    _check_counts(arguments)
    target, workers, service = _load_target(arguments.target), arguments.workers, None
    if isinstance(target, DataLoader):
        if workers is not None:
            target = copy.copy(target)
            target.num_workers = workers
    else:
        service = _service_of(target, arguments)
    return examine(target, service, arguments.world_size, None, arguments.num_streams)


def _service_of(target: Any, arguments: argparse.Namespace) -> Any:
    """The service that the options call for. A loader keeps its start method and its hooks."""
    own, workers = None, arguments.workers
    distributed = (arguments.world_size or 1) > 1
    if isinstance(target, DataLoader2):
        own = target.reading_service
        distributed = topology_of(own).shards_ranks
    if workers is None and isinstance(target, DataLoader2):
        return own
    if not (workers or distributed or isinstance(target, DataLoader2)):
        return None
    pools = (arguments_of(part) for part in leaves(own) if isinstance(part, MultiProcessingReadingService))
    local = InProcessReadingService()
    if workers:
        local = MultiProcessingReadingService(**{**next(pools, {}), "num_workers": workers})
    return SequentialReadingService(DistributedReadingService(), local) if distributed else local


class Runnable(NamedTuple):
    """A target, as a command that runs it needs it."""

    pipe: Any
    service: Any
    share: Any
    options: Options


def load_runnable(arguments: argparse.Namespace) -> Runnable:
    """The command line's options replace a loader's own."""
    verb = arguments.command
    _check_counts(arguments)
    try:
        target = _load_target(arguments.target)
    except LintError as refusal:
        raise ConfigError(f"{refusal}\n\nTo {verb} it, name the pipe and not its loader.") from refusal
    if isinstance(target, DataLoader):
        raise ConfigError(
            f"{arguments.target} gives a torch DataLoader, and the {verb} runs SafeDataLoader2. "
            "Name its pipe."
        )
    own = vars(target) if isinstance(target, DataLoader2) else {}
    given = {
        name: each
        for name in ("max_skipped", "retries", "num_streams")
        if (each := vars(arguments)[name]) is not None
    }
    return Runnable(
        unsharded_pipe(target) if own else target,
        _service_of(target, arguments),
        own.get("_share", ()),
        replace(own.get("_options", Options()), **given),
    )


def _load_target(target: str) -> Any:
    """The DataPipe or loader that `target` names or returns. A LintError from building it passes through."""
    value = _load(target, lambda where, name: _called(_member(_module(where), where, name), target))
    if not isinstance(value, _PIPELINES):
        raise ConfigError(f"{target} gives a {type(value).__name__}, not a DataPipe or a loader.")
    return value


def load_function(target: str) -> Any:
    """What `target` names. A file that has been loaded is not run a second time."""

    def find(where: str, name: str) -> Any:
        path = str(Path(where).resolve())
        loaded = (each for each in list(sys.modules.values()) if attributes_of(each).get("__file__") == path)
        return _member(next(loaded, None) or _module(where), where, name)

    return _load(target, find)


def _load(target: str, find: Callable[[str, str], Any]) -> Any:
    where, _, name = target.rpartition(":")
    if not where or not name:
        raise ConfigError(f"{target!r} is no target. Write train.py:make_pipe or package.module:pipe.")
    try:
        with redirect_stdout(sys.stderr):  # What the user's code prints must not end up in JSON or SVG.
            return find(where, name)
    except (ConfigError, LintError):
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot load {target}:\n{_users_traceback(error)}") from error


def _module(where: str) -> ModuleType:
    if not where.endswith(".py"):
        _search_first(Path.cwd())
        return importlib.import_module(where)
    path = Path(where).resolve()
    if not path.is_file():
        raise ConfigError(f"there is no file {where}.")
    _search_first(Path.cwd())
    _search_first(path.parent)
    # Under its own name a spawned worker can import it too, but it must not displace another module.
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _member(module: ModuleType, where: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        offered = [
            key
            for key, value in vars(module).items()
            if isinstance(value, _PIPELINES)
            or (inspect.isfunction(value) and value.__module__ == module.__name__)
        ]
        raise ConfigError(
            f"{where} has no {name!r}. It has: {', '.join(offered) or 'no pipeline'}."
        ) from None


def _called(value: Any, target: str) -> Any:
    if isinstance(value, _PIPELINES) or not callable(value):
        return value
    try:
        inspect.signature(value).bind()
    except TypeError as error:
        raise ConfigError(f"{target} must take no arguments ({error}). Wrap it in a function.") from None
    return value()


def _users_traceback(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
