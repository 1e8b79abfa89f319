"""Which steps write into the dict that they are given, and which steps share such a dict."""

from __future__ import annotations

import dis
from functools import partial
from types import FunctionType

from safeloader.plan.callables import function_behind
from safeloader.plan.flow import Step
from safeloader.stages import Role
from safeloader.upstream.internals import fork_copies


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
