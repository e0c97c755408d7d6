"""Windows grows a stack one guard page at a time, and generated code makes no `__chkstk` calls to touch each."""

import re

import isa_models
import problems
import pytest
from child import in_child
from draws import Draw

from lowp._cpu import jit
from lowp._cpu.isa import REGISTRY
from lowp._cpu.isa.x86 import X86

WINDOWS = jit.Target("x86_64-pc-windows-msvc", "generic")
MOST_FRAME_BYTES = 4096 - 256  # a page, less saved registers and alignment
ISAS = {isa.name: isa for isa in REGISTRY if isinstance(isa, X86) or isa.name == "portable"}


@pytest.mark.parametrize("name", ISAS)
@in_child
def test_no_frame_can_step_over_the_guard_page(name):
    isa_models.select(name if name in isa_models.testable() else f"{name}_model", pytest.MonkeyPatch())
    for kind in problems.KINDS:
        for seed in range(4):
            kind(Draw(seed))
    frames = {}
    for generator, variant in {(generator, variant) for generator, _, variant in jit._units}:
        assembly = jit.assembly(generator, ISAS[name], *variant, target=WINDOWS)
        assert not re.search(r"__chkstk|subq\t%\w+, %rsp", assembly), f"{generator} has a frame of no fixed size"
        frames[generator, variant] = max(map(int, re.findall(r"subq\t\$(\d+), %rsp", assembly)), default=0)
    assert 0 < max(frames.values()) <= MOST_FRAME_BYTES, frames
