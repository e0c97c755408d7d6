"""Depthwise filters in the order that vectors read them, and their dispatch."""

from __future__ import annotations

import numpy as np

from lowp._cpu import memory
from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.records import WORD
from lowp._cpu.ops.columnwise import PackedColumnwise
from lowp._cpu.ops.depthwise import driver, plan
from lowp._cpu.ops.epilogue import flip_shift, matrix, pack_stage
from lowp._cpu.ops.lines import LineCopier
from lowp._cpu.ops.windows import Slide
from lowp._cpu.program import Array, Code, Constant, Dispatch, Machine, Scratch
from lowp._cpu.sizes import parts, round_up
from lowp._spec.stages import Stage
from lowp._spec.window import Window


def choose_group(isa: Isa, weight_range: tuple[int, int], needs_int16: bool) -> int:
    """How many taps go to each multiply, for centred weights in this range."""
    low, high = weight_range
    if needs_int16:
        return 1
    weights_fit_int8 = low >= -128 and high <= 127
    return 4 if isa.dots_bytes and weights_fit_int8 else 2


def copy_shift(isa: Isa, group: int, dtype: np.dtype) -> int:
    """What copying an image's values into the ring adds to them."""
    return 0 if group == 1 else flip_shift(dtype, group == 2 or isa.a_is_unsigned)


class DepthwiseFilters:
    """`centred` is (taps, out_channels), with the weights' zero point already taken off."""

    def __init__(self, isa: Isa, group: int, centred: np.ndarray, starts: np.ndarray, stage: Stage, wide: bool) -> None:
        self._isa, self._group = isa, group
        taps, n = centred.shape
        width = isa.vector_bytes
        self._steps = parts(taps, group)
        firsts = np.arange(0, plan.bundle_pixels(isa, n) * n, width)
        channels = (firsts[:, None] + driver.lane_order(isa, group)).ravel() % n
        grouped = np.zeros((self._steps * group, len(channels)), np.int16)
        grouped[:taps] = centred[:, channels]
        order = (2, 0, 3, 1) if group == 4 or isa.pairs_interleave else (2, 0, 1, 3)
        self._weights = memory.empty(grouped.size, np.int8 if group == 4 else np.int16)
        self._weights[:] = grouped.reshape(self._steps, group, -1, width).transpose(order).ravel()
        self._epilogue = PackedColumnwise.of(pack_stage(stage, channels), wide, starts[channels])

    @property
    def nbytes(self) -> int:
        return self._weights.nbytes + self._epilogue.nbytes

    def _ring(
        self, window: Window, blocks: plan.DepthwiseBlocks, bundle: int, widens: bool, overrun: int
    ) -> driver.Ring:
        isa = self._isa
        phases, extra = plan.phases(window)
        channels = blocks.channels
        phase_stride = (blocks.pixels + extra) * channels
        # Widening writes up to a vector past a line's end, which must not reach the next line.
        line_stride = round_up(phases * phase_stride, isa.vector_bytes) + widens * isa.vector_bytes
        pixels, tap_phases = np.divmod(np.arange(window.size[1], dtype=np.int64) * window.dilation[1], window.stride[1])
        return driver.Ring(
            data=Scratch((window.extent(0, 1) * line_stride + overrun) * driver.element_bytes(self._group)),
            line_stride=line_stride,
            phases=phases,
            phase_stride=phase_stride,
            pixel_stride=channels,
            extra_pixels=extra,
            bundle_stride=bundle * channels,
            taps=Constant(np.stack([tap_phases, pixels], axis=1)),
        )

    def lower(self, machine: Machine, window: Window, x: Array, zero: int, out: Array) -> Dispatch:
        isa = self._isa
        kind = self._epilogue.stage.kind
        _, height, width, n = out.layout.shape
        blocks = plan.plan(isa, window, out.layout.shape, self._group, machine.threads)
        bundle = plan.bundle_pixels(isa, n)
        # A line's last tile may run this many elements past the line's end.
        overrun = driver.tile_bundles(isa) * bundle * blocks.channels + isa.vector_bytes
        size, shift = driver.element_bytes(self._group), copy_shift(isa, self._group, x.layout.dtype)
        phase_elements = (blocks.pixels + plan.phases(window)[1]) * blocks.channels
        job = driver.DepthwiseJob(
            source=LineCopier.of(isa, x, size, shift, zero, phase_elements, multiplier=n // x.layout.shape[3]),
            down=Slide.of(window, 0, x.layout),
            across=Slide.of(window, 1, x.layout),
            n=n,
            channels=driver.Split(count=parts(n, blocks.channels), extent=blocks.channels),
            pixels=driver.Split(count=parts(width, blocks.pixels), extent=blocks.pixels),
            lines=driver.Split(count=parts(height, blocks.lines), extent=blocks.lines),
            steps=self._steps,
            weights=Constant(self._weights),
            epilogue=self._epilogue.record(),
            ring=self._ring(window, blocks, bundle, size > x.layout.dtype.itemsize, overrun),
            taps=Scratch(WORD * self._group * self._steps),
            results=Scratch(kind.result_bytes * (blocks.pixels * blocks.channels + overrun)),
            out=matrix(isa, out.start, out.layout.strides[2], out.layout.column_stride),
            out_image_stride=out.layout.strides[0],
            out_line_stride=out.layout.strides[1],
        )
        code = Code(driver.depthwise, isa, (kind, self._group, self._epilogue.wide))
        return Dispatch(code, driver.DepthwiseTask, job, blocks.tasks, blocks.threads, blocks.cycles)
