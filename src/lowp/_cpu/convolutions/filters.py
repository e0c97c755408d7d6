"""Prepared filters, which plan and run a convolution of any image."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lowp._cpu.convolutions.call import ConvolutionCall
from lowp._cpu.convolutions.choice import REPEATED, quickest_first
from lowp._cpu.convolutions.store import FilterStore
from lowp._cpu.kernels import Kernel, for_shape
from lowp._cpu.kernels.base import Microkernel
from lowp._cpu.layout import Layout
from lowp._cpu.ops.product.weights import PackedWeights
from lowp._cpu.program import Array, Dispatch, Machine, Program
from lowp._cpu.programs import native, overflow_message, pack
from lowp._cpu.python.calls import Calls
from lowp._cpu.runtime.threads import this_machine
from lowp._spec.problem import Problem, Weights
from lowp._spec.stages import Stage
from lowp._spec.symbols import is_one, near
from lowp._spec.window import Window


class Filters:
    """Filters (out_channels, height, width, channels), ready for any image whose zero point is `zero`.

    Each algorithm packs them when it is first chosen. `use` is `REPEATED`, `AMONG_OTHERS` or `ONCE`.
    """

    def __init__(
        self,
        kernel: Kernel,
        w: np.ndarray,
        weights: Weights,
        window: Window,
        groups: int,
        zero: int,
        stage: Stage,
        use: float = REPEATED,
        pack: Callable[[Microkernel, np.ndarray], PackedWeights] = pack,
    ) -> None:
        self._kernel = kernel
        self._window = window
        self._use = use
        self._store = FilterStore(w, weights, groups, zero, stage, pack)
        self.calls = Calls()

    def unpack(self) -> np.ndarray:
        return self._store.unpack()

    @property
    def nbytes(self) -> int:
        return self._store.nbytes

    def run(self, problem: Problem, out: np.ndarray | None, x: np.ndarray) -> np.ndarray:
        """`problem` is one group's product, with a row for each output pixel."""
        x = native(x)

        def lower(target: np.ndarray | None) -> Program | None:
            images = Array.argument(Layout.of(x))
            result = Array.argument(Layout.of_result(problem.sizes.shape, problem.output.dtype, target))
            dispatch = self.lower(this_machine(), problem, images, result)
            return dispatch and Program(result.start, [images.start], [dispatch], None, overflow_message(problem))

        return self.calls.run(lower, out, x)

    def lower(self, machine: Machine, problem: Problem, x: Array, out: Array) -> Dispatch | None:
        """None if only a product will do, which needs `out`'s pixels to be evenly spaced, and they are not."""
        window = self._window
        is_one_pixel_wide = all(map(is_one, (x.layout.shape[2], window.size[1], out.layout.shape[2])))
        if is_one_pixel_wide:  # so it is laid on its side, since every algorithm is quicker on long lines
            window = window.transposed()
            x = x.viewed(x.layout.transposed(1, 2))
            out = out.viewed(out.layout.transposed(1, 2))
        kernel = for_shape(self._kernel, near(problem.sizes.m), problem.sizes.k, problem.sizes.n)
        call = ConvolutionCall(self._store, kernel, machine, problem, window, x, out)
        for algorithm in quickest_first(call, self._use):
            if dispatch := algorithm.lower():
                return dispatch
        return None
