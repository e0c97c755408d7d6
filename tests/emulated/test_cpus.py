"""lowp on Arm and on old x86, under QEMU. With LOWP_EMULATE=1 nothing here skips: a missing emulator is a failure."""

import pytest
from emulated.launch import ONLY_IF_ASKED, emulate

KERNELS = {
    "cortex-a53": ["neon", "portable"],
    "cortex-a76": ["neon_dot", "neon", "portable"],
    "max": ["neon_i8mm", "neon_dot", "neon", "portable"],
    "Nehalem": ["portable"],
    "Haswell": ["avx2", "portable"],
}

pytestmark = [ONLY_IF_ASKED, pytest.mark.parametrize("cpu", KERNELS)]


def test_kernels_match_the_cpu(cpu):
    assert emulate(cpu, "-c", "import lowp; print(*lowp.kernels())").split() == KERNELS[cpu]


def test_results_are_exact(cpu):
    report = emulate(cpu, "-m", "pytest", "-q", "--noconftest", "-pno:cacheprovider", "tests/emulated/guest.py")
    assert "skipped" not in report
