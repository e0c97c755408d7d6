"""Inputs and outputs that hold codes have their scale and zero point."""

import numpy as np
import pytest
from onnx_models.building import parsed

import lowp

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
CONSTANTS = {
    "w": np.ones((2, 2), np.uint8),
    **{name: np.float32(value) for name, value in {"s": 0.5, "t": 0.25, "each": [0.5, 2]}.items()},
    **{name: np.uint8(value) for name, value in {"z": 3, "u": 7}.items()},
}
FIRST, SECOND, NONE = (0.5, 3), (0.25, 7), (None, None)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("r = DequantizeLinear(x, s, z) y = QuantizeLinear(r, t, u)", [FIRST, SECOND]),
        ("m = Transpose(x) r = DequantizeLinear(m, s) q = QuantizeLinear(r, t) y = Flatten(q)", [(0.5, 0), (0.25, 0)]),
        ("r = DequantizeLinear(x, each) y = QuantizeLinear(r, t, u)", [([0.5, 2], [0, 0]), SECOND]),
        ("y = QLinearMatMul(x, s, z, w, t, z, t, u)", [FIRST, SECOND]),
        ("y = com.microsoft.QLinearAdd(w, t, z, x, s, z, t, u)", [FIRST, SECOND]),
        ("y = QLinearMatMul(x, s, z, x, t, z, t, u)", [NONE, SECOND]),
        ("r = Cast<to = 1>(x) y, a, b = DynamicQuantizeLinear(r)", [NONE, NONE]),
    ],
)
def test_a_port_has_the_coding_that_the_nodes_beside_it_state(nodes, expected):
    session = lowp.onnx.Session(parsed(f"m (uint8[2, 2] x) => (uint8[2, 2] y) {{ {nodes} }}", **CONSTANTS))
    session.reset()
    assert [(port.scale, port.zero_point) for port in (*session.get_inputs(), *session.get_outputs())] == expected


def test_floats_have_none():
    text = "m (float[2] x) => (float[2] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    session = lowp.onnx.Session(parsed(text, **CONSTANTS))
    assert [(port.scale, port.zero_point) for port in (*session.get_inputs(), *session.get_outputs())] == [NONE] * 2
