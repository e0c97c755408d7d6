"""Ctrl-C stops any long call. Each would take hours, so one that cannot be stopped hangs its test."""

import signal
import sys
import threading
import time

import numpy as np
import pytest
from child import in_child
from workload import deep_product, multiplies_correctly, ones, use_threads

import lowp
from lowp._cpu import kernels
from lowp._cpu.layout import Layout
from lowp._cpu.ops import gather, matmul, pool, transpose
from lowp._cpu.program import Array, Program
from lowp._cpu.python.bind import bind
from lowp._cpu.runtime.threads import this_machine
from lowp._graph import build
from lowp._graph.model import Model
from lowp._graph.tensor import placeholder
from lowp._spec.window import Window


def nowhere(*shape, dtype=np.int32):
    """An `out` of any size, whose rows all lie on one another."""
    row = np.empty(shape[-1], dtype)
    return np.lib.stride_tricks.as_strided(row, shape, (*[0] * (len(shape) - 1), row.itemsize))


def convolve(size, groups):
    x, w = ones(size, 40, 40, 16), ones(16, 9, 9, 16 // groups)
    return lowp.conv2d(x, w, groups=groups, out=nowhere(size, 32, 32, 16))


def run_operator(lower, options, inputs, out):
    arrays = [Array.argument(Layout.of(array)) for array in (*inputs, out)]
    dispatches = lower(kernels.choose(None).isa, this_machine(), *options, *arrays)
    bind(Program(arrays[-1].start, [array.start for array in arrays[:-1]], dispatches))(out, *inputs)


def floats(*shape, value=1):
    return np.broadcast_to(np.float32(value), shape)


def reduce_repeats(shape, repeated_shape, axis):
    x = placeholder("x", shape, np.float32)
    Model([x], [build.reduce("sum", abs(build.broadcast(x, repeated_shape)), [axis])]).run(np.ones(shape, np.float32))


def pool_whole_image(size):
    window = Window((4096, size), (1, 1), (1, 1), ((0, 0), (0, 0)))
    run_operator(pool.lower, ("sum", window), [floats(1, 4096, size, 1)], np.empty((1, 1, 1, 1), np.float32))


def multiply_floats(m, k, n, value=1):
    run_operator(matmul.lower, (), [floats(m, k, value=value), floats(k, n)], nowhere(m, n, dtype=np.float32))


LONG_CALLS = {
    "deep": lambda size: deep_product(max(size, 8200)),
    "deep, one row": lambda size: lowp.matmul(ones(max(size, 8200)), ones(max(size, 8200), 5000)),
    "tall": lambda size: lowp.prepare(ones(512, 512))(ones(size, 512), out=nowhere(size, 512)),
    "batch": lambda size: lowp.matmul(ones(size, 1, 4, 8), np.ones((99, 8, 9), np.int8), out=nowhere(size, 99, 4, 9)),
    "convolution": lambda size: convolve(size, groups=1),
    "depthwise": lambda size: convolve(size, groups=16),
    "dense": lambda size: lowp.Dense(np.ones((2**20, 1)))(np.broadcast_to(np.ones(2**20), (1 + size // 99, 2**20))),
    "sums": lambda size: lowp.row_sums(ones(100_000, size)),
    "one long row": lambda size: reduce_repeats((1, 1), (1, 2**16 * size), axis=1),
    "down columns": lambda size: reduce_repeats((1, 16), (2**12 * size, 16), axis=0),
    "pool": pool_whole_image,
    "deep float product": lambda size: multiply_floats(1, 1000 * size, 1),
    "tall float product": lambda size: multiply_floats(size, 999, 999),
    "subnormal float product": lambda size: multiply_floats(256, size, 1024, value=1e-42),
}


def interrupt_generated_code():
    """A signal that came while Python was still planning or compiling would prove nothing."""
    places = []
    while len(places) < 10 or len(set(places[-10:])) > 1 or threading.active_count() > 2:  # a compile has a thread
        time.sleep(0.01)
        frame = sys._current_frames()[threading.main_thread().ident]
        places.append((frame, frame.f_lasti))
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("threads", [1, 3])
@in_child
def test_ctrl_c_stops_a_call_and_the_next_one_works(threads):
    use_threads(threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, call in LONG_CALLS.items():
        print(name, flush=True)
        threading.Thread(target=interrupt_generated_code).start()
        with pytest.raises(KeyboardInterrupt):
            call(2**31 - 1)
        assert multiplies_correctly()


def gather_one_run(data, out):
    run_operator(gather.lower, (0,), [data[None], np.zeros(1, np.int64)], out[None])


def transpose_two_columns(data, out):
    def lower(isa, machine, source, target):
        axes = [(2, 1, len(out) // 2), (len(out) // 2, 2, 1)]
        return transpose.lower(isa, 1, machine, [source.start, target.start], axes)

    run_operator(lower, (), [data], out)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize("name", ["gather_one_run", "transpose_two_columns"])
@in_child
def test_ctrl_c_stops_a_copy_half_way(name):
    """These write real memory, so they cannot take hours. Each is repeated until a handler runs in the middle of it."""
    use_threads(1)
    data, out = np.zeros((2, 2**28), np.uint8)
    data[[0, -1]] = 1

    def handler(*_):
        if out[0] > out[-1]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    def copy_for_ever():
        while True:
            out[[0, -1]] = 0
            globals()[name](data, out)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    with pytest.raises(KeyboardInterrupt):
        copy_for_ever()
    assert not out[-1]
