"""lowp on Arm and on old x86, under QEMU. With LOWP_EMULATE=1 nothing here skips: a missing emulator is a failure."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
KERNELS = {
    "cortex-a53": ["neon", "portable"],
    "cortex-a76": ["neon_dot", "neon", "portable"],
    "max": ["neon_i8mm", "neon_dot", "neon", "portable"],
    "Nehalem": ["portable"],
    "Haswell": ["avx2", "portable"],
}

pytestmark = [
    pytest.mark.skipif(os.environ.get("LOWP_EMULATE") != "1", reason="takes minutes; set LOWP_EMULATE=1"),
    pytest.mark.parametrize("cpu", KERNELS),
]


def emulate(cpu, *arguments):
    """What Python prints on `cpu`, having succeeded."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "LOWP_KERNEL"))}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, PROJECT / "tools/emulate", cpu, *arguments]
    result = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_kernels_match_the_cpu(cpu):
    assert emulate(cpu, "-c", "import lowp; print(*lowp.kernels())").split() == KERNELS[cpu]


def test_results_are_exact(cpu):
    report = emulate(cpu, "-m", "pytest", "-q", "--noconftest", "-pno:cacheprovider", "tests/emulated/guest.py")
    assert "skipped" not in report
