"""LSTM layers, unrolled over time. One product gives all the gates their input terms for the whole sequence."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tflite

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32, INT64
from lowp._graph.tensor import Coding, Tensor, clip, constant, minimum, select
from lowp._spec.checks import limits
from lowp._spec.stages import FixedPoint
from lowp.tflite import _dynamic
from lowp.tflite._fixed_point import Multiplier, inverse_sqrt, rescale, shift_right, times
from lowp.tflite._floats import activate
from lowp.tflite._gates import SIGMOID_MIRROR, TANH_MIRROR, TANH_START, cell_table, gate_table
from lowp.tflite._node import TfliteNode, Translator, Unsupported, coding_of

MAX_STEPS = 4096

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)  # the gates
# Places among the operator's inputs. The first four each start a group with one for every gate.
_INPUT_WEIGHTS = 1
_RECURRENT_WEIGHTS = 5
_BIASES = 12
_NORM_WEIGHTS = 20
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_PROJECTION = 16
_PROJECTION_BIAS = 17
_OUTPUT_STATE = 18
_CELL_STATE = 19

_GATE_SCALE = np.float32(2**-12)
_NORM_EPSILON = 1e-8


class _State(NamedTuple):
    output: Tensor
    cell: Tensor


class _Layer:
    """What the float and integer forms share. Without an input gate, 1 less the forget gate stands for it."""

    def __init__(self, node: TfliteNode, options: Any) -> None:
        self.node, self.options = node, options
        self.gates = list(range(_FORGET if node.optional(_INPUT_WEIGHTS) is None else _INPUT, 4))
        self.input_weights = self.group(_INPUT_WEIGHTS)
        self.recurrent_weights = self.group(_RECURRENT_WEIGHTS)
        if any(w.ndim == 1 for w in self.recurrent_weights):
            raise Unsupported("with diagonal recurrent weights")
        self.cells, self.width = map(int, self.recurrent_weights[0].shape)
        if any(w.ndim != 2 or w.shape[0] != self.cells for w in (*self.input_weights, *self.recurrent_weights)):
            raise ValueError(f"each of its gates' weights must be a matrix of {self.cells} rows")
        self.has_norm = node.optional(_NORM_WEIGHTS + _FORGET) is not None
        self.has_projection = node.optional(_PROJECTION) is not None
        self.peepholes = {gate: w for gate, place in _PEEPHOLES.items() if (w := node.optional(place)) is not None}

    def group(self, first: int) -> list[Tensor]:
        return [self.node.input(first + gate) for gate in self.gates]

    def part(self, joined: Tensor, gate: int) -> Tensor:
        start = self.gates.index(gate) * self.cells
        return build.slice_axis(joined, -1, start, start + self.cells)

    def input_terms(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def step(self, input_terms: Tensor, state: _State) -> _State:
        raise NotImplementedError


class _FloatLayer(_Layer):
    """Its weights are floats, or codes of dynamic range."""

    def __init__(self, node: TfliteNode, options: Any) -> None:
        super().__init__(node, options)
        self._product = partial(_dynamic.product, is_asymmetric=options.AsymmetricQuantizeInputs())
        self._recurrent = _columns(self.recurrent_weights)
        self._projection = _columns([node.input(_PROJECTION)]) if self.has_projection else None

    def input_terms(self, x: Tensor) -> Tensor:
        terms = self._product(x, _columns(self.input_weights))
        return terms if self.has_norm else terms + build.concatenate(self.group(_BIASES), 0)

    def _gate(self, sums: Tensor, gate: int, cell: Tensor) -> Tensor:
        y, node = self.part(sums, gate), self.node
        if gate in self.peepholes:
            y = y + cell * _dynamic.real(self.peepholes[gate])
        if self.has_norm:
            y = functions.layer_norm(y, node.input(_NORM_WEIGHTS + gate), node.input(_BIASES + gate), _NORM_EPSILON)
        return activate(y, self.options) if gate == _CELL else functions.sigmoid(y)

    def step(self, input_terms: Tensor, state: _State) -> _State:
        gate = partial(self._gate, input_terms + self._product(state.output, self._recurrent))
        forget = gate(_FORGET, state.cell)
        admit = gate(_INPUT, state.cell) if _INPUT in self.gates else 1 - forget
        cell = _limited(forget * state.cell + admit * gate(_CELL, state.cell), self.options.CellClip())
        output = gate(_OUTPUT, cell) * activate(cell, self.options)
        if self._projection is None:
            return _State(output, cell)
        output = self._product(output, self._projection)
        bias = self.node.optional(_PROJECTION_BIAS)
        return _State(_limited(output if bias is None else output + bias, self.options.ProjClip()), cell)


class _IntegerLayer(_Layer):
    """int8 inputs and outputs, with int16 gates and cells. LiteRT works out these multipliers in float32."""

    def __init__(self, node: TfliteNode, options: Any, batch: int) -> None:
        super().__init__(node, options)
        inner = node.file.intermediates(node.operator)
        if len(inner) != 5:
            raise Unsupported(f"on int8, with {len(inner)} intermediate tensors in place of 5")
        self._hidden = coding_of(inner[4])
        self._output = coding_of(node.input(_OUTPUT_STATE, [INT8]))
        self._scales = {gate: coding_of(inner[gate]).scale if self.has_norm else _GATE_SCALE for gate in self.gates}
        cell_scale = coding_of(node.input(_CELL_STATE, [INT16])).scale
        self._cell_bits = 15 + round(math.log2(cell_scale))  # before the point
        if not 0 <= self._cell_bits <= 6 or abs(math.log2(cell_scale) + 15 - self._cell_bits) >= 1e-3:
            raise ValueError(f"its cell state's scale, {cell_scale}, must be a power of two from 2**-15 to 2**-9")
        self._cell_clip = _clip_in_codes(options.CellClip(), cell_scale, INT16)
        self._recurrent = self._gate_product(self.recurrent_weights, self._output, None, INT32)
        self._gate_table = constant(gate_table())
        self._cell_table = constant(cell_table(self._cell_bits))
        self._rows_at_once = batch if node.kind == "LSTM" or options.TimeMajor() else 1

    def _gate_product(
        self, weights: list[Tensor], source: Coding, bias: np.ndarray | None, dtype: np.dtype
    ) -> Callable[[Tensor], Tensor]:
        scales = [coding_of(w).scale * source.scale / self._scales[g] for g, w in zip(self.gates, weights, strict=True)]
        stage = FixedPoint.from_scale(np.repeat(scales, self.cells), dtype=dtype)
        return partial(build.product, b=_columns(weights), a_zero_point=source.zero_point, bias=bias, output=stage)

    def input_terms(self, x: Tensor) -> Tensor:
        biases = [self.node.constant(_BIASES + gate, "bias") for gate in self.gates]
        bias = None if self.has_norm else np.concatenate(biases)
        return self._gate_product(self.input_weights, coding_of(x), bias, INT16)(x)

    def _peephole(self, gate: int, cell: Tensor) -> Tensor:
        """LiteRT takes the output's width for the cells', so after a projection it reaches only the first cells."""
        w = self.peepholes[gate]
        if w.dtype != INT16 or w.value is None or self.width > self.cells:
            raise Unsupported("with these peephole weights")
        spread = np.zeros(self._rows_at_once * self.cells, np.int32)
        spread[: self._rows_at_once * self.width] = np.tile(w.value[: self.width], self._rows_at_once)
        scale = np.float32(2.0 ** (self._cell_bits - 15) * float(coding_of(w).scale) / float(self._scales[gate]))
        return rescale(cell * spread.reshape(-1, self.cells), Multiplier.of(scale))

    def _normalized(self, y: Tensor, gate: int) -> Tensor:
        """The mean has 10 bits after the point."""
        w = self.node.input(_NORM_WEIGHTS + gate, [INT16])
        bias = self.node.input(_BIASES + gate, [INT32])
        mean = (build.reduce("sum", y, [-1]).cast(INT64) << 10) / self.cells
        squares = build.reduce("sum", (y * y).cast(INT64), [-1])
        variance = ((squares * (2**20 // self.cells) - mean * mean) >> 20).cast(INT32)
        variance = select(variance < 1, max(1, int(np.float32(10_000) * coding_of(w).scale)), variance)
        is_large = variance >= 2**29
        root, shift = inverse_sqrt(select(is_large, variance >> 2, variance))
        normal = shift_right(times((y << 10) - mean.cast(INT32), root), shift + is_large.cast(INT32))
        fraction, exponent = Multiplier.of(coding_of(w).scale)
        return _saturated(rescale(shift_right(normal * w.cast(INT32) + bias, 10), Multiplier(fraction, exponent + 12)))

    def _gate(self, sums: Tensor, gate: int, cell: Tensor) -> Tensor:
        y = self.part(sums, gate)
        if gate in self.peepholes:
            y = _saturated(y + self._peephole(gate, cell))
        y = self._normalized(y, gate) if self.has_norm else y
        start, mirror = _gate_function(gate)
        return _mirrored(build.gather(self._gate_table, abs(y) + start), y, mirror)

    def _gates(self, sums: Tensor) -> Callable[[int, Tensor], Tensor]:
        """A function of a gate's number and the cells."""
        if self.peepholes or self.has_norm:
            return partial(self._gate, sums)
        starts = np.repeat([_gate_function(gate)[0] for gate in self.gates], self.cells)
        joined = build.gather(self._gate_table, abs(sums) + starts)
        return lambda gate, _: _mirrored(self.part(joined, gate), self.part(sums, gate), _gate_function(gate)[1])

    def step(self, input_terms: Tensor, state: _State) -> _State:
        gate = self._gates(_saturated(input_terms.cast(INT32) + self._recurrent(state.output)))
        cell = state.cell.cast(INT32)
        forget = gate(_FORGET, cell)
        admit = gate(_INPUT, cell) if _INPUT in self.gates else (2**15 - 1) - forget
        cell = shift_right(forget * cell, 15) + shift_right(admit * gate(_CELL, cell), 15 + self._cell_bits)
        cell = _limited(_saturated(cell), self._cell_clip)
        magnitude = minimum(abs(cell), self._cell_table.shape[0] - 1)
        squashed = _mirrored(build.gather(self._cell_table, magnitude), cell, TANH_MIRROR)
        hidden = rescale(gate(_OUTPUT, cell) * squashed, Multiplier.of(np.float32(2**-30 / float(self._hidden.scale))))
        return _State(self._projected(hidden), cell.cast(INT16))

    def _projected(self, hidden: Tensor) -> Tensor:
        """Before a projection, LiteRT gives the hidden codes the opposite of their zero point."""
        node = self.node
        zero_point = -self._hidden.zero_point if self.has_projection else self._hidden.zero_point
        codes = clip(hidden + zero_point, *limits(INT8)).cast(INT8)
        if not self.has_projection:
            return codes
        w = node.input(_PROJECTION, [INT8])
        bias = None if node.optional(_PROJECTION_BIAS) is None else node.constant(_PROJECTION_BIAS, "bias")
        reach = _clip_in_codes(self.options.ProjClip(), node.coding.scale, INT8)
        stage = FixedPoint.from_scale(
            coding_of(w).scale * self._hidden.scale / self._output.scale,
            zero_point=self._output.zero_point,
            clamp=(-reach, reach) if reach else None,
        )
        return build.product(codes, build.transpose(w, (1, 0)), a_zero_point=zero_point, bias=bias, output=stage)


