"""Finds attention where a model spells it out: a product, perhaps scales and masks, softmax, and a product.

The operator only takes over as the producer of the last product. What it bypasses runs if something else reads it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from lowp._graph import build, functions, ops
from lowp._graph.operators.attention import attend
from lowp._graph.primitives import FLOAT32
from lowp._graph.sizes import Shape, count, is_one, same
from lowp._graph.tensor import Source, Tensor, constant, placeholder, select
from lowp._spec.attention import Zeroed

_SWAMPS_ANY_SCORE = -1e30  # so adding it is the same as putting it in the score's place
_MOST_STEPS = 4  # of scales and masks, to look through in telling the scores from what is added to them


def product_or_attention(shares: Tensor, value: Tensor, mask_as_bias: Callable[..., Tensor] = select) -> Tensor:
    """`build.matmul(shares, value)`, but for rounding. `mask_as_bias` is a `select` that layers may share."""
    product = build.matmul(shares, value)
    found = _Finder((*product.shape[:-1], shares.shape[-1]), mask_as_bias).attention(shares, value)
    return product if found is None else found


def _is(x: Tensor, primitive: str) -> bool:
    return isinstance(x.op, ops.Map) and x.op.primitive == primitive


def _unshaped(x: Tensor) -> Tensor:
    while isinstance(x.op, ops.Reshape):
        x = x.inputs[0]
    return x


def _is_scalar(x: Tensor) -> bool:
    return all(map(is_one, x.shape))


@cache
def _softmax_template() -> Tensor:
    return functions.softmax(placeholder("scores", (2,), FLOAT32))


def _is_built_like(x: Tensor, template: Tensor, found: dict[Tensor, Tensor]) -> bool:
    """Whether `x` has the template's operators, with each reduction along its last axis.

    `found` gains the tensor that stands for each of the template's.
    """
    if template in found:
        return found[template] is x
    found[template] = x
    match template.op:
        case ops.Input():
            return True
        case ops.ConstantArray(value):
            return x.value is not None and not x.ndim and bool(x.value == value)
        case ops.Map(primitive):
            is_alike = _is(x, primitive) and x.dtype == template.dtype
        case ops.Reduce(kind):
            is_alike = isinstance(x.op, ops.Reduce) and (x.op.kind, x.op.axes) == (kind, (x.ndim - 1,))
    return is_alike and all(_is_built_like(*pair, found) for pair in zip(x.inputs, template.inputs, strict=True))


def _before_softmax(shares: Tensor) -> Tensor | None:
    found: dict[Tensor, Tensor] = {}
    if not _is_built_like(shares, _softmax_template(), found):
        return None
    return next(x for template, x in found.items() if isinstance(template.op, ops.Input))


def _before_clearing_nan(x: Tensor) -> Tensor | None:
    """PyTorch writes `where(isnan(shares), 0, shares)`."""
    if not _is(x, "select"):
        return None
    condition, zero, shares = x.inputs
    is_nan = _is(condition, "not_equal") and condition.inputs == (shares, shares)
    return shares if is_nan and zero.value is not None and not zero.value.any() else None


def _steps_to_product(x: Tensor, most: int = _MOST_STEPS) -> int:
    """How many Maps lie between it and the nearest float product."""
    x = _unshaped(x)
    if isinstance(x.op, ops.MatMul):
        return 0
    if not most or not isinstance(x.op, ops.Map):
        return _MOST_STEPS + 1
    return 1 + min(_steps_to_product(source, most - 1) for source in x.inputs)


def _swamps(x: Tensor) -> bool:
    return x.value is not None and bool(np.all(x.value <= _SWAMPS_ANY_SCORE))


def _unrepeated(x: Tensor, axis: int) -> Tensor:
    """`x` with each head only once, if the graph makes it by repeating heads along `axis`. Or else `x` itself."""
    source = _unshaped(x)
    if isinstance(x.op, ops.Transpose):
        return build.transpose(_unrepeated(x.inputs[0], x.op.axes[axis]), x.op.axes)
    if not isinstance(source.op, ops.Broadcast):
        return _unrepeated(source, axis) if source is not x and source.shape == x.shape else x
    (single,) = source.inputs
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    if source.shape == x.shape and single.shape == (*before, 1, *after):
        return single
    if source.ndim == single.ndim == x.ndim + 1 and single.shape == (*before, source.shape[axis], 1, *after):
        return build.reshape(single, (*before, source.shape[axis], *after))
    return x


class _Finder:
    """It walks back from the last product, and gathers the operator's terms."""

    def __init__(self, shape: Shape, mask_as_bias: Callable[..., Tensor]) -> None:
        self._shape = shape  # of the scores
        self._mask_as_bias = mask_as_bias
        self._scale = constant(1, FLOAT32)
        self._biases: list[tuple[Tensor, Shape]] = []  # each with the leading axes that it broadcasts to
        self._bypassed: list[Tensor] = []

    def attention(self, shares: Tensor, value: Tensor) -> Tensor | None:
        shares, zeroed = _unshaped(shares), Zeroed.WITHOUT_KEYS
        if (cleared := _before_clearing_nan(shares)) is not None:
            shares, zeroed = _unshaped(cleared), Zeroed.UNDEFINED
        scores = _before_softmax(shares)
        if scores is None or scores.shape[-1] != self._shape[-1]:
            return None
        self._bypassed.append(shares)
        product = _unshaped(self._unscaled(self._unbiased(scores)))
        if not isinstance(product.op, ops.MatMul) or not self._are_scores(product):
            return None
        self._bypassed.append(product)
        # A batch and its heads may be one axis in the products, and two where a mask is added.
        frame = max([self._shape[:-2], *(axes for _, axes in self._biases)], key=len)
        query = _in_frame(self._unscaled(product.inputs[0]), product.shape[:-2], frame)
        key = _in_frame(self._transposed(product.inputs[1]), product.shape[:-2], frame)
        value = _in_frame(value, self._shape[:-2], frame)
        fewer_keys, fewer_values = _unrepeated(key, 1), _unrepeated(value, 1)
        if fewer_keys.shape[1] == fewer_values.shape[1]:
            key, value = fewer_keys, fewer_values
        if key.shape[1] == 0:
            return None
        biases = [x if len(axes) == 2 and axes == frame else _in_frame(x, axes, frame) for x, axes in self._biases]
        bias = reduce(Tensor.__add__, biases) if biases else None
        y = attend(query, key, value, self._scale, bias=bias, zeroed=zeroed)
        y = replace(y, label=self._label(y))
        return build.reshape(build.transpose(y, (0, 2, 1, 3)), (*self._shape[:-1], value.shape[3]))

    def _label(self, y: Tensor) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(source for x in [*reversed(self._bypassed), y] for source in x.label))

    def _are_scores(self, x: Tensor) -> bool:
        """Whether it has one element for each score, so that nothing after it broadcasts it."""
        return x.shape[-2:] == self._shape[-2:] and bool(count(x.shape) == count(self._shape))

    def _unbiased(self, x: Tensor) -> Tensor:
        while True:
            x = _unshaped(x)
            if not self._are_scores(x) or (parts := self._scores_and_bias(x)) is None:
                return x
            self._bypassed.append(x)
            self._biases.append((parts[1], x.shape[:-2]))
            x = parts[0]

    def _scores_and_bias(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        if _is(x, "add"):
            scores, bias = sorted(x.inputs, key=_steps_to_product)
            return scores, bias
        if _is(x, "select"):
            condition, if_true, if_false = x.inputs
            if _swamps(if_false):
                return if_true, self._mask_as_bias(condition, 0, if_false)
            if _swamps(if_true):
                return if_false, self._mask_as_bias(condition, if_true, 0)
        return None

    def _unscaled(self, x: Tensor) -> Tensor:
        """The same but for any scalar factors, which join the scale."""
        if isinstance(x.op, ops.Reshape | ops.Transpose):
            source = self._unscaled(x.inputs[0])
            return x if source is x.inputs[0] else replace(x, inputs=(source,))
        if _is(x, "divide") and _is_scalar(x.inputs[1]):
            rest, self._scale = x.inputs[0], self._scale / build.reshape(x.inputs[1], ())
        elif _is(x, "multiply") and any(map(_is_scalar, x.inputs)):
            rest, factor = x.inputs if _is_scalar(x.inputs[1]) else x.inputs[::-1]
            self._scale = self._scale * build.reshape(factor, ())
        else:
            return x
        self._bypassed.append(x)
        return build.reshape(self._unscaled(rest), x.shape)

    def _transposed(self, keys: Tensor) -> Tensor:
        """The keys as rows, not columns. If the graph transposes them, that is undone."""
        keys = self._unscaled(keys)
        source = _unshaped(keys)
        *batch, depth, length = keys.shape
        swapped = (*range(keys.ndim - 2), keys.ndim - 1, keys.ndim - 2)
        if not isinstance(source.op, ops.Transpose) or source.shape[-2:] != (depth, length):
            return build.transpose(keys, swapped)
        *axes, last_but_one, last = source.op.axes
        rows = build.transpose(source.inputs[0], (*axes, last, last_but_one))
        return _reshaped(rows, (*batch, length, depth))


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """It passes over earlier reshapes, which might need a copy that this one does not."""
    return x if same(x.shape, shape) else build.reshape(_unshaped(x), shape)


def _in_frame(x: Tensor, axes: Shape, frame: Shape) -> Tensor:
    """Matrices whose batch broadcasts to `axes`, with a batch and heads that together are `frame`."""
    matrix = (1, 1, *x.shape)[-2:]
    whole = x if x.shape == (*axes, *matrix) else build.broadcast(x, (*axes, *matrix))
    return _reshaped(whole, (count(frame[:1]), count(frame[1:]), *matrix))
