"""Finding the files that a table names, also if it was written on another machine."""

import os
import re
import unicodedata
from functools import cache
from pathlib import Path

from .table import Table

ABSOLUTE = re.compile(r"/|[A-Za-z]:/|~/|file:")


def folded(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name that is too long
        return False


def find_files(table: Table, column: str, folder: Path) -> list[Path | None]:
    """A column of paths relative to `folder`, each of which must exist. An empty cell gives None.

    An absolute path that leads nowhere is looked for in the folder, by its longest ending that is there.
    """

    @cache
    def listing(parent: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in os.listdir(parent) if parent.is_dir() else ():  # noqa: PTH208
            names.setdefault(folded(name), []).append(name)
        return names

    def in_any_case(parts: list[str]) -> Path | None:
        path = folder
        for part in parts:
            names = listing(path).get(folded(part), [])
            if part not in names and len(names) != 1:
                return None
            path = path / (part if part in names else names[0])
        return path if path.is_file() else None

    @cache
    def find(cell: str) -> Path | None:
        text = cell.replace("\\", "/")
        if _is_file(path := folder / text):
            return path
        parts = [part for part in text.split("/") if part not in ("", ".")]
        starts = range(len(parts)) if ABSOLUTE.match(text) else [0]
        return next(filter(None, (in_any_case(parts[start:]) for start in starts)), None)

    paths = []
    for row, cell in enumerate(table.text(column)):
        path = find(cell) if cell else None
        if path is None and (cell or column == "file"):
            raise table.problem(row, f"there is no {column} {cell[:200]!r} in {folder}")
        paths.append(path)
    return paths
