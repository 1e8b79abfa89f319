import re
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


def test_only_an_integration_imports_its_framework():
    for path in (ROOT / "safeloader").rglob("*.py"):
        imported = re.findall(r"^\s*(?:import|from) (\w+)", path.read_text(), re.MULTILINE)
        if {"accelerate", "datasets", "lightning", "transformers"} & set(imported):
            assert path.parent.name == "integrations"
            assert path.stem in ("lightning", "transformers")
        assert not re.search(
            r"^from safeloader.integrations.(lightning|transformers)", path.read_text(), re.M
        )


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        timeout=60,
    )
    (wheel,) = tmp_path.glob("torch_safeloader-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "safeloader").rglob("*.py")}
    assert packed == sources | {"safeloader/py.typed", "_safeloader_lightning.py"}
