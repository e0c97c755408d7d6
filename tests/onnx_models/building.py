"""Small ONNX models for the tests, and onnxruntime as an oracle."""

import numpy as np
import onnxruntime
from hypothesis import strategies as st
from onnx import helper, numpy_helper, parser

from lowp.onnx import Session

MICROSOFT = "com.microsoft"
eight_bit = st.sampled_from([np.int8, np.uint8])
rngs = st.integers(0, 2**32).map(np.random.default_rng)


def codes(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(rng, shape=(), around=0.02):
    return np.asarray(rng.uniform(around / 2, around * 2, shape), np.float32)


def node(op_type, inputs, outputs, **attributes):
    """Names are separated by spaces, and `_` is an omitted one."""
    inputs, outputs = (["" if name == "_" else name for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def declare(name, like):
    like = np.asarray(like)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)


def graph(nodes, feeds, constants=None, outputs="y"):
    return helper.make_graph(
        nodes,
        "test",
        [declare(name, value) for name, value in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )


def model(nodes, feeds, constants=None, outputs="y", opset=21):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph(nodes, feeds, constants, outputs), opset_imports=opsets, ir_version=10)


def one_node(op_type, feeds, constants=None, opset=21, **attributes):
    """A model whose node reads the feeds and then the constants, in order. A constant of None is omitted."""
    inputs = " ".join("_" if value is None else name for name, value in {**feeds, **(constants or {})}.items())
    given = {name: value for name, value in (constants or {}).items() if value is not None}
    return model([node(op_type, inputs, "y", **attributes)], feeds, given, opset=opset)


def parsed(text, opset=17, **constants):
    """A model from a graph in ONNX's text syntax."""
    proto = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "{MICROSOFT}": 1]>\n{text}')
    proto.graph.initializer.extend(graph([], {}, constants).initializer)
    return proto


def on_lowp(proto, feeds):
    return Session(proto).run(None, feeds)[0]


def runtime(proto, fuse=True):
    """With `fuse=False`, onnxruntime runs a QDQ model as written: in floats."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def on_runtime(proto, feeds, fuse=True):
    return runtime(proto, fuse).run(None, feeds)[0]


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def assert_within_one_code(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.abs(found.astype(int) - expected).max() <= 1


def requantized(sums, scale, zero_point):
    """ONNX's definition, in float32."""
    info = np.iinfo(zero_point.dtype)
    steps = np.rint(np.asarray(sums).astype(np.float32) * scale)
    return np.clip(steps + zero_point, info.min, info.max).astype(zero_point.dtype)
