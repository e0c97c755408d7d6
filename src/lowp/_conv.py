"""`conv2d` and `prepare_conv2d`, on NHWC images."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._cpu import isa as isas
from lowp._cpu.call import Call, CallCache
from lowp._cpu.convolution import Filters
from lowp._cpu.epilogue import Epilogue
from lowp._cpu.layout import Layout
from lowp._cpu.product import result_layout
from lowp._prepared import Prepared
from lowp._spec.checks import INT16, Integers, as_array, check_integer, check_integers, check_out, limits
from lowp._spec.problem import (
    Problem,
    Sizes,
    Weights,
    along_columns,
    check_bias,
    check_depth,
    check_eight_bit,
    check_output,
    check_row_scale,
)
from lowp._spec.stages import RAW_SUMS, Accumulator, Stage
from lowp._spec.window import check_groups, check_window
from lowp._steps import requantize

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_BAND_SUMS = 1 << 17


class Conv2d(Prepared):
    """Packed filters with their geometry, zero points, bias and stage. Any number of threads may call it at once."""

    __slots__ = (
        "__weakref__",
        "_calls",
        "_channels",
        "_epilogue",
        "_filters",
        "_groups",
        "_kernel",
        "_weights",
        "_window",
        "_x_zero_point",
    )

    def __init__(
        self,
        w: ArrayLike,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
        x_zero_point: Any,
        w_zero_point: Any,
        bias: Any,
        output: Stage,
        kernel: str | None,
    ) -> None:
        filters = as_array("w", w)
        dtype = check_eight_bit("w", filters.dtype)
        self._window = check_window(filters.shape, stride, padding, dilation)
        n, k = len(filters), math.prod(filters.shape[1:])
        check_depth("w", k)
        self._groups = check_groups(groups, n)
        self._channels = filters.shape[3] * self._groups
        self._x_zero_point = check_integer("x_zero_point", x_zero_point, INT16)
        values, low, high = check_integers("w_zero_point", w_zero_point, INT16)
        zero_point = Integers(along_columns("w_zero_point", values, (), n), low, high)
        self._weights = Weights((k, n), dtype, zero_point, check_bias(bias, n))
        self._epilogue = Epilogue(check_output(output, n))
        if isinstance(getattr(output, "row_scale", None), np.ndarray):
            raise ValueError("output's row_scale must be a scalar in a convolution; scale the result by pixel instead")
        self._filters = Filters(isas.choose(kernel), filters, self._weights, self._window, self._groups)
        self._kernel, self._calls = kernel, CallCache()

    def __call__(self, x: ArrayLike, out: np.ndarray | None = None) -> np.ndarray:
        """The convolution of NHWC images `x`."""
        result = self._calls.latest(out, x)
        return self._check_and_run(as_array("x", x), out) if result is None else result

    def _check_and_run(self, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        if (result := self._calls.rerun(out, x)) is not None:
            return result
        problem = self._check(x)
        if out is not None:
            check_out(out, problem.sizes.shape, problem.output.dtype)
        low, high = limits(x.dtype)
        padded = any(any(self._window.padding_for(axis, x.shape[1 + axis])) for axis in (0, 1))
        if padded and 0 not in problem.sizes.shape and not low <= self._x_zero_point <= high:
            return self._run_with_wide_padding(x, problem, out)

        def build(target: np.ndarray | None) -> Call:
            return self._filters.call(problem, self._epilogue, Layout.of(x), result_layout(problem, target))

        return self._calls.run(build, out, x)

    def _check(self, x: np.ndarray) -> Problem:
        dtype = check_eight_bit("x", x.dtype)
        if x.ndim != 4 or x.shape[3] != self._channels:
            raise ValueError(
                f"x must be NHWC, (batch, height, width, {self._channels}), to match w and groups={self._groups}, "
                f"not of shape {x.shape}"
            )
        (k, n), stage, zero_point = self._weights.shape, self._epilogue.stage, self._x_zero_point
        pixels = len(x), *(self._window.outputs(axis, x.shape[1 + axis]) for axis in (0, 1))
        sizes = Sizes((self._groups,), math.prod(pixels), k, n // self._groups, (*pixels, n))
        a_zero_point = Integers(np.array(zero_point, np.int32), zero_point, zero_point)
        return Problem(sizes, dtype, a_zero_point, self._weights, stage, check_row_scale(None, stage, sizes))

    def _run_with_wide_padding(self, x: np.ndarray, problem: Problem, out: np.ndarray | None) -> np.ndarray:
        """No byte can hold this zero point, so pad with 0 and use conv(x - z) = conv(x) - z * conv(1), band by band."""
        window, arguments, result = self._window, self._arguments(), np.empty(problem.sizes.shape, problem.output.dtype)
        bias = arguments["bias"]
        arguments.update(x_zero_point=0, bias=None, output=Accumulator(np.int64), kernel=self._kernel)
        lines = max(_BAND_SUMS // math.prod(result.shape[2:]), 1)
        images = max(lines // result.shape[1], 1)
        for image, line in itertools.product(range(0, len(x), images), range(0, result.shape[1], lines)):
            band = result[image : image + images, line : line + lines]
            top, span = line * window.stride[0] - window.padding_for(0, x.shape[1])[0], window.extent(0, band.shape[1])
            pixels, above = x[image : image + images, max(top, 0) : max(top + span, 0)], min(max(-top, 0), span)
            arguments["padding"] = (above, span - above - pixels.shape[1]), window.padding_for(1, x.shape[2])
            plain = Conv2d(**arguments)
            sums = plain(pixels)
            sums -= self._x_zero_point * plain(np.broadcast_to(np.int8(1), pixels.shape))
            requantize(sums, problem.output, bias=bias, out=band)
        if out is None:
            return result
        out[...] = result
        return out

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds."""
        return self._filters.nbytes + self._epilogue.fields.nbytes

    def _arguments(self) -> dict[str, Any]:
        return {
            "w": self._filters.unpack(),
            "stride": self._window.stride,
            "padding": self._window.padding or "same",
            "dilation": self._window.dilation,
            "groups": self._groups,
            "x_zero_point": self._x_zero_point,
            "w_zero_point": self._weights.zero_point.values,
            "bias": self._weights.bias and self._weights.bias.values,
            "output": self._epilogue.stage,
        }

    def __repr__(self) -> str:
        (height, width), stage = self._window.size, type(self._epilogue.stage).__name__
        return f"<lowp conv2d: {height}x{width}, {self._channels} to {self._weights.shape[1]} channels, {stage}>"


def prepare_conv2d(
    w: ArrayLike,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    x_zero_point: ArrayLike = 0,
    w_zero_point: ArrayLike = 0,
    bias: ArrayLike | None = None,
    output: Stage = RAW_SUMS,
    kernel: str | None = None,
) -> Conv2d:
    """Packs filters once: `prepare_conv2d(w, ...)(x)` equals `conv2d(x, w, ...)`."""
    return Conv2d(w, stride, padding, dilation, groups, x_zero_point, w_zero_point, bias, output, kernel)


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    x_zero_point: ArrayLike = 0,
    w_zero_point: ArrayLike = 0,
    bias: ArrayLike | None = None,
    output: Stage = RAW_SUMS,
    out: np.ndarray | None = None,
    kernel: str | None = None,
) -> np.ndarray:
    """`output` applied to the exact convolution of NHWC images with (out_channels, height, width, channels) filters.

    Padded pixels hold `x_zero_point`, so they add nothing.
    """
    return Conv2d(w, stride, padding, dilation, groups, x_zero_point, w_zero_point, bias, output, kernel)(x, out)
