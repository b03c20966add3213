"""What a filed report needs to identify the bundle, the engine and the rows, and to repeat the evaluation."""

import json
import platform
from datetime import datetime, timezone
from importlib.metadata import version

import numpy as np

from ...data.dataset import fingerprint
from ...data.labelled import Labelled
from ...runtime.bundle.folder import MANIFEST
from ...runtime.bundle.manifest import decode
from ...runtime.errors import BundleError
from .table import Evaluation

_METHODS = {"rcps": "RCPS", "krcps": "K-RCPS"}
_UNITS = {"frame": "rows", "clip": "clips", "recording": "recordings"}


def _checksum(evaluation: Evaluation) -> str:
    """The manifest's own. It covers the promise, every lambda and the hash of every file."""
    path = evaluation.bundle.folder / MANIFEST
    data = path.read_bytes()
    if decode(data, str(path)) != evaluation.manifest:
        raise BundleError(f"{evaluation.bundle.label} has changed since it was evaluated: evaluate it again")
    return json.loads(data)["checksum"]


def _calibration(evaluation: Evaluation) -> str:
    promise = evaluation.manifest.promise
    entry = evaluation.calibration
    exact = promise.control == "factor" and promise.unit == "frame" and promise.bound != "crc"
    return (
        f"{_METHODS[promise.method]} with {promise.scaling} scaling and the "
        f"{'exact binomial' if exact else promise.bound} bound, delta {promise.delta:g}, on {entry.n:,} "
        f"{_UNITS[promise.unit]} (shuffle seed {entry.seed}), with {entry.version}"
    )


def _rows(evaluation: Evaluation) -> str:
    rows = evaluation.rows
    text = "Generated, and never used in calibration"
    if isinstance(evaluation.source, Labelled):
        digest = fingerprint(evaluation.source.rows) or ""
        text = f"From {', '.join(map(str, evaluation.folders))} (fingerprint {digest[:16]})"
    text += f": {len(rows):,} in domain"
    if (clips := len(np.unique(rows.clip))) < len(rows):
        text += f", in {clips:,} clips"
    if varied := len(evaluation.views) - len(rows):
        text += f", and {varied:,} varied views of them"
    if evaluation.seen and evaluation.held_out:
        text += f"; {evaluation.seen:,} more were left out because the bundle has seen them"
    return text


def record(evaluation: Evaluation) -> dict[str, str]:
    engine = evaluation.engine
    graph = engine.file("encoder")
    threads = "1 thread" if evaluation.threads == 1 else f"{evaluation.threads} threads"
    return {
        "Date": f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        "Bundle": evaluation.bundle.label,
        "Bundle checksum": _checksum(evaluation),
        "Encoder": f"{graph}, SHA-256 {evaluation.manifest.files[graph].sha256}",
        "Engine": f"{engine}, {threads}: {engine.describe()}",
        "Versions": f"semint {version('semint')}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"Pillow {version('pillow')}, on {platform.system()} {platform.machine()}",
        "Calibration": _calibration(evaluation),
        "Rows": _rows(evaluation),
        "Seed": str(evaluation.seed),
    }
