"""Look up the spec of any DataPipe: a built-in one, a subclass, or the user's own."""

from __future__ import annotations

from dataclasses import replace
from types import FunctionType
from typing import Any

from safeloader.stages import batching, caches, control, files, joins, maps, shuffling, sources
from safeloader.stages.spec import Role, Spec
from safeloader.upstream import internals
from safeloader.upstream.api import DataPipe
from safeloader.upstream.stages import flattens_only, name_of_class

_FAMILIES = (sources, maps, batching, shuffling, control, joins, files, caches)
SPECS: dict[type, Spec] = {spec.cls: spec for family in _FAMILIES for spec in family.SPECS}
SPECS.update({cls: Spec(cls, name_of_class(cls), Role.UNKNOWN, opaque=True) for cls in internals.UNMODELLED})


def register(*specs: Spec) -> None:
    """Add stages of our own, whose classes are defined in a higher layer."""
    SPECS.update({spec.cls: spec for spec in specs})


def spec_of(pipe: DataPipe) -> Spec:
    """The entry for the class of `pipe`, adjusted where this one stage differs from it."""
    cls = pipe.__class__  # During an epoch, `type` may give a subclass that the executor has made.
    spec = SPECS.get(cls) or _derived_spec(pipe)
    if cls is internals.Child:
        return replace(spec, name=spec_of(vars(pipe)["main_datapipe"]).name)
    return replace(spec, role=Role.UNBATCH) if spec.role is Role.EXPAND and flattens_only(pipe) else spec


def has_method(pipe: Any, name: str) -> bool:
    """Whether the class of `pipe` has this method. Unlike `hasattr`, this runs no `__getattr__`."""
    for base in type(pipe).__mro__:  # noqa: SIM110 (a generator takes three times as long)
        if type(base.__dict__.get(name)) is FunctionType:
            return True
    return False


def _derived_spec(pipe: DataPipe) -> Spec:
    """A subclass has its base's spec. Any other class is known only by the methods that services call."""
    cls = pipe.__class__
    base = next((SPECS[each] for each in cls.__mro__ if each in SPECS), None)
    spec = base or Spec(cls, "", Role.UNKNOWN, opaque=True)
    own_classes = cls.__mro__[: cls.__mro__.index(spec.cls)]
    if any(vars(each).keys() & {"__iter__", "__next__", "__getitem__"} for each in own_classes):
        spec = replace(spec, opaque=True, length=None, stated_length=None)
    role = spec.role
    if has_method(pipe, "apply_sharding"):
        role = Role.SHARD
    elif role is Role.DISPATCH:
        role = Role.PASS  # Services look for the dispatcher by its exact type.
    elif role is Role.UNKNOWN and has_method(pipe, "set_shuffle") and has_method(pipe, "set_seed"):
        role = Role.SHUFFLE
    return replace(spec, name=name_of_class(cls), role=role, node=None)
