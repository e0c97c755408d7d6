"""The columns of one vector, and their loads and stores, which touch no other column."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import I32, Type, Value, vector_of


class Columns(NamedTuple):
    isa: Isa
    first: Value
    lanes: int
    present: Value | None = None  # how many lanes exist, from 1 up; None for all

    @property
    def mask(self) -> Value:
        assert self.present is not None
        return self.first.code.constant(I32, range(self.lanes)) < self.present.to(I32)

    def load(self, row: Value, element: Type) -> Value:
        code = row.code
        place = row + self.first * element.size
        vector = element * self.lanes
        if self.present is None:
            return place.load(vector)
        if self.isa.masks_stores:
            return place.load_lanes(vector, self.mask)
        loaded = code.variable(0, vector)
        whole, ragged = code.either(self.present == self.lanes)
        with whole:
            loaded.set(place.load(vector))
        with ragged:
            loaded.set(place.load_lanes(vector, self.mask))
        return loaded.get()

    def store(self, row: Value, values: Value) -> None:
        place = row + self.first * (values.type * 0).size
        if self.present is None:
            place.store(values)
        elif self.isa.masks_stores:
            place.store_where(values, self.mask)
        else:
            whole, ragged = row.code.either(self.present == self.lanes)
            with whole:
                place.store(values)
            with ragged:
                place.store_where(values, self.mask)

    def gather(self, row: Value, stride: Value, element: Type) -> Value:
        """Lanes past the end repeat the last."""
        start = row + self.first * stride
        lanes = [lane if self.present is None else (self.present - 1).min(lane) for lane in range(self.lanes)]
        return vector_of([(start + stride * lane).load(element) for lane in lanes])

    def scatter(self, row: Value, stride: Value, values: Value) -> None:
        start = row + self.first * stride
        if self.present is None:
            for lane in range(self.lanes):
                (start + stride * lane).store(values[lane])
        else:
            with row.code.loop(0, self.present) as present_lane:
                (start + stride * present_lane).store(values[present_lane])
