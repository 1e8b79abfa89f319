"""What several rules need to know about the paths through a pipeline, and about its users' code."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from io import IOBase
from types import FunctionType
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.graph.analysis import is_filled_cache, may_unpack, reads_again
from safeloader.graph.callables import entry_functions, function_behind
from safeloader.graph.flow import Flow, Step
from safeloader.graph.model import pipes_in
from safeloader.graph.plan import Plan
from safeloader.graph.spec import ENDLESS, Role
from safeloader.upstream.api import DataPipe, IterDataPipe
from safeloader.upstream.internals import fork_copies, is_loaded_map
from safeloader.upstream.stages import is_shuffling

_MAX_OPEN = 16  # Origins that are followed along one path at a time. The limit keeps the search linear.
# Functions that pass on the items of their arguments.
_ADAPTERS = {"chain", "enumerate", "filter", "from_iterable", "islice", "iter", "map", "zip", "zip_longest"}


@dataclass(frozen=True)
class Path:
    """One way from a step with several readers to a later step."""

    references: frozenset[tuple[Step, int]]  # How it leaves the origin: the reader, and which of its inputs.
    lead: float = 1  # How many items it may take from the origin before it yields one.
    unit: int = 1  # How many of those are in each item that it yields.
    opaque: Step | None = None
    thread: Step | None = None  # A prefetch on it.
    cycle: Step | None = None  # A step on it that starts the origin again.
    cached: bool = False


@dataclass(frozen=True)
class Diamond:
    """Two paths that leave `origin` and come together at `join`."""

    origin: Step
    join: Step
    first: Path  # The one that the join reads first.
    second: Path

    @property
    def at_once(self) -> bool:
        return self.join.role in (Role.ZIP, Role.INTERLEAVE, Role.LOOKUP)


def diamonds_in(flow: Flow) -> list[Diamond]:
    """Find where paths join again. To stay linear, it forgets an origin once all its paths have met."""
    diamonds = []
    leaving: dict[Step, dict[Step, Path]] = {}
    for step in flow.steps:
        paths: dict[Step, Path] = {}
        for place, source in enumerate(step.inputs):
            arriving = dict(leaving[source])
            if len(source.readers) > 1 and source.is_a(IterDataPipe):
                arriving[source] = Path(frozenset({(step, place)}))
            for origin, path in arriving.items():
                earlier = paths.setdefault(origin, path)
                if earlier.references != path.references:
                    diamonds.append(Diamond(origin, step, earlier, path))
                    paths[origin] = replace(earlier, references=earlier.references | path.references)
        replays = is_filled_cache(step) or (step.role is Role.INDEX and is_loaded_map(step.pipe))
        leaving[step] = {
            origin: _extended(path, step)
            for origin, path in list(paths.items())[-_MAX_OPEN:]
            if len(path.references) < len(origin.readers) and not replays
        }
    return diamonds


def _extended(path: Path, step: Step) -> Path:
    lead, unit = path.lead, path.unit
    if step.role is Role.INDEX:
        lead = math.inf
    elif step.role is Role.BATCH:
        settings = [vars(stage.pipe) for stage in step.members]
        lead += unit * (max(each.get("batch_size") or each.get("buffer_size") or 1 for each in settings) - 1)
        unit *= step.setting("batch_size") or 1
    elif step.spec.read_ahead and is_shuffling(step.pipe):
        size = step.setting(step.spec.read_ahead) or 0
        lead += unit * (size - 1 if step.spec.read_ahead == "batch_size" else size)
    return Path(
        path.references,
        lead,
        1 if may_unpack(step) else unit,
        path.opaque or (step if step.opaque else None),
        path.thread or (step if step.spec.reads_in_thread else None),
        path.cycle or (step if reads_again(step) and lead < math.inf and not path.cached else None),
        path.cached or step.role is Role.CACHE,
    )


def stream_origins(flow: Flow) -> dict[Step, Step]:
    """For each step whose items surely hold open streams, the step that opened them."""
    before = flow.nearest_before(_opens, through=passes_streams)
    return {
        step: step if _opens(step) else before[step]
        for step in flow.steps
        if _opens(step) or (step in before and passes_streams(step))
    }


def reads_streams(step: Step) -> bool:
    return not step.opaque and (step.spec.reads_streams or step.name == "end_caching")


def passes_streams(step: Step) -> bool:
    if step.opaque:
        return False
    if step.spec.function and step.role is Role.TRANSFORM:
        # The stream survives if the function changes only the name of a (name, stream) pair.
        return step.setting("input_col") == 0 and step.setting("output_col") is None and _gets_pairs(step)
    if step.role is Role.BRANCH and step.name == "unzip":
        column = step.inputs[0].setting("instance_ids")[step.setting("instance_id")]
        return column == 1 and _gets_pairs(step.inputs[0])
    if step.role is Role.LOOKUP:
        return step.setting("merge_fn") is None
    regroups = step.role in (Role.BATCH, Role.UNBATCH, Role.NUMBER, Role.ZIP) or step.spec.wraps_items
    return step.role.passes_items or regroups


def _gets_pairs(step: Step) -> bool:
    source = step.inputs[0]
    while source.role.passes_items and len(source.inputs) == 1:
        source = source.inputs[0]
    return source.spec.opens_streams


def _opens(step: Step) -> bool:
    items = step.setting("iterable") if step.role is Role.SOURCE else None
    if type(items) in (list, tuple) and items:
        return _is_stream(items[0])
    return step.spec.opens_streams and not step.opaque


def _is_stream(item: Any) -> bool:
    parts = item[:8] if type(item) in (list, tuple) else [item]
    return any(issubclass(type(part), IOBase | StreamWrapper) for part in parts)


def regroupings_in(plan: Plan) -> dict[Step, tuple[float, int]]:
    """For each step: the items that it yields per item at its sharder, and how many factors are unknown."""
    found: dict[Step, tuple[float, int]] = {}
    for step in plan.flow.steps:
        source = next((each for each in step.feeds if each in found), None)
        if step in plan.sharding.divides:
            found[step] = (1, 0)
        elif source and plan.sharding.divided[step]:
            ratio, unknown = found[source]
            if step.role in (Role.BATCH, Role.UNBATCH, Role.EXPAND, Role.CYCLE, Role.CONCAT, Role.INTERLEAVE):
                if step.length and source.length and step.length != ENDLESS:
                    ratio = round(ratio * step.length / source.length, 6)
                elif size := step.setting("batch_size") if step.role is Role.BATCH else None:
                    ratio = round(ratio / size, 6)
                else:
                    unknown += 1
            found[step] = (ratio, unknown)
    return found


def keeps_objects(step: Step) -> bool:
    """Whether the samples that it yields are the objects that it read."""
    if step.role is Role.FORK:
        return step.name != "unzip" and not fork_copies(step.pipe)
    return step.role.passes_items or step.role in (Role.BATCH, Role.UNBATCH)


def writes_named_column(step: Step) -> bool:
    """Whether `input_col` or `output_col` is a key, so that the stage stores its result in its input."""
    column = step.setting("input_col") if step.setting("output_col") is None else step.setting("output_col")
    columns = column if isinstance(column, list | tuple) else [column]
    return step.role is Role.TRANSFORM and any(isinstance(each, str) for each in columns)


def function_edits_item(step: Step) -> bool:
    """Whether a `map` runs code such as `item[key] = value` or `item.update(...)` on its argument."""
    given = step.setting(step.spec.function or "")
    function = function_behind(given) if step.role is Role.TRANSFORM else None
    if function is None or step.setting("input_col") is not None:
        return False
    code = function.__code__
    parameters = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
    bound = len(given.args) if type(given) is partial else 0
    return len(parameters) > bound and _edits(function, parameters[bound])


def _edits(function: FunctionType, parameter: str) -> bool:
    loaded: list[object] = []  # Each variable's name, or None for a constant.
    for instruction in dis.get_instructions(function):
        # From Python 3.13 on, one instruction may store or load two variables.
        names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
        operation = instruction.opname
        if operation.startswith(("STORE_FAST", "STORE_DEREF")) and names[0] == parameter:
            return False  # As in `item = dict(item)`.
        if operation == "STORE_SUBSCR" and loaded[-2:-1] == [parameter]:
            return True
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if names[0] in ("update", "setdefault") and loaded[-1:] == [parameter]:
                return True
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            loaded.extend(names)
        elif operation.startswith("LOAD"):
            loaded.append(None)
    return False


def definition_of(function: FunctionType) -> ast.AST | None:
    """The function's syntax tree. None if there is no source file, as at a prompt."""
    code = function.__code__
    return _definitions("".join(linecache.getlines(code.co_filename, function.__globals__))).get(
        code.co_firstlineno
    )


