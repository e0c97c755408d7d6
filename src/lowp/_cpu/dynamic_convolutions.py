"""Convolutions of bytes whose zero point, and perhaps a factor of whose scale, come with each run."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowp._cpu.kernels import Kernel, for_shape
from lowp._cpu.layout import Walk, walk
from lowp._cpu.models import IntegerProduct
from lowp._cpu.ops.product.lower import PlannedProduct
from lowp._cpu.ops.product.patches import patch_reader
from lowp._cpu.plans import ArraySpec
from lowp._cpu.program import Array, Dispatch, Machine
from lowp._spec.stages import Stage
from lowp._spec.window import Window


class DynamicConvolution(IntegerProduct):
    """A product of gathered windows. The other algorithms fold the zero point into what they pack."""

    def __init__(
        self, kernel: Kernel, dtype: np.dtype, w: np.ndarray, window: Window, w_zero_point: Any, bias: Any, stage: Stage
    ) -> None:
        matrix = w.reshape(len(w), math.prod(w.shape[1:])).T
        super().__init__(kernel, ArraySpec((1, len(matrix)), dtype), matrix, None, w_zero_point, bias, stage)
        self._window, self._matrix_shape = window, matrix.shape

    def lower_windows(
        self, machine: Machine, x: Array, zero_point: Array, factor: Array | None = None, *, out: Array
    ) -> list[Dispatch]:
        """Convolves NHWC images. The pixels of `out` must be evenly spaced."""
        window = self._window
        _, height, width, channels = x.layout.shape
        if not out.layout.nbytes or (window.size == window.stride == (1, 1) and not window.pads(height, width)):
            return self.lower(machine, x, None, zero_point, factor, out=out)
        assert self._fixed_epilogue is not None
        assert self._packed is not None
        epilogue = self._fixed_epilogue._replace(row_zero=zero_point)
        if factor:
            epilogue = epilogue._replace(row_scale=factor)
        pixels = walk(out.layout.shape[:3], {"out": out.layout.row_strides})
        assert not pixels.axes
        kernel = for_shape(self._kernel, pixels.m, *self._matrix_shape)
        reader = patch_reader(kernel.isa, x, window, channels, zero_point)
        path = Walk(pixels.m, {"a": 0, "out": pixels.row_strides["out"]}, [])
        return [PlannedProduct(kernel.for_bytes, machine, path, x, self._packed, epilogue, out, reader).dispatch()]