def _columns(weights: list[Tensor]) -> Tensor:
    return build.transpose(_dynamic.stacked(weights), (1, 0))


def _gate_function(gate: int) -> tuple[int, int]:
    """Where it starts in the gates' table, and its mirror."""
    return (TANH_START, TANH_MIRROR) if gate == _CELL else (0, SIGMOID_MIRROR)


def _mirrored(entries: Tensor, x: Tensor, mirror: int) -> Tensor:
    return select(x < 0, mirror - entries.cast(INT32), entries.cast(INT32))


def _saturated(x: Tensor) -> Tensor:
    return clip(x, *limits(INT16))


def _limited(x: Tensor, reach: float) -> Tensor:
    return clip(x, -reach, reach) if reach > 0 else x


def _clip_in_codes(reach: float, scale: np.float32, dtype: np.dtype) -> int:
    return int(min(float(np.float32(reach) / scale), limits(dtype)[1])) if reach > 0 else 0


def _unrolled(node: TfliteNode, x: Tensor, options: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Each step's output for `x` of shape (time, batch, features), and the two new states."""
    steps, batch, features = map(int, x.shape)
    if not 0 < steps <= MAX_STEPS:
        raise ValueError(f"its sequence must have 1 to {MAX_STEPS} steps, not {steps}")
    layer = _FloatLayer(node, options) if x.dtype == FLOAT32 else _IntegerLayer(node, options, batch)
    stored = node.input(_OUTPUT_STATE), node.input(_CELL_STATE)
    state = _State(build.reshape(stored[0], (batch, layer.width)), build.reshape(stored[1], (batch, layer.cells)))
    terms, outputs = layer.input_terms(build.reshape(x, (steps * batch, features))), []
    for step in range(steps):
        state = layer.step(build.slice_axis(terms, 0, step * batch, (step + 1) * batch), state)
        outputs.append(state.output)
    return outputs, [build.reshape(new, old.shape) for new, old in zip(state, stored, strict=True)]


def _input(node: TfliteNode, rank: int) -> Tensor:
    x = node.input(0, (INT8, FLOAT32))
    if x.ndim != rank:
        raise ValueError(f"its input must have {rank} axes, but has the shape {x.shape}")
    return x


def _one_step(node: TfliteNode) -> list[Tensor]:
    options = node.options("LSTMOptions")
    if options.KernelType() != tflite.LSTMKernelType.FULL:
        raise Unsupported("with the basic kernel")
    x = _input(node, 2)
    outputs, states = _unrolled(node, build.reshape(x, (1, *x.shape)), options)
    return outputs + states


def _sequence(node: TfliteNode) -> list[Tensor]:
    options = node.options("UnidirectionalSequenceLSTMOptions")
    time_first = (0, 1, 2) if options.TimeMajor() else (1, 0, 2)
    outputs, states = _unrolled(node, build.transpose(_input(node, 3), time_first), options)
    steps = [build.transpose(build.reshape(y, (1, *y.shape)), time_first) for y in outputs]
    return [build.concatenate(steps, time_first[0]), *states]


TRANSLATORS: dict[str, Translator] = {"LSTM": _one_step, "UNIDIRECTIONAL_SEQUENCE_LSTM": _sequence}
STATE_INPUTS: dict[str, tuple[int, ...]] = dict.fromkeys(TRANSLATORS, (_OUTPUT_STATE, _CELL_STATE))
