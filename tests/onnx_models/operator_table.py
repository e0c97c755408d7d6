"""One small use of each operator, to be tried at every opset in which the operator changed."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

rng = np.random.default_rng(0)
NEWEST = 23


class Case(NamedTuple):
    op_type: str
    inputs: tuple  # the first is fed, the others are constants, and None is omitted
    attributes: dict
    first: int
    last: int
    outputs: int

    def opsets(self):
        opsets = range(self.first, self.last + 1)
        known = [opset for opset in opsets if onnx.defs.has(self.op_type, opset)]
        return list({onnx.defs.get_schema(self.op_type, opset).since_version: opset for opset in known[::-1]}.values())


def case(op_type, *inputs, first=7, last=NEWEST, outputs=1, **attributes):
    return Case(op_type, inputs, attributes, first, last, outputs)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def positive(*shape):
    return np.asarray(rng.uniform(0.1, 0.9, shape), np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


X, IMAGE, MATRIX, UNIT = normal(2, 3, 4), normal(2, 4, 5, 6), normal(3, 4), positive(2, 3, 4)
WHOLE, CODES = rng.integers(-9, 9, (2, 3, 4)), rng.integers(0, 256, (2, 4, 5, 6), np.uint8)
HALF, ONE = np.float32(0.5), floats(1)

UNARY = """Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Mish Neg Reciprocal Relu Round Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Tan Tanh
    ThresholdedRelu Transpose Flatten Softmax LogSoftmax Hardmax NonZero LpNormalization"""
COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

ELEMENTWISE = [
    *(case(name, X) for name in UNARY.split()),
    *(case(name, UNIT) for name in ("Acos", "Asin", "Atanh", "Log", "Sqrt")),
    *(case(name, 200 * X) for name in ("Sigmoid", "Softplus", "Tanh", "Softmax", "LogSoftmax", "Mish", "Elu")),
    *(case(name, np.float32(-0.3)) for name in ("Elu", "Erf", "LeakyRelu", "Relu", "Sigmoid", "Softplus", "Softsign")),
    *(case(name, X, b) for name in ("Add", "Sub", "Mul", "Div", "PRelu") for b in (HALF, ONE, normal(3, 1))),
    *(case(name, WHOLE, ints(-4)) for name in ("Add", "Sub", "Mul", "Div", "Mod")),
    *(case(name, X, X[:1, :1], first=11) for name in COMPARISONS.split()),
    *(case(name, X, ONE, normal(4), first=8) for name in ("Max", "Mean", "Min", "Sum")),
    *(case(name, X > 0, X[0] < 1) for name in ("And", "Or", "Xor")),
    *(case("Pow", UNIT, np.float32(power)) for power in (2, 3, 0.5, -1.3)),
    *(case("Cast", 50 * UNIT, to=to) for to in (TensorProto.INT32, TensorProto.UINT8, TensorProto.BOOL, 10, 11)),
    *(case("Cast", x, to=TensorProto.FLOAT) for x in (WHOLE, X > 0, CODES)),
    case("Cast", 100 * WHOLE, to=TensorProto.INT8),
    case("CastLike", WHOLE, ONE),
    case("Pow", X, ints(2), first=12),
    case("Mod", X, HALF, fmod=1),
    case("Not", X > 0),
    case("Where", X > 0, ONE, normal(4)),
    case("Gelu", X, approximate="tanh"),
    case("HardSigmoid", X, alpha=0.4, beta=0.3),
    case("LeakyRelu", X, alpha=1.5),
    case("Clip", X, min=-0.5, last=10),
    case("Clip", X, min=-0.5, max=0.2, last=10),
    case("Clip", X, -HALF, HALF, first=11),
    case("Clip", X, None, ONE, first=11),
    case("Clip", X, HALF, -HALF, first=11),
    case("Dropout", X, HALF, np.False_, first=12, outputs=2),
]

QUANTIZING = [
    *(case("DynamicQuantizeLinear", x, outputs=3) for x in (X, UNIT, -UNIT, 0 * X, HALF)),
    *(case("QuantizeLinear", X, np.full(per, 0.02, "f"), np.full(per, 3, "i1")) for per in ((), 1)),
    *(case("DequantizeLinear", CODES, np.full(per, 0.02, "f"), np.full(per, 3, "u1")) for per in ((), 1)),
    case("QuantizeLinear", HALF, floats(0.02)),
    case("QuantizeLinear", X, positive(3), np.int8([1, 2, 3]), first=13),
    case("DequantizeLinear", np.uint8(7), floats(0.02)),
    case("DequantizeLinear", CODES, positive(6), axis=-1, first=13),
    case("DequantizeLinear", WHOLE.astype(np.int32), HALF),
    case("MatMulInteger", CODES, CODES[0, 0].T, np.uint8([3]), np.uint8([5])),
    case("ConvInteger", CODES, CODES[:, :, :2, :2], np.uint8([3]), np.uint8([5]), pads=[1, 0, 0, 1]),
]

REDUCING = [
    *(
        case(f"Reduce{name}", UNIT, *inputs, **options)
        for name in REDUCTIONS.split()
        for change in [13 if name == "Sum" else 18]
        for inputs, options in [
            ((), {}),
            ((), {"axes": [1], "keepdims": 0, "last": change - 1}),
            ((), {"axes": [-1], "last": change - 1}),
            ((ints(-1, 1),), {"first": change}),
            ((ints(),), {"first": change, "noop_with_empty_axes": 1}),
        ]
    ),
    *(case(f"Reduce{name}", WHOLE.astype(np.int32), keepdims=0) for name in ("Max", "Mean", "Sum")),
    *(case(name, X, axis=1, keepdims=0) for name in ("ArgMax", "ArgMin")),
    *(case(name, X, axis=axis) for name in ("Softmax", "LogSoftmax", "Hardmax") for axis in (1, 2)),
    *(case(name, x) for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool") for x in (X, IMAGE)),
    *(case(name, IMAGE, kernel_shape=[2, 3], pads=[1, 0, 0, 1]) for name in ("AveragePool", "MaxPool", "LpPool")),
    case("MaxPool", CODES, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, first=12),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], pads=[1, 0, 0, 1], outputs=2, first=8),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], outputs=2, first=8, storage_order=1),
    case("LpNormalization", X, p=1, axis=1),
    case("CumSum", X, np.int64(1), reverse=1),
    case("CumSum", X, ints(-1), exclusive=1),
    case("CumSum", WHOLE, np.int64(2)),
    case("TopK", X, k=2, last=9, outputs=2),
    case("TopK", X, ints(2), first=10, outputs=2),
    case("BatchNormalization", X, *positive(4, 3)),
    case("InstanceNormalization", IMAGE, *normal(2, 4)),
    case("GroupNormalization", IMAGE, *normal(2, 4), num_groups=2, first=21),
    case("LayerNormalization", X, *normal(2, 4)),
    case("LayerNormalization", X, ONE),
    case("LayerNormalization", X, MATRIX, axis=1, outputs=3),
    case("RMSNormalization", X, normal(4)),
    case("MeanVarianceNormalization", IMAGE),
    case("LRN", IMAGE, size=3, alpha=0.5),
]

MULTIPLYING = [
    *(case("MatMul", X, b) for b in (normal(4, 5), normal(4), normal(1, 4, 2))),
    *(case("Gemm", MATRIX, normal(5, 4), c, transB=1, alpha=0.5, beta=2.0) for c in (ONE, normal(5), normal(1, 5))),
    case("Gemm", MATRIX, normal(3, 5), transA=1, first=11),
    case("Einsum", X, MATRIX, equation="bij,kj->bik"),
    case("Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, pads=[1, 0, 2, 1], dilations=[2, 1]),
    case("Conv", IMAGE, normal(1, 4, 3, 3), ONE, auto_pad="SAME_LOWER", strides=[2, 2]),
    case("Conv", IMAGE, normal(4, 1, 3, 3), group=4, auto_pad="SAME_UPPER", strides=[2, 2]),
    case("Conv", X, normal(2, 3, 2), auto_pad="VALID"),
    case("ConvTranspose", IMAGE, normal(4, 1, 3, 2), ONE, strides=[2, 2]),
    case("ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGE, normal(4, 2, 3, 3), strides=[2, 2], output_shape=[10, 12], first=11),
    case("ConvTranspose", IMAGE, normal(4, 2, 3, 2), dilations=[2, 1], output_padding=[1, 0], strides=[2, 1]),
    case("ConvTranspose", IMAGE, normal(4, 3, 2, 3), normal(6), group=2, dilations=[2, 3], strides=[1, 2]),
    case("ConvTranspose", X, normal(3, 1, 3), normal(3), group=3, strides=[2], pads=[1, 1], output_padding=[1]),
    case("ConvTranspose", X, normal(3, 2, 2), strides=[5], pads=[3, 0]),
]

MOVING = [
    *(case("Reshape", X, shape) for shape in (ints(0, 12), ints(-1, 2, 2), ints(0, 0, 2, -1))),
    *(case("Flatten", X, axis=axis) for axis in (0, 2, 3)),
    *(case("Gather", X, at, axis=1) for at in (np.int64(1), ints(-1), np.int32([[0, 2], [1, -3]]))),
    *(case("Expand", X, shape) for shape in (ints(1), ints(2, 1, 1, 4))),
    *(case("Pad", X, pads=[0, 1, 2, 0, 0, 1], mode=mode, last=10) for mode in ("constant", "reflect", "edge")),
    *(case("Pad", X, ints(0, 1, 2, 0, 0, 1), mode=mode, first=11) for mode in ("constant", "reflect", "edge")),
    *(case("Pad", X, ints(0, -1, 2, 0, 1, -1), value, first=11) for value in (None, HALF, ONE)),
    case("Pad", X, pads=[0, -1, 2, 0, 0, 1], value=1.5, last=10),
    case("Pad", X, ints(1, 2), None, ints(-1), first=19, mode="wrap"),
    case("Pad", X, ints(1, 2), HALF, ints(-2), first=18),
    case("Pad", X, ints(0, 0, -5, 0, 0, 3), HALF, first=11),
    case("Flatten", X, axis=-1, first=11),
    case("Transpose", X, perm=[0, 2, 1]),
    case("Shape", X, start=1, end=-1, first=15),
    case("Squeeze", X[:, :1, :1]),
    case("Squeeze", X[:, :1, :1], axes=[1, 2], last=12),
    case("Squeeze", X[:, :1, :1], axes=[-1, 1], first=11, last=12),
    case("Squeeze", X[:, :1, :1], ints(-1, 1), first=13),
    case("Unsqueeze", X, axes=[3, 1], last=12),
    case("Unsqueeze", X, np.int64(-1), first=13),
    case("Concat", X, axis=1),
    case("Concat", X, X[:0], X[:1], axis=0),
    case("Split", X, axis=2, outputs=2, last=17),
    case("Split", X, axis=2, split=[1, 3], outputs=2, last=12),
    case("Split", X, ints(0, 3), axis=-2, outputs=2, first=13),
    case("Split", X, axis=1, num_outputs=2, outputs=2, first=18),
    case("Slice", X, starts=[1, -3], ends=[99, -1], axes=[1, 2], last=9),
    case("Slice", X, ints(0, 1), ints(2**63 - 1, 2), first=10),
    case("Slice", X, ints(-1), ints(-(2**63)), ints(2), ints(-2), first=10),
    case("Slice", X, ints(-9), ints(-99), ints(2), ints(-1), first=10),
    case("Slice", X, ints(3), ints(1), ints(1), first=10),
    case("Slice", X, ints(0, 1), ints(9, 9), None, ints(1, 2), first=10),
    case("Tile", X, ints(1, 2, 3)),
    case("Trilu", X, ints(1), upper=0),
    case("GatherElements", X, WHOLE[:, :2, :3] % 3 - 1, axis=1),
    case("GatherElements", X, WHOLE[:, :, :3] % 8 - 4, axis=2),
    case("GatherND", X, ints([0, 1], [1, -1])),
    case("Scatter", X, ints([[2, 0, 1, 1]]), X[:1, :1], axis=1, last=10),
    case("ScatterElements", X, ints([[2, 0, -1, 1]]), X[:1, :1], axis=1),
    case("ScatterND", X, ints([1, 2]), X[0, :1]),
    case("GatherND", X, ints([[2]], [[-3]]), batch_dims=1, first=12),
    case("ScatterND", X, ints([1], [0], [-1]), normal(3, 3, 4)),
    case("ScatterND", WHOLE, ints([1, 2, 3], [0, -1, 0]), ints(70, 80)),
    case("Range", np.float32(9), np.float32(-2), np.float32(-3)),
    case("Compress", X, np.array([True, False]), axis=1),
    case("OneHot", np.abs(WHOLE), ints(5), floats(-1, 2)),
    case("OneHot", WHOLE, np.int64(5), floats(-1, 2), first=11, axis=1),
    case("Range", np.int64(1), np.int64(9), np.int64(3)),
    case("Range", ONE, floats(3), floats(0.5)),
    case("ConstantOfShape", ints(2, 3)),
    case("ConstantOfShape", ints(), value=onnx.numpy_helper.from_array(ints(7))),
    case("EyeLike", MATRIX, k=1),
    case("DepthToSpace", IMAGE, blocksize=2),
    case("DepthToSpace", normal(2, 8, 2, 3), blocksize=2, mode="CRD", first=11),
    case("SpaceToDepth", IMAGE[:, :, :4], blocksize=2),
    case("ReverseSequence", X, ints(1, 3), batch_axis=0, time_axis=1),
]

SCALES = [floats(1, 1, 2, 3), floats(1, 1, 1.5, 1.7), floats(1, 1, 0.6, 0.5)]
COORDINATES = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
RESIZING = [
    *(
        resize
        for mode in ("nearest", "linear")
        for resize in [
            *(case("Upsample", IMAGE, scales=scales.tolist(), mode=mode, last=8) for scales in SCALES[:2]),
            *(case("Upsample", IMAGE, scales, mode=mode, first=9, last=9) for scales in SCALES[:2]),
            *(case("Resize", IMAGE, scales, mode=mode, last=10) for scales in SCALES),
            case("Resize", CODES, floats(), floats(1, 1, 2, 2), mode=mode, first=11),
            case("Resize", IMAGE, None, floats(2), axes=[3], mode=mode, first=18),
        ]
    ),
    *(
        case("Resize", IMAGE, floats(), *target, mode=mode, coordinate_transformation_mode=coordinates, first=11)
        for mode in ("nearest", "linear", "cubic")
        for coordinates in COORDINATES
        for target in [(SCALES[0],), (SCALES[1],), (SCALES[2],), (floats(), ints(2, 4, 1, 9))]
    ),
    *(
        case("Resize", IMAGE, floats(), scales, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=excludes, first=11)
        for scales in SCALES
        for excludes in (0, 1)
    ),
    *(
        case("Resize", IMAGE, floats(), SCALES[0], nearest_mode=rounding, first=11)
        for rounding in ("floor", "ceil", "round_prefer_ceil")
    ),
    case(
        "Resize", IMAGE, floats(), SCALES[0], coordinate_transformation_mode="tf_half_pixel_for_nn", first=11, last=12
    ),
]

NARROW, WIDE = IMAGE.astype(np.float16), IMAGE.astype(np.float64)
IN_OTHER_DTYPES = [
    *(case(name, x, axis=2) for name in ("Softmax", "Flatten") for x in (NARROW, WIDE)),
    *(case("MaxPool", x, kernel_shape=[2, 2], pads=[1, 0, 0, 1], first=12) for x in (NARROW, WIDE)),
    case("AveragePool", NARROW, kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    case("Resize", NARROW, SCALES[0], last=10),
    case("Unsqueeze", WIDE, axes=[3, 1], last=12),
    case("BatchNormalization", WIDE, *positive(4, 4).astype(np.float64)),
    case("Add", WIDE, WIDE[0]),
    case("Cast", NARROW, to=TensorProto.FLOAT),
]

CASES = [*ELEMENTWISE, *QUANTIZING, *REDUCING, *MULTIPLYING, *MOVING, *RESIZING, *IN_OTHER_DTYPES]
