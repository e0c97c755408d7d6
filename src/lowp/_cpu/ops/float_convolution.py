"""Float32 convolution. Each result is one chain of multiply-adds in the order of its filter, whatever the tiling.

A task first fills a table with the address of the pixel under each tap of each of its windows. Padding is the address
of a pixel of zeros, so no image is copied, and one tile serves every stride and dilation.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lowp import _store
from lowp._cpu import memory
from lowp._cpu.isa.base import Isa
from lowp._cpu.layout import walk
from lowp._cpu.llvm.ir import F32, I32, I64, PTR, Module, Value, Variable
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.ops.blocks import Axis, Blocks, Cut, Grid, Held, Position, split
from lowp._cpu.ops.windows import Slide
from lowp._cpu.program import Array, Code, Constant, Dispatch, Machine, Scratch, Task
from lowp._cpu.sizes import even_part, parts, round_up
from lowp._spec.window import Window

_TILE_ROWS = 6
_ADDRESSES_AT_ONCE = 8  # no fewer than a tile's rows
# Guesses. A slice of a panel should stay in the level 1 cache, and a block's pixels and results in level 2.
_SLICE_BYTES = 32 << 10
_LEAST_ROWS, _MOST_ROWS = 24, 120
_MOST_COLUMNS = 512
_MOST_ADDRESSES = 2**14
_TILES_TO_FETCH = 8  # this many tiles share out the prefetching of the next slice's weights


class FloatVariant(NamedTuple):
    is_depthwise: bool  # each result reads only the channel of its own number
    is_fused: bool  # whether a product is added before it is rounded


class FloatPanel(Signature):
    """Some taps and channels of a block's windows, times a few vectors of columns."""

    table: Pointer
    table_stride: Integer
    taps: Integer
    first_channel: Integer  # in bytes
    end_channel: Integer  # in bytes
    weights: Pointer
    bias: Pointer
    bounds: Pointer
    out: Pointer
    out_stride: Integer
    rows: Integer
    columns: Integer
    resumes: Integer  # whether the chains start from what `out` holds
    finishes: Integer  # whether they end here, with the bias and the bounds


class FloatConvolutionJob(Record):
    grid: Grid  # a row is an output pixel. If there are groups, each has whole panels of columns.
    x: Pointer
    image_stride: Integer
    line_stride: Integer
    pixel_stride: Integer
    down: Slide
    across: Slide
    zeros: Pointer
    table: Pointer
    table_stride: Integer  # from tap to tap
    held: Held
    channels: Integer  # that one result reads under a tap
    n: Integer  # results of one group
    panel_columns: Integer
    group_panels: Integer
    group_stride: Integer  # within a pixel of x
    panel_stride: Integer  # within a pixel of x; 0 unless it is depthwise
    slice_taps: Integer
    slice_channels: Integer
    weights: Pointer
    bias: Pointer
    bounds: Pointer
    out: Pointer
    out_stride: Integer
    full_panel: FloatPanel
    last_panel: FloatPanel


class FloatConvolutionTask(Task):
    job: FloatConvolutionJob


