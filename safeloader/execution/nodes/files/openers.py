"""Nodes that make one item of each path or stream."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.execution.node import Node, describe_origin
from safeloader.execution.nodes.files.common import own_code
from safeloader.execution.nodes.maps import called_on_each
from safeloader.execution.resuming.file_checks import ChecksFiles
from safeloader.stages import Role
from safeloader.storage.archives.damage import check_decompressor
from safeloader.storage.identity import identify
from safeloader.storage.remote import open_fsspec, open_http
from safeloader.storage.retries import attempt
from safeloader.storage.window import unwrapped
from safeloader.upstream.files import is_on_google_drive


class Opener(ChecksFiles):
    """`open_files`, and any opener that runs its own code. It notices if a file changes under a resume."""

    sets_origin = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._own_code = own_code(self)

    def opened(self, path: Any) -> Iterable[Any]:
        """The pair for `path`, or none."""
        return tuple(self._own_code(path))

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        identifies, counts = self._is_read_in_parts(), not self.executor.skips.are_possible

        def call(path: Any) -> Iterable[Any]:
            self.origin = path
            self.calls += counts
            return self.opened(path)

        for pairs in called_on_each(self, call, self.inputs[0].open()):
            for pair in pairs:
                if identifies:
                    self.check_file(str(pair[0]), identify(str(pair[0]), pair[1]))
                yield pair

    def origin_of(self, item: Any) -> str:
        return str(item)

    def _is_read_in_parts(self) -> bool:
        """Whether a position can lie inside one of these files."""
        graph = self.executor.graph
        return any(
            stage.spec.role in (Role.EXPAND, Role.UNKNOWN) and vars(stage.pipe).get("chunk", 1) is not None
            for stage in graph.after(self.stage)
        )


class HttpOpener(Opener):
    """`read_from_http`, and `read_from_remote` except on Google Drive."""

    def opened(self, path: Any) -> Iterable[Any]:
        pipe, retries = self.pipe, self.executor.options.retries
        if is_on_google_drive(pipe, path):
            return super().opened(path)
        try:
            return ((path, StreamWrapper(open_http(path, pipe.timeout, pipe.query_params, retries))),)
        except Exception as error:
            if not pipe.skip_on_error:
                raise
            warnings.warn(f"{error}, skipping...", stacklevel=1)
            return ()


class FsspecOpener(Opener):
    """`open_files_by_fsspec`."""

    def opened(self, path: Any) -> Iterable[Any]:
        pipe, retries = self.pipe, self.executor.options.retries
        if not retries or "r" not in pipe.mode or "+" in pipe.mode:
            return attempt(lambda: Opener.opened(self, path), retries, path)
        file = open_fsspec(path, pipe.mode, pipe.kwargs_for_connection, pipe.kwargs_for_open, retries)
        return ((path, StreamWrapper(file)),)


class EachStream(Node):
    """A stage that runs its own code on one stream at a time, such as `parse_json_files`."""

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        yield from called_on_each(self, self._function(), self.open_input())

    def origin_of(self, item: Any) -> str:
        is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
        return (
            describe_origin(item[0])
            if is_named and not self.inputs[0].origin_source
            else super().origin_of(item)
        )

    def _function(self) -> Callable[[Any], Any]:
        run = own_code(self)

        def call(item: Any) -> Any:
            (result,) = run(item)
            self.check_result(item, result)
            return result

        return call

    def check_result(self, item: Any, result: Any) -> None:
        pass


class Decompress(EachStream):
    """`decompress` and its like, whose streams take some damage for the end."""

    is_required = True

    def check_result(self, item: Any, result: Any) -> None:
        check_decompressor(unwrapped(result[1]), result[0], item[1], self.executor.warn)
