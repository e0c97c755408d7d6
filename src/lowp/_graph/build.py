"""Builders of all but the elementwise operators. They check shapes, so that a graph that exists is safe to run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from lowp._graph import ops
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32, INTEGERS, NUMBERS, UINT8
from lowp._graph.sizes import Shape, Size, as_shape, broadcast_shapes, count, equal, is_zero, same
from lowp._graph.tensor import Coding, Tensor, as_tensor, make
from lowp._spec import checks
from lowp._spec.blocks import BlockArrays
from lowp._spec.checks import EIGHT_BIT, check_dtype, check_integer, check_integers
from lowp._spec.problem import along_columns, check_output
from lowp._spec.stages import RAW_SUMS, Dequantize, Stage
from lowp._spec.window import Window, check_groups, check_window

_ACTIVATIONS = (INT8, UINT8, INT16)


def check_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1}, not {axis}")
    return int(axis % rank)


def _shared_coding(x: Tensor) -> Coding | None:
    """The coding that survives any rearrangement."""
    return x.coding if x.coding and x.coding.axis is None else None


def _replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reshape(x: Tensor, shape: Iterable[Any]) -> Tensor:
    """One size may be -1."""
    sizes = as_shape(shape)
    unknown = [axis for axis, size in enumerate(sizes) if equal(size, -1)]
    if len(unknown) == 1 and (known := count(_replaced(sizes, unknown[0]))) != 0:
        sizes = _replaced(sizes, unknown[0], count(x.shape) // known)
    if any(size < 0 for size in sizes) or count(sizes) != count(x.shape):
        raise ValueError(f"a tensor of shape {x.shape} cannot take the shape {sizes}")
    return x if same(sizes, x.shape) else make(ops.Reshape(), [x], sizes, x.dtype, _shared_coding(x))


def transpose(x: Tensor, axes: Iterable[int]) -> Tensor:
    order = tuple(check_axis(axis, x.ndim) for axis in axes)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"a transpose must name each of {x.ndim} axes once, not {order}")
    if order == tuple(range(x.ndim)):
        return x
    coding = x.coding
    if coding and coding.axis is not None:
        coding = coding._replace(axis=order.index(coding.axis))
    return make(ops.Transpose(order), [x], tuple(x.shape[axis] for axis in order), x.dtype, coding)


def slice_axis(x: Tensor, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Tensor:
    """`x[start:stop:step]` along `axis`, by Python's rules."""
    axis = check_axis(axis, x.ndim)
    size = x.shape[axis]
    if step == 0:
        raise ValueError("a slice's step must not be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first = (low if step > 0 else high) if start is None else _position(start, size, low, high)
    last = (high if step > 0 else low) if stop is None else _position(stop, size, low, high)
    span = last - first if step > 0 else first - last
    # An empty slice that goes backwards may start at -1, so it starts at 0 instead.
    if span >= (0 if step > 0 else 1):
        length = -(-span // abs(step))
    else:
        first = length = 0
    if step == 1 and equal(length, size):
        return x
    starts = as_shape(_replaced((0,) * x.ndim, axis, first))
    steps = tuple(int(step) if each == axis else 1 for each in range(x.ndim))
    return make(ops.Slice(starts, steps), [x], as_shape(_replaced(x.shape, axis, length)), x.dtype, _shared_coding(x))


def _position(index: Size, size: Size, low: Size, high: Size) -> Size:
    """Where a slice's index lies. It branches, and so guards, since clipped sizes would seldom be seen to be equal."""
    if index < 0:
        return index + size if -index <= size - low else low
    return index if index <= high else high


def broadcast(x: Tensor, shape: Iterable[Any]) -> Tensor:
    sizes = as_shape(shape)
    if any(size < 0 for size in sizes) or broadcast_shapes(sizes, x.shape) != sizes:
        raise ValueError(f"a tensor of shape {x.shape} does not broadcast to {sizes}")
    return x if same(sizes, x.shape) else make(ops.Broadcast(), [x], sizes, x.dtype, _shared_coding(x))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The result has the coding that the parts share, if they do."""
    first, *others = parts
    axis = check_axis(axis, first.ndim)
    for part in others:
        check_dtype("each part of a concatenation", part.dtype, [first.dtype])
        if part.ndim != first.ndim or _replaced(part.shape, axis) != _replaced(first.shape, axis):
            raise ValueError(f"the shapes {first.shape} and {part.shape} may differ only along axis {axis}")
    if not others:
        return first
    shape = _replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    agree = all(_shared_coding(part) == _shared_coding(first) for part in others)
    return make(ops.Concatenate(axis), parts, shape, first.dtype, _shared_coding(first) if agree else None)


def pad(x: Tensor, widths: Iterable[Iterable[int]], value: Any) -> Tensor:
    pairs = tuple((before, after) for before, after in map(as_shape, widths))
    if len(pairs) != x.ndim or any(width < 0 for pair in pairs for width in pair):
        raise ValueError(f"padding must be {x.ndim} pairs that are not negative, not {pairs}")
    if all(is_zero(width) for pair in pairs for width in pair):
        return x
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return make(ops.Pad(pairs, x.dtype.type(value)), [x], shape, x.dtype, _shared_coding(x))


def reduce(kind: Literal["sum", "max", "min"], x: Tensor, axes: Iterable[int]) -> Tensor:
    """The axes stay, with size 1."""
    check_dtype("a reduction's input", x.dtype, NUMBERS)
    chosen = tuple(sorted({check_axis(axis, x.ndim) for axis in axes}))
    if not chosen:
        return x
    shape = tuple(1 if axis in chosen else size for axis, size in enumerate(x.shape))
    return make(ops.Reduce(kind, chosen), [x], shape, x.dtype, None if kind == "sum" else _shared_coding(x))


def slide(window: Window, x: Tensor) -> tuple[Window, Shape]:
    """`window` with explicit padding, and the (batch, height, width) that it gives."""
    if x.ndim != 4:
        raise ValueError(f"images must be (batch, height, width, channels), not of shape {x.shape}")
    padding = window.padding or (window.padding_for(0, x.shape[1]), window.padding_for(1, x.shape[2]))
    explicit = window._replace(padding=padding)
    return explicit, (x.shape[0], explicit.outputs(0, x.shape[1]), explicit.outputs(1, x.shape[2]))


def pool(
    kind: Literal["sum", "max"], x: Tensor, size: Sequence[int], *, stride: Any = 1, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    """Over NHWC images, with `lowp.conv2d`'s geometry."""
    check_dtype("a pool's input", x.dtype, NUMBERS)
    height, width = check_integers("a pool's size", size, (1, checks.INT32[1])).values.tolist()
    window, pixels = slide(check_window((1, height, width, 1), stride, padding, dilation), x)
    coding = None if kind == "sum" else _shared_coding(x)
    return make(ops.Pool(kind, window), [x], (*pixels, x.shape[3]), x.dtype, coding)


def gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    check_dtype("indices", indices.dtype, INTEGERS)
    axis = check_axis(axis, data.ndim)
    shape = _replaced(data.shape, axis, *indices.shape)
    return make(ops.Gather(axis), [data, indices], shape, data.dtype, _shared_coding(data))


def _product_shape(a: Tensor, b: Tensor) -> Shape:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a product needs shapes (..., M, K) and (..., K, N), not {a.shape} and {b.shape}")
    return (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product of two float32 tensors."""
    for operand in (a, b):
        check_dtype("a float product's operand", operand.dtype, [FLOAT32])
    return make(ops.MatMul(), [a, b], _product_shape(a, b), FLOAT32)


def block_product(x: Tensor, weights: BlockArrays, bias: np.ndarray | None = None) -> Tensor:
    """`x` is (..., K), and `bias` is (N,)."""
    k, n = weights.shape
    check_dtype("a block product's rows", x.dtype, [FLOAT32])
    if not x.ndim or x.shape[-1] != k:
        raise ValueError(f"x must have shape (..., {k}) to match weights of shape {weights.shape}, not {x.shape}")
    m = count(x.shape[:-1])
    y = make(ops.BlockProduct(weights, bias), [reshape(x, (m, k))], (m, n), FLOAT32)
    return reshape(y, (*x.shape[:-1], n))


def _operands(a: Tensor, b: Tensor, zero_point: Any, factor: Tensor | None, output: Stage) -> list[Tensor]:
    check_dtype("a product's activations", a.dtype, _ACTIVATIONS)
    check_dtype("a product's weights", b.dtype, EIGHT_BIT)
    if isinstance(zero_point, Tensor) and zero_point.value is None:
        check_dtype("a zero point that is not constant", zero_point.dtype, [a.dtype])
    else:
        known = zero_point.value if isinstance(zero_point, Tensor) else zero_point
        zero_point = check_integer("the activations' zero point", known, checks.INT16)
    operands = [a, b, reshape(as_tensor(zero_point, INT32).cast(INT32), ())]
    if factor is None:
        return operands
    if not isinstance(output, Dequantize) or output.row_scale is not None:
        raise ValueError(f"a factor needs output=Dequantize(...) with no row_scale, not {output}")
    check_dtype("factor", factor.dtype, [FLOAT32])
    return [*operands, reshape(factor, ())]


def _column_terms(n: Size, a: Tensor, zero_point: Any, bias: Any, output: Stage) -> tuple[Any, Any, Stage]:
    """The weights' zero point, the bias and the stage. `n` stays symbolic unless one of them is per column."""
    columns: Any = n  # `check_output` compares it only with terms that are per column
    zero_points = check_integers("the weights' zero point", zero_point, checks.INT16).values
    if zero_points.size != 1:
        along_columns("the weights' zero point", zero_points, (), int(n))
    if bias is not None:
        bounds, dtype = ((-(2**47), 2**47 - 1), np.int64) if a.dtype == INT16 else (checks.INT32, np.int32)
        bias = check_integers("bias", bias, bounds, dtype).values
        if bias.shape != (n,):
            raise ValueError(f"bias must have one value per column, shape ({n},), not {bias.shape}")
    return zero_points.reshape(() if zero_points.size == 1 else -1), bias, check_output(output, columns)


def product(
    a: Tensor,
    b: Tensor,
    *,
    a_zero_point: Any = 0,
    b_zero_point: Any = 0,
    bias: Any = None,
    output: Stage = RAW_SUMS,
    factor: Tensor | None = None,
    coding: Coding | None = None,
) -> Tensor:
    """As `lowp.matmul`. `a_zero_point` may be a tensor of one code, and `factor` scales a `Dequantize` stage."""
    shape = _product_shape(a, b)
    op = ops.Product(*_column_terms(shape[-1], a, b_zero_point, bias, output))
    return make(op, _operands(a, b, a_zero_point, factor, output), shape, output.dtype, coding)


def convolution(
    x: Tensor,
    w: Tensor,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    x_zero_point: Any = 0,
    w_zero_point: Any = 0,
    bias: Any = None,
    output: Stage = RAW_SUMS,
    factor: Tensor | None = None,
    coding: Coding | None = None,
) -> Tensor:
    """As `lowp.conv2d`, with `product`'s additions."""
    if w.value is None:
        raise ValueError("a convolution's weights must be constant")
    filters = w.value.shape
    window, pixels = slide(check_window(filters, stride, padding, dilation), x)
    groups = check_groups(groups, filters[0])
    if x.shape[3] != filters[3] * groups or not math.prod(filters):
        raise ValueError(f"weights of shape {filters} in {groups} groups do not fit images of shape {x.shape}")
    op = ops.Convolution(window, groups, *_column_terms(filters[0], x, w_zero_point, bias, output))
    return make(op, _operands(x, w, x_zero_point, factor, output), (*pixels, filters[0]), output.dtype, coding)
