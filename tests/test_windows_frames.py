"""Windows grows a stack one guard page at a time, and generated code makes no `__chkstk` calls to touch each."""

import re

import pytest
from child import in_child
from generated import some_modules

from lowp._cpu.isa.x86 import X86
from lowp._cpu.kernels import TABLE
from lowp._cpu.llvm import jit

pytestmark = pytest.mark.other_cpus
WINDOWS = jit.Target("x86_64-pc-windows-msvc", "generic")
MOST_FRAME_BYTES = 4096 - 256  # a page, less saved registers and alignment
NAMES = [kernel.name for kernel in TABLE if isinstance(kernel.isa, X86) or kernel.name == "portable"]


@pytest.mark.parametrize("name", NAMES)
@in_child
def test_no_frame_can_step_over_the_guard_page(name):
    frames = {}
    for _, generator, subject, variant in some_modules(name):
        assembly = jit.assembly(generator, subject, *variant, target=WINDOWS)
        assert not re.search(r"__chkstk|subq\t%\w+, %rsp", assembly), f"{generator} has a frame of no fixed size"
        frames[generator, variant] = max(map(int, re.findall(r"subq\t\$(\d+), %rsp", assembly)), default=0)
    assert 0 < max(frames.values()) <= MOST_FRAME_BYTES, frames
