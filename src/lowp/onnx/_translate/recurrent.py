"""LSTM, GRU and RNN. The input's share of every step is one product, and each direction is a recurrence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import build, functions
from lowp._graph.operators.recurrence import CellFunction, GateWeights, recurrence
from lowp._graph.primitives import FLOAT32, INT32
from lowp._graph.tensor import Tensor, clip, constant, fma, maximum, select
from lowp._spec.checks import check_choice
from lowp.onnx._node import Node
from lowp.onnx._translate.table import always, padded, translates
from lowp.onnx._translate.values import NoGraphForm, Value, real, tensor

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Activation] = {
    "relu": partial(maximum, 0),
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _lstm(activations: Sequence[Activation], products: list[Tensor], states: list[Tensor], inputs: list[Tensor]) -> Any:
    """Any inputs past the gates' are peepholes."""
    gate, squash, squash_memory = activations
    _, memory = states
    peepholes = inputs[4:]
    take, give, keep, new = (product + x for product, x in zip(products, inputs, strict=False))
    if peepholes:
        take, keep = fma(peepholes[0], memory, take), fma(peepholes[2], memory, keep)
    memory = fma(gate(keep), memory, gate(take) * squash(new))
    return gate(fma(peepholes[1], memory, give) if peepholes else give) * squash_memory(memory), memory


def _gru(activations: Sequence[Activation], products: list[Tensor], states: list[Tensor], inputs: list[Tensor]) -> Any:
    """The last input is the bias that is reset along with the last product."""
    gate, squash = activations
    keep, reset = (gate(products[number] + inputs[number]) for number in (0, 1))
    new = squash(fma(reset, products[2] + inputs[3], inputs[2]))
    return [fma(keep, states[0] - new, new)]


def _rnn(activations: Sequence[Activation], products: list[Tensor], _: list[Tensor], inputs: list[Tensor]) -> Any:
    return [activations[0](products[0] + inputs[0])]


class _CellKind(NamedTuple):
    cell: Callable[..., Sequence[Tensor]]
    gates: int
    states: int
    activations: tuple[str, ...]


_KINDS = {
    "GRU": _CellKind(_gru, 3, 1, ("sigmoid", "tanh")),
    "LSTM": _CellKind(_lstm, 4, 2, ("sigmoid", "tanh", "tanh")),
    "RNN": _CellKind(_rnn, 1, 1, ("tanh",)),
}


def lacking_activations(node: Node) -> list[str]:
    names = [name.decode() for name in node.attribute("activations", [])]
    return [name for name in names if name.lower() not in _ACTIVATIONS]


def _cell(node: Node, kind: _CellKind, direction: int) -> CellFunction:
    count, limit = len(kind.activations), node.attribute("clip")
    names = [name.decode().lower() for name in node.attribute("activations", [])][direction * count :][:count]
    activations = [_ACTIVATIONS[name] for name in names or kind.activations]
    if limit is not None:  # as in onnxruntime, an LSTM's memory is not clipped
        activations[:2] = [partial(_after_a_clip, function, limit) for function in activations[:2]]
    return partial(kind.cell, activations)


def _after_a_clip(function: Activation, limit: float, x: Tensor) -> Tensor:
    return function(clip(x, -limit, limit))


