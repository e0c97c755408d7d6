"""A *parcel* is one array that holds a record and the per-column vectors that it names.

It holds no address, so a program can keep it as a constant or take it as an argument.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lowp._cpu import memory
from lowp._cpu.llvm.ir import Operand, Type, Value
from lowp._cpu.llvm.records import Integer, Record
from lowp._cpu.sizes import CACHE_LINE, round_up

MOST_COLUMNS_AT_ONCE = 64  # that any code loads, from any column on; each vector is padded by this many


class Vector(Record):
    """Where a parcel holds a value for each column. A scalar is stored repeated, with a stride of 0."""

    offset_in_parcel: Integer
    stride: Integer


class PerColumn(NamedTuple):
    """What `pack` takes for a `Vector`: a scalar, or an array whose last axis is the columns."""

    values: Any
    dtype: type


def first_vector_at(record: type[Record]) -> int:
    return round_up(record.size, CACHE_LINE)


def pack(record: type[Record], **values: int | PerColumn | None) -> np.ndarray:
    """A parcel of this record's fields. Pass None for a vector that no code will read."""
    fields: dict[str, Any] = dict(values)
    places, end = [], first_vector_at(record)
    for name, value in values.items():
        if value is None:
            fields[name] = Vector(offset_in_parcel=0, stride=0)
        elif isinstance(value, PerColumn):
            count, size = np.size(value.values) if np.ndim(value.values) else 0, np.dtype(value.dtype).itemsize
            start = round_up(end, CACHE_LINE)
            fields[name] = Vector(offset_in_parcel=start, stride=size if np.ndim(value.values) else 0)
            end = start + (count + MOST_COLUMNS_AT_ONCE) * size
            places.append((value, start, end))
    parcel = memory.empty(end)
    parcel[:] = 0
    parcel[: record.size].view(np.int64)[:] = record(**fields).words
    for (given, dtype), start, stop in places:
        if np.ndim(given):
            parcel[start:stop].view(dtype)[: given.size] = given.ravel()
        else:
            parcel[start:stop].view(dtype)[:] = given
    return parcel


def load(parcel: Record, vector: Vector, column: Value, type: Type, lane: int = 0, offset: Operand = 0) -> Value:
    """Values from `column + lane` on. `offset` is in bytes, for a vector that has several rows."""
    start = parcel.pointer + (vector.offset_in_parcel + offset) + column * vector.stride
    return (start + lane * type.bits // 8).load(type, constant=True)
