"""The pickled pipe inside a state."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial

from safeloader.errors import StateError, warn_user
from safeloader.isolation.pickling import SourcesFirst, dumps, explain_unpicklable
from safeloader.plan.model import build_graph
from safeloader.resume.fingerprint import EXACT
from safeloader.resume.setup import Setup
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe
from safeloader.upstream.states import unwrapped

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
