import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from semint.data.generated import generate
from semint.data.samples import Purpose
from semint.runtime import load
from semint.runtime.bundle.folder import Bundle

# No test, nor a process that it starts, may meet the model hub or this machine's copy of it.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = str(Path(__file__).with_name("no-downloads"))

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores, and PyTorch is not yet imported
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick",
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("fuzz", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("quick")

DATA = Path(__file__).with_name("data")

TINY = f"""
corruptions = ["clean", "down8", "mask60"]
factors = [
    {{ name = "first", layer = 0, channel = 1, group = "pair" }},
    {{ name = "second", layer = 2, channel = 3, group = "pair", reverse = true }},
    {{ name = "metres", layer = 3, channel = 5, scale = -2.5, offset = 40, unit = "m" }},
]

[generator]
checkpoint = '{DATA / "nvidia_ada.pkl"}'

[encoder]
depth = 10
widths = [8, 8, 16, 16]
features = 32
steps = 40
batch = 16
optimizer = "adam"
rate = 0.003
"""


def pytest_collection_modifyitems(config, items):
    """Tests marked gpu or large run only when -m asks for them."""
    if not config.option.markexpr:
        skipped = [
            item for item in items if item.get_closest_marker("gpu") or item.get_closest_marker("large")
        ]
        config.hook.pytest_deselected(items=skipped)
        items[:] = [item for item in items if item not in skipped]


@pytest.fixture(scope="session")
def data():
    return DATA


@pytest.fixture(scope="session")
def model():
    with load("road") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def scenes():
    """Clean road samples, with no camera variation."""
    return list(generate(Bundle.open("road"), 20, 7, Purpose.SAMPLE, ["clean"], camera=()))


@pytest.fixture
def road_copy(tmp_path):
    (tmp_path / "copy").mkdir()
    return Bundle.open("road").copied(tmp_path / "copy")


@pytest.fixture(scope="session")
def tiny_toml(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.toml"
    path.write_text(TINY)
    return path


@pytest.fixture(scope="session")
def tiny_run(tiny_toml):
    from semint.training import train

    assert train(tiny_toml, tiny_toml.with_name("run"))
    return tiny_toml.with_name("run")


@pytest.fixture(scope="session")
def tiny(tiny_run):
    """A 32 px bundle, trained and exported here, with a group and a negative scale. Do not change it."""
    from semint.export import export

    return export(tiny_run, tiny_run.with_name("bundle"), n=600, source="generated")


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    (tmp_path / "tiny").mkdir()
    return tiny.copied(tmp_path / "tiny")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process. Returns its status, stdout and stderr."""
    import logging
    import warnings

    from semint.cli import main

    log = logging.getLogger("semint")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["semint", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code, *capsys.readouterr())

    return run
