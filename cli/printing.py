"""Tables on stdout, and messages on stderr. Users' text is printed as text, never as markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..runtime.bundle.folder import Bundle
    from ..runtime.bundle.manifest import Manifest


def plain(text: object) -> str:
    """One line, with no control character to steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def tell(message: object) -> None:
    print(plain(message), file=sys.stderr, flush=True)


def print_error(message: object) -> None:
    tell(f"error: {message}")


def print_json(content: object) -> None:
    print(json.dumps(content))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text, and the rest numbers. Cells are never cut to fit a terminal."""
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = (
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  " + "  ".join(aligned).rstrip())
    print()


def _print_widths(manifest: "Manifest") -> None:
    """The yardstick, for the engine that `load` would try first."""
    from ..calibration.yardstick import mix_remarks, no_better_remarks
    from ..runtime.backends.engines import ENGINES
    from ..runtime.loading import too_wide

    engines = sorted(ENGINES, key=lambda engine: too_wide(manifest, engine))
    entry = next(filter(None, (engine.calibration(manifest) for engine in engines)), None)
    if entry is None or (widths := entry.widths) is None:
        return
    rows = [
        (factor.name, factor.unit, f"{own:.3g}", f"{blind:.3g}")
        for factor, own, blind in zip(manifest.reported, widths.served, widths.blind, strict=True)
    ]
    print_table(("on the calibration rows", "unit", "mean width", "ignoring the picture"), rows, left=2)
    for remark in (
        *no_better_remarks(manifest.names, widths.served, widths.blind),
        *mix_remarks(manifest, widths),
    ):
        print(plain(remark))


def print_calibrations(bundle: "Bundle") -> None:
    from ..runtime.backends.engines import Engine
    from ..runtime.loading import too_wide

    manifest = bundle.manifest
    print(f"{manifest.promise}\n")
    rows = []
    for entry in manifest.calibrations:
        engine = Engine(entry.backend, entry.precision)
        name = f"{engine}, batch {entry.batch}" if entry.batch > 1 else str(engine)
        if too_wide(manifest, engine):
            name += " (too wide for auto)"
        lams = entry.lam if isinstance(entry.lam, tuple) else (entry.lam,)
        lam = f"{min(lams):.3g} to {max(lams):.3g}" if len(lams) > 1 else f"{max(lams):.4g}"
        rows.append((name, entry.version, entry.n, lam, f"{entry.relative_width:.3f}"))
    counted = {"frame": "rows", "clip": "clips", "recording": "recordings"}[manifest.promise.unit]
    print_table(("engine", "calibrated with", counted, "lambda", "width / fp32"), rows, left=2)
    _print_widths(manifest)
