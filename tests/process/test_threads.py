"""Thread settings, the pool's workers, and Python threads that call lowp at once."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from child import in_child, run_python
from workload import WEIGHTS, is_asleep, multiplies_correctly, thread_ids, use_threads

import lowp
from lowp._cpu import host

LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and affinity masks")


def default_threads(ours, openmp):
    environment = {"LOWP_NUM_THREADS": ours, "OMP_NUM_THREADS": openmp}
    return int(run_python("import lowp; print(lowp.get_num_threads())", environment=environment))


def test_the_default_comes_from_lowp_then_openmp_then_the_cores():
    assert default_threads("5", "7") == 5
    assert default_threads(None, "7,2") == 7
    assert default_threads("", "lots") == host.usable_cores()
    with pytest.raises(AssertionError, match="ValueError: LOWP_NUM_THREADS"):
        default_threads("0", None)


def test_the_setting_limits_plans_and_survives_a_bad_value(machine):
    machine(8)
    lowp.set_num_threads(3)
    for bad, error in ((0, ValueError), (10**6, ValueError), (2.0, TypeError), (None, TypeError)):
        with pytest.raises(error, match="number of threads"):
            lowp.set_num_threads(bad)
    assert lowp.get_num_threads() == lowp.explain(*[lowp.Spec((2048, 2048), "int8")] * 2).threads == 3


@in_child
def test_eight_threads_race_a_first_compile_and_share_a_layer():
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(8) as pool:
        patch.setenv("LOWP_CACHE_DIR", os.devnull)
        use_threads(3)
        layer, start = lowp.prepare(WEIGHTS), threading.Barrier(8)
        sys.setswitchinterval(1e-5)

        def work(value):
            start.wait()
            for turn in range(60):
                assert multiplies_correctly(value, layer if turn % 3 else None)
                if value == 1:
                    lowp.set_num_threads(1 + turn % 3)

        list(pool.map(work, range(1, 9)))


@LINUX_ONLY
@in_child
def test_workers_start_when_needed_and_sleep_when_idle():
    use_threads(3)
    others = thread_ids()
    lowp.matmul(WEIGHTS[:4, :4], WEIGHTS[:4, :4])
    assert thread_ids() == others
    for _ in range(3):
        assert multiplies_correctly()
        workers = thread_ids() - others
        assert len(workers) == 2
        while not all(map(is_asleep, workers)):  # a worker that spins for ever hangs the test
            time.sleep(0.01)


@LINUX_ONLY
@in_child
def test_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    lowp.set_num_threads(16)
    others = thread_ids()
    assert multiplies_correctly()
    assert thread_ids() == others
    use_threads(16)  # as if the mask had shrunk unnoticed
    assert all(multiplies_correctly() for _ in range(100))
