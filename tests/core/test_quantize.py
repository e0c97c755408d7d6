"""`quantize`, against worked examples and ONNX's own operators."""

import numpy as np
import oracle
import pytest

import lowp

X = np.random.default_rng(0).standard_normal((4, 5, 60)).astype(np.float32)


@pytest.fixture(params=["onnx.reference", "onnxruntime"])
def onnx_operator(request):
    """Runs one operator, by name, on arrays."""
    helper, library = pytest.importorskip("onnx.helper"), pytest.importorskip(request.param)

    def run(name, inputs, outputs, **attributes):
        feeds = {f"x{index}": np.asarray(value) for index, value in enumerate(inputs)}
        results = [f"y{index}" for index in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(name, list(feeds), results, **attributes)],
            name,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for k, v in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(result) for result in results],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        if request.param == "onnxruntime":
            return library.InferenceSession(model.SerializeToString()).run(None, feeds)
        return library.ReferenceEvaluator(model).run(None, feeds)

    return run


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_given_parameters_match_quantize_linear(onnx_operator, dtype, axis):
    steps = np.arange(X.shape[axis]) if axis else np.array(3)
    scale, zero_point = np.float32((steps + 1) / 128), np.asarray(steps * 2, dtype)
    x = np.concatenate([X, np.round(X * 256) / 256])  # with many ties
    q = lowp.quantize(x, dtype=dtype, axis=axis, scale=scale, zero_point=zero_point)
    oracle.assert_same(q.values, *onnx_operator("QuantizeLinear", (x, scale, zero_point), 1, axis=axis or 0))
    floats = onnx_operator("DequantizeLinear", (q.values, scale, zero_point), 1, axis=axis or 0)
    oracle.assert_same(q.dequantize(), *floats)


@pytest.mark.parametrize("x", [X, abs(X) + 1, -abs(X), X * 1e-20], ids=["mixed", "positive", "negative", "tiny"])
def test_asymmetric_matches_dynamic_quantize_linear(onnx_operator, x):
    q = lowp.quantize(x, dtype=np.uint8, symmetric=False)
    expected = onnx_operator("DynamicQuantizeLinear", [x], 3)
    for found, wanted in zip((q.values, q.scale, q.zero_point), expected, strict=True):
        oracle.assert_same(found, wanted)


@pytest.mark.parametrize(
    ("x", "options", "values", "scale", "zero_point"),
    [
        ([-254, 1, 3, 100], {}, [-127, 0, 2, 50], 2, 0),
        ([-254, 100], {"dtype": np.uint8}, [1, 178], 2, 128),
        ([-10, 500], {"symmetric": False}, [-128, 127], 2, -123),
        ([510, 510], {"symmetric": False, "dtype": np.uint8}, [255, 255], 2, 0),
        ([[0, 0], [127, -1]], {"axis": 0}, [[0, 0], [127, -1]], [1, 1], [0, 0]),
        ([0, 0], {"symmetric": False}, [-128, -128], 1, -128),
        ([3e38, -3e38], {"scale": 2**-100, "zero_point": -5}, [127, -128], 2**-100, -5),
        (254, {}, 127, 2, 0),
        ([], {}, [], 1, 0),
    ],
)
def test_worked_examples(x, options, values, scale, zero_point):
    q = lowp.quantize(np.float32(x), **options)
    assert (q.values.tolist(), q.scale.tolist(), q.zero_point.tolist()) == (values, scale, zero_point)
    assert (q.values.dtype, q.scale.dtype) == (options.get("dtype", np.int8), np.float32)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("size", [1e-30, 1, 8e37])
def test_a_round_trip_is_within_half_a_step(symmetric, size):
    x = X * np.float32(size)
    q = lowp.quantize(x, axis=1, symmetric=symmetric)
    assert (abs(q.dequantize().astype(float) - x) <= 0.501 * q.scale[:, None]).all()
    oracle.assert_same(x, X * np.float32(size))
