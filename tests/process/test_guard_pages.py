"""Every array lies flush against an unreadable page, so touching one byte too many kills the process."""

import ctypes
import mmap
import sys

import isa_models
import numpy as np
import problems
import pytest
from child import in_child, run_python
from draws import Draw

import lowp
from lowp._cpu.isa.base import round_up
from lowp._cpu.product import _LEAST_ROWS_TO_FUSE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
ENDS = ("first", "last")


def guarded_memory(end):
    """An allocator whose memory has its first or its last byte beside an unreadable page."""
    protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    protect, page = protect(("mprotect", ctypes.CDLL(None))), mmap.PAGESIZE

    def allocate(size):
        region = np.frombuffer(mmap.mmap(-1, size + -size % page + 2 * page), np.uint8)
        for guard in (region[:page], region[-page:]):
            assert protect(guard.ctypes.data, page, 0) == 0
        inside = region[page:-page]
        return inside[:size] if end == "first" else inside[len(inside) - size :]

    return allocate


@pytest.mark.parametrize(("end", "offset"), [("first", -1), ("last", 5)])
def test_the_guard_catches_one_byte_too_many(end, offset):
    program = f"""
import ctypes, resource, runpy
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
memory = runpy.run_path({__file__!r})["guarded_memory"]({end!r})(5)
ctypes.string_at(memory.ctypes.data + {offset}, 1)
"""
    with pytest.raises(AssertionError, match=r"Segmentation fault|Bus error"):
        run_python(program)


@pytest.mark.parametrize("name", isa_models.testable())
@in_child
def test_nothing_past_an_array_is_touched(name):
    isa_models.select(name, pytest.MonkeyPatch())
    isa = isa_models.testable()[name]
    for end in ENDS:
        allocate = guarded_memory(end)
        _every_tail(isa, allocate)
        for seed in range(1000, 1040):
            for kind in problems.KINDS:
                print(end, kind.__name__, seed, flush=True)
                kind(Draw(seed, allocate=allocate))
        for seed in range(3):
            problems.product(Draw(seed, allocate=allocate), (2, 8200 + seed, 5))


def _every_tail(isa, allocate):
    """The dense layouts, which the quickest paths read in place, with each ragged end."""

    def placed(shape, dtype, order="C"):
        size = shape[0] * shape[1] * np.dtype(dtype).itemsize
        array = allocate(size).view(dtype).reshape(shape, order=order)
        array[...] = 1
        return array

    tile, vector = max(isa.tile_rows, 5), isa.vector_bytes
    tall = round_up(_LEAST_ROWS_TO_FUSE, tile)
    shapes = [(m, vector, isa.tile_columns) for m in range(1, 2 * tile + 1)]
    shapes += [(m, k, vector) for m in (1, 4, tile) for k in range(1, vector + 2)]
    shapes += [(m, vector, n) for m in {1, 4, tile, tall} for n in range(1, max(isa.tile_columns, vector) + 2)]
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
