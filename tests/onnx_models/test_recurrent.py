"""Recurrent layers against onnxruntime, and their native code against the graph's definition."""

import sys

import numpy as np
import pytest
from child import in_child
from guards import GuardedPolicy
from onnx_models.building import MICROSOFT, codes, model, node, runtime, scales

from lowp._cpu import memory
from lowp._graph import functions, reference
from lowp._graph.model import Model
from lowp._graph.operators.recurrence import GateWeights, recurrence
from lowp._graph.tensor import placeholder
from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
GATES = {"LSTM": 4, "DynamicQuantizeLSTM": 4, "GRU": 3, "RNN": 1}
DEPTH = 5


def layer(kind, units, optional, weights_dtype=np.int8, per_column=False, **attributes):
    """A model with open sizes, and a function that makes its feeds."""
    rng, columns = np.random.default_rng(0), GATES[kind] * units
    directions = 1 + (attributes.get("direction") == "bidirectional")

    def normal(*shape):
        return rng.normal(0, 0.4, shape).astype(np.float32)

    def feeds(steps, rows):
        lengths = np.int32([steps, *rng.integers(0, steps, rows - 1)])
        others = {"lengths": lengths, "h": normal(directions, rows, units), "c": normal(directions, rows, units)}
        return {"x": normal(steps, rows, DEPTH)} | {name: x for name, x in others.items() if name in optional.split()}

    constants = {"w": normal(directions, columns, DEPTH), "r": normal(directions, columns, units)}
    constants |= {"b": normal(directions, 2 * columns), "p": normal(directions, 3 * units)}
    inputs = f"x w r {optional}"
    if kind == "DynamicQuantizeLSTM":
        attributes["domain"], shape = MICROSOFT, (directions, columns) if per_column else (directions,)
        for name, depth in ("w", DEPTH), ("r", units):
            # Seven bits, since onnxruntime saturates without VNNI.
            constants[name] = codes(rng, (directions, depth, columns), weights_dtype) // 2
            constants[f"{name}s"] = scales(rng, shape, 0.004)
            constants[f"{name}z"] = np.full(shape, 0 if weights_dtype == np.int8 else 61, weights_dtype)
            inputs += f" {name}s {name}z"
    outputs = "y last memory" if "LSTM" in kind else "y last"
    used = {name: value for name, value in constants.items() if name in inputs.split()}
    proto = model([node(kind, inputs, outputs, hidden_size=units, **attributes)], feeds(2, 2), used, outputs)
    for port in proto.graph.input:
        for axis, name in {"x": {0: "steps", 1: "rows"}, "lengths": {0: "rows"}}.get(port.name, {1: "rows"}).items():
            port.type.tensor_type.shape.dim[axis].dim_param = name
    return proto, feeds


@pytest.mark.parametrize(
    ("kind", "units", "optional", "attributes"),
    [
        ("LSTM", 16, "", {}),
        ("LSTM", 19, "b lengths h c p", {"direction": "bidirectional"}),
        ("LSTM", 3, "b _ _ c", {"direction": "reverse", "clip": 0.3, "activations": ["Sigmoid", "Relu", "Tanh"]}),
        ("GRU", 21, "b lengths h", {"direction": "bidirectional", "linear_before_reset": 1}),
        ("RNN", 7, "b _ h", {"direction": "bidirectional", "activations": ["Tanh", "Relu"]}),
        ("DynamicQuantizeLSTM", 32, "b _ h c _", {"direction": "bidirectional", "per_column": True}),
        ("DynamicQuantizeLSTM", 18, "b _ _ _ p", {"weights_dtype": np.uint8}),
    ],
)
def test_a_layer_is_native_and_agrees_with_onnxruntime_at_every_size(graphs, kind, units, optional, attributes):
    proto, feeds = layer(kind, units, optional, **attributes)
    session, peer = Session(proto), runtime(proto)
    error = 5e-3 if kind == "DynamicQuantizeLSTM" else 1e-5  # a last bit can move a code
    for given in feeds(4, 2), feeds(9, 3), feeds(5, 1), feeds(1, 2):
        for found, expected in zip(session.run(None, given), peer.run(None, given), strict=True):
            np.testing.assert_allclose(found, expected, atol=error, strict=True)
    assert len(graphs) == 1
    assert "NumPy" not in [step.kernel for step in session.explain(given)]


def check_bits(units, dtype):
    rng, shape = np.random.default_rng(1), (units, 2 * units)
    weights = GateWeights(rng.standard_normal(shape, np.float32))
    if dtype != np.float32:
        weights = GateWeights(codes(rng, shape, dtype), scales(rng, shape[1], 0.01), codes(rng, shape[1], dtype))

    def cell(products, states, inputs):
        memory = states[1] * functions.sigmoid(products[0]) + inputs[0]
        return functions.tanh(memory + products[1]), memory

    sources = [placeholder(name, (count, 3, units), np.float32) for name, count in (("first", 2), ("x", 6))]
    y = recurrence(cell, weights, sources[0], sources[1:])
    feeds = {source: rng.standard_normal(source.shape, np.float32) for source in sources}
    np.testing.assert_array_equal(Model(sources, [y]).run(*feeds.values())[0], reference.run([y], feeds, {})[0])


@pytest.mark.parametrize(("units", "dtype"), [(21, np.float32), (21, np.uint8), (32, np.int8)])
def test_every_kernel_gives_the_definitions_bits(kernel, units, dtype):
    check_bits(units, dtype)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@in_child
def test_nothing_outside_a_buffer_is_touched(end):
    memory.policy = GuardedPolicy(end)
    check_bits(21, np.float32)
    check_bits(21, np.uint8)
