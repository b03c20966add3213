"""Tables of numbers by file, such as truth.csv, as spreadsheets really save them."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError

MAX_TABLE_BYTES = 256 << 20
_HEADER_WITHIN = 50  # lines
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_EMPTY = ("", "na", "n/a", "#n/a", "nan", "null")  # as spreadsheets, R, NumPy and databases write it
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Table:
    """Trimmed cells by lower-case column name, and the line of the file that each row is on."""

    path: Path
    delimiter: str
    lines: list[int]
    columns: dict[str, list[str]]

    def text(self, name: str) -> list[str]:
        """A column, or empty cells if there is no such column."""
        return self.columns.get(name.casefold(), [""] * len(self.lines))

    def without(self, names: Sequence[str]) -> "Table":
        gone = {name.casefold() for name in names}
        return replace(
            self, columns={name: cells for name, cells in self.columns.items() if name not in gone}
        )

    def problem(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {message}")

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """[rows, names], with NaN for an empty cell. The decimal mark is a point or a comma, the same throughout."""
        cells = [
            (row, name, cell.replace("\N{MINUS SIGN}", "-"))
            for name in names
            for row, cell in enumerate(self.text(name))
        ]
        values = []
        for row, name, cell in cells:
            values.append(
                float(cell.replace(",", ".")) if len(cell) < 400 and _NUMBER.fullmatch(cell) else math.nan
            )
            if not abs(values[-1]) < 1e30 and cell.casefold() not in _EMPTY:
                raise self.problem(
                    row, f"{name} is {cell[:40]!r}: write a plain number, with no unit or thousands mark"
                )
        points, commas = ([entry for entry in cells if mark in entry[2]] for mark in ".,")
        if points and commas:
            row, name, cell = min(points, commas, key=len)[0]
            raise self.problem(
                row, f"{name} is {cell!r}, but other numbers use the other decimal mark: use one throughout"
            )
        marked = commas or (points if self.delimiter == ";" else [])
        if marked and all(_MAYBE_THOUSANDS.fullmatch(cell) for _, _, cell in marked):
            row, name, cell = marked[0]
            raise self.problem(
                row,
                f"{name} is {cell!r}, which may be thousands or decimals: "
                "save with commas between cells and decimal points",
            )
        return np.array(values).reshape(len(names), -1).T


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        yield reader.line_num, [cell.strip() for cell in record]


def _header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, line and names of the first row that names the most required columns."""
    wanted = {name.casefold() for name in required}
    candidates = [
        (delimiter, line, [cell.casefold() for cell in record])
        for delimiter in ",;\t|"
        for line, record in islice(_records(text, delimiter), _HEADER_WITHIN)
    ]
    best = max(candidates, key=lambda c: len(wanted.intersection(c[2])), default=(",", 0, []))
    if missing := [name for name in required if name.casefold() not in best[2]]:
        raise InputError(
            f"{path} has no column named {', '.join(missing)}: its header needs {', '.join(required)}"
        )
    if repeated := [name for name in best[2] if name and best[2].count(name) > 1]:
        raise InputError(f"{path}, line {best[1]}: two columns are named {repeated[0]!r}: keep one")
    return best


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Titles above the header, empty rows, extra columns, letter case and the separator do not matter."""
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 20} MB")
        text = path.read_text("utf-8-sig")
        delimiter, header_line, names = _header(path, text, required)
        records = [
            (line, record) for line, record in _records(text, delimiter) if line > header_line and any(record)
        ]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV table ({error}): check its quotes") from error
    if not records:
        raise InputError(f"{path} has no rows under its header")
    width = max(i for i, name in enumerate(names) if name) + 1
    for line, record in records:
        if any(record[width:]):
            raise InputError(
                f"{path}, line {line}: there are more cells than columns: quote cells that hold {delimiter!r}"
            )
    columns = {
        name: [record[i] if i < len(record) else "" for _, record in records]
        for i, name in enumerate(names)
        if name
    }
    return Table(path, delimiter, [line for line, _ in records], columns)
