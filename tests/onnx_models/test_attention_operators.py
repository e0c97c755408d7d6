"""Fused attention, rotary embeddings and block tables, against onnxruntime or ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnx_models.building import MICROSOFT, codes, model, node, runtime, scales

from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
rng = np.random.default_rng(0)
ANGLES = rng.uniform(0, 6, (40, 8)).astype(np.float32)
TABLES = np.cos(ANGLES), np.sin(ANGLES)


def normal(*shape):
    return rng.normal(0, 0.7, shape).astype(np.float32)


def fused(op_type, *inputs, outputs="y", fed=99, **attributes):
    """A model of one node, and the feeds, which are its first `fed` inputs."""
    names = ["_" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names[:fed], inputs, strict=False) if value is not None}
    constants = {name: value for name, value in zip(names[fed:], inputs[fed:], strict=True) if value is not None}
    nodes = [node(op_type, " ".join(names), outputs, **attributes)]
    return model(nodes, feeds, constants, outputs.replace("_", ""), opset=25), feeds


def natively(proto, feeds):
    session = Session(proto)
    assert "NumPy" not in [step.kernel for step in session.explain(feeds)]
    return session.run(None, feeds)


def check(proto, feeds, oracle=runtime):
    for found, expected in zip(natively(proto, feeds), oracle(proto).run(None, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


def grouped(lengths, tokens, past, *optional, packed=False, **attributes):
    """Six heads of 16 share two. `lengths` count the new tokens too."""
    batch, last = len(lengths), np.int32(lengths) - 1
    parts = [normal(batch, tokens, 160), None, None] if packed else [normal(batch, tokens, n) for n in (96, 32, 32)]
    cache = [None, None] if past is None else normal(2, batch, 2, past, 16)
    inputs = *parts, *cache, last, np.int32(max(lengths)), *optional
    attributes |= {"num_heads": 6, "kv_num_heads": 2, "domain": MICROSOFT}
    return fused("GroupQueryAttention", *inputs, outputs="y key value", **attributes)


STEPS = {
    "first prompt": ([9, 9], 9, 0),
    "no cache": ([9], 9, None),
    "next token": ([8], 1, 7),
    "next tokens of different lengths": ([4, 8, 6], 1, 7),
    "later prompt": ([19], 12, 7),
    "cache with room": ([8, 5], 1, 30),
}
OPTIONS = {
    "plain": ((), {}),
    "packed": (TABLES, {"packed": True, "do_rotary": 1, "scale": 0.4}),
    "interleaved": (TABLES, {"do_rotary": 1, "rotary_interleaved": 1}),
    "window": ((), {"local_window_size": 3}),
    "softcap": ((), {"softcap": 1.5, "local_window_size": 4}),
    "smooth": ((), {"smooth_softmax": 1}),
    "sinks": ((None, None, None, None, normal(6)), {}),
    "both ways": ((), {"causal": 0}),
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step, options):
    optional, attributes = OPTIONS[options]
    check(*grouped(*STEPS[step], *optional, **attributes))


@pytest.mark.parametrize("step", ["first prompt", "next tokens of different lengths", "later prompt"])
def test_group_query_attention_with_positions_and_a_bias(step):
    lengths, tokens, past = STEPS[step]
    positions, bias = rng.integers(0, 20, (len(lengths), tokens)), normal(1, 6, tokens, max(lengths))
    check(*grouped(lengths, tokens, past, *TABLES, positions, bias, do_rotary=1))


def test_a_padded_prompt():
    proto, feeds = grouped([9, 4], 9, 0, *TABLES, do_rotary=1)
    found, expected = natively(proto, feeds)[0], runtime(proto).run(None, feeds)[0]
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(found[1, :4], expected[1, :4], atol=1e-5)


def test_heads_are_normalized_before_they_are_turned():
    weights = normal(2, 16)
    proto, feeds = grouped([8], 1, 7, *TABLES, *[None] * 5, *weights, do_rotary=1, qk_norm_epsilon=0.1)
    plain, _ = grouped([8], 1, 7, *TABLES, do_rotary=1)
    by_hand = {port.name: feeds[port.name] for port in plain.graph.input}
    for name, weight in zip(("in0", "in1"), weights, strict=True):
        heads = feeds[name].reshape(-1, 16)
        by_hand[name] = (heads / np.sqrt((heads**2).mean(1, keepdims=True) + 0.1) * weight).reshape(1, 1, -1)
    np.testing.assert_allclose(natively(proto, feeds)[0], runtime(plain).run(None, by_hand)[0], atol=1e-5)


@pytest.mark.parametrize("last", [8, 2**31 - 1, -1])
def test_a_length_that_the_cache_lacks_is_an_error(last):
    proto, feeds = grouped([8], 1, 7)
    with pytest.raises(IndexError, match="from 0 to 7"):
        Session(proto).run(None, feeds | {"in5": np.int32([last])})


def test_a_quantized_cache_is_refused():
    proto, feeds = grouped([8], 1, 7, kv_cache_bit_width=8)
    with pytest.raises(NotImplementedError, match="GroupQueryAttention"):
        Session(proto).run(None, feeds)


Q, K, V = normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 6)
PAST = normal(2, 2, 3, 8), normal(2, 2, 3, 6)
MASK = (rng.random((5, 7)) < 0.6) & (np.arange(5) != 2)[:, None]  # one query sees nothing
STANDARD = {
    "plain": ((Q, K, V), {}),
    "hidden": ((normal(2, 5, 32), normal(2, 7, 16), normal(2, 7, 12)), {"q_num_heads": 4, "kv_num_heads": 2}),
    "causal": ((Q, K, V), {"is_causal": 1, "scale": 0.2}),
    "mask": ((Q, K, V, MASK), {}),
    "short mask": ((Q, K, V, normal(2, 1, 5, 4)), {}),
    "cache": ((Q, K, V, normal(4, 5, 10), *PAST), {"is_causal": 1, "outputs": "y key value"}),
    "lengths": ((Q, K, V, None, None, None, np.int64([7, 3])), {"is_causal": 1}),
    "window": ((Q, K, V, None, *PAST), {"left_window_size": 2, "right_window_size": 1}),
    "softcap": ((Q, K, V, MASK), {"softcap": 0.5}),
    **{
        f"scores {mode}": ((Q, K, V, MASK), {"outputs": "y _ _ scores", "qk_matmul_output_mode": mode, "is_causal": 1})
        for mode in range(4)
    },
}


@pytest.mark.parametrize("name", STANDARD)
def test_standard_attention(name):
    inputs, attributes = STANDARD[name]
    check(*fused("Attention", *inputs, **attributes), ReferenceEvaluator)


POSITIONS = rng.integers(0, 40, (2, 5))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (normal(2, 3, 5, 16), {}),
        (normal(2, 5, 48), {"num_heads": 3}),
        (normal(2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embeddings(x, attributes, interleaved):
    attributes = attributes | {"interleaved": interleaved}
    check(*fused("RotaryEmbedding", x, *TABLES, POSITIONS, **attributes), ReferenceEvaluator)
    check(*fused("RotaryEmbedding", x, *(table[POSITIONS] for table in TABLES), **attributes), ReferenceEvaluator)
    for positions in POSITIONS, np.int64([7]):
        check(*fused("RotaryEmbedding", x, positions, *TABLES, domain=MICROSOFT, **attributes))


def multi_head(*inputs, **options):
    return fused("MultiHeadAttention", *inputs, num_heads=2, domain=MICROSOFT, **options)


def test_multi_head_attention_across_to_a_cache():
    check(*multi_head(normal(2, 3, 8), *normal(2, 2, 2, 7, 4), normal(24)))


def test_multi_head_attention_gives_its_scores():
    proto, feeds = multi_head(*normal(3, 2, 5, 8), outputs="y key value scores")
    proto.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT  # which onnxruntime cannot infer
    check(proto, feeds)


def test_packed_inputs_of_multi_head_attention():
    packed, bias = normal(2, 5, 2, 3, 4), normal(24)
    parts = [packed[:, :, :, part].reshape(2, 5, 8) for part in range(3)]
    proto, feeds = multi_head(*parts, bias)
    (expected,) = runtime(proto).run(None, feeds)
    for inputs in (packed, None, None), (parts[0], packed[:, :, :, 1:], None):
        np.testing.assert_allclose(natively(*multi_head(*inputs, bias))[0], expected, atol=1e-5)


def block_table(data, indices, *terms, **attributes):
    proto, feeds = fused("GatherBlockQuantized", indices, data, *terms, fed=1, domain=MICROSOFT, **attributes)
    proto.graph.node[0].input[:2] = ["in1", "in0"]
    return proto, feeds


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_table_of_packed_bytes(bits, has_zero_points):
    terms = scales(rng, (9, 3)), codes(rng, (9, -(-3 * bits // 8)), np.uint8) if has_zero_points else None
    data, indices = codes(rng, (9, 40 * bits // 8), np.uint8), np.int64([[0, 8, -1], [3, -9, 3]])
    check(*block_table(data, indices, *terms, bits=bits, block_size=16))


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 0), (1, 1), (0, -1)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_a_table_of_nibbles(dtype, gather_axis, quantize_axis):
    shape, blocks = (20, 36, 18), [20, 36, 18]
    blocks[quantize_axis] = -(-blocks[quantize_axis] // 16)
    data, zero_points = (codes(rng, size, np.int8).astype(dtype) for size in (shape, blocks))
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    for terms in (scales(rng, blocks),), (scales(rng, blocks), zero_points):
        check(*block_table(data, np.int32([[19, -2], [0, 16]]), *terms, **axes))


def test_a_row_that_a_table_lacks():
    check(*block_table(codes(rng, (9, 8), np.uint8), np.int64([9, 2, -10]), scales(rng, (9, 1)), block_size=16))
