"""Whole models, as onnxruntime's quantizer writes them."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx_models.building import declare, model, node, on_runtime
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from lowp.onnx import Session

rng = np.random.default_rng(0)
FEEDS = {"x": rng.normal(size=(4, 3, 12, 12)).astype(np.float32)}
LAYERS = ["stem", "depthwise", "squeeze", "hidden", "head"]


@pytest.fixture
def float_path(tmp_path):
    """A CNN with the usual operators of MobileNet, Inception and squeeze-and-excite blocks, and then an MLP."""
    shapes = {"w1": (8, 3, 3, 3), "b1": 8, "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (144, 16), "b4": 16}
    shapes |= {"w5": (10, 16), "b5": 10}
    weights_rng = np.random.default_rng(1)
    constants = {name: weights_rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    constants |= {"zero": np.float32(0), "six": np.float32(6), "border": np.array([0, 0, 1, 1, 0, 0, 1, 1])}
    nodes = [
        node("Conv", "x w1 b1", "c1", name="stem", pads=[1, 1, 1, 1]),
        node("Clip", "c1 zero six", "r1"),
        node("MaxPool", "r1", "p1", kernel_shape=[2, 2], strides=[2, 2]),
        node("Pad", "p1 border", "padded"),
        node("Conv", "padded w2", "c2", name="depthwise", group=8),
        node("LeakyRelu", "c2", "r2", alpha=0.1),
        node("GlobalAveragePool", "r2", "mean"),
        node("Conv", "mean w3", "c3", name="squeeze"),
        node("Sigmoid", "c3", "gate"),
        node("Mul", "r2 gate", "gated"),
        node("Add", "gated p1", "sum"),
        node("Concat", "sum r2", "joined", axis=1),
        node("AveragePool", "joined", "p2", kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", "p2", "flat"),
        node("MatMul", "flat w4", "m4", name="hidden"),
        node("Add", "m4 b4", "a4"),
        node("Relu", "a4", "r4"),
        node("Gemm", "r4 w5 b5", "logits", name="head", transB=1),
        node("Softmax", "logits", "y"),
    ]
    for unnamed in nodes:
        unnamed.name = unnamed.name or unnamed.output[0]
    proto = model(nodes, FEEDS, constants, opset=17)
    proto.graph.output[0].CopyFrom(declare("y", np.empty((4, 10), np.float32)))
    onnx.save(proto, tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


def assert_agrees_with_onnxruntime(path, tolerance):
    session = Session(path)
    assert len(session.lowp_nodes) == len(LAYERS)
    assert all(map(str.startswith, session.lowp_nodes, LAYERS))
    np.testing.assert_allclose(session.run(None, FEEDS)[0], on_runtime(onnx.load(path), FEEDS), atol=tolerance)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize(
    "options",
    [
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
        # With 7-bit weights, onnxruntime's kernels for int8 weights cannot saturate on AVX2.
        {"reduce_range": True},
        {"reduce_range": True, "per_channel": True, "activation_type": QuantType.QUInt8},
        {"reduce_range": True, "extra_options": {"ActivationSymmetric": True}},
        {"reduce_range": True, "extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
    ],
)
def test_quantize_static(float_path, form, options):
    path = float_path.with_name("static.onnx")
    quantize_static(float_path, path, SimpleNamespace(get_next=partial(next, iter([FEEDS]), None)), form, **options)
    assert_agrees_with_onnxruntime(path, tolerance=3 / 255)


def test_quantize_dynamic(float_path):
    path = float_path.with_name("dynamic.onnx")
    quantize_dynamic(float_path, path, weight_type=QuantType.QUInt8)
    assert_agrees_with_onnxruntime(path, tolerance=0.005)
