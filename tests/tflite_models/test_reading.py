"""Files as other tools write them."""

import numpy as np
import pytest
from tflite_models.building import Model, on_litert, table

import lowp


@pytest.mark.parametrize("absent", ["BuiltinCode", "DeprecatedBuiltinCode"])
@pytest.mark.parametrize(("kind", "expected"), [("MUL", [15, -24]), ("SUB", [-2, -10]), ("MAXIMUM", [5, 6])])
def test_either_field_names_an_operator(kind, expected, absent):
    m = Model()
    m.add(kind, [m.input(np.int8([3, -4]), 1), m.input(np.int8([5, 6]), 1)])
    del m.codes[0].fields[absent]
    assert lowp.tflite.Session(bytes(m)).run(None, m.feeds)[0].tolist() == expected


def test_a_variable_tensor_starts_at_a_real_zero():
    m = Model()
    m.add("ADD", [m.input(np.int8([3, -4]), 1), m.tensor("int8", 1, 9, shape=(2,), IsVariable=True)])
    assert lowp.tflite.Session(bytes(m)).run(None, m.feeds)[0].tolist() == [3, -4]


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
