"""Find out whether each dataset divides itself among the ranks, by reading a throw-away copy on each."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, NamedTuple

from safeloader.datasets import hugging_face
from safeloader.datasets.handles import parts, throw_away_copy, with_epochs
from safeloader.datasets.indexed import Indices
from safeloader.datasets.streams import Stream, streams_in
from safeloader.engine.digests import Field, Kind, Summary, Verdict, agreeing, compare, fields_of, parts_of
from safeloader.errors import ConfigError, explain, raise_if_from_handler, warn_user
from safeloader.graph.model import build_graph
from safeloader.ranks.group import Ranks
from safeloader.rng import SharedGenerators
from safeloader.upstream.api import DataPipe
from safeloader.upstream.loading import answering, worker_info

_COMPARING = "was comparing its datasets"
_SAMPLES = 16
_STATE_IT = (
    'Tell from_dataset how it divides itself: sharded_by="none", "workers", "ranks" or "both". The last two '
    "mean that each rank has samples of its own."
)


class Trial(NamedTuple):
    """What one rank has found in its copy of a dataset."""

    summary: Summary = Summary()
    repeated: list[int] = []  # The fields that were the same in both readings.  # noqa: RUF012
    length: int | None = None
    seeds: int = 0  # A checksum of the generators in its Hugging Face streams.
    obstacle: str = ""  # Why its samples say nothing.


def compare_datasets(pipe: DataPipe, ranks: Ranks) -> bool:
    """Call it before the workers start. Returns whether an iterable dataset divides itself by rank."""
    readers = [each.pipe for each in build_graph(pipe).stages if isinstance(each.pipe, Stream | Indices)]
    if ranks.size > 1:
        open_ones = [each for each in readers if _is_in_question(each)]
        with ranks.announcing_errors():
            ours = [(_try_stream if isinstance(each, Stream) else _try_lookups)(each) for each in open_ones]
        for reader, *answers in zip(open_ones, *ranks.exchange(_COMPARING, ours), strict=False):
            trials = [Trial(Summary.from_plain(summary), *rest) for summary, *rest in answers]
            name = type(reader.handle.dataset).__name__
            if isinstance(reader, Stream):
                reader.division.by_ranks = _divides_itself(name, trials, ranks)
            else:
                _check_alike(name, trials, ranks)
    return any(isinstance(each, Stream) and each.division.by_ranks for each in readers)


def _is_in_question(reader: Stream | Indices) -> bool:
    return reader.division.by_ranks is None if isinstance(reader, Stream) else reader.sharded_by != "ranks"


def _try_stream(reader: Any) -> Trial:
    dataset = reader.handle.dataset
    try:
        trial = _read_twice(dataset, lambda copy: islice(copy, _SAMPLES))
    except Exception as error:
        explain(error, f"the loader was reading {type(dataset).__name__} to compare the ranks. {_STATE_IT}")
        raise
    unsplit = [each for each in streams_in(dataset) if hugging_face.split_among(each) == 1]
    states = [each.bit_generator.state for stream in unsplit for each in hugging_face.generators_of(stream)]
    return trial._replace(seeds=zlib.crc32(repr(states).encode()))


def _try_lookups(reader: Any) -> Trial:
    dataset = reader.handle.dataset
    length = len(dataset) if isinstance(dataset, Sized) else 0
    count = 0 if reader.sharded_by else min(length, _SAMPLES)

    def look_up(copy: Any) -> Iterator[Any]:
        for step in range(count):
            try:
                yield copy[step * (length - 1) // max(count - 1, 1)]
            except Exception as error:  # The epoch will raise it, skip it or try again.
                raise_if_from_handler(error)

    return _read_twice(dataset, look_up)._replace(length=length)


def _read_twice(dataset: Any, read: Any) -> Trial:
    def summary_of(copy: Any) -> Summary:
        for each in with_epochs(copy):
            each.set_epoch(0)
        with answering(worker_info(1, 0, 0, copy)):
            return _summary(read(copy))

    summaries, generators = [], SharedGenerators()
    for _ in range(2):
        with throw_away_copy(dataset) as (copy, used_up):
            if used_up:
                return Trial(obstacle=f"cannot be copied whole, because of a {used_up}")
            generators.begin_pass(0)
            summaries.append(generators.call(summary_of, copy))
    first, second = summaries
    if first.position != second.position or compare(first, second, is_last=True) is Verdict.DIFFERENT:
        return Trial(obstacle="gives other samples each time that it is read")
    return Trial(first, sorted(agreeing(first, second)))


def _summary(samples: Iterable[Any]) -> Summary:
    summary = Summary()
    for position, sample in enumerate(samples, 1):
        # The digests leave a PIL image alone, since reading it decodes it. These samples are thrown away.
        image_class = getattr(sys.modules.get("PIL.Image"), "Image", ())
        images = [each for _, each in parts(sample) if isinstance(each, image_class)]
        pixels = [(Kind.SIGNAL, zlib.crc32(each.tobytes())) for each in images]
        summary = summary.with_item(position, [*pixels, *fields_of(parts_of(sample))])
    return summary


def _columns(trials: list[Trial]) -> tuple[list[list[Field]], list[list[Field]]]:
    """The fields that repeat on every rank: those that differ among the ranks, and those that agree."""
    differing: list[list[Field]] = []
    equal: list[list[Field]] = []
    for index in sorted(set.intersection(*(set(each.repeated) for each in trials))):
        column = [each.summary.fields[index] for each in trials]
        (differing if len({each.checksum for each in column}) > 1 else equal).append(column)
    return differing, equal


def _divides_itself(name: str, trials: list[Trial], ranks: Ranks) -> bool:
    def unsure(why: str) -> ConfigError:
        return ConfigError(f"{name} {why}, so it is not clear whether it divides itself by rank. {_STATE_IT}")

    for rank, trial in enumerate(trials):
        if trial.obstacle:
            raise unsure(f"{trial.obstacle} on {ranks.named([rank])}")
    with_samples = [each for each in trials if each.summary.position]
    if len(with_samples) < 2:
        return bool(with_samples)
    differing, equal = _columns(with_samples)
    starts = {
        (each.summary.position, *(column[place].checksum for column in differing))
        for place, each in enumerate(with_samples)
    }
    if len(starts) == 1 and len(with_samples) == len(trials):
        return False
    if len(starts) < len(with_samples):
        raise unsure("gives some ranks the same first samples, and not others")
    if len({each.seeds for each in trials}) > 1:
        raise unsure("is shuffled with another seed on each rank, unlike with .shuffle(seed=0)")
    is_tag = differing and not any(each.varies for column in differing for each in column)
    if is_tag and any(first.varies and not first.step for first, *_ in equal):
        raise unsure("gives the ranks the same first samples, apart from one constant")
    return True


def _check_alike(name: str, trials: list[Trial], ranks: Ranks) -> None:
    """A map-style dataset is divided by its indices, so an index has to mean one sample everywhere."""
    cures = (
        "Give every rank the same dataset, with one seed for any split or shuffle. If each rank is meant to "
        'hold its own part, pass sharded_by="ranks" to from_dataset.'
    )
    for rank, trial in enumerate(trials):
        if trial.length != trials[0].length:
            raise ConfigError(
                f"{name} has {trials[0].length:,} samples on {ranks.named([0])} and {trial.length:,} on "
                f"{ranks.named([rank])}, so dividing its indices would lose samples. {cures}"
            )
    if len({each.summary.position for each in trials}) > 1:  # A lookup has failed on some of them.
        return
    differing, equal = _columns(trials)
    varying = [column[0].kind for column in differing if any(each.varies for each in column)]
    may_be_noise = set(varying) <= {Kind.SIGNAL} and any(first.varies for first, *_ in equal)
    if varying and not may_be_noise:
        raise ConfigError(
            f"{name} holds other samples under the same indices on different ranks, so dividing its indices "
            f"would lose samples. {cures}"
        )
    if differing:
        warn_user(f"The samples of {name} differ in part among the ranks, which may be only noise. {cures}")
