"""The code that LLVM writes for Arm, read on any machine. Emulation shows that it is exact, but not that it is good."""

import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

from lowp._cpu.kernels import BYTES, TABLE
from lowp._cpu.kernels.base import tiles
from lowp._cpu.kernels.peak import peak_loop
from lowp._cpu.llvm import jit
from lowp._cpu.ops.depthwise.driver import depthwise, tile_bundles
from lowp._cpu.ops.product.panel import panels
from lowp._cpu.ops.stage import StageKind
from lowp._cpu.runtime.pool import pool_code

pytestmark = pytest.mark.other_cpus
MODEL = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/arm_model.py"))
MICROKERNELS = {kernel.name: kernel.microkernels[BYTES] for kernel in TABLE}
FIXED_POINT = StageKind("double_rounding", 1)
MULTIPLIES = {"neon": {"smlal", "smlal2"}, "neon_dot": {"sdot"}, "neon_i8mm": {"smmla"}}
# LLVM schedules for "generic" on a core that it does not know.
CORES = {
    "neon": ["generic", "cortex-a53", "cortex-a72"],
    "neon_dot": ["generic", "cortex-a55", "neoverse-n1", "apple-m1"],
    "neon_i8mm": ["generic", "cortex-a510", "neoverse-n2", "neoverse-v1", "neoverse-v2", "apple-m2"],
}


def assembly(generator, kernel, *variant, core="generic", triple=MODEL["TRIPLE"]):
    subject = MICROKERNELS[kernel].isa if generator in (depthwise, pool_code) else MICROKERNELS[kernel]
    return jit.assembly(generator, subject, *variant, target=jit.Target(triple, core))


def mnemonics(text):
    return Counter(re.findall(r"^\t?([a-z]\w*)(?:[\t.]|$)", text, re.MULTILINE))


def assert_only_multiplies_in_registers(kernel, loop):
    micro, used = MICROKERNELS[kernel], mnemonics("\n".join(loop))
    products = sum(used[name] for name in MULTIPLIES[kernel]) * MODEL["PRODUCTS_PER_MULTIPLY"][kernel]
    assert products == micro.tile_rows * micro.tile_columns * micro.depth_step
    spills = [line for line in loop if re.match(r"st[rup]|.*\[(sp|x29)\b|(mov|dup)\tv", line)]
    assert not spills


@pytest.mark.parametrize(("kernel", "core"), [(kernel, core) for kernel in CORES for core in CORES[kernel]])
def test_full_tiles_keep_their_sums_in_registers(kernel, core):
    for loop in MODEL["full_tile_loops"](MICROKERNELS[kernel], core).values():
        assert_only_multiplies_in_registers(kernel, loop)


@pytest.mark.parametrize("kernel", CORES)
@pytest.mark.parametrize(
    "kind", [("accumulator", 4), ("single_rounding", 1), ("float32_scale", 1), ("dequantize", 4)], ids=lambda k: k[0]
)
def test_other_stages_cause_no_spill(kernel, kind):
    micro, text = MICROKERNELS[kernel], assembly(panels, kernel, StageKind(*kind), False)
    assert_only_multiplies_in_registers(
        kernel, MODEL["inner_loop"](text, f"fused_{micro.tile_rows}x{micro.tile_columns}")
    )


@pytest.mark.parametrize("kernel", CORES)
def test_fixed_point_uses_the_rounding_instructions(kernel):
    for text in assembly(panels, kernel, FIXED_POINT, False), assembly(depthwise, kernel, FIXED_POINT, 2, False):
        assert mnemonics(text).keys() >= {"sqrdmulh", "srshl", "sqshl", "sqxtn"}


@pytest.mark.parametrize(("kernel", "group", "multiply"), [("neon", 2, "smlal2"), ("neon_dot", 4, "sdot")])
def test_depthwise_multiplies_whole_vectors(kernel, group, multiply):
    assert mnemonics(assembly(depthwise, kernel, FIXED_POINT, group, False))[multiply] == 4 * tile_bundles(
        MICROKERNELS[kernel].isa
    )


@pytest.mark.parametrize("kernel", CORES)
def test_the_peak_loop_runs_the_multiply_that_tiles_do(kernel):
    used = mnemonics("\n".join(MODEL["inner_loop"](assembly(peak_loop, kernel), "Peak")))
    assert used.most_common(1)[0][0] in MULTIPLIES[kernel]


def test_scheduling_for_a_newer_core_adds_none_of_its_instructions():
    assert "smmla" not in mnemonics(assembly(tiles, "neon_dot", 2, core="neoverse-v2"))
    for generator, *variant in (tiles, 1), (pool_code, "aarch64"):
        text = assembly(generator, "neon", *variant, core="neoverse-v2")
        assert not [name for name in mnemonics(text) if re.match(r"[su]dot|[su]mmla|cas|swp|ldadd|ldapr|ptrue", name)]


def test_the_pool_acquires_and_releases():
    text = assembly(pool_code, "neon", "aarch64")
    for function in ("serve", "share"):
        body = text.partition(f"\n{function}:")[2].partition(".Lfunc_end")[0]
        assert mnemonics(body).keys() >= {"ldar", "ldaxr", "stlxr", "isb"}
    assert not mnemonics(text).keys() & {"ldxr", "stxr"}  # the forms that order nothing
    assert "cntvct_el0" in text.lower()  # the timer that every system lets a program read


@pytest.mark.parametrize("kernel", CORES)
@pytest.mark.parametrize("triple", ["arm64-apple-macosx", "aarch64-pc-windows-msvc"])
def test_tiles_compile_for_macos_and_windows(kernel, triple):
    text = assembly(tiles, kernel, MICROKERNELS[kernel].tile_strips, triple=triple)
    assert mnemonics(text).keys() >= MULTIPLIES[kernel]
    assert not re.search(r"\b[xw]18\b", text)  # both systems reserve this register
