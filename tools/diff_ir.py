"""Compares the IR that every generator writes, for every kernel, between two commits. A refactor should change none.

Generators are found by their signatures, so no list of them can fall behind. Exits with 1 if anything differs.
"""

from __future__ import annotations

import argparse
import difflib
import importlib
import inspect
import itertools
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_CODE_STAGES = (
    "double_rounding",
    "scaled_down",
    "scaled_down_once",
    "single_rounding",
    "q15_rounding",
    "integer_scale",
    "float32_scale",
    "float64_scale",
)
# The values of each generator argument that is no bool, by its name. A tuple holds the fields of its annotated type.
VARIANTS: dict[str, list[Any]] = {
    "kind": [
        *itertools.product(_CODE_STAGES, (1, 2)),
        *itertools.product(("accumulator", "double_rounding", "single_rounding", "dequantize"), [4]),
        ("accumulator", 8),
        ("float32_scale", 1, True),
    ],
    "source": [(32, True, True), (32, True, False), (32, False, False), (64, True, False)],
    "group": [1, 2, 4],
    "planes": [1, 2],
    "vectors": [1, 4],
    "architecture": ["x86_64", "aarch64"],
    "size": [2, 4, 8],
    "result_bytes": [4, 8],
    "element_bytes": [1, 2, 4, 8],
    "pooling": [("max", "uint8", "uint8"), ("max", "float32", "float32"), ("sum", "int8", "int32")],
    "form": [
        (4, 4, False, 32, False, 0, 2),  # Q4_0
        (8, 4, False, 32, False, 0, 4),  # the same, unpacked
        (8, 8, False, 32, False, 2, 0),
        (4, 8, True, 32, False, 0, 2),  # IQ4_NL
        (6, 6, False, 16, False, 2, 1),  # Q6_K
        (5, 5, False, 32, True, 2, 1),  # Q5_K
    ],
    "height": [1, 4],
    "cell": [((("load", "float32", (), 0), ("load", "float32", (), 2), ("add", "float32", (0, 1), 0)), (2,), 1, 1)],
    "dtype": ["float32", "int64"],
    "arithmetic": [(False, True), (True, False)],
    "segment": [16, 32],
    "widths": [(64, 32, 16, 8, 4, 2, 1, 0), (4,)],
    "index_dtype": ["uint8", "int32", "int64"],
}


class Case(NamedTuple):
    """`generator(module, subject, *variant)` writes one module."""

    kernel: str
    generator: Callable[..., None]
    subject: Any  # an instruction set or a microkernel
    variant: tuple[Any, ...]

    def __str__(self) -> str:
        subject = type(self.subject).__name__ + str(getattr(self.subject, "vectors", ""))
        return f"{self.kernel} {subject} {self.generator.__name__}({', '.join(map(str, self.variant))})"


def generators() -> Iterator[Callable[..., None]]:
    """Each public function of the CPU back end that takes a `Module` and returns nothing."""
    package = importlib.import_module("lowp._cpu")
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if ".host." in found.name:  # each of these imports only on its own system
            continue
        for name, function in inspect.getmembers(importlib.import_module(found.name), inspect.isfunction):
            kinds = list(function.__annotations__.values())
            is_own = function.__module__ == found.name and not name.startswith("_")
            if is_own and kinds[:1] == ["Module"] and kinds[-1] == "None":
                yield function


def _subjects(kind: type) -> Iterator[tuple[str, Any]]:
    """Every kernel's instruction set or microkernels, whichever are of this type."""
    try:
        table = importlib.import_module("lowp._cpu.kernels").TABLE
        parts = [(row.name, part) for row in table for part in dict.fromkeys((row.isa, *row.microkernels.values()))]
        parts += [(row.name, row.fallback.for_bytes) for row in table if getattr(row, "fallback", None)]
    except ModuleNotFoundError:  # in the first release, a kernel is its instruction set
        parts = [(isa.name, isa) for isa in importlib.import_module("lowp._cpu.isa").REGISTRY]
    return ((name, part) for name, part in parts if isinstance(part, kind))


