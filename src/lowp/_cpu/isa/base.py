"""What an instruction set supplies. Each default here is plain IR, which is exact on any CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowp._cpu.ir import I8, I16, I32, I64, Function, Value, concatenate, interleave
from lowp._spec.checks import INT32

STRIP_HEADER_BYTES = 64
PAST_ANY_CODE = 2.0**17  # a scaled value this large saturates, whatever the zero point


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Tile(NamedTuple):
    """Where one tile's operands are, at some depth."""

    a: Value
    row_offsets: Sequence[Value]
    strips: Sequence[Value]

    @property
    def rows(self) -> int:
        return len(self.row_offsets)

    def row(self, index: int) -> Value:
        return self.a + self.row_offsets[index]


class Isa:
    """One instruction set: its tile, its packed layouts, its dot step, and quicker forms of a few vector steps.

    Packed B is int8, in panels of `tile_strips` strips of `strip_columns` columns; the last panel may have fewer
    strips. A panel runs the whole depth, in the order that a tile reads it, which caches deliver fastest:

        | strip 0's int32 column sums | strip 1's ... | step 0: strip 0 | strip 1 ... | step 1: strip 0 ...
          64 bytes each                                 column 0: k0 k1 k2 k3 | column 1: k0 k1 k2 k3 ...
                                                        `depth_group` values, for `depth_step` in all

    Depth is padded with zeros to a multiple of `depth_step`. A is rows of bytes, unless `arrange` changes it.
    """

    name: str
    features: tuple[str, ...] = ()  # all that LLVM may use
    lanes = 4  # int32 lanes in a vector
    tile_rows = 4
    tile_strips = 2
    tile_bundles = 2  # of a depthwise tile, each four vectors of sums
    strip_columns = 4
    depth_group = 4
    depth_step = 4
    row_group = 1  # a tile's height is a multiple of this
    a_is_unsigned = True
    arranges_a = False
    pairs_interleave = True  # in the weights of `multiply_tap_pair`; or else the first tap's all come first
    dots_bytes = False  # whether `dot_quads` is one instruction
    masks_stores = False  # whether storing some of a vector's bytes is one instruction
    sums_in_vectors = True  # so that the output stage can be fused into the tile
    products_per_cycle = 4  # a rough figure, for deciding when threads pay

    def is_usable(self, features: frozenset[str]) -> bool:
        return features.issuperset(self.features)

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def tile_columns(self) -> int:
        return self.tile_strips * self.strip_columns

    def strip_bytes(self, depth: int) -> int:
        """Each strip's share of its panel."""
        return STRIP_HEADER_BYTES + round_up(round_up(depth, self.depth_step) * self.strip_columns, 64)

    def step_at(self, panel: Value, strips: Value | int, strip: Value | int, k: Value) -> Value:
        """Where a strip's step from depth `k` is, in a panel of that many `strips`."""
        return (
            panel
            + k * (strips * self.strip_columns)
            + (strips * STRIP_HEADER_BYTES + strip * self.depth_step * self.strip_columns)
        )

    def arranged_row_bytes(self, depth: int) -> int:
        return round_up(depth, self.vector_bytes)

    def quad_order(self) -> list[int]:
        """Which of a vector's bytes each lane of `quads` holds: vector i has bytes 4i to 4i + 3 of every sixteen."""
        return [16 * (lane // 4) + 4 * vector + lane % 4 for vector in range(4) for lane in range(self.lanes)]

    def natural_order(self) -> list[int]:
        """The shuffle that undoes `quad_order`."""
        return sorted(range(self.vector_bytes), key=self.quad_order().__getitem__)

    # The tile. `sums` is a flat list of vectors, row by row.

    def begin_task(self, code: Function) -> None:
        """Runs before a task's first tile."""

    def end_task(self, code: Function) -> None:
        """Runs after a task's last tile."""

    def row_offsets(self, stride: Value, rows: int) -> list[Value]:
        return [stride * row for row in range(rows)]

    def load_sums(self, code: Function, start: Value, stride: Value, rows: int, columns: int) -> list[Value]:
        """The tile's accumulators, in whatever order `step` likes, from rows of int32."""
        vectors = range(0, 4 * columns, self.vector_bytes)
        return [(start + stride * row + offset).load(I32 * self.lanes) for row in range(rows) for offset in vectors]

    def step(self, code: Function, tile: Tile, sums: Sequence[Value]) -> list[Value]:
        """The accumulators after `depth_step` more products each."""
        weights = [strip.load(I8 * self.vector_bytes) for strip in tile.strips]
        updated: list[Value] = []
        for row in range(tile.rows):
            activations = tile.row(row).load(I32).splat(self.lanes).view(I8)
            for strip in weights:
                updated.append(self.dot_quads(sums[len(updated)], activations, strip))
        return updated

    def sums_by_row(self, sums: Sequence[Value], rows: int) -> list[Sequence[Value]]:
        """The accumulators as each row's vectors, left to right."""
        width = len(sums) // rows
        return [sums[row * width : (row + 1) * width] for row in range(rows)]

    def store_sums(self, code: Function, sums: Sequence[Value], target: Value, rows: int, columns: int) -> None:
        """Writes the accumulators as rows of int32, `tile_columns` apart."""
        for row, vectors in enumerate(self.sums_by_row(sums, rows)):
            for index, vector in enumerate(vectors):
                (target + (4 * self.tile_columns * row + self.vector_bytes * index)).store(vector)

    def arrange(self, rows: Sequence[Value]) -> Value:
        """One vector of bytes from each of `row_group` rows of A, as `step` reads them."""
        raise NotImplementedError

    # Products

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        """Adds to each int32 lane the products of its two int16 lanes."""
        products = x.to(I32) * y.to(I32)
        return sums + (products[::2] + products[1::2])

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        """Adds to each int32 lane the products of its four bytes: A's, signed as A is here, by B's int8."""
        for x, y in zip(_split_bytes(a, not self.a_is_unsigned), _split_bytes(b, True), strict=True):
            sums = self.dot_pairs(sums, x, y)
        return sums

    def sum_quads(self, sums: Value, b: Value) -> Value:
        """Adds to each int32 lane its four int8 values."""
        return self.dot_quads(sums, b.code.value(1, b.type), b)

    def multiply_tap_pair(self, sums: Sequence[Value], taps: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
        """Adds two vectors of uint8, times four of int16, to four of sums in `quad_order`."""
        zero = taps[0].code.value(0, taps[0].type)
        pairs = [pair for half in interleave(taps, span=16) for pair in interleave([half, zero], span=16)]
        return [self.dot_pairs(*terms) for terms in zip(sums, _as_int16(pairs), _as_int16(weights), strict=True)]

    def peak_step(self, code: Function, sums: Sequence[Value], operand: Value) -> tuple[list[Value], int]:
        """The multiply instruction once on each of `sums`, with any values, and how many products that makes."""
        updated = [self.dot_quads(total, total.view(I8), operand.view(I8)) for total in sums]
        return updated, len(sums) * self.vector_bytes

    # Steps of the output stages, on one vector of int32 or float32

    def shift_left_saturating(self, x: Value, shift: Value) -> Value:
        shifted = x << shift
        return (shifted >> shift == x).select(shifted, (x >> 31) ^ INT32[1])

    def multiply_high(self, x: Value, multiplier: Value) -> Value:
        """`(x * multiplier + 2**30) >> 31`, for a multiplier that is not negative."""
        return ((x.to(I64) * multiplier.to(I64) + 2**30) >> 31).to(I32)

    def shift_right_rounding(self, x: Value, shift: Value) -> Value:
        """`x / 2**shift` to the nearest integer, ties up, for `x < 2**31 - 1`. Adding half first could overflow."""
        last = shift.min(1)
        return ((x >> (shift - last)) + last) >> last

    def round_to_integer(self, x: Value) -> Value:
        """The nearest integer to `x < 2**31`, ties to even. Past `PAST_ANY_CODE`, any past it on the same side."""
        magic = 3 * 2**22  # floats this large have no fraction, so adding it rounds
        moved = x.clip(-PAST_ANY_CODE, PAST_ANY_CODE) + magic
        return moved.view(I32) - x.code.value(magic, x.type).view(I32)

    def narrow_to_bytes(self, vectors: Sequence[Value], zero_point: Value) -> Value:
        """Up to four vectors plus an int16 scalar, saturated to int8 and joined."""
        halves = concatenate(vectors).clip(-(2**15), 2**15 - 1).to(I16)
        return halves.intrinsic("sadd.sat", zero_point).clip(-128, 127).to(I8)

    def pause(self, code: Function) -> None:
        """Tells the core that this is a spin loop."""


def quads(lines: Sequence[Value]) -> list[Value]:
    """Four vectors of bytes, with one byte of each to a lane. No byte leaves its sixteen, which x86 does faster."""
    upper, lower = interleave(lines[:2], span=16), interleave(lines[2:], span=16)
    pairs = [_as_int16(halves) for halves in zip(upper, lower, strict=True)]
    return [quad.view(I8) for pair in pairs for quad in interleave(pair, span=8)]


def _as_int16(vectors: Sequence[Value]) -> list[Value]:
    return [vector.view(I16) for vector in vectors]


def _split_bytes(vector: Value, signed: bool) -> tuple[Value, Value]:
    """The even bytes and the odd ones, each widened to int16 where they lie."""
    pairs = vector.view(I16)
    return ((pairs << 8) >> 8, pairs >> 8) if signed else (pairs & 0xFF, pairs.shift_in_zeros(8))
