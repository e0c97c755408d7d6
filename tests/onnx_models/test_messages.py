"""What a session says of a model that does not suit it, and how it shows text from the file."""

import itertools
import traceback
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import helper
from onnx_models.building import MICROSOFT, graph, model, node

from lowp._graph import runner
from lowp.onnx import Session, _program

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
        (MICROSOFT, "QOrderedMatMul", "another quantized copy.*op_types_to_quantize"),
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


def test_all_that_cannot_run_is_named_at_load():
    branch = graph([node("Deep", "x", "inner", domain=MICROSOFT)], {}, outputs="inner")
    nodes = [
        *(node("Layer", "x", f"layer{number}", domain=MICROSOFT) for number in range(7)),
        node("If", "flag", "chosen", then_branch=branch, else_branch=branch),
        node("MatMulNBits", "x codes s", "three", domain=MICROSOFT, K=3, N=1, bits=3, block_size=32),
        node("MatMulBnb4", "x codes s", "bnb", domain=MICROSOFT, K=3, N=1, quant_type=2, block_size=32),
        node("ConvInteger", "codes codes", "volume"),
        node("Attention", "x x x", "rotary", domain=MICROSOFT, num_heads=1, do_rotary=1),
        node("GroupQueryAttention", "x x x", "sliding", domain=MICROSOFT, sliding_window_cache=1),
        node("MultiHeadAttention", "x x x _ _ _ _ _ x", "shared", domain=MICROSOFT),
        node("RNN", "x x x", "elu", activations=["Elu"]),
        node("BiasGelu", "double double", "y", domain=MICROSOFT),
    ]
    constants = {"flag": True, "codes": np.ones((1,) * 5, np.uint8), "s": np.float32([1]), "double": np.ones(3)}
    for _ in range(2):  # the cache keeps nothing of it
        with pytest.raises(NotImplementedError) as caught:
            Session(model(nodes, FEEDS, constants))
        layers, *others = str(caught.value).split("\n")
        assert layers.startswith("nodes 'layer0', 'layer1', 'layer2', 'layer3', 'layer4' and 2 more (com.microsoft.La")
        names = ["inner", "three", "bnb", "volume", "rotary", "sliding", "shared", "elu", "y"]
        assert [line.split("'")[1] for line in others] == names


@pytest.fixture
def clock(monkeypatch):
    """A plan takes one second, and a node in NumPy twice what the test sets."""
    clock = SimpleNamespace(in_numpy=0)
    ticks = itertools.count()
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=ticks.__next__))
    clock.perf_counter, clock.thread_time = lambda: next(ticks) * clock.in_numpy, lambda: next(ticks) * clock.in_numpy
    monkeypatch.setattr(_program, "time", clock)
    return clock


def warnings_of_runs(session):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session.explain(FEEDS)
        for _ in range(3):
            session.run(None, FEEDS)
    return caught


IN_NUMPY = [node("Neg", "x", "a"), node("Asinh", "a", "b"), node("Asinh", "b", "c"), node("Hardmax", "c", "y")]


def test_one_warning_names_the_nodes_if_numpy_takes_most_of_the_time(clock):
    clock.in_numpy = 1.5
    (warning,) = warnings_of_runs(Session(model(IN_NUMPY, FEEDS)))
    assert "NumPy takes 90%" in str(warning.message)
    assert "60% in nodes 'b', 'c' (Asinh); 30% in node 'y' (Hardmax)" in str(warning.message)
    assert warning.filename == __file__


def test_a_little_numpy_gives_no_warning(clock):
    clock.in_numpy = 0.125
    assert warnings_of_runs(Session(model(IN_NUMPY, FEEDS))) == []


@pytest.mark.parametrize(("kind", "count"), [("Neg", 0), ("Asinh", 1)])
def test_a_branch_counts_as_what_it_holds(clock, kind, count):
    clock.in_numpy, branch = 100, graph([node(kind, "x", "inner")], {}, outputs="inner")
    proto = model([node("If", "flag", "y", then_branch=branch, else_branch=branch)], FEEDS, {"flag": True})
    assert ["node 'inner'" in str(warning.message) for warning in warnings_of_runs(Session(proto))] == [True] * count
