"""Proving that Winograd is exact for some filters, transforming them, and planning its blocks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowp._cpu.kernels.registers import RegisterTile
from lowp._cpu.llvm.ir import I16, I32
from lowp._cpu.llvm.records import WORD
from lowp._cpu.ops.blocks import CYCLES_PER_TASK, Axis, Blocks, Cut, Held, sharing_of_two, split
from lowp._cpu.ops.columnwise import PackedColumnwise
from lowp._cpu.ops.epilogue import SIGN_BIT, matrix
from lowp._cpu.ops.product.plan import MAX_SLICE_DEPTH
from lowp._cpu.ops.product.weights import PackedWeights
from lowp._cpu.ops.windows import Images, Slide
from lowp._cpu.ops.winograd import driver, transforms
from lowp._cpu.ops.winograd.transforms import OUTPUT_SIDE, POSITIONS
from lowp._cpu.program import Array, Code, Constant, Dispatch, Machine, Scratch
from lowp._cpu.sizes import CACHE_LINE, even_part, parts, round_up
from lowp._spec.checks import INT16, INT32
from lowp._spec.window import Window

MOST_PACKED_BYTES = 32 << 20
_MOST_SLICES = 8
_LARGEST_INPUT = 255  # inputs are made unsigned bytes
_IN_BOTH_HALVES = 0x10001  # multiplying an int16 by this fills 32 bits with two of it
_PANELS_THAT_BALANCE = 4  # for each thread; more than this are shared well enough even if they do not divide evenly

# Tuned on Zen 5.
_BLOCK_SHARE_OF_L2 = 2  # a block's scratch aims at the level 2 cache divided by this
_LEAST_BLOCK_PATCHES = 12
_MOST_BLOCK_PATCHES = 30
_PATCH_UNIT = 2
_CYCLES_PER_INPUT_VECTOR = 130
_CYCLES_PER_OUTPUT_VECTOR = 160
_CYCLES_PER_PATCH = 150


class WinogradForm(NamedTuple):
    """Filters as this operator holds them: `channels` in and `n` out, with the channels cut into `slices`."""

    micro: RegisterTile
    channels: int
    n: int
    slices: int = 1

    @property
    def slice_channels(self) -> int:
        return parts(self.channels, self.slices)

    @property
    def depth(self) -> int:
        """The bytes that one slice's channels take as int16, in whole steps."""
        return round_up(I16.size * self.slice_channels, self.micro.depth_step)

    @property
    def packed_bytes(self) -> int:
        return self.slices * POSITIONS * parts(self.n, self.micro.strip_columns) * self.micro.strip_bytes(self.depth)

    @property
    def is_possible(self) -> bool:
        last_slice = self.channels - (self.slices - 1) * self.slice_channels
        fills_a_vector = last_slice >= driver.channels_at_once(self.micro.isa)
        return fills_a_vector and self.slices * self.depth <= MAX_SLICE_DEPTH and self.packed_bytes <= MOST_PACKED_BYTES

    def cycles(self, out_shape: tuple[int, ...]) -> int:
        columns, isa = round_up(self.n, self.micro.strip_columns), self.micro.isa
        per_slice = POSITIONS * self.slice_channels * columns // self.micro.products_per_cycle
        per_slice += parts(self.slice_channels, driver.channels_at_once(isa)) * _CYCLES_PER_INPUT_VECTOR
        per_slice += columns // isa.lanes * _CYCLES_PER_OUTPUT_VECTOR
        return round_up(patch_count(out_shape), _PATCH_UNIT) * (self.slices * per_slice + _CYCLES_PER_PATCH)

    def matrices(self, centred: np.ndarray) -> np.ndarray | None:
        """Bytes (slices * positions, depth, n), or None if a transformed weight does not fit int16."""
        surely_fits = max(-int(centred.min()), int(centred.max())) * transforms.WEIGHT_GROWTH <= INT16[1]
        taps = centred.transpose(2, 1, 0, 3).astype(np.int16 if surely_fits else np.int32, order="C")
        result = np.zeros((self.slices, POSITIONS, self.n, self.depth // I16.size), np.int16)
        rows = transforms.both_ways(transforms.of_weights, taps.__getitem__, len(taps))
        for position, values in enumerate(values for row in rows for values in row):
            if not surely_fits and not INT16[0] <= values.min() <= values.max() <= INT16[1]:
                return None
            for part in range(self.slices):
                own = values[:, part * self.slice_channels :][:, : self.slice_channels]
                result[part, position, :, : own.shape[1]] = own
        return result.reshape(-1, *result.shape[2:]).view(np.int8).transpose(0, 2, 1)


def patch_count(out_shape: tuple[int, ...]) -> int:
    return out_shape[0] * parts(out_shape[1], OUTPUT_SIDE) * parts(out_shape[2], OUTPUT_SIDE)


def suits(window: Window, groups: int) -> bool:
    return window.size == (3, 3) and window.stride == window.dilation == (1, 1) and groups == 1


def prove(form: WinogradForm, centred: np.ndarray, padding: int) -> WinogradForm | None:
    """`form` with the fewest slices whose sums fit, for inputs from 0 to 255 and `padding`; None if there is none."""
    low, high = min(padding, 0), max(padding, _LARGEST_INPUT)
    if max(-low, high) * transforms.INPUT_GROWTH > INT16[1]:
        return None
    taps = centred.reshape(form.n, -1, form.channels)
    positive, total = (x.sum(axis=1, dtype=np.int32) for x in (np.maximum(taps, 0), taps))
    for slices in range(1, _MOST_SLICES + 1):
        form = form._replace(slices=slices)
        if not form.is_possible:
            return None
        firsts = range(0, form.channels, form.slice_channels)
        above, below = (np.add.reduceat(x, firsts, axis=1, dtype=np.int64) for x in (positive, total - positive))
        least, most = (above * low + below * high).min(), (above * high + below * low).max()
        if transforms.LIMITS[0] <= least and most <= transforms.LIMITS[1]:
            assert slices * transforms.LIMITS[1] <= INT32[1]
            return form
    return None


def _plan(form: WinogradForm, machine: Machine, out_shape: tuple[int, ...], bytes_per_patch: int) -> Blocks:
    micro = form.micro
    patches = patch_count(out_shape)
    cycles = form.cycles(out_shape)
    sharing = sharing_of_two(cycles, machine.threads)
    cached = machine.l2_bytes // _BLOCK_SHARE_OF_L2 // bytes_per_patch
    most = min(max(cached, _LEAST_BLOCK_PATCHES), _MOST_BLOCK_PATCHES)
    # Every block reads all of its columns' weights, so threads split the columns rather than make blocks small.
    panels = parts(form.n, micro.tile_columns)
    has_few_patches = patches < sharing * _LEAST_BLOCK_PATCHES * 2
    panels_balance = (panels % sharing == 0) | (panels > _PANELS_THAT_BALANCE * sharing)
    by_columns = has_few_patches & panels_balance
    column_products = even_part(patches, most, _PATCH_UNIT) * POSITIONS * form.channels
    most_columns = CYCLES_PER_TASK * micro.products_per_cycle // column_products
    cuts = Cut(patches, most, _PATCH_UNIT, _LEAST_BLOCK_PATCHES), Cut(form.n, most_columns, micro.tile_columns)
    blocks = split(cycles, machine.threads, 1, *cuts, by_columns=by_columns, polls_enough=True)
    return blocks._replace(columns_outer=by_columns)


def _odd_lines(nbytes: int) -> int:
    """Rounds up to an odd number of cache lines, a stride that spreads rows over all cache sets."""
    return (parts(nbytes, CACHE_LINE) | 1) * CACHE_LINE


def lower(
    form: WinogradForm,
    machine: Machine,
    window: Window,
    weights: PackedWeights,
    epilogue: PackedColumnwise,
    x: Array,
    padding: int,
    out: Array,
) -> Dispatch:
    """`x` is bytes with adjoining channels. They are made unsigned, and `padding` is the zero point after that."""
    micro = form.micro
    isa = micro.isa
    kind = epilogue.stage.kind
    _, height, width, _ = out.layout.shape
    position_stride = round_up(form.depth, isa.vector_bytes)
    widest = min(round_up(form.n, micro.strip_columns), micro.tile_columns)  # of the panels, in columns
    inputs_stride = _odd_lines(form.slices * POSITIONS * position_stride)
    sums_stride = _odd_lines(form.slices * POSITIONS * I32.size * widest)
    blocks = _plan(form, machine, out.layout.shape, inputs_stride + sums_stride)
    rows = blocks.rows + 1  # a tile may be one taller than what is left
    patches = driver.Patches(
        images=Images.of(isa, x),
        down=Slide.of(window, 0, x.layout),
        across=Slide.of(window, 1, x.layout),
        patches_down=parts(height, OUTPUT_SIDE),
        patches_across=parts(width, OUTPUT_SIDE),
        channels=form.channels,
        slices=form.slices,
        slice_channels=form.slice_channels,
        zeros=Constant(np.zeros(form.channels, np.uint8)),
        flip=SIGN_BIT * _IN_BOTH_HALVES if x.layout.dtype.kind == "i" else 0,
        padding=(padding & 0xFFFF) * _IN_BOTH_HALVES,
        pixel_table=Scratch(WORD * driver.TABLE_ENTRIES),
        pattern_table=Scratch(I32.size * driver.TABLE_ENTRIES),
        inputs=Scratch(rows * inputs_stride),
        inputs_stride=inputs_stride,
        position_stride=position_stride,
    )
    panels = driver.WinogradPanels(
        patches=patches,
        depth=form.depth,
        weights_stride=weights.shape.group_stride,
        sums=Scratch(rows * sums_stride),
        sums_stride=sums_stride,
        outputs=Scratch(OUTPUT_SIDE**2 * I32.size * widest),
        epilogue=epilogue.record(),
        out=matrix(isa, out.start, out.layout.strides[2], out.layout.column_stride),
        out_image_stride=out.layout.strides[0],
        out_line_stride=out.layout.strides[1],
        spare=Scratch(OUTPUT_SIDE * widest * kind.result_bytes),
    )

    def panel_code(columns: int) -> driver.PanelFunctions:
        strips = parts(columns, micro.strip_columns)
        output = Code(driver.winograd_output, isa, (kind, epilogue.wide, strips * micro.strip_columns // isa.lanes))
        return driver.PanelFunctions(multiply=Code(driver.winograd_multiply, micro, (strips,)), output=output)

    job = driver.Winograd(
        grid=blocks.grid(Axis, []),
        held=Held(key=-1),
        weights=Constant(weights.data),
        strip_stride=weights.shape.strip_stride,
        panels=panels,
        full=panel_code(widest),
        last=panel_code((form.n - 1) % micro.tile_columns + 1),
    )
    return Dispatch(
        Code(driver.winograd_driver, micro), driver.WinogradTask, job, blocks.tasks, blocks.threads, blocks.cycles
    )
