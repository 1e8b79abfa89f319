"""Write a position as a state, and read it back. docs/state-format.md describes each field.

torch.distributed.checkpoint loads key by key into a fresh state. So no format may add a key or nest one, and
what a new one adds goes into the text of `pipeline`.
"""

from __future__ import annotations

import base64
import copy
import dataclasses
import json
import operator
import pickle
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from safeloader.checkpoint import formats
from safeloader.checkpoint.contents import Weights
from safeloader.checkpoint.fingerprint import EXACT, Fingerprint, difference
from safeloader.checkpoint.formats import VERSION
from safeloader.checkpoint.position import Entropy, Epoch, Phase, Position
from safeloader.checkpoint.streams import Dealt, Streams
from safeloader.engine.reshuffles import DrawnSeeds
from safeloader.errors import Checks, StateError, warn_user
from safeloader.graph.model import Graph, build_graph
from safeloader.isolation.pickling import SourcesFirst, dumps, explain_unpicklable
from safeloader.services.topology import overrides, restores_itself
from safeloader.upstream import states
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, SequentialReadingService
from safeloader.upstream.states import PIPE_KEY, RANDOMNESS_KEY, SERVICE_KEY, loads_with, unwrapped


@dataclass(frozen=True)
class Setup:
    """What a position depends on besides the seeds."""

    fingerprint: Fingerprint
    adapted: bool
    workers: int
    world_size: int  # The ranks that DistributedReadingService divides the data among.
    distributed: bool
    lockstep: bool
    rank: int
    job_size: int = 1  # All the ranks, which may share a checkpoint whether or not they share the data.
    ranks_digest: str = ""  # Equal on ranks whose pipelines are the same, arguments and data.
    ranks_alike: bool = True  # Every rank is known to have the same pipeline, arguments and all.

    @property
    def may_lack_marks(self) -> bool:
        """Whether a rank may be given a state that holds only another rank's marks."""
        return self.job_size > 1 and not self.lockstep


def check_pipeline(saved: Setup, current: Fingerprint, graph: Graph, rank: int, checks: Checks) -> None:
    # Where each rank passes its own arguments, another rank's state can vouch only for the stages.
    if not saved.ranks_alike and saved.rank != rank and saved.fingerprint.shape == current.shape:
        return
    if found := difference(saved.fingerprint, current, graph):
        message = (
            f"The state is from another pipeline. They differ in {found.text}\n"
            "Build the pipeline as it was, or start afresh without this state."
        )
        if not found.is_users:
            raise StateError(message)
        checks.resume_differs(message)


def check_own_state(saved: Setup, current: Setup, position: Position) -> None:
    if (
        position.is_resuming
        and position.streams
        and not position.streams.in_step
        and saved.rank != current.rank
    ):
        raise StateError(
            f'The state is from rank {saved.rank}, and this is rank {current.rank}. With uneven_ranks="keep" '
            "each rank needs its own state."
        )


def check_topology(
    setup: Setup | None, epoch: Epoch | None, current: Setup, *, has_service: bool, group_known: bool
) -> None:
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


Adapt = Callable[[DataPipe], DataPipe]


def pickle_pipe(pipe: DataPipe) -> bytes | None:
    try:
        return dumps(SourcesFirst(pipe))
    except Exception as error:
        # Frameworks call state_dict() with no arguments, and a checkpoint without the pipe still resumes.
        warn_user(
            f"The state leaves the pipe out, because {explain_unpicklable(pipe) or 'it'} cannot be pickled "
            f"({error}). It loads into a loader that has its own pipe. Pass include_datapipe=False."
        )
        return None


def unpickle_pipe(data: bytes | None) -> DataPipe:
    if data is None:
        raise StateError(
            "The state holds no pipe (it was saved with include_datapipe=False), nor does this loader. "
            "Build the loader with its pipe, then call load_state_dict."
        )
    try:
        pipe = unwrapped(pickle.loads(data))
    except Exception as error:
        raise StateError(
            f"The state's pipe cannot be unpickled ({type(error).__name__}: {error})."
        ) from error
    if not isinstance(pipe, DATAPIPE_TYPES):
        raise StateError(f"The state is damaged: its pipe is a {type(pipe).__name__}.")
    return pipe


