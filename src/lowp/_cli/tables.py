"""Tables of numbers. NumPy splits and checks the lines; this tells the labels from the data."""

from __future__ import annotations

import contextlib
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

_NUMBER_FORMS: list[Callable[[str], float]] = [int, partial(int, base=0), float]
_SEPARATORS = ";\t,|"  # the first that a line has is its separator, so a comma beside a semicolon is in a cell
_REMARK = re.compile(r"\s*#+(\s|$)")  # not a spreadsheet's #N/A
_LIKE_A_NUMBER = re.compile(r"\W*\d")
_MISSING_VALUE = re.compile(r"(#?n/a|<?na>?|null|none|#(div/0|name|null|num|ref|value)[!?])?", re.IGNORECASE)
_INDEX_NAME = re.compile(r"(Unnamed: \d+(\.\d+)*)?")  # as pandas and R write it, and as pandas reads that back
_HEX_LETTERS = re.compile(r"[a-f]{2,}", re.IGNORECASE)
_LOCAL_NUMBER = re.compile(r"-?\d+([.,'\s]\d+)+")
_PLAIN_POINT = re.compile(r"\.(?!\d{3}(?![\deE]))|(?:\b0|\d{4})\.")  # one that cannot stand between thousands
_PADDING = ' \t"'

Bounds = tuple[int, int]


class Parsed(NamedTuple):
    values: np.ndarray
    doubts: list[str]  # each says how an ambiguous file was read, and what to do if that is wrong


def number(text: str) -> float | None:
    for form in _NUMBER_FORMS:
        with contextlib.suppress(ValueError):
            return form(text)
    return None


def bad_cell(line: int, column: int, cell: str, wanted: str, fix: str = "") -> ValueError:
    return ValueError(f"line {line}, column {column} must be {wanted}, not {reprlib.repr(cell)}{fix}")


def _load(lines: Iterable[str], separator: str, **options: Any) -> np.ndarray:
    delimiter = None if separator == " " else separator
    return np.loadtxt(lines, delimiter=delimiter, quotechar='"', comments=None, ndmin=2, encoding=None, **options)


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip(_PADDING) for cell in _load([line], separator, dtype=object)[0]]


def _separator(lines: dict[int, str]) -> str:
    """It is told from the last line of numbers, since a title may hold any mark.

    `csv.Sniffer` will not do: it fails on a title, on one column and on aligned columns, and splits at decimal commas.
    """
    last = next((line.strip() for line in reversed(lines.values()) if re.search(r"\d|nan|inf", line)), "")
    return next((mark for mark in _SEPARATORS if mark in last), " ")


def _lines(text: str) -> tuple[dict[int, str], str]:
    """The lines that hold something, by number and without empty cells at the end. Also gives their separator."""
    lines = {place: line for place, line in enumerate(text.splitlines(), 1) if line.strip() and not _REMARK.match(line)}
    separator = _separator(lines)
    trimmed = {
        place: line.replace(f'{separator}""', separator).rstrip(f"{separator} \t")
        for place, line in lines.items()
        if line.strip(separator + _PADDING) or line == '""'  # which is how pandas writes a lone missing value
    }
    return trimmed, separator


def _index_columns(names: list[str]) -> int:
    """How many columns at the start have no real name, as those of an index do not."""
    return next((column for column, name in enumerate(names) if not _INDEX_NAME.fullmatch(name)), 0)


def _is_default_header(cells: list[str]) -> bool:
    """Whether a line is pandas' header for unnamed columns: ",0,1,2". Without the blank, it could be data."""
    index = _index_columns(cells)
    return index > 0 and all(cell == str(column) for column, cell in enumerate(cells[index:]))


def _header(lines: dict[int, str], separator: str) -> dict[int, list[str]]:
    """The lines of words before any number. Missing values after the last of them are data."""
    header: dict[int, list[str]] = {}
    for place, line in lines.items():
        cells = _cells(line, separator)
        if _is_default_header(cells) and all(len(above) < len(cells) for above in header.values()):
            return header | {place: cells}
        if any(_LIKE_A_NUMBER.match(cell) or number(cell) is not None for cell in cells):
            break
        header[place] = cells
    while header and all(map(_MISSING_VALUE.fullmatch, next(reversed(header.values())))):
        header.popitem()
    return header


def _real(cell: str) -> float:
    cell = cell.strip(_PADDING)
    try:
        return float(cell)
    except ValueError:
        return float(int(cell, 0))


def _known_real(cell: str) -> float:
    if math.isnan(value := _real(cell)):
        raise ValueError(cell)
    return value


