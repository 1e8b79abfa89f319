"""The real dataset classes of webdataset, timm, litData and Hugging Face, for three epochs and a resume.

timm and litData require torchvision, which their readers do not use. `.ci/dev` installs them without it, in
a folder of their own, where other libraries do not find them.
"""

import importlib
import io
import itertools
import json
import sys
import types
from pathlib import Path

import pytest
import torch.distributed as dist
from PIL import Image

from safeloader import SafeDataLoader2, from_dataset

from tests.support import DI, MP, SEQ, on_ranks

pytestmark = pytest.mark.soak
READERS = Path(sys.prefix) / "readers"
SHARDS, ROWS = 8, 20
ALL = list(range(SHARDS * ROWS))


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    """Every shard has the same keys and labels, so only its pixels tell a sample from the others."""
    webdataset = pytest.importorskip("webdataset")
    folder = tmp_path_factory.mktemp("tars")
    names = [f"{shard}.tar" for shard in range(SHARDS)]
    for shard, name in enumerate(names):
        with webdataset.TarWriter(str(folder / name)) as writer:
            for row in range(ROWS):
                Image.new("L", (2, 2), shard * ROWS + row).save(png := io.BytesIO(), "png")
                writer.write({"__key__": f"{row:06}", "png": png.getvalue(), "cls": row % 10})
    split = {"name": "train", "num_samples": len(ALL), "filenames": names, "shard_lengths": [ROWS] * SHARDS}
    (folder / "_info.json").write_text(json.dumps({"splits": {"train": split}}))
    return folder


@pytest.fixture
def readers(monkeypatch):
    if not READERS.exists():
        pytest.skip("`.ci/dev soak` installs timm and litData")
    monkeypatch.setattr(sys, "path", [*sys.path, str(READERS)])


def pixel(sample):
    return sample[0].convert("L").getpixel((0, 0))


def check(make, number, ranks, workers=2):
    """Each of three epochs has every sample once, and a resume in the second gives the rest again."""

    def read(rank):
        def loader():
            service = SEQ(DI(), MP(workers, "fork"))
            return SafeDataLoader2(from_dataset(make()).map(number), None, service, uneven_ranks="keep")

        with loader() as unbroken:
            first, items = list(unbroken), iter(unbroken)
            taken = list(itertools.islice(items, 45))
            state = unbroken.state_dict(include_datapipe=False)
            rest = [list(items), list(unbroken)]
        with loader() as resumed:
            resumed.load_state_dict(state)
            assert [list(resumed), list(resumed)] == rest
        return first, taken + rest[0], rest[1]

    epochs = [list(itertools.chain(*parts)) for parts in zip(*on_ranks(read, ranks), strict=True)]
    assert list(map(sorted, epochs)) == [ALL] * 3
    return epochs


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("by_node", [False, True])
def test_webdataset(tars, by_node, ranks):
    import webdataset as wds

    urls = sorted(map(str, tars.glob("*.tar")))

    def make():
        if by_node:
            dataset = wds.WebDataset(urls, nodesplitter=wds.split_by_node, shardshuffle=False)
            return dataset.decode("pil").to_tuple("png", "cls")
        steps = wds.split_by_worker, wds.tarfile_to_samples(), wds.decode("pil"), wds.to_tuple("png", "cls")
        return wds.DataPipeline(wds.SimpleShardList(urls), *steps)

    check(make, pixel, ranks)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_training", [False, True])
def test_timm(tars, readers, monkeypatch, is_training, ranks):
    for name in "timm", "timm.data", "timm.utils":  # Their __init__ imports torchvision.
        package = types.ModuleType(name)
        package.__path__ = [str(READERS.joinpath(*name.split(".")))]
        monkeypatch.setitem(sys.modules, name, package)
    dataset = importlib.import_module("timm.data.dataset").IterableImageDataset
    reader = importlib.import_module("timm.data.readers.reader_wds").ReaderWds
    first, second, _ = check(lambda: dataset(None, reader(str(tars), is_training=is_training)), pixel, ranks)
    assert (first != second) == is_training


@pytest.mark.parametrize("ranks", [1, 2])
def test_litdata(tmp_path, readers, ranks):
    litdata = importlib.import_module("litdata")
    cache = litdata.streaming.Cache(str(tmp_path), chunk_size=ROWS)
    for index in ALL:
        cache[index] = index
    cache.done()
    cache.merge()
    first, second, _ = check(lambda: litdata.StreamingDataset(str(tmp_path), shuffle=True), int, ranks)
    assert first != second


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("form", ["table", "stream", "split stream"])
def test_hugging_face(tmp_path, form, ranks):
    datasets = pytest.importorskip("datasets")
    from datasets.distributed import split_dataset_by_node

    table = datasets.Dataset.from_dict({"number": ALL})
    for shard in range(SHARDS):
        table.shard(SHARDS, shard).to_parquet(tmp_path / f"{shard}.parquet")
    stream = datasets.load_dataset("parquet", data_dir=str(tmp_path), streaming=True, split="train")
    make = {
        "table": lambda: table.shuffle(seed=0),
        "stream": lambda: stream,
        "split stream": lambda: split_dataset_by_node(
            stream.shuffle(0, buffer_size=8), dist.get_rank(), ranks
        ),
    }
    check(make[form], lambda row: row["number"], ranks)
