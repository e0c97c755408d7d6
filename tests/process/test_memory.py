"""Results too large to allocate, leaks, and (with LOWP_BIG=1) sizes past 32 bits."""

import contextlib
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from child import in_child
from workload import WEIGHTS, multiplies_correctly, ones

import lowp

BIG = pytest.mark.skipif(not os.environ.get("LOWP_BIG"), reason="set LOWP_BIG=1; it needs 5 GiB and a few minutes")
GIB = 1 << 30


@in_child
def test_a_result_too_large_to_allocate_is_a_memory_error():
    for side in (2**28, 2**31):  # past any address space, then past 64 bits
        for call in (
            lambda side: lowp.matmul(ones(side, 1), ones(1, side)),
            lambda side: lowp.matmul(ones(side, 1, 1, 1), ones(side, 1, 1)),
            lambda side: lowp.prepare(ones(1, 64))(ones(side, side, 1)),
            lambda side: lowp.prepare(ones(side - 1, side)),
            lambda side: lowp.conv2d(ones(1, 1, 1, 1), ones(1, 1, 1, 1), padding=side // 2),
            lambda side: lowp.conv2d(ones(1, 1, 1, 2), ones(2, 1, 1, 1), padding=side // 2, groups=2),
            lambda side: lowp.row_sums(ones(side, side, 1)),
        ):
            with pytest.raises(MemoryError):
                call(side)
    assert multiplies_correctly()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@in_child
def test_memory_stays_flat():
    a, b, out = np.ones((2, 32), np.uint8), WEIGHTS[:32, :32], np.empty((2, 32), np.int32)
    layer, overflowing = lowp.prepare(b), lowp.prepare(b, bias=[-(2**31)] * 32)

    def growth(turns):
        before = resident_bytes()
        for turn in turns:
            lowp.prepare(b)
            for _ in range(4):
                layer(a)
                layer(a, out=out)
            lowp.matmul(a, b)
            with contextlib.suppress(OverflowError):
                overflowing(a)
            if turn % 10 == 0:  # shapes that never repeat
                layer(ones(turn, 0, 32))
                lowp.matmul(ones(turn, 0, 32), b)
        return resident_bytes() - before

    growth(range(9000))  # which fills the bounded caches
    references = [sys.getrefcount(array) for array in (a, b, out)]
    # A leak shows in both stretches. The system's own paging can add to either.
    assert min(growth(range(first, first + 3000)) for first in (9000, 12_000)) < 128 << 10
    assert [sys.getrefcount(array) for array in (a, b, out)] == references


@BIG
@in_child
def test_operands_past_4_gib():
    tall = np.zeros((5 * GIB // 4096, 4096), np.int8)
    tall[-1] = 2
    expected = np.zeros(len(tall), np.int32)
    expected[-1] = 8192
    assert (lowp.matmul(tall, ones(4096)) == expected).all()
    assert (lowp.matmul(ones(4096), tall.T) == expected).all()
    assert (lowp.row_sums(tall) == expected).all()
    assert (lowp.matmul(ones(len(tall)), tall) == 2).all()
    assert (lowp.column_sums(tall) == 2).all()
    image = tall.reshape(1, -1, 128, 32)
    for groups in (1, 32):
        y = lowp.conv2d(image, ones(32, 1, 2, 32 // groups), stride=(len(tall) - 1, 1), groups=groups)
        assert (y == np.reshape([0, 128 // groups], (2, 1, 1))).all()


@BIG
@in_child
def test_a_result_past_4_gib():
    a = np.arange(GIB // 1000).astype(np.int8)[:, None]
    y = lowp.matmul(a, ones(1, 1024))
    assert y.nbytes > 4 * GIB
    assert (y.min(1) == a[:, 0]).all()
    assert (y.max(1) == a[:, 0]).all()


@BIG
@in_child
def test_the_greatest_depth():
    a, b = (np.broadcast_to(value, 2**31 - 1) for value in (np.uint8(255), np.int8(-128)))
    y = lowp.matmul(a, b, a_zero_point=-32768, b_zero_point=32767, output=lowp.Accumulator(np.int64))
    assert y == (2**31 - 1) * (255 + 32768) * (-128 - 32767)
    assert lowp.row_sums(a, dtype=np.int64) == (2**31 - 1) * 255
