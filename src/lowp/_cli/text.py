"""Numbers as text: tables, and Verilog's $readmemh. An error names the line and column."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import reprlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import numpy as np

_Row = tuple[int, list[str]]  # a line's number, and its cells
_NUMBER_FORMS: list[Callable[[str], float]] = [int, partial(int, base=0), float]
_SEPARATORS = ";\t,|"  # a comma beside an earlier one is a decimal comma, and so a bad cell
_LIKE_A_NUMBER = re.compile(r"\W*\d")
_MISSING_VALUE = re.compile(r"(#?n/a|na|null|none|#(div/0|name|null|num|ref|value)[!?])?", re.IGNORECASE)
_REMARK = re.compile(r"\s*#+(\s|$)")  # not a spreadsheet's #N/A
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)


def number(text: str) -> float | None:
    for form in _NUMBER_FORMS:
        with contextlib.suppress(ValueError):
            return form(text)
    return None


def _separator(lines: list[str]) -> str:
    """That of the last line of numbers, since a title or a footer may hold any marks."""
    worded = [line.strip() for line in reversed(lines) if re.search(r"\w", line)]
    sample = next(filter(_LIKE_A_NUMBER.match, worded), worded[0] if worded else "")
    return next((mark for mark in _SEPARATORS if mark in sample), " ")


def _rows(text: str) -> Iterator[_Row]:
    """Without blank lines, comments and trailing separators."""
    lines = ["" if _REMARK.match(line) else line.strip(" ") for line in text.splitlines()]
    reader = csv.reader(lines, delimiter=_separator(lines), skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells
        elif row == [""]:  # a quoted blank, as pandas writes a lone column's missing value
            yield reader.line_num, row


def _without_header(rows: Iterator[_Row]) -> Iterator[_Row]:
    """A header runs to the last line of words before any number. Missing values after it are data."""
    missing: list[_Row] = []
    for line, cells in rows:
        if any(_LIKE_A_NUMBER.match(cell) or number(cell) is not None for cell in cells):
            return itertools.chain(missing, [(line, cells)], rows)
        missing = [*missing, (line, cells)] if all(map(_MISSING_VALUE.fullmatch, cells)) else []
    return iter(missing)


def _bad_cell(line: int, column: int, cell: str, wanted: str) -> ValueError:
    return ValueError(f"line {line}, column {column} must be {wanted}, not {reprlib.repr(cell)}")


def _cell(line: int, column: int, cell: str, bounds: tuple[int, int] | None) -> float:
    value = number(cell)
    if bounds is None and value is not None:
        return float(cell) if isinstance(value, int) and value.bit_length() > 64 else value
    if bounds is None:
        raise _bad_cell(line, column, cell, "a number, such as -1.5")
    if value is None or not bounds[0] <= value <= bounds[1] or value != int(value):
        raise _bad_cell(line, column, cell, f"an integer from {bounds[0]} to {bounds[1]}")
    return int(value)


def read_table(text: str, bounds: tuple[int, int] | None) -> np.ndarray:
    """2-D: int64 within `bounds`, or without them float64."""
    rows: list[np.ndarray] = []
    for line, cells in _without_header(_rows(text)):
        values = [_cell(line, column, cell, bounds) for column, cell in enumerate(cells, 1)]
        if rows and len(values) != len(rows[0]):
            raise ValueError(f"line {line} must have {len(rows[0])} columns, as those above have, not {len(values)}")
        rows.append(np.array(values, np.int64 if bounds else np.float64))
    if not rows:
        raise ValueError("it must hold a line of numbers, but has none")
    return np.array(rows)


def may_have_numbered_header(table: np.ndarray) -> bool:
    """pandas heads its columns 0, 1, 2 by default. A table that goes on counting is only a ramp."""
    rows, width = table.shape
    return rows > 1 and width > 2 and np.array_equal(table[0], np.arange(width)) and table[1, 0] != width


def read_hex(text: str, dtype: np.dtype) -> np.ndarray:
    """Each word is the bits of one `dtype`. It is 2-D if all lines have the same number of words, and several."""
    words, widths, bits = list[int](), set(), 8 * dtype.itemsize
    bare = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    for line, content in enumerate(bare.splitlines(), 1):
        before = len(words)
        for column, word in enumerate(content.split(), 1):
            match = re.fullmatch(r"(@?)(?:0x)?([\da-f][\da-f_]*)", word, re.IGNORECASE | re.ASCII)
            value = int(match[2].replace("_", ""), 16) if match else -1
            if word.startswith("@"):
                if value != len(words):
                    raise _bad_cell(line, column, word, f"the next address, @{len(words):x}, to leave no gap")
            elif 0 <= value < 2**bits:
                words.append(value)
            else:
                raise _bad_cell(line, column, word, f"a hexadecimal word of {bits} bits, for {dtype}")
        widths.add(len(words) - before)
    widths.discard(0)
    values = np.array(words, f"u{dtype.itemsize}").view(dtype)
    return values.reshape(-1, max(widths)) if len(widths) == 1 and widths != {1} else values


def write_table(file: IO[bytes], array: np.ndarray, separator: str) -> None:
    """A line for each run of the last axis, with enough digits to give the same bits back."""
    float_digits = "%.17g" if array.itemsize > 4 else "%.9g"
    digits = float_digits if array.dtype.kind == "f" else "%d"
    if array.size:
        np.savetxt(file, array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1), digits, separator)


def write_hex(file: IO[bytes], array: np.ndarray) -> None:
    np.savetxt(file, array.ravel().view(f"u{array.itemsize}"), f"%0{2 * array.itemsize}x")
