import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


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
    assert packed == sources | {"safeloader/py.typed"}
