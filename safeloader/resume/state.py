"""Write a position as a state, and read every format back. docs/resume.md describes each field.

torch.distributed.checkpoint loads key by key into a fresh state. So no format may add a key or nest one, and
what version 2 adds is inside the text of `pipeline`.
"""

from __future__ import annotations

import base64
import copy
import dataclasses
import json
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from safeloader.errors import StateError
from safeloader.execution.reshuffles import DrawnSeeds
from safeloader.resume import fields
from safeloader.resume.entropy import Entropy
from safeloader.resume.fields import VERSION
from safeloader.resume.fingerprint import Fingerprint
from safeloader.resume.position import Epoch, Phase, Position
from safeloader.resume.setup import Setup
from safeloader.resume.streams import Streams
from safeloader.services.topology import restores_itself
from safeloader.upstream import randomness
from safeloader.upstream.api import SequentialReadingService
from safeloader.upstream.states import PIPE_KEY, RANDOMNESS_KEY, SERVICE_KEY

KEY = "safeloader"
_EDITABLE = ("delivered", "finished")  # By scripts whose framework reads one item ahead.
_BYTES = ("torch_generator", "history")
_EPOCH_EXTRAS = ("reseeds", "alike", "label", "exhausted", "whole")


@dataclass(frozen=True)
class Saved:
    position: Position
    setup: Setup | None  # None for a state that upstream wrote.
    contents: dict[str, Any] | None  # None before version 2.
    pipe: bytes | None
    service: Any


def write_state(
    position: Position, setup: Setup, contents: dict[str, Any], pipe: bytes | None, service: Any, draws: bool
) -> dict[str, Any]:
    """`draws`: shufflers in this process may yet draw seeds from torch's generator."""
    position.count_delivered()
    epoch = position.epoch or Epoch(-1, None, position.generator, 0, True)
    seed, generator, own_generator = position.seeds_for_all_ranks(draws and setup.world_size == 1)
    history = json.dumps([dataclasses.asdict(past) for past in position.history])
    own: dict[str, Any] = {
        "version": VERSION,
        "epoch": epoch.number,
        "delivered": epoch.delivered,
        "finished": epoch.finished,
        "epoch_seed": epoch.seed,
        "epoch_generator": list(epoch.generator),
        "epoch_repeat": epoch.repeat,
        "epoch_seeds_stages": epoch.seeds_stages,
        "epoch_draws": list(epoch.draws.seeds),
        "epoch_label": position.label,
        "seed": seed,
        "seed_pending": position.seed_pending,
        "generator": list(position.generator),
        "torch_generator": generator,
        "history": zlib.compress(history.encode(), 1) if position.history else None,
        "carried": position.carried,
        "workers": setup.workers,
        "world_size": setup.world_size,
        "distributed": setup.distributed,
        "lockstep": setup.lockstep,
        "adapted": setup.adapted,
    }
    inner = {
        **vars(setup.fingerprint),
        "contents": contents,
        "rank": setup.rank,
        "job_size": setup.job_size,
        "ranks_alike": setup.ranks_alike,
        "epoch": {name: getattr(epoch, name) for name in _EPOCH_EXTRAS},
        "drawn_by": epoch.draws.stages,
        "progress": position.progress,
        "remembers": position.remembers,
        "streams": position.streams and dataclasses.asdict(position.streams),
        "own_generator": own_generator,
        # torch.distributed.checkpoint may keep each field from another rank, so the text has them all.
        "fields": _as_json(own) if setup.job_size > 1 else None,
    }
    if setup.job_size > 1:
        own["torch_generator"] = None
    own["pipeline"] = json.dumps(inner | {"checksum": _checksum(own, inner)})
    generators = randomness.pickled(position.generator), randomness.pickled(epoch.generator)
    seeds = (position.seed, position.seed_pending, *generators)
    return {PIPE_KEY: pipe, SERVICE_KEY: service, RANDOMNESS_KEY: seeds, KEY: own}


def repeat_state(state: dict[str, Any], include_datapipe: bool) -> dict[str, Any]:
    """A state as it was loaded, in a copy that its receiver may fill in."""
    return copy.deepcopy(state) | ({} if include_datapipe else {PIPE_KEY: None})


def read_state(state: Any) -> Saved:
    if not isinstance(state, Mapping):
        raise StateError(f"A state is the dict that state_dict() returned, not a {type(state).__name__}.")
    for key in (PIPE_KEY, SERVICE_KEY):
        if key not in state:
            parts = [name for name, part in state.items() if isinstance(part, Mapping) and key in part]
            fix = f"Pass its part {parts[0]!r}" if parts else "Pass the whole state_dict()"
            raise StateError(f"The state has no {key!r}; its keys are {list(state)[:8]}. {fix}.")
    if not isinstance(state[PIPE_KEY], bytes | None):
        raise StateError(f"The state's {PIPE_KEY!r} is damaged: it is a {type(state[PIPE_KEY]).__name__}.")
    if KEY not in state:
        return Saved(_upstream_position(state), None, None, state[PIPE_KEY], state[SERVICE_KEY])
    own = fields.checked(state[KEY])
    try:
        inner = json.loads(own.pop("pipeline"))
        if own["version"] == 1 and "checksum" not in inner:
            position = _position_from_version_1(own, inner)
        else:
            own = _verified(own, inner)
            position = _position(own, inner)
        return Saved(position, _setup(own, inner), inner.get("contents"), state[PIPE_KEY], state[SERVICE_KEY])
    except StateError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, zlib.error) as error:
        raise StateError(f"The state is damaged ({type(error).__name__}: {error}).") from error


