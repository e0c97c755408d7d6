"""What a legal product is on the GPU. The rules for 8-bit operands are the CPU's, less two output stages."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from lowp._spec.checks import INT16, as_array, check_dtype, check_finite, check_integers
from lowp._spec.problem import (
    Problem,
    Sizes,
    Spec,
    check_bias_suits,
    check_depth,
    check_matmul,
    check_output,
    check_weights,
    product_sizes,
)
from lowp._spec.stages import RAW_SUMS, STAGES, Accumulator, FixedPoint, IntegerScale, Stage
from lowp.gpu._array import DeviceArray, as_host_or_device, check_operand_dtype
from lowp.gpu._plan import FloatProblem

Operand = np.ndarray | DeviceArray

_MOST_SNAPSHOT_BYTES = 2**20


class Options(NamedTuple):
    """The keywords of `matmul`, as given."""

    alpha: Any
    beta: Any
    c: Operand | Spec | None
    a_zero_point: Any
    b_zero_point: Any
    bias: Any
    output: Any


def as_operand(name: str, value: Any) -> Operand:
    """`value` as an array, without copying one that is on the device back."""
    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, Spec):
        raise TypeError(f"{name} must be an array, not {value}; only explain takes a Spec")
    return as_host_or_device(name, value)


def _snapshot_number(value: Any) -> Hashable:
    if value is None or type(value) is int:
        return value
    if type(value) is float:
        return value.hex()  # which tells 1.0 from 1, and -0.0 from 0.0
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.nbytes > _MOST_SNAPSHOT_BYTES:
        raise ValueError
    return array.dtype, array.shape, array.tobytes()


def snapshot(options: Options) -> Hashable | None:
    """Something that is equal only for options that check and plan alike, or None for those too odd or large."""
    alpha, beta, c, a_zero_point, b_zero_point, bias, output = options
    if not isinstance(output, STAGES):
        return None
    try:
        numbers = tuple(map(_snapshot_number, (alpha, beta, a_zero_point, b_zero_point, bias)))
    except (ValueError, TypeError, RuntimeError):  # the checks say what is wrong
        return None
    return numbers, None if c is None else (c.shape, c.dtype), None if output is RAW_SUMS else output._key()


def _check_factor(name: str, value: Any) -> float:
    factor = check_finite(name, value)
    if factor.size != 1:
        raise ValueError(f"{name} must be one number, not an array of shape {factor.shape}")
    return factor.item()


def _refuse_options(given: dict[str, bool], options: Options, meant_for: str, b_dtype: np.dtype, fix: str) -> None:
    for name in filter(given.get, given):
        value = getattr(options, name)
        shown = f"of shape {value.shape}" if getattr(value, "shape", ()) else f"= {reprlib.repr(value)}"
        raise ValueError(f"{name} {shown} is for {meant_for} operands, but b is {b_dtype}; {fix}")


def _check_float_options(options: Options, dtype: np.dtype) -> tuple[float, float]:
    """Returns alpha and beta."""
    given = {
        "a_zero_point": bool(as_array("a_zero_point", options.a_zero_point).any()),
        "b_zero_point": bool(as_array("b_zero_point", options.b_zero_point).any()),
        "bias": options.bias is not None,
        "output": options.output is not RAW_SUMS,
    }
    _refuse_options(given, options, "8-bit", dtype, "floats take alpha, beta and c")
    alpha, beta = _check_factor("alpha", options.alpha), _check_factor("beta", options.beta)
    if beta:
        if options.c is None:
            raise ValueError(f"beta is {options.beta}, but there is no c for it to scale; pass c, or leave beta at 0")
        check_dtype("c", options.c.dtype, [dtype], f"; cast it with np.asarray(c, np.{dtype})")
    return alpha, beta


def _check_integer_options(options: Options, dtype: np.dtype) -> None:
    given = {
        "alpha": _check_factor("alpha", options.alpha) != 1,
        "beta": _check_factor("beta", options.beta) != 0,
        "c": options.c is not None,
    }
    _refuse_options(given, options, "float", dtype, "8-bit operands take zero points, bias and output")
    if isinstance(options.output, Stage) and not isinstance(options.output, Accumulator | FixedPoint | IntegerScale):
        raise ValueError(
            f"output={type(options.output).__name__} cannot be exact on the GPU, since WGSL does not fix how floats "
            "round; use Accumulator, FixedPoint or IntegerScale, or lowp.matmul on the CPU"
        )
    if isinstance(options.output, FixedPoint) and options.output.rounding == "q15":
        raise ValueError('output\'s rounding="q15" is for 16-bit activations, which run on the CPU; use lowp.matmul')


def _c_as_matrices(c_shape: tuple[int, ...], sizes: Sizes, a_ndim: int, b_ndim: int) -> tuple[int, ...]:
    """`c_shape` with the axes that a 1-D operand leaves out of the result."""
    shape = [1] * (len(sizes.shape) - len(c_shape)) + list(c_shape)
    if len(shape) > len(sizes.shape) or any(
        size not in (1, full) for size, full in zip(shape, sizes.shape, strict=True)
    ):
        raise ValueError(f"c must have the result's shape {sizes.shape}, or one that broadcasts to it, not {c_shape}")
    if b_ndim == 1:
        shape.append(1)
    if a_ndim == 1:
        shape.insert(len(shape) - 1, 1)
    return tuple(shape)


def check_arguments(a: Operand | Spec, b: Operand | Spec, options: Options) -> FloatProblem | Problem:
    a_dtype, b_dtype = check_operand_dtype("a", a), check_operand_dtype("b", b)
    if a_dtype != b_dtype and "f" in (a_dtype.kind, b_dtype.kind):
        raise TypeError(
            f"a is {a_dtype} and b is {b_dtype}, but both must be float16, both float32 or both 8-bit; "
            "cast one with np.asarray(x, dtype)"
        )
    if b_dtype.kind != "f":
        _check_integer_options(options, b_dtype)
        specs = Spec(a.shape, a_dtype), Spec(b.shape, b_dtype)
        return check_matmul(*specs, options.a_zero_point, options.b_zero_point, options.bias, options.output)
    alpha, beta = _check_float_options(options, b_dtype)
    sizes = product_sizes(a.shape, b.shape)
    c = options.c if beta else None
    c_shape = None if c is None else _c_as_matrices(c.shape, sizes, len(a.shape), len(b.shape))
    return FloatProblem(sizes, b_dtype, alpha, beta, c_shape)


def check_layer_options(b: Operand, options: Options) -> Options:
    """Checks all that does not depend on `a`. The options returned share no integers with the caller."""
    dtype = check_operand_dtype("b", b)
    if b.ndim != 2:
        raise ValueError(f"b must be 2-D to be prepared, not of shape {b.shape}; prepare each matrix on its own")
    check_depth("b", b.shape[0])
    if dtype.kind == "f":
        alpha, beta = _check_float_options(options, dtype)
        c = options.c if beta else None
        if c is not None and c.shape[-1:] not in ((), (1,), b.shape[1:]):
            raise ValueError(f"c must have 1 or {b.shape[1]} columns, as b does, but has shape {c.shape}")
        return Options(alpha, beta, c, a_zero_point=0, b_zero_point=0, bias=None, output=RAW_SUMS)
    _check_integer_options(options, dtype)
    weights = check_weights(Spec(b.shape, dtype), options.b_zero_point, options.bias)
    check_bias_suits(weights.bias, has_48_bits=False)
    return Options(
        alpha=1.0,
        beta=0.0,
        c=None,
        a_zero_point=check_integers("a_zero_point", options.a_zero_point, INT16).values,
        b_zero_point=weights.zero_point.values,
        bias=weights.bias.values if weights.bias else None,
        output=check_output(options.output, b.shape[1]),
    )
