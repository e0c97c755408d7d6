"""The real x86 kernels, which any machine can compile and read even if it can only run their models."""

import dataclasses
import re
from collections import Counter

import pytest
from child import in_child
from generated import some_modules

from lowp._cpu.isa.x86 import X86
from lowp._cpu.kernels import BYTES, TABLE, WORDS, usable
from lowp._cpu.kernels.amx import CONFIGURATION
from lowp._cpu.kernels.base import tiles
from lowp._cpu.kernels.folded import Folded
from lowp._cpu.llvm import jit
from lowp._cpu.ops.product.driver import fused_driver, wide_driver
from lowp._cpu.ops.product.panel import panels
from lowp._cpu.ops.stage import StageKind
from lowp._cpu.ops.winograd.driver import winograd_multiply

pytestmark = pytest.mark.other_cpus
MICROKERNELS = {kernel.name: kernel.microkernels[BYTES] for kernel in TABLE if isinstance(kernel.isa, X86)}
TARGET = jit.Target("x86_64-unknown-linux-gnu", "generic")
SPILL = r"\(%rsp.*%[yz]mm|%[yz]mm.*\(%rsp"  # of a vector
DOT_INSTRUCTIONS = {
    "avx2": r"\tvpmaddubsw\t.*%ymm",
    "avx512bw": r"\tvpmaddubsw\t.*%zmm",
    "avx_vnni": r"\{vex\}\s+vpdpbusd\t.*%ymm",
    "avx512_vnni": r"\tvpdpbusd\t.*%zmm",
    "amx": r"\ttdpbusd\t%tmm",
}


def inner_loops(assembly):
    """Each run of instructions from a label to a jump back to it, with no label between."""
    return [match[0] for match in re.finditer(r"^(\.LBB\w+):\n(?:\t.*\n)*?\tj\w+\t\1$", assembly, re.MULTILINE)]


@pytest.mark.parametrize("name", MICROKERNELS)
def test_the_full_tile_runs_its_instruction_without_spilling(name):
    micro = MICROKERNELS[name]
    modules = [(tiles, micro.tile_strips), *[(panels, StageKind("float32_scale", 1), False)] * micro.fuses_stage]
    accumulators = 4 if name == "amx" else micro.tile_strips * (1 if isinstance(micro, Folded) else micro.tile_rows)
    for generator, *variant in modules:
        loops = inner_loops(jit.assembly(generator, micro, *variant, target=TARGET))
        full = [loop for loop in loops if len(re.findall(DOT_INSTRUCTIONS[name], loop)) >= accumulators]
        assert full
        assert not any(re.search(SPILL, loop) for loop in full)


@pytest.mark.parametrize("name", ["avx2", "avx512bw"])
def test_a_folded_tile_has_the_saturating_kernels_vector_instructions_and_no_others(name):
    micro = MICROKERNELS[name]
    loops = inner_loops(jit.assembly(tiles, micro, micro.tile_strips, target=TARGET))
    counts = [Counter(re.findall(r"^\t(v\w+)", loop, re.MULTILINE)) for loop in loops]
    vectors = 8 * micro.tile_strips
    assert {"vpmaddubsw": vectors, "vpmaddwd": vectors, "vpaddd": vectors, "vpbroadcastd": 16} in counts


@pytest.mark.parametrize("kernel", [row for row in TABLE if row.name in MICROKERNELS], ids=lambda row: row.name)
def test_the_int16_tile_does_not_spill(kernel):
    micro = kernel.microkernels[WORDS]
    loops = inner_loops(jit.assembly(winograd_multiply, micro, micro.tile_strips, target=TARGET))
    assert max(len(re.findall(r"vpdpwssd|vpmaddwd", loop)) for loop in loops) == micro.tile_rows * micro.tile_strips
    assert not any(re.search(SPILL, loop) for loop in loops)


def test_a_tile_too_tall_for_its_registers_is_seen_to_spill():
    too_tall = dataclasses.replace(MICROKERNELS["avx_vnni"], tile_rows=8)
    loops = inner_loops(jit.assembly(tiles, too_tall, too_tall.tile_strips, target=TARGET))
    assert any(re.search(SPILL, loop) for loop in loops)


@pytest.mark.parametrize("name", [name for name in MICROKERNELS if name not in usable()])
@in_child  # LLVM aborts on an instruction that the target lacks
def test_every_module_compiles_for_a_kernel_that_cannot_run_here(name):
    for case in some_modules(name):
        assert "\tret" in jit.assembly(case.generator, case.subject, *case.variant, target=TARGET)


@pytest.mark.parametrize(("driver", "variant"), [(fused_driver, ()), (wide_driver, (1,))])
def test_an_amx_task_saves_configures_and_releases_its_tiles(driver, variant):
    assembly = jit.assembly(driver, MICROKERNELS["amx"], *variant, target=TARGET)
    assert "\tsttilecfg" in assembly
    assert "\tldtilecfg" in assembly
    assert "\ttilerelease" in assembly


def test_the_amx_configuration_has_intels_layout():
    expected = bytearray(64)
    expected[0] = 1  # the palette; the start row and bytes 2 to 15 must be 0
    for register in range(8):
        expected[16 + 2 * register] = 64  # bytes in a row, in 16 bits
        expected[48 + register] = 16  # rows
    assert expected == CONFIGURATION
