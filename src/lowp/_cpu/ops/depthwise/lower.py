"""Depthwise filters in the order that vectors read them, and their dispatch."""

from __future__ import annotations

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.records import WORD
from lowp._cpu.ops import parcels
from lowp._cpu.ops.depthwise import driver, plan
from lowp._cpu.ops.epilogue import flip_shift, matrix, pack_stage
from lowp._cpu.ops.windows import Images, Slide
from lowp._cpu.program import Array, Code, Constant, Dispatch, Machine, Scratch
from lowp._cpu.runtime import memory
from lowp._cpu.sizes import parts, round_up
from lowp._spec.checks import INT16, INT32, limits
from lowp._spec.stages import Stage
from lowp._spec.window import Window


def choose_group(isa: Isa, centred: np.ndarray, needs_int16: bool) -> int | None:
    """How many taps go to each multiply, or None if raw sums may not fit 32 bits. `centred` is (taps, channels)."""
    low, high, largest_value = centred.min(), centred.max(), 2**15 if needs_int16 else 255
    if low < INT16[0] or high > INT16[1] or np.abs(centred).sum(axis=0).max() * largest_value > INT32[1]:
        return None
    return 1 if needs_int16 else 4 if isa.dots_bytes and low >= -128 and high <= 127 else 2


class DepthwiseFilters:
    """For images of one dtype. `centred` is (taps, out_channels), with the weights' zero point already taken off."""

    def __init__(
        self,
        isa: Isa,
        group: int,
        centred: np.ndarray,
        bias: np.ndarray | int,
        stage: Stage,
        dtype: np.dtype,
        zero: int,
    ) -> None:
        self._isa, self._group = isa, group
        (taps, n), width = centred.shape, isa.vector_bytes
        self._steps = parts(taps, group)
        firsts = np.arange(0, plan.bundle_pixels(isa, n) * n, width)
        channels = (firsts[:, None] + driver.lane_order(isa, group)).ravel() % n
        grouped = np.zeros((self._steps * group, len(channels)), np.int16)
        grouped[:taps] = centred[:, channels]
        order = (2, 0, 3, 1) if group == 4 or isa.pairs_interleave else (2, 0, 1, 3)
        self._weights = memory.empty(grouped.size, np.int8 if group == 4 else np.int16)
        self._weights[:] = grouped.reshape(self._steps, group, -1, width).transpose(order).ravel()
        self._stage = pack_stage(stage, channels)

        self._shift = 0 if dtype.itemsize > 1 else flip_shift(dtype, group < 4 or isa.a_is_unsigned)
        in_ring = zero if group == 1 else zero + self._shift
        self._padding = in_ring & 0xFFFF if group == 1 else (in_ring & 0xFF) * 0x101
        extremes = [centred * (value - zero) for value in limits(dtype)]
        low = int((np.minimum(*extremes).clip(max=0).sum(axis=0) + bias).min())  # a padded tap adds 0
        high = int((np.maximum(*extremes).clip(min=0).sum(axis=0) + bias).max())
        lowest, highest = stage._sum_limits
        self._wide = low < max(lowest, INT32[0]) or high > min(highest, INT32[1])
        start_dtype = np.int32 if not self._wide else np.float64 if driver.adds_as_float(self._stage.kind) else np.int64
        starts = (bias - in_ring * centred.sum(axis=0))[channels].astype(start_dtype)  # int32 may wrap, like the sums
        self._starts = parcels.pack(driver.Starts, values=parcels.PerColumn(starts, start_dtype))

    @property
    def nbytes(self) -> int:
        return self._weights.nbytes + self._starts.nbytes + self._stage.parcel.nbytes

    def _ring(self, window: Window, blocks: plan.Plan, bundle: int, widens: bool, overrun: int) -> driver.Ring:
        isa, (phases, extra), channels = self._isa, plan.phases(window), blocks.channels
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
            tap_offsets=Constant(tap_phases * phase_stride + pixels * channels),
            bytes_to_widen=Scratch(phase_stride + isa.vector_bytes) if widens else None,
        )

    def lower(self, machine: Machine, window: Window, x: Array, out: Array) -> Dispatch:
        isa, kind, (_, height, width, n) = self._isa, self._stage.kind, out.layout.shape
        blocks, bundle = (
            plan.plan(isa, window, out.layout.shape, self._group, machine.threads),
            plan.bundle_pixels(isa, n),
        )
        overrun = driver.tile_bundles(isa) * bundle * blocks.channels + isa.vector_bytes  # of a line's last tile
        job = driver.Depthwise(
            images=Images.of(isa, x),
            image_element_bytes=x.layout.dtype.itemsize,
            flip=self._shift & 0x80,
            shift=self._shift,
            padding=self._padding,
            down=Slide.of(window, 0, x.layout),
            across=Slide.of(window, 1, x.layout),
            n=n,
            channel_multiplier=n // x.layout.shape[3],
            channels=driver.Split(count=parts(n, blocks.channels), extent=blocks.channels),
            pixels=driver.Split(count=parts(width, blocks.pixels), extent=blocks.pixels),
            lines=driver.Split(count=parts(height, blocks.lines), extent=blocks.lines),
            steps=self._steps,
            weights=Constant(self._weights),
            starts=Constant(self._starts),
            stage=Constant(self._stage.parcel),
            ring=self._ring(window, blocks, bundle, self._group == x.layout.dtype.itemsize == 1, overrun),
            taps=Scratch(WORD * self._group * self._steps),
            results=Scratch(kind.result_bytes * (blocks.pixels * blocks.channels + overrun)),
            out=matrix(isa, out.start, out.layout.strides[2], out.layout.column_stride),
            out_image_stride=out.layout.strides[0],
            out_line_stride=out.layout.strides[1],
        )
        code = Code(driver.depthwise, isa, (kind, self._group, self._wide))
        return Dispatch(code, driver.DepthwiseTask, job, blocks.tasks, blocks.threads, blocks.cycles)
