"""The operators around the products, against onnxruntime."""

import math
import platform
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from onnx_models.building import (
    MICROSOFT,
    assert_same,
    assert_within_one_code,
    codes,
    eight_bit,
    model,
    node,
    on_lowp,
    on_runtime,
    one_node,
    rngs,
    runtime,
    scales,
)

from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")


def both(op_type, feeds, constants=None, **options):
    proto = one_node(op_type, feeds, constants, **options)
    return on_lowp(proto, feeds), on_runtime(proto, feeds)


def coding(rng, name, dtype, around=0.02):
    return {f"s{name}": scales(rng, around=around), f"z{name}": codes(rng, (), dtype)}


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))
    kernel = draw(st.lists(st.integers(1, 3), min_size=rank, max_size=rank))
    attributes = {"kernel_shape": kernel, "strides": [draw(st.integers(1, 3)) for _ in kernel]}
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, taps - 1)) for taps in 2 * kernel]
        attributes["ceil_mode"] = draw(st.integers(0, 1))
        attributes["dilations"] = [draw(st.integers(1, 2)) for _ in kernel]
    else:
        # With a longer stride, onnxruntime makes the padding negative.
        attributes |= {"auto_pad": auto_pad, "strides": list(map(min, kernel, attributes["strides"]))}
    return (2, 3, *(draw(st.integers(5, 8)) for _ in kernel)), attributes


@given(rngs, pools(), st.sampled_from([np.int8, np.uint8, np.float32]))
def test_max_pool(rng, pool, dtype):
    shape, attributes = pool
    assert_same(*both("MaxPool", {"x": codes(rng, shape, np.int8).astype(dtype)}, opset=22, **attributes))


def test_max_pool_with_indices():
    feeds = {"x": np.random.default_rng(0).normal(size=(1, 2, 4, 4)).astype(np.float32)}
    proto = model([node("MaxPool", "x", "y at", kernel_shape=[2, 2], strides=[2, 2])], feeds, outputs="y at")
    for found, expected in zip(Session(proto).run(None, feeds), runtime(proto).run(None, feeds), strict=True):
        assert_same(found, expected)


@given(rngs, pools(), st.integers(0, 1))
def test_average_pool(rng, pool, count_include_pad):
    shape, attributes = pool
    feeds = {"x": rng.normal(size=shape).astype(np.float32)}
    found, expected = both("AveragePool", feeds, opset=22, count_include_pad=count_include_pad, **attributes)
    np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


def test_erf_is_within_a_relative_7e_7():
    x = np.concatenate([np.linspace(-5, 5, 100_001), np.geomspace(1e-30, 1, 999), [np.inf, -np.inf, np.nan]])
    feeds = {"x": x.astype(np.float32)}
    expected = np.array([math.erf(value) for value in feeds["x"]], np.float32)
    np.testing.assert_allclose(on_lowp(one_node("Erf", feeds), feeds), expected, rtol=7e-7, strict=True)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_softmax_family_follows_its_opset(op_type, opset, axis):
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)}
    np.testing.assert_allclose(*both(op_type, feeds, opset=opset, axis=axis), rtol=1e-5, strict=True)


@pytest.mark.parametrize("opset", [11, 15])
def test_batch_normalization_uses_only_the_stored_statistics(opset):
    rng = np.random.default_rng(0)
    constants = {name: scales(rng, 3, around=1) for name in ("gain", "bias", "mean", "variance")}
    feeds = {"x": rng.normal(size=(2, 3, 4)).astype(np.float32)}
    np.testing.assert_allclose(*both("BatchNormalization", feeds, constants, opset=opset, momentum=0.9), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "dtype", "per"),
    [
        ({"opset": 10}, np.uint8, ()),
        ({"opset": 11}, np.int8, ()),
        ({"opset": 13}, np.int8, (3,)),
        ({"opset": 13, "axis": 0}, np.uint8, (2,)),
        ({"opset": 17, "domain": MICROSOFT}, np.uint16, ()),
        ({"opset": 21, "axis": 2, "block_size": 2}, np.int8, (2, 3, 2)),
    ],
)
def test_conversions_at_every_opset(options, dtype, per):
    rng = np.random.default_rng(0)
    constants = {"scale": scales(rng, per), "zero_point": codes(rng, per, dtype)}
    assert_same(*both("DequantizeLinear", {"x": codes(rng, (2, 3, 4), dtype)}, constants, **options))
    assert_same(*both("QuantizeLinear", {"x": rng.normal(size=(2, 3, 4)).astype(np.float32)}, constants, **options))


