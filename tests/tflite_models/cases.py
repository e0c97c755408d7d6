"""Seeded models, each of a few forms of one family of operators."""

import itertools
import math
from functools import partial

import numpy as np
from tflite_models.building import Model, table

EVERY = ("int8", "uint8", "int16")
SIGNED = ("int8", "int16")
SAME, VALID = 0, 1
CASES = {}
EXACT = []  # the names of those whose every bit is LiteRT's; the others have floats that are only close


def case(dtypes, exact=True, **variants):
    """Registers `function(model, dtype, **one value of each variant)`."""

    def register(function):
        for dtype, *values in itertools.product(dtypes, *variants.values()):
            name = "-".join([function.__name__, dtype, *map(str, values)])
            CASES[name] = partial(function, dtype=dtype, **dict(zip(variants, values, strict=True)))
            EXACT.extend([name] * exact)
        return function

    return register


def build(name, seed=0):
    model = Model(seed)
    CASES[name](model)
    return model


def weights(m, x, shape, axis, depth, form):
    """Weights and a bias that keep results about as large as `x`."""
    dtype, channels = "uint8" if x.dtype == "uint8" else "int8", shape[axis]
    per_channel = dtype == "int8" and form != "per_tensor"
    values = m.codes_of(dtype, shape) >> 4 if form == "int4" else np.maximum(m.codes_of(dtype, shape), np.int8(-127))
    scale = m.random.uniform(0.5, 1, channels if per_channel else 1) / math.sqrt(depth) / (8 if form == "int4" else 128)
    w = m.constant(values.astype(dtype), scale, 120 if dtype == "uint8" else 0, axis, int4=form == "int4")
    if form == "no_bias":
        return w, None
    bias = m.random.uniform(-1, 1, channels) / (x.scale * scale)
    wide = x.dtype == "int16" and form != "bias32"
    return w, m.constant(bias.astype(np.int64 if wide else np.int32), x.scale * scale)


def window(kind, padding, stride, dilation=None, **more):
    if dilation:
        more.update(DilationHFactor=dilation[0], DilationWFactor=dilation[1])
    return table(kind, Padding=padding, StrideH=stride[0], StrideW=stride[1], **more)


WINDOWS = [(SAME, (1, 1), (1, 1)), (SAME, (2, 3), (1, 1)), (VALID, (2, 1), (2, 3)), (SAME, (1, 2), (2, 1))]


@case(EVERY, form=["plain"])
@case(SIGNED, form=["int4", "per_tensor"])
@case(["int16"], form=["bias32"])
def convolutions(m, dtype, form):
    x = m.random_input(dtype, (2, 9, 10, 6))
    for activation, geometry in enumerate(WINDOWS):
        options = window("Conv2DOptions", *geometry, FusedActivationFunction=activation)
        depth = 3 if activation == 3 and dtype != "uint8" else 6  # in two groups
        m.add("CONV_2D", [x, *weights(m, x, (10, 3, 2, depth), 0, 36, form)], m.result(dtype), options)
        # LiteRT refuses the first of these, and misreads the weights of the second.
        if (dtype, form) not in [("int16", "bias32"), ("int16", "int4")]:
            times = 1 + activation % 2
            options = window(
                "DepthwiseConv2DOptions", *geometry, DepthMultiplier=times, FusedActivationFunction=activation
            )
            m.add("DEPTHWISE_CONV_2D", [x, *weights(m, x, (1, 3, 3, 6 * times), 3, 9, form)], m.result(dtype), options)


