"""What the shaders need to know about a problem besides its operands: the host's half of `Options` in WGSL."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from lowp._spec.problem import Problem
from lowp._spec.stages import FixedPoint, IntegerScale
from lowp.gpu._arguments import FloatProblem


class Arithmetic(NamedTuple):
    files: tuple[str, ...]  # in shaders/
    result_dtype: np.dtype
    scalars: bytes  # the fields of Options after its views
    table: dict[str, np.ndarray]  # int32 arrays that broadcast over the result, in the order of Options' views
    overflow_message: str | None  # None when every sum is sure to fit


def _floats(problem: FloatProblem) -> Arithmetic:
    scalars = struct.pack("=2f", problem.alpha, problem.beta)
    return Arithmetic(("floats", problem.dtype.name), problem.dtype, scalars, {}, None)


def _integers(problem: Problem) -> Arithmetic:
    stage, weights = problem.output, problem.weights
    file, multiplier, right_shift, offset, rounding, code_limits = "accumulator", 0, 0, 0, 0, (0, 0)
    if isinstance(stage, FixedPoint | IntegerScale):
        file, offset = (
            ("fixed_point", stage.zero_point) if isinstance(stage, FixedPoint) else ("integer_scale", stage.offset)
        )
        multiplier, right_shift = stage.multiplier, stage.right_shift
        rounding, code_limits = stage._roundings.index(stage.rounding), stage._code_limits
    table = {
        "a_zero_point": problem.a_zero_point.values,
        "b_zero_point": weights.zero_point.values,
        "bias": weights.bias.values if weights.bias else 0,
        "multiplier": multiplier,
        "right_shift": right_shift,
        "offset": offset,
    }
    flips = [128 if dtype == np.uint8 else 0 for dtype in (problem.a_dtype, weights.dtype)]
    return Arithmetic(
        files=("wide", "integers", file),
        result_dtype=stage.dtype,
        scalars=struct.pack("=5I2i", *flips, 8 * stage.dtype.itemsize, stage.dtype.kind == "i", rounding, *code_limits),
        table={name: np.asarray(values, np.int32) for name, values in table.items()},
        overflow_message=stage._overflow_message if problem.may_overflow else None,
    )


def arithmetic_of(problem: FloatProblem | Problem) -> Arithmetic:
    return _floats(problem) if isinstance(problem, FloatProblem) else _integers(problem)