def _while_live(cell: CellFunction, products: list[Tensor], states: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The last input is 0 past a sequence's end, where the states stay as they are."""
    following = cell(products, states, inputs[:-1])
    return [select(inputs[-1] > 0, new, old) for new, old in zip(following, states, strict=True)]


def _row(x: Tensor, index: int) -> Tensor:
    return build.reshape(build.slice_axis(x, 0, index, index + 1 or None), x.shape[1:])


def _pieces(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [build.slice_axis(x, -1, number * width, (number + 1) * width) for number in range(count)]


def _stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    return build.concatenate([build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def _inputs(kind: _CellKind, products: Tensor, bias: Tensor | None, peepholes: Tensor | None) -> list[Tensor]:
    zeros = constant(np.zeros(2 * products.shape[-1], FLOAT32))
    biases = _pieces(build.reshape(zeros if bias is None else bias, zeros.shape), 2 * kind.gates)
    own = biases[: kind.gates]
    recurrent = biases[kind.gates :]
    others = []
    if kind.cell is _gru:
        others, recurrent[-1] = [recurrent[-1]], constant(0, FLOAT32)
    if peepholes is not None:
        others = _pieces(peepholes, 3)
    addends = build.concatenate([a + b for a, b in zip(own, recurrent, strict=True)], 0)
    return [*_pieces(products + addends, kind.gates), *others]


def _layer(
    node: Node, kind: _CellKind, x: Tensor, w: list[GateWeights], r: list[GateWeights], *optional: Any
) -> tuple[Tensor, ...]:
    bias, lengths, *firsts, peepholes = (None if value is None else tensor(value) for value in optional)
    direction = node.attribute("direction", "forward")
    check_choice("direction", direction, tuple(_BACKWARDS))
    backwards, units = _BACKWARDS[direction], len(r[0].values)
    if (
        x.ndim != 3
        or len(w) != len(backwards)
        or [m.values.shape[1] for m in w + r] != [kind.gates * units] * 2 * len(w)
    ):
        raise ValueError(f"X of shape {x.shape} and these weights do not fit a {direction} layer of {units} units")
    swapped = partial(build.transpose, axes=(1, 0, 2)) if node.attribute("layout") else lambda x: x
    x = swapped(x)
    steps, rows, _ = x.shape
    zeros = build.broadcast(constant(0, FLOAT32), (len(w), rows, units))
    states = [zeros if first is None else swapped(first) for first in firsts[: kind.states]]
    is_live = None
    if lengths is not None:
        is_live = build.reshape(functions.arange(steps, INT32), (steps, 1, 1)) < build.reshape(lengths, (rows, 1))
    sequences, lasts = [], []
    for number, is_backward in enumerate(backwards):
        in_order = partial(build.slice_axis, axis=0, start=None, stop=None, step=-1 if is_backward else 1)
        terms = (None if term is None else _row(term, number) for term in (bias, peepholes))
        cell, inputs = _cell(node, kind, number), _inputs(kind, w[number].times(x), *terms)
        if is_live is not None:
            cell, inputs = partial(_while_live, cell), [*inputs, is_live.cast(FLOAT32)]
        first = _stacked([_row(state, number) for state in states], 0)
        history = recurrence(cell, r[number], first, [in_order(term) if term.ndim == 3 else term for term in inputs])
        hidden = in_order(_row(build.transpose(build.slice_axis(history, 0, 1, None), (1, 0, 2, 3)), 0))
        last = _row(history, -1)
        sequences.append(hidden if is_live is None else select(is_live, hidden, 0))
        lasts.append(last if lengths is None else select(build.reshape(lengths, (rows, 1)) > 0, last, 0))
    y = _stacked(sequences, 1)
    ends = [swapped(_stacked([_row(last, state) for last in lasts], 0)) for state in range(kind.states)]
    return build.transpose(y, (2, 0, 1, 3)) if node.attribute("layout") else y, *ends


def _constant(value: Value) -> np.ndarray:
    array = tensor(value).value
    if array is None or not array.size:
        raise NoGraphForm
    return array


def _floats(weights: Value) -> list[GateWeights]:
    return [GateWeights(matrix.T) for matrix in _constant(real(weights))]


@translates(*_KINDS)
def float_layer(node: Node, x: Value, w: Value, r: Value, *optional: Any) -> tuple[Tensor, ...]:
    if node.kind == "GRU" and not node.attribute("linear_before_reset"):  # whose steps each have two products
        raise NoGraphForm
    return _layer(node, _KINDS[node.kind], real(x), _floats(w), _floats(r), *padded(optional, 5))


def _coded(codes: Value, *terms: Value) -> list[GateWeights]:
    values = _constant(codes)
    shape = len(values), values.shape[-1]
    scales, zero_points = (np.broadcast_to(_constant(term).reshape(len(values), -1), shape).copy() for term in terms)
    return list(map(GateWeights, values, scales, zero_points))


@translates("com.microsoft.DynamicQuantizeLSTM", multiplies_integers=always)
def dynamic_quantize_lstm(node: Node, x: Value, w: Value, r: Value, *others: Any) -> tuple[Tensor, ...]:
    optional = others[:5]
    w_terms = others[5:7]
    r_terms = others[7:]
    return _layer(node, _KINDS["LSTM"], real(x), _coded(w, *w_terms), _coded(r, *r_terms), *optional)
