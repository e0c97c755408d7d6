"""Hexadecimal words, as Verilog's $readmemh takes them. An error names the line and column."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from lowp._cli.tables import Parsed, bad_cell

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_WORD = re.compile(r"(@?)(?:0x)?([\da-f][\da-f_]*)", re.IGNORECASE | re.ASCII)
_DIGIT_BITS = 4


class _Word(NamedTuple):
    value: int
    bits: int  # as many as its digits hold


def _signed(value: int, bits: int) -> int:
    return value - 2**bits if value >> (bits - 1) else value


def _fits(word: _Word, dtype: np.dtype) -> bool:
    """A signed value may be written wider than its dtype, with its sign extended."""
    bits = 8 * dtype.itemsize
    return word.value < 2**bits or (dtype.kind == "i" and -(2 ** (bits - 1)) <= _signed(*word) < 0)


def _lines(text: str, dtype: np.dtype) -> Iterator[list[_Word]]:
    # A comment leaves its line ends, so that errors have the right line numbers.
    bare = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    count = 0
    for line, content in enumerate(bare.splitlines(), 1):
        words: list[_Word] = []
        for column, cell in enumerate(content.split(), 1):
            digits = match[2].replace("_", "") if (match := _WORD.fullmatch(cell)) else ""
            word = _Word(int(digits, 16), _DIGIT_BITS * len(digits)) if digits else None
            if cell.startswith("@"):
                if word is None or word.value != count + len(words):
                    raise bad_cell(line, column, cell, f"the next address, @{count + len(words):x}, to leave no gap")
            elif word is not None and _fits(word, dtype):
                words.append(word)
            else:
                raise bad_cell(line, column, cell, f"a hexadecimal word of {8 * dtype.itemsize} bits, for {dtype}")
        count += len(words)
        if words:
            yield words


def _doubts(values: np.ndarray, written_bits: int) -> Iterator[str]:
    """Words of another width than their dtype's may have been meant as a type of that width."""
    dtype, bits = values.dtype, 8 * values.itemsize
    if written_bits == bits or written_bits < 8 or not values.any():
        return
    reading = f"its {written_bits}-bit words are read as {dtype}"
    if dtype.kind == "f":
        yield f"{reading}; if they are another type, save them as a table or .npy"
    elif dtype.kind == "i" and written_bits < bits and (largest := int(values.max())) >> (written_bits - 1):
        yield (
            f"{reading}, so {largest:x} is {largest}, not {_signed(largest, written_bits)}; "
            f"write each in {bits // _DIGIT_BITS} digits, with its sign extended"
        )


def read_hex(text: str, dtype: np.dtype) -> Parsed:
    """Each word is the bits of one `dtype`. It is 2-D if all lines have the same number of words, and several."""
    # A simulator writes millions of whole words, one a line, and those need no checks.
    if re.fullmatch(rf"(?:[0-9a-fA-F]{{{2 * dtype.itemsize}}}\r?\n|//[^\n]*\n)++", text):
        content = bytes.fromhex(re.sub("//.*", "", text))
        return Parsed(np.frombuffer(content, dtype.newbyteorder(">")).astype(dtype), [])
    patterns: list[int] = []
    widths = set()
    bits = 8 * dtype.itemsize
    written_bits, doubts = 0, list[str]()
    for words in _lines(text, dtype):
        widths.add(len(words))
        for word in words:
            patterns.append(word.value % 2**bits)
            written_bits = max(written_bits, word.bits)
            if dtype.kind == "i" and not doubts and word.bits > bits and word.value >> (bits - 1) == 1:
                signed = _signed(word.value, bits)
                doubts.append(f"its words are read as {dtype}, so {word.value} is {signed}; if not, use a wider dtype")
    values = np.array(patterns, f"u{dtype.itemsize}").view(dtype)
    doubts += _doubts(values, written_bits)
    return Parsed(values.reshape(-1, max(widths)) if len(widths) == 1 and widths != {1} else values, doubts)


def write_hex(file: IO[bytes], array: np.ndarray) -> None:
    if array.size:
        big_endian = array.astype(array.dtype.newbyteorder(">")).tobytes()
        file.write(big_endian.hex("\n", array.itemsize).encode() + b"\n")
