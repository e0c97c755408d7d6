"""Models each Arm kernel's inner loop with llvm-mca 19, on any machine, and fails if one is under its bar.

The figures are modelled, not measured: llvm-mca takes every load to hit the level 1 cache.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
from typing import NamedTuple

from lowp._cpu.kernels import BYTES, TABLE
from lowp._cpu.kernels.base import Microkernel, tiles
from lowp._cpu.llvm import jit
from lowp._cpu.ops.product.panel import panels
from lowp._cpu.ops.stage import StageKind

TRIPLE = "aarch64-unknown-linux-gnu"
ITERATIONS = 200
MULTIPLY = re.compile(r"(smlal2?|sdot|smmla)\b")
PRODUCTS_PER_MULTIPLY = {"neon": 4, "neon_dot": 16, "neon_i8mm": 32}


class Case(NamedTuple):
    kernel: str
    core: str
    bar: float = 0.0  # the least share of the multiply limit that passes


CASES = [
    Case("neon", "cortex-a53", bar=0.75),
    Case("neon", "cortex-a72"),
    Case("neon_dot", "cortex-a55"),
    Case("neon_dot", "neoverse-n1", bar=0.85),
    Case("neon_i8mm", "neoverse-n2"),
    Case("neon_i8mm", "neoverse-v1", bar=0.85),
    Case("neon_i8mm", "neoverse-v2"),
]


def inner_loop(assembly: str, function: str) -> list[str]:
    """The instructions of the one block of `function` that multiplies and branches back to itself."""
    body = assembly.partition(f"\n{function}:")[2].partition(".Lfunc_end")[0]
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t.*\s\1\n)", body, re.MULTILINE)
    loops = [[line.strip() for line in text.splitlines()] for _, text in blocks]
    (loop,) = (loop for loop in loops if any(map(MULTIPLY.match, loop)))
    return loop


def full_tile_loops(micro: Microkernel, core: str) -> dict[str, list[str]]:
    """The full-size tile's loop where it stores plain sums, and where `FixedPoint` is fused into it."""
    target, size = jit.Target(TRIPLE, core), f"{micro.tile_rows}x{micro.tile_columns}"
    fused = jit.assembly(panels, micro, StageKind("double_rounding", 1), False, target=target)
    return {
        "plain": inner_loop(jit.assembly(tiles, micro, micro.tile_strips, target=target), f"tile_{size}"),
        "fused": inner_loop(fused, f"fused_{size}"),
    }


def simulate(mca: str, loop: list[str], micro: Microkernel, core: str) -> str:
    features = ",".join(f"+{name}" for name in micro.features)
    command = [mca, f"-mtriple={TRIPLE}", f"-mcpu={core}", f"-mattr={features}", f"-iterations={ITERATIONS}"]
    return subprocess.run(command, input="\n".join(loop), stdout=subprocess.PIPE, text=True, check=True).stdout


def figure(report: str, name: str) -> float:
    return float(report.partition(f"{name}:")[2].split()[0])


def model(mca: str, kernel: str, loop: list[str], micro: Microkernel, core: str) -> tuple[float, float]:
    """Products per cycle: the loop's, and the limit that the core's pipes set for its multiplies alone."""
    multiplies = list(filter(MULTIPLY.match, loop))
    products = len(multiplies) * PRODUCTS_PER_MULTIPLY[kernel]
    cycles = figure(simulate(mca, loop, micro, core), "Total Cycles") / ITERATIONS
    return products / cycles, products / figure(simulate(mca, multiplies, micro, core), "Block RThroughput")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="the program to run (default: %(default)s)")
    mca = parser.parse_args().mca
    if not shutil.which(mca):
        parser.error(f"{mca} was not found; on Debian, install llvm-19")

    print("| Kernel | Tile | Core | Limit, products per cycle | Plain tile | Fused tile | Bar |")
    print("|---|---|---|---|---|---|---|")
    failed = False
    for kernel, core, bar in CASES:
        micro = next(row.microkernels[BYTES] for row in TABLE if row.name == kernel)
        rates = [model(mca, kernel, loop, micro, core) for loop in full_tile_loops(micro, core).values()]
        shares = [rate / limit for rate, limit in rates]
        cells = [f"`{kernel}`", f"{micro.tile_rows} x {micro.tile_columns}", core, f"{rates[0][1]:.0f}"]
        cells += [*(f"{share:.0%}" for share in shares), f"{bar:.0%}" if bar else "none"]
        print(f"| {' | '.join(cells)} |")
        failed |= min(shares) < bar
    if failed:
        print("A kernel is under its bar.")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
