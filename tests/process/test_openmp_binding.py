"""The cores that lowp finds once a real OpenMP runtime has bound the calling thread."""

import ast
import ctypes.util
import os
import sys

import pytest
from child import run_python

CPUS = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs Linux and two cores")
FIRST, SECOND = [*CPUS, 0, 0][:2]
PROGRAM = """
import ctypes, os
os.sched_setaffinity(0, {given})
ctypes.CDLL({library!r}).omp_get_num_places()
{then}
from lowp._cpu import host
host.cgroup_quotas = lambda *_: {quotas}
before = os.sched_getaffinity(0)
print((host.usable_cores(), sorted(host.worker_cpus())))
assert os.sched_getaffinity(0) == before
"""


@pytest.fixture(params=["gomp", "omp"])
def cores(request):
    """`cores(given, **variables)` is `usable_cores()` and `worker_cpus()` in a process that was given those CPUs."""
    if not (library := ctypes.util.find_library(request.param)):
        pytest.skip(f"needs lib{request.param}")

    def ask(given, then="", quotas=(), **variables):
        program = PROGRAM.format(given=given, library=library, then=then, quotas=quotas)
        return ast.literal_eval(run_python(program, environment=variables))

    return ask


@pytest.mark.parametrize(
    "variables",
    [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}, {"GOMP_CPU_AFFINITY": f"{FIRST} {SECOND}"}],
    ids=lambda variables: "".join(variables),
)
def test_binding_hides_no_core_and_adds_none(cores, variables):
    assert cores([FIRST, SECOND], **variables) == (2, [FIRST, SECOND])
    assert cores([FIRST], **variables) == (1, [])


def test_places_that_leave_cores_out_hide_none(cores):
    assert cores(CPUS, OMP_PLACES=f"{{{SECOND}}}") == (len(CPUS), CPUS)


def test_a_quota_still_holds(cores):
    assert cores([FIRST, SECOND], quotas=[1], OMP_PLACES="threads")[0] == 1


def test_a_mask_that_the_program_chose_is_kept(cores):
    assert cores([FIRST, SECOND], f"os.sched_setaffinity(0, [{FIRST}])") == (1, [])
    assert cores([FIRST, SECOND], f"os.sched_setaffinity(0, [{SECOND}])", OMP_PLACES="threads") == (1, [])


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")
def test_a_worker_does_not_inherit_the_binding():
    program = f"""
import ctypes, os, time, workload
ctypes.CDLL({ctypes.util.find_library("gomp")!r}).omp_get_num_places()
workload.lowp.set_num_threads(2)
others = set(os.listdir("/proc/self/task"))
assert workload.multiplies_correctly() and len(os.sched_getaffinity(0)) == 1
while not any(len(os.sched_getaffinity(int(id))) > 1 for id in set(os.listdir("/proc/self/task")) - others):
    time.sleep(0.01)
"""
    run_python(program, environment={"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}, timeout=60)
