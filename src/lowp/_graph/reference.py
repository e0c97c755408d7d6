"""Every operator in NumPy: the definition that native code equals, and the constant folder.

Integer products and convolutions are defined by lowp's public calls, since NumPy's are too slow to fold a layer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._conv import conv2d
from lowp._graph import ops
from lowp._graph.block_reference import block_product
from lowp._graph.primitives import CASTS, FLOAT32, PRIMITIVES, fma, maximum, minimum
from lowp._graph.sizes import Bindings, resolve, value_of
from lowp._matmul import matmul
from lowp._spec.checks import limits
from lowp._spec.stages import Accumulator, Dequantize

if TYPE_CHECKING:
    from lowp._graph.tensor import Tensor

_COMBINE: dict[str, Any] = {"sum": np.add, "max": maximum, "min": minimum}


def ordered(outputs: Iterable[Tensor]) -> list[Tensor]:
    """`outputs` and all that they depend on, each after its inputs."""
    done: dict[Tensor, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [] if stack[-1] in done else [tensor for tensor in stack[-1].inputs if tensor not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def run(outputs: Sequence[Tensor], feeds: Mapping[Tensor, np.ndarray], bindings: Bindings) -> list[np.ndarray]:
    """The values of `outputs`. They may share memory with feeds, constants and each other."""
    values = dict(feeds)
    tensors = ordered(outputs)
    last_reader = {source: tensor for tensor in tensors for source in tensor.inputs}
    for tensor in tensors:
        if tensor not in values:
            values[tensor] = evaluate(tensor, [values[source] for source in tensor.inputs], bindings)
        for source in set(tensor.inputs).difference(outputs):
            if last_reader[source] is tensor:
                del values[source]
    return [values[tensor] for tensor in outputs]


def evaluate(tensor: Tensor, inputs: Sequence[np.ndarray], bindings: Bindings) -> np.ndarray:
    """The value of `tensor`, given those of its inputs."""
    op = tensor.op.with_sizes(partial(value_of, bindings=bindings))
    with np.errstate(all="ignore"):
        result = define(op, inputs, resolve(tensor.shape, bindings), tensor.dtype)
    return np.asarray(result).astype(tensor.dtype, copy=False)


def define(op: ops.Op, inputs: Sequence[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """The result of `op`, whose sizes must be fixed. An operator that only moves elements takes any dtype."""
    match op:
        case ops.ConstantArray():
            return op.value
        case ops.Operator():
            return op.define(inputs, shape)
        case ops.Reshape():
            return inputs[0].reshape(shape)
        case ops.Transpose():
            return inputs[0].transpose(op.axes)
        case ops.Slice():
            onward = tuple(slice(start, None, step) for start, step in zip(op.starts, op.steps, strict=True))
            return inputs[0][onward][tuple(map(slice, shape))]
        case ops.Broadcast():
            return np.broadcast_to(inputs[0], shape)
        case ops.Concatenate():
            return np.concatenate(inputs, op.axis)
        case ops.Pad():
            return np.pad(inputs[0], op.widths, constant_values=op.value)
        case ops.Map():
            return PRIMITIVES[op.primitive].define(*inputs, *([dtype] if op.primitive in CASTS else []))
        case ops.Reduce():
            return _reduce(op, inputs[0]).reshape(shape)
        case ops.Pool():
            return _pool(op, inputs[0], shape)
        case ops.Gather():
            return _gather(op, *inputs)
        case ops.Product() | ops.Convolution():
            return _integer_product(op, *inputs)
        case ops.BlockProduct():
            return block_product(inputs[0], op.weights, op.bias)
        case ops.MatMul():
            return _float_product(inputs[0], inputs[1], shape)
    raise ValueError(f"{op} has no value; feed it")


def neutral(kind: str, dtype: np.dtype) -> np.generic:
    """Where a reduction starts."""
    low, high = (-np.inf, np.inf) if dtype == FLOAT32 else limits(dtype)
    return dtype.type({"sum": 0, "max": low, "min": high}[kind])


def _reduce(op: ops.Reduce, x: np.ndarray) -> np.ndarray:
    combine, kept = _COMBINE[op.kind], x.ndim - len(op.axes)
    moved = np.moveaxis(x, op.axes, range(kept, x.ndim))
    rows = moved.reshape(math.prod(moved.shape[:kept]), math.prod(moved.shape[kept:]))
    lanes = np.full((len(rows), ops.LANES), neutral(op.kind, x.dtype))
    for start in range(0, rows.shape[1], ops.LANES):
        elements = rows[:, start : start + ops.LANES]
        running = lanes[:, : elements.shape[1]]
        running[...] = combine(elements, running)
    while half := lanes.shape[1] // 2:
        lanes = combine(lanes[:, half:], lanes[:, :half])
    return lanes + x.dtype.type(0)


def _pool(op: ops.Pool, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    window, start = op.window, neutral(op.kind, x.dtype)
    widths = [window.padding_for(axis, x.shape[1 + axis]) for axis in (0, 1)]
    padded = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=start)
    result = np.full(shape, start)
    for row, column in itertools.product(*map(range, window.size)):
        top, left = row * window.dilation[0], column * window.dilation[1]
        tap = padded[:, top :: window.stride[0], left :: window.stride[1]]
        result = _COMBINE[op.kind](tap[:, : shape[1], : shape[2]], result)
    return result


def check_indices(indices: np.ndarray, size: int) -> None:
    if indices.size and not 0 <= int(indices.min()) <= int(indices.max()) < size:
        found = indices.min() if indices.min() < 0 else indices.max()
        raise IndexError(f"an index must be from 0 to {size - 1}, but is {found}; check the model's inputs")


def _gather(op: ops.Gather, data: np.ndarray, indices: np.ndarray) -> np.ndarray:
    check_indices(indices, data.shape[op.axis])
    return data.take(indices, op.axis)


def _integer_product(
    op: ops.Product | ops.Convolution,
    a: np.ndarray,
    b: np.ndarray,
    zero_point: np.ndarray,
    factor: np.ndarray | None = None,
) -> np.ndarray:
    stage = op.output if factor is None else Accumulator(np.int64)
    if isinstance(op, ops.Product):
        y = matmul(a, b, a_zero_point=zero_point, b_zero_point=op.b_zero_point, bias=op.bias, output=stage)
    else:
        geometry: dict[str, Any] = {name: getattr(op.window, name) for name in ("stride", "padding", "dilation")}
        zero_points: dict[str, Any] = {"x_zero_point": zero_point, "w_zero_point": op.w_zero_point}
        y = conv2d(a, b, **geometry, **zero_points, groups=op.groups, bias=op.bias, output=stage)
    if factor is None:
        return y
    # A stage would refuse a factor that is not finite, which a model's input can cause.
    assert isinstance(op.output, Dequantize)
    real = y.astype(np.float32) * (factor * np.float32(op.output.scale))
    if op.output.float_bias is not None:
        real = real + np.float32(op.output.float_bias)
    return np.clip(real, *np.array(op.output._real_limits, np.float32))


def _float_product(a: np.ndarray, b: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.zeros(shape, np.float32)
    for k in range(a.shape[-1]):
        result = fma(a[..., :, k, None], b[..., None, k, :], result)
    return result