@pytest.mark.parametrize(
    ("real", "dtype", "per"),
    [(np.float32, np.int8, ()), (np.float32, np.int8, 6), (np.float32, np.int16, ()), (np.float16, np.int8, ())],
)
def test_quantize_linear_saturates_huge_values_and_rounds_ties_to_even(real, dtype, per):
    huge, low, high = np.finfo(real).max, np.iinfo(dtype).min, np.iinfo(dtype).max
    feeds = {"x": np.array([-np.inf, -huge, 0.25, 0.75, huge, np.inf], real)}
    constants = {"scale": np.full(per, 0.5, real), "zero_point": np.full(per, 3, dtype)}
    proto = one_node("QuantizeLinear", feeds, constants, axis=0)
    assert_same(on_lowp(proto, feeds), np.array([low, low, 3, 5, high, high], dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize(
    ("real", "shape", "attributes"),
    [
        (np.float32, (2,), {"axis": 0}),
        (np.float32, (2,), {"axis": -2, "precision": TensorProto.FLOAT16}),
        (np.float32, (2, 2), {"axis": 1, "block_size": 2}),
        (np.float16, (2,), {"axis": 0}),
    ],
)
def test_quantize_linear_saturates_under_scales_far_apart(real, shape, attributes, dtype):
    row_scales = np.array([[2.0**-13], [2.0**12]], real)
    huge, low, high = np.finfo(real).max, np.iinfo(dtype).min, np.iinfo(dtype).max
    feeds = {"x": np.array([[-huge, 2.0**-12, huge], [-np.inf, 2.0**13, np.inf]], real)}
    scale = np.tile(row_scales, len(shape)).reshape(shape)
    constants = {"scale": scale, "zero_point": np.full(shape, 3, dtype)}
    proto = one_node("QuantizeLinear", feeds, constants, opset=23, **attributes)
    assert_same(on_lowp(proto, feeds), np.array([[low, 5, high]] * 2, dtype))


@pytest.mark.parametrize(("groups", "per_group"), [(1, 2), (2, 1), (2, 2), (4, 1)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_conv_transpose_in_groups(groups, per_group, has_bias):
    rng = np.random.default_rng(0)
    constants = {"w": scales(rng, (4, per_group, 3, 2)), "b": scales(rng, groups * per_group) if has_bias else None}
    attributes = {"group": groups, "strides": [2, 2], "pads": [1, 0, 1, 0], "output_padding": [1, 0]}
    feeds = {"x": scales(rng, (2, 4, 3, 3), around=1)}
    np.testing.assert_allclose(*both("ConvTranspose", feeds, constants, **attributes), rtol=1e-5, strict=True)


@pytest.mark.parametrize("axes", [[2, 0], [-1, -2]])
def test_unsqueeze_takes_its_axes_in_any_order(axes):
    feeds = {"x": np.arange(6).reshape(3, 2)}
    assert_same(*both("Unsqueeze", feeds, opset=11, axes=axes))
    assert_same(*both("Unsqueeze", feeds, {"axes": np.array(axes)}))


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("op_type", "gates", "activations"),
    [("LSTM", 4, ["Sigmoid", "Tanh", "Tanh"]), ("GRU", 3, ["Sigmoid", "Tanh"]), ("RNN", 1, ["Tanh"])],
)
def test_recurrent_layers_are_right_or_refused(op_type, gates, activations, opset):
    rng = np.random.default_rng(0)
    weights = {"w": scales(rng, (2, 4 * gates, 3)), "r": scales(rng, (2, 4 * gates, 4))}
    feeds = {"x": scales(rng, (5, 2, 3), around=1), **weights}  # weights that are fed keep it in NumPy

    def run(lengths=(5, 5), **options):
        constants = {"b": None, "lengths": np.int32(lengths)}
        return both(op_type, feeds, constants, opset=opset, hidden_size=4, direction="bidirectional", **options)

    np.testing.assert_allclose(*run(activations=2 * activations), atol=1e-6, strict=True)
    with pytest.raises(NotImplementedError, match=r"sequence_lens=\[5, 3\]"):
        run(lengths=(5, 3))
    with pytest.raises(NotImplementedError, match=r"clip=0\.5"):
        run(clip=0.5)
    with pytest.raises(NotImplementedError, match=op_type):
        run(activations=2 * ["Relu", *activations[1:]])


@given(rngs, eight_bit)
def test_qlinear_add_on_every_pair_of_codes(rng, dtype):
    b, a = np.meshgrid(*2 * [np.arange(256, dtype=np.uint8).view(dtype)])
    constants = {**coding(rng, "a", dtype), "b": b, **coding(rng, "b", dtype), **coding(rng, "y", dtype, 0.04)}
    found, expected = both("QLinearAdd", {"a": a}, constants, domain=MICROSOFT)
    # On other CPUs onnxruntime's kernel rounds its intermediate values differently.
    has_avx2 = platform.system() == "Linux" and " avx2 " in Path("/proc/cpuinfo").read_text()
    (assert_same if has_avx2 and platform.machine() == "x86_64" else assert_within_one_code)(found, expected)


@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize("shapes", [((2, 3, 4, 5), (3, 1, 1)), ((), (4,)), ((), ())])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_binary_operators_broadcast(op_type, shapes, dtype):
    rng = np.random.default_rng(0)
    a, b = (codes(rng, shape, dtype) for shape in shapes)
    constants = {**coding(rng, "a", dtype), "b": b, **coding(rng, "b", dtype), "sy": scales(rng, around=0.1)}
    assert_within_one_code(*both(op_type, {"a": a}, constants, domain=MICROSOFT))


@given(rngs, eight_bit, st.integers(0, 1), st.lists(st.integers(1, 7), min_size=3, max_size=4))
def test_qlinear_global_average_pool(rng, dtype, channels_last, shape):
    constants = coding(rng, "x", dtype) | coding(rng, "y", dtype)
    feeds = {"x": codes(rng, shape, dtype)}
    assert_same(*both("QLinearGlobalAveragePool", feeds, constants, domain=MICROSOFT, channels_last=channels_last))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "strides": [2, 2], "channels_last": 1}),
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearSigmoid", {}),
    ],
)
def test_unary_operators(op_type, attributes, dtype):
    rng = np.random.default_rng(1)
    constants = coding(rng, "x", dtype) | coding(rng, "y", dtype)
    assert_within_one_code(
        *both(op_type, {"x": codes(rng, (2, 4, 6, 6), dtype)}, constants, domain=MICROSOFT, **attributes)
    )


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax(opset):
    rng = np.random.default_rng(0)
    feeds = {"x": codes(rng, (2, 3, 4), np.uint8)}
    constants = coding(rng, "x", np.uint8) | {"sy": np.float32(1 / 256), "zy": np.uint8(0)}
    softmax = node("QLinearSoftmax", "x sx zx sy zy", "y", domain=MICROSOFT, axis=1, opset=opset)
    proto = model([softmax], feeds, constants)
    assert_within_one_code(on_lowp(proto, feeds), on_runtime(proto, feeds))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_qlinear_concat_and_where(dtype):
    rng = np.random.default_rng(0)
    a, b = ({name: codes(rng, (3, 8), dtype), **coding(rng, name, dtype)} for name in "ab")
    y = coding(rng, "y", dtype, 0.04)
    assert_within_one_code(*both("QLinearConcat", {}, y | a | b, domain=MICROSOFT, axis=1))
    assert_within_one_code(*both("QLinearWhere", {"pick": rng.random((3, 8)) < 0.5}, a | b | y, domain=MICROSOFT))


