"""Float rows times weights in blocks of 32, as lowp and each library that pip can install run them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import lowp
from lowp._bench.contenders import Contender
from lowp._bench.turns import best_seconds
from lowp._spec.blocks import RUN

SHAPES = [
    *("1x576x1536", "1x1536x576", "1x2048x8192", "1x4096x4096"),  # one token of a language model
    *("4x2048x2048", "16x2048x2048", "128x1536x576", "512x2048x2048"),
]


class BlockCase(NamedTuple):
    """The weights are `scale * (codes - zero_point)`, as in Q4_0 and Q8_0. XNNPACK refuses a negative scale."""

    x: np.ndarray
    codes: np.ndarray  # uint8, (N, K)
    scale: np.ndarray  # float16, (N, K / 32)
    bits: int

    @classmethod
    def random(cls, m: int, k: int, n: int, bits: int) -> BlockCase:
        random = np.random.default_rng(0)
        scale = (random.uniform(0.05, 0.5, (n, k // RUN)) / 2**bits).astype(np.float16)
        return cls(
            random.standard_normal((m, k), np.float32), random.integers(0, 2**bits, (n, k), np.uint8), scale, bits
        )

    @property
    def zero_point(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def result_shape(self) -> tuple[int, int]:
        return len(self.x), len(self.codes)

    def weights(self) -> lowp.BlockWeights:
        return lowp.BlockWeights(self.codes.T.astype(np.int16) - self.zero_point, self.scale.T, block_size=RUN)

    def packed(self) -> np.ndarray:
        """The codes as bytes. Two 4-bit neighbours share one, with the first in its low half."""
        return self.codes if self.bits == 8 else self.codes[:, 1::2] * np.uint8(16) + self.codes[:, ::2]


def _on_onnxruntime(layer: BlockCase, threads: int) -> Contender:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    n, k = layer.codes.shape
    constants = {"codes": layer.packed().reshape(n, k // RUN, -1), "scale": layer.scale.astype(np.float32)}
    sizes: dict[str, Any] = {"K": k, "N": n, "bits": layer.bits, "block_size": RUN}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", accuracy_level=4, **sizes)],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, layer.x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, layer.result_shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding, y = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_shape_and_type(layer.result_shape, np.float32)
    binding.bind_cpu_input("x", layer.x)
    binding.bind_ortvalue_output("y", y)
    return Contender(partial(session.run_with_iobinding, binding), y.numpy)


def _litert_model(layer: BlockCase) -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    x, codes, scale, y = range(4)
    kinds, fully_connected = schema.TensorType, schema.BuiltinOperator.FULLY_CONNECTED
    in_blocks = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales=scale, zeroPoints=-1, blockSize=RUN),
    )
    tensors = [
        schema.TensorT(shape=layer.x.shape, type=kinds.FLOAT32),
        schema.TensorT(shape=layer.codes.shape, type=kinds.INT4, buffer=codes, quantization=in_blocks),
        schema.TensorT(shape=layer.scale.shape, type=kinds.FLOAT16, buffer=scale),
        schema.TensorT(shape=layer.result_shape, type=kinds.FLOAT32),
    ]
    signed_codes = layer.packed() ^ np.uint8(0x88)
    operator = schema.OperatorT(
        inputs=[x, codes, -1],
        outputs=[y],
        builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
        builtinOptions=schema.FullyConnectedOptionsT(),
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(builtinCode=fully_connected, deprecatedBuiltinCode=fully_connected, version=12)
        ],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[x], outputs=[y], operators=[operator])],
        buffers=[schema.BufferT(data=data) for data in (None, signed_codes.ravel(), layer.scale.view("u1").ravel())],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _on_xnnpack(layer: BlockCase, threads: int) -> Contender:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=_litert_model(layer), num_threads=threads)
    interpreter.allocate_tensors()
    (x,), (y,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(x["index"], layer.x)
    return Contender(interpreter.invoke, partial(interpreter.get_tensor, y["index"]))


def _on_torch(layer: BlockCase, threads: int) -> Contender:
    """Runs in bfloat16, the only dtype for which torch's kernel uses vectors."""
    import torch

    torch.set_num_threads(threads)
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.tensor(layer.codes, dtype=torch.int32), 1)
    terms, x = torch.zeros((*layer.scale.T.shape, 2), dtype=torch.bfloat16), torch.tensor(layer.x)
    terms[..., 0] = torch.tensor(layer.scale).T

    def run() -> np.ndarray:
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x.bfloat16(), codes, RUN, terms).float().numpy()

    return Contender(run, run)


class BlockPeer(NamedTuple):
    build: Callable[[BlockCase, int], Contender]
    packages: tuple[str, ...]
    bits: tuple[int, ...]
    column_unit: int = 1  # it takes only an N that this divides


PEERS = {
    "ort": BlockPeer(_on_onnxruntime, ("onnxruntime", "onnx"), (4, 8)),
    "xnnpack": BlockPeer(_on_xnnpack, ("ai-edge-litert",), (4,)),
    "torch": BlockPeer(_on_torch, ("torch",), (4,), column_unit=16),
}


def race(layer: BlockCase, peers: Sequence[str], *, threads: int, rounds: int) -> dict[str, dict[str, float]]:
    """Each contender's `seconds` per call, `gops`, `gbps` of weights, and relative RMS `error` against float64."""
    weights = layer.weights()
    run = partial(lowp.Dense(weights), layer.x)
    able = [name for name in peers if len(layer.codes) % PEERS[name].column_unit == 0]
    contenders = {"lowp": Contender(run, run)} | {name: PEERS[name].build(layer, threads) for name in able}
    seconds = best_seconds({name: c.run for name, c in contenders.items()}, rounds, rival_pools=threads > 1)
    expected = layer.x.astype(np.float64) @ weights.dequantize()
    return {
        name: {
            "seconds": seconds[name],
            "gops": 2 * len(layer.x) * layer.codes.size / seconds[name] / 1e9,
            "gbps": weights.nbytes / seconds[name] / 1e9,
            "error": float(np.linalg.norm(contender.read() - expected) / np.linalg.norm(expected)),
        }
        for name, contender in contenders.items()
    }
