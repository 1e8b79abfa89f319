"""Nodes that list, open, unpack, parse and cache files."""

from safeloader.execution.node import Node
from safeloader.execution.nodes.files import archives, caches, openers, readers

FORMS: dict[str, type[Node]] = {
    "list_files": openers.Lister,
    "open": openers.Opener,
    "open_http": openers.HttpOpener,
    "open_fsspec": openers.FsspecOpener,
    "each_stream": openers.EachStream,
    "decompress": openers.Decompress,
    "tar": archives.Tar,
    "zip_archive": archives.Zip,
    "rar": archives.Rar,
    "lines": readers.Lines,
    "csv": readers.Csv,
    "chunks": readers.Chunks,
    "records": readers.Records,
    "parquet": readers.Parquet,
    "each_item": readers.EachItem,
    "webdataset": archives.WebDataset,
    "on_disk_cache": caches.OnDiskCache,
}