def _integer(bounds: Bounds, cell: str) -> int:
    value = number(cell.strip(_PADDING))
    if value is None or not bounds[0] <= value <= bounds[1] or value != int(value):
        raise ValueError(cell)
    return int(value)


def _fix(cell: str, is_first_line: bool) -> str:
    if _MISSING_VALUE.fullmatch(cell) or cell.lower() == "nan":
        return "; fill in the missing value"
    if number(cell) is not None:
        return ""
    if _LOCAL_NUMBER.fullmatch(cell):
        return "; save numbers with a decimal point, and no marks between thousands"
    return "; if that column labels the rows, delete it" if is_first_line else ""


def _body(
    lines: dict[int, str], separator: str, width: int, index: int, bounds: Bounds | None, takes_nan: bool
) -> np.ndarray:
    """The table's numbers. The first `index` columns are left out, and may hold anything."""
    convert: Callable[[str], float] = partial(_integer, bounds) if bounds else _real if takes_nan else _known_real
    wanted = f"an integer from {bounds[0]} to {bounds[1]}" if bounds else "a number, such as -1.5"
    dtype = np.float64 if bounds is None else np.int64 if bounds[0] < 0 else np.uint64
    converters = {column: len if column < index else convert for column in range(width)}
    unread = iter(lines.values())
    try:
        return _load(unread, separator, dtype=dtype, converters=converters)[:, index:]
    except ValueError as error:
        # NumPy counts only the lines that it was given, so the fault is named here. It is in the last one taken.
        place = list(lines)[-1 - sum(1 for _ in unread)]
        cells = _cells(lines[place], separator)
        for column, cell in enumerate(cells[index:], index + 1):
            try:
                convert(cell)
            except (ValueError, OverflowError):
                raise bad_cell(place, column, cell, wanted, _fix(cell, place == next(iter(lines)))) from error
        raise ValueError(f"line {place} must have {width} columns, as those above have, not {len(cells)}") from error


def _counts(values: np.ndarray, start: int) -> bool:
    """Whether the values count up by one from `start`."""
    return len(values) > 1 and np.array_equal(values, np.arange(start, start + len(values)))


def _doubts(table: np.ndarray, names: list[str], has_index: bool) -> Iterator[str]:
    rows, width = table.shape
    if names and all(map(_HEX_LETTERS.fullmatch, names)):
        yield f"{reprlib.repr(' '.join(names))} is read as a header; if the file is hexadecimal, name it .hex"
    if has_index or rows < 2 or width < 2:
        return
    # A table that goes on counting in its second row is only a ramp.
    if len(names) != width and _counts(table[0], 0) and table[1, 0] != width:
        yield "its first row, 0, 1..., is read as data; if that is a header, delete it (header=False in pandas)"
    if _counts(table[:, 0], 0) or (_counts(table[:, 0], 1) and (names or rows > 2)) or 1 < len(names) == width - 1:
        yield "its first column is read as data; if that numbers the rows, delete it (index=False in pandas)"


def read_table(text: str, bounds: Bounds | None, takes_nan: bool = True) -> Parsed:
    """2-D: 64-bit integers within `bounds`, or without them float64."""
    lines, separator = _lines(text)
    header = _header(lines, separator)
    body = {place: line for place, line in lines.items() if place not in header}
    if not body:
        raise ValueError("it must hold a line of numbers, but has none")
    width = len(_cells(next(iter(body.values())), separator))
    # A shorter line is a title. A column is an index only if none of the others names it.
    index = min((_index_columns(names) for names in header.values() if len(names) >= width), default=0)
    table = _body(body, separator, width, min(index, width - 1), bounds, takes_nan)
    names = next(reversed(header.values()), [])
    doubts = list(_doubts(table, names, index > 0))
    if len(names) > width and separator != " ":  # which also divides the words of a title
        doubts.append(f"it has {len(names)} names over {width} columns; fill or delete any column that is empty")
    if separator == ";" and "." in (numbers := "\n".join(body.values())) and not _PLAIN_POINT.search(numbers):
        doubts.append("its points are read as decimal points; if they mark thousands, save it without them")
    return Parsed(table, doubts)


def write_table(file: IO[bytes], array: np.ndarray, separator: str) -> None:
    """A line for each run of the last axis, with enough digits to give the same bits back."""
    float_digits = "%.17g" if array.itemsize > 4 else "%.9g"
    digits = float_digits if array.dtype.kind == "f" else "%d"
    if array.size:
        np.savetxt(file, array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1), digits, separator)
