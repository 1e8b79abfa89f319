"""A stage needs a package that is not installed.

An import inside a function runs with the first item, in a worker, long after the script has started. The
rule reads the imports in your callables and `__iter__` methods, and knows torchdata's optional packages.

Example:

    def decode(item):
        import a_package_that_is_absent
        return a_package_that_is_absent.loads(item)

    pipe = numbers.sharding_filter().map(decode)

Fix:

    def decode(item):
        import json
        return json.loads(str(item))

    pipe = numbers.sharding_filter().map(decode)

An import under `try` is taken to be optional. It is a warning if the import is conditional, or in a helper.
"""

from __future__ import annotations

import ast
import dis
import importlib.util
import sys
from collections.abc import Iterator
from types import FunctionType

from safeloader.graph.callables import code_objects, entry_functions, names_in, place_in, reachable_functions
from safeloader.graph.flow import Step
from safeloader.graph.plan import Plan
from safeloader.linting.analysis import definition_of
from safeloader.linting.findings import Problem

SEVERITY = "error"
_HANDLED = {"ImportError", "ModuleNotFoundError", "Exception"}
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_DISTRIBUTIONS = {"cv2": "opencv-python", "google.protobuf": "protobuf", "PIL": "pillow", "yaml": "pyyaml"}


def check(plan: Plan) -> Iterator[Problem]:
    reported: set[str] = set()
    for step in plan.flow.steps:
        for package, location, unless in _missing_for(step):
            if package not in reported:
                reported.add(package)
                yield Problem(
                    step,
                    f"{step.label} imports {package}, which is not installed, so the first item fails",
                    f"install the package that provides {package}"
                    + (
                        f": python -m pip install {_DISTRIBUTIONS[package]}"
                        if package in _DISTRIBUTIONS
                        else ""
                    ),
                    unless or (plan.graph_editor and f"{plan.graph_editor} makes it importable"),
                    location,
                )


def _missing_for(step: Step) -> Iterator[tuple[str, str | None, str | None]]:
    """Each missing package, where it is imported, and what might keep that import from failing."""
    if step.spec.requires and not _is_installed(step.spec.requires):
        yield step.spec.requires, None, f"{step.label} does without it" if step.opaque else None
    entries = entry_functions(step.pipe)
    for function in reachable_functions(step.pipe):
        for package, line in _imports(function):
            if _is_installed(package):
                continue
            enclosing = _statements_around(function, line)
            # Code from a prompt has no source, but its handlers still name what they catch.
            if any(map(_catches, enclosing)) if enclosing else names_in(function) & _HANDLED:
                continue
            always = function in entries and enclosing and _always_runs(enclosing, line)
            certain = always and not {"sys", "path"} <= names_in(function)
            yield package, place_in(function, line), None if certain else "that import never runs"


def _imports(function: FunctionType) -> Iterator[tuple[str, int]]:
    """The top-level package and the line of each absolute import."""
    for code in code_objects(function.__code__):
        if _IMPORT_NAME not in code.co_code[::2]:
            continue
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for place, instruction in enumerate(instructions):
            if instruction.opcode == _IMPORT_NAME and instructions[place - 2].argval == 0:
                line = next(line for start, end, line in code.co_lines() if start <= instruction.offset < end)
                yield instruction.argval.partition(".")[0], line or code.co_firstlineno


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def _statements_around(function: FunctionType, line: int) -> list[ast.stmt]:
    """From the function's definition inwards, to the import. Empty if its source is not at hand."""
    nodes = ast.walk(definition) if (definition := definition_of(function)) else ()
    return [
        node for node in nodes if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]


def _catches(statement: ast.stmt) -> bool:
    suppresses = isinstance(statement, ast.With) and any(
        "suppress" in ast.dump(each) for each in statement.items
    )
    return suppresses or bool(getattr(statement, "handlers", None))


def _always_runs(enclosing: list[ast.stmt], line: int) -> bool:
    definition, *inner = enclosing
    returns_early = any(isinstance(node, ast.Return) and node.lineno < line for node in ast.walk(definition))
    return not returns_early and all(
        isinstance(each, ast.Import | ast.ImportFrom | ast.With) for each in inner
    )
