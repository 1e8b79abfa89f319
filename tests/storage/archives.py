"""Archives for tests."""

import io
import struct
import tarfile
import zipfile
import zlib


def tar_bytes(members, mode="w", format=tarfile.USTAR_FORMAT, **settings):
    """`members` are (name, data), or (TarInfo, data)."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, format=format, **settings) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def rar_bytes(members):
    """Format 4, not compressed. No free program writes rar files."""

    def block(kind, flags, fields=b""):
        header = struct.pack("<BHH", kind, flags, 7 + len(fields)) + fields
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    def member(name, data):
        sizes = struct.pack("<IIBI", len(data), len(data), 3, zlib.crc32(data))
        rest = struct.pack("<IBBHI", 0x21 << 16, 20, 0x30, len(name), 0o100644)
        return block(0x74, 0x8000, sizes + rest + name.encode()) + data

    files = b"".join(member(*each) for each in members)
    return b"Rar!\x1a\x07\x00" + block(0x73, 0, bytes(6)) + files + block(0x7B, 0x4000)


def samples(keys):
    """Two members for each key, which take 2,048 bytes together."""
    return [(f"{key:04}.{suffix}", f"{suffix}{key}".encode()) for key in keys for suffix in ("cls", "txt")]


class Forward(io.RawIOBase):
    """A stream that cannot seek."""

    def __init__(self, data):
        self.read = io.BytesIO(data).read

    def readable(self):
        return True


def write_shards(folder, count=4, each=10, mode="w"):
    """Shard N has the keys from N * each."""
    folder.mkdir(exist_ok=True)
    for shard in range(count):
        keys = range(shard * each, (shard + 1) * each)
        (folder / f"{shard}.tar").write_bytes(tar_bytes(samples(keys), mode))
    return folder


def zip_bytes(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return file.getvalue()
