import gzip
import io
import json
import tarfile

import pytest


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """A folder `data` in the working directory, with four files of each kind."""
    folder = tmp_path / "data"
    folder.mkdir()
    for part in range(4):
        rows = range(part * 3, part * 3 + 3)
        (folder / f"{part}.txt").write_text("".join(f"line {row}\n" for row in rows))
        (folder / f"{part}.csv").write_text("x,y\n" + "".join(f"{row},{row % 2}\n" for row in rows))
        (folder / f"{part}.jsonl").write_text("".join(json.dumps({"x": row}) + "\n" for row in rows))
        (folder / f"{part}.json").write_text(json.dumps(list(rows)))
        (folder / f"{part}.gz").write_bytes(gzip.compress((folder / f"{part}.txt").read_bytes()))
        with tarfile.open(folder / f"{part}.tar", "w") as archive:
            for name in (f"{row}.{kind}" for row in rows for kind in ("cls", "png")):
                member = tarfile.TarInfo(name)
                member.size = len(name)
                archive.addfile(member, io.BytesIO(name.encode()))
    monkeypatch.chdir(tmp_path)
    return folder
