"""Prepared filters: as a product whose rows are gathered from the image, or depthwise."""

from __future__ import annotations

import numpy as np

from lowp._cpu import jit, threads
from lowp._cpu.call import Call, Fields, aligned_empty, decline, make_call
from lowp._cpu.codegen.depthwise import depthwise
from lowp._cpu.codegen.pack import packers
from lowp._cpu.codegen.patches import patch_reader
from lowp._cpu.epilogue import Epilogue
from lowp._cpu.isa import Isa
from lowp._cpu.layout import Layout, Walk, walk
from lowp._cpu.plan import MAX_SLICE_DEPTH
from lowp._cpu.plan_depthwise import bundle_pixels, plan_depthwise, suits_depthwise
from lowp._cpu.product import Operands, Product, is_wide
from lowp._cpu.schedule import parts
from lowp._cpu.weights import PackedWeights, WeightTerms, flip_shift
from lowp._spec.checks import INT16, Integers
from lowp._spec.problem import Problem, Weights
from lowp._spec.window import Window


def _window_fields(window: Window, problem: Problem, x: Layout, out: Layout, longest_run: int) -> Fields:
    image_stride, line_stride, pixel_stride, _ = x.strides
    fields = Fields(height=x.shape[1], width=x.shape[2], out_height=out.shape[1], out_width=out.shape[2])
    fields.set(image_stride=image_stride, line_stride=line_stride, pixel_stride=pixel_stride)
    fields.set(window_height=window.size[0], stride_down=window.stride[0], dilation_down=window.dilation[0])
    fields.set(window_width=window.size[1], stride_across=window.stride[1], dilation_across=window.dilation[1])
    fields.set(pad_top=window.padding_for(0, x.shape[1])[0], pad_left=window.padding_for(1, x.shape[2])[0])
    fields.point("padding", np.full(longest_run, problem.a_zero_point.low & 0xFF, np.uint8))
    return fields


class Filters:
    """Filters (out_channels, height, width, channels), ready for any image."""

    def __init__(self, isa: Isa, w: np.ndarray, weights: Weights, window: Window, groups: int) -> None:
        self._isa, self._window, self._groups, self._shape = isa, window, groups, w.shape
        k, n = weights.shape
        self._packed = PackedWeights(isa, w.reshape(groups, n // groups, k).transpose(0, 2, 1))
        self._terms = WeightTerms(weights, n, flip_shift(w.dtype, False))
        self._depthwise: _DepthwiseFilters | None = None
        if w.shape[3] == 1 and n >= groups > 1 and k <= MAX_SLICE_DEPTH and suits_depthwise(isa, window, n):
            centred = w.reshape(n, k).T.astype(np.int64) - weights.zero_point.values
            if INT16[0] <= centred.min() <= centred.max() <= INT16[1]:
                self._depthwise = _DepthwiseFilters(isa, centred, weights.bias, window)

    @property
    def nbytes(self) -> int:
        return (
            self._packed.fields.nbytes + self._terms.fields.nbytes + (self._depthwise.nbytes if self._depthwise else 0)
        )

    def unpack(self) -> np.ndarray:
        return self._packed.unpack().transpose(0, 2, 1).reshape(self._shape)

    def call(self, problem: Problem, epilogue: Epilogue, x: Layout, out: Layout) -> Call:
        """`problem` is one group's product, with a row for each output pixel."""
        if self._depthwise and not is_wide(problem):
            return self._depthwise.call(problem, epilogue, x, out)
        pixels = walk(out.shape[:3], {"out": out.row_strides})
        if pixels.axes:  # a product's rows are evenly spaced
            return decline
        window, channels, (k, n) = self._window, self._shape[3], (problem.sizes.k, problem.sizes.n)
        group_axis = {
            "length": self._groups,
            "a": channels * x.column_stride,
            "b": self._packed.group_stride,
            "out": n * out.column_stride,
            "b_zero": n * self._terms.fields.values.get("b_zero_step", 0),
            "first_column": n,
        }
        matrix = walk(x.shape[:3], {"a": x.row_strides})
        reader = None
        if not (window.size == (1, 1) and window.stride == (1, 1) and x.shape[:3] == out.shape[:3] and not matrix.axes):
            reader = _window_fields(window, problem, x, out, min(k, MAX_SLICE_DEPTH))
            side_by_side = (x.column_stride, x.strides[2], window.dilation[1]) == (1, channels, 1)
            reader.set(channels=channels, window_rows_are_runs=side_by_side and k <= MAX_SLICE_DEPTH)
            reader.set(read_rows=jit.load(patch_reader, self._isa)["read_rows"])
        path = Walk(pixels.m, {"a": matrix.row_steps["a"], "out": pixels.row_steps["out"]}, [group_axis])
        product = Product(self._isa, problem, Operands(x, None, out), self._terms, path)
        return product.call(out, [x], epilogue, self._packed, reader)


class _DepthwiseFilters:
    def __init__(self, isa: Isa, centred: np.ndarray, bias: Integers | None, window: Window) -> None:
        """`centred` is (taps, out_channels), with the weights' zero point already taken off."""
        self._isa, self._window = isa, window
        (taps, n), width = centred.shape, isa.vector_bytes
        self._group = group = 4 if isa.dots_bytes and -128 <= centred.min() <= centred.max() <= 127 else 2
        self._steps = parts(taps, group)
        self._channels = (np.arange(0, bundle_pixels(isa, n) * n, width)[:, None] + isa.quad_order()).ravel() % n
        grouped = np.pad(centred, [(0, -taps % group), (0, 0)])[:, self._channels].reshape(
            self._steps, group, -1, width
        )
        self._weights = aligned_empty(grouped.size, np.int8 if group == 4 else np.int16)
        self._weights[:] = grouped.transpose(
            (2, 0, 3, 1) if group == 4 or isa.pairs_interleave else (2, 0, 1, 3)
        ).ravel()
        self._sums, self._bias = centred.sum(axis=0), bias.values if bias else 0
        self.nbytes = self._weights.nbytes + self._sums.nbytes + self._channels.nbytes

    def call(self, problem: Problem, epilogue: Epilogue, x: Layout, out: Layout) -> Call:
        isa, window = self._isa, self._window
        shift = flip_shift(x.dtype, self._group == 2 or isa.a_is_unsigned)
        schedule = plan_depthwise(isa, window, out.shape, self._steps, threads.available())
        fields = _window_fields(window, problem, x, out, schedule.fields["block_columns"])
        fields.include(Epilogue(epilogue.stage, self._channels).fields)
        fields.point("packed_b", self._weights)
        start = self._bias - (problem.a_zero_point.low + shift) * self._sums
        fields.columns("bias", start[self._channels].astype(np.int32), np.int32)  # may wrap, like the sums it starts
        if problem.row_scale is not None:
            fields.point("row_scale", problem.row_scale)
        pixels, phases = np.divmod(np.arange(window.size[1], dtype=np.int64) * window.dilation[1], window.stride[1])
        fields.point(
            "tap_offsets", phases * schedule.fields["phase_stride"] + pixels * schedule.fields["staged_stride"]
        )
        fields.set(a_flip=shift & 0x80, a_depth_stride=x.column_stride, channel_multiplier=out.shape[3] // x.shape[3])
        fields.set(out_image_stride=out.strides[0], out_line_stride=out.strides[1], out_row_stride=out.strides[2])
        fields.set(out_column_stride=out.column_stride, copy=jit.load(packers, isa)["copy"])
        return make_call(jit.load(depthwise, isa, epilogue.kind, self._group)["task"], schedule, fields, out, [x])
