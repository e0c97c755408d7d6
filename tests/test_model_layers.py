"""`session.layers()`: each layer alone gives the tensor that the format's own runtime gives."""

import numpy as np
import pytest
from onnx_models.building import assert_same, codes, parsed, runtime, scales
from tflite_models import cases

import lowp

CODE_CASES = [name for name in cases.CASES if "float32" not in name]
PRODUCT_CASES = [name for name in CODE_CASES if any(word in name for word in ("convolutions", "connected", "matmul"))]


def replayed(session, feeds):
    """Checks each prepared layer against the session's tensors, and gives them all."""
    items = session.layers()
    assert [item.name for item in items] == session.lowp_nodes
    tensors = session.run([name for item in items for name in (item.input, item.output)], feeds)
    for item, x, y in zip(items, tensors[::2], tensors[1::2], strict=True):
        if item.layer:
            assert_same(item.layer(item.as_input(x)), item.as_output(y))
            assert lowp.diagnose(item.as_output(y), item.layer, item.as_input(x), scale=item.scale).exact
    return items


@pytest.mark.parametrize("name", PRODUCT_CASES)
def test_tflite(name):
    """tflite_models holds these same tensors to LiteRT's."""
    model = cases.build(name)
    items = replayed(lowp.tflite.Session(bytes(model)), model.feeds)
    assert items
    assert all(item.layer for item in items if item.operator != "BATCH_MATMUL")


def qdq(layer, x_shape, w_shape, axis, *, before="", after="", **constants):
    """`layer` makes `y` from `x_real`, `w_real` and `bias_real`."""
    random = np.random.default_rng(0)
    channels = w_shape[axis]
    x_scale, w_scale = scales(random), scales(random, channels, 0.002)
    text = f"""m (uint8{list(x_shape)} x) => (uint8 out) {{
        real = DequantizeLinear(x, x_scale, x_zero)
        {before}
        w_real = DequantizeLinear<axis = {axis}>(w, w_scale, w_zero)
        bias_real = DequantizeLinear<axis = 0>(bias, bias_scale)
        {layer if before else layer.replace("x_real", "real")}
        {after}
        out = QuantizeLinear({"z" if after else "y"}, y_scale, y_zero)
    }}"""
    constants |= {"x_scale": x_scale, "x_zero": np.uint8(120), "y_scale": np.float32(0.02), "y_zero": np.uint8(99)}
    constants |= {"w": codes(random, w_shape, np.int8) // 2, "w_scale": w_scale, "w_zero": np.zeros(channels, np.int8)}
    constants |= {"bias": random.integers(-999, 999, channels, np.int32), "bias_scale": x_scale * w_scale}
    model = parsed(text, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model, {"x": codes(random, x_shape, np.uint8)}


IMAGE, FILTERS = (2, 4, 8, 7), (6, 4, 3, 3)
CONV = "y = Conv<{}>(x_real, w_real, bias_real)"
QDQ = {
    "padded": qdq(CONV.format("pads = [0, 1, 2, 0], dilations = [1, 2]"), IMAGE, FILTERS, 0, after="z = Relu(y)"),
    "upper": qdq(CONV.format('auto_pad = "SAME_UPPER", strides = [2, 2]'), IMAGE, FILTERS, 0),
    "lower": qdq(CONV.format('auto_pad = "SAME_LOWER", strides = [2, 2]'), IMAGE, FILTERS, 0),
    "clipped": qdq(CONV.format("group = 2"), IMAGE, (6, 2, 3, 3), 0, after="z = Clip(y, , top)", top=np.float32(0.3)),
    "line": qdq(CONV.format("strides = [2], pads = [1, 0]"), (2, 4, 9), (6, 4, 3), 0),
    "transposed": qdq(
        "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 2], dilations = [2, 1], output_padding = [1, 0]>"
        "(x_real, w_real, bias_real)",
        IMAGE,
        (4, 6, 3, 2),
        1,
    ),
    "gemm": qdq("y = Gemm<transA = 1, transB = 1>(x_real, w_real, bias_real)", (9, 5), (6, 9), 0),
    "flattened": qdq("y = MatMul(x_real, w_real)", (2, 3, 4), (12, 5), 1, before="x_real = Flatten(real)"),
}


@pytest.mark.parametrize("name", QDQ)
def test_a_qdq_layer_runs_from_codes_to_codes(name):
    model, feeds = QDQ[name]
    session = lowp.onnx.Session(model)
    (item,) = replayed(session, feeds)
    assert (item.input, item.output) == ("x_real" if name == "flattened" else "x", "out")
    (x,), (in_floats,) = session.run([item.input], feeds), runtime(model, fuse=False).run(None, feeds)
    assert np.abs(item.layer(item.as_input(x)).astype(int) - item.as_output(in_floats)).max() <= 1


def test_a_float_bias_leaves_a_layer_with_float_results():
    model, feeds = qdq("y = Gemm(x_real, w_real, c)", (4, 9), (9, 6), 1, c=np.arange(6, dtype=np.float32))
    (item,) = replayed(lowp.onnx.Session(model), feeds)
    assert (item.output, item.scale, item.layer(feeds["x"]).dtype) == ("y", None, np.float32)


def test_onnx_s_integer_operators():
    random = np.random.default_rng(0)
    text = """m (uint8[1, 2, 5, 5] x, float[3, 5] f) => (uint8[1, 3, 5, 4] z, int32[3, 4] d, int32[1, 3, 5, 5] s) {
        y = QLinearConv<pads = [1, 1, 1, 1]>(x, one, middle, w, small, zeros, one, middle, bias)
        z = QLinearMatMul(y, one, middle, b, tiny, middle, one, middle)
        c = ConvInteger(x, w, middle)
        s = MatMulInteger(y, y, middle)
        q, scale, zero = DynamicQuantizeLinear(f)
        d = MatMulInteger(q, b, zero, middle)
    }"""
    constants = {"one": np.float32(1), "tiny": np.float32(0.004), "middle": np.uint8(128), "zeros": np.int8([0, 0, 0])}
    constants |= {"w": codes(random, (3, 2, 3, 3), np.int8), "b": codes(random, (5, 4), np.uint8)}
    small = scales(random, 3, 0.002)
    model = parsed(text, **constants, small=small, bias=np.int32([900, -70, 0]))
    feeds = {"x": codes(random, (1, 2, 5, 5), np.uint8), "f": random.normal(size=(3, 5)).astype(np.float32)}
    items = replayed(lowp.onnx.Session(model), feeds)
    found = [(item.input, item.output, item.layer is not None) for item in items]
    assert found == [("x", "y", True), ("y", "z", True), ("x", "c", True), ("y", "s", False), ("q", "d", False)]
    assert_same(items[0].scale, small.astype(np.float64))