@functools.lru_cache(maxsize=8)
def _definitions(source: str) -> dict[int, ast.AST]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return {}
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return {min(each.lineno for each in (node, *node.decorator_list)): node for node in functions}


def yielded_inputs(step: Step) -> list[Step]:
    """The inputs that a custom stage visibly takes its samples from. It may use any other as a table."""
    names = {name for loop in _yielding_loops(step.pipe) for name in _iterated(_header(loop))}
    pipes = {id(pipe) for name in names for pipe in pipes_in(step.setting(name))}
    return [each for each in step.feeds if id(each.members[-1].pipe) in pipes]


def holds_position(pipe: DataPipe) -> bool:
    """Whether `__iter__` would go on from a counter, such as `self.i`, that is not at zero now."""
    for loop in _yielding_loops(pipe):
        starts_from = _attributes(_header(loop), ast.Load)
        advanced = _attributes(loop, ast.Store)
        if any(type(value := vars(pipe).get(name)) is int and value for name in starts_from & advanced):
            return True
    return False


def _yielding_loops(pipe: DataPipe) -> Iterator[ast.AST]:
    """Each outermost `for`, `while`, `yield from` or `return` that gives the items of `__iter__`."""
    pending = [definition_of(each) for each in entry_functions(pipe) if each.__name__ == "__iter__"]
    while pending:
        for node in ast.iter_child_nodes(pending.pop() or ast.Pass()):
            if isinstance(node, ast.Return | ast.YieldFrom):
                yield node
            elif isinstance(node, ast.For | ast.While):
                if any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node)):
                    yield node
            elif not isinstance(node, ast.FunctionDef):
                pending.append(node)


def _header(loop: ast.AST) -> ast.AST:
    return next(filter(None, (getattr(loop, name, None) for name in ("iter", "test", "value"))), loop)


def _iterated(node: ast.AST) -> set[str]:
    if isinstance(node, ast.GeneratorExp):
        return _iterated(node.generators[0].iter)
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _ADAPTERS:
        return {name for argument in node.args for name in _iterated(argument)}
    if isinstance(node, ast.Starred):
        return _iterated(node.value)
    return {node.attr} if isinstance(node, ast.Attribute) else set()


def _attributes(node: ast.AST, use: type) -> set[str]:
    return {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute) and type(each.ctx) is use}
