"""Each operator against onnxruntime: at old opsets, on an empty batch, and with its parameters fed."""

import numpy as np
import pytest
from onnx_models.building import model, node, runtime
from onnx_models.operator_table import CASES

from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-7}


def build(case, opset, variant):
    """The model, whose first input has a free batch size, and its feeds."""
    names = ["_" if value is None else f"in{index}" for index, value in enumerate(case.inputs)]
    given = {name: np.asarray(value) for name, value in zip(names, case.inputs, strict=True) if value is not None}
    feeds = dict(given) if variant == "all fed" else {"in0": given["in0"]}
    constants = {name: value for name, value in given.items() if name not in feeds}
    outputs = " ".join(f"out{index}" for index in range(case.outputs))
    proto = model([node(case.op_type, " ".join(names), outputs, **case.attributes)], feeds, constants, outputs, opset)
    if feeds["in0"].ndim > 1:
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        if variant == "empty batch":
            feeds["in0"] = feeds["in0"][:0]
    return proto, feeds


@pytest.mark.parametrize("variant", ["as written", "empty batch", "all fed"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op_type)
def test_an_operator_agrees_with_onnxruntime(case, variant):
    compared = 0
    for opset in case.opsets():
        proto, feeds = build(case, opset, variant)
        try:
            expected = runtime(proto, fuse=False).run(None, feeds)
        except Exception:  # it lacks some old kernels, and some of its kernels refuse an empty batch
            continue
        compared += 1
        for found, wanted in zip(Session(proto).run(None, feeds), expected, strict=True):
            error = TOLERANCES.get(wanted.dtype.name, 0)
            np.testing.assert_allclose(found, wanted, error, error, strict=True, err_msg=f"at opset {opset}")
    assert compared or variant == "empty batch"
