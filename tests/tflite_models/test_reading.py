"""Files as other tools write them, and the advice that comes with a refusal."""

import numpy as np
import pytest
from tflite_models import cases
from tflite_models.building import Model, on_litert, table

import lowp


@pytest.mark.parametrize("absent", ["BuiltinCode", "DeprecatedBuiltinCode"])
@pytest.mark.parametrize(("kind", "expected"), [("MUL", [15, -24]), ("SUB", [-2, -10]), ("MAXIMUM", [5, 6])])
def test_either_field_names_an_operator(kind, expected, absent):
    m = Model()
    m.add(kind, [m.input(np.int8([3, -4]), 1), m.input(np.int8([5, 6]), 1)])
    del m.codes[0].fields[absent]
    assert lowp.tflite.Session(bytes(m)).run(None, m.feeds)[0].tolist() == expected


def test_a_variable_tensor_is_named_as_unsupported():
    m = Model()
    m.add("ADD", [m.random_input("int8", (2,)), m.tensor("int8", 1, shape=(2,), IsVariable=True)])
    with pytest.raises(ValueError, match="ADD on variable int8"):
        lowp.tflite.Session(bytes(m))


RECODING = {
    "BATCH_TO_SPACE_ND": lambda m, x, y: ([x, [1, 1], [[0, 0], [0, 0]]], y),
    "CONCATENATION": lambda m, x, y: ([x, x], y, table("ConcatenationOptions")),
    "EXPAND_DIMS": lambda m, x, y: ([x, [0]], y),
    "MIRROR_PAD": lambda m, x, y: ([x, [[0, 0], [0, 1], [0, 1], [0, 0]]], y, table("MirrorPadOptions")),
    "PACK": lambda m, x, y: ([x, x], y, table("PackOptions", ValuesCount=2)),
    "PADV2": lambda m, x, y: ([x, [[0, 1]] * 4, m.constant(np.int8([3]), 1)], y),
    "REDUCE_MAX": lambda m, x, y: ([x, [1]], y, table("ReducerOptions")),
    "REDUCE_MIN": lambda m, x, y: ([x, [1]], y, table("ReducerOptions")),
    "SPACE_TO_BATCH_ND": lambda m, x, y: ([x, [2, 2], [[0, 0], [0, 0]]], y),
    "UNPACK": lambda m, x, y: ([x], y, table("UnpackOptions", Num=1)),
}


def recoding(kind, scale, zero_point):
    m = Model()
    x, y = m.input(m.codes_of("int8", (1, 2, 2, 1)), 1), m.tensor("int8", scale, zero_point)
    m.add(kind, *RECODING[kind](m, x, y))
    return m


@pytest.mark.parametrize("coding", [(2, 0), (1, 3)])
@pytest.mark.parametrize("kind", RECODING)
def test_copied_codes_may_not_change_their_meaning(kind, coding):
    lowp.tflite.Session(bytes(recoding(kind, 1, 0)))
    with pytest.raises(ValueError, match=f"{kind} .* must share one scale and zero point"):
        lowp.tflite.Session(bytes(recoding(kind, *coding)))


@pytest.mark.parametrize("coding", [(2, 0), (1, 3)])
@pytest.mark.parametrize("kind", RECODING)
def test_litert_refuses_that_too(kind, coding):
    m = recoding(kind, *coding)
    with pytest.raises(RuntimeError, match=r"params\.(scale|zero_point) !="):
        on_litert(bytes(m), m.feeds, [])


def refusal(m):
    with pytest.raises(ValueError, match="does not support") as caught:
        lowp.tflite.Session(bytes(m))
    return str(caught.value)


@pytest.mark.parametrize("weights", [(np.ones((2, 4), np.float32),), (np.ones((2, 4), np.int8), 0.5)])
def test_a_product_of_floats_is_told_of_quantized_copies(weights):
    m = Model()
    m.add("FULLY_CONNECTED", [m.input(np.ones((1, 4), np.float32)), m.constant(*weights)])
    assert "use a full-integer copy" in refusal(m)


@pytest.mark.parametrize("ends_in_floats", [False, True])
def test_a_model_of_codes_is_not_told_to_quantize(ends_in_floats):
    m = Model()
    x = m.random_input("int8", (1, 4))
    x = m.add("FULLY_CONNECTED", [x, *cases.weights(m, x, (5, 4), 0, 4, "plain")])
    m.add("CUSTOM", [m.add("DEQUANTIZE", [x], m.tensor("float32")) if ends_in_floats else x], custom="Detect")
    assert "on LiteRT" in refusal(m)
    assert "representative" not in refusal(m)
