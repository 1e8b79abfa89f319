"""The fields of a state, which are the same in every format version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from safeloader.errors import StateError
from safeloader.upstream import randomness

VERSION = 2


def _is_int(value: object, least: float = -float("inf")) -> bool:
    return type(value) is int and least <= value < 2**64


def _is_numbers(value: object, count: int | None = None) -> bool:
    return isinstance(value, list) and count in (None, len(value)) and all(_is_int(each, 0) for each in value)


_COUNT = ("a whole number, 0 or more", lambda value: _is_int(value, 0))
_FLAG = ("True or False", lambda value: type(value) is bool)
_MAYBE_INT = ("a whole number or None", lambda value: value is None or _is_int(value))
_MAYBE_BYTES = ("bytes or None", lambda value: isinstance(value, bytes | None))
_GENERATOR = (f"{randomness.NUMBERS} numbers", lambda value: _is_numbers(value, randomness.NUMBERS))
_FIELDS: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(("delivered", "workers", "world_size"), _COUNT),
    **dict.fromkeys(
        ("epoch", "epoch_repeat"), ("a whole number, -1 or more", lambda value: _is_int(value, -1))
    ),
    **dict.fromkeys(
        ("finished", "epoch_seeds_stages", "seed_pending", "distributed", "lockstep", "adapted"), _FLAG
    ),
    **dict.fromkeys(("seed", "epoch_seed", "epoch_label"), _MAYBE_INT),
    **dict.fromkeys(("torch_generator", "history"), _MAYBE_BYTES),
    **dict.fromkeys(("generator", "epoch_generator"), _GENERATOR),
    "epoch_draws": ("a list of seeds", _is_numbers),
    "carried": ("text or None", lambda value: isinstance(value, str | None)),
    "pipeline": ("text", lambda value: isinstance(value, str)),
}


def checked(own: Any) -> dict[str, Any]:
    version = own.get("version") if isinstance(own, Mapping) else None
    if type(version) is not int or version < 1:
        raise StateError(
            f"The state is damaged: its format version is {version!r}; the current one is {VERSION}."
        )
    if version > VERSION:
        raise StateError(
            f"The state has format version {version}, and this release reads up to version {VERSION}. "
            "Upgrade safeloader."
        )
    for name, (expected, is_valid) in _FIELDS.items():
        if name not in own:
            raise StateError(f"The state is damaged: {name!r} is missing. It should be {expected}.")
        if not is_valid(own[name]):
            raise StateError(f"The state is damaged: {name!r} is {own[name]!r:.80}. It should be {expected}.")
    return {name: own[name] for name in ("version", *_FIELDS)}
