"""Forking, spawning and exiting, at any moment."""

import multiprocessing.pool
import os
import signal
import threading
import time

import numpy as np
import pytest
from child import in_child, run_python
from workload import WEIGHTS, deep_product, multiplies_correctly, ones, use_threads

import lowp
from lowp._cpu.llvm import jit

NEEDS_FORK = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def holds_in_a_fork(check):
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@NEEDS_FORK
@in_child
def test_fork_before_after_and_during_products():
    use_threads(3)
    assert holds_in_a_fork(multiplies_correctly)
    layer = lowp.prepare(WEIGHTS)
    assert multiplies_correctly(layer=layer)
    assert holds_in_a_fork(lambda: multiplies_correctly(layer=layer) and holds_in_a_fork(multiplies_correctly))
    threading.Thread(target=deep_product, daemon=True).start()
    for _ in range(5):
        time.sleep(0.02)
        assert holds_in_a_fork(multiplies_correctly)
        assert multiplies_correctly()


@NEEDS_FORK
@in_child
def test_fork_during_a_compile():
    os.environ["LOWP_CACHE_DIR"] = os.devnull
    compiling, optimize = threading.Event(), jit._optimized

    def announce(*arguments):
        compiling.set()
        time.sleep(0.01)
        return optimize(*arguments)

    jit._optimized = announce
    with multiprocessing.pool.ThreadPool(1) as pool:
        first = pool.apply_async(multiplies_correctly)
        compiling.wait()
        assert holds_in_a_fork(multiplies_correctly)
        assert first.get()


@NEEDS_FORK
@in_child
def test_a_signal_handler_may_multiply_and_fork_in_the_middle_of_a_product():
    use_threads(3)
    out, children = np.zeros((500, 256), np.int32), []

    def handler(*_):
        if out.any() and not out.all():
            assert multiplies_correctly()
            children.append(os.fork())
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.002)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    while not children:  # until a product lasts long enough to look for signals
        out = np.zeros((2 * len(out), 256), np.int32)
        lowp.matmul(ones(len(out), 8192), ones(8192, 256), out=out)
    correct = (out == 8192).all() and multiplies_correctly()
    if children == [0]:
        os._exit(not correct)
    assert correct
    assert os.waitpid(children[0], 0)[1] == 0


@in_child
def test_a_layer_goes_to_a_spawned_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(multiplies_correctly, (5, lowp.prepare(WEIGHTS)))


@pytest.mark.parametrize(
    "work", ["deep_product()", "while True: multiplies_correctly()", "while True: multiplies_correctly(2, layer)"]
)
def test_exit_while_daemon_threads_work(work):
    program = f"""
import threading, time
from workload import *
use_threads(3)
layer = lowp.prepare(WEIGHTS)
multiplies_correctly(), deep_product(8200)
def work():
    {work}
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
print("exiting")
"""
    assert run_python(program) == "exiting\n"


def test_exit_waits_for_the_compile_in_progress():
    program = """
import threading, time, numpy as np, lowp
from lowp._cpu.llvm import jit
compiling, optimized = threading.Event(), jit._optimized
def slowly(*arguments):
    jit._optimized = optimized
    compiling.set()
    time.sleep(0.5)
    print("still running", flush=True)
    return optimized(*arguments)
jit._optimized = slowly
threading.Thread(target=lowp.matmul, args=[np.int8([[2]])] * 2, daemon=True).start()
compiling.wait()
"""
    assert run_python(program, environment={"LOWP_CACHE_DIR": os.devnull}) == "still running\n"


def test_an_earlier_exit_handler_can_wait_for_a_thread_that_compiles():
    program = """
import atexit, threading
exiting = threading.Event()
def work():
    exiting.wait()
    print(lowp.matmul(np.int8([[2]]), np.int8([[3]])))
worker = threading.Thread(target=work, daemon=True)
worker.start()
atexit.register(lambda: (exiting.set(), worker.join()))
import numpy as np, lowp
"""
    assert run_python(program) == "[[6]]\n"


def test_exit_while_a_daemon_thread_compiles():
    program = """
import itertools, threading, time, lowp, problems, draws
def work():
    for seed in itertools.count():
        problems.product(draws.Draw(seed, draws.STAGE_FORMS))
threading.Thread(target=work, daemon=True).start()
time.sleep(0.2)
print("exiting")
"""
    assert run_python(program, environment={"LOWP_CACHE_DIR": os.devnull}) == "exiting\n"