def adaptation_for(saved: Setup | None, adapt: Adapt | None) -> Adapt | None:
    """What to do to a state's pipe so that the loader's adapters have been applied to it once."""
    if adapt is None or (saved and saved.adapted):
        return None
    return adapt if saved else partial(_adapt_unless_done, adapt)


def _adapt_unless_done(adapt: Adapt, pipe: DataPipe) -> DataPipe:
    """Upstream saves the adapted pipe and does not say so, but it then ends in the adapters' stages."""
    before = [EXACT.of_stage(stage) for stage in build_graph(pipe).stages]
    adapted = adapt(pipe)
    after = [EXACT.of_stage(stage) for stage in build_graph(adapted).stages]
    added = after[len(before) :]
    return pipe if added and before[-len(added) :] == added else adapted


KEY = "safeloader"
_EDITABLE = ("delivered", "finished")  # By scripts whose framework reads one item ahead.
_BYTES = ("torch_generator", "history")
_EPOCH_EXTRAS = ("reseeds", "alike", "label", "exhausted", "whole", "format", "earlier_weights")


def _is_int(value: object, least: float = -float("inf")) -> bool:
    return type(value) is int and least <= value < 2**64


def _is_numbers(value: object, count: int | None = None) -> bool:
    return isinstance(value, list) and count in (None, len(value)) and all(_is_int(each, 0) for each in value)


_COUNT = ("a whole number, 0 or more", lambda value: _is_int(value, 0))
_POSITION = ("a whole number from 0 to 2**63 - 1", lambda value: _is_int(value, 0) and value < 2**63)
_FLAG = ("True or False", lambda value: type(value) is bool)
_MAYBE_INT = ("a whole number or None", lambda value: value is None or _is_int(value))
_MAYBE_BYTES = ("bytes or None", lambda value: isinstance(value, bytes | None))
_GENERATOR = (f"{states.NUMBERS} numbers", lambda value: _is_numbers(value, states.NUMBERS))
_FIELDS: dict[str, tuple[str, Any]] = {
    "delivered": _POSITION,
    **dict.fromkeys(("workers", "world_size"), _COUNT),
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


def _checked(own: Any) -> dict[str, Any]:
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


@dataclass(frozen=True)
class Saved:
    position: Position
    setup: Setup | None  # None for a state that upstream wrote.
    contents: dict[str, Any] | None  # None if the state has none.
    pipe: bytes | None
    service: Any
    version: int = VERSION

    @property
    def weights(self) -> Weights:
        return dict((self.contents or {}).get("weights", {}))


def write_state(
    position: Position, setup: Setup, contents: dict[str, Any], pipe: bytes | None, service: Any, draws: bool
) -> dict[str, Any]:
    """`draws`: shufflers in this process may yet draw seeds from torch's generator."""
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
        "epoch": {name: getattr(epoch, name) for name in _EPOCH_EXTRAS} | {"dealt": vars(epoch.dealt)},
        "drawn_by": epoch.draws.stages,
        "progress": position.progress,
        "remembers": position.remembers,
        "streams": position.streams and dataclasses.asdict(position.streams),
        "own_generator": own_generator,
        "sources": position.sources,
        # torch.distributed.checkpoint may keep each field from another rank, so the text has them all.
        "fields": _as_json(own) if setup.job_size > 1 else None,
    }
    if setup.job_size > 1:
        own["torch_generator"] = None
    own["pipeline"] = json.dumps(inner | {"checksum": _checksum(own, inner)})
    generators = states.pickled(position.generator), states.pickled(epoch.generator)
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
    own = _checked(state[KEY])
    try:
        inner = json.loads(own.pop("pipeline"))
        if formats.has_checksum(own["version"], inner):
            own = _verified(own, inner)
        history = json.loads(zlib.decompress(own["history"])) if own["history"] else []
        inner, history = formats.upgraded(own, inner, history)
        position, setup = _position(own, inner, history), _setup(own, inner)
        _check_within_epoch(position)
        return Saved(position, setup, inner["contents"], state[PIPE_KEY], state[SERVICE_KEY], own["version"])
    except StateError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, zlib.error) as error:
        raise StateError(f"The state is damaged ({type(error).__name__}: {error}).") from error


