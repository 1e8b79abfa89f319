"""`safeloader index`."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from safeloader.errors import ConfigError
from safeloader.sources.files import needing_extra


def register(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "index", help="write the index of from_files beside the data, where every later job finds it"
    )
    parser.add_argument("files", metavar="FILES", nargs="+", help="paths, URLs, globs or brace patterns")
    parser.add_argument(
        "--cache-dir", help="as for from_files; files that are indexed there are not read again"
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    try:
        with needing_extra():
            from safeloader.sources.files import access, index

            written = index.write_beside(arguments.files, access.cache_folder(arguments.cache_dir))
    except OSError as error:
        raise ConfigError(str(error)) from error
    errors = [entry.error() for entries in written.values() for entry in entries if entry.damage]
    for url, entries in written.items():
        samples = sum(entry.samples for entry in entries)
        print(f"{url}: {samples:,} samples in {len(entries):,} {'file' if len(entries) == 1 else 'files'}")
    for each in errors:
        print(each, file=sys.stderr)
    return 1 if errors else 0
