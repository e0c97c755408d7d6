"""NVIDIA's own assembler takes every kernel. Run with LOWP_PTXAS=1; it needs the wheel nvidia-cuda-nvcc."""

import os
import re
import subprocess
from importlib.metadata import files

import pytest
from gpu.cuda_variants import VARIANTS, variant_name

if not os.environ.get("LOWP_PTXAS"):
    pytest.skip("slow; set LOWP_PTXAS=1", allow_module_level=True)

PTXAS = next(file.locate() for file in files("nvidia-cuda-nvcc") if file.stem == "ptxas")
TARGETS = ["sm_80", "sm_89", "sm_90a", "sm_120"]


def complaints(text, target, folder, *options):
    """What ptxas says, if it fails, warns, spills a register or has to serialize wgmma."""
    (folder / "kernel.ptx").write_text(text)
    command = [PTXAS, "--verbose", "--warning-as-error", "--gpu-name", target, *options, "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    is_clean = " 0 bytes stack frame, 0 bytes spill stores" in done.stderr and "Performance Loss" not in done.stderr
    return None if done.returncode == 0 and is_clean else done.stderr


@pytest.mark.parametrize("kernel", VARIANTS, ids=variant_name)
def test_it_assembles_with_no_spills(kernel, tmp_path):
    module = kernel.write()
    is_hopper = ".target sm_90a" in module.text
    assert module.shared_bytes <= (227 if is_hopper else 99) * 1024
    for target in ["sm_90a"] if is_hopper else TARGETS:
        assert not complaints(module.text, target, tmp_path), target


def test_a_spill_or_a_wrong_instruction_is_noticed(tmp_path):
    text = next(text for kernel in VARIANTS if "mma.sync" in (text := kernel.write().text))
    squeezed = re.sub(r"\.reqntid \d+", ".maxnreg 64", text)
    assert re.search(r"[1-9]\d* bytes spill stores", complaints(squeezed, "sm_80", tmp_path))
    assert "error" in complaints(text.replace("m16n8k16", "m16n8k24"), "sm_80", tmp_path)