@case(EVERY, form=["plain", "no_bias"])
@case(["int16"], form=["bias32"])
def transposed_convolutions(m, dtype, form):
    x = m.random_input(dtype, (2, 4, 5, 3))
    for padding, taps, stride, size, activation in [
        (SAME, (3, 3), (2, 2), (8, 10), 0),
        (SAME, (4, 2), (2, 2), (7, 9), 1),
        (VALID, (3, 4), (2, 3), (9, 16), 0),
        (VALID, (2, 1), (3, 2), (12, 9), 3),
        (SAME, (5, 3), (1, 1), (4, 5), 0),
    ]:
        w, bias = weights(m, x, (5, *taps, 3), 0, 9, form)
        options = window("TransposeConvOptions", padding, stride, FusedActivationFunction=activation)
        m.add("TRANSPOSE_CONV", [[2, *size, 5], w, x, *([bias] if bias else [])], m.result(dtype), options)


@case(EVERY, form=["plain", "no_bias"])
@case(SIGNED, form=["int4", "per_tensor"])
@case(["int16"], form=["bias32"])
def fully_connected(m, dtype, form):
    x = m.random_input(dtype, (3, 40, 18))
    for activation in range(4):
        options = table("FullyConnectedOptions", FusedActivationFunction=activation, KeepNumDims=activation % 2)
        m.add("FULLY_CONNECTED", [x, *weights(m, x, (33, 18), 0, 18, form)], m.result(dtype), options)


@case(SIGNED)
def batch_matmul(m, dtype):
    a, b = m.random_input(dtype, (2, 3, 17, 17)), m.random_input(dtype, (3, 17, 17))
    fixed = m.constant(m.codes_of("int8", (17, 5)), 0.03, 7 if dtype == "int8" else 0)
    m.add("BATCH_MATMUL", [a, fixed], m.result(dtype, 60), table("BatchMatMulOptions"))
    for left, right in itertools.product([False, True], repeat=2):
        m.add("BATCH_MATMUL", [a, b], m.result(dtype, 60), table("BatchMatMulOptions", AdjX=left, AdjY=right))


@case(EVERY, kind=["ADD", "SUB", "MUL"])
def arithmetic(m, dtype, kind):
    a = m.random_input(dtype, (2, 40, 64))
    for activation, shape in enumerate([(2, 40, 64), (64,), (3, 1, 40, 1), ()]):
        b = m.random_input(dtype, shape, reach=2.0**activation)
        options = table(f"{kind.title()}Options", FusedActivationFunction=activation)
        m.add(kind, [b, a] if activation % 2 else [a, b], m.result(dtype, 8), options)


@case(["int16"], kind=["ADD", "SUB"])
def scales_that_are_powers_of_two(m, dtype, kind):
    a, b = (m.input(m.codes_of(dtype, 500), 2.0**power) for power in (-12, -14))
    for pair, legacy in itertools.product([[a, b], [b, a]], [True, False]):
        m.add(kind, pair, m.tensor(dtype, 2.0**-12), table(f"{kind.title()}Options", PotScaleInt16=legacy))
    m.add(kind, [a, b], m.tensor(dtype, 2.0**-12))


@case(["int8"])
def squared_difference(m, dtype):
    m.add("SQUARED_DIFFERENCE", [m.random_input(dtype, (90, 64)), m.random_input(dtype, (90, 1))], m.result(dtype, 40))


@case(EVERY)
def extremes_of_two(m, dtype):
    a = m.random_input(dtype, (5, 7))
    for kind in ("MAXIMUM", "MINIMUM"):
        m.add(kind, [a, m.constant(m.codes_of(dtype, 7), a.scale, a.zero_point)])


@case(["float32", "int32"])
def plain_arithmetic(m, dtype):
    a, b = (m.input((m.random.uniform(1, 9, 50) * m.random.choice([-1, 1], 50)).astype(dtype)) for _ in range(2))
    for activation, kind in enumerate(["DIV", "ADD", "SUB", "MUL"]):
        m.add(kind, [a, b], options=table(f"{kind.title()}Options", FusedActivationFunction=activation))
    for kind in ("SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM"):
        m.add(kind, [a, b])
    m.add("NEG", [a])
    magnitude = m.add("ABS", [a])
    if dtype == "float32":
        m.add("RELU6", [m.add("SQRT", [magnitude])])
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        condition = m.add(kind, [a, m.add("MAXIMUM", [a, b]) if "EQUAL" in kind else b], m.tensor("bool"))
    m.add("SELECT_V2", [m.add("LOGICAL_NOT", [condition]), a, b], m.like(a))
    m.add("CAST", [a], m.tensor("int32" if dtype == "float32" else "float32"))


