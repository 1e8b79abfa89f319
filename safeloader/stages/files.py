"""Stages that list, open, unpack, parse and save files."""

from functools import partial

from safeloader.stages.spec import Role, Spec, same, unknown
from safeloader.upstream import internals
from safeloader.upstream.api import iter_pipes

_lister = partial(Spec, role=Role.EXPAND, lists_files=True, node="list_files")
_opener = partial(Spec, role=Role.TRANSFORM, length=same, opens_streams=True, node="open")
_remote_opener = partial(_opener, picklable_streams=True)
_decompressor = partial(_opener, reads_streams=True, node="decompress")
_archive = partial(Spec, role=Role.EXPAND, opens_streams=True, reads_streams=True, unpacks_archives=True)
_reader = partial(Spec, role=Role.EXPAND, reads_streams=True)

SPECS = (
    _lister(iter_pipes.FileLister, "FileLister"),
    _lister(iter_pipes.FSSpecFileLister, "list_files_by_fsspec", requires="fsspec"),
    _lister(iter_pipes.IoPathFileLister, "list_files_by_iopath", requires="iopath"),
    _lister(iter_pipes.AISFileLister, "list_files_by_ais", requires="aistore"),
    _lister(iter_pipes.S3FileLister, "list_files_by_s3"),
    Spec(iter_pipes.ShardExpander, "shard_expand", Role.EXPAND, node="each_item"),
    _opener(iter_pipes.FileOpener, "open_files"),
    _opener(iter_pipes.HttpReader, "read_from_http", length=unknown, node="open_http"),
    _opener(iter_pipes.GDriveReader, "read_from_gdrive", length=unknown),
    _opener(iter_pipes.OnlineReader, "read_from_remote", length=unknown, node="open_http"),
    _remote_opener(
        iter_pipes.FSSpecFileOpener, "open_files_by_fsspec", requires="fsspec", node="open_fsspec"
    ),
    _remote_opener(iter_pipes.IoPathFileOpener, "open_files_by_iopath", requires="iopath"),
    _remote_opener(iter_pipes.AISFileLoader, "load_files_by_ais", requires="aistore"),
    _remote_opener(iter_pipes.S3FileLoader, "load_files_by_s3"),
    _decompressor(iter_pipes.Decompressor, "decompress"),
    _decompressor(iter_pipes.Extractor, "extract"),
    _decompressor(iter_pipes.Bz2FileLoader, "load_from_bz2"),
    _decompressor(iter_pipes.XzFileLoader, "load_from_xz"),
    _archive(iter_pipes.TarArchiveLoader, "load_from_tar", node="tar"),
    _archive(iter_pipes.ZipArchiveLoader, "load_from_zip", node="zip_archive"),
    _archive(iter_pipes.RarArchiveLoader, "load_from_rar", requires="rarfile", node="rar"),
    _reader(iter_pipes.StreamReader, "read_from_stream", node="chunks"),
    _reader(iter_pipes.LineReader, "readlines", node="lines"),
    _reader(iter_pipes.CSVParser, "parse_csv", node="csv"),
    _reader(iter_pipes.CSVDictParser, "parse_csv_as_dict", node="csv"),
    _reader(internals.CSVBaseParser, "CSVBaseParser"),
    _reader(iter_pipes.TFRecordLoader, "load_from_tfrecord", requires="google.protobuf", node="records"),
    _reader(iter_pipes.JsonParser, "parse_json_files", role=Role.TRANSFORM, length=same, node="each_stream"),
    _reader(iter_pipes.RoutedDecoder, "routed_decode", role=Role.TRANSFORM, length=same, node="each_stream"),
    Spec(
        iter_pipes.ParquetDataFrameLoader,
        "load_parquet_as_df",
        Role.EXPAND,
        requires="torcharrow",
        node="parquet",
    ),
    Spec(iter_pipes.HashChecker, "check_hash", Role.PASS, same, node="each_stream"),
    Spec(iter_pipes.Saver, "save_to_disk", Role.TRANSFORM, same),
    Spec(iter_pipes.FSSpecSaver, "save_by_fsspec", Role.TRANSFORM, same, requires="fsspec"),
    Spec(iter_pipes.IoPathSaver, "save_by_iopath", Role.TRANSFORM, same, requires="iopath"),
)
