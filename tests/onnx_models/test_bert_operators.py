"""The fused operators that onnxruntime's optimizer saves, against onnxruntime."""

import numpy as np
import pytest
from onnx_models.building import MICROSOFT, assert_same, codes, model, node, runtime, scales

from lowp._graph import ops
from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(0, 0.5, shape).astype(np.float32)


def table(rows):
    return codes(rng, rows, np.uint8)


X, IDS = normal(2, 5, 8), rng.integers(0, 9, (2, 5), np.int32)
CODES, ZERO = codes(rng, (2, 5, 8), np.uint8), np.uint8(120)
LENGTHS = np.int32([5, 3])
RAW_MASK = (np.arange(5) < LENGTHS[:, None]).astype(np.int32)
MASKS = [None, LENGTHS, np.int32([5, 4, 0, 1]), RAW_MASK, RAW_MASK[:, None] * np.tri(5, dtype=np.int32)]
PROJECTION, PAST = (normal(8, 24), normal(24)), normal(2, 2, 2, 3, 4)
TABLES, NORM = (normal(9, 8), normal(7, 8), normal(2, 8)), (normal(8), normal(8))
CODED_TABLES = table((9, 8)), table((7, 8)), table((2, 8)), table(8), table(8)
ENCODINGS = (*scales(rng, 5), *table(5))


def case(op_type, *inputs, outputs="y", domain=MICROSOFT, **attributes):
    return pytest.param(op_type, inputs, outputs, attributes | {"domain": domain}, id=op_type)


def quantized_attention(per_column, mask, *past, **options):
    scale, zero_point = scales(rng, per_column, 0.005), codes(rng, per_column, np.uint8)
    inputs = CODES, table((8, 24)), normal(24), scales(rng), scale, mask, ZERO, zero_point, *past
    return case("QAttention", *inputs, num_heads=2, **options)


CASES = [
    case("Gelu", 4 * X),
    case("BiasGelu", X, normal(8)),
    case("FastGelu", 4 * X),
    case("FastGelu", X, normal(8)),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("FusedMatMul", X, normal(2, 3, 8), transB=1, alpha=0.3),
    case("FusedMatMul", X, normal(5, 4), transA=1),
    case("FusedMatMul", X, normal(8, 5, 3), transBatchA=1, transBatchB=1),
    case("FusedGemm", X[0], normal(3, 8), normal(3), transB=1, activation="Tanh"),
    case("FusedGemm", X[0], normal(8, 3), activation="LeakyRelu", activation_alpha=0.3),
    case("SimplifiedLayerNormalization", X, normal(8), domain="", epsilon=0.1),
    case("SkipLayerNormalization", X, normal(2, 5, 8), normal(8)),
    case("SkipLayerNormalization", X, normal(5, 8), *NORM, normal(8), epsilon=0.1, outputs="y _ _ total"),
    case("SkipSimplifiedLayerNormalization", X, normal(2, 5, 8), *NORM, outputs="y _ _ total"),
    case("EmbedLayerNormalization", IDS, IDS % 2, *TABLES, *NORM, RAW_MASK, outputs="y lengths total"),
    case("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, *NORM, None, IDS[:1] % 7, outputs="y lengths"),
    case("QEmbedLayerNormalization", IDS, IDS % 2, *CODED_TABLES, RAW_MASK, *ENCODINGS, outputs="y lengths"),
    *(case("Attention", X, *PROJECTION, mask, num_heads=2) for mask in MASKS),
    case("Attention", X, *PROJECTION, RAW_MASK, num_heads=4, unidirectional=1, scale=0.3, mask_filter_value=-2.0),
    case("Attention", X, *PROJECTION, None, None, normal(1, 2, 5, 5), num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    case("Attention", X, *PROJECTION, None, PAST, num_heads=2, unidirectional=1, outputs="y present"),
    quantized_attention((), LENGTHS),
    quantized_attention(24, RAW_MASK),
    quantized_attention((), None, PAST, outputs="y present"),
    *(case("MultiHeadAttention", X, *normal(2, 2, 5, 8), normal(24), mask, num_heads=2) for mask in MASKS[:2]),
    case("MultiHeadAttention", X[:, :3], normal(2, 5, 8), normal(2, 5, 6), None, RAW_MASK, num_heads=2),
    case("MultiHeadAttention", X, X, X, None, None, None, *PAST, num_heads=2, unidirectional=1, outputs="y k v"),
    case("DynamicQuantizeMatMul", X, table((8, 3)), scales(rng)),
    case("DynamicQuantizeMatMul", X, table((8, 3)), scales(rng, 3), table(3), normal(3)),
    case("MatMulIntegerToFloat", CODES, table((8, 3)), scales(rng), scales(rng, 3), ZERO, table(3), normal(3)),
    case("MatMulIntegerToFloat", CODES, table((8, 3)), scales(rng, 3), scales(rng)),
]


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "attributes"), CASES)
def test_a_fused_operator_is_native_and_agrees_with_onnxruntime(op_type, inputs, outputs, attributes):
    names = ["_" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    constants = {name: value for name, value in zip(names, inputs, strict=True) if value is not None}
    feeds = {"in0": constants.pop("in0")}
    fused = node(op_type, " ".join(names), outputs, **attributes)
    proto = model([fused], feeds, constants, outputs.replace("_", ""), opset=17)
    session = Session(proto)
    for found, expected in zip(session.run(None, feeds), runtime(proto).run(None, feeds), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)
    assert "NumPy" not in [step.kernel for step in session.explain(feeds)]
    is_integer = op_type in ("QAttention", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
    assert session.lowp_nodes == ["y"] * is_integer


def test_three_projections_share_one_quantization(graphs):
    constants = {"scale": scales(rng, 4), **{f"w{name}": table((8, 4)) for name in "qkv"}}
    nodes = [node("DynamicQuantizeMatMul", f"x w{name} scale", name, domain=MICROSOFT) for name in "qkv"]
    proto = model(nodes, {"x": X}, constants, "q k v")
    for pair in zip(Session(proto).run(None, {"x": X}), runtime(proto).run(None, {"x": X}), strict=True):
        assert_same(*pair)
    (tensors,) = graphs
    assert len({x.inputs[0] for x in tensors if isinstance(x.op, ops.Product)}) == 1


def test_a_form_that_lowp_lacks_is_refused():
    rotary = node("Attention", "x w b", "y", domain=MICROSOFT, num_heads=2, do_rotary=1)
    proto = model([rotary], {"x": X}, dict(zip("wb", PROJECTION, strict=True)))
    with pytest.raises(NotImplementedError, match=r"node 'y' \(com\.microsoft\.Attention\) cannot run"):
        Session(proto).run(None, {"x": X})
