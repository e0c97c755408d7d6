"""A product or convolution in lowp's graph of a layer: what can go wrong in it, and why a runtime's result differs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import lowp
from lowp._diagnosis.faults import can_saturate, pair_starts
from lowp._graph import ops, reference
from lowp._graph.session import BaseSession
from lowp._graph.sizes import resolve, value_of
from lowp._graph.tensor import Tensor
from lowp._spec.checks import INT32, limits

_View = tuple[ops.Op, tuple[int, ...]]  # with its input's shape


class FoundProduct(NamedTuple):
    tensor: Tensor
    op: ops.Product | ops.Convolution
    x: np.ndarray
    b: np.ndarray
    zero_point: int
    views: Sequence[_View] | None  # from the layer's output back to here, if only views lie between

    @property
    def _columns(self) -> np.ndarray:
        """(..., K, N)"""
        is_filters = isinstance(self.op, ops.Convolution)
        return self.b.reshape(len(self.b), math.prod(self.b.shape[1:])).T if is_filters else self.b

    @property
    def _b_is_constant(self) -> bool:
        return self.tensor.inputs[1].value is not None

    def can_saturate(self) -> bool:
        """Kernels widen their operands first for 16-bit codes, for uint8 weights, and in depthwise layers."""
        is_convolution = isinstance(self.op, ops.Convolution)
        channels = self.b.shape[-1 if is_convolution else -2]
        if self.x.itemsize > 1 or self.b.dtype != np.int8 or (getattr(self.op, "groups", 1) > 1 and channels == 1):
            return False
        b = self._columns if self._b_is_constant else np.full((self._columns.shape[-2], 1), 127)
        starts = np.union1d(*(pair_starts(b.shape[-2], run) for run in (b.shape[-2], channels)))
        return bool(can_saturate(b[..., starts, :], b[..., starts + 1, :]).any())

    def wrapping_channels(self) -> list[int]:
        """Those whose sum passes int32 when each code is at the end of its range that suits its weight's sign."""
        op, b = self.op, self._columns
        b_zero_point = np.int64(op.b_zero_point if isinstance(op, ops.Product) else op.w_zero_point)
        low, high = limits(self.x.dtype)
        if self.tensor.inputs[2].value is None:  # the zero point is found at each run, so it may be any code
            x_ends = low - high, high - low
        else:
            x_ends = low - self.zero_point, high - self.zero_point
        weights = [b] if self._b_is_constant else [np.broadcast_to(end, b.shape[-2:]) for end in limits(b.dtype)]
        wraps, bias = np.zeros(b.shape[-1], bool), 0 if op.bias is None else op.bias
        for centred in (w - b_zero_point for w in weights):
            positive, negative = centred.clip(0).sum(axis=-2), centred.clip(None, 0).sum(axis=-2)
            for one, other in (x_ends, x_ends[::-1]):
                sums = np.atleast_2d(one * positive + other * negative + bias)
                wraps |= ((sums < INT32[0]) | (sums > INT32[1])).any(axis=tuple(range(sums.ndim - 1)))
        return np.flatnonzero(wraps).tolist()

    def arranged(self, y: np.ndarray) -> np.ndarray:
        """A result of the layer, in this product's layout."""
        for op, shape in self.views or ():
            y = y.transpose(np.argsort(op.axes)) if isinstance(op, ops.Transpose) else y.reshape(shape)
        return y

    def causes(self, observed: np.ndarray) -> list[str]:
        op, y = self.op, self.arranged(observed)
        terms: dict[str, Any] = {"bias": op.bias, "output": op.output}
        if isinstance(op, ops.Convolution):
            terms |= {name: getattr(op.window, name) for name in ("stride", "padding", "dilation")}
            terms |= {"groups": op.groups, "x_zero_point": self.zero_point, "w_zero_point": op.w_zero_point}
            return lowp.diagnose(y, lowp.prepare_conv2d(self.b, **terms), self.x).causes
        terms |= {"a_zero_point": self.zero_point, "b_zero_point": op.b_zero_point}
        batch = y.shape[:-2] if self.b.ndim > 2 else ()
        a, b = (np.broadcast_to(v, (*batch, *v.shape[-2:])) if batch else v for v in (self.x, self.b))
        return common_causes([lowp.diagnose(y[i], lowp.prepare(b[i], **terms), a[i]).causes for i in np.ndindex(batch)])


def common_causes(found: Sequence[list[str]]) -> list[str]:
    """Those of every matrix of a batch. One that fits without a fault may just not have met it."""
    candidates = dict.fromkeys(cause for causes in found for cause in causes)
    return [c for c in candidates if all(c in causes or c.partition("+")[0] in causes for causes in found)]


def products(session: BaseSession, feeds: Mapping[str, np.ndarray]) -> list[FoundProduct]:
    """Those of a session that has just run on `feeds`."""
    (route, model), arrays = session._runner.segment(*session._request(None, feeds))
    if route.rest is not None or route.in_numpy or route.state or not model.outputs:
        return []
    bindings = model.bind(arrays) or {}
    given, views, source = dict(zip(model.inputs, arrays, strict=False)), [], model.outputs[0]
    while isinstance(source.op, ops.Reshape | ops.Transpose):
        views.append((source.op, resolve(source.inputs[0].shape, bindings)))
        source = source.inputs[0]
    found = []
    for tensor in reference.ordered(model.outputs):
        if isinstance(tensor.op, ops.Product | ops.Convolution):
            x, b, zero_point = reference.run(tensor.inputs[:3], given, bindings)
            found.append(
                FoundProduct(
                    tensor,
                    tensor.op.with_sizes(partial(value_of, bindings=bindings)),
                    x,
                    b,
                    int(zero_point),
                    views if tensor is source else None,
                )
            )
    return found
