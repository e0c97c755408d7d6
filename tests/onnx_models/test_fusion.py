"""QDQ patterns, against onnxruntime running the same graph in floats."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models.building import (
    MICROSOFT,
    assert_same,
    assert_within_one_code,
    codes,
    eight_bit,
    model,
    node,
    on_runtime,
    rngs,
    runtime,
    scales,
)

from lowp.onnx import Session

# The shapes of x and w, the axis of w that has the 4 output channels, and the attributes.
LAYERS = [
    ("Conv", (2, 3, 6, 5), (4, 3, 3, 2), 0, {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ("Conv", (1, 4, 7), (4, 1, 3), -3, {"group": 4, "auto_pad": "SAME_LOWER", "strides": [2]}),
    ("Gemm", (3, 5), (5, 4), 1, {}),
    ("Gemm", (5, 3), (4, 5), 0, {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 0.5}),
    ("Gemm", (3, 5), (4, 5), 0, {"transB": 1, "alpha": -2.0, "beta": 0.25}),
    ("MatMul", (2, 3, 5), (5, 4), -1, {}),
    ("MatMul", (2, 3, 5), (2, 5, 4), 2, {}),
    (
        "ConvTranspose",
        (2, 3, 4, 5),
        (3, 4, 3, 2),
        1,
        {"pads": [1, 0, 2, 1], "strides": [2, 3], "output_padding": [1, 0]},
    ),
    (
        "ConvTranspose",
        (1, 3, 4, 5),
        (3, 4, 3, 3),
        1,
        {"auto_pad": "SAME_UPPER", "strides": [2, 1], "dilations": [1, 2]},
    ),
    ("ConvTranspose", (1, 2, 7), (2, 4, 3), -2, {"strides": [2], "output_shape": [14]}),
]


def powers_of_two(rng, shape=()):
    """With such scales, float32 computes these small layers exactly, so fusing them must change no bit."""
    return np.asarray(2.0 ** rng.integers(-6, -4, shape), np.float32)


def qdq(rng, layer=LAYERS[2], dtypes=3 * [np.uint8], per_channel=True, bias="matching", clip=None, scale=powers_of_two):
    """The nodes, feeds and constants of a layer from `x` to `y`. Its float result is `real`."""
    op_type, x_shape, w_shape, axis, attributes = layer
    per_w = (4,) if per_channel else ()
    constants = {"sx": scale(rng), "zx": codes(rng, (), dtypes[0]), "w": codes(rng, w_shape, dtypes[1])}
    constants |= {"sw": scale(rng, per_w), "zw": codes(rng, per_w, dtypes[1])}
    constants |= {"sy": 8 * scale(rng), "zy": codes(rng, (), dtypes[2])}
    nodes = [node("DequantizeLinear", "x sx zx", "xf"), node("DequantizeLinear", "w sw zw", "wf", axis=axis)]
    if op_type == "MatMul":
        bias = None
    elif bias == "float":
        constants["cf"] = rng.integers(-99, 99, 4).astype(np.float32) / 16
    elif bias:
        constants["c"] = rng.integers(-9999, 9999, 4, np.int32)
        constants["sc"] = constants["sx"] * constants["sw"] if bias == "matching" else scale(rng) / 16
        nodes.append(node("DequantizeLinear", "c sc", "cf", axis=0))
    nodes.append(node(op_type, "xf wf cf" if bias else "xf wf", "real", name="layer", **attributes))
    if clip:
        constants |= {"low": np.float32(-1.3), "high": np.float32(6)}
        nodes.append(node(*clip, "clipped"))
    nodes.append(node("QuantizeLinear", "clipped sy zy" if clip else "real sy zy", "y"))
    return nodes, {"x": codes(rng, x_shape, dtypes[0])}, constants


def assert_runs_as_written(proto, feeds, lowp_nodes=("layer",)):
    session = Session(proto)
    assert session.lowp_nodes == list(lowp_nodes)
    for found, expected in zip(session.run(None, feeds), runtime(proto, fuse=False).run(None, feeds), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize(("w_shape", "attributes"), [((2, 2, 2, 2), {"group": 2}), ((2, 4, 2, 2), {"strides": [9, 9]})])
def test_other_transposed_convolutions_run_in_floats(w_shape, attributes):
    layer = "ConvTranspose", (1, 2, 3, 3), w_shape, 1, attributes
    nodes, feeds, constants = qdq(np.random.default_rng(0), layer, per_channel=False)
    with pytest.warns(UserWarning, match="8-bit"):
        assert_runs_as_written(model(nodes, feeds, constants), feeds, lowp_nodes=())


variants = st.fixed_dictionaries(
    {
        "dtypes": st.tuples(eight_bit, eight_bit, eight_bit),
        "per_channel": st.booleans(),
        "bias": st.sampled_from([None, "matching", "other", "float"]),
        "clip": st.sampled_from(
            [None, ("Relu", "real"), ("Clip", "real low high"), ("Clip", "real _ high"), ("Clip", "real high low")]
        ),
    }
)


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer[0])
@given(rngs, variants)
def test_fusing_changes_no_bit_where_floats_are_exact(layer, rng, variant):
    nodes, feeds, constants = qdq(rng, layer, **variant)
    assert_runs_as_written(model(nodes, feeds, constants), feeds)


@given(rngs, st.sampled_from(LAYERS), variants)
def test_fusing_moves_no_code_by_more_than_one(rng, layer, variant):
    nodes, feeds, constants = qdq(rng, layer, scale=scales, **variant)
    proto = model(nodes, feeds, constants)
    assert_within_one_code(Session(proto).run(None, feeds)[0], on_runtime(proto, feeds, fuse=False))


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer[0])
def test_fused_away_tensors_can_be_asked_for(layer):
    nodes, feeds, constants = qdq(np.random.default_rng(0), layer, clip=("Relu", "real"))
    names = "y clipped real wf xf"
    found = Session(model(nodes, feeds, constants)).run(names.split(), feeds)
    expected = runtime(model(nodes, feeds, constants, names), fuse=False).run(None, feeds)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def test_a_result_with_several_consumers():
    nodes, feeds, constants = qdq(np.random.default_rng(0))
    nodes += [node("Neg", "real", "negated"), node("Abs", "xf", "size"), node("QuantizeLinear", "real sx zx", "again")]
    assert_runs_as_written(model(nodes, feeds, constants, "y negated size again"), feeds)


def test_clip_with_attributes_and_no_zero_points_at_opset_10():
    _, feeds, constants = qdq(np.random.default_rng(0), per_channel=False)
    nodes = [
        node("DequantizeLinear", "x sx", "xf"),
        node("DequantizeLinear", "w sw zw", "wf"),
        node("MatMul", "xf wf", "real", name="layer"),
        node("Clip", "real", "clipped", min=1.0, max=6.0),
        node("QuantizeLinear", "clipped sy", "y"),
    ]
    assert_runs_as_written(model(nodes, feeds, constants, opset=10), feeds)


def test_onnxruntimes_own_conversions_fuse():
    nodes, feeds, constants = qdq(np.random.default_rng(0), LAYERS[0])
    for conversion in nodes:
        conversion.domain = MICROSOFT if conversion.op_type.endswith("Linear") else ""
    assert_runs_as_written(model(nodes, feeds, constants, opset=17), feeds)


def test_a_sixteen_bit_result_still_multiplies_on_lowp():
    nodes, feeds, constants = qdq(np.random.default_rng(0), dtypes=(np.uint8, np.int8, np.uint16))
    assert_runs_as_written(model(nodes, feeds, constants), feeds)


def test_float_weights_quantized_in_the_graph_are_packed_once(packings):
    rng = np.random.default_rng(0)
    nodes, feeds, constants = qdq(rng, LAYERS[0])
    constants["trained"] = rng.normal(size=constants.pop("w").shape).astype(np.float32)
    proto = model([node("QuantizeLinear", "trained sw zw", "w", axis=0), *nodes], feeds, constants)
    session = Session(proto)
    for _ in range(3):
        assert_same(session.run(None, feeds)[0], on_runtime(proto, feeds, fuse=False))
    assert len(packings) == 1


@pytest.mark.parametrize("name", ["w", "sx", "sw", "zw", "c", "sc", "sy", "zy", "high"])
def test_a_feed_overrides_any_constant_of_a_fused_layer(name):
    nodes, feeds, constants = qdq(np.random.default_rng(3), LAYERS[0], clip=("Clip", "real low high"))
    override = {name: np.asarray(constants[name] / 2).astype(constants[name].dtype)}
    session = Session(model(nodes, feeds | override, constants))
    usual, changed = (on_runtime(model(nodes, feeds, constants | new), feeds, fuse=False) for new in ({}, override))
    assert not np.array_equal(usual, changed)
    for given_feeds, expected in [(feeds, usual), (feeds | override, changed), (feeds, usual)]:
        assert_same(session.run(None, given_feeds)[0], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"layer": ("MatMul", (3, 4), (4, 4), 0, {})},
        {"layer": ("Gemm", (3, 4), (4, 4), 1, {"transB": 1})},
        {"layer": ("Conv", (1, 2, 3, 3, 3), (4, 2, 2, 2, 2), 0, {})},
        {"layer": ("MatMul", (3, 2), (2, 4), 1, {}), "dtypes": (np.int16, np.int8, np.int8)},
    ],
    ids=["scales along the depth", "the same, transposed", "three dimensions", "16-bit activations"],
)
def test_what_cannot_be_fused_runs_in_floats(options):
    nodes, feeds, constants = qdq(np.random.default_rng(0), **options)
    with pytest.warns(UserWarning, match="nothing in this model runs on lowp"):
        assert_runs_as_written(model(nodes, feeds, constants), feeds, lowp_nodes=[])


@pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
@pytest.mark.parametrize(
    "middle",
    [
        node("Add", "xf xf", "real"),
        node("GlobalAveragePool", "xf", "real"),
        node("MaxPool", "xf", "real", kernel_shape=[2, 2]),
    ],
    ids=lambda middle: middle.op_type,
)
@pytest.mark.parametrize("result", ["sx zx", "sy zy"])
def test_operators_between_layers_run_on_codes(middle, result):
    rng = np.random.default_rng(0)
    feeds = {"x": codes(rng, (2, 3, 4, 4), np.uint8)}
    constants = {"sx": np.float32(0.25), "zx": np.uint8(100), "sy": np.float32(0.5), "zy": np.int8(-8)}
    nodes = [node("DequantizeLinear", "x sx zx", "xf"), middle, node("QuantizeLinear", f"real {result}", "y")]
    assert_runs_as_written(model(nodes, feeds, constants), feeds, lowp_nodes=[])
