import importlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator
from onnx_models.building import (
    MICROSOFT,
    assert_same,
    codes,
    eight_bit,
    on_lowp,
    on_runtime,
    one_node,
    requantized,
    rngs,
    scales,
)

from lowp.onnx import Session

OPERATORS = ["ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"]
sizes = st.integers(1, 9)


@pytest.mark.parametrize("op_type", OPERATORS)
def test_onnx_node_tests_pass(op_type):
    # Importing a module registers its cases. `collect_testcases` would import every operator's, which is slow.
    importlib.import_module(f"{node_cases.__name__}.{op_type.lower()}")
    cases = [case for case in node_cases._NodeTestCases if case.model.graph.node[0].op_type == op_type]
    assert cases
    for case in cases:
        session = Session(case.model)
        assert len(session.lowp_nodes) == 1
        for inputs, (expected,) in case.data_sets:
            feeds = {value.name: array for value, array in zip(case.model.graph.input, inputs, strict=True)}
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected, case.name, strict=True)


@st.composite
def products(draw):
    """Operands, and the shapes of their scales and zero points."""
    rng, m, k, n = draw(rngs), draw(sizes), draw(sizes), draw(sizes)
    a_batch, b_batch = draw(st.sampled_from([((), ()), ((2, 3), ()), ((), (2,)), ((2, 1), (3,))]))
    a, b = codes(rng, (*a_batch, m, k), draw(eight_bit)), codes(rng, (*b_batch, k, n), draw(eight_bit))
    per_a = draw(st.sampled_from([(), (1,), (*a_batch, m, 1) if a_batch else (m,)]))
    per_b = draw(st.sampled_from([(), (1,), (*b_batch, 1, n) if b_batch else (n,)]))
    return rng, a, b, per_a, per_b


def along_rows(values):
    return values[:, None] if values.ndim == 1 else values


def exact_product(a, a_zero_point, b, b_zero_point):
    return (a.astype(np.int64) - along_rows(a_zero_point)) @ (b.astype(np.int64) - b_zero_point)


@given(products(), st.booleans(), st.booleans())
def test_matmul_integer_equals_int64(product, has_a_zero_point, has_b_zero_point):
    rng, a, b, per_a, per_b = product
    a_zero_point, b_zero_point = codes(rng, per_a, a.dtype), codes(rng, per_b, b.dtype)
    constants = {
        "b": b,
        "za": a_zero_point if has_a_zero_point else None,
        "zb": b_zero_point if has_b_zero_point else None,
    }
    expected = exact_product(a, a_zero_point * has_a_zero_point, b, b_zero_point * has_b_zero_point)
    assert_same(on_lowp(one_node("MatMulInteger", {"a": a}, constants), {"a": a}), expected.astype(np.int32))


@given(products(), eight_bit)
def test_qlinear_matmul_equals_its_definition(product, y_dtype):
    rng, a, b, per_a, per_b = product
    sa, za, sb, zb = scales(rng, per_a), codes(rng, per_a, a.dtype), scales(rng, per_b), codes(rng, per_b, b.dtype)
    sy, zy = scales(rng, around=0.2), codes(rng, (), y_dtype)
    proto = one_node("QLinearMatMul", {"a": a}, {"sa": sa, "za": za, "b": b, "sb": sb, "zb": zb, "sy": sy, "zy": zy})
    assert_same(on_lowp(proto, {"a": a}), requantized(exact_product(a, za, b, zb), along_rows(sa) * sb / sy, zy))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((4,), (4, 3)), ((2, 4), (4,)), ((4,), (4,)), ((4,), (2, 4, 3)), ((0, 4), (4, 3))]
)
def test_vectors_and_empty_operands_follow_numpy(a_shape, b_shape):
    rng = np.random.default_rng(0)
    feeds = {"a": codes(rng, a_shape, np.uint8), "b": codes(rng, b_shape, np.int8)}
    expected = feeds["a"].astype(np.int32) @ feeds["b"].astype(np.int32)
    assert_same(on_lowp(one_node("MatMulInteger", feeds), feeds), expected)


def test_a_sum_past_int32_is_an_error_that_names_the_node():
    feeds = {"a": np.full((1, 40_000), 255, np.uint8), "b": np.full((40_000, 1), 255, np.uint8)}
    with pytest.raises(OverflowError, match=r"int32(.|\n)*node 'deep' \(MatMulInteger\)"):
        on_lowp(one_node("MatMulInteger", feeds, name="deep"), feeds)


