"""Other libraries change a thread's rounding direction and flush-to-zero. No result depends on them, and they stay."""

import ctypes
import platform
import sys
import warnings
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import oracle
import pytest
from child import in_child
from draws import Draw
from workload import use_threads

import lowp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="writes glibc's fenv_t")
# Where fenv_t keeps MXCSR or FPCR, and each mode's bits there.
OFFSET, MODES = {
    "x86_64": (28, {"down": 0x2000, "up": 0x4000, "toward zero": 0x6000, "flush": 0x8040}),
    "aarch64": (0, {"up": 1 << 22, "down": 2 << 22, "toward zero": 3 << 22, "flush": 1 << 24}),
}.get(platform.machine(), (0, {}))


def environment():
    words = (ctypes.c_uint32 * 16)()
    ctypes.CDLL(None).fegetenv(words)
    return words


@contextmanager
def float_mode(name):
    before, changed = environment(), environment()
    changed[OFFSET // 4] |= MODES[name]
    ctypes.CDLL(None).fesetenv(changed)
    yield
    assert environment()[OFFSET // 4] & MODES[name] == MODES[name]
    ctypes.CDLL(None).fesetenv(before)


@pytest.mark.parametrize("name", MODES)
@in_child
def test_results_are_the_same_in_any_mode_and_after_it(name):
    use_threads(3)
    draw = Draw(0)
    a, b = draw.eight_bit((300, 256)), draw.eight_bit((256, 200))
    x, w, scales = draw.fractions((300, 256)) - 0.3, draw.fractions((256, 200)) - 0.5, draw.fractions((200,)) / 9999

    def stages():
        return lowp.Dequantize(1e-20, row_scale=1e-20), lowp.Dequantize(1e-41), lowp.FloatScale(scales)

    expected = [*(oracle.matmul(a, b, output=stage) for stage in stages()), oracle.dense(x, w)]
    expected += [lowp.quantize(x).dequantize(), stages()[2].reference(oracle.sums(a, b))]

    def results():
        found = [*(lowp.matmul(a, b, output=stage) for stage in stages()), lowp.Dense(w)(x)]
        return [*found, lowp.quantize(x).dequantize(), stages()[2].reference(oracle.sums(a, b))]

    with float_mode(name):  # the workers start here, and inherit it
        during = [results() for _ in range(5)]
    for found in (*during, *(results() for _ in range(5))):
        assert list(map(np.array_equal, found, expected)) == [True] * len(expected)


@pytest.mark.skipif(find_spec("onnx") is None, reason="needs onnx")
@pytest.mark.parametrize("name", MODES)
@in_child
def test_a_session_and_its_stored_plans_are_the_same_in_any_mode(name):
    from onnx import parser

    from lowp import onnx

    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[4] x, double[4] wide) => (float[4] y, double[4] z)
        <float[4] a = {1, -1, 1e-30, 2}, float[4] b = {3, 3, 1e10, 7}, double third = {3}>
        { folded = Div(a, b) y = Mul(x, folded) z = Div(wide, third) }
    """)
    feeds = {"x": np.ones(4, np.float32), "wide": np.array([1, -1, 1e-308, 2])}
    expected = [np.float32([1, -1, 1e-30, 2]) / np.float32([3, 3, 1e10, 7]), feeds["wide"] / 3]
    with warnings.catch_warnings(action="ignore"):  # that nothing in it is quantized
        with float_mode(name):
            during = onnx.Session(model).run(None, feeds)
        after = onnx.Session(model).run(None, feeds)
    assert list(map(np.array_equal, during + after, expected * 2)) == [True] * 4
