"""Direct convolution: tiles read their windows from a padded copy of a *band* of the image, so none is gathered.

A product copies each value once for each tap, which is most of its time when there are few output channels. Here a
table gives each output pixel's place in the band, and another gives each step's offset from that place. A row of the
window is one run of values, padded with zero weights to whole steps.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lowp._cpu.kernels.copy import Matrix
from lowp._cpu.kernels.registers import RegisterTile
from lowp._cpu.layout import walk
from lowp._cpu.llvm.ir import I32, I64, Module, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops.blocks import CYCLES_PER_TASK, Axis, Blocks, Cut, Grid, Held, Position, sharing_of_two, split
from lowp._cpu.ops.columnwise import Columnwise, ColumnwiseCode, PackedColumnwise, Places
from lowp._cpu.ops.epilogue import matrix
from lowp._cpu.ops.lines import LineCopier
from lowp._cpu.ops.product.plan import MAX_SLICE_DEPTH
from lowp._cpu.ops.product.weights import PackedWeights
from lowp._cpu.ops.stage import StageKind
from lowp._cpu.ops.windows import Slide
from lowp._cpu.program import Array, Code, Constant, Dispatch, Machine, Scratch, Task, Worker
from lowp._cpu.sizes import even_part, parts, round_up
from lowp._spec.symbols import is_one, larger, smaller, where
from lowp._spec.window import Window

# Tuned on Zen 5. A band stays in the level 1 cache, unless a larger one saves reading larger weights again.
_LEAST_BAND_BYTES = 24 << 10
_MOST_BAND_BYTES = 256 << 10
_MOST_BLOCK_PIXELS = 4096
_RESULTS_PER_CYCLE = 4
_BYTES_COPIED_PER_CYCLE = 24
_CYCLES_PER_LINE = 60
_TASKS_IF_TALL = 4

_TALL = 4  # a result with this many times more pixels than channels is tall
_WINDOWS_IN_NARROW_BAND = 4  # a band that is part of a line has room for at least this many


class DirectAxis(Axis):
    image: Integer
    line: Integer
    group: Integer
    out: Integer


class DirectTiles(Record):
    band: Pointer
    places: Pointer  # int32: where each output pixel's window starts in the band
    step_offsets: Pointer  # int32: where each step of the depth is, from the start of a window
    depth: Integer  # in bytes
    epilogue: Columnwise
    out: Matrix
    spare: Pointer  # for a tile's results that cannot go straight to `out`


class DirectPanel(Signature):
    tiles: DirectTiles
    worker: Worker
    panel: Pointer
    out: Pointer
    rows: Integer
    column: Integer
    columns: Integer


class Direct(Record):
    grid: Grid
    source: LineCopier
    down: Slide
    across: Slide
    channels: Integer  # in a group
    block_pixels: Integer
    block_width: Integer
    run_taps: Integer  # how many taps of a window's row adjoin in the band
    run_bytes: Integer
    line_stride: Integer  # of the band
    held: Held
    weights: Pointer
    group_stride: Integer
    strip_stride: Integer
    tiles: DirectTiles
    full_panel: DirectPanel
    last_panel: DirectPanel


class DirectTask(Task):
    job: Direct


def direct_panel(module: Module, micro: RegisterTile, kind: StageKind, wide: bool, strips: int) -> None:
    """Multiplies all of a block's pixels by one panel that is `strips` wide, and stores their results."""
    function = DirectPanel.define(module)
    code = function.code
    tiles = function.tiles
    row = code.variable(0)
    epilogue = ColumnwiseCode(micro.isa, kind, wide, tiles.epilogue, strips * micro.strip_columns // micro.lanes)

    def a_at(k: Value) -> Value:
        return tiles.band + (tiles.step_offsets + k // (micro.depth_step // I32.size)).load(I32).to(I64)

    # Tall tiles run until half of one or less is left, and short tiles take the rest.
    tall = micro.height(strips)
    fetcher = micro.next_panel_fetcher(function.panel, tiles.depth, function.rows, strips)
    for height, most_left, prefetch in (tall, tall // 2, fetcher), (parts(tall, 3), 0, None):
        with code.repeat() as stop_if:
            stop_if(function.rows - row <= most_left)
            places = [(tiles.places + I32.size * (row + index)).load(I32).to(I64) for index in range(height)]
            sums = micro.start_sums([epilogue.first_sums(function.column)] * height)
            rows = micro.accumulate(sums, places, a_at, function.panel, tiles.depth, strips, prefetch)
            target = Places(function.out + row * tiles.out.row_stride, tiles.spare)
            epilogue.store(rows, function.column, (function.rows - row, function.columns), tiles.out, target)
            row.set(row + height)
    epilogue.report(function.worker)


def _fill_tables(job: Direct, micro: RegisterTile) -> None:
    """Writes `places` and `step_offsets`, which are the same for every block, so each thread does it once."""
    code = job.pointer.code
    tiles = job.tiles
    down = job.down
    across = job.across
    pixel_bytes, entry = job.channels * micro.value_bytes, code.variable(tiles.places)

    def append(value: Value) -> None:
        entry.store(value.to(I32))
        entry.set(entry + I32.size)

    with code.loop(0, job.block_pixels // job.block_width) as line, code.loop(0, job.block_width) as pixel:
        append(line * down.stride * job.line_stride + pixel * across.stride * pixel_bytes)
    for _ in range(micro.height(1)):  # for the rows of a tile that are past the block's end
        append(code.value(0))
    entry.set(tiles.step_offsets)
    with code.loop(0, down.taps) as row, code.loop(0, across.taps, job.run_taps) as column:
        run = row * down.dilation * job.line_stride + column * across.dilation * pixel_bytes
        with code.loop(0, job.run_bytes, micro.depth_step) as offset:
            append(run + offset)


def direct_driver(module: Module, micro: RegisterTile) -> None:
    """A task copies its band, then runs each panel on it. Its block is whole lines, or part of one line."""
    task = DirectTask.define(module)
    code = task.code
    job = task.job
    out = job.tiles.out
    down = job.down
    across = job.across
    at = Position(job.grid, DirectAxis, task.index)
    group, key = at.offsets["group"], at.matrix * job.grid.m + at.row
    with code.when(job.held.key < 0):  # this thread's first task
        _fill_tables(job, micro)
    with code.when(job.held.key != key):
        job.held.key = key
        top, left = down.origin(at.offsets["line"] + at.row // across.outputs), across.origin(at.row % across.outputs)
        pixels = across.extent(at.rows.min(across.outputs))
        with code.loop(0, down.extent(at.rows.parts(across.outputs))) as line:
            job.source.copy(
                lines=job.source.lines,
                target=job.tiles.band + line * job.line_stride,
                target_stride=job.channels,
                image=at.offsets["image"],
                y=top + line,
                x=left,
                x_stride=1,
                pixels=pixels,
                channel=group * job.channels,
                channels=job.channels,
            )
    with code.loop(at.column, at.column + at.columns, micro.tile_columns) as column:
        is_last = column + micro.tile_columns >= job.grid.n
        DirectPanel.at(is_last.select(job.last_panel.pointer, job.full_panel.pointer))(
            tiles=job.tiles,
            worker=task.worker,
            panel=job.weights + group * job.group_stride + column // micro.strip_columns * job.strip_stride,
            out=out.data + at.offsets["out"] + at.row * out.row_stride + column * out.column_stride,
            rows=at.rows,
            column=group * job.grid.n + column,
            columns=(job.grid.n - column).min(micro.tile_columns),
        )


class DirectForm(NamedTuple):
    """Filters as this operator holds them. One of its groups may be several of the user's."""

    micro: RegisterTile
    window: Window  # with no padding, which does not change the filters
    groups: int
    channels: int  # that a group takes in
    n: int  # the channels that it gives out
    merged: int  # how many of the user's groups it is

    @classmethod
    def of(cls, micro: RegisterTile, window: Window, groups: int, channels: int, n: int) -> DirectForm:
        """Groups too small to fill a strip are merged, with zero weights between them."""
        most = max((micro.most_columns or micro.strip_columns) // max(n, 1), 1)
        merged = max(count for count in range(1, most + 1) if groups % count == 0)
        return cls(micro, window._replace(padding=None), groups // merged, channels * merged, n * merged, merged)

    @property
    def run_taps(self) -> int:
        """How many taps adjoin in the band: a whole row of the window, unless it is dilated."""
        return self.window.size[1] if self.window.dilation[1] == 1 else 1

    @property
    def run_bytes(self) -> int:
        return round_up(self.run_taps * self.channels * self.micro.value_bytes, self.micro.depth_step)

    @property
    def depth(self) -> int:
        """The bytes that one window's runs take."""
        return math.prod(self.window.size) // self.run_taps * self.run_bytes

    def band_bytes(self, lines: int, pixels: int) -> int:
        """The size of the band that so many lines of so many output pixels read."""
        return self.window.extent(0, lines) * self.line_bytes(pixels)

    def line_bytes(self, pixels: int) -> int:
        return self.window.extent(1, pixels) * self.channels * self.micro.value_bytes

    @property
    def is_possible(self) -> bool:
        is_thin_enough = self.n <= (self.micro.most_columns or self.n)
        return is_thin_enough and 0 < self.depth <= MAX_SLICE_DEPTH and self.band_bytes(1, 1) <= _MOST_BAND_BYTES

    def cycles(self, out_shape: tuple[int, ...]) -> int:
        images, height, width, _ = out_shape
        columns = round_up(self.n, self.micro.strip_columns)
        products = self.depth // self.micro.value_bytes * columns
        pixels = height * width
        computing = pixels * products // self.micro.products_per_cycle + pixels * columns // _RESULTS_PER_CYCLE
        copying = self.band_bytes(height, width) // _BYTES_COPIED_PER_CYCLE
        copying += self.window.extent(0, height) * _CYCLES_PER_LINE
        return images * self.groups * (computing + copying)

    def matrices(self, centred: np.ndarray) -> np.ndarray:
        """Bytes (groups, depth, n), from centred filters (out_channels, height, width, channels)."""
        dtype, runs = np.dtype(f"i{self.micro.value_bytes}"), self.depth // self.run_bytes
        padded = np.zeros(
            (self.groups, self.merged, self.n // self.merged, runs, self.run_bytes // dtype.itemsize), dtype
        )
        taps = padded[..., : self.run_taps * self.channels].reshape(*padded.shape[:4], self.run_taps, self.merged, -1)
        for part in range(self.merged):
            own = taps[:, part, :, :, :, part]
            own[...] = centred.reshape(self.groups, self.merged, *own.shape[1:])[:, part]
        return padded.reshape(self.groups, self.n, -1).view(np.int8).transpose(0, 2, 1)

    def centred(self, matrices: np.ndarray) -> np.ndarray:
        """The reverse of `matrices`, for bytes that were not merged."""
        runs = matrices.transpose(0, 2, 1).reshape(self.groups * self.n, -1, self.run_bytes)
        return runs[..., : self.run_taps * self.channels].reshape(len(runs), *self.window.size, self.channels)


def _most_outputs(window: Window, axis: int, pixels: int, limit: int) -> int:
    """How many neighbouring outputs, from 1 to `limit`, span no more than these `pixels`."""
    return larger(smaller((pixels - window.extent(axis, 1)) // window.stride[axis] + 1, limit), 1)


def _takes_whole_lines(form: DirectForm, width: int) -> bool:
    return bool((width > 0) & (width <= _MOST_BLOCK_PIXELS) & (form.band_bytes(1, width) <= _MOST_BAND_BYTES))


def _plan(form: DirectForm, machine: Machine, out_shape: tuple[int, ...], whole_lines: bool) -> Blocks:
    images, height, width, _ = out_shape
    micro = form.micro
    cycles = form.cycles(out_shape)
    if whole_lines:
        room = smaller(larger(form.depth * form.n, _LEAST_BAND_BYTES, 2 * form.band_bytes(1, width)), _MOST_BAND_BYTES)
        limit = smaller(height, _MOST_BLOCK_PIXELS // width)
        lines = _most_outputs(form.window, 0, room // form.line_bytes(width), limit)
        matrices = images * form.groups
        m = height * width
        most_rows = lines * width
        unit = width
    else:
        room = min(max(_LEAST_BAND_BYTES, _WINDOWS_IN_NARROW_BAND * form.band_bytes(1, 1)), _MOST_BAND_BYTES)
        column_bytes = form.window.extent(0, 1) * form.channels * micro.value_bytes
        most_rows = _most_outputs(form.window, 1, room // column_bytes, _MOST_BLOCK_PIXELS)
        matrices = images * height * form.groups
        m = width
        unit = 1
    sharing = sharing_of_two(cycles, machine.threads, matrices)
    by_columns = (m < form.n) & (parts(form.n, micro.tile_columns) % sharing == 0)
    tasks = where((sharing > 1) & (m > _TALL * form.n), _TASKS_IF_TALL, 2)
    column_products = even_part(m, most_rows, unit) * form.depth
    most_columns = CYCLES_PER_TASK * micro.products_per_cycle // column_products
    cuts = Cut(m, most_rows, unit), Cut(form.n, most_columns, micro.tile_columns)
    blocks = split(
        cycles, machine.threads, matrices, *cuts, by_columns=by_columns, least_tasks=tasks, polls_enough=True
    )
    return blocks._replace(columns_outer=by_columns)


def lower(
    form: DirectForm,
    machine: Machine,
    window: Window,
    weights: PackedWeights,
    epilogue: PackedColumnwise,
    x: Array,
    shift: int,
    zero: int,
    out: Array,
) -> Dispatch:
    """`shift` is what the copy adds to bytes, and `zero` is what padded pixels hold before that."""
    micro = form.micro
    images, height, width, _ = out.layout.shape
    pixels = walk((height, width), {"out": out.layout.row_strides[1:]})
    whole_lines = not pixels.axes and _takes_whole_lines(form, width)
    blocks = _plan(form, machine, out.layout.shape, whole_lines)
    image_stride, line_stride, pixel_stride, _ = out.layout.strides
    axes = [
        {"length": form.groups, "group": 1, "out": form.n * out.layout.column_stride},
        *([] if whole_lines else [{"length": height, "line": 1, "out": line_stride}]),
        {"length": images, "image": 1, "out": image_stride},
    ]

    block_width = width if whole_lines else blocks.rows
    band_stride, tall = form.line_bytes(block_width), micro.height(1)

    def panel(columns: int) -> Code:
        return Code(direct_panel, micro, (epilogue.stage.kind, epilogue.wide, parts(columns, micro.strip_columns)))

    out_row_stride = pixels.row_strides["out"] if whole_lines else pixel_stride
    tiles = DirectTiles(
        band=Scratch(form.band_bytes(blocks.rows // block_width, block_width) + micro.isa.vector_bytes),
        places=Scratch(I32.size * (blocks.rows + tall)),
        step_offsets=Scratch(I32.size * form.depth // micro.depth_step),
        depth=form.depth,
        epilogue=epilogue.record(),
        out=matrix(micro.isa, out.start, out_row_stride, out.layout.column_stride),
        spare=Scratch(tall * micro.tile_columns * epilogue.stage.kind.result_bytes),
    )
    job = Direct(
        grid=blocks.grid(DirectAxis, [axis for axis in axes if not is_one(axis["length"])]),
        source=LineCopier.of(micro.isa, x, micro.value_bytes, shift, zero, band_stride // micro.value_bytes),
        down=Slide.of(window, 0, x.layout),
        across=Slide.of(window, 1, x.layout),
        channels=form.channels,
        block_pixels=blocks.rows,
        block_width=block_width,
        run_taps=form.run_taps,
        run_bytes=form.run_bytes,
        line_stride=band_stride,
        held=Held(key=-1),
        weights=Constant(weights.data),
        group_stride=weights.shape.group_stride,
        strip_stride=weights.shape.strip_stride,
        tiles=tiles,
        full_panel=panel(micro.tile_columns) if form.n > micro.tile_columns else None,
        last_panel=panel((form.n - 1) % micro.tile_columns + 1),
    )
    return Dispatch(Code(direct_driver, micro), DirectTask, job, blocks.tasks, blocks.threads, blocks.cycles)
