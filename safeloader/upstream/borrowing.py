"""Run upstream's own functions with some of their global names bound to something else.

This is how the loader delegates to upstream and still swaps its graph walk and its channel, with no
patch that another loader in the process could see.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

_LENDERS = ("torchdata.dataloader2.", "torch.utils.data.graph_settings")


class Overlay:
    """A module, or any object, with some attributes replaced."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def is_borrowable(function: object) -> bool:
    return isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(
        _LENDERS
    )


class Borrower:
    def __init__(self, **replacements: object) -> None:
        self._replacements = replacements
        self._namespaces: dict[str, dict[str, Any]] = {}

    def also(self, **replacements: object) -> Borrower:
        return Borrower(**{**self._replacements, **replacements})

    def __call__(self, function: Any) -> Callable[..., Any]:
        """`function`, where it and the upstream functions that it calls see the replacements."""
        if not is_borrowable(function):
            return function  # type: ignore[no-any-return]
        borrowed = FunctionType(
            function.__code__,
            self._namespace(function.__globals__),
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        borrowed.__kwdefaults__ = function.__kwdefaults__
        return borrowed

    def _namespace(self, original: dict[str, Any]) -> dict[str, Any]:
        module = original["__name__"]
        if module not in self._namespaces:
            namespace = self._namespaces[module] = dict(original)
            for name, value in list(namespace.items()):
                namespace[name] = self._replacements[name] if name in self._replacements else self(value)
        return self._namespaces[module]
