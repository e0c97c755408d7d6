"""`conv2d` and `prepare_conv2d`, on NHWC images."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from lowp import _cpu
from lowp._prepared import Prepared
from lowp._spec import overflow
from lowp._spec.checks import INT16, Integers, as_array, check_integer, check_integers, check_out
from lowp._spec.problem import (
    Problem,
    Sizes,
    Weights,
    along_columns,
    check_bias,
    check_bias_suits,
    check_codes,
    check_depth,
    check_eight_bit,
    check_output,
    check_row_scale,
)
from lowp._spec.stages import RAW_SUMS, Stage
from lowp._spec.terms import LayerTerms
from lowp._spec.window import check_groups, check_window

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Conv2d(Prepared):
    """Packed filters with their geometry, zero points, bias and stage. Any number of threads may call it at once."""

    __slots__ = (
        "__weakref__",
        "_calls",
        "_channels",
        "_filters",
        "_groups",
        "_kernel",
        "_stage",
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
        *,
        _use: float = _cpu.REPEATED,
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
        self._stage = check_output(output, n)
        if isinstance(getattr(output, "row_scale", None), np.ndarray):
            raise ValueError("output's row_scale must be a scalar in a convolution; scale the result by pixel instead")
        filters = filters if _use == _cpu.ONCE else filters.copy()
        self._filters = _cpu.Filters(
            _cpu.choose_kernel(kernel),
            filters,
            self._weights,
            self._window,
            self._groups,
            self._x_zero_point,
            output,
            _use,
        )
        self._kernel, self._calls = kernel, self._filters.calls

    def __call__(self, x: ArrayLike, out: np.ndarray | None = None) -> np.ndarray:
        """The convolution of NHWC images `x`."""
        try:
            result = self._calls.latest(out, x)
            return self._check_and_run(as_array("x", x), out) if result is None else result
        except OverflowError:
            raise overflow.in_layer(
                LayerTerms.of_convolution(np.asarray(x), self._arguments()), self._stage, 4
            ) from None

    def _check_and_run(self, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        if (result := self._calls.repeat(out, x)) is not None:
            return result
        problem = self._check(x)
        if out is not None:
            check_out(out, problem.sizes.shape, problem.output.dtype)
        return self._filters.run(problem, out, x)

    def _check(self, x: np.ndarray) -> Problem:
        dtype = check_codes("x", x.dtype)
        check_bias_suits(self._weights.bias, dtype.itemsize > 1)
        if x.ndim != 4 or x.shape[3] != self._channels:
            raise ValueError(
                f"x must be NHWC, (batch, height, width, {self._channels}), to match w and groups={self._groups}, "
                f"not of shape {x.shape}"
            )
        (k, n), stage, zero_point = self._weights.shape, self._stage, self._x_zero_point
        pixels = len(x), *(self._window.outputs(axis, x.shape[1 + axis]) for axis in (0, 1))
        sizes = Sizes((self._groups,), math.prod(pixels), k, n // self._groups, (*pixels, n))
        a_zero_point = Integers(np.array(zero_point, np.int32), zero_point, zero_point)
        row_scale, is_padded = check_row_scale(None, stage, sizes), self._window.pads(*x.shape[1:3])
        return Problem(sizes, dtype, a_zero_point, self._weights, stage, row_scale, is_padded)

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds."""
        return self._filters.nbytes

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
            "output": self._stage,
        }

    def __repr__(self) -> str:
        (height, width), stage = self._window.size, type(self._stage).__name__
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
    options = stride, padding, dilation, groups, x_zero_point, w_zero_point, bias, output, kernel
    return Conv2d(w, *options, _use=_cpu.ONCE)(x, out)
