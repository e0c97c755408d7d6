"""What a session says of a model that does not suit it, and how it shows text from the file."""

import traceback

import numpy as np
import pytest
from onnx import helper
from onnx_models.building import MICROSOFT, model, node

from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")

FEEDS = {"x": np.ones((2, 3), np.float32)}
UNRULY = "a\nb\x1b[2J\x9b\u202e"


def assert_printable(error):
    assert "".join(traceback.format_exception(error)).replace("\n", "").isprintable()


@pytest.mark.parametrize("kind", ["Neg", "Sinh"], ids=["native", "in NumPy"])
def test_explain_gives_each_step_one_printable_line(kind):
    session = Session(model([node(kind, "x", "y", name=f"é{UNRULY}")], FEEDS))
    _, line, _ = str(session.explain(FEEDS)).split("\n")
    assert line.endswith(rf"{kind} éa\nb\x1b[2J\x9b\u202e")


@pytest.mark.parametrize("field", ["name", "op_type", "domain"])
def test_a_refusal_escapes_the_files_text(field):
    proto = model([node("Unknown", "x", "y")], FEEDS)
    setattr(proto.graph.node[0], field, UNRULY)
    with pytest.raises(NotImplementedError) as caught:
        Session(proto)
    assert_printable(caught.value)


def test_an_error_in_a_run_escapes_the_names_of_nodes_inputs_and_sizes():
    feeds = {UNRULY: FEEDS["x"]}
    proto = model([helper.make_node("MatMul", [UNRULY, UNRULY], ["y"], UNRULY)], feeds)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = UNRULY
    with pytest.raises(ValueError, match="a product needs shapes") as caught:
        Session(proto).run(None, feeds)
    assert_printable(caught.value)


@pytest.mark.parametrize(
    ("domain", "kind", "advice"),
    [
        (MICROSOFT, "NhwcMaxPool", "onnxruntime has not optimized"),
        (MICROSOFT, "DynamicQuantizeLSTM", "another quantized copy.*op_types_to_quantize"),
        (MICROSOFT, "QMoE", "another quantized copy"),
        ("mine", "Layer", "custom operator"),
        ("theirs", "Layer", "imports no opset"),
        ("", "Layer", "pip install -U onnx"),
    ],
)
def test_the_advice_for_an_unknown_operator_fits_where_it_came_from(domain, kind, advice):
    proto = model([node(kind, "x", "y", domain=domain)], FEEDS)
    proto.opset_import.append(helper.make_opsetid("mine", 1))
    with pytest.raises(NotImplementedError, match=advice) as caught:
        Session(proto)
    assert "export" not in str(caught.value)


def test_a_known_operator_is_refused_for_its_form():
    feeds = {"x": np.ones(3, np.float64)}
    with pytest.raises(NotImplementedError, match="not with these dtypes"):
        Session(model([node("BiasGelu", "x x", "y", domain=MICROSOFT)], feeds)).run(None, feeds)


WEIGHTS, PRODUCT = node("DequantizeLinear", "codes s", "w"), node("MatMul", "x w", "y")
SIXTEEN_BITS = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "r")]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Neg", "x", "y")], "it has no product or convolution$"),
        ([WEIGHTS, PRODUCT], "only its weights are quantized"),
        ([WEIGHTS, *SIXTEEN_BITS, node("MatMul", "r w", "y")], "quantized in a form that runs in floats"),
    ],
)
def test_only_a_float_model_is_told_to_quantize(nodes, cause):
    constants = {"codes": np.ones((3, 3), np.int8), "s": np.float32(1), "z": np.int16(0)}
    with pytest.warns(UserWarning, match=cause) as caught:
        Session(model(nodes, FEEDS, constants))
    assert "quantize_static" not in str(caught[0].message)
