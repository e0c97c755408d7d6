"""Winograd's records and generators. A task transforms its block of patches once, then takes each panel in turn:

inputs  [patch][slice][position][channel]  int16
sums    [patch][slice][position][column]   int32, of the one panel
"""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix
from lowp._cpu.kernels.registers import RegisterTile
from lowp._cpu.llvm.ir import I8, I16, I32, I64, PTR, Module, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.ops.blocks import Axis, Grid, Held, Position
from lowp._cpu.ops.columnwise import Columnwise, ColumnwiseCode, Places
from lowp._cpu.ops.stage import StageKind
from lowp._cpu.ops.windows import Images, Slide
from lowp._cpu.ops.winograd import transforms
from lowp._cpu.ops.winograd.transforms import OUTPUT_SIDE, POSITIONS, SIDE
from lowp._cpu.program import Task, Worker
from lowp._cpu.sizes import CACHE_LINE, parts

_TABLE_WIDTH = 8  # entries for each of a patch's lines: its six pixels, rounded up to a vector
TABLE_ENTRIES = SIDE * _TABLE_WIDTH
_PREFETCHES_PER_STEP = 2


def channels_at_once(isa: Isa) -> int:
    return isa.vector_bytes // I16.size


class Patches(Record):
    images: Images
    down: Slide
    across: Slide
    patches_down: Integer
    patches_across: Integer
    channels: Integer
    slices: Integer
    slice_channels: Integer
    zeros: Pointer  # a pixel of them, which is read in place of any that is outside the image
    # Each widened pixel is XORed with one of these two patterns. Each is an int16 written twice, to fill 32 bits.
    flip: Integer  # for a pixel inside the image: it makes the bytes unsigned
    padding: Integer  # for a pixel outside: it turns the zeros into the zero point
    pixel_table: Pointer  # the address of each of a patch's pixels
    pattern_table: Pointer  # and its pattern
    inputs: Pointer
    inputs_stride: Integer  # from patch to patch
    position_stride: Integer

    def corner(self, patch: Value) -> tuple[Value, Value, Value]:
        """The number of a patch's image, and the line and pixel of its first output."""
        line = patch // self.patches_across
        return (
            line // self.patches_down,
            line % self.patches_down * OUTPUT_SIDE,
            patch % self.patches_across * OUTPUT_SIDE,
        )


class WinogradPanels(Record):
    patches: Patches
    depth: Integer  # of a slice, in bytes
    weights_stride: Integer  # from position to position
    sums: Pointer
    sums_stride: Integer  # from patch to patch
    outputs: Pointer  # one patch's int32 sums
    epilogue: Columnwise
    out: Matrix  # a line's pixels by their channels
    out_image_stride: Integer
    out_line_stride: Integer
    spare: Pointer


class WinogradMultiply(Signature):
    job: WinogradPanels
    panel: Pointer
    next_panel: Pointer  # to prefetch
    patches: Integer


class WinogradOutput(Signature):
    job: WinogradPanels
    worker: Worker
    first_patch: Integer
    patches: Integer
    column: Integer
    columns: Integer


class PanelFunctions(Record):
    multiply: WinogradMultiply
    output: WinogradOutput


class Winograd(Record):
    grid: Grid
    held: Held
    weights: Pointer
    strip_stride: Integer
    panels: WinogradPanels
    full: PanelFunctions
    last: PanelFunctions


class WinogradTask(Task):
    job: Winograd


def _fill_tables(job: Patches, patch: Value) -> None:
    """For each of a patch's pixels: where its bytes are, and what to XOR them with once they are widened."""
    code = patch.code
    image, y, x = job.corner(patch)
    top, left = y - job.down.padding, x - job.across.padding
    columns = code.constant(I64, range(_TABLE_WIDTH)) + left
    column_inside, offsets = (columns >= 0) & (columns < job.across.length), columns * job.images.pixel_stride
    for line in range(SIDE):
        inside = column_inside & (top + line >= 0) & (top + line < job.down.length)
        pixels = offsets + job.images.pixel(image, top + line, code.value(0)).to(I64)
        (job.pixel_table + WORD * _TABLE_WIDTH * line).store(inside.select(pixels, job.zeros.to(I64)))
        patterns = inside.select(job.flip.to(I32).splat(_TABLE_WIDTH), job.padding.to(I32))
        (job.pattern_table + I32.size * _TABLE_WIDTH * line).store(patterns)


def _transform_patch(isa: Isa, job: Patches, target: Value) -> None:
    """Writes the transformed inputs of the patch that the tables describe."""
    code, width = target.code, channels_at_once(isa)
    with code.loop(0, job.slices) as part:
        first = part * job.slice_channels
        count = (job.channels - first).min(job.slice_channels)
        with code.loop(0, count, width) as next_channel:
            channel = next_channel.min(count - width)  # a ragged last vector overlaps the one before

            def pixel(entry: int) -> Value:
                values = ((job.pixel_table + WORD * entry).load(PTR) + (first + channel)).load(I8 * width)
                pattern = (job.pattern_table + I32.size * entry).load(I32)
                return (values.to(I16, signed=False).view(I32) ^ pattern).view(I16)

            def column(index: int) -> list[Value]:
                return [pixel(line * _TABLE_WIDTH + index) for line in range(SIDE)]

            place = target + part * POSITIONS * job.position_stride + I16.size * channel
            for row in transforms.both_ways(transforms.of_inputs, column, SIDE):
                for values in row:
                    place.store(values)
                    place = (place + job.position_stride).opaque()  # or LLVM works all 36 out first, and spills


