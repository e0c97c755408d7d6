"""Block weights as a tile reads them: panels of columns, each one sequential stream, with a column in each lane.

    a panel   | group 0 | group 1 ...
    a group   | its scales, its offsets (if `group_bytes`) | run 0 | run 1 ...
    a run     | for each segment: its scales, its offsets (if `segment_bytes`) | word 0 | word 1 ... (`bits` of them)

Each item holds that value for all of the panel's columns. If both a group and its segment have a scale, they multiply.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowp import _store
from lowp._cpu import memory
from lowp._cpu.isa.base import Isa
from lowp._cpu.ops.epilogue import SIGN_BIT
from lowp._cpu.sizes import parts
from lowp._spec.blocks import QUAD, RUN, SUPER_BLOCK, BlockArrays

MOST_GROUP_RUNS = SUPER_BLOCK // RUN  # a longer block repeats its scale, so that depth can be sliced


class Format(NamedTuple):
    """All that generated code knows of the weights."""

    bits: int  # as stored
    value_bits: int  # after any table
    has_table: bool
    segment: int  # how many weights share a scale within a run
    has_offsets: bool
    group_bytes: int  # of a group's scale: 2 or 4 for a float, or 0 for none
    segment_bytes: int  # of a segment's: the same, or 1 for an int8 multiplier

    @property
    def segments(self) -> int:
        return RUN // self.segment

    @property
    def terms(self) -> int:
        """A scale, and perhaps an offset."""
        return 1 + self.has_offsets

    @property
    def header_bytes(self) -> int:
        """The size of a group's header, for each column."""
        return self.terms * self.group_bytes

    @property
    def codes_at(self) -> int:
        """The bytes of a run that come before its codes, for each column."""
        return self.segments * self.terms * self.segment_bytes

    @property
    def run_bytes(self) -> int:
        """The size of a run, for each column."""
        return self.codes_at + QUAD * self.bits

    def unpacked(self) -> Format:
        """With a byte for each code, and finished float32 scales."""
        return self._replace(bits=8, has_table=False, group_bytes=0, segment_bytes=4)

    def is_signed(self, isa: Isa) -> bool:
        """Whether the values have their sign flipped, for an instruction set that cannot take all of uint8."""
        return self.value_bits == 8 and not isa.a_is_unsigned


class TileShape(NamedTuple):
    """The integer sums fill the registers. The float totals stay in memory, unless there is room."""

    rows: int
    strips: int  # vectors across a panel


# By the byte instruction and the count of registers.
_TILE_SHAPES: dict[tuple[str | None, int], TileShape] = {
    ("quads", 32): TileShape(6, 4),
    ("quads", 16): TileShape(5, 2),
    ("pairs", 32): TileShape(4, 4),
    ("quads by lane", 32): TileShape(4, 4),
}


def tile_shape(isa: Isa) -> TileShape:
    return _TILE_SHAPES.get((isa.byte_multiply, isa.registers), TileShape(4, 2))


def panel_columns(isa: Isa) -> int:
    return tile_shape(isa).strips * isa.lanes


