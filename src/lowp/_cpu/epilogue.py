"""An output stage as kernels see it: the kind of code, and the fields that the code reads."""

from __future__ import annotations

import numpy as np

from lowp._cpu.call import Fields
from lowp._cpu.codegen.stage import StageKind
from lowp._spec.stages import CodeStage, Dequantize, FixedPoint, FloatScale, IntegerScale, Stage

_NO_ROW_SCALE = np.ones((), np.float32)


class Epilogue:
    def __init__(self, stage: Stage, channels: np.ndarray | None = None) -> None:
        """`channels` names the channel in each of the kernel's columns, if they are not the same."""

        def columns(name: str, values: np.ndarray | float, dtype: type) -> None:
            reorders = channels is not None and np.ndim(values)
            fields.columns(name, np.asarray(values)[channels] if reorders else values, dtype)

        self.stage = stage
        lowest, highest = stage._sum_limits
        self.fields = fields = Fields(lowest_sum=lowest, highest_sum=highest)
        arithmetic = "accumulator"
        if isinstance(stage, FixedPoint) and stage.rounding == "single":
            arithmetic = "single_rounding"
            columns("scale", stage.multiplier, np.int32)
            columns("shift", stage.right_shift, np.int32)
        elif isinstance(stage, FixedPoint):
            arithmetic = "double_rounding"
            columns("scale", stage.multiplier, np.int32)
            columns("shift", np.maximum(stage.right_shift, 0), np.int32)
            if np.any(stage.right_shift < 0):
                columns("left_shift", np.maximum(-stage.right_shift, 0), np.int32)
            fields.set(ties_away=stage.rounding == "double")
        elif isinstance(stage, IntegerScale):
            arithmetic = "integer_scale"
            columns("scale", stage.multiplier, np.int32)
            columns("shift", stage.right_shift, np.int32)
            columns("addend", stage.offset, np.int32)
            fields.set(ties_away=stage.rounding == "nearest")
        elif isinstance(stage, FloatScale):
            arithmetic = "float32_scale" if stage.rounding == "even" else "float64_scale"
            columns("scale", stage.scale, np.float32 if stage.rounding == "even" else np.float64)
            fields.set(scale_reaches_one=bool(np.float32(np.max(stage.scale, initial=0)) >= 1))
        elif isinstance(stage, Dequantize):
            arithmetic = "dequantize"
            columns("scale", stage.scale, np.float32)
            # Adding -0.0 changes no float, not even a zero's sign.
            columns("addend", -0.0 if stage.float_bias is None else stage.float_bias, np.float32)
            fields.point("row_scale", _NO_ROW_SCALE)
            low, high = np.array(stage._real_limits, np.float32).view(np.int32).tolist()
            fields.set(low=low, high=high)
        if isinstance(stage, CodeStage):
            flip = 128 if stage.dtype == np.uint8 else 0
            low, high = stage._code_limits
            zero_point = getattr(stage, "zero_point", 0)
            fields.set(zero_point=zero_point - flip, low=low - flip, high=high - flip, unsigned_flip=flip)
            fields.set(not_plain_int8=(low, high) != (-128, 127))
        self.kind = StageKind(arithmetic, stage.dtype.itemsize)
