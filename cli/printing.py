"""Tables on stdout, and messages on stderr. Users' text is printed as text, never as markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..runtime.bundle.folder import Bundle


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


def print_calibrations(bundle: "Bundle") -> None:
    from ..runtime.backends.engines import Engine
    from ..runtime.loading import too_wide

    print(f"{bundle.manifest.promise}\n")
    rows = []
    for entry in bundle.manifest.calibrations:
        engine = Engine(entry.backend, entry.precision)
        lams = entry.lam if isinstance(entry.lam, tuple) else (entry.lam,)
        lam = f"{min(lams):.3g} to {max(lams):.3g}" if len(lams) > 1 else f"{max(lams):.4g}"
        note = " (too wide for auto)" * too_wide(bundle.manifest, engine)
        rows.append(
            (
                f"{engine}{f', batch {entry.batch}' * (entry.batch > 1)}{note}",
                entry.version,
                entry.n,
                lam,
                f"{entry.relative_width:.3f}",
            )
        )
    print_table(
        (
            "engine",
            "calibrated with",
            "clips" if bundle.manifest.promise.unit == "clip" else "rows",
            "lambda",
            "width / fp32",
        ),
        rows,
        left=2,
    )
