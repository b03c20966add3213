"""Tables of numbers by file, such as truth.csv, as spreadsheets really save them."""

import csv
import io
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError

MAX_TABLE_BYTES = 256 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Excel's, the strictest first
_HEADER_WITHIN = 50  # lines
_HEADER_CHARACTERS = 1 << 20
_FILE_NAMES = ("file", "filename", "file name", "file_name", "image", "path", "video")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_EMPTY = ("", "na", "n/a", "#n/a", "nan", "null")  # as spreadsheets, R, NumPy and databases write it
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[., '])\d{3}((?P=mark)\d{3})*(?P<decimals>(?!(?P=mark))[.,]\d+)?"
)
_ASCII = {0xFF00 + i: 0x20 + i for i in range(1, 95)}  # full-width forms
_ASCII |= str.maketrans(
    "\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}", "-  '"
)
_MAYBE_DECIMAL_COMMA = re.compile(r"(^|,)[+-]?\d+,\d+(,|$)", re.ASCII)

Record = tuple[int, list[str]]
"""The line on which a row starts, and its trimmed cells."""

log = logging.getLogger(__name__)


def plain_name(text: str) -> str:
    """Without differences of letter case, spacing and width."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _plain_number(text: str) -> str:
    """In ASCII, and without thousands marks that cannot be decimal ones."""
    if not text.isascii():
        text = text.translate(_ASCII)
    if len(text) > 4 and (match := _GROUPED.fullmatch(text)):
        mark = match["mark"]
        if match["decimals"] or mark not in ".," or text.count(mark) > 1:
            return text.replace(mark, "")
    return text


@dataclass(frozen=True)
class Table:
    """Trimmed cells by lower-case column name, and the line of the file that each row is on."""

    path: Path
    delimiter: str
    lines: list[int]
    columns: dict[str, list[str]]
    _read: set[str] = field(default_factory=set)

    def text(self, name: str) -> list[str]:
        """A column, or empty cells if there is no such column."""
        self._read.add(plain_name(name))
        return self.columns.get(plain_name(name)) or [""] * len(self.lines)

    def without(self, names: Iterable[str]) -> "Table":
        gone = set(map(plain_name, names))
        kept = {name: cells for name, cells in self.columns.items() if name not in gone}
        return replace(self, columns=kept)

    def problem(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {message}")

    def report_unread(self) -> None:
        """Name each column that holds something, and that nothing has asked for."""
        unread = [name[:40] for name, cells in self.columns.items() if name not in self._read and any(cells)]
        if unread:
            log.info("These columns of %s are not used: %s", self.path, ", ".join(unread))

    def side_inputs(self, names: Sequence[str]) -> NDArray[np.float64]:
        """[rows, names], as `numbers` reads them. An empty cell is refused."""
        values = self.numbers(names)
        for row, column in np.argwhere(np.isnan(values)).tolist():
            raise self.problem(row, f"{names[column]} is empty, but a side input is needed in every row")
        return values

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """[rows, names], with NaN for an empty cell. The decimal mark is a point or a comma, the same throughout."""
        values = np.full((len(self.lines), len(names)), np.nan)
        marked: dict[str, list[tuple[int, str, str]]] = {".": [], ",": []}
        for column, name in enumerate(names):
            for row, text in enumerate(self.text(name)):
                cell = _plain_number(text)
                if cell.casefold() in _EMPTY:
                    continue
                is_number = len(cell) < 400 and _NUMBER.fullmatch(cell)
                value = float(cell.replace(",", ".")) if is_number else math.nan
                if not abs(value) < 1e30:
                    advice = "write a plain number, with no unit"
                    raise self.problem(row, f"{name} is {cell[:40]!r}: {advice}")
                values[row, column] = value
                for mark, cells in marked.items():
                    if mark in cell:
                        cells.append((row, name, cell))
        self._check_marks(marked["."], marked[","])
        return values

    def _check_marks(self, points: list[tuple[int, str, str]], commas: list[tuple[int, str, str]]) -> None:
        if points and commas:
            row, name, cell = min(points, commas, key=len)[0]
            raise self.problem(
                row, f"{name} is {cell!r}, but other numbers use the other decimal mark: use one throughout"
            )
        # Where commas separate cells, a point is a decimal mark in every locale.
        if not commas and (not points or self.delimiter == ","):
            return
        mark = "," if commas else "."
        cells = (_plain_number(cell) for column in self.columns.values() for cell in column)
        cells = (cell for cell in cells if mark in cell)
        if any(_NUMBER.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell) for cell in cells):
            return
        row, name, cell = (commas or points)[0]
        advice = "save with commas between cells and decimal points"
        raise self.problem(row, f"{name} is {cell!r}, which may be thousands or decimals: {advice}")


def _records(path: Path, text: str, delimiter: str) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:
                _check_quotes(path, line, cells, delimiter)
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: this is not CSV ({error}): check its quotes") from error


def _looks_like_row(cells: list[str], columns_before: int) -> bool:
    has_number = any(_NUMBER.fullmatch(cell.strip()) for cell in cells)
    return len(cells) > 1 and (has_number or len(cells) > columns_before)


def _check_quotes(path: Path, line: int, cells: list[str], delimiter: str) -> None:
    """A cell may hold several lines, but not ones that look like rows: a stray quote has swallowed those."""
    for place, cell in enumerate(cells):
        if any(_looks_like_row(later.split(delimiter), place) for later in cell.splitlines()[1:]):
            raise InputError(
                f'{path}, line {line}: a " opens a cell that runs on into the next rows: close it, or remove it'
            )


def _header(path: Path, text: str, required: Sequence[str]) -> tuple[str, Record]:
    """The delimiter and the first row that name the most required columns."""
    wanted = set(map(plain_name, required))
    candidates = [(",", 0, [])]
    for delimiter in ",;\t|":
        with suppress(InputError):  # under a wrong delimiter, quotes make no sense
            for line, cells in islice(_records(path, text[:_HEADER_CHARACTERS], delimiter), _HEADER_WITHIN):
                names = list(map(plain_name, cells))
                file = next(
                    (name for name in _FILE_NAMES if name in names and name not in wanted - {"file"}), None
                )
                candidates.append((delimiter, line, ["file" if name == file else name for name in names]))

    def fit(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        return len(wanted.intersection(candidate[2])), len(
            {"file", "frame", "time"}.intersection(candidate[2])
        )

    delimiter, line, names = max(candidates, key=fit)
    if missing := [name for name in required if plain_name(name) not in names]:
        raise InputError(
            f"{path} has no column named {', '.join(missing)}: its header needs {', '.join(required)}"
        )
    if not names:
        raise InputError(f"{path} has no column named file or frame")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {line}: two columns are named {repeated[0]!r}: keep one")
    return delimiter, (line, names)


def _check_lengths(path: Path, delimiter: str, names: list[str], records: list[Record]) -> None:
    """An unquoted delimiter moves every later cell along, and the last of them may be an empty one."""
    width = max(i for i, name in enumerate(names) if name) + 1
    longer = sum(len(cells) > len(names) for _, cells in records)
    points = (cell for _, cells in records for cell in cells if "." in cell and _NUMBER.fullmatch(cell))
    may_be_shifted = delimiter == "," and longer > 0 and (longer < len(records) or not any(points))
    for line, cells in records:
        shifted = may_be_shifted and len(cells) > len(names) and _MAYBE_DECIMAL_COMMA.search(",".join(cells))
        if shifted or any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: there are more cells than columns: quote cells that hold {delimiter!r}"
            )


def _decoded(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 20} MB")
        readings = charset_normalizer.from_bytes(
            path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not readings:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as 'CSV UTF-8'")
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Titles above the header, empty rows, extra columns, letter case and the separator do not matter.

    A column with another usual name for `file`, such as `filename`, is given under `file`.
    """
    text = _decoded(path)
    delimiter, (header_line, names) = _header(path, text, required)
    filled = [(line, cells) for line, cells in _records(path, text, delimiter) if any(cells)]
    if titles := sum(line < header_line for line, _ in filled[:_HEADER_WITHIN]):
        log.info("The header of %s is on line %d, and what is above it is not used", path, header_line)
    records = filled[titles + 1 :]
    if not records:
        raise InputError(f"{path} has no rows under its header")
    _check_lengths(path, delimiter, names, records)
    columns = {
        name or f"unnamed column {i + 1}": [cells[i] if i < len(cells) else "" for _, cells in records]
        for i, name in enumerate(names)
    }
    return Table(path, delimiter, [line for line, _ in records], columns)
