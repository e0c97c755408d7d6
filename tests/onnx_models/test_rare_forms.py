"""Forms of operators that ONNX's reference evaluator gets wrong, against onnxruntime or lowp's own float32."""

import numpy as np
import pytest
from onnx_models.building import assert_same, model, node, on_lowp, on_runtime, one_node

from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")

MOVES = {
    "a backward slice from before the start": ("Slice", [[-9], [-20], [1], [-1]]),
    "a backward slice": ("Slice", [[9], [-20], [1], [-2]]),
    "no axes to squeeze": ("Squeeze", [[]]),
    "axes in any order": ("Unsqueeze", [[3, 0]]),
    "a pad that crops": ("Pad", [[0, -1, 1, 2]]),
    "negative indices": ("Gather", [[[-1], [0]]]),
    "a size that is kept": ("Reshape", [[0, -1, 1]]),
    "a smaller shape": ("Expand", [[2, 1, 1]]),
    "no copies": ("Tile", [[0, 2]]),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint16, np.complex128])
@pytest.mark.parametrize("name", MOVES)
def test_every_dtype_moves_as_float32_does(name, dtype):
    kind, terms = MOVES[name]
    constants = {f"c{index}": np.array(term, np.int64) for index, term in enumerate(terms)}
    plain, other = ({"x": np.array([[1, 2, 3]], each)} for each in (np.float32, dtype))
    expected = on_lowp(one_node(kind, plain, constants), plain).astype(dtype)
    assert_same(on_lowp(one_node(kind, other, constants), other), expected)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "axes"), [("nearest", 2), ("linear", 2), ("cubic", 2), ("nearest", 3), ("linear", 3)])
def test_grid_sample_agrees_with_torch(mode, axes, padding, corners):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    x = rng.standard_normal((2, 3, *(4, 5, 3)[:axes]), np.float32)
    feeds = {"x": x, "grid": rng.uniform(-2.5, 2.5, (2, *[6] * axes, axes)).astype(np.float32)}
    found = on_lowp(one_node("GridSample", feeds, mode=mode, padding_mode=padding, align_corners=corners), feeds)
    their_mode = mode if mode == "nearest" else f"bi{mode}"
    expected = torch.nn.functional.grid_sample(*map(torch.tensor, feeds.values()), their_mode, padding, bool(corners))
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 32), (2, 32, 1)])
@pytest.mark.parametrize("step", [8, [8]])
def test_stft_takes_what_torch_exports(shape, step):
    signal, window = np.random.default_rng(0).standard_normal((2, 32), np.float32), np.hanning(16).astype(np.float32)
    feeds = {"x": signal.reshape(shape)}
    found = on_lowp(one_node("STFT", feeds, {"step": np.int64(step), "window": window}), feeds)
    expected = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(signal, 16, 1)[:, ::8] * window)
    np.testing.assert_allclose(found[..., 0] + 1j * found[..., 1], expected, atol=1e-5)


@pytest.mark.parametrize("reader", ["OptionalGetElement", "OptionalHasElement"])
def test_an_optional_holds_its_tensor(reader):
    feeds = {"x": np.float32([1, 2])}
    proto = model([node("Optional", "x", "o"), node("Identity", "o", "p"), node(reader, "p", "y")], feeds, opset=18)
    assert_same(on_lowp(proto, feeds), on_runtime(proto, feeds))


def test_a_cycle_is_named():
    with pytest.raises(ValueError, match="depends on its own output"):
        Session(model([node("Neg", "y", "t"), node("Neg", "t", "y")], {}))
