"""A published ResNet-18, quantized by onnxruntime, and each of its layers' bits against onnxruntime's."""

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
from safetensors.numpy import load_file

import lowp
import lowp.onnx

LAYERS = ("Conv", "Gemm", "QLinearConv", "QGemm")
OPSETS = [helper.make_opsetid("", 17)]
IR_VERSION = 8


def resnet18() -> onnx.ModelProto:
    """The published float model, with each batch normalization folded into its convolution, as exporters do."""
    published = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes, weights = [], {name: published[name] for name in ("fc.weight", "fc.bias")}

    def node(op_type: str, inputs: list[str], name: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def conv(x: str, name: str, norm: str, stride: int) -> str:
        w = published[f"{name}.weight"]
        gain = published[f"{norm}.weight"] / np.sqrt(published[f"{norm}.running_var"] + np.float32(1e-5))
        weights[f"{name}.weight"] = w * gain[:, None, None, None]
        weights[f"{name}.bias"] = published[f"{norm}.bias"] - gain * published[f"{norm}.running_mean"]
        inputs = [x, f"{name}.weight", f"{name}.bias"]
        return node("Conv", inputs, name, strides=[stride] * 2, pads=[w.shape[-1] // 2] * 4)

    def block(x: str, name: str, stride: int) -> str:
        y = node("Relu", [conv(x, f"{name}.conv1", f"{name}.bn1", stride)], f"{name}.act1")
        y = conv(y, f"{name}.conv2", f"{name}.bn2", 1)
        shortcut = x if stride == 1 else conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return node("Relu", [node("Add", [y, shortcut], f"{name}.add")], f"{name}.act2")

    x = node("Relu", [conv("images", "conv1", "bn1", 2)], "act1")
    x = node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, stride in enumerate([1, 2, 2, 2], 1):
        x = block(block(x, f"layer{stage}.0", stride), f"layer{stage}.1", 1)
    x = node("Flatten", [node("GlobalAveragePool", [x], "pool")], "flatten")
    node("Gemm", [x, "fc.weight", "fc.bias"], "logits", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION)


def images(count: int, seed: int) -> np.ndarray:
    """Random patches of colour at several sizes, with about the spread of normalized photographs."""
    rng = np.random.default_rng(seed)
    patches = [rng.normal(0, 0.5, (count, 3, 224 // size, 224 // size)) for size in (1, 4, 16, 56)]
    return sum(p.repeat(224 // p.shape[2], 2).repeat(224 // p.shape[3], 3) for p in patches).astype(np.float32)


def runtime_session(model: onnx.ModelProto, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def runtime_saturates() -> bool:
    """Whether onnxruntime's uint8 by int8 products are wrong on this CPU, as on x86 without VNNI."""
    a, b = np.full((8, 8), 255, np.uint8), np.full((8, 8), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, a.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(b, "b")],
    )
    (y,) = runtime_session(helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION)).run(None, {"a": a})
    return bool((y != 8 * 255 * 127).any())


def weight_type() -> QuantType:
    return QuantType.QUInt8 if runtime_saturates() else QuantType.QInt8


def quantized(model: onnx.ModelProto, form: QuantFormat) -> onnx.ModelProto:
    """uint8 activations, and symmetric weights with one scale per channel."""
    batches = iter([{"images": images(2, seed=0)}])
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        quantize_static(
            source,
            result,
            SimpleNamespace(get_next=partial(next, batches, None)),
            quant_format=form,
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=weight_type(),
            extra_options={"WeightSymmetric": True},
        )
        model = onnx.load(result)
    if runtime_saturates():  # per-channel QLinearConv weights come out as int8, whatever was asked for
        for tensor in (tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.INT8):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).view(np.uint8) ^ 0x80, tensor.name))
    return model


def layer_alone(model: onnx.ModelProto, layer: onnx.NodeProto) -> onnx.ModelProto:
    """A model of just this layer, from its input codes to its output codes."""
    nodes, x, y = [layer], layer.input[0], layer.output[0]
    if layer.op_type in ("Conv", "Gemm"):
        dequantizers = {node.output[0]: node for node in model.graph.node if node.output[0] in layer.input}
        (quantizer,) = (node for node in model.graph.node if y in node.input)
        nodes, x, y = [*dequantizers.values(), layer, quantizer], dequantizers[x].input[0], quantizer.output[0]
    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        layer.name,
        [helper.make_tensor_value_info(x, TensorProto.UINT8, None)],
        [helper.make_tensor_value_info(y, TensorProto.UINT8, None)],
        [tensor for tensor in model.graph.initializer if tensor.name in used],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def wrapping_channels(part: onnx.ModelProto) -> np.ndarray:
    """Which of a layer's channels have a bias so near the end of int32 that a sum can pass it.

    The quantizer gives such a bias to a channel whose weights are almost 0. onnxruntime's sum wraps there, and
    lowp's does not.
    """
    tensors = [numpy_helper.to_array(tensor) for tensor in part.graph.initializer]
    depth = max(tensors, key=np.size)[0].size
    bias = np.abs([tensor for tensor in tensors if tensor.dtype == np.int32 and tensor.ndim], dtype=float).max(axis=0)
    return bias + depth * 255 * 255 >= 2**31


class Verdict(NamedTuple):
    is_equal: bool  # on lowp, and with onnxruntime's codes in every channel where those cannot wrap
    wrapped: int  # channels that can wrap, and differ


def check_layers(model: onnx.ModelProto, session: lowp.onnx.Session, feeds: dict[str, Any]) -> dict[str, Verdict]:
    """Each layer's codes against those that onnxruntime gives for the same input codes."""
    verdicts = {}
    for part in (layer_alone(model, node) for node in model.graph.node if node.op_type in LAYERS):
        name, x_name = part.graph.name, part.graph.input[0].name
        x, y = session.run([x_name, part.graph.output[0].name], feeds)
        (expected,) = runtime_session(part).run(None, {x_name: x})
        differs, can_wrap = (y != expected).any(axis=(0, *range(2, y.ndim))), wrapping_channels(part)
        is_equal = name in session.lowp_nodes and not differs[~can_wrap].any()
        verdicts[name] = Verdict(is_equal, int(differs[can_wrap].sum()))
    return verdicts
