"""A product as wgpu dispatches: one for each block that fits the device's limits."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lowp._spec.stages import FixedPoint, IntegerScale
from lowp.gpu._device import UNIT, DeviceBuffer, buffer_size
from lowp.gpu._plan import BoxedProduct, DeviceProgram, FloatProblem, flip_of
from lowp.gpu._tiles import Tile, Tiled, choose_tile
from lowp.gpu._views import BATCH, BoxBlock, K, M, N, StridedView, ceil_div, dense_view, result_blocks, round_up
from lowp.gpu._wgpu.blocks import TOTAL_BYTES, choose_steps, count_dispatches
from lowp.gpu._wgpu.kernels import Corrections
from lowp.gpu._wgpu.source import Shader, finish_shader, product_shader

if TYPE_CHECKING:
    from lowp.gpu._wgpu.device import WgpuDevice

# Multiplies in one dispatch, since drivers reset a GPU that is busy for seconds. Guesses, for a fraction of a second.
_MAX_WORK_DISCRETE = 2**37
_MAX_WORK = 2**31

# The places of a run's buffers in its list. The tables of the blocks follow them.
_A, _B, _C, _OUT, _TOTALS, _TABLES = range(6)
_NO_OVERFLOW = np.zeros(4, np.uint8)


class BufferWindow(NamedTuple):
    """The bytes of one of a run's buffers that a dispatch sees, and the WGSL `View`s that find its elements there."""

    place: int
    offset: int
    size: int
    views: bytes


class ShaderDispatch:
    """All of a dispatch but its buffers. The device remembers bind groups by this object's identity."""

    def __init__(
        self, shader: Shader, uniform: DeviceBuffer, windows: Sequence[BufferWindow], grid: Sequence[int], work: int
    ):
        self.shader = shader
        self.uniform = uniform
        self.windows = windows
        self.grid = grid
        self.work = work  # in multiplies