def service_state(saved: Saved, service: object, *, is_trusted: bool) -> Any:
    """What to pass to the service's `restore`; None to initialise it afresh.

    `is_trusted`: the user has asked for the state's pipe, and so lets the state run code.
    """
    if saved.service is None:
        return None
    if saved.setup is None and not (
        restores_itself(service) or isinstance(service, SequentialReadingService)
    ):
        raise StateError(
            "The state's position is kept by a checkpointable reading service, and this loader's service "
            f"({type(service).__name__}) has no restore(). Load it with the service that saved it."
        )
    if not restores_itself(service):
        return None
    if saved.setup is None and not is_trusted:
        warn_user(
            "A loader with its own pipe takes only the seeds from a state that torchdata wrote, so the "
            "reading service starts afresh. To restore it too, use from_state or datapipe=None."
        )
        return None
    if not is_trusted:
        _check_plain(saved.service, service)
    return saved.service


def _check_plain(state: Any, service: Any) -> None:
    """A SequentialReadingService unpickles its state, which is a list of those of its services."""
    if not isinstance(service, SequentialReadingService) or overrides(service, "checkpoint"):
        return
    try:
        parts = list(zip(loads_with(state), service.reading_services, strict=True))
    except Exception as error:
        raise StateError(
            f"The state's {SERVICE_KEY!r} does not hold plain data for each of this loader's services "
            f"({type(error).__name__}: {error}). If you trust the state, load it with from_state."
        ) from error
    for part in parts:
        _check_plain(*part)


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


def _position(own: Mapping[str, Any], inner: Mapping[str, Any], history: list[Any]) -> Position:
    epoch = Epoch(
        own["epoch"],
        own["epoch_seed"],
        list(own["epoch_generator"]),
        own["epoch_repeat"],
        own["epoch_seeds_stages"],
        own["delivered"],
        own["finished"],
        DrawnSeeds(list(own["epoch_draws"]), inner["drawn_by"]),
        **inner["epoch"] | {"dealt": Dealt(**inner["epoch"]["dealt"])},
    )
    epoch.exhausted &= epoch.finished
    started = epoch.number >= 0
    return Position(
        seed=own["seed"],
        seed_pending=own["seed_pending"],
        generator=list(own["generator"]),
        epoch=epoch if started else None,
        label=own["epoch_label"],
        history=[
            Epoch(**past | {"draws": DrawnSeeds(**past["draws"]), "dealt": Dealt(**past["dealt"])})
            for past in history
        ],
        carried=own["carried"],
        entropy=Entropy(own["torch_generator"], inner["own_generator"]),
        progress=inner["progress"],
        remembers=inner["remembers"],
        streams=inner["streams"] and Streams(**inner["streams"]),
        sources=inner.get("sources", {}),
        phase=Phase.RESUMING if started and not epoch.finished else Phase.BETWEEN,
        loaded=True,
    )


def _check_within_epoch(position: Position) -> None:
    """Once every stream has run out none is read again, so none would notice a position past its end."""
    dealt = position.epoch.dealt if position.epoch else Dealt()
    if None not in dealt.lengths and dealt.used(position.delivered) > (
        known := sum(filter(None, dealt.lengths))
    ):
        raise StateError(
            f"The state is damaged: 'delivered' is {position.delivered}, and its epoch has only {known} "
            "items on all ranks together."
        )


def _setup(own: Mapping[str, Any], inner: Mapping[str, Any]) -> Setup:
    return Setup(
        Fingerprint(inner["digest"], inner["shape"], inner["fixed"], tuple(inner["stages"])),
        rank=inner["rank"],
        job_size=inner["job_size"],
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
        now, at_start = map(states.unpickled, pickles)
        seed, pending = None if seed is None else operator.index(seed), bool(pending)
    except Exception as error:
        raise StateError(
            f"The state's {RANDOMNESS_KEY!r} is damaged ({type(error).__name__}: {error})."
        ) from error
    last = None if pending else Epoch(0, seed, at_start, -1, True, finished=True)
    return Position(seed, pending, now, last)
