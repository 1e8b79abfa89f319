"""The saved state's format, version 1. docs/resume.md describes each field."""

from __future__ import annotations

import copy
import dataclasses
import json
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safeloader.errors import StateError
from safeloader.resume.draws import Entropy
from safeloader.resume.fingerprint import Fingerprint
from safeloader.resume.schedule import Epoch, Schedule
from safeloader.services.topology import restores_itself
from safeloader.upstream import randomness
from safeloader.upstream.api import SequentialReadingService
from safeloader.upstream.states import PIPE_KEY, RANDOMNESS_KEY, SERVICE_KEY

KEY = "safeloader"
VERSION = 1


@dataclass(frozen=True)
class Setup:
    """What a position depends on, besides the seeds."""

    fingerprint: Fingerprint
    adapted: bool
    workers: int
    world_size: int
    distributed: bool
    lockstep: bool
    rank: int
    ranks_alike: bool = True


@dataclass(frozen=True)
class Saved:
    schedule: Schedule
    setup: Setup | None  # None for a state that upstream wrote.
    pipe: bytes | None
    service: Any


def write_state(
    schedule: Schedule, setup: Setup, pipe: bytes | None, service: Any, draws: bool
) -> dict[str, Any]:
    """`draws`: shufflers in this process may yet draw seeds from torch's generator."""
    schedule.count_delivered()
    epoch = schedule.epoch or Epoch(-1, None, schedule.generator, 0, True)
    needs_generator = setup.world_size == 1 and draws
    origin = {**vars(setup.fingerprint), "rank": setup.rank, "ranks_alike": setup.ranks_alike}
    origin["reseeds_mixtures"] = epoch.reseeds_mixtures
    history = json.dumps([dataclasses.astuple(past) for past in schedule.history])
    # Every key is always there, and nothing is nested: torch.distributed.checkpoint loads key by key.
    own = {
        "version": VERSION,
        "epoch": epoch.number,
        "delivered": epoch.delivered,
        "finished": epoch.finished,
        "epoch_seed": epoch.seed,
        "epoch_generator": list(epoch.generator),
        "epoch_repeat": epoch.repeat,
        "epoch_seeds_stages": epoch.seeds_stages,
        "epoch_draws": list(epoch.draws),
        "epoch_label": schedule.label,
        "seed": schedule.seed,
        "seed_pending": schedule.seed_pending,
        "generator": list(schedule.generator),
        "torch_generator": schedule.entropy.state() if schedule.seed is None or needs_generator else None,
        "history": zlib.compress(history.encode(), 1) if schedule.history else None,
        "carried": schedule.carried,
        "workers": setup.workers,
        "world_size": setup.world_size,
        "distributed": setup.distributed,
        "lockstep": setup.lockstep,
        "adapted": setup.adapted,
        "pipeline": json.dumps(origin),
    }
    generators = randomness.pickled(schedule.generator), randomness.pickled(epoch.generator)
    seeds = (schedule.seed, schedule.seed_pending, *generators)
    return {PIPE_KEY: pipe, SERVICE_KEY: service, RANDOMNESS_KEY: seeds, KEY: own}


def repeat_state(state: dict[str, Any], include_datapipe: bool) -> dict[str, Any]:
    """A state as it was loaded, in a copy that its receiver may fill in."""
    return copy.deepcopy(state) | ({} if include_datapipe else {PIPE_KEY: None})


def read_state(state: Any) -> Saved:
    if not isinstance(state, Mapping):
        raise StateError(f"A state is the dict that state_dict() returned, not a {type(state).__name__}.")
    for key in (PIPE_KEY, SERVICE_KEY):
        if key not in state:
            raise StateError(
                f"The state has no {key!r}; its keys are {list(state)[:8]}. Pass the whole state_dict()."
            )
    if not isinstance(state[PIPE_KEY], bytes | None):
        raise StateError(f"The state's {PIPE_KEY!r} is damaged: it is a {type(state[PIPE_KEY]).__name__}.")
    if KEY not in state:
        return Saved(_upstream_schedule(state), None, state[PIPE_KEY], state[SERVICE_KEY])
    own = _checked(state[KEY])
    try:
        return Saved(_schedule(own), _setup(own), state[PIPE_KEY], state[SERVICE_KEY])
    except (ValueError, TypeError, KeyError, RuntimeError, zlib.error) as error:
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


