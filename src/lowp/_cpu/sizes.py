"""Arithmetic on sizes, which may be symbolic."""

from lowp._spec.symbols import larger, where

CACHE_LINE = 64


def parts(size: int, part: int) -> int:
    """How many parts cover `size`."""
    return -(-size // part)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def even_part(size: int, most: int, unit: int = 1, multiple: int = 1) -> int:
    """The size, in whole `unit`s, of equal parts of at most about `most`, whose count `multiple` divides."""
    units = larger(parts(size, unit), 1)
    count = round_up(parts(units, larger(most // unit, 1)), multiple)
    return parts(units, count) * unit


def row_stride(size: int) -> int:
    """Short rows lie end to end. Long ones start on cache lines, but not all in the same few cache sets."""
    stride = where(size <= 2 * CACHE_LINE, size, round_up(size, CACHE_LINE))
    return where(stride % (8 * CACHE_LINE) == 0, stride + CACHE_LINE, stride)