def _expressions() -> list[Any]:
    """Row kernels with each kind of load, store and pass."""
    rows = importlib.import_module("lowp._cpu.ops.rows.expression")
    node = getattr(rows, "ExpressionNode", None) or rows.Node  # its name in older commits
    nodes = [
        node("load", "uint8"),
        node("look_up", "int8", (0,), 8),
        node("cast", "int32", (1,)),
        node("constant", "int32"),
        node("high_multiply", "int32", (2, 3)),
        node("cast", "float32", (4,)),
        node("max", "float32", (5,)),
        node("fma", "float32", (5, 5, 6)),
        node("sum", "float32", (7,)),
        node("divide", "float32", (7, 8)),
    ]
    return [
        rows.Expression(tuple(nodes), (rows.Store(9, 1),), (rows.Access(True, next_column),) * 2, across)
        for across, next_column in itertools.product((False, True), (rows.NEXT, rows.STRIDED))
    ]


def _values(parameter: inspect.Parameter, subject: Any) -> list[Any]:
    if parameter.name == "strips":
        return sorted({1, subject.tile_strips})
    if parameter.name == "expression":
        return _expressions()
    if parameter.annotation is bool:
        return [False, True]
    values, fields = VARIANTS[parameter.name], getattr(parameter.annotation, "_fields", None)
    return [parameter.annotation(*value) for value in values if len(value) <= len(fields)] if fields else values


def cases() -> Iterator[Case]:
    for generator in generators():
        _, subject, *others = inspect.signature(generator, eval_str=True).parameters.values()
        for kernel, part in _subjects(subject.annotation):
            for variant in itertools.product(*(_values(parameter, part) for parameter in others)):
                yield Case(kernel, generator, part, variant)


def _dump() -> dict[str, str]:
    """The text of every function that the importable lowp can generate."""
    texts = {}
    for case in cases():
        module = case.generator.__globals__["Module"]()
        try:
            case.generator(module, case.subject, *case.variant)
        except (AttributeError, IndexError, ValueError) as error:  # a variant that is newer than this commit
            texts[f"{case}: fails"] = repr(error)
        else:
            texts |= {f"{case}: {function.name}": str(function) for function in module.functions}
    return texts


def _functions_at(commit: str | None) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
            subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        environment = os.environ | {"PYTHONPATH": str(Path(folder if commit else ROOT, "src"))}
        return json.loads(subprocess.check_output([sys.executable, __file__, "--dump"], env=environment))


def _unnumbered(text: str) -> list[str]:
    """Lines without the numbers of values and labels, which one new instruction would all change."""
    return re.sub(r"(%[a-z]+|^[a-z]+)\d+", r"\1", text, flags=re.MULTILINE).splitlines()


def differences(old: dict[str, str], new: dict[str, str], shows_lines: bool) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            yield f"{'added' if name not in old else 'removed' if name not in new else 'changed'} {name}"
            if shows_lines and name in old and name in new:
                yield from difflib.unified_diff(_unnumbered(old[name]), _unnumbered(new[name]), lineterm="")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit (default: %(default)s)")
    parser.add_argument("new", nargs="?", help="another (default: the working tree)")
    parser.add_argument("--lines", metavar="TEXT", help="show the changed lines of functions whose names hold this")
    parser.add_argument("--dump", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.dump:
        json.dump(_dump(), sys.stdout)
        return 0
    old, new = (
        {name: text for name, text in _functions_at(commit).items() if (args.lines or "") in name}
        for commit in (args.old, args.new)
    )
    lines = list(differences(old, new, args.lines is not None))
    print(*lines, f"{sum(old.get(name) == text for name, text in new.items())} of {len(new)} are unchanged", sep="\n")
    return int(old != new)


if __name__ == "__main__":
    sys.exit(main())
