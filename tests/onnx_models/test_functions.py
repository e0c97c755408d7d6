"""A model's own functions."""

import numpy as np
import pytest
from onnx import helper, parser
from onnx_models.building import assert_same, model, node, on_lowp, on_runtime

from lowp.onnx import Session, _inlining

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")

FEEDS = {"x": np.float32([-2, 3])}
LEAKY = "Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"


def calling(body, *functions, opset=18):
    def header(version):
        return f'opset_import: ["": {version}, "local": 1]'

    defined = "".join(f'<domain: "local", {header(opset)}> {function}\n' for function in functions)
    return parser.parse_model(f"<ir_version: 10, {header(18)}> g (float[2] x) => (float[2] y) {{ {body} }}\n{defined}")


CALLS = {
    "a default": ([-1, 3], "y = local.Leaky(x)"),
    "a given attribute": ([-4, 3], "y = local.Leaky <slope = 2.0> (x)"),
    "one of each": ([-2, 3], "t = local.Leaky <slope = 2.0> (x) y = local.Leaky(t)"),
    "a default that is passed on": (
        [-0.5, 3],
        "y = local.F(x)",
        "F <s: float = 0.25> (a) => (b) { b = local.Leaky <slope: float = @s> (a) }",
    ),
    "an absent attribute that is passed on": (
        [-1, 3],
        "y = local.F(x)",
        "F <s> (a) => (b) { b = local.Leaky <slope: float = @s> (a) }",
    ),
    "a default tensor": (
        [8, 23],
        "y = local.F(x)",
        "F <v: tensor = float[2] {10, 20}> (a) => (b) { c = Constant <value: tensor = @v> () b = Add(a, c) }",
    ),
    "a default in a subgraph": (
        [-6, 3],
        "y = local.F(x)",
        """F <s: float = 3.0> (a) => (b) {
            yes = Constant <value = bool {1}> ()
            b = If(yes) <
                then_branch = t () => (float[2] r) { r = LeakyRelu <alpha: float = @s> (a) },
                else_branch = e () => (float[2] r) { r = Neg(a) }
            >
        }""",
    ),
    "an input left out": ([-2, 3], "y = local.F(x)", "F (a, low) => (b) { b = Clip(a, low) }"),
    "the caller's names": (
        [0, -6],
        "t__1 = Abs(x) t = local.F(x) y = Sub(t, t__1)",
        "F (y) => (x) { t = Neg(y) x = Identity(t) }",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_its_body_says(name):
    expected, body, *functions = CALLS[name]
    assert_same(on_lowp(calling(body, LEAKY, *functions), FEEDS), np.float32(expected))


def test_onnxruntime_takes_a_default_too():
    proto = calling("y = local.Leaky(x)", LEAKY)
    assert_same(on_lowp(proto, FEEDS), on_runtime(proto, FEEDS))


def test_another_opset_must_have_the_same_operators():
    assert on_lowp(calling("y = local.Leaky(x)", LEAKY, opset=17), FEEDS).tolist() == [-1, 3]
    with pytest.raises(ValueError, match="'F' imports opset 11, whose 'Softmax'"):
        Session(calling("y = local.F(x)", "F (a) => (b) { b = Softmax(a) }", opset=11))


def test_overloads_are_told_apart():
    proto = model([node("F", "x", "y", domain="local", overload="second")], FEEDS)
    for overload, kind in ("first", "Abs"), ("second", "Neg"), ("", "Relu"):
        body = [node(kind, "a", "b")]
        proto.functions.append(
            helper.make_function("local", "F", "a", "b", body, proto.opset_import, overload=overload)
        )
    assert on_lowp(proto, FEEDS).tolist() == [2, -3]


def doubling(levels):
    steps = [f"F{i + 1} (a) => (b) {{ t = local.F{i}(a) b = local.F{i}(t) }}" for i in range(levels)]
    return calling(f"y = local.F{levels}(x)", "F0 (a) => (b) { b = Neg(a) }", *steps)


def test_functions_that_double_are_refused_before_any_is_written_out(monkeypatch):
    assert_same(on_lowp(doubling(3), FEEDS), FEEDS["x"])
    monkeypatch.delattr(_inlining._Inliner, "write")
    with pytest.raises(ValueError, match="at most 250,000 nodes"):
        Session(doubling(60))


def test_a_function_may_not_call_itself():
    with pytest.raises(ValueError, match="call themselves"):
        Session(calling("y = local.F(x)", "F (a) => (b) { b = local.F(a) }"))


def test_a_call_may_not_have_too_many_inputs():
    with pytest.raises(ValueError, match="calls 'Leaky' with 2 inputs"):
        Session(calling("y = local.Leaky(x, x)", LEAKY))
