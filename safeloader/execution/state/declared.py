"""The state that a user's stage, source or callable declares with `state_dict` and `load_state_dict`."""

from __future__ import annotations

import pickle
from functools import partial
from types import MethodType
from typing import Any

import torch

from safeloader.execution.node import CannotSeek
from safeloader.execution.state import plain_data
from safeloader.interruptions import raise_if_from_handler
from safeloader.plan.model import Stage
from safeloader.plan.parts import attributes_of
from safeloader.stages import has_method

_SCALARS = (type(None), bool, int, float)


def declaring(value: Any) -> Any:
    """The object behind `value` that has both methods, or None. A module's weights are no position."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__self__
    declares = has_method(value, "state_dict") and has_method(value, "load_state_dict")
    return value if declares and not isinstance(value, torch.nn.Module) else None


def declared_by(stage: Stage) -> Any:
    """The stage itself, its function or its data, whichever declares a state."""
    spec, settings = stage.spec, vars(stage.pipe)
    if (itself := declaring(stage.pipe)) is not None or spec.opaque or "scheduled_tasks" in settings:
        return itself  # The calls of a thread pool are in no fixed order.
    data = None if settings.get("deepcopy") else settings.get(spec.data or "")
    return declaring(settings.get(spec.function) if spec.function else data)


def scalars_of(value: object) -> dict[str, Any]:
    return {name: each for name, each in attributes_of(value).items() if type(each) in _SCALARS}


class Declared:
    """Saves and loads one object's state."""

    def __init__(self, target: Any, initial: dict[str, Any]) -> None:
        """`initial` has its scalar attributes as they were before the first epoch."""
        self.target = target
        self._initial = initial

    def dump(self) -> Any:
        now = scalars_of(self.target)
        moved = {name: each for name, each in now.items() if self._initial.get(name, ...) != each}
        try:
            data = plain_data.dumps(self.target.state_dict())
        except pickle.PicklingError as error:
            problem = f"cannot be saved: {error}"
        except Exception as error:  # Such as a stage that has a state only once it runs.
            raise_if_from_handler(error)
            problem = f"raised {error!r}"
        else:
            return data, moved, [name for name in now if name not in moved]
        raise CannotSeek(f"{type(self.target).__name__}.state_dict() {problem}")

    def load(self, saved: Any, *, idle: bool) -> None:
        data, moved, unmoved = saved
        self.target.load_state_dict(plain_data.loads(data))
        if idle:
            # Many a load_state_dict only notes where the next pass starts, and no pass was under way.
            initial = {name: self._initial[name] for name in unmoved if name in self._initial}
            attributes_of(self.target).update(initial | moved)