def arrange(b: np.ndarray) -> np.ndarray:
    """Rows of steps, padded to whole quads. For 8 bits, each word holds four neighbouring rows of one column."""
    k, n = b.shape
    step = 1 if b.dtype.kind == "f" else 4
    padded = np.zeros((round_up(k, step), round_up(n, 4)), b.dtype)
    padded[:k, :n] = b
    return padded.reshape(len(padded) // step, step, padded.shape[1]).swapaxes(1, 2)


def _arithmetic(product: BoxedProduct) -> tuple[tuple[str, ...], bytes]:
    """The files in shaders/ that do the product's arithmetic, and the fields of their `Options` after the views."""
    problem = product.problem
    if isinstance(problem, FloatProblem):
        return ("floats", problem.dtype.name), struct.pack("=2f", problem.alpha, problem.beta)
    stage = problem.output
    file = "accumulator"
    rounding = 0
    code_limits = (0, 0)
    if isinstance(stage, FixedPoint | IntegerScale):
        file = "fixed_point" if isinstance(stage, FixedPoint) else "integer_scale"
        rounding, code_limits = stage._roundings.index(stage.rounding), stage._code_limits
    a_flip = flip_of(product.a.dtype)
    b_flip = 0 if product.prepared else flip_of(product.b.dtype)
    width, is_signed = 8 * stage.dtype.itemsize, stage.dtype.kind == "i"
    return ("wide", "integers", file), struct.pack("=5I2i", a_flip, b_flip, width, is_signed, rounding, *code_limits)


def _pack_view(view: StridedView, start: int, block: BoxBlock) -> bytes:
    # A stride that the block never takes may not fit 32 bits.
    reaches = view.reaches(block.extent)
    strides = [view.strides[axis] if reaches[axis] else 0 for axis in (BATCH, M, K, N)]
    return struct.pack("=5I12x", *strides, start)


class WgpuProgram(DeviceProgram):
    def __init__(self, device: WgpuDevice, product: BoxedProduct) -> None:
        box, floats = product.box, not product.table
        self._device = device
        self._product = product
        self._step = 1 if floats else 4  # values in one step of the depth
        self._tile = self._choose_tile()

        self._views = dict(product.views)
        if product.prepared:
            strides = (*[0] * (len(box) - 2), ceil_div(box[N], 4), 1)
            self._views["b"] = StridedView(4 * self._step * product.b.dtype.itemsize, strides, grain=(self._step, 4))
        if not floats:
            shape = (box[N],) if product.prepared else ()
            self._views["column_sums"] = dense_view(4, shape, len(box) - 3, constant_along=K)
        a, b, out, *others = self._views.values()
        max_work = _MAX_WORK_DISCRETE if device.adapter.kind == "discrete" else _MAX_WORK
        self._steps = choose_steps(box, [[a], [b], [out], others], self._tile, device.limits, max_work)
        self._split_depth = self._steps[K] < box[K]

        self._out_size = buffer_size(product.nbytes)
        self._totals_size = buffer_size(self._steps[BATCH] * self._steps[M] * self._steps[N] * TOTAL_BYTES)
        self._overflow_message = product.overflow_message
        self._loaded: tuple[list[ShaderDispatch], list[DeviceBuffer]] | None = None
        tile = self._tile
        super().__init__(device, product, tile.name, (tile.rows, tile.columns), count_dispatches(box, self._steps))

    def _choose_tile(self) -> Tile:
        box = self._product.box
        tile = choose_tile(self._device.capacity, math.prod(box[:M]), *box[M:], floats=not self._product.table)
        if self._device.adapter.kind == "software" and isinstance(tile, Tiled):
            return tile._replace(unrolled=False)  # Mesa takes seconds to compile the whole loop
        return tile

    def run(self, a: DeviceBuffer, b: DeviceBuffer, c: DeviceBuffer | None) -> DeviceBuffer:
        device = self._device
        if self._loaded is None:
            self._loaded = self._load()
        dispatches, tables = self._loaded
        out = device.empty(self._out_size)
        totals = device.empty(self._totals_size) if self._split_depth else out
        if self._overflow_message:
            for table in tables:
                device.write(table, _NO_OVERFLOW)
        buffers = [a, b, c or a, out, totals, *tables]  # every binding needs a buffer, so a stands in for no c
        for dispatch in dispatches:
            device.dispatch(dispatch, buffers)
        if self._overflow_message and any(device.read(table, 4).any() for table in tables):
            raise OverflowError(self._overflow_message)
        return out

    def _table(self) -> tuple[dict[str, np.ndarray], Corrections]:
        """The small arrays of an 8-bit product, and which sums the kernel must work out for itself."""
        product = self._product
        if not product.table:
            return {}, Corrections()
        table = dict(product.table)
        table["a_zero_point"] = table["a_zero_point"] - flip_of(product.a.dtype)
        # A layer's column sums are those of the whole depth, so they are of no use to a part of it.
        known = None if self._split_depth else product.column_sums
        table["column_sums"] = np.zeros(product.box[N], np.int32) if known is None else known.astype(np.int32)
        return table, Corrections(
            row_sums=bool(table["b_zero_point"].any()), column_sums=known is None and bool(table["a_zero_point"].any())
        )

    def _load(self) -> tuple[list[ShaderDispatch], list[DeviceBuffer]]:
        product = self._product
        box = self._product.box
        steps = self._steps
        tile = self._tile
        files, scalars = _arithmetic(product)
        table, corrections = self._table()
        aligned = math.gcd(box[K], steps[K]) % (4 * self._step) == 0 and math.gcd(box[N], steps[N]) % 4 == 0
        width = 8 * product.dtype.itemsize
        shader = product_shader(
            tile,
            files,
            corrections,
            prepared=product.prepared,
            aligned=aligned,
            partial=self._split_depth,
            quad_width=width if aligned and width < 64 and not self._split_depth else None,
        )
        dispatches: list[ShaderDispatch] = []
        tables: list[DeviceBuffer] = []

        def add(shader: Shader, block: BoxBlock, windows: Sequence[BufferWindow]) -> None:
            batch, rows, depth, columns = block.extent[BATCH:]
            uniform = struct.pack("=4I", block.corner[K] == 0, rows, depth, columns)
            uniform += b"".join(window.views for window in windows) + scalars
            grid = ceil_div(columns, tile.columns), ceil_div(rows, tile.rows), batch
            held = self._device.holding(np.frombuffer(uniform, np.uint8))
            dispatches.append(ShaderDispatch(shader, held, windows, grid, math.prod(block.extent)))

        def operands(block: BoxBlock) -> list[BufferWindow]:
            return [self._window(_A, "a", block), self._window(_B, "b", block)]

        for block in result_blocks(box, steps):
            result = self._window(_OUT, "out", block)
            table_or_c = self._upload_table(table, block, tables) if table else self._window(_C, "c", block)
            if self._split_depth:
                totals = self._totals(block)
                for part in block.depth_slices(steps[K]):
                    add(shader, part, [*operands(part), totals, table_or_c])
                add(finish_shader(tile, files), block, [totals, totals, result, table_or_c])
            else:
                add(shader, block, [*operands(block), result, table_or_c])
        return dispatches, tables

    def _window(self, place: int, name: str, block: BoxBlock) -> BufferWindow:
        view = self._views[name]
        if name in ("a", "b") and not block.extent[K]:  # nothing is read, and the buffer holds nothing
            return BufferWindow(place, 0, UNIT, _pack_view(view, 0, block))
        first = view.start(block.corner) * view.itemsize
        offset = first - first % self._device.limits.binding_alignment
        end = round_up(first + view.span(block.extent) * view.itemsize, UNIT)
        return BufferWindow(place, offset, end - offset, _pack_view(view, (first - offset) // view.itemsize, block))

    def _upload_table(self, table: dict[str, np.ndarray], block: BoxBlock, tables: list[DeviceBuffer]) -> BufferWindow:
        """Adds a block's WGSL `Table` to `tables`: the overflow flag, then the block's part of each small array."""
        parts = [np.zeros(1, np.int32)]
        views = b""
        start = 0
        for name, values in table.items():
            view = self._views[name]
            parts.append(values.reshape(-1)[view.start(block.corner) :][: view.span(block.extent)])
            views += _pack_view(view, start, block)
            start += len(parts[-1])
        tables.append(self._device.holding(np.concatenate(parts, dtype=np.int32)))
        return BufferWindow(_TABLES + len(tables) - 1, 0, tables[-1].size, views)

    def _totals(self, block: BoxBlock) -> BufferWindow:
        shape = (block.extent[BATCH], block.extent[M], block.extent[N])
        view = dense_view(TOTAL_BYTES, shape, len(block.extent) - 3, constant_along=K)
        return BufferWindow(_TOTALS, 0, self._totals_size, _pack_view(view, 0, block))