def check_pipeline(saved: Setup, now: Setup) -> None:
    current, rank = now.fingerprint, now.rank
    # Where each rank passes its own arguments, another rank's state can vouch only for the stages.
    if not saved.ranks_alike and saved.rank != rank and saved.fingerprint.shape == current.shape:
        return
    if saved.fingerprint.digest != current.digest:
        raise StateError(
            f"The state is from another pipeline. They differ in {current.difference(saved.fingerprint)}\n"
            "Build the pipeline as it was, or start afresh without this state."
        )


def check_topology(saved: Saved, current: Setup, *, has_service: bool, group_known: bool) -> None:
    setup, epoch = saved.setup, saved.schedule.epoch
    if setup is None or epoch is None:  # There is no position that could be misread.
        return
    facts: list[tuple[str, object, object]] = [
        ("number of workers", setup.workers, current.workers),
        ("use of DistributedReadingService", setup.distributed, current.distributed),
    ]
    if group_known:
        facts.insert(0, ("world size", setup.world_size, current.world_size))
    if not epoch.finished:
        if not epoch.seeds_stages:
            facts.append(("use of a reading service", False, has_service))
        if group_known and not (setup.lockstep and current.lockstep) and setup.world_size > 1:
            facts.append(('use of uneven_ranks="keep"', not setup.lockstep, not current.lockstep))
            facts.append(
                ('rank (with uneven_ranks="keep" each needs its own state)', setup.rank, current.rank)
            )
    for what, then, now in facts:
        if then != now:
            raise StateError(
                f"The state was saved with another {what}: saved {then}, current {now}. The order "
                "depends on it. Resume as it was saved, or start a new epoch without this state."
            )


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


def _checked(own: Any) -> Mapping[str, Any]:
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
    return own  # type: ignore[no-any-return]


def _schedule(own: Mapping[str, Any]) -> Schedule:
    epoch = Epoch(
        own["epoch"],
        own["epoch_seed"],
        list(own["epoch_generator"]),
        own["epoch_repeat"],
        own["epoch_seeds_stages"],
        own["delivered"],
        own["finished"],
        list(own["epoch_draws"]),
        dict(json.loads(own["pipeline"])).get("reseeds_mixtures", False),
    )
    started = epoch.number >= 0
    history = json.loads(zlib.decompress(own["history"])) if own["history"] else []
    return Schedule(
        seed=own["seed"],
        seed_pending=own["seed_pending"],
        generator=list(own["generator"]),
        epoch=epoch if started else None,
        label=own["epoch_label"],
        history=[Epoch(*past) for past in history],
        carried=own["carried"],
        entropy=Entropy(own["torch_generator"]),
        loaded=True,
        resuming=started and not epoch.finished,
    )


def _setup(own: Mapping[str, Any]) -> Setup:
    origin = json.loads(own["pipeline"])
    return Setup(
        Fingerprint(origin["digest"], origin["shape"], tuple(origin["stages"])),
        rank=origin["rank"],
        ranks_alike=origin["ranks_alike"],
        **{name: own[name] for name in ("adapted", "workers", "world_size", "distributed", "lockstep")},
    )


def _upstream_schedule(state: Mapping[str, Any]) -> Schedule:
    """Upstream saves no position: the next epoch follows from the generator as it stands."""
    if state[PIPE_KEY] is None:
        raise StateError(f"The state is damaged: it has neither a pipe nor the {KEY!r} part.")
    if RANDOMNESS_KEY not in state:
        return Schedule()
    try:
        seed, pending, *pickles = state[RANDOMNESS_KEY]
        now, at_start = (randomness.to_numbers(pickle.loads(each)) for each in pickles)
    except Exception as error:
        raise StateError(
            f"The state's {RANDOMNESS_KEY!r} is damaged ({type(error).__name__}: {error})."
        ) from error
    last = None if pending else Epoch(0, seed, at_start, -1, True, finished=True)
    return Schedule(seed, pending, now, last)
