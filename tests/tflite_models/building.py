"""Writes small .tflite files with the schema package alone, and runs them on LiteRT where it is installed."""

from typing import NamedTuple

import flatbuffers
import numpy as np
import pytest
import tflite


class Tensor(NamedTuple):
    name: str
    index: int
    dtype: str
    scale: object
    zero_point: object


class Table(NamedTuple):
    kind: str
    fields: dict


def table(kind, **fields):
    return Table(kind, {name: value for name, value in fields.items() if value is not None})


def _write(builder, value):
    if isinstance(value, Table):
        fields = {name: _write(builder, field) for name, field in value.fields.items()}
        getattr(tflite, f"{value.kind}Start")(builder)
        for name, field in fields.items():
            getattr(tflite, f"{value.kind}Add{name}")(builder, field)
        return getattr(tflite, f"{value.kind}End")(builder)
    if isinstance(value, list):
        offsets = [_write(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    if isinstance(value, np.ndarray):
        builder.Prep(16, value.nbytes)
        return builder.CreateNumpyVector(value)
    return builder.CreateString(value) if isinstance(value, str) else value


class Model:
    """Its outputs are the results that no operator reads. Their shapes are left for the runtime to infer."""

    def __init__(self, seed=0):
        self.random = np.random.RandomState(seed)  # whose stream never changes
        # Round scales put results beside ties, where the precision of a multiplier shows.
        self.round_scales = seed % 2 == 1
        self.tensors, self.buffers, self.codes, self.operators = [], [table("Buffer")], [], []
        self.inputs, self.results, self.read, self.feeds = [], [], set(), {}
        self.outputs = None  # or tensors, in place of those results
        self.graphs, self.signatures = [self], []
        self.runs = 1  # more for a model with state

    def graph(self):
        """Another graph of the same file."""
        other = Model(self.random.randint(2**31))
        other.buffers, other.codes, other.number = self.buffers, self.codes, len(self.graphs)
        self.graphs.append(other)
        return other

    def sign(self, key, graph, inputs, outputs):
        inputs, outputs = (
            [table("TensorMap", Name=name, TensorIndex=x.index) for name, x in named.items()]
            for named in (inputs, outputs)
        )
        number = self.graphs.index(graph)
        signature = table("SignatureDef", SignatureKey=key, SubgraphIndex=number, Inputs=inputs, Outputs=outputs)
        self.signatures.append(signature)

    def feeds_in_turn(self):
        return [{name: np.roll(value, 7 * run) for name, value in self.feeds.items()} for run in range(self.runs)]

    def tensor(self, dtype, scale=None, zero_point=0, shape=(), axis=0, **fields):
        quantization = None
        if scale is not None:
            scales = np.float32(scale).ravel()
            zero_points = np.broadcast_to(zero_point, scales.shape).astype(np.int64)
            quantization = table("QuantizationParameters", Scale=scales, ZeroPoint=zero_points, QuantizedDimension=axis)
        index = len(self.tensors)
        fields = {"Name": f"t{index}", "Type": getattr(tflite.TensorType, dtype.upper()), **fields}
        self.tensors.append(table("Tensor", Shape=np.array(shape, np.int32), Quantization=quantization, **fields))
        return Tensor(fields["Name"], index, dtype, scale, zero_point)

    def input(self, value, scale=None, zero_point=0, **fields):
        tensor = self.tensor(value.dtype.name, scale, zero_point, value.shape, **fields)
        self.inputs.append(tensor)
        self.feeds[tensor.name] = value
        return tensor

    def constant(self, value, scale=None, zero_point=0, axis=0, int4=False):
        value = np.asarray(value, None if isinstance(value, np.ndarray) else np.int32)
        data = np.frombuffer(value.tobytes(), np.uint8)
        if int4:
            nibbles = np.resize(data & 15, len(data) + len(data) % 2)
            data = nibbles[::2] | nibbles[1::2] << 4
        self.buffers.append(table("Buffer", Data=data))
        dtype = "int4" if int4 else value.dtype.name
        return self.tensor(dtype, scale, zero_point, value.shape, axis, Buffer=len(self.buffers) - 1)

    def like(self, tensor):
        return self.tensor(tensor.dtype, tensor.scale, tensor.zero_point)

    def add(self, kind, inputs, output=None, options=None, custom=None, **fields):
        """`output` is a tensor or a list of them, and is like the first input if left out. Lists become constants."""
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        output = self.like(inputs[0]) if output is None else output
        outputs = output if isinstance(output, list) else [output]
        number = getattr(tflite.BuiltinOperator, kind)
        numbers = {"BuiltinCode": number, "DeprecatedBuiltinCode": min(number, 127)}
        code = table("OperatorCode", **numbers, CustomCode=custom, Version=2 if kind == "BROADCAST_TO" else 1)
        operator = table(
            "Operator",
            OpcodeIndex=len(self.codes),
            Inputs=np.int32([x.index if x else -1 for x in inputs]),
            Outputs=np.int32([y.index for y in outputs]),
            BuiltinOptions=options,
            BuiltinOptionsType=options and getattr(tflite.BuiltinOptions, options.kind),
            **fields,
        )
        self.codes.append(code)
        self.operators.append(operator)
        self.read.update(x.index for x in inputs if x)
        self.results += [y for y in outputs if y.dtype != "resource"]
        return output

    def _table(self):
        outputs = self.outputs or [y for y in self.results if y.index not in self.read]
        return table(
            "SubGraph",
            Tensors=self.tensors,
            Inputs=np.int32([x.index for x in self.inputs]),
            Outputs=np.int32([y.index for y in outputs]),
            Operators=self.operators,
        )

    def __bytes__(self):
        builder = flatbuffers.Builder()
        model = table(
            "Model",
            Version=3,
            OperatorCodes=self.codes,
            Subgraphs=[graph._table() for graph in self.graphs],
            Buffers=self.buffers,
            SignatureDefs=self.signatures or None,
        )
        builder.Finish(_write(builder, model), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def codes_of(self, dtype, shape):
        limits = np.iinfo(dtype)
        return self.random.randint(limits.min, limits.max + 1, shape, np.int64).astype(dtype)

    def coding(self, dtype, reach):
        """A random scale and zero point, for reals up to about `reach`."""
        factor = self.random.choice([0.6, 0.7, 0.9, 1.2, 1.4]) if self.round_scales else self.random.uniform(0.6, 1.4)
        scale = reach * factor / (2**15 if dtype == "int16" else 2**7)
        offset = int(self.random.randint(-40, 40))
        return scale, {"int8": offset, "uint8": 128 + offset, "int16": 0}[dtype]

    def random_input(self, dtype, shape, reach=4):
        return self.input(self.codes_of(dtype, shape), *self.coding(dtype, reach))

    def floats(self, shape, reach=1):
        return self.random.uniform(-reach, reach, shape).astype(np.float32)

    def result(self, dtype, reach=4):
        return self.tensor(dtype, *self.coding(dtype, reach))


def on_litert(content, feeds, names):
    """Those tensors, from the reference kernels. A list of feeds is run in turn, and all the results are joined."""
    runs = feeds if isinstance(feeds, list) else [feeds]
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(
        model_content=content,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    inputs = {details["name"]: details["index"] for details in interpreter.get_input_details()}
    for name, value in runs[0].items():
        interpreter.resize_tensor_input(inputs[name], value.shape)
    interpreter.allocate_tensors()
    indices, results = {details["name"]: details["index"] for details in interpreter.get_tensor_details()}, []
    for each in runs:
        for name, value in each.items():
            interpreter.set_tensor(inputs[name], value)
        interpreter.invoke()
        results += [interpreter.get_tensor(indices[name]) for name in names]
    return results
