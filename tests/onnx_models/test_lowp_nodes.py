"""`lowp_nodes` is told at load. It must name the layers that a run then computes in integers."""

import numpy as np
import pytest
from onnx_models.building import codes, parsed

from lowp._graph import ops
from lowp.onnx import Session
from lowp.onnx._translate.table import KEEPERS_OF_CODES

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp", "ignore:NumPy takes")

CONSTANTS = {
    "s": np.float32(0.25),
    "same": np.float32(0.25),
    "other": np.float32(0.5),
    "negative": np.float32(-0.25),
    "z": np.uint8(100),
    "zero": np.float32(0),
    "yes": np.bool_(True),
    "first": [0],
    "second": [1],
    "shape": [1, 4, 2, 8],
    "once": [1, 1, 1, 1],
    "border": [0, 0, 1, 2, 0, 0, 0, 1],
    "twice": np.float32([1, 1, 2, 2]),
    "places": np.zeros((1, 4, 4, 4), np.int64),
    "rows": [[0]],
}
KEEPING = [
    "middle = Identity(real)",
    "middle = Dropout(real)",
    "middle = Cast<to = 1>(real)",
    "middle = CastLike(real, s)",
    "middle = Transpose<perm = [0, 2, 1, 3]>(real)",
    "flat = Flatten(real) middle = Reshape(flat, shape)",
    "image = Squeeze(real, first) middle = Unsqueeze(image, first)",
    "middle = Expand(real, once)",
    "middle = Tile(real, once)",
    "middle = Slice(real, first, second)",
    "middle, rest = Split<axis = 2>(real)",
    "middle = Gather(real, first)",
    "middle = GatherElements(real, places)",
    "middle = GatherND(real, rows)",
    "wide = DepthToSpace<blocksize = 2>(real) middle = SpaceToDepth<blocksize = 2>(wide)",
    "middle = Pad(real, border)",
    "middle = Pad(real, border, zero)",
    'middle = Pad<mode = "edge">(real, border)',
    "middle = MaxPool<kernel_shape = [2, 2]>(real)",
    "middle = GlobalMaxPool(real)",
    'middle = Resize(real, "", twice)',
    "again = DequantizeLinear(x, same, z) middle = Concat<axis = 2>(real, again)",
    "moved = Identity(real) middle = Concat<axis = 2>(real, moved)",
    "c, scale, offset = DynamicQuantizeLinear(real) middle = DequantizeLinear(c, scale, offset)",
]
LOSING = [
    "middle = Relu(real)",
    "middle = Dropout(real, zero, yes)",
    "half = Cast<to = 10>(real) middle = Cast<to = 1>(half)",
    "middle = Pad(real, border, s)",
    "c, scale, offset = DynamicQuantizeLinear(real) d = DequantizeLinear(c, scale, offset) middle = Pad(d, border)",
    "flipped = DequantizeLinear(x, negative, z) middle = MaxPool<kernel_shape = [2, 2]>(flipped)",
    "middle, indices = MaxPool<kernel_shape = [2, 2]>(real)",
    'middle = Resize<mode = "linear">(real, "", twice)',
    "again = DequantizeLinear(x, other, z) middle = Concat<axis = 2>(real, again)",
]


@pytest.mark.parametrize("middle", KEEPING + LOSING)
def test_a_layer_is_named_if_codes_reach_it(graphs, middle):
    rng = np.random.default_rng(0)
    text = f"""g (uint8[1, 4, 4, 4] x) => (float[N, C, H, W] y) {{
        real = DequantizeLinear(x, s, z)
        {middle}
        weights = DequantizeLinear(w, s, z)
        y = Conv(middle, weights)
    }}"""
    session = Session(parsed(text, w=codes(rng, (2, 4, 1, 1), np.uint8), **CONSTANTS))
    session.run(None, {"x": codes(rng, (1, 4, 4, 4), np.uint8)})
    ran_in_integers = any(isinstance(tensor.op, ops.Convolution) for graph in graphs for tensor in graph)
    assert ran_in_integers == (middle in KEEPING)
    assert session.lowp_nodes == ["y"] * ran_in_integers


def test_each_operator_that_keeps_codes_has_a_case():
    kinds = KEEPERS_OF_CODES.keys() - {"Upsample"}  # which is Resize in old opsets
    assert [kind for kind in kinds if not any(f"= {kind}(" in x or f"= {kind}<" in x for x in KEEPING)] == []
