"""Sharing a process with other libraries, and with a system that forbids generated code."""

import ctypes
import importlib.util
import sys

import llvmlite.binding as llvm
import pytest
from child import in_child, run_python
from workload import multiplies_correctly

USES = {
    "numba": "import numba; assert numba.njit(lambda x: x + 1)(1) == 2",
    "onnxruntime": "import onnxruntime; assert onnxruntime.get_available_providers()",
    "torch": "import torch; assert (torch.ones(200, 200) @ torch.ones(200, 200) == 200).all()",
    "wgpu": "import wgpu.backends.wgpu_native",
}
INSTALLED = [use for name, use in USES.items() if importlib.util.find_spec(name)]
# Each use of lowp has a stage of its own, so that it compiles.
USE_LOWP = """
import lowp, workload
assert workload.multiplies_correctly()
assert lowp.matmul(workload.ones(4), workload.ones(4), output=lowp.IntegerScale(1, 1, dtype={!r})) == 2
"""


@pytest.mark.skipif(not INSTALLED, reason="none of the other libraries is installed")
@pytest.mark.parametrize(
    "steps",
    [
        [USE_LOWP.format("int8"), *INSTALLED, USE_LOWP.format("int16")],
        [*reversed(INSTALLED), USE_LOWP.format("int8"), *INSTALLED],
    ],
    ids=["lowp first", "lowp last"],
)
def test_any_import_order(steps, tmp_path):
    assert run_python("\n".join([*steps, "print('done')"]), environment={"LOWP_CACHE_DIR": tmp_path}) == "done\n"


def test_importing_lowp_imports_no_optional_library():
    assert not set(run_python("import lowp, sys; print(*sys.modules)").split()) & {*USES, "onnx"}


@in_child
def test_refused_executable_memory_is_explained():
    def refuse():
        raise PermissionError

    # Linux 6.3 and later let a process forbid this to itself: PR_SET_MDWE, with PR_MDWE_REFUSE_EXEC_GAIN.
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))) != 0:
        llvm.check_jit_execution = refuse
    for _ in range(2):
        with pytest.raises(OSError, match="refuses to make memory executable"):
            multiplies_correctly()
