"""The right operand as kernels see it: its zero point and bias, and its values packed once."""

from __future__ import annotations

import numpy as np

from lowp._cpu import jit, threads
from lowp._cpu.call import Fields, aligned_empty, make_call, run
from lowp._cpu.codegen.pack import packers
from lowp._cpu.isa.base import STRIP_HEADER_BYTES, Isa, round_up
from lowp._cpu.layout import Layout
from lowp._cpu.plan import plan_packing, slice_depth
from lowp._cpu.schedule import parts
from lowp._spec.problem import Weights


def flip_shift(dtype: np.dtype, to_unsigned: bool) -> int:
    """What flipping the top bit adds to each value, if it takes that to get the wanted signedness."""
    return 128 * (to_unsigned - (dtype.kind == "u"))


class WeightTerms:
    """B's zero point, once `shift` is added to B, and the bias."""

    def __init__(self, weights: Weights, n: int, shift: int) -> None:
        values, low, high = weights.zero_point
        values = np.array(low) if low == high else np.broadcast_to(values, (*values.shape[:-1], n))
        self.zero_strides = Layout.contiguous(values.shape, np.dtype(np.int32)).row_strides
        self.fields = Fields(b_flip=shift & 0x80, needs_row_sums=not low == high == -shift)
        self.fields.columns("b_zero", values + shift, np.int32)
        self.fields.columns("bias", weights.bias.values if weights.bias else 0, np.int32)


class PackedWeights:
    """Matrices (groups, K, N) as [group][slice of the depth][panel]; `Isa` describes a panel."""

    def __init__(self, isa: Isa, matrices: np.ndarray) -> None:
        self.isa, self._shape, self._dtype = isa, matrices.shape, matrices.dtype
        groups, k, n = matrices.shape
        self._depth = slice_depth(k)
        self._grid = groups, max(parts(k, self._depth), 1), parts(n, isa.strip_columns), isa.strip_bytes(self._depth)
        self.group_stride, slice_stride, strip_stride, _ = Layout.contiguous(self._grid, np.dtype(np.int8)).strides
        self._data = aligned_empty(groups * self.group_stride)
        self.fields = Fields(strip_stride=strip_stride, slice_stride=slice_stride)
        self._pack(matrices)
        self.fields.point("packed_b", self._data)

    def _pack(self, matrices: np.ndarray) -> None:
        groups, k, n = matrices.shape
        unit, source = jit.load(packers, self.isa), Layout.of(matrices)
        fields = Fields(copy=unit["copy"], b_flip=flip_shift(self._dtype, False) & 0x80, needs_column_sums=1)
        fields.set(b_depth_stride=source.strides[1], b_column_stride=source.column_stride, **self.fields.values)
        fields.batch([{"length": groups, "b": source.strides[0]}])
        schedule = plan_packing(self.isa, groups, k, n, threads.available())
        run(
            lambda _: make_call(unit["prepare"], schedule, fields, Layout.of(self._data), [source]),
            self._data,
            matrices,
        )

    def unpack(self) -> np.ndarray:
        """The matrices that were packed."""
        (_, k, n), strips = self._shape, self.isa.tile_strips
        whole, rest = divmod(self._grid[2], strips)
        values = np.concatenate([self._unpack(0, whole, strips), self._unpack(whole * strips, 1, rest)], axis=2)
        values ^= np.int8(flip_shift(self._dtype, False))
        return values[:, :k, :n].view(self._dtype)

    def _unpack(self, first_strip: int, panels: int, strips: int) -> np.ndarray:
        """Neighbouring panels of equal width, with their padding."""
        (groups, slices, _, strip_bytes), isa = self._grid, self.isa
        padded, columns = round_up(self._depth, isa.depth_step), strips * isa.strip_columns
        data = self._data.reshape(self._grid)[:, :, first_strip : first_strip + panels * strips]
        values = data.reshape(groups, slices, panels, strips * strip_bytes)[..., strips * STRIP_HEADER_BYTES :]
        step = strips, isa.depth_step // isa.depth_group, isa.strip_columns, isa.depth_group
        values = values[..., : padded * columns].reshape(groups, slices, panels, padded // isa.depth_step, *step)
        return values.transpose(0, 1, 3, 5, 7, 2, 4, 6).reshape(groups, slices * padded, panels * columns)
