"""What speech models need: each is native, agrees with onnxruntime, and is translated once for all lengths."""

import sys

import numpy as np
import pytest
from child import in_child
from guards import GuardedPolicy
from onnx_models.building import MICROSOFT, codes, on_lowp, on_runtime, one_node, parsed, runtime

from lowp._cpu import memory
from lowp._graph import reference
from lowp._graph.model import Model
from lowp._graph.operators.running_sum import running_sum
from lowp._graph.operators.scatter import scatter
from lowp._graph.tensor import placeholder
from lowp.onnx import Session
from lowp.onnx._translate.resize import _as_ratio

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


DYNAMIC = """q, scale, zero = DynamicQuantizeLinear(x) sums = ConvInteger<{}>(q, w, zero, w_zero)
    real = Cast<to = 1>(sums) unit = Mul(scale, w_scale) y = Mul(real, unit)"""
FILTERS = {"w": codes(rng, (70, 6, 5), np.uint8), "w_zero": np.uint8(97), "w_scale": np.float32(0.01)}
LENGTH = "sizes = Shape(x) length = Gather(sizes, two)"
CASES = {
    "dynamic convolution": (DYNAMIC.format("pads = [3, 1], strides = [2]"), FILTERS),
    "dilated dynamic convolution": (DYNAMIC.format("pads = [6, 6], dilations = [3]"), FILTERS),
    "pointwise dynamic convolution": (DYNAMIC.format("group = 1"), FILTERS | {"w": FILTERS["w"][..., :1]}),
    "vocoder": (
        """up = ConvTranspose<strides = [4], pads = [2, 2]>(x, w, b) wide = Pad<mode = "reflect">(up, pads)
        wave = Sin(wide) y = Conv<dilations = [2]>(wave, v)""",
        {"w": normal(6, 5, 8), "b": normal(5), "pads": ints(0, 0, 1, 0, 0, 2), "v": normal(3, 5, 3)},
    ),
    "phases": (
        'up = Resize(x, "", more) down = Resize<mode = "linear">(up, "", less) y = CumSum(down, two)',
        {"more": np.float32([1, 1, 300]), "less": np.float32([1, 1, 1 / 300]), "two": np.int64(2)},
    ),
    "cubic": (
        'image = Unsqueeze(x, first) y = Resize<mode = "cubic">(image, "", scales)',
        {"first": ints(0), "scales": np.float32([1, 1, 0.5, 1.5])},
    ),
    "spectrum": (
        "signal = Flatten<axis = 2>(x) y = STFT(signal, step, window)",
        {"step": np.int64(3), "window": normal(8)},
    ),
    "float mask": (
        f"{LENGTH} end = Cast<to = 1>(length) places = Range(zero, end, one) y = Add(x, places)",
        {"two": np.int64(2), "zero": np.float32(0), "one": np.float32(1)},
    ),
    "indexed": (
        "rows = GatherND(x, sources) y = ScatterND(x, targets, rows)",
        {"sources": ints([0, 1], [-1, -2], [0, 5]), "targets": ints([0, 0], [0, -3], [0, 0])},
    ),
}


def check(name, sizes):
    text, constants = CASES[name]
    proto = parsed(f"g (float[batch, 6, length] x) => (float[] y) {{ {text} }}", **constants)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    session, peer = Session(proto), runtime(proto, fuse=False)
    for batch, length in sizes:
        feeds = {"x": normal(batch, 6, length)}
        np.testing.assert_allclose(session.run(None, feeds)[0], peer.run(None, feeds)[0], 1e-5, 1e-4, strict=True)
    return session, feeds


@pytest.mark.parametrize("name", CASES)
def test_one_native_translation_serves_every_length(graphs, name):
    session, feeds = check(name, [(2, 20), (1, 33), (3, 11), (2, 150)])
    assert len(graphs) == 1
    assert "NumPy" not in [step.kernel for step in session.explain(feeds)]


def test_every_kernel_pads_with_the_zero_point_of_the_run(kernel):
    check("dilated dynamic convolution", [(2, 20), (1, 3)])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@in_child
def test_nothing_outside_a_buffer_is_touched(end):
    memory.policy = GuardedPolicy(end)
    for name in ("dilated dynamic convolution", "phases", "indexed"):
        check(name, [(2, 9)])


def test_a_negative_real_bin_is_on_the_upper_side_of_its_phase():
    feeds = {"x": normal(1, 200, 1)}
    spectrum = on_lowp(one_node("STFT", feeds, {"step": np.int64(5), "window": normal(20)}), feeds)
    real, imaginary = np.moveaxis(spectrum[0, :, [0, 10]], -1, 0)
    np.testing.assert_array_equal(imaginary > 0, real < 0)
    np.testing.assert_allclose(imaginary, 0, atol=1e-10)


@pytest.mark.parametrize("place", [(0, 3), (2, 0), (1, -4)])
def test_a_scatter_refuses_a_place_outside_its_data(place):
    feeds = {"x": normal(2, 3), "places": ints(place), "updates": normal(1)}
    with pytest.raises(IndexError):
        on_lowp(one_node("ScatterND", feeds), feeds)


@pytest.mark.parametrize("scale", [1 / 300, 1 / 3, 0.7, 1 / 41, 2.3, 1.5, 300])
def test_a_scale_is_taken_as_a_fraction_only_where_that_gives_the_same_sizes(scale):
    top, bottom, limit = _as_ratio(np.float32(scale))
    sizes = np.arange(limit)
    assert limit >= bottom
    np.testing.assert_array_equal(sizes * top // bottom, np.floor(np.float32(scale) * sizes.astype(np.float32)))


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Relu"},
        {"activation": "Tanh"},
        {"activation": "Clip", "activation_params": [-0.5, 2.0]},
        {"activation": "LeakyRelu", "activation_params": [0.3]},
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
    ],
)
@pytest.mark.parametrize("has_addend", [False, True])
def test_fused_conv(attributes, has_addend):
    feeds = {"x": normal(2, 4, 5, 6)}
    constants = {"w": normal(6, 2, 3, 3), "b": normal(6), "z": normal(2, 6, 3, 4) if has_addend else None}
    proto = one_node("FusedConv", feeds, constants, domain=MICROSOFT, group=2, **attributes)
    np.testing.assert_allclose(on_lowp(proto, feeds), on_runtime(proto, feeds), atol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_scatters_and_running_sums_give_their_definitions_bits(dtype):
    values = [(40 * normal(5, 7)).astype(dtype), ints(4, 0, 4, 2), (40 * normal(4, 7)).astype(dtype)]
    sources = [placeholder(str(number), x.shape, x.dtype) for number, x in enumerate(values)]
    outputs = [running_sum(scatter(*sources), axis) for axis in (0, 1)]
    expected = reference.run(outputs, dict(zip(sources, values, strict=True)), {})
    for pair in zip(Model(sources, outputs).run(*values), expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
