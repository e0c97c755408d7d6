"""Block-scaled weights as plain arrays that mean the same on every CPU. docs/storage.md defines them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lowp._spec.checks import INT32, check_dtype, check_finite, check_integer, either

RUN = 32  # the values of x that share a step size, and the codes that are packed together
HALF_RUN, QUAD = RUN // 2, 4
LARGEST_X = 127
LEAST_PEAK = 2.0**-119  # a run of smaller values counts as zeros, since its step would be subnormal
TABLE_BITS = 4
SUPER_BLOCK = 256  # the depth that shares a scale, where each block has a small multiplier of it
# A code's bits are split among planes of these widths, lowest first, so that none straddles a byte.
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_CODE_RANGE = (-255, 255)
_SCALE_DTYPES = np.dtype(np.float16), np.dtype(np.float32)
_CHUNK_VALUES = 2**16  # a guess: temporaries of this size stay in the level 2 cache


class Field(NamedTuple):
    """Where some bits of four neighbouring codes lie: in each byte of one of their run's 32-bit words."""

    word: int
    shift: int
    width: int
    place: int  # of the lowest of these bits, within the code


def fields(bits: int, quad: int) -> Iterator[Field]:
    """The parts of the codes from `QUAD * quad` on, in a run."""
    place = 0
    for width in PLANES[bits]:
        yield Field(place + quad % width, quad // width * width, width, place)
        place += width


def pack_codes(stored: np.ndarray, bits: int) -> np.ndarray:
    """From uint8 (N, K), each below `2**bits`, to uint8 (N, runs, 4 * bits)."""
    (n, k), runs = stored.shape, -(-stored.shape[1] // RUN)
    whole = np.ascontiguousarray(np.pad(stored, [(0, 0), (0, -k % RUN)]) if k % RUN else stored)
    quads, words = whole.view("<u4").reshape(n, runs, RUN // QUAD), np.zeros((n, runs, bits), "<u4")
    for quad in range(RUN // QUAD):
        for word, shift, width, place in fields(bits, quad):
            words[..., word] |= (quads[..., quad] >> place & _in_each_byte(width)) << shift
    return words.view(np.uint8)


def unpack_codes(packed: np.ndarray) -> np.ndarray:
    """The inverse of `pack_codes`, with K in whole runs."""
    words = np.ascontiguousarray(packed).view("<u4")
    n, runs, bits = words.shape
    quads = np.zeros((n, runs, RUN // QUAD), "<u4")
    for quad in range(RUN // QUAD):
        for word, shift, width, place in fields(bits, quad):
            quads[..., quad] |= (words[..., word] >> shift & _in_each_byte(width)) << place
    return quads.view(np.uint8).reshape(n, runs * RUN)


def _in_each_byte(width: int) -> np.uint32:
    return np.uint32((2**width - 1) * 0x01010101)


def stored_bits(largest: int) -> int:
    return min(bits for bits in PLANES if largest < 2**bits)


def column_chunks(k: int, n: int) -> Iterator[slice]:
    """A few columns at a time, so that no temporary is the size of the layer."""
    count = max(_CHUNK_VALUES // max(k, 1), 1)
    return (slice(first, first + count) for first in range(0, n, count))


def check_block_size(block_size: Any) -> int:
    size = check_integer("block_size", block_size, (HALF_RUN, INT32[1]))
    if size % HALF_RUN:
        raise ValueError(f"block_size must be a multiple of {HALF_RUN}, such as {RUN}, not {size}")
    return size


class BlockArrays(NamedTuple):
    """The weights `scale * code + offset`, column by column. A code is `lowest` plus what is stored, or its entry.

    With multipliers, `scale` and `offset` are for each `SUPER_BLOCK`, and a block's own is that times its multiplier.
    """

    codes: np.ndarray  # as `pack_codes` gives them
    depth: int
    block_size: int
    lowest: int
    scale: np.ndarray  # float16 or float32, (N, blocks)
    offset: np.ndarray | None = None  # like `scale`
    table: np.ndarray | None = None  # uint8, (16,)
    scale_multiplier: np.ndarray | None = None  # int8, (N, blocks)
    offset_multiplier: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.depth, len(self.codes)

    @property
    def bits(self) -> int:
        return self.codes.shape[2] // QUAD

    @property
    def segment(self) -> int:
        """The depth of one integer sum: all of it has one scale, and one step of x."""
        return HALF_RUN if self.block_size % RUN else RUN

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self if isinstance(value, np.ndarray))

    def integers(self, columns: slice = slice(None)) -> np.ndarray:
        """The codes, as int16 (N, K in whole runs)."""
        stored = unpack_codes(self.codes[columns])
        return (stored if self.table is None else self.table[stored]).astype(np.int16) + np.int16(self.lowest)

    def terms(self, span: int, columns: slice = slice(None)) -> list[np.ndarray]:
        """The float32 scale, and any offset, of each `span` of those codes."""
        starts = np.minimum(np.arange(0, self.codes.shape[1] * RUN, span), self.depth - 1)
        return [
            values[columns].astype(np.float32)[:, starts // self.block_size]
            if multiplier is None
            else values[columns].astype(np.float32)[:, starts // SUPER_BLOCK]
            * multiplier[columns][:, starts // self.block_size]
            for values, multiplier in ((self.scale, self.scale_multiplier), (self.offset, self.offset_multiplier))
            if values is not None
        ]

    def checked(self) -> BlockArrays:
        """Itself, if these are parts that fit together. They may have come from a file."""
        depth, block_size = check_integer("depth", self.depth, (0, INT32[1])), check_block_size(self.block_size)
        _check_array("codes", self.codes, [np.dtype(np.uint8)])
        runs, widths = -(-depth // RUN), [QUAD * bits for bits in PLANES if self.table is None or bits == TABLE_BITS]
        if self.codes.shape[1:] not in [(runs, width) for width in widths]:
            raise ValueError(f"codes must have shape (N, {runs}, {either(widths)}), not {self.codes.shape}")
        if self.table is not None:
            _check_array("table", self.table, [np.dtype(np.uint8)], (2**TABLE_BITS,))
        blocks = shape = len(self.codes), -(-depth // block_size)
        if self.scale_multiplier is not None:
            if block_size > RUN:
                raise ValueError(f"block_size must be {HALF_RUN} or {RUN} with multipliers, not {block_size}")
            shape = len(self.codes), -(-depth // SUPER_BLOCK)
            _check_array("scale_multiplier", self.scale_multiplier, [np.dtype(np.int8)], blocks)
        if self.scale_multiplier is not None and self.offset is not None:
            _check_array("offset_multiplier", self.offset_multiplier, [np.dtype(np.int8)], blocks)
        elif self.offset_multiplier is not None:
            raise ValueError("offset_multiplier needs both an offset and a scale_multiplier")
        _check_array("scale", self.scale, _SCALE_DTYPES, shape)
        check_finite("scale", self.scale)
        if self.offset is not None:
            _check_array("offset", self.offset, [self.scale.dtype], shape)
            check_finite("offset", self.offset)
        lowest = check_integer("lowest", self.lowest, _CODE_RANGE)
        return self._replace(depth=depth, block_size=block_size, lowest=lowest)


def _check_array(name: str, value: Any, dtypes: Any, shape: tuple[int, ...] | None = None) -> None:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be an array, not a {type(value).__name__}")
    check_dtype(name, value.dtype, dtypes)
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {value.shape}")
