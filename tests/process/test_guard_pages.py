"""Every array and each of lowp's own buffers lies flush against an unreadable page, so a stray byte is a crash."""

import sys

import isa_models
import numpy as np
import problems
import pytest
from child import in_child, run_python
from draws import Draw
from guards import GuardedPolicy, guarded_memory
from workload import use_threads

import lowp
from lowp._cpu import memory
from lowp._cpu.ops.product.lower import LEAST_ROWS_TO_FUSE
from lowp._cpu.sizes import round_up

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
ENDS = ("first", "last")


@pytest.mark.parametrize(("end", "offset"), [("first", -1), ("last", 5)])
def test_the_guard_catches_one_byte_too_many(end, offset):
    program = f"""
import ctypes, guards, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
memory = guards.guarded_memory({end!r})(5)
ctypes.string_at(memory.ctypes.data + {offset}, 1)
"""
    with pytest.raises(AssertionError, match=r"Segmentation fault|Bus error"):
        run_python(program)


@pytest.mark.parametrize("name", isa_models.testable())
@in_child
def test_nothing_past_an_array_is_touched(name):
    isa_models.select(name, pytest.MonkeyPatch())
    micro = isa_models.microkernel(name)
    for end in ENDS:
        allocate = guarded_memory(end)
        memory.policy = GuardedPolicy(end)
        use_threads(2)  # which also outdates the calls made so far
        _every_tail(micro, allocate)
        for seed in range(1000, 1040):
            for kind in problems.KINDS:
                print(end, kind.__name__, seed, flush=True)
                kind(Draw(seed, allocate=allocate))
        for seed in range(3):
            problems.product(Draw(seed, allocate=allocate), (2, 8200 + seed, 5))


def _every_tail(micro, allocate):
    """The dense layouts, which the quickest paths read in place, with each ragged end."""

    def placed(shape, dtype, order="C"):
        size = shape[0] * shape[1] * np.dtype(dtype).itemsize
        array = allocate(size).view(dtype).reshape(shape, order=order)
        array[...] = 1
        return array

    tile, vector = max(micro.tile_rows, 5), micro.isa.vector_bytes
    tall = round_up(LEAST_ROWS_TO_FUSE, tile)
    shapes = [(m, vector, micro.tile_columns) for m in range(1, 2 * tile + 1)]
    shapes += [(m, k, vector) for m in (1, 4, tile) for k in range(1, vector + 2)]
    shapes += [(m, vector, n) for m in {1, 4, tile, tall} for n in range(1, max(micro.tile_columns, vector) + 2)]
    for m, k, n in shapes:
        print(m, k, n, flush=True)
        a, b = placed((m, k), np.uint8), placed((k, n), np.int8)
        for left, right in ((a, b), (a, placed((k, n), np.int8, "F")), (placed((m, k), np.int8, "F"), b)):
            assert (lowp.matmul(left, right, out=placed((m, n), np.int32)) == k).all()
        if m in (tile, tall):
            stage = lowp.FloatScale(1, dtype=np.uint8)
            assert (lowp.prepare(b, output=stage)(a, out=placed((m, n), np.uint8)) == k).all()
            assert (lowp.requantize(placed((m, n), np.int32), stage, out=placed((m, n), np.uint8)) == 1).all()
            assert (lowp.row_sums(a) == k).all()
            assert (lowp.column_sums(b) == k).all()
            np.testing.assert_allclose(lowp.Dense(np.ones((k, n)))(placed((m, k), np.float32)), k, rtol=1e-5)
