"""Report each file or folder that a node comes to, and compare it with the one that the saved run had."""

from __future__ import annotations

import os
import zlib
from typing import Any

from safeloader.errors import StateError
from safeloader.execution.node import Node
from safeloader.storage.identity import Identity


class ChecksFiles(Node):
    """A state has only the last few. Two running checksums stand for the earlier ones' names and contents."""

    _checksums: tuple[int, int] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._saved: dict[int, Any] = {}  # Facts by the files' numbers, and checksums by their complements.

    def keep(self) -> Any:
        return self._checksums

    def load(self, kept: Any) -> None:
        self._checksums = kept

    def check(self, evidence: Any) -> None:
        self._saved = evidence

    def may_be_mended(self, name: str) -> bool:
        """What was skipped is skipped again, so its file may have changed since."""
        return self.executor.skips.mention(name)

    def check_file(self, path: str, identity: Identity) -> None:
        name, size, content = os.path.basename(path.partition("?")[0]), identity.size, identity.content
        may_differ = self.may_be_mended(name)
        # Contents are compared only where the same is known of them, as it may not be under another root.
        kind = f"{name} {may_differ} {size is None} {content is None}"
        saved = self.report((name[-40:], *identity), kind, f"{size} {content}")
        if saved and saved[0] == name[-40:] and not may_differ:
            if identity.differs_from(Identity(*saved[1:])):
                raise _changed(path)
            if identity.was_written_since(Identity(*saved[1:])):
                self.executor.warn(
                    f"{path} has been written to since this state was saved. Its size and a sample of it are "
                    "the same. If the rest is not, this epoch may repeat or lose samples."
                )
        if self.earlier_one_differs():
            raise _changed(f"A file that is read before {path}")

    def report(self, fact: Any, name: str, content: str) -> Any:
        """Returns the saved run's `fact`, if the saved position depends on that."""
        names, contents = self._checksums or (0, 0)
        names = zlib.crc32(name.encode(errors="surrogatepass"), names)
        self._checksums = names, zlib.crc32(content.encode(), contents)
        self.executor.on_file((self.key, self.calls, fact, self._checksums))
        return self._saved.get(self.calls)

    def earlier_one_differs(self) -> bool:
        """Whether the same names have led to the one just reported, with other contents."""
        saved, now = self._saved.get(~self.calls), self._checksums
        return bool(saved and now and saved[0] == now[0] and saved[1] != now[1])


def _changed(file: str) -> StateError:
    return StateError(
        f"{file} has changed since this state was saved, and the saved position depends on it. Restore the "
        "file, or load a state from between two epochs."
    )
