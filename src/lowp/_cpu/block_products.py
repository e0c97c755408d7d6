"""A layer of block weights as programs, with the panels and calls that it keeps."""

from __future__ import annotations

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.layout import Layout
from lowp._cpu.ops.block_product.lower import lower
from lowp._cpu.ops.block_product.panels import Panels
from lowp._cpu.program import Array, Program
from lowp._cpu.programs import as_rows, native
from lowp._cpu.python.calls import Calls, CallsByTag
from lowp._cpu.runtime.threads import Team, this_machine
from lowp._spec.blocks import BlockArrays

_FLOAT32 = np.dtype(np.float32)


class PreparedBlocks:
    def __init__(self, kernel: Kernel, weights: BlockArrays, bias: np.ndarray | None) -> None:
        self.kernel, self.panels = kernel, Panels(kernel.isa, weights, bias)
        self.calls, self.calls_by_team = Calls(), CallsByTag()

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes

    def unpack(self) -> tuple[BlockArrays, np.ndarray | None]:
        """The weights and the bias."""
        panels = self.panels
        return panels.unpack(), panels.bias[: panels.shape[1]].copy() if panels.has_bias else None

    def run(self, x: np.ndarray, team: Team | None = None) -> np.ndarray:
        """Multiplies floats of shape (..., K) by the weights."""
        x, result = native(x), Layout.contiguous((*x.shape[:-1], self.panels.shape[1]), _FLOAT32)
        if not (x.size and result.nbytes):
            return np.full(result.shape, self.panels.bias[: result.shape[-1]])
        if Layout.of(x).column_stride != x.itemsize or as_rows(Layout.of(x), result) is None:
            x = np.ascontiguousarray(x)

        def program(_: np.ndarray | None) -> Program:
            matrices = as_rows(Layout.of(x), result)
            assert matrices is not None
            rows = matrices[0]
            source = Array.argument(matrices[1])
            target = Array.argument(matrices[2])
            return Program(
                target.start, [source.start], lower(self.panels, this_machine(team), source, target, rows), rows
            )

        return (self.calls_by_team[team] if team else self.calls).run(program, None, x)
