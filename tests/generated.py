"""The modules that lowp can generate, as the IR diff finds them."""

import itertools
import runpy
from pathlib import Path

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools/diff_ir.py"))


def some_modules(kernel, architecture="x86_64"):
    """Every generator, with its first and last variants."""
    cases = (case for case in TOOL["cases"]() if case.kernel == kernel)
    for _, same_generator in itertools.groupby(cases, lambda case: (case.generator, case.subject)):
        variants = [case for case in same_generator if {"x86_64", "aarch64"} & set(case.variant) <= {architecture}]
        yield from dict.fromkeys((variants[0], variants[-1]))
