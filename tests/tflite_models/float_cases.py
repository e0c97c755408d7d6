"""Seeded models whose activations are floats: dynamic range, the operators around it, and detection."""

import itertools

import numpy as np
from flatbuffers import flexbuffers
from tflite_models.building import table
from tflite_models.cases import SAME, VALID, WINDOWS, case, window

FLOATS = ["float32"]


def weights(m, shape, axis, form):
    """Floats, or codes with one scale or with one for each channel."""
    reach = 2 / np.sqrt(np.prod(shape) / shape[axis])
    if form == "floats":
        return m.constant(m.floats(shape, reach))
    values = np.maximum(m.codes_of("int8", shape), -127)
    scale = m.random.uniform(0.5, 1, shape[axis] if form in ("per_channel", "int4") else 1) * reach / 128
    if form == "int4":
        return m.constant(values >> 4, scale * 16, axis=axis, int4=True)
    return m.constant(values.view(np.uint8) if form == "uint8" else values, scale, axis=axis)


@case(FLOATS, form=["per_channel", "per_tensor", "uint8", "int4"])
def dynamic_fully_connected(m, dtype, form):
    values = m.floats((3, 40, 18), 3) + m.floats((3, 40, 1), 4)
    values[0, 0], values[0, 1] = 0, np.linspace(-1, 1, 18)  # no range, and a zero point on a tie
    values[0, 2:4] = [-100, 155, *np.arange(-8, 8) + 0.5], [-127, 127, *np.arange(-8, 8) + 0.5]  # codes on ties
    x = m.input(values)
    for activation in range(4):
        flags = {"KeepNumDims": activation < 2, "AsymmetricQuantizeInputs": activation % 2}
        options = table("FullyConnectedOptions", FusedActivationFunction=activation, **flags)
        bias = m.constant(m.floats(33)) if activation else None
        m.add("FULLY_CONNECTED", [x, weights(m, (33, 18), 0, form), bias], options=options)


def convolutions(m, form):
    x = m.input(m.floats((2, 9, 10, 6), 3) + m.floats((2, 1, 1, 1), 2))
    for activation, geometry in enumerate(WINDOWS):
        options = window("Conv2DOptions", *geometry, FusedActivationFunction=activation)
        depth = 3 if activation == 3 and form == "per_channel" else 6  # in two groups
        m.add("CONV_2D", [x, weights(m, (10, 3, 2, depth), 0, form), m.floats(10)], options=options)
        if form != "per_tensor":
            times = 1 + activation % 2
            options = window("DepthwiseConv2DOptions", *geometry, DepthMultiplier=times)
            inputs = [x, weights(m, (1, 3, 3, 6 * times), 3, form), m.floats(6 * times)]
            m.add("DEPTHWISE_CONV_2D", inputs, options=options)


@case(FLOATS, form=["per_channel", "per_tensor"])
def dynamic_convolutions(m, dtype, form):
    convolutions(m, form)


@case(FLOATS)
def small_float_convolutions_beside_dynamic_ones(m, dtype):
    convolutions(m, "floats")
    m.add("FULLY_CONNECTED", [m.results[0], weights(m, (4, 10), 0, "per_tensor"), None])


@case(FLOATS)
def dynamic_embedding(m, dtype):
    for form in ("per_channel", "per_tensor"):
        m.add("EMBEDDING_LOOKUP", [m.input(np.int32([8, 0, 3])), weights(m, (9, 4), 0, form)], m.tensor(dtype))


@case(FLOATS, exact=False, form=["floats", "per_tensor"])
def float_batch_matmul(m, dtype, form):
    x = m.input(m.floats((2, 17, 17)))
    for left, right in itertools.product([False, True], repeat=2):
        options = table("BatchMatMulOptions", AdjX=left, AdjY=right, AsymmetricQuantizeInputs=left)
        m.add("BATCH_MATMUL", [x, weights(m, (2, 17, 17) if right else (17, 5), 0, form)], options=options)


@case(FLOATS, exact=False, form=["floats", "per_channel"])
def float_transposed_convolutions(m, dtype, form):
    x = m.input(m.floats((2, 4, 5, 3)) + 0.5)
    for padding, taps, stride, size in [(SAME, (3, 3), (2, 2), (8, 10)), (VALID, (2, 1), (3, 2), (12, 9))]:
        options = window("TransposeConvOptions", padding, stride, FusedActivationFunction=padding)
        inputs = [[2, *size, 5], weights(m, (5, *taps, 3), 0, form), x, m.floats(5)]
        m.add("TRANSPOSE_CONV", inputs, m.like(x), options)