@pytest.mark.parametrize("opset", [12, 16])
def test_roi_align_has_the_coordinates_of_its_opset(opset):
    feeds = {"x": scales(np.random.default_rng(0), (2, 2, 7, 8), around=1)}
    boxes = {"boxes": np.float32([[0, 0, 5, 5], [1, 2, 6.5, 4]]), "images": np.int64([0, 1])}
    found, expected = both("RoiAlign", feeds, boxes, opset=opset, output_height=2, output_width=2, sampling_ratio=2)
    np.testing.assert_allclose(found, expected, 1e-5, strict=True)


@pytest.mark.parametrize("axes", [[1, 0], [-1, 0], [-4, -1], None])
def test_squeeze_in_numpy_takes_its_axes_in_any_order(axes):
    assert_same(*both("Squeeze", {"x": np.ones((1, 1, 3, 1), np.float16)}, opset=11, axes=axes))


@pytest.mark.parametrize(
    "op_type", ["CumSum", "ReduceL1", "ReduceLogSum", "ReduceMean", "ReduceSum", "ReduceSumSquare"]
)
def test_float16_is_summed_in_float32(op_type):
    x = scales(np.random.default_rng(0), (3000, 3), around=2).astype(np.float16)
    axis = np.int64(0 if op_type == "CumSum" else [0])
    np.testing.assert_allclose(*both(op_type, {"x": x}, {"axis": axis}, opset=18), 1e-3, strict=True)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (2, 3)])
def test_top_k_may_choose_nothing(shape):
    feeds = {"x": np.ones(shape, np.float32)}
    proto = model([node("TopK", "x k", "y at")], feeds, {"k": np.int64([0])}, outputs="y at")
    for found, expected in zip(Session(proto).run(None, feeds), runtime(proto).run(None, feeds), strict=True):
        assert_same(found, expected)
