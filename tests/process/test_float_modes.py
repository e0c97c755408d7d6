"""Other libraries change a thread's rounding direction and flush-to-zero. No result depends on them, and they stay."""

import ctypes
import platform
import sys
from contextlib import contextmanager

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