def service_state(saved: Saved, service: object) -> Any:
    """What to pass to the service's `restore`; None to initialise it afresh."""
    if saved.service is None or restores_itself(service):
        return saved.service
    if saved.setup is None and not isinstance(service, SequentialReadingService):
        raise StateError(
            "The state's position is kept by a checkpointable reading service, and this loader's service "
            f"({type(service).__name__}) has no restore(). Load it with the service that saved it."
        )
    return None


def _as_json(own: Mapping[str, Any]) -> dict[str, Any]:
    encoded = {name: own[name] and base64.b64encode(own[name]).decode() for name in _BYTES}
    return {name: value for name, value in own.items() if name not in _EDITABLE} | encoded


def _checksum(own: Mapping[str, Any], inner: Mapping[str, Any]) -> int:
    outer = own["version"] if inner["fields"] else _as_json(own)
    return zlib.crc32(json.dumps([outer, inner], sort_keys=True).encode())


def _verified(own: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    if inner.pop("checksum") != _checksum(own, inner):
        raise StateError(
            "The state is damaged: its checksum does not match. Edit only 'delivered' and 'finished'."
        )
    if (whole := inner["fields"]) is None:
        return own
    return own | dict(whole) | {name: whole[name] and base64.b64decode(whole[name]) for name in _BYTES}


def _position(own: Mapping[str, Any], inner: Mapping[str, Any]) -> Position:
    draws = DrawnSeeds(list(own["epoch_draws"]), inner["drawn_by"])
    epoch = Epoch(*_epoch_fields(own), draws, **inner["epoch"])
    epoch.exhausted &= epoch.finished
    history = [Epoch(**past | {"draws": DrawnSeeds(**past["draws"])}) for past in _history(own)]
    position = _loaded(own, epoch, history, inner["own_generator"])
    position.progress, position.remembers = inner["progress"], inner["remembers"]
    position.streams = inner.get("streams") and Streams(**inner["streams"])
    return position


def _position_from_version_1(own: Mapping[str, Any], inner: Mapping[str, Any]) -> Position:
    """It has no marks, so its epoch is replayed, as is every earlier one that left something behind."""

    def upgraded(*values: Any) -> Epoch:
        epoch, seeds = Epoch(*values[:7]), values[7]
        reseeds: list[str] | None = None if any(values[8:]) else []  # Its flag for mixtures may be absent.
        return replace(
            epoch, draws=DrawnSeeds(seeds), reseeds=reseeds, label=epoch.number, whole=epoch.finished
        )

    epoch = upgraded(*_epoch_fields(own), list(own["epoch_draws"]), inner.get("reseeds_mixtures", False))
    history = [upgraded(*past) for past in _history(own)]
    for past, following in zip(history, [*history[1:], epoch], strict=False):
        # Mixtures that were left in step had made all their draws, even for items that were dropped.
        drawn_out = inner["ranks_alike"] and following.reseeds == []
        past.exhausted = past.finished and (drawn_out or not own["lockstep"])
    if own["epoch_label"] is not None:
        epoch.label = own["epoch_label"]
    position = _loaded(own, epoch, history, None)
    # Whether an unfinished epoch leaves anything behind shows only once it has been read.
    position.remembers = not epoch.finished and (bool(history) or epoch.number == 0)
    return position


def _epoch_fields(own: Mapping[str, Any]) -> tuple[int, int | None, list[int], int, bool, int, bool]:
    return (
        own["epoch"],
        own["epoch_seed"],
        list(own["epoch_generator"]),
        own["epoch_repeat"],
        own["epoch_seeds_stages"],
        own["delivered"],
        own["finished"],
    )


def _history(own: Mapping[str, Any]) -> Any:
    return json.loads(zlib.decompress(own["history"])) if own["history"] else []


def _loaded(
    own: Mapping[str, Any], epoch: Epoch, history: list[Epoch], own_generator: int | None
) -> Position:
    started = epoch.number >= 0
    return Position(
        seed=own["seed"],
        seed_pending=own["seed_pending"],
        generator=list(own["generator"]),
        epoch=epoch if started else None,
        label=own["epoch_label"],
        history=history,
        carried=own["carried"],
        entropy=Entropy(own["torch_generator"], own_generator),
        phase=Phase.RESUMING if started and not epoch.finished else Phase.BETWEEN,
        loaded=True,
    )


def _setup(own: Mapping[str, Any], inner: Mapping[str, Any]) -> Setup:
    return Setup(
        Fingerprint(inner["digest"], inner["shape"], tuple(inner["stages"])),
        rank=inner["rank"],
        job_size=inner.get("job_size", own["world_size"]),
        # Only DistributedReadingService compares the ranks' pipelines.
        ranks_alike=inner["ranks_alike"] and own["distributed"],
        **{name: own[name] for name in ("adapted", "workers", "world_size", "distributed", "lockstep")},
    )


def _upstream_position(state: Mapping[str, Any]) -> Position:
    """Upstream saves no position: the next epoch follows from the generator as it stands."""
    if state[PIPE_KEY] is None:
        raise StateError(f"The state is damaged: it has neither a pipe nor the {KEY!r} part.")
    if RANDOMNESS_KEY not in state:
        return Position()
    try:
        seed, pending, *pickles = state[RANDOMNESS_KEY]
        now, at_start = (randomness.to_numbers(pickle.loads(each)) for each in pickles)
    except Exception as error:
        raise StateError(
            f"The state's {RANDOMNESS_KEY!r} is damaged ({type(error).__name__}: {error})."
        ) from error
    last = None if pending else Epoch(0, seed, at_start, -1, True, finished=True)
    return Position(seed, pending, now, last)