def every_code(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


@case(EVERY, kind=["RELU", "RELU6", "LEAKY_RELU"])
@case(["int8", "uint8"], kind=["RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU"])
@case(SIGNED, kind=["ABS", "EXP"])
@case(["int8"], kind=["ELU"])
@case(["int16"], kind=["GELU"])
def unary(m, dtype, kind):
    for reach in (0.5, 2, 5, 40):
        x = m.input(every_code(dtype), *m.coding(dtype, reach))
        options = {
            "LEAKY_RELU": table("LeakyReluOptions", Alpha=m.random.uniform(-0.5, 1.5)),
            "GELU": table("GeluOptions", Approximate=reach == 5),
        }
        m.add(kind, [x], m.result(dtype, reach), options.get(kind))
        m.add(kind, [x], options=options.get(kind))


@case(EVERY, kind=["LOGISTIC", "TANH"])
def saturating(m, dtype, kind):
    middle = 128 if dtype == "uint8" else 0
    coding = (2.0**-15, 0) if dtype == "int16" else (2.0**-8, middle - 128) if kind == "LOGISTIC" else (2.0**-7, middle)
    for source in [*(m.coding(dtype, reach) for reach in (0.5, 6, 30)), (2.0**-12, 0), (2.0**-11, 0), (2.0**-13, 0)]:
        m.add(kind, [m.input(every_code(dtype), *source)], m.tensor(dtype, *coding))


@case(SIGNED)
def rsqrt(m, dtype):
    for reach in (0.01, 1, 30):
        scale, zero_point = m.coding(dtype, reach)[0], -128 if dtype == "int8" else 0
        x = m.input(np.maximum(every_code(dtype), zero_point), scale, zero_point)
        m.add("RSQRT", [x], m.tensor(dtype, m.coding(dtype, 5 / math.sqrt(reach))[0], zero_point))


@case(["int8"])
def rsqrt_beside_ties(m, dtype):
    for code in range(130, 250, 10):
        x = m.input(every_code(dtype), float(np.float32(m.random.uniform(0.01, 0.1))), -128)
        m.add("RSQRT", [x], m.tensor(dtype, 1 / math.sqrt(x.scale) / (code + 0.5 - 2**-13), -128))


@case(SIGNED, kind=["SQRT", "LOG"])
def of_positive_values(m, dtype, kind):
    for reach in (0.5, 3, 30):
        scale, zero_point = m.coding(dtype, reach)
        m.add(kind, [m.input(np.maximum(every_code(dtype), zero_point), scale, zero_point)], m.result(dtype))


@case(EVERY)
def division(m, dtype):
    def away_from_zero(shape, gap):
        values, (scale, zero_point) = m.codes_of(dtype, shape), m.coding(dtype, 4)
        values[abs(values.astype(int) - zero_point) < gap] = zero_point + gap
        return m.input(values, scale, zero_point)

    a = away_from_zero((80, 64), 5)  # for a tiny quotient, LiteRT's result is undefined
    for activation, shape in enumerate([(80, 64), (80, 1)]):
        b = away_from_zero(shape, 1)
        m.add("DIV", [a, b], m.result(dtype, 2), table("DivOptions", FusedActivationFunction=activation))


@case(EVERY)
def prelu(m, dtype):
    narrow = "uint8" if dtype == "uint8" else "int8"
    alpha = m.constant(m.codes_of(narrow, (1, 1, 16)), *m.coding(narrow, 1))
    m.add("PRELU", [m.random_input(dtype, (2, 8, 8, 16)), alpha], m.result(dtype))


@case(EVERY)
def softmax(m, dtype):
    coding = (2.0**-15, 0) if dtype == "int16" else (2.0**-8, np.iinfo(dtype).min)
    for reach, shape, beta in [
        (1, (30, 3), 1),
        (8, (2, 20, 33), 1),
        (3, (4000, 4), 0.7),
        (5, (3, 300), 2),
        (60, (9, 1), 1),
        (60, (9, 9), 1),
    ]:
        x, options = m.random_input(dtype, shape, reach), table("SoftmaxOptions", Beta=beta)
        m.add("SOFTMAX", [x], m.tensor(dtype, *coding), options)
        if dtype == "int8":
            m.add("SOFTMAX", [x], m.tensor("int16", 2.0**-16, -(2**15)), options)


@case(EVERY)
def conversions(m, dtype):
    steps = np.float32(np.arange(-300, 300) / 2)
    near_ties = np.concatenate([steps, np.nextafter(steps, np.float32(0)), np.float32([-1e5, 1e5])])
    m.add("QUANTIZE", [m.input(near_ties / 4)], m.tensor(dtype, 0.25, m.coding(dtype, 1)[1]))
    x = m.add("QUANTIZE", [m.input(m.random.uniform(-5, 5, 3000).astype(np.float32))], m.result(dtype))
    m.add("DEQUANTIZE", [x], m.tensor("float32"))
    for target in SIGNED if dtype == "int16" else EVERY:
        m.add("QUANTIZE", [x], m.result(target))


@case(["int32"])
def wide_codes(m, dtype):
    for scale in (2.0**-31, 3e-7, 1e-3):
        wide = m.add("QUANTIZE", [m.random_input("int16", (500,), 0.5)], m.tensor(dtype, scale))
        for target in SIGNED:
            m.add("QUANTIZE", [wide], m.result(target, 0.5))


@case(["int8"])
def dequantized_weights(m, dtype):
    m.random_input(dtype, (1,))
    m.add("DEQUANTIZE", [m.constant(m.codes_of(dtype, (2, 3, 4)), [0.1, 0.2, 0.3], axis=1)], m.tensor("float32"))
    m.add("DEQUANTIZE", [m.constant(m.codes_of(dtype, (3, 5)) >> 4, 0.1, int4=True)], m.tensor("float32"))


@case(EVERY, kind=["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def pools(m, dtype, kind):
    x = m.random_input(dtype, (2, 26, 25, 5))
    forms = [(SAME, (2, 2), (3, 3)), (VALID, (2, 1), (2, 2)), (SAME, (1, 3), (4, 2)), (VALID, (1, 1), (25, 24))]
    for activation, (padding, stride, (height, width)) in zip([0, 1, 2, 0], forms, strict=True):
        fields = {"FilterHeight": height, "FilterWidth": width, "FusedActivationFunction": activation}
        m.add(kind, [x], options=window("Pool2DOptions", padding, stride, **fields))


@case(EVERY, kind=["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"])
def reductions(m, dtype, kind):
    x = m.random_input(dtype, (3, 7, 6, 20))
    for axes, keep in itertools.product([[1, 2], [-1], [0, 2, 2], [0, 1, 2, 3]], [False, True]):
        m.add(kind, [x, axes], options=table("ReducerOptions", KeepDims=keep))
        if kind in ("MEAN", "SUM"):
            m.add(kind, [x, axes], m.result(dtype, 2 if kind == "MEAN" else 50), table("ReducerOptions", KeepDims=keep))


@case(["int8", "uint8", "float32"])
def positions_of_extremes(m, dtype):
    x = m.input(m.random.randint(0, 6, (4, 9, 20)).astype(dtype))
    m.add("ARG_MAX", [x, [-1]], m.tensor("int64"), table("ArgMaxOptions", OutputType=4))
    m.add("ARG_MIN", [x, [1]], m.tensor("int32"), table("ArgMinOptions", OutputType=2))


@case(["int8", "uint8"])
def l2_normalization(m, dtype):
    for values in (m.codes_of(dtype, (40, 30)), m.codes_of(dtype, (40, 2)) >> 6):
        y = m.tensor(dtype, 2.0**-7, 128 if dtype == "uint8" else 0)
        m.add("L2_NORMALIZATION", [m.input(values, 0.1, 1)], y, table("L2NormOptions"))


@case(EVERY, kind=["Bilinear", "NearestNeighbor"])
def resizes(m, dtype, kind):
    x = m.random_input(dtype, (2, 6, 7, 3))
    name = "RESIZE_BILINEAR" if kind == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    for size, (corners, half) in itertools.product([[12, 14], [17, 3], [1, 41], [4, 7]], [(0, 0), (1, 0), (0, 1)]):
        m.add(name, [x, size], options=table(f"Resize{kind}Options", AlignCorners=corners, HalfPixelCenters=half))


@case(EVERY)
def shapes(m, dtype):
    x = m.random_input(dtype, (2, 1, 4, 6))
    m.add("RESHAPE", [x, [3, -1]])
    m.add("RESHAPE", [x], options=table("ReshapeOptions", NewShape=np.int32([8, 6])))
    m.add("SQUEEZE", [x], options=table("SqueezeOptions"))
    m.add("SQUEEZE", [m.add("EXPAND_DIMS", [x, -1])], options=table("SqueezeOptions", SqueezeDims=np.int32([-1])))
    m.add("TRANSPOSE", [x, [3, 0, 2, 1]])
    m.add("BROADCAST_TO", [x, [3, 2, 5, 4, 6]])
    shape = m.add("SHAPE", [x], m.tensor("int32"), table("ShapeOptions", OutType=2))
    batch = m.add("STRIDED_SLICE", [shape, [0], [1], [1]], options=table("StridedSliceOptions", ShrinkAxisMask=1))
    rest = m.add("REDUCE_PROD", [m.add("SLICE", [shape, [1], [-1]]), [0]], options=table("ReducerOptions"))
    sizes = m.add("PACK", [batch, rest], options=table("PackOptions", ValuesCount=2))
    m.add("RESHAPE", [x, sizes])
    m.add("FILL", [sizes, 7])


@case(EVERY)
def slices(m, dtype):
    x = m.random_input(dtype, (4, 6, 5))
    m.add("SLICE", [x, [1, 0, 2], [2, -1, 3]])
    for start, stop, step, masks in [
        ([1, -5, 0], [3, 100, -1], [1, 2, 1], {}),
        ([-1, 4, 0], [0, -100, 0], [-2, -1, -1], {"BeginMask": 4, "EndMask": 4}),
        ([2, -1], [3, 0], [1, 1], {"ShrinkAxisMask": 3}),
        ([0, 0, 1], [0, 0, 4], [1, 1, 2], {"EllipsisMask": 1, "NewAxisMask": 2}),
        ([1, 2, 1], [2, 3, 2], [1, 1, 1], {"Offset": True}),
    ]:
        m.add("STRIDED_SLICE", [x, start, stop, step], options=table("StridedSliceOptions", **masks))
    m.add("SPLIT", [-2, x], [m.like(x) for _ in range(3)], table("SplitOptions", NumSplits=3))
    m.add("SPLIT_V", [x, [1, -1, 2], 1], [m.like(x) for _ in range(3)], table("SplitVOptions", NumSplits=3))
    parts = m.add("UNPACK", [x], [m.like(x) for _ in range(5)], table("UnpackOptions", Num=5, Axis=-1))
    m.add("PACK", parts[::-2], options=table("PackOptions", ValuesCount=3, Axis=1))
    m.add("GATHER", [x, m.input(np.int32([[5, 0], [2, 2]]))], options=table("GatherOptions", Axis=1))
    m.add("GATHER", [x, np.int64([3, 1])], options=table("GatherOptions"))


@case(["int8"])
def embedding(m, dtype):
    rows = m.constant(m.codes_of(dtype, (9, 4)), 0.1)
    m.add("EMBEDDING_LOOKUP", [m.input(np.int32([8, 0, 3])), rows], m.like(rows))


@case(EVERY)
def joins_and_pads(m, dtype):
    x = m.random_input(dtype, (2, 4, 6, 8))
    other = m.random_input(dtype, (2, 4, 6, 9)) if dtype == "uint8" else x
    m.add("CONCATENATION", [x, other, x], options=table("ConcatenationOptions", Axis=-1))
    widths = [[0, 0], [1, 2], [3, 0], [0, 1]]
    m.add("PAD", [x, widths])
    m.add("PADV2", [x, widths, m.constant(np.array([9], dtype), x.scale, x.zero_point)])
    for mode in (0, 1):
        m.add("MIRROR_PAD", [x, widths], options=table("MirrorPadOptions", Mode=mode))
    blocks = m.add("SPACE_TO_BATCH_ND", [x, [2, 3], [[1, 1], [0, 3]]])
    m.add("BATCH_TO_SPACE_ND", [blocks, [3, 2], [[1, 0], [2, 1]]])
    if dtype != "int16":
        m.add("TILE", [x, [1, 2, 1, 3]])
        m.add("DEPTH_TO_SPACE", [x], options=table("DepthToSpaceOptions", BlockSize=2))
        m.add("SPACE_TO_DEPTH", [x], options=table("SpaceToDepthOptions", BlockSize=2))


@case(["int8", "uint8"])
def log_softmax(m, dtype):
    for reach, shape in [
        (1, (300, 3)),
        (8, (2, 200, 33)),
        (3, (20, 1000)),
        (20, (400, 9)),
        (300, (50, 9)),
        (4, (9, 1)),
    ]:
        m.add("LOG_SOFTMAX", [m.random_input(dtype, shape, reach)], m.tensor(dtype, 1 / 16, np.iinfo(dtype).max))


@case(["int8", "int16", "int32"])
@case(["float32"], exact=False)
def floor_division(m, dtype):
    step = 0.1 if dtype == "float32" else 1  # tenths put quotients beside whole numbers
    a = m.input((np.arange(-60, 60)[:, None] * step).astype(dtype))
    b = m.input((np.delete(np.arange(-9, 10), 9) * step).astype(dtype))
    m.add("FLOOR_DIV", [a, b])
    m.add("FLOOR_MOD", [a, b])


@case(["int8", "uint8"])
def comparisons_of_codes(m, dtype):
    a, b = (m.input(every_code(dtype).reshape(shape), *m.coding(dtype, 4)) for shape in [(-1, 1), (-1,)])
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        m.add(kind, [a, b], m.tensor("bool"))


@case(["bool"])
def logic(m, dtype):
    a, b = (m.input(m.random.random((6, 3)) < 0.6) for _ in range(2))
    for kind in ("LOGICAL_AND", "LOGICAL_OR"):
        m.add(kind, [a, b])
    for kind in ("REDUCE_ANY", "REDUCE_ALL"):
        rows = m.add(kind, [a, [1]], options=table("ReducerOptions"))
    x, y = (m.input(m.floats((6, 3))) for _ in range(2))
    for condition in (a, rows):
        m.add("SELECT", [condition, x, y], m.like(x))


@case(["int8", "float32"])
def indexing(m, dtype):
    x = m.input(m.random.randint(-9, 9, (4, 6, 5)).astype(dtype), 0.5 if dtype == "int8" else None)
    for shape in [(3, 1), (2, 7, 2), (3,)]:
        m.add("GATHER_ND", [x, m.input(m.random.randint(0, 4, shape).astype(np.int32))])
    m.add("GATHER_ND", [x, np.int64([[0, 5, 1]])])
    for axis, shared, shape in [(1, 1, (4, 3)), (2, 1, (4, 2, 3)), (2, -1, (4, 6, 2))]:
        options = table("GatherOptions", Axis=axis, BatchDims=shared)
        m.add("GATHER", [x, m.input(m.random.randint(0, 5, shape).astype(np.int32))], options=options)
    m.add("TOPK_V2", [x, 3], [m.like(x), m.tensor("int32")])
    m.add("REVERSE_V2", [x, [1]])
    update = m.input(m.random.randint(20, 30, (2, 6, 3)).astype(dtype), x.scale)
    m.add("DYNAMIC_UPDATE_SLICE", [x, update, [1, -3, 4]])
    on, off = (m.constant(np.array(value, dtype)) for value in (3, -1))
    for axis in (-1, 0):
        inputs = [m.input(np.int32([[0, 2], [-1, 9]])), 4, on, off]
        m.add("ONE_HOT", inputs, m.tensor(dtype), table("OneHotOptions", Axis=axis))


@case(["int32", "float32"])
def sizes_and_sums(m, dtype):
    x = m.input(m.floats((2, 3), 50).astype(dtype))
    m.add("ADD_N", [x, m.add("ZEROS_LIKE", [x]), m.add("NEG", [x]), x, x])
    m.add("RANK", [x], m.tensor("int32"))
    m.add("BROADCAST_ARGS", [[3, 1, 2], [5, 1]])
    for terms in [(2, 30, 1.1), (9, -4, -3)]:
        m.add("RANGE", [np.array(term).astype(dtype) for term in terms])


@case(["int8"])
def a_dilated_convolution_in_one_dimension(m, dtype):
    """As converters leave it when they do not fold the dilation into the convolution."""
    blocks = m.add("SPACE_TO_BATCH_ND", [m.random_input(dtype, (2, 21, 5)), [4], [[4, 7]]])
    x, options = m.add("EXPAND_DIMS", [blocks, 1]), window("Conv2DOptions", VALID, (1, 1), (1, 1))
    y = m.add("CONV_2D", [x, *weights(m, x, (7, 1, 3, 5), 0, 15, "plain")], m.result(dtype), options)
    m.add("BATCH_TO_SPACE_ND", [m.add("RESHAPE", [y, [8, 6, 7]]), [4], [[0, 3]]])


@case(["int8", "uint8"])
def multipliers_far_out_of_range(m, dtype):
    """A dead layer's output has a tiny scale. LiteRT's 32-bit arithmetic then wraps."""
    # With this scale the bias's is exact, which LiteRT checks against the output's.
    x = m.input(m.codes_of(dtype, (2, 6, 6, 8)), 2.0**-5, m.coding(dtype, 1)[1])
    for scale in (1e-6, 7.8e-9, 3e-12, 1e-15, 2.0**-45, 1e-30):

        def dead(scale=scale):
            return m.tensor(dtype, scale, m.coding(dtype, 1)[1])

        m.add("MUL", [x, x], dead())
        for kind in ("RELU", "QUANTIZE"):
            m.add(kind, [x], dead())
        m.add("MEAN", [x, [1, 2]], dead(), table("ReducerOptions"))
        options = window("Conv2DOptions", SAME, (1, 1), (1, 1))
        m.add("CONV_2D", [x, *weights(m, x, (8, 3, 3, 8), 0, 72, "plain")], dead(), options)
        options = window("DepthwiseConv2DOptions", SAME, (1, 1), (1, 1), DepthMultiplier=1)
        m.add("DEPTHWISE_CONV_2D", [x, *weights(m, x, (1, 3, 3, 8), 3, 9, "plain")], dead(), options)
        for form in ("plain", "per_tensor"):
            m.add("FULLY_CONNECTED", [x, *weights(m, x, (8, 8), 0, 8, form)], dead(), table("FullyConnectedOptions"))
        if dtype == "int8":
            m.add("BATCH_MATMUL", [x, x], dead(), table("BatchMatMulOptions", AdjY=True))
