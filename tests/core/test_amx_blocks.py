"""AMX's own ways through a block, which random problems seldom draw: halves, spans and stacked lines."""

import sys

import isa_models
import numpy as np
import oracle
import pytest
from draws import STAGE_FORMS, Draw, form_name
from guards import GuardedPolicy, guarded_memory

import lowp
from lowp._cpu import memory
from lowp._cpu.ops.product.interleaved import BlockWork


@pytest.fixture(params=[name for name in isa_models.testable() if name.startswith("amx")])
def blocks(request, monkeypatch):
    """Selects AMX, and lists the `Stack` of each product that is planned for its interleaved tiles."""
    isa_models.select(request.param, monkeypatch)
    stacks, describe = [], BlockWork.of

    def note(*arguments):
        stacks.append(arguments[-1])
        return describe(*arguments)

    monkeypatch.setattr(BlockWork, "of", note)
    return stacks


@pytest.mark.parametrize("form", STAGE_FORMS, ids=form_name)
def test_each_stage_over_several_tiles_and_spans(blocks, form):
    for seed, (m, k, n) in enumerate([(41, 2048, 150), (70, 64, 97), (9, 130, 70)]):
        draw = Draw(seed, [form])
        a, b = draw.eight_bit((m, k), np.uint8), draw.eight_bit((k, n), np.uint8)
        stage = draw.stage(oracle.sums(a, b))
        oracle.assert_same(lowp.prepare(b, output=stage)(a), oracle.matmul(a, b, output=stage))
    assert blocks or form[2] == np.uint32  # whose sums can pass int32


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        pytest.param((1, 9, 7, 64), (40, 3, 3, 64), {"padding": 1}, id="3x3"),
        pytest.param((1, 8, 9, 32), (17, 4, 2, 32), {"padding": "same"}, id="even, with more padding below"),
        pytest.param((1, 37, 2, 64), (33, 5, 1, 64), {}, id="narrow"),
        pytest.param((1, 2, 6, 64), (16, 7, 1, 64), {"padding": ((6, 1), (0, 2))}, id="taller than the image"),
        pytest.param((1, 7, 21, 64), (20, 2, 3, 64), {"stride": (1, 2), "dilation": (1, 3)}, id="spread across"),
        pytest.param((2, 14, 15, 128), (36, 3, 3, 64), {"padding": 1, "groups": 2}, id="images and groups"),
        pytest.param((1, 40, 23, 64), (16, 3, 3, 64), {"padding": 1}, id="several blocks"),
    ],
)
def test_stacked_lines(blocks, machine, monkeypatch, end, x_shape, w_shape, options):
    machine(2, l2_bytes=256 << 10)
    monkeypatch.setattr(memory, "policy", GuardedPolicy(end))
    x = guarded_memory(end)(np.prod(x_shape)).reshape(x_shape)
    x[...] = Draw(1).eight_bit(x_shape, np.uint8)
    w = Draw(2).eight_bit(w_shape, np.int8)
    options = {**options, "x_zero_point": 5, "bias": np.arange(len(w))}
    oracle.assert_same(lowp.conv2d(x, w, **options), oracle.conv2d(x, w, **options))
    assert [stack.height for stack in blocks] == [w_shape[1]]
