"""The node for stages that list folders. A position in an epoch is valid only for the same list."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from safeloader.errors import StateError
from safeloader.execution.buffered import Expanding
from safeloader.execution.nodes.files.common import own_code
from safeloader.execution.resuming.file_checks import ChecksFiles
from safeloader.storage import listings
from safeloader.storage.disk_cache import is_bookkeeping
from safeloader.storage.listings import Listing
from safeloader.storage.retries import attempt
from safeloader.upstream.caches import cache_parts


class Lister(Expanding, ChecksFiles):
    """`FileLister`, and the listers of fsspec, iopath and object stores.

    Folders that are given as a list are all listed as the epoch begins. Others are judged as they come.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._own_code = own_code(self)
        self._unused: dict[str, Listing] = {}
        stages = self.executor.graph.stages
        self._hides_bookkeeping = any(cache_parts(stage.pipe) for stage in stages)
        # Otherwise another branch may write the files before this one gets its turn.
        self._is_only_source = sum(not stage.inputs for stage in stages) == 1
        source = self.stage.inputs[0]
        roots = vars(source.pipe).get(source.spec.data or "") if not source.spec.opaque else None
        is_fixed = isinstance(roots, list | tuple) and all(isinstance(root, str) for root in roots)
        self._roots: list[str] | None = list(roots or ()) if is_fixed else None

    def origin_of(self, item: Any) -> str:
        return str(item)

    def evidence(self) -> Any:
        return None if self._roots is None else self._summary

    def check(self, evidence: Any) -> None:
        if isinstance(evidence, dict):
            super().check(evidence)
        elif self._roots is not None:
            _compare(self._roots, evidence, self._summary)

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if self._roots is not None:
            return self._unused.pop(item, None) or self._list(item)
        listing = self._list(item)
        summary = listings.summarise([listing], room=200)
        if saved := self.report(summary, "", repr(summary[:2])):
            _compare([item], saved, summary)
        if self.earlier_one_differs():
            raise _changed(f"a folder that is listed before {item} has other files")
        return listing

    @cached_property
    def _summary(self) -> listings.Summary:
        found = []
        for root in self._roots or ():
            listing = Listing(root, ())
            # The pass will meet the same error, in its place.
            with contextlib.suppress(Exception), warnings.catch_warnings(record=True):
                listing = self._list(root)
                if self._is_only_source:
                    self._unused[root] = listing
            found.append(listing)
        return listings.summarise(found, room=3000)

    def _list(self, root: Any) -> Listing:
        def paths() -> Iterator[str]:
            found = self._own_code(root)
            return (path for path in found if not is_bookkeeping(path)) if self._hides_bookkeeping else found

        return attempt(lambda: Listing(os.fspath(root), paths()), self.executor.options.retries, str(root))


def _compare(roots: list[str], saved: listings.Summary, now: listings.Summary) -> None:
    if change := listings.difference(roots, saved, now):
        raise _changed(change)


def _changed(change: str) -> StateError:
    return StateError(
        f"The files have changed since this state was saved in mid-epoch: {change}. The rest of the epoch "
        "would repeat some samples and lose others. Restore the files, or load a state from between two "
        "epochs."
    )
