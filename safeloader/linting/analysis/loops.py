"""What the source code of a custom stage shows about the loops that yield its items."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from types import FunctionType

from safeloader.plan.callables import entry_functions
from safeloader.plan.flow import Step
from safeloader.plan.links import pipes_in
from safeloader.upstream.api import DataPipe

# These yield what their arguments yield.
_ADAPTERS = {"chain", "enumerate", "filter", "from_iterable", "islice", "iter", "map", "zip", "zip_longest"}


def definition_of(function: FunctionType) -> ast.AST | None:
    """None if its source is not at hand, as at a prompt."""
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
    """Whether its loop starts from an attribute that the loop advances, and that is not at zero now."""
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
