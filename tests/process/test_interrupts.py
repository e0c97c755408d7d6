"""Ctrl-C stops any long call. Each would take hours, so one that cannot be stopped hangs its test."""

import signal
import threading

import numpy as np
import pytest
from child import in_child
from workload import deep_product, multiplies_correctly, ones, use_threads

import lowp


def nowhere(*shape):
    """An `out` of any size, whose rows all lie on one another."""
    row = np.empty(shape[-1], np.int32)
    return np.lib.stride_tricks.as_strided(row, shape, (*[0] * (len(shape) - 1), row.itemsize))


def convolve(size, groups):
    x, w = ones(size, 40, 40, 16), ones(16, 9, 9, 16 // groups)
    return lowp.conv2d(x, w, groups=groups, out=nowhere(size, 32, 32, 16))


LONG_CALLS = {
    "deep": lambda size: deep_product(max(size, 8200)),
    "deep, one row": lambda size: lowp.matmul(ones(max(size, 8200)), ones(max(size, 8200), 5000)),
    "tall": lambda size: lowp.prepare(ones(512, 512))(ones(size, 512), out=nowhere(size, 512)),
    "batch": lambda size: lowp.matmul(ones(size, 1, 4, 8), np.ones((99, 8, 9), np.int8), out=nowhere(size, 99, 4, 9)),
    "convolution": lambda size: convolve(size, groups=1),
    "depthwise": lambda size: convolve(size, groups=16),
    "dense": lambda size: lowp.Dense(np.ones((2**20, 1)))(np.broadcast_to(np.ones(2**20), (1 + size // 99, 2**20))),
    "sums": lambda size: lowp.row_sums(ones(100_000, size)),
}


@pytest.mark.parametrize("threads", [1, 3])
@in_child
def test_ctrl_c_stops_a_call_and_the_next_one_works(threads):
    use_threads(threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, call in LONG_CALLS.items():
        print(name, flush=True)
        call(1)  # compile first, so that the signal finds generated code running
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            call(2**31 - 1)
        assert multiplies_correctly()
