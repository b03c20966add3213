"""What a filed report states: misses with confidence bounds, a verdict, and a record of what was measured."""

import json
import platform
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib.metadata import version

import numpy as np

from ...data.dataset import fingerprint
from ...data.generated import Generated
from ...data.labelled import Labelled
from ...runtime.bundle.folder import MANIFEST, Location
from ...runtime.bundle.manifest import decode
from ...runtime.errors import BundleError
from .evaluation import Check, Evaluation
from .observe import Observed
from .scores import Score, clip_means, score


@dataclass(frozen=True)
class Finding:
    """A `score`, and the `alpha` to read its risk and its upper bound against."""

    score: Score
    alpha: float

    @property
    def upper(self) -> float:
        return self.score.upper


@dataclass(frozen=True)
class Findings:
    """`cells` is by corruption and then by factor, and `promised` holds each risk that the promise bounds.

    Whatever has no label is left out.
    """

    overall: Finding
    factors: dict[str, Finding]
    corruptions: dict[str, Finding]
    cells: dict[str, dict[str, Finding]]
    promised: dict[str, Finding]
    checks: list[Check]

    @staticmethod
    def of(evaluation: Evaluation) -> "Findings":
        manifest, views = evaluation.manifest, evaluation.views
        alphas = np.array([manifest.promise.alpha_of(name) for name in manifest.names])

        def find(rows: Observed, factors: slice = slice(None)) -> Finding:
            found = score(manifest, rows, evaluation.widen, factors)
            assert found is not None  # every row has a label, and `each` passes over factors with none
            known = rows.known[:, factors]
            alpha = clip_means(np.broadcast_to(alphas[factors], known.shape), known, rows.clip).mean()
            return Finding(found, float(alpha))

        def each(rows: Observed) -> dict[str, Finding]:
            labelled = np.flatnonzero(rows.known.any(0)).tolist()
            return {manifest.names[i]: find(rows, slice(i, i + 1)) for i in labelled}

        parts = {name: views[views.corruption == name] for name in evaluation.by_corruption()}
        promised = {
            ", ".join(filter(None, (factor or "all factors", stratum))): find(rows, part)
            for factor, stratum, rows, part in evaluation.promised()
        }
        return Findings(
            find(evaluation.rows),
            each(evaluation.rows),
            {name: find(rows) for name, rows in parts.items()},
            {name: each(rows) for name, rows in parts.items()},
            promised,
            evaluation.checks(),
        )

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]


def gaps(evaluation: Evaluation, findings: Findings) -> list[str]:
    """What these rows leave unchecked, so that passing on them is not passing the whole promise."""
    manifest, source = evaluation.manifest, evaluation.source
    found = [evaluation.unchecked] if evaluation.unchecked else []
    if unlabelled := [name for name in manifest.names if name not in findings.factors]:
        found.append(f"{', '.join(unlabelled)}, since these rows have no labels for that")
    if isinstance(source, Generated | Labelled):
        camera = manifest.promise.camera if source.camera is None else source.camera
        if left_out := [part for part in manifest.promise.camera if part not in camera]:
            found.append(f"camera variation that was left out: {', '.join(left_out)}")
        if source.corruptions and sorted(source.corruptions) != sorted(manifest.corruptions):
            found.append(
                f"the promised mix of corruptions, since these rows have {', '.join(source.corruptions)}"
            )
    # With fewer than 1 / alpha rows, a risk of several times alpha would seldom show as more than one miss.
    if few := [
        finding for finding in findings.promised.values() if finding.score.n * finding.alpha < 1 - 1e-9
    ]:
        worst = min(few, key=lambda finding: finding.score.n * finding.alpha)
        found.append(
            f"a risk as small as {worst.alpha:.3g}, since {worst.score.n:,} independent rows are too few to show "
            f"it: give at least {round(1 / worst.alpha):,} for each promised risk"
        )
    return found


def _checksum(evaluation: Evaluation) -> str:
    """The manifest's own. It covers the promise, every lambda and the hash of every file."""
    path = evaluation.bundle.folder / MANIFEST
    data = path.read_bytes()
    if decode(data, str(path)) != evaluation.manifest:
        raise BundleError(f"{evaluation.bundle.label} has changed since it was evaluated: evaluate it again")
    return json.loads(data)["checksum"]


def record(evaluation: Evaluation, data: Location | None) -> dict[str, str]:
    """Enough to identify the bundle, the engine and the rows, and to repeat the evaluation."""
    manifest, entry, engine, source = (
        evaluation.manifest,
        evaluation.calibration,
        evaluation.engine,
        evaluation.source,
    )
    promise, rows, graph = manifest.promise, evaluation.rows, engine.file("encoder")
    clips = len(np.unique(rows.clip))
    exact = promise.control == "factor" and promise.unit == "frame" and promise.bound != "crc"
    bound = "exact binomial" if exact else promise.bound
    origin = "generated, and never used in calibration"
    if isinstance(source, Labelled):
        origin = f"from {data or 'a labelled folder'} (fingerprint {(fingerprint(source.rows) or '')[:16]})"
    counted = f"{len(rows):,} in domain" + f", in {clips:,} clips" * (clips < len(rows))
    if varied := len(evaluation.views) - len(rows):
        counted += f", and {varied:,} varied views of them"
    if evaluation.seen and evaluation.held_out:
        counted += f"; {evaluation.seen:,} more were left out because the bundle has seen them"
    return {
        "Date": f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        "Bundle": evaluation.bundle.label,
        "Bundle checksum": _checksum(evaluation),
        "Encoder": f"{graph}, SHA-256 {manifest.files[graph].sha256}",
        "Engine": f"{engine}, {evaluation.threads} thread{'s' * (evaluation.threads > 1)}: {engine.describe()}",
        "Versions": f"semint {version('semint')}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"Pillow {version('pillow')}, on {platform.system()} {platform.machine()}",
        "Calibration": f"{promise.method.upper().replace('KR', 'K-R')} with {promise.scaling} scaling and the {bound} "
        f"bound, delta {promise.delta:g}, on {entry.n:,} {'clips' if promise.unit == 'clip' else 'rows'} "
        f"(shuffle seed {entry.seed}), with {entry.version}",
        "Rows": f"{origin[0].upper()}{origin[1:]}: {counted}",
        "Seed": str(evaluation.seed),
    }