class Panels:
    """One layer's packed weights and bias. If it `shares` them, weights that the store has are not packed again."""

    def __init__(self, isa: Isa, weights: BlockArrays, bias: np.ndarray | None, shares: bool = False) -> None:
        self.isa = isa
        self.shape = weights.shape
        self.runs = weights.codes.shape[1]
        self.block_size = weights.block_size
        self.format, self.group_runs = _choose_format(weights)
        self.columns = panel_columns(isa)
        self.count, self.groups = parts(self.shape[1], self.columns), parts(self.runs, self.group_runs)
        self.group_stride = self.columns * (self.format.header_bytes + self.group_runs * self.format.run_bytes)
        self._flip = SIGN_BIT if self.format.is_signed(isa) else 0
        self.lowest = weights.lowest + self._flip
        self.table = None if weights.table is None else _kept(weights.table ^ np.uint8(self._flip))
        self.has_bias, self.bias = bias is not None, memory.empty(self.count * self.columns, np.float32)
        self.bias[:] = 0
        self.bias[: self.shape[1]] = 0 if bias is None else bias
        recipe = "panels", self.columns, self._flip, *weights
        self.data = _store.shared(lambda: self._packed(weights), *recipe) if shares else self._packed(weights)

    def _packed(self, weights: BlockArrays) -> np.ndarray:
        self.data = memory.empty(self.count * self.groups * self.group_stride)
        self.data[:] = 0
        self._fill(weights)
        return self.data

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.bias.nbytes

    def _sections(self) -> dict[str, tuple[np.ndarray, int]]:
        """Each array's place in `data`, shaped (panels, columns, groups, runs, items), and the depth of an item."""
        form, columns = self.format, self.columns
        groups = self.data.reshape(self.count, self.groups, self.group_stride)
        header, runs = np.split(groups, [columns * form.header_bytes], axis=2)
        runs = runs.reshape(self.count, self.groups, self.group_runs, columns * form.run_bytes)
        terms, codes = np.split(runs, [columns * form.codes_at], axis=3)

        def items(part: np.ndarray, dtype: str, count: int) -> np.ndarray:
            return np.moveaxis(part.view(dtype).reshape(*part.shape[:3], count, columns), 4, 1)

        sections, names = {"codes": (items(codes, "u4", form.bits), 0)}, ("scale", "offset")[: form.terms]
        for index, name in enumerate(names):
            if form.group_bytes:
                both = items(header[:, :, None], f"f{form.group_bytes}", form.terms)
                sections[name] = both[..., index :: form.terms], RUN * self.group_runs
            if form.segment_bytes:
                dtype = "i1" if form.group_bytes else f"f{form.segment_bytes}"
                both = items(terms, dtype, form.segments * form.terms)
                array_name = f"{name}_multiplier" if form.group_bytes else name
                sections[array_name] = both[..., index :: form.terms], form.segment
        return sections

    def _span(self, name: str) -> int:
        """The depth that shares one value of a `BlockArrays`' array."""
        return SUPER_BLOCK if self.format.segment_bytes == 1 and name in ("scale", "offset") else self.block_size

    def _fill(self, weights: BlockArrays) -> None:
        if not self.data.size:
            return
        for name, (section, depth) in self._sections().items():
            count = section[0, 0].size
            starts = np.minimum(np.arange(count) * depth, self.shape[0] - 1)
            for index, panel in enumerate(section):
                values = getattr(weights, name)[index * self.columns : (index + 1) * self.columns]
                if name == "codes":
                    words = np.ascontiguousarray(values ^ self._code_flip).reshape(len(values), -1).view("u4")
                    values = np.pad(words, [(0, 0), (0, count - words.shape[1])]) if words.shape[1] < count else words
                else:
                    values = values[:, starts // self._span(name)]
                panel[: len(values)] = values.reshape(len(values), *panel.shape[1:])

    @property
    def _code_flip(self) -> np.uint8:
        return np.uint8(0 if self.format.has_table else self._flip)

    def unpack(self) -> BlockArrays:
        k, n = self.shape
        bits = self.format.bits
        arrays = {}
        for name, (section, depth) in self._sections().items():
            values = section.copy().reshape(self.count * self.columns, int(np.prod(section.shape[2:])))[:n]
            if name == "codes":
                arrays[name] = values[:, : self.runs * bits].view("u1").reshape(n, self.runs, QUAD * bits)
                arrays[name] ^= self._code_flip
            else:
                arrays[name] = values[:, np.arange(0, k, self._span(name)) // depth]
        table = None if self.table is None else self.table ^ np.uint8(self._flip)
        return BlockArrays(depth=k, block_size=self.block_size, lowest=self.lowest - self._flip, table=table, **arrays)


def _choose_format(weights: BlockArrays) -> tuple[Format, int]:
    """The format, and the runs in a group."""
    scale_bytes = weights.scale.itemsize
    if weights.scale_multiplier is not None:
        group_runs = MOST_GROUP_RUNS
        group_bytes, segment_bytes = scale_bytes, 1
    else:
        block_runs = weights.block_size // RUN if weights.segment == RUN else 1
        group_runs = max(runs for runs in range(1, MOST_GROUP_RUNS + 1) if block_runs % runs == 0)
        group_bytes, segment_bytes = (scale_bytes, 0) if group_runs > 1 else (0, scale_bytes)
    value_bits = weights.bits if weights.table is None else max(int(weights.table.max()).bit_length(), 1)
    has_table, has_offsets = weights.table is not None, weights.offset is not None
    form = Format(weights.bits, value_bits, has_table, weights.segment, has_offsets, group_bytes, segment_bytes)
    return form, group_runs


def _kept(values: np.ndarray) -> np.ndarray:
    copy = memory.empty(values.size, values.dtype)
    copy[:] = values
    return copy
