"""Small seeded models, with the operators and the forms of published ones. Each function gives feeds for its file."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
from onnx_models.building import parsed
from onnxruntime import quantization
from tflite_models import cases
from tflite_models.building import Model, table

NORMALIZE = """
    {y}_mean = ReduceMean <axes = [-1]> ({x})
    {y}_centred = Sub({x}, {y}_mean)
    {y}_square = Pow({y}_centred, two)
    {y}_variance = ReduceMean <axes = [-1]> ({y}_square)
    {y}_safe = Add({y}_variance, epsilon)
    {y}_spread = Sqrt({y}_safe)
    {y}_unit = Div({y}_centred, {y}_spread)
    {y} = Mul({y}_unit, gain)
"""
PROJECT = """
    {y}_flat = MatMul(x, {y}_weights)
    {y}_heads = Reshape({y}_flat, heads)
    {y} = Transpose <perm = {order}> ({y}_heads)
"""
ENCODER = f"""encoder (int64[batch, tokens] ids) => (float[batch, tokens, 48] y) {{
    embedded = Gather(vocabulary, ids)
    {NORMALIZE.format(x="embedded", y="x")}
    {PROJECT.format(y="query", order=[0, 2, 1, 3])}
    {PROJECT.format(y="key", order=[0, 2, 3, 1])}
    {PROJECT.format(y="value", order=[0, 2, 1, 3])}
    scores = MatMul(query, key)
    scaled = Div(scores, two)
    attention = Softmax <axis = -1> (scaled)
    context = MatMul(attention, value)
    by_token = Transpose <perm = [0, 2, 1, 3]> (context)
    joined = Reshape(by_token, width)
    attended = Add(joined, x)
    wide = MatMul(attended, up)
    biased = Add(wide, bias)
    error = Erf(biased)
    gate = Add(error, one)
    active = Mul(biased, gate)
    narrow = MatMul(active, down)
    total = Add(narrow, attended)
    {NORMALIZE.format(x="total", y="y")}
}}"""
CLASSIFIER = """classifier (float[batch, 3, 19, 19] images) => (float[batch, 10] y) {
    stem = Conv <pads = [1, 1, 1, 1]> (images, filters, bias)
    active = Relu(stem)
    pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (active)
    spread = Conv <group = 20, pads = [1, 1, 1, 1]> (pooled, depthwise)
    mixed = Conv(spread, pointwise, bias)
    residual = Add(mixed, pooled)
    mean = GlobalAveragePool(residual)
    flat = Flatten(mean)
    logits = Gemm(flat, classes)
    y = Softmax(logits)
}"""


def _weights(random, **shapes):
    return {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def dynamic_encoder(path):
    random = np.random.default_rng(0)
    constants = _weights(random, vocabulary=(50, 48), gain=48, up=(48, 100), bias=100, down=(100, 48))
    constants |= _weights(random, **{f"{name}_weights": (48, 48) for name in ("query", "key", "value")})
    constants |= {"one": np.float32(1), "two": np.float32(2), "epsilon": np.float32(1e-12)}
    onnx.save(parsed(ENCODER, heads=np.array([0, 0, 2, 24]), width=np.array([0, 0, 48]), **constants), path)
    quantization.quantize_dynamic(path, path, ["MatMul"], per_channel=True, reduce_range=True)
    return {"ids": random.integers(0, 50, (2, 21))}


def static_classifier(path):
    random = np.random.default_rng(1)
    shapes = {"filters": (20, 3, 3, 3), "depthwise": (20, 1, 3, 3), "pointwise": (20, 20, 1, 1), "classes": (20, 10)}
    onnx.save(parsed(CLASSIFIER, **_weights(random, bias=20, **shapes)), path)
    feeds = {"images": random.normal(size=(2, 3, 19, 19)).astype(np.float32)}
    calibration = SimpleNamespace(get_next=partial(next, iter([feeds]), None))
    quantization.quantize_static(path, path, calibration, per_channel=True)
    return feeds


def inverted_residual(path):
    m, same = Model(), (cases.SAME, (1, 1))
    x = m.random_input("int8", (1, 9, 9, 20))
    filters, options = cases.weights(m, x, (36, 1, 1, 20), 0, 20, "plain"), cases.window("Conv2DOptions", *same)
    y = m.add("CONV_2D", [x, *filters], m.result("int8"), options)
    filters = cases.weights(m, y, (1, 3, 3, 36), 3, 9, "plain")
    y = m.add("DEPTHWISE_CONV_2D", [y, *filters], m.result("int8"), cases.window("DepthwiseConv2DOptions", *same))
    y = m.add("CONV_2D", [y, *cases.weights(m, y, (20, 1, 1, 36), 0, 36, "plain")], m.result("int8"), options)
    y = m.add("ADD", [x, y], m.result("int8"))
    y = m.add("AVERAGE_POOL_2D", [y], options=cases.window("Pool2DOptions", *same, FilterHeight=3, FilterWidth=3))
    m.add("SOFTMAX", [y], m.tensor("int8", 1 / 256, -128), table("SoftmaxOptions", Beta=1.0))
    path.write_bytes(bytes(m))
    return m.feeds


BUILDERS = {"encoder.onnx": dynamic_encoder, "classifier.onnx": static_classifier, "block.tflite": inverted_residual}
