"""Signals that arrive while lowp is inside llvmlite: Ctrl-C, and handlers that multiply or fork."""

import _thread
import gc
import itertools
import os
import signal
import threading
import time

import llvmlite.binding as llvm
import pytest
from child import in_child, run_python
from workload import multiplies_correctly

import lowp
from lowp._cpu import host
from lowp._cpu.llvm import jit


def on_each_entry_to_llvm(action):
    llvm.ffi.register_lock_callback(action, lambda: None)


def llvm_is_free_for_other_threads():
    thread = threading.Thread(target=llvm.get_process_triple, daemon=True)
    thread.start()
    thread.join(60)
    return not thread.is_alive()


@in_child
def test_the_thread_that_runs_signal_handlers_never_enters_llvm():
    os.environ["LOWP_CACHE_DIR"] = os.devnull
    entered = set()
    gc.disable()
    on_each_entry_to_llvm(lambda: entered.add(threading.current_thread() is threading.main_thread()))
    assert lowp.kernels()
    assert host.description()
    assert multiplies_correctly()
    gc.collect()  # llvmlite's finalizers take its lock too
    assert entered == {False}


@pytest.mark.parametrize("entry", [0, 12, 60])
@in_child
def test_ctrl_c_in_a_first_call_leaves_no_lock_held(entry):
    os.environ["LOWP_CACHE_DIR"] = os.devnull
    signal.signal(signal.SIGINT, signal.default_int_handler)
    entries = itertools.count()
    on_each_entry_to_llvm(lambda: next(entries) == entry and _thread.interrupt_main())
    with pytest.raises(KeyboardInterrupt):
        multiplies_correctly()
    assert llvm_is_free_for_other_threads()
    assert multiplies_correctly()


@in_child
def test_a_signal_handler_may_wait_for_another_threads_product_during_a_compile():
    os.environ["LOWP_CACHE_DIR"] = os.devnull
    results, optimize = [], jit._optimized

    def handler(*_):
        thread = threading.Thread(target=lambda: results.append(multiplies_correctly(3)), daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive()
        results.append(multiplies_correctly(4))

    def interrupt(*arguments):
        jit._optimized = optimize
        _thread.interrupt_main()
        return optimize(*arguments)

    signal.signal(signal.SIGINT, handler)
    jit._optimized = interrupt
    assert multiplies_correctly()
    assert results == [True, True]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@in_child
def test_a_signal_handler_may_fork_before_the_compiling_thread_has_begun():
    children, start = [], _thread.start_new_thread

    def start_late(run, arguments):
        _thread.start_new_thread = start
        start(lambda: (time.sleep(0.2), run()), arguments)
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, lambda *_: children.append(os.fork()))
    _thread.start_new_thread = start_late
    correct = multiplies_correctly()
    if children == [0]:
        os._exit(not correct)
    assert correct
    assert os.waitpid(children[0], 0)[1] == 0


SMALLEST_STACKS = """
import contextlib
for size in (2**17, 2**16, 2**15):
    with contextlib.suppress(ValueError):
        threading.stack_size(size)
"""


@pytest.mark.parametrize(
    "setup",
    [
        "llvmlite.binding.ffi.lib._lock.__enter__()",
        pytest.param(
            "from lowp._cpu.host import lock; lock._STACK_BYTES = 2**60",
            marks=pytest.mark.skipif(os.name == "nt", reason="Windows refuses the size, not the thread"),
        ),
        SMALLEST_STACKS,
    ],
    ids=["inside llvmlite already", "no threads to be had", "small stacks"],
)
def test_the_main_thread_can_always_compile(setup):
    program = f"import threading, llvmlite.binding, workload\n{setup}\nprint(workload.multiplies_correctly())"
    assert run_python(program, environment={"LOWP_CACHE_DIR": os.devnull}) == "True\n"
