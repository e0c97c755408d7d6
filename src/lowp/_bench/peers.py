"""A layer as each of the other 8-bit libraries runs it at its best."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowp._bench.contenders import Contender
from lowp._bench.environment import lacking
from lowp._bench.workload import Workload
from lowp._cpu import host


def _unsigned(codes: np.ndarray) -> np.ndarray:
    """The same values for a library that works in uint8, whose zero points are 128 higher."""
    return codes.view(np.uint8) ^ np.uint8(0x80)


def _signed(codes: np.ndarray) -> np.ndarray:
    return (codes ^ np.uint8(0x80)).view(np.int8)


def _onnx_model(layer: Workload, unsigned_weights: bool) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    n, b = len(layer.bias), layer.b.transpose(0, 3, 1, 2).copy() if layer.is_conv else layer.b
    constants = {
        "a_scale": np.float32(1),
        "a_zero": np.uint8(layer.a_zero_point + 128),
        "b": _unsigned(b) if unsigned_weights else b,
        "b_scale": layer.scale,
        "b_zero": np.full(n, 128, np.uint8) if unsigned_weights else np.zeros(n, np.int8),
        "bias": layer.bias,
        "y_scale": np.float32(1),
        "y_zero": np.uint8(layer.zero_point + 128),
    }
    if layer.is_conv:
        inputs = ["a", *(name for name in constants if name != "bias"), "bias"]
        pads = np.repeat(layer.padding, 2).tolist()
        geometry: dict[str, Any] = {"strides": [layer.stride] * 2, "pads": pads, "group": layer.groups}
        node = helper.make_node("QLinearConv", inputs, ["y"], domain="com.microsoft", channels_last=1, **geometry)
    else:
        node = helper.make_node("QGemm", ["a", *constants], ["y"], domain="com.microsoft")
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, layer.a.shape)],
        [helper.make_tensor_value_info("y", TensorProto.UINT8, layer.out_shape)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def _on_onnxruntime(layer: Workload, threads: int, *, unsigned_weights: bool) -> Contender:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(_onnx_model(layer, unsigned_weights), options, ["CPUExecutionProvider"])
    binding, y = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_shape_and_type(layer.out_shape, np.uint8)
    binding.bind_cpu_input("a", _unsigned(layer.a))
    binding.bind_ortvalue_output("y", y)
    return Contender(partial(session.run_with_iobinding, binding), lambda: _signed(y.numpy()))


def _litert_model(layer: Workload) -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    if not layer.is_conv:
        name, options, weights, axis = "FULLY_CONNECTED", "FullyConnectedOptions", layer.b.T, 0
    elif layer.groups == 1:
        name, options, weights, axis = "CONV_2D", "Conv2DOptions", layer.b, 0
    else:
        name, options, weights, axis = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", layer.b.swapaxes(0, 3), 3
    model, graph, code, operator = schema.ModelT(), schema.SubGraphT(), schema.OperatorCodeT(), schema.OperatorT()
    model.version, model.buffers, graph.tensors = 3, [schema.BufferT()], []

    def add_tensor(shape: tuple[int, ...], dtype: int, scales: Any, zero_point: int, axis: int = 0) -> Any:
        tensor, quantization = schema.TensorT(), schema.QuantizationParametersT()
        quantization.scale, quantization.zeroPoint = list(scales), [zero_point] * len(scales)
        quantization.quantizedDimension = axis
        tensor.shape, tensor.type, tensor.quantization = shape, dtype, quantization
        graph.tensors.append(tensor)
        return tensor

    def add_constant(values: np.ndarray, dtype: int, axis: int) -> None:
        add_tensor(values.shape, dtype, layer.scale.tolist(), 0, axis).buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)

    add_tensor(layer.a.shape, schema.TensorType.INT8, [1.0], layer.a_zero_point)
    add_constant(weights, schema.TensorType.INT8, axis)
    add_constant(layer.bias, schema.TensorType.INT32, 0)
    add_tensor(layer.out_shape, schema.TensorType.INT8, [1.0], layer.zero_point)
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
    code.version = 3 if layer.is_conv else 4
    operator.inputs, operator.outputs = [0, 1, 2], [3]
    operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
    operator.builtinOptions = geometry = getattr(schema, f"{options}T")()
    if layer.is_conv:
        geometry.padding, geometry.depthMultiplier = schema.Padding.SAME, 1
        geometry.strideH = geometry.strideW = layer.stride
    graph.inputs, graph.outputs, graph.operators = [0], [3], [operator]
    model.operatorCodes, model.subgraphs = [code], [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _on_litert(layer: Workload, threads: int, *, resolver: str) -> Contender:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=_litert_model(layer), num_threads=threads, experimental_op_resolver_type=OpResolverType[resolver]
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], layer.a)
    return Contender(interpreter.invoke, partial(interpreter.get_tensor, interpreter.get_output_details()[0]["index"]))


def _on_torch(layer: Workload, threads: int, *, engine: str) -> Contender:
    import torch

    torch.backends.quantized.engine = engine
    torch.set_num_threads(threads)
    a, b, a_zero_point = _unsigned(layer.a), layer.b.T, layer.a_zero_point + 128
    if layer.is_conv:  # torch pads both sides alike, so its image comes with the odd pixels already added
        before, after = layer.padding
        a = np.pad(a, [(0, 0), *[(0, after - before)] * 2, (0, 0)], constant_values=a_zero_point)
        a, b = a.transpose(0, 3, 1, 2), layer.b.transpose(0, 3, 1, 2)
    scale, operators = torch.from_numpy(layer.scale), torch.ops.quantized
    bias, b_zero_point = torch.from_numpy(layer.bias) * scale, torch.zeros(len(scale), dtype=torch.int64)
    operator: Callable[..., torch.Tensor]
    with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated
        x = torch._make_per_tensor_quantized_tensor(torch.from_numpy(a), 1.0, a_zero_point)
        w = torch._make_per_channel_quantized_tensor(torch.from_numpy(b.copy()), scale.double(), b_zero_point, 0)
        if layer.is_conv:
            packed = operators.conv2d_prepack(w, bias, [layer.stride] * 2, [before] * 2, [1, 1], layer.groups)
            operator, x = operators.conv2d.new, x.contiguous(memory_format=torch.channels_last)
        else:
            operator, packed = operators.linear, operators.linear_prepack(w, bias)
    run = partial(operator, x, packed, 1.0, layer.zero_point + 128)  # these operators take no output buffer
    return Contender(run, lambda: _signed(run().int_repr().movedim(1, -1).numpy()))


class Peer(NamedTuple):
    build: Callable[[Workload, int], Contender]
    packages: tuple[str, ...]
    avx2_setting: str | None = None  # the environment variable that holds it to AVX2
    x86_only: bool = False

    @property
    def lacks(self) -> str:
        """What it needs before it can run here, if anything."""
        return "an x86 CPU" if self.x86_only and host.architecture() != "x86_64" else lacking(*self.packages)


PEERS = {
    "ort-u8s8": Peer(partial(_on_onnxruntime, unsigned_weights=False), ("onnxruntime", "onnx")),
    "ort-u8u8": Peer(partial(_on_onnxruntime, unsigned_weights=True), ("onnxruntime", "onnx")),
    "xnnpack": Peer(partial(_on_litert, resolver="BUILTIN"), ("ai-edge-litert",)),
    "ruy": Peer(partial(_on_litert, resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES"), ("ai-edge-litert",)),
    "fbgemm": Peer(partial(_on_torch, engine="fbgemm"), ("torch",), "FBGEMM_ENABLE_INSTRUCTIONS", x86_only=True),
    "onednn": Peer(partial(_on_torch, engine="onednn"), ("torch",), "ONEDNN_MAX_CPU_ISA", x86_only=True),
}
