"""float16 graphs: native, computed in float32, and float16 wherever a user sees them."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models.building import MICROSOFT, assert_same, codes, model, node, on_runtime, one_node

from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def halves(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16)


def run_natively(proto, feeds, names=None):
    session = Session(proto)
    assert all(step.native for step in session.explain(feeds))
    return session.run(names, feeds)


def assert_same_bits(found, expected):
    assert_same(found, expected)
    assert_same(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


def test_every_float16_widens(kernel):
    (found,) = run_natively(one_node("Cast", {"x": EVERY_HALF}, to=TensorProto.FLOAT), {"x": EVERY_HALF})
    with np.errstate(invalid="ignore"):
        assert_same_bits(found, EVERY_HALF.astype(np.float32))


def test_a_cast_rounds_to_the_nearest_float16(kernel):
    """Each float16, each tie between two, the floats beside those, and floats of any size."""
    with np.errstate(all="ignore"):
        exact = EVERY_HALF.astype(np.float32)
        centres = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, np.float32([65520, -65520])]).view(np.int32)
        anywhere = codes(np.random.default_rng(0), 10_001, np.int32)
        x = np.concatenate([centres - 1, centres, centres + 1, anywhere]).view(np.float32)
        expected = x.astype(np.float16)
    assert_same_bits(run_natively(one_node("Cast", {"x": x}, to=TensorProto.FLOAT16), {"x": x})[0], expected)


def test_only_casts_and_outputs_are_rounded():
    feeds = {"x": np.float16([2048, 60000])}
    nodes = [
        node("Add", "x k", "sum"),
        node("Sub", "sum x", "y"),
        node("Cast", "sum", "wide", to=TensorProto.FLOAT),
        node("CastLike", "wide x", "narrow"),
        node("Sub", "narrow x", "z"),
    ]
    proto = model(nodes, feeds, {"k": np.float16([1, 60000])}, "y z")
    y, z, inner = run_natively(proto, feeds, ["y", "z", "sum"])
    assert_same(y, np.float16([1, 60000]))
    assert_same(z, np.float16([0, np.inf]))
    assert_same(inner, np.float16([2048, np.inf]))


def test_a_small_encoder_is_one_graph_for_all_lengths(graphs):
    constants = {"table": halves(0, 50, 32), "w": halves(1, 32, 32), "gain": halves(2, 32), "bias": halves(3, 32)}
    nodes = [
        node("Gather", "table ids", "x"),
        node("Shape", "x", "shape"),
        node("ConstantOfShape", "shape", "ones", value=helper.make_tensor("", TensorProto.FLOAT16, [1], [1])),
        node("MatMul", "x w", "mixed"),
        node("BiasGelu", "mixed bias", "active", domain=MICROSOFT),
        node("Add", "active ones", "raised"),
        node("LayerNormalization", "raised gain bias", "normal"),
        node("Concat", "past normal", "y", axis=0),
    ]
    proto = model(nodes, {"ids": np.arange(3), "past": halves(0, 3, 32)}, constants)
    for port in proto.graph.input:
        port.type.tensor_type.shape.dim[0].dim_param = port.name
    session = Session(proto)
    for length in (5, 9, 17):
        feeds = {"ids": np.arange(length) * 7 % 50, "past": halves(length, length + 2, 64)[:, ::2]}
        np.testing.assert_allclose(session.run(None, feeds)[0], on_runtime(proto, feeds), 4e-3, 4e-3, strict=True)
    assert len(graphs) == 1
    assert all(step.native for step in session.explain(feeds))


def test_a_node_in_numpy_takes_and_gives_float16():
    feeds = {"x": halves(0, 4, 3, 3)}
    nodes = [node("Mul", "x x", "square"), node("Atanh", "x", "angle"), node("Add", "angle square", "y")]
    with np.errstate(all="ignore"):
        expected = np.float16(np.arctanh(feeds["x"]) + np.float32(feeds["x"]) ** 2)
    np.testing.assert_allclose(Session(model(nodes, feeds)).run(None, feeds)[0], expected, 2e-3, strict=True)


def test_a_result_has_the_dtype_of_the_operand_that_onnx_names():
    feeds = {"half": halves(0, 2, 8), "full": np.float32(halves(1, 2, 8))}
    nodes = [node("Pow", "full two", "y"), node("RMSNormalization", "full gain", "z"), node("Less", "half two", "b")]
    proto = model(nodes, feeds, {"two": np.float16(2), "gain": halves(2, 8)}, "y z b", opset=23)
    assert [y.dtype for y in run_natively(proto, feeds)] == [np.float32, np.float16, bool]


def test_float16_scales_still_give_an_integer_layer():
    rng = np.random.default_rng(0)
    feeds, w = {"x": codes(rng, (3, 40), np.int8)}, codes(rng, (40, 5), np.int8)
    nodes = [node("DequantizeLinear", "x s", "a"), node("DequantizeLinear", "w s", "b"), node("MatMul", "a b", "y")]
    session, scale = Session(model(nodes, feeds, {"w": w, "s": np.float16(0.013)})), np.float32(np.float16(0.013))
    expected = np.float32(feeds["x"].astype(int) @ w) * (scale * scale)
    assert_same(session.run(None, feeds)[0], np.float16(expected))
    assert session.lowp_nodes == ["y"]
    assert any(" product" in step.kernel and "float" not in step.kernel for step in session.explain(feeds))
    (item,) = session.layers()
    assert_same(item.layer(feeds["x"]), expected)