def float_panel(module: Module, isa: Isa, arithmetic: FloatVariant, vectors: int, is_ragged: bool) -> None:
    panel = FloatPanel.define(module)
    code = panel.code
    vector = F32 * isa.lanes
    columns = range(vectors)
    last_lanes = code.constant(I32, range(isa.lanes)) < (panel.columns - (vectors - 1) * isa.lanes).to(I32)

    def load(start: Value, column: int) -> Value:
        place = start + column * vector.size
        return place.load_lanes(vector, last_lanes) if is_ragged and column == vectors - 1 else place.load(vector)

    def store(start: Value, column: int, value: Value) -> None:
        place = start + column * vector.size
        return place.store_where(value, last_lanes) if is_ragged and column == vectors - 1 else place.store(value)

    def add_product(total: Variable, x: Value, w: Value) -> None:
        total.set(isa.fma(x, w, total.get()) if arithmetic.is_fused else x * w + total)

    # The next slice's weights are prefetched, a little at each step.
    next_slice = panel.weights + panel.taps * (panel.end_channel - panel.first_channel) * (vectors * isa.lanes)
    ahead = code.variable(next_slice)
    with code.loop(0, panel.rows, _TILE_ROWS) as top:
        sums = [[code.variable(0, vector) for _ in columns] for _ in range(_TILE_ROWS)]
        with code.when(panel.resumes != 0):
            for row, totals in enumerate(sums):
                for column in columns:
                    totals[column].set(load(panel.out + (top + row).min(panel.rows - 1) * panel.out_stride, column))
        weights = code.variable(panel.weights)

        def next_weights(weights: Variable = weights) -> list[Value]:
            loaded = [(weights + column * vector.size).load(vector) for column in columns]
            weights.set(weights + vectors * vector.size)
            return loaded

        with code.loop(0, panel.taps) as tap:
            addresses = panel.table + tap * panel.table_stride + WORD * top
            pixels = [(addresses + WORD * row).load(PTR) for row in range(_TILE_ROWS)]
            if arithmetic.is_depthwise:
                w = next_weights()
                for pixel, totals in zip(pixels, sums, strict=True):
                    for column in columns:
                        add_product(totals[column], load(pixel + panel.first_channel, column), w[column])
            else:
                with code.loop(panel.first_channel, panel.end_channel, F32.size) as channel:
                    w, offset = next_weights(), channel.opaque()
                    ahead.prefetch(level=2)
                    ahead.set(ahead + vectors * vector.size // _TILES_TO_FETCH)
                    for pixel, totals in zip(pixels, sums, strict=True):
                        x = (pixel + offset).load(F32).splat(isa.lanes)
                        for column in columns:
                            add_product(totals[column], x, w[column])
        with code.when(panel.finishes != 0):
            low, high = ((panel.bounds + F32.size * side).load(F32).splat(isa.lanes) for side in (0, 1))
            for column in columns:
                bias = (panel.bias + column * vector.size).load(vector)
                for totals in sums:
                    totals[column].set((totals[column] + bias).clip(low, high))
        for row, totals in enumerate(sums):
            with code.when(top + row < panel.rows):
                for column in columns:
                    store(panel.out + (top + row) * panel.out_stride, column, totals[column].get())


def _fill_table(job: FloatConvolutionJob, first: Value, rows: Value) -> None:
    """Writes the addresses for `rows` output pixels from `first` on, a line of them at a time.

    A store may run past its line, into entries that the next line writes or that pad the last tile.
    """
    code = first.code
    down = job.down
    across = job.across
    done = code.variable(0)
    steps = code.constant(I64, range(_ADDRESSES_AT_ONCE)) * across.stride
    zeros = job.zeros.to(I64).splat(_ADDRESSES_AT_ONCE)
    with code.repeat() as stop_if:
        stop_if(done >= rows)
        line, pixel = (first + done) // across.outputs, (first + done) % across.outputs
        count = (across.outputs - pixel).min(rows - done)
        image, top = job.x.to(I64) + line // down.outputs * job.image_stride, down.origin(line % down.outputs)
        with code.loop(0, down.taps) as row, code.loop(0, across.taps) as column:
            y, left = top + row * down.dilation, across.origin(pixel) + column * across.dilation
            width = ((y >= 0) & (y < down.length)).select(across.length, 0)
            entries = job.table + (row * across.taps + column) * job.table_stride + WORD * done
            with code.loop(0, count, _ADDRESSES_AT_ONCE) as index:
                x = left + index * across.stride
                addresses = (image + y * job.line_stride + x * job.pixel_stride) + steps * job.pixel_stride
                (entries + WORD * index).store(((steps + x >= 0) & (steps + x < width)).select(addresses, zeros))
            (entries + WORD * count).store(zeros)
        done.set(done + count)


def float_convolution(module: Module, isa: Isa) -> None:
    task = FloatConvolutionTask.define(module)
    code, job = task.code, task.job
    at, taps = Position(job.grid, Axis, task.index), job.down.taps * job.across.taps
    with code.when(job.held.key != at.row):
        job.held.key = at.row
        _fill_table(job, at.row, at.rows)
    with code.loop(at.column // job.panel_columns, (at.column + at.columns).parts(job.panel_columns)) as number:
        group, place = number // job.group_panels, number % job.group_panels
        left = place * job.panel_columns
        columns = (job.n - left).min(job.panel_columns)
        padded_left = group * job.n.round_up(isa.lanes) + left
        weights = job.weights + F32.size * padded_left * taps * job.channels
        start = group * job.group_stride + place * job.panel_stride
        panel = FloatPanel.at((place == job.group_panels - 1).select(job.last_panel.pointer, job.full_panel.pointer))
        with code.loop(0, taps, job.slice_taps) as tap, code.loop(0, job.channels, job.slice_channels) as channel:
            end_tap, end_channel = (tap + job.slice_taps).min(taps), (channel + job.slice_channels).min(job.channels)
            panel(
                table=job.table + tap * job.table_stride,
                table_stride=job.table_stride,
                taps=end_tap - tap,
                first_channel=start + F32.size * channel,
                end_channel=start + F32.size * end_channel,
                weights=weights + F32.size * (tap * job.channels + channel) * columns.round_up(isa.lanes),
                bias=job.bias + F32.size * padded_left,
                bounds=job.bounds,
                out=job.out + at.row * job.out_stride + F32.size * (group * job.n + left),
                out_stride=job.out_stride,
                rows=at.rows,
                columns=columns,
                resumes=(tap + channel > 0).to(I64, signed=False),
                finishes=((end_tap == taps) & (end_channel == job.channels)).to(I64, signed=False),
            )


def _in_panels(matrices: np.ndarray, lanes: int, panel_columns: int) -> np.ndarray:
    """(groups, n, depth) as each group's panels, end to end. A panel is (depth, columns), padded to whole vectors."""
    groups, n, depth = matrices.shape
    packed = memory.empty(groups * round_up(n, lanes) * depth, np.float32).reshape(groups, -1)
    packed[:] = 0
    for left in range(0, n, panel_columns):
        part = matrices[:, left : left + panel_columns].swapaxes(1, 2)
        room = packed[:, left * depth : (left + panel_columns) * depth].reshape(groups, depth, -1)
        room[..., : part.shape[2]] = part
    return packed


class FloatFilters:
    """`w` is (out_channels, height, width, channels of a group). Those of equal `form` differ only in `constants`."""

    def __init__(
        self, isa: Isa, w: np.ndarray, groups: int, bias: np.ndarray, bounds: tuple[float, float], is_fused: bool
    ) -> None:
        self._isa, self._channels = isa, w.shape[3]
        self._arithmetic = FloatVariant(w.shape[3] == 1 and len(w) == groups > 1, is_fused)
        self._groups = 1 if self._arithmetic.is_depthwise else groups
        self._n = len(w) // self._groups
        self._panel_columns = (isa.registers - 2) // (_TILE_ROWS + 1) * isa.lanes

        def packed(values: np.ndarray) -> np.ndarray:
            return _in_panels(values.reshape(self._groups, self._n, -1), isa.lanes, self._panel_columns)

        weights = _store.shared(lambda: packed(w), "float panels", isa.lanes, self._panel_columns, groups, w)
        arrays = weights, packed(bias), np.array(bounds, np.float32), np.zeros(groups * self._channels, np.float32)
        self.constants = [Constant(array) for array in arrays]
        self.form = FloatFilters, w.shape, groups, is_fused

    def _panel(self, columns: int) -> Code:
        lanes = self._isa.lanes
        return Code(float_panel, self._isa, (self._arithmetic, parts(columns, lanes), columns % lanes != 0))

    def _blocks(self, machine: Machine, pixels: int, taps: int) -> Blocks:
        panels = self._groups * parts(self._n, self._panel_columns)
        pixel_cycles = taps * self._channels * parts(min(self._n, self._panel_columns), self._isa.lanes)  # in a panel
        cycles = pixels * panels * pixel_cycles
        rows = Cut(pixels, min(_MOST_ROWS, _MOST_ADDRESSES // taps), _TILE_ROWS, least=_LEAST_ROWS)
        width = self._n if self._groups == 1 else panels * self._panel_columns
        columns = Cut(width, _MOST_COLUMNS, self._panel_columns)
        by_columns = pixels < self._n  # so that each thread reads only a part of the larger operand
        return split(cycles, machine.threads, 1, rows, columns, by_columns=by_columns)

    def lower(self, window: Window, machine: Machine, x: Array, out: Array) -> list[Dispatch]:
        """The channels of both arrays must be contiguous, and the pixels of `out` evenly spaced."""
        if not out.layout.nbytes:
            return []
        pixels, taps = walk(out.layout.shape[:3], {"out": out.layout.row_strides}), math.prod(window.size)
        assert not pixels.axes
        blocks = self._blocks(machine, pixels.m, taps)
        table_stride = WORD * (blocks.rows + _ADDRESSES_AT_ONCE)
        slice_depth = _SLICE_BYTES // (F32.size * min(self._n, self._panel_columns))
        weights, bias, bounds, zeros = self.constants
        job = FloatConvolutionJob(
            grid=blocks.grid(Axis, []),
            x=x.start,
            image_stride=x.layout.strides[0],
            line_stride=x.layout.strides[1],
            pixel_stride=x.layout.strides[2],
            down=Slide.of(window, 0, x.layout),
            across=Slide.of(window, 1, x.layout),
            zeros=zeros,
            table=Scratch(taps * table_stride),
            table_stride=table_stride,
            held=Held(key=-1),
            channels=self._channels,
            n=self._n,
            panel_columns=self._panel_columns,
            group_panels=parts(self._n, self._panel_columns),
            group_stride=F32.size * self._channels,
            panel_stride=F32.size * self._panel_columns if self._arithmetic.is_depthwise else 0,
            slice_taps=even_part(taps, slice_depth // self._channels),
            slice_channels=even_part(self._channels, slice_depth),
            weights=weights,
            bias=bias,
            bounds=bounds,
            out=out.start,
            out_stride=pixels.row_strides["out"],
            full_panel=self._panel(self._panel_columns) if self._n > self._panel_columns else None,
            last_panel=self._panel((self._n - 1) % self._panel_columns + 1),
        )
        code = Code(float_convolution, self._isa)
        dispatch = Dispatch(code, FloatConvolutionTask, job, blocks.tasks, blocks.threads, blocks.cycles)
        return [dispatch._replace(blocks=blocks) if self._groups == 1 else dispatch]
