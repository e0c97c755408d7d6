"""Starting Python under QEMU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
ONLY_IF_ASKED = pytest.mark.skipif(os.environ.get("LOWP_EMULATE") != "1", reason="takes minutes; set LOWP_EMULATE=1")


def emulate(cpu, *arguments):
    """What Python prints on `cpu`, having succeeded."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "LOWP_KERNEL"))}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, PROJECT / "tools/emulate", cpu, *arguments]
    result = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
