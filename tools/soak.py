"""Compares random problems with the tests' oracle, on every kernel, until one differs or `--count` are done."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import isa_models
import problems
from draws import STAGE_FORMS, Draw

_SEEDS_PER_BATCH = 500
# Products have the most paths, and are the quickest to check.
_MIX = (*[problems.product] * 12, *problems.KINDS)


def first_failure(seeds: range) -> str | None:
    """A report on the first of `seeds` whose problem goes wrong. The seed alone decides problem and kernel."""
    kernels = list(isa_models.testable())
    for seed in seeds:
        draw = Draw(seed, STAGE_FORMS)
        kind, kernel = draw.choice(_MIX), draw.choice(kernels)
        with pytest.MonkeyPatch.context() as patch:
            isa_models.select(kernel, patch)
            try:
                kind(draw)
            except Exception:
                return (
                    f"{traceback.format_exc()}\n{kind.__name__} failed on {kernel}; repeat with --seed {seed} --count 1"
                )
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000, help="how many problems (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the first problem; each next one adds 1")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    options = parser.parse_args()

    seeds = range(options.seed, options.seed + options.count)
    batches = [seeds[first : first + _SEEDS_PER_BATCH] for first in range(0, len(seeds), _SEEDS_PER_BATCH)]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool, tqdm(total=len(seeds), disable=None) as bar:
        for batch, failure in zip(batches, pool.map(first_failure, batches), strict=True):
            if failure:
                pool.shutdown(cancel_futures=True)
                tqdm.write(failure, file=sys.stderr)
                return 1
            bar.update(len(batch))
    print(f"{len(seeds):,} problems equal the oracle, on {', '.join(isa_models.testable())}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
