"""One convolution to be planned: all that choosing an algorithm and lowering it depend on."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.convolutions.store import FilterStore
from lowp._cpu.kernels import Kernel
from lowp._cpu.program import Array, Machine
from lowp._spec.checks import limits
from lowp._spec.problem import Problem
from lowp._spec.window import Window


class ConvolutionCall(NamedTuple):
    filters: FilterStore
    kernel: Kernel
    machine: Machine
    problem: Problem  # one group's product, with a row for each output pixel
    window: Window
    x: Array
    out: Array

    @property
    def zero_is_outside(self) -> bool:
        """Whether padded pixels must hold a zero point that the image's dtype cannot."""
        low, high = limits(self.problem.a_dtype)
        return self.problem.is_padded and not low <= self.filters.image_zero <= high

    @property
    def needs_int16(self) -> bool:
        """Whether a padded copy of the image needs 16 bits for each value."""
        return self.zero_is_outside or self.problem.a_dtype.itemsize > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is just its own pixel, so that the image is already a matrix."""
        return self.window.size == self.window.stride == (1, 1) and not self.problem.is_padded