def winograd_driver(module: Module, micro: RegisterTile) -> None:
    task = WinogradTask.define(module)
    code = task.code
    job = task.job
    patches = job.panels.patches
    at = Position(job.grid, Axis, task.index)
    with code.when(job.held.key != at.row), code.loop(0, at.rows) as index:
        _fill_tables(patches, at.row + index)
        _transform_patch(micro.isa, patches, patches.inputs + index * patches.inputs_stride)
    job.held.key = at.row

    def panel_at(column: Value) -> Value:
        return job.weights + column // micro.strip_columns * job.strip_stride

    with code.loop(at.column, at.column + at.columns, micro.tile_columns) as column:
        after = column + micro.tile_columns
        functions = PanelFunctions.at((after >= job.grid.n).select(job.last.pointer, job.full.pointer))
        next_panel = panel_at((after < at.column + at.columns).select(after, at.column))
        functions.multiply(job=job.panels, panel=panel_at(column), next_panel=next_panel, patches=at.rows)
        extent = {"patches": at.rows, "column": column, "columns": (job.grid.n - column).min(micro.tile_columns)}
        functions.output(job=job.panels, worker=task.worker, first_patch=at.row, **extent)


def tile_heights(micro: RegisterTile, strips: int) -> range:
    """Only every second height is compiled, so a block's last tile may be one row taller than what is left."""
    return range(micro.height(strips), 0, -2)


def winograd_multiply(module: Module, micro: RegisterTile, strips: int) -> None:
    """Each position is a product of its own. Its tiles share out the prefetching of the next one's weights."""
    function = WinogradMultiply.define(module)
    code = function.code
    job = function.job
    patches = job.patches
    isa = micro.isa
    row_bytes, heights = I32.size * strips * micro.strip_columns, tile_heights(micro, strips)
    positions, step_bytes = patches.slices * POSITIONS, micro.depth_step * strips * micro.strip_columns
    prefetch_stride = code.value(step_bytes).parts(function.patches.parts(heights[0]))
    with code.loop(0, positions) as position:
        panel = function.panel + position * job.weights_stride
        ahead = code.variable((position + 1 < positions).select(panel + job.weights_stride, function.next_panel))

        def prefetch() -> None:
            for line in range(min(_PREFETCHES_PER_STEP, parts(step_bytes, CACHE_LINE))):
                (ahead + CACHE_LINE * line).prefetch(level=2)
            ahead.set(ahead + prefetch_stride)

        row = code.variable(0)
        for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
            with code.repeat() as stop_if:
                stop_if(function.patches - row <= shorter)
                a = patches.inputs + row * patches.inputs_stride + position * patches.position_stride
                offsets = micro.row_offsets(patches.inputs_stride, height)
                zeros = micro.start_sums([[code.value(0, I32 * isa.lanes)] * (row_bytes // isa.vector_bytes)] * height)
                rows = micro.accumulate(zeros, offsets, a.__add__, panel, job.depth, strips, prefetch)
                for index, sums in enumerate(rows):
                    target = job.sums + (row + index) * job.sums_stride + position * row_bytes
                    for number, values in enumerate(sums):
                        (target + number * isa.vector_bytes).store(values)
                row.set(row + height)


def winograd_output(module: Module, isa: Isa, kind: StageKind, wide: bool, vectors: int) -> None:
    """Turns each patch's sums back into 4 x 4 pixels, adds up its slices, and stores the results."""
    function = WinogradOutput.define(module)
    code = function.code
    job = function.job
    patches = job.patches
    vector = I32 * isa.lanes
    row_bytes, epilogue = vectors * vector.size, ColumnwiseCode(isa, kind, wide, job.epilogue, vectors)
    starts = code.stack(row_bytes)
    for number, values in enumerate(epilogue.first_sums(function.column)):
        (starts + number * vector.size).store(values)

    def transform(sums: Value, outputs: Value, earlier: Value, earlier_stride: int) -> None:
        """Adds one slice's share to `earlier`, which is the start values or else the slices before it."""

        def column(index: int) -> list[Value]:
            return [(sums + (line * SIDE + index) * row_bytes).load(vector) for line in range(SIDE)]

        for line, row in enumerate(transforms.both_ways(transforms.of_sums, column, SIDE)):
            for pixel, scaled in enumerate(row, line * OUTPUT_SIDE):
                exact = (scaled * transforms.INVERSE_OF_9) >> transforms.SPARE_BITS
                (outputs + pixel * row_bytes).store(exact + (earlier + pixel * earlier_stride).load(vector))

    with code.loop(0, function.patches) as index:
        with code.loop(0, row_bytes, vector.size) as offset:
            sums, outputs = job.sums + index * job.sums_stride + offset, job.outputs + offset
            transform(sums, outputs, starts + offset, 0)
            with code.loop(1, patches.slices) as part:
                transform(sums + part * (POSITIONS * row_bytes), outputs, outputs, row_bytes)
        image, y, x = patches.corner(function.first_patch + index)
        corner = job.out.data + image * job.out_image_stride + x * job.out.row_stride
        corner += function.column * job.out.column_stride
        with code.loop(0, (patches.down.outputs - y).min(OUTPUT_SIDE)) as line:
            pixels = [job.outputs + (line * OUTPUT_SIDE + pixel) * row_bytes for pixel in range(OUTPUT_SIDE)]
            rows = [[(place + at).load(vector) for at in range(0, row_bytes, vector.size)] for place in pixels]
            places = Places(corner + (y + line) * job.out_line_stride, job.spare)
            epilogue.store(rows, function.column, (patches.across.outputs - x, function.columns), job.out, places)
    epilogue.report(function.worker)
