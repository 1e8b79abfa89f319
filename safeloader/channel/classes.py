"""Name a class that cannot be imported, such as a local one, so that the main process finds its own."""

from __future__ import annotations

import operator
import sys
import weakref

_ids_in_parent: dict[type, int] = {}
_found: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()


def adopt(ids_in_parent: dict[type, int]) -> None:
    """In a spawned process. A forked one needs nothing: its classes are where the parent's are."""
    _ids_in_parent.update(ids_in_parent)


def is_importable(cls: type) -> bool:
    try:
        return operator.attrgetter(cls.__qualname__)(sys.modules[cls.__module__]) is cls
    except (AttributeError, KeyError):
        return False


def token_of(cls: type) -> tuple[int, str]:
    return _ids_in_parent.get(cls, id(cls)), cls.__name__


def find_class(address: int, name: str) -> type:
    found = _found.get((address, name))
    if found is not None:
        return found
    pending: list[type] = [object]
    seen: set[int] = set()
    while pending:
        cls = pending.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            if cls.__name__ == name and token_of(cls) == (address, name):
                _found[address, name] = cls
                return cls
            pending.extend(type.__subclasses__(cls))
    raise LookupError(f"the class {name} was made inside the worker; define it at the top of a module")
