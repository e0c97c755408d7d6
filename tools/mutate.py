"""Shows that the tests can fail: breaks a copy of lowp in one place at a time, and fails unless a test sees each."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "src" / "lowp"
_STAGES, _RANDOM = "tests/core/test_stages.py", "tests/core/test_random_problems.py"
_OVERFLOW, _GUARDS = "tests/core/test_overflow.py", "tests/process/test_guard_pages.py"
_PROGRAMS, _WINOGRAD = "tests/core/test_programs.py", "tests/core/test_winograd.py"
_ON_ARM = "tests/emulated/guest.py::test_packed_weights_unpack_for_pickling"
_BLOCKS = "tests/core/test_block_products.py"
_SIZES = "tests/graph/test_sizes.py"
_TESTS_FAILED = 1  # pytest's exit status


class Mutation(NamedTuple):
    name: str
    file: str  # within the package
    sound: str  # occurs once in the file
    broken: str
    tests: str


def _in(file: str, tests: str, changes: dict[str, tuple[str, str]]) -> list[Mutation]:
    return [Mutation(name, file, *change, tests) for name, change in changes.items()]


MUTATIONS = [
    *_in(
        "_cpu/ops/stage.py",
        _STAGES,
        {
            "single rounding: rounds twice": ('self.kind.arithmetic == "scaled_down")', "True)"),
            "single rounding: ties down": ("((product >> shift) + 1) >> 1", "(((product - 1) >> shift) + 1) >> 1"),
            "q15 rounding: truncates": ('"shift", offset).to(I64)) + 1) >> 1', '"shift", offset).to(I64))) >> 1'),
            "far zero point: added in 16 bits": (" and not self.kind.far_zero_point", ""),
            "floor rounding: to nearest": ("((1 << shift) >> 1) & -self.parcel.ties_away", "(1 << shift) >> 1"),
            "nearest rounding: ties up": (" + ((product & -half) >> 63)", ""),
            "away rounding: truncates": ("(scaled + scaled).to(I32) - scaled.to(I32)", "scaled.to(I32)"),
        },
    ),
    *_in(
        "_cpu/ops/stage.py",
        f"{_STAGES} -kfloat_stages",
        {"dequantize: rounds a sum twice": ("sums.to(F32) * scale +", "sums.to(F64).to(F32) * scale +")},
    ),
    *_in(
        "_cpu/isa/base.py",
        f"{_STAGES} -kportable",
        {
            "double rounding: ties up": ("high + ((high & away) >> 31)", "high"),
            "double_up rounding: ties away": ("-shift & -ties_away", "-shift"),
            "high product: ties down": ("multiplier.to(I64) + 2**30)", "multiplier.to(I64) + (2**30 - 1))"),
            "even rounding: ties to odd": ("magic = 3 * 2**22", "magic = 3 * 2**22 + 1"),
            "left shift: wraps": ("(shifted >> shift == x).select(shifted, (x >> 31) ^ INT32[1])", "shifted"),
        },
    ),
    *_in(
        "_cpu/isa/x86.py",
        _STAGES,
        {
            "x86 high product: ties down": ("(half << 32) | 2**31", "(half << 32) | 2**31 - 1"),
            "x86 double rounding: ties up": ("doubled + shift.min(ties_away)", "doubled"),
            "x86 double rounding: wraps": ("high.shift_in_zeros(shift))", "high >> shift)"),
        },
    ),
    *_in(
        "_cpu/ops/stage.py",
        f"{_RANDOM} -kamx",
        {"held stage: stays on its first columns": ("variable.set(term)", "pass")},
    ),
    *_in(
        "_cpu/kernels/folded.py",
        f"{_RANDOM} -kavx2",
        {
            "folded signs: no correction": ("total.set(total + correction)", "total.set(total)"),
            "folded signs: tail mask": (" & last_bytes", ""),
        },
    ),
    *_in("_cpu/isa/base.py", _RANDOM, {"row sum: tail mask": ("< (length - whole)", "<= (length - whole)")}),
    *_in("_cpu/kernels/packing.py", _GUARDS, {"packing: reads past a tail": (" & (count == width)", "")}),
    *_in(
        "_cpu/ops/product/panel.py",
        _RANDOM,
        {
            "32 bits: no column sums": ("bias - centred * block.a_zero(terms, 0)", "bias"),
            "late bias: checks spare columns": ("(refused & wanted,", "(refused,"),
            "32 bits: no row sums": ("value - b_zero * row_sum", "value"),
            "32 bits: no depth term": (" - block.b_zero(terms, panel.column + offset, width) * terms.k.to(I32)", ""),
            "32 bits: one zero point for all rows": ("value - sums * difference", "value"),
        },
    ),
    *_in(
        "_cpu/ops/finish.py",
        _RANDOM,
        {
            "64 bits: no column sums": (".load(vector) * self._a_zero", ".load(vector) * 0"),
            "64 bits: no row sums": ("set(total - self._terms.k", "set(0 - self._terms.k"),
            "64 bits: no depth term": (" - self._terms.k * self._a_zero", ""),
            "64 bits: padding owes nothing": ("value + whole + above + beside - far - near", "value"),
            "overflow check: tail mask": (" & wanted)", ")"),
        },
    ),
    *_in(
        "_cpu/convolutions/as_product.py",
        _RANDOM,
        {"convolution: pads with 0": ("0 if call.zero_is_outside else filters.image_zero", "0")},
    ),
    *_in(
        "_cpu/convolutions/algorithms.py",
        _RANDOM,
        {"depthwise: no zero point": ("filters.image_zero + copy_shift(", "copy_shift(")},
    ),
    *_in("_cpu/ops/product/driver.py", _RANDOM, {"int16: high bytes count once": (".to(I64) << 8)", ".to(I64))")}),
    *_in(
        "_cpu/ops/winograd/lower.py",
        _WINOGRAD,
        {
            "Winograd: takes sums too high": ("most <= transforms.LIMITS[1]:", "most <= transforms.LIMITS[1] + 255:"),
            "Winograd: takes sums too low": ("transforms.LIMITS[0] <= least", "transforms.LIMITS[0] - 255 <= least"),
            "Winograd: weights wrap": ("if not surely_fits and not", "if False and not"),
        },
    ),
    *_in(
        "_cpu/runtime/pool.py",
        f"{_PROGRAMS} tests/process/test_float_modes.py",
        {
            "pool: skips a task": ("found.max(first)", "found.max(first + 1)"),
            "pool: skips the last dispatch": (
                "launches_begun == executable.launches",
                "launches_begun == (executable.launches - 1).max(1)",
            ),
            "pool: keeps a thread's float mode": (
                "seat.float_mode = float_mode.enter_default(code, self._architecture)\n\n",
                "seat.set(float_mode=0)\n\n",
            ),
        },
    ),
    *_in(
        "_cpu/python/entry.py",
        f"tests/core/test_repeated_calls.py {_PROGRAMS}",
        {
            "entry: takes any strides": ("refuse_if(misplaced & ~is_empty)", "pass"),
            "entry: takes any dtype": ("refuse_if(array.has_other_dtype(expected.type_number))", "pass"),
            "entry: lets out overlap": ("(span.first < out_span.end) &", "(span.first < 0) &"),
            "entry: takes any number": ("fits & (value >= expected.low) & ", "fits & "),
        },
    ),
    *_in(
        "_cpu/memory.py",
        _PROGRAMS,
        {"arena: shares too soon": ("life.stop <= self._edges[place]", "life.stop <= self._edges[place] + 1")},
    ),
    *_in(
        "_cpu/runtime/formulas.py",
        _SIZES,
        {
            "formulas: divide toward zero": (
                "((top ^ flip) // bottom) ^ flip",
                "(top.max(-top) // bottom ^ flip) - flip",
            ),
            "formulas: products wrap": ("code.when(is_huge | ", "code.when("),
        },
    ),
    *_in(
        "_cpu/python/plan_entry.py",
        _SIZES,
        {"plan: keeps the last sizes": ("            sizing.set(stale=1)\n", "")},
    ),
    *_in(
        "_cpu/kernels/base.py",
        _GUARDS,
        {"scratch: no slack after rows": (" * stride + self.isa.vector_bytes", " * stride")},
    ),
    *_in(
        "_cpu/ops/parcels.py",
        _GUARDS,
        {"parcels: no padding": ("(count + MOST_COLUMNS_AT_ONCE)", "(count or MOST_COLUMNS_AT_ONCE)")},
    ),
    *_in("_cpu/ops/winograd/lower.py", _GUARDS, {"scratch: no spare patch": ("blocks.rows + 1", "blocks.rows - 1")}),
    *_in(
        "_cpu/ops/depthwise/lower.py",
        _GUARDS,
        {"scratch: no room for a last tile": ("blocks.channels + overrun)", "blocks.channels)")},
    ),
    *_in(
        "_cpu/kernels/neon.py",
        _ON_ARM,
        {"sdot: reads the first lane twice": ("row.shuffle([quad] * self.lanes)", "row.shuffle([0] * self.lanes)")},
    ),
    *_in(
        "_cpu/ops/stage.py",
        _OVERFLOW,
        {
            "overflow check: refuses the largest": (
                "sums > self.parcel.highest_sum",
                "sums >= self.parcel.highest_sum",
            ),
            "overflow check: refuses the least": ("sums < self.parcel.lowest_sum", "sums <= self.parcel.lowest_sum"),
        },
    ),
    *_in(
        "_cpu/ops/block_product/dots.py",
        f"{_BLOCKS} -kavx2",
        {"blocks: one 16-bit sum too many": ("(self._count + 1) * self", "self._count * self")},
    ),
    *_in(
        "_cpu/ops/block_product/tile.py",
        _BLOCKS,
        {
            "blocks: no fused add": (
                "isa.fma(scaled[strip][index], step, place.load(step.type))",
                "scaled[strip][index] * step + place.load(step.type)",
            ),
        },
    ),
    *_in(
        "_cpu/ops/block_product/rounding.py",
        _BLOCKS,
        {
            "blocks: infinity is a number": ("peak_bits < _INFINITY", "peak_bits <= _INFINITY"),
            "blocks: subnormal steps": ("(peak < LEAST_PEAK).select(0, peak / LARGEST_X)", "peak / LARGEST_X"),
        },
    ),
    *_in(
        "_spec/problem.py",
        _OVERFLOW,
        {
            "overflow bound: 1 too high": ("high <= bounds[1]", "high <= bounds[1] + 1"),
            "overflow bound: 1 too low": ("bounds[0] <= low", "bounds[0] - 1 <= low"),
        },
    ),
]


def _run_tests(tests: Iterable[str], replaced: dict[str, str]) -> tuple[int, str]:
    """pytest's exit status on a copy of lowp with some files' text `replaced`, and the first test that failed."""
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rf", "-p", "no:cacheprovider", *tests]
    if _ON_ARM in command:
        command = [sys.executable, "tools/emulate", "cortex-a76", *command[1:], "--noconftest"]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(PACKAGE, Path(folder, "lowp"))
        for file, text in replaced.items():
            Path(folder, "lowp", file).write_text(text)
        run = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, text=True)
    failures = re.findall(r"^FAILED (.*?)(?: - .*)?$", run.stdout, re.MULTILINE)
    return run.returncode, failures[0] if failures else f"exit status {run.returncode}"


def _try(mutation: Mutation) -> tuple[bool, str]:
    """Whether a test caught the mutation, and then that test, or else what happened."""
    sound = (PACKAGE / mutation.file).read_text()
    if sound.count(mutation.sound) != 1:
        return False, f"OUT OF DATE: {mutation.file} must hold {mutation.sound!r} once"
    status, failure = _run_tests(
        mutation.tests.split(), {mutation.file: sound.replace(mutation.sound, mutation.broken)}
    )
    return (True, failure) if status == _TESTS_FAILED else (False, f"NOT CAUGHT ({failure})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="", help="try only the mutations whose names hold this")
    text = parser.parse_args().text
    chosen = [mutation for mutation in MUTATIONS if text in mutation.name]
    if not chosen:
        parser.error(f"no mutation's name holds {text!r}")
    missed, catchers = 0, set()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for mutation, (caught, outcome) in zip(chosen, pool.map(_try, chosen), strict=True):
            print(f"{mutation.name:38} {'caught by ' * caught}{outcome}", flush=True)
            if caught:
                catchers.add(outcome)
            else:
                missed += 1
        groups = [sorted(group) for group in (catchers - {_ON_ARM}, catchers & {_ON_ARM}) if group]
        for status, failure in pool.map(lambda group: _run_tests(group, {}), groups):
            if status:
                print(f"the tests fail with no mutation too: {failure}", file=sys.stderr)
                return 1
    print(f"{len(chosen) - missed} of {len(chosen)} mutations were caught")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