@st.composite
def convolutions(draw):
    rng, rank, groups = draw(rngs), draw(st.integers(1, 2)), draw(st.integers(1, 3))

    def per_axis(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    in_channels, out_channels = per_axis(1, 3, 2)
    attributes = {"group": groups, "strides": per_axis(1, 3), "dilations": per_axis(1, 2)}
    auto_pad = draw(st.sampled_from(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    attributes |= {"pads": per_axis(0, 2, 2 * rank)} if auto_pad == "NOTSET" else {"auto_pad": auto_pad}
    x = codes(rng, (draw(st.integers(1, 2)), groups * in_channels, *per_axis(5, 9)), draw(eight_bit))
    w = codes(rng, (groups * out_channels, in_channels, *per_axis(1, 3)), draw(eight_bit))
    return rng, x, w, draw(st.sampled_from([(), (len(w),)])), attributes


def exact_convolution(x, x_zero_point, w, w_zero_point, attributes):
    """ONNX's reference Conv in float64, which holds these sums exactly."""
    feeds = {"x": x.astype(float) - x_zero_point, "w": (w.astype(float).T - w_zero_point).T}
    return ReferenceEvaluator(one_node("Conv", feeds, **attributes)).run(None, feeds)[0].astype(np.int32)


@given(convolutions())
def test_conv_integer_equals_the_float64_convolution(convolution):
    rng, x, w, per_w, attributes = convolution
    zx, zw = codes(rng, (), x.dtype), codes(rng, per_w, w.dtype)
    proto = one_node("ConvInteger", {"x": x}, {"w": w, "zx": zx, "zw": zw}, **attributes)
    assert_same(on_lowp(proto, {"x": x}), exact_convolution(x, zx, w, zw, attributes))


@given(convolutions(), eight_bit, st.booleans())
def test_qlinear_conv_equals_its_definition(convolution, y_dtype, has_bias):
    rng, x, w, per_w, attributes = convolution
    sx, zx, sw, zw = scales(rng), codes(rng, (), x.dtype), scales(rng, per_w), codes(rng, per_w, w.dtype)
    sy, zy, bias = scales(rng, around=0.2), codes(rng, (), y_dtype), rng.integers(-9999, 9999, len(w), np.int32)
    constants = {"sx": sx, "zx": zx, "w": w, "sw": sw, "zw": zw, "sy": sy, "zy": zy} | ({"c": bias} if has_bias else {})
    sums = np.moveaxis(exact_convolution(x, zx, w, zw, attributes), 1, -1) + bias * has_bias
    expected = np.moveaxis(requantized(sums, sx * sw / sy, zy), -1, 1)
    assert_same(on_lowp(one_node("QLinearConv", {"x": x}, constants, **attributes), {"x": x}), expected)


def test_a_convolution_follows_a_new_image_size_and_zero_point():
    rng = np.random.default_rng(0)
    w, attributes = codes(rng, (4, 2, 3, 3), np.int8), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}
    proto = one_node("ConvInteger", {"x": codes(rng, (1, 2, 1, 1), np.uint8), "w": w, "zx": np.uint8(0)}, **attributes)
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    proto.graph.initializer.extend(one_node("Identity", {}, {"w": w}).graph.initializer)
    session = Session(proto)
    for size, zx in [(6, np.uint8(3)), (7, np.uint8(3)), (7, np.uint8(200))]:
        x = codes(rng, (1, 2, size, size), np.uint8)
        assert_same(session.run(None, {"x": x, "zx": zx})[0], exact_convolution(x, zx, w, 0, attributes))


def test_a_bias_at_the_end_of_int32_does_not_wrap():
    feeds = {"x": np.full((1, 1, 2, 2), 200, np.uint8)}
    constants = {"sx": np.float32(1), "zx": np.uint8(0), "w": np.array([-100, 100], np.int8).reshape(2, 1, 1, 1)}
    constants |= {"sw": np.float32(2**-25), "zw": np.int8(0), "sy": np.float32(1), "zy": np.int8(0)}
    constants["c"] = np.array([-(2**31), 2**31 - 1], np.int32)
    y = on_lowp(one_node("QLinearConv", feeds, constants), feeds)
    assert_same(y, np.array([-64, 64], np.int8).repeat(4).reshape(1, 2, 2, 2))


def test_an_integer_convolution_in_three_dimensions_is_refused():
    feeds = {"x": np.ones((1, 1, 3, 3, 3), np.uint8), "w": np.ones((1, 1, 2, 2, 2), np.uint8)}
    with pytest.raises(NotImplementedError, match=r"one or two dimensions, but w has shape \(1, 1, 2, 2, 2\)"):
        on_lowp(one_node("ConvInteger", feeds), feeds)


@given(rngs, sizes, sizes, sizes, st.data())
def test_qgemm_equals_onnxruntime(rng, m, k, n, data):
    transposes = {name: data.draw(st.integers(0, 1)) for name in ("transA", "transB")}
    a = codes(rng, (k, m) if transposes["transA"] else (m, k), np.uint8)
    b = codes(rng, (n, k) if transposes["transB"] else (k, n), np.uint8)  # with int8, onnxruntime saturates on AVX2
    per_b, bias_shape = (
        data.draw(st.sampled_from([(), (n,)])),
        data.draw(st.sampled_from([None, (), (n,), (m, 1), (m, n)])),
    )
    constants = {"sa": scales(rng), "za": codes(rng, (), np.uint8), "b": b, "sb": scales(rng, per_b)}
    constants["zb"] = codes(rng, per_b, np.uint8)
    constants["c"] = None if bias_shape is None else rng.integers(-9999, 9999, bias_shape, np.int32)
    if data.draw(st.booleans()):
        constants |= {"sy": scales(rng, around=0.2), "zy": codes(rng, (), np.uint8)}
    alpha = data.draw(st.sampled_from([1.0, 0.3, -1.7]))
    proto = one_node("QGemm", {"a": a}, constants, domain=MICROSOFT, alpha=alpha, **transposes)
    assert_same(on_lowp(proto, {"a": a}), on_runtime(proto, {"a": a}))


@pytest.mark.parametrize("ending", [{}, {"zy": None}], ids=["left off", "omitted"])
def test_qgemm_without_a_zero_point_for_its_result_gives_floats_in_units_of_its_scale(ending):
    feeds, one = {"a": np.uint8([[1, 2]])}, np.float32(1)
    operands = {"sa": one, "za": np.uint8(0), "b": np.int8([[1, 0], [3, -4]]), "sb": one, "zb": np.int8(0)}
    constants = {**operands, "bias": np.int32([0, 1]), "sy": np.float32(2), **ending}
    proto = one_node("QGemm", feeds, constants, domain=MICROSOFT)
    assert_same(on_lowp(proto, feeds), np.float32([[3.5, -3.5]]))
    assert_same(on_runtime(proto, feeds), np.float32([[3.5, -3.5]]))