@case(FLOATS, exact=False)
def float_products(m, dtype):
    convolutions(m, "floats")
    x = m.input(m.floats((2, 5, 5, 6)))
    for taps, stride, depth in [(1, 1, 6), (1, 2, 6), (3, 1, 2)]:
        w = m.add("DEQUANTIZE", [m.constant(m.floats((9, taps, taps, depth)).astype(np.float16))], m.like(x))
        m.add("CONV_2D", [x, w, m.floats(9)], options=window("Conv2DOptions", SAME, (stride, stride), (1, 1)))
    m.add("FULLY_CONNECTED", [x, m.input(m.floats((7, 30))), m.floats(7)])


@case(FLOATS)
def floats_rounded_alike(m, dtype):
    x = m.input(np.round(m.floats((2, 7, 6, 5), 5), 1))
    for kind in ("CEIL", "FLOOR", "SIGN", "SQUARE", "HARD_SWISH"):
        m.add(kind, [x])
    m.add("RSQRT", [m.add("ABS", [x])])
    m.add("LEAKY_RELU", [x], options=table("LeakyReluOptions", Alpha=0.3))
    m.add("PRELU", [x, m.floats((1, 1, 5))])
    m.add("MEAN", [x, [1, 2]], options=table("ReducerOptions"))
    m.add("RESIZE_BILINEAR", [x, [12, 14]], options=table("ResizeBilinearOptions", HalfPixelCenters=True))
    for kind, activation in itertools.product(["AVERAGE_POOL_2D", "MAX_POOL_2D"], [0, 2]):
        fields = {"FilterHeight": 3, "FilterWidth": 2, "FusedActivationFunction": activation}
        m.add(kind, [x], options=window("Pool2DOptions", SAME, (2, 1), **fields))


@case(FLOATS, exact=False)
def float_functions(m, dtype):
    x = m.input(m.floats((4, 7, 30), 5))
    for kind in ("ELU", "EXP", "LOGISTIC", "TANH", "LOG_SOFTMAX"):
        m.add(kind, [x])
    m.add("LOG", [magnitude := m.add("ABS", [x])])
    for base, power in [(magnitude, x), (x, np.array(3, dtype)), (x, m.add("ROUND", [x]))]:
        m.add("POW", [base, power])
    m.add("L2_NORMALIZATION", [x], options=table("L2NormOptions"))
    for flag in (False, True):
        m.add("GELU", [x], options=table("GeluOptions", Approximate=flag))
        m.add("SOFTMAX", [x], options=table("SoftmaxOptions", Beta=0.7 if flag else 1))
        m.add("MEAN" if flag else "SUM", [x, [0, -1]], options=table("ReducerOptions", KeepDims=flag))


def detect(m, inputs, **options):
    scales = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    defaults = {"max_classes_per_detection": 1, "nms_score_threshold": 0.1, "nms_iou_threshold": 0.3, **scales}
    stored = np.frombuffer(flexbuffers.Dumps(defaults | options), np.uint8)
    outputs = [m.tensor("float32") for _ in range(4)]
    return m.add("CUSTOM", inputs, outputs, custom="TFLite_Detection_PostProcess", CustomOptions=stored)


@case(["uint8", "int8", "float32"], exact=False)
def detection(m, dtype):
    anchors = m.random.randint(20, 120, (300, 4))
    if dtype == "float32":
        inputs = [m.input(m.floats((1, 300, 6), 4)), m.input(m.floats((1, 300, 7))), np.float32(anchors / 128)]
    else:
        inputs = [m.random_input(dtype, (1, 300, 4)), m.random_input(dtype, (1, 300, 7), 1)]
        inputs.append(m.constant(anchors.astype(dtype), 1 / 128))
    if dtype == "int8":
        inputs = [m.add("DEQUANTIZE", [x], m.tensor("float32")) for x in inputs]
    detect(m, inputs, num_classes=6, max_detections=8)
    detect(m, inputs, num_classes=7, max_detections=15, use_regular_nms=True, nms_iou_threshold=0.1)
    detect(m, inputs, num_classes=6, max_detections=15, use_regular_nms=True, detections_per_class=2)
    if dtype == "float32":  # LiteRT's order for equal scores is its C++ library's
        detect(m, inputs, num_classes=6, max_detections=5, max_classes_per_detection=3)
