"""The wheel holds everything, and works away from the source."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import python

ROOT = Path(__file__).parents[1]
FOLDERS = ("runtime", "data", "calibration", "export", "benchmarks", "training", "cli")


def test_the_wheel_holds_every_file_and_serves(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected = {
        f"semint/{path.relative_to(source).as_posix()}" for path in source.rglob("*") if path.is_file()
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")
    code = """
        import numpy, semint.runtime as runtime
        print(runtime.load("road").predict(numpy.zeros((8, 8, 3), "uint8")).names[0], runtime.__file__)
    """
    done = python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.startswith(f"offset {tmp_path / 'site'}")


def test_committed_weights_are_within_20_mb():
    files = [*(ROOT / "runtime" / "bundles").rglob("*.*"), *(ROOT / "tests" / "data").rglob("*.*")]
    files += (ROOT / "examples").rglob("*.safetensors")
    assert 5e6 < sum(path.stat().st_size for path in files) <= 20e6
