"""The LiteRT table in docs/arithmetic.md, against LiteRT itself."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest

import lowp

interpreter = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
flatbuffers = pytest.importorskip("flatbuffers")
pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the table is for x86")

RESOLVERS = {"reference": "BUILTIN_REF", "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "default": "BUILTIN"}
ROUNDINGS = ("double", "double_up", "single", "even", "away")
OPTIONS = {
    "CONV_2D": "Conv2DOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
}
STEPS = np.arange(-32, 32)


class Model:
    """One operator. Values are given as real integers, and stored about a zero point of 0, or 128 for uint8."""

    def __init__(self, dtype):
        self.dtype, self.zero_point = dtype, 128 if dtype == "uint8" else 0
        self.tensors, self.buffers = [], [schema.BufferT()]

    def codes(self, values):
        return (values + self.zero_point).astype(self.dtype)

    def tensor(self, shape, dtype, scales, axis=0):
        tensor, quantization = schema.TensorT(), schema.QuantizationParametersT()
        quantization.scale, quantization.quantizedDimension = np.ravel(scales).tolist(), axis
        quantization.zeroPoint = [0 if dtype == "int32" else self.zero_point] * np.size(scales)
        tensor.shape, tensor.type, tensor.quantization = shape, getattr(schema.TensorType, dtype.upper()), quantization
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, values, scales=(), axis=0):
        index = self.tensor(values.shape, values.dtype.name, scales, axis)
        self.tensors[index].buffer = len(self.buffers)
        self.buffers.append(schema.BufferT())
        self.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        return index

    def run(self, name, inputs, source, result, x, kernels):
        model, graph, code, operator = schema.ModelT(), schema.SubGraphT(), schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        code.version = 3
        operator.inputs, operator.outputs = inputs, [result]
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, OPTIONS[name])
        operator.builtinOptions = options = getattr(schema, f"{OPTIONS[name]}T")()
        options.strideH = options.strideW = options.depthMultiplier = 1  # ignored where they do not apply
        graph.tensors, graph.inputs, graph.outputs, graph.operators = self.tensors, [source], [result], [operator]
        model.version, model.buffers, model.operatorCodes, model.subgraphs = 3, self.buffers, [code], [graph]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        session = interpreter.Interpreter(
            model_content=bytes(builder.Output()),
            experimental_op_resolver_type=interpreter.OpResolverType[RESOLVERS[kernels]],
        )
        session.allocate_tensors()
        session.set_tensor(source, self.codes(x))
        session.invoke()
        return session.get_tensor(result).astype(np.int64) - self.zero_point


def operands_that_add(bias):
    """For an operator without a bias: a and b whose product is `STEPS[:, None] + bias`."""
    multiples, rest = np.divmod(bias, 127)
    count = np.abs(multiples).max() // 127 + 1
    shares = (multiples + np.arange(count)[:, None]) // count
    a = np.column_stack([STEPS, np.ones_like(STEPS), np.full((len(STEPS), count), 127)])
    return a, np.vstack([np.ones_like(bias), rest, shares])


def on_litert(name, dtype, kernels, scales, bias, w_offset):
    """What the operator makes of the sums `STEPS[:, None] + bias`."""
    (x_scale, w_scale, y_scale), model, m, n = scales, Model(dtype), len(STEPS), len(bias)
    x, w, axis = STEPS.reshape(1, 1, m, 1), np.ones((n, 1, 1, 1), int), 0
    if name == "DEPTHWISE_CONV_2D":
        x, w, axis = x.repeat(n, 3), w.T, 3 * np.ndim(w_scale)  # XNNPACK leaves uint8 that names an axis
    elif name == "FULLY_CONNECTED":
        x, w = x.reshape(m, 1), w.reshape(n, 1)
    elif name == "BATCH_MATMUL":
        x, w = operands_that_add(bias)
    y_shape = (*x.shape[:-1], n)
    source, result = model.tensor(x.shape, dtype, x_scale), model.tensor(y_shape, dtype, y_scale)
    inputs = [source, model.constant(model.codes(w + w_offset), w_scale, axis)]
    model.tensors[inputs[1]].quantization.zeroPoint = [model.zero_point + w_offset] * np.size(w_scale)
    if name == "TRANSPOSE_CONV":
        inputs = [model.constant(np.int32(y_shape)), *inputs[::-1]]
    if name != "BATCH_MATMUL":
        inputs.append(model.constant(np.int32(bias), x_scale * w_scale))
    return model.run(name, inputs, source, result, x, kernels).reshape(m, n)


def documented_cases():
    """A case for each operator, dtype and set of kernels in the table."""
    page = (Path(__file__).parents[1] / "docs" / "arithmetic.md").read_text("utf-8")
    rows = re.findall(r"^\|(.*)\|$", page.split("## LiteRT")[1].split("\n## ")[0], re.M)[2:]
    for operators, dtypes, *cells in (row.split("|") for row in rows):
        for name in re.findall(r"[A-Z2_]{4,}", operators):
            for dtype in re.findall(r"u?int8", dtypes):
                for kernels, cell in zip(RESOLVERS, cells, strict=True):
                    yield name, dtype, kernels, -1 if "is not 0" in dtypes else 0, cell.strip()


def stage(rounding, scales):
    x_scale, w_scale, y_scale = scales if rounding == "even" else map(np.float64, scales)
    build = lowp.FloatScale if rounding in ("even", "away") else lowp.FixedPoint.from_scale
    return build(x_scale * w_scale / y_scale, rounding=rounding)


def trials(channels, per_channel):
    """Scales and biases: first exact ties, then sums so large that a scale's last bit moves a rounding boundary."""
    random, shape = np.random.default_rng(0), (channels,) if per_channel else ()
    yield (np.float32(0.5), np.full(shape, 0.25, np.float32), np.float32(1)), np.arange(channels) % 8
    for _ in range(6):
        scales = random.uniform(0.01, 0.02), random.uniform(1e-4, 2e-4, shape), random.uniform(0.5, 1)
        x_scale, w_scale, y_scale = (np.float64(np.float32(scale)) for scale in scales)
        boundaries = random.integers(-120, 120, channels) + 0.5
        yield tuple(map(np.float32, scales)), (boundaries * y_scale / (x_scale * w_scale)).astype(int)


def test_the_table_covers_every_operator():
    assert {case[0] for case in documented_cases()} == set(OPTIONS)


@pytest.mark.parametrize(("name", "dtype", "kernels", "w_offset", "cell"), list(documented_cases()))
def test_each_channel_matches_the_documented_rounding_and_no_other(name, dtype, kernels, w_offset, cell):
    channels, (usual, *last) = 45, re.findall(r'`"(\w+)"`', cell)
    tail = channels % 8 if last else 0
    for per_channel in {False, dtype == "int8" and name != "BATCH_MATMUL"}:
        matches = {rounding: np.ones(channels, bool) for rounding in ROUNDINGS}
        for scales, bias in trials(channels, per_channel):
            found = on_litert(name, dtype, kernels, scales, bias, w_offset)
            for rounding in ROUNDINGS:
                expected = lowp.requantize(STEPS[:, None] + bias, stage(rounding, scales))
                matches[rounding] &= (found == expected).all(axis=0)
        by_channel = [[rounding for rounding in ROUNDINGS if matches[rounding][i]] for i in range(channels)]
        assert by_channel == [[usual]] * (channels - tail) + [last] * tail
