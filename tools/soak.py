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

import block_problems
import isa_models
import problems
from core import test_graph_operators as operators
from draws import STAGE_FORMS, Draw
from graph.test_changing_sizes import check_random_layer
from graph.test_native import check_random_graph

_SEEDS_PER_BATCH = 500
_SEEDS_PER_GRAPH = 1000  # each graph compiles kernels of its own


def any_block_format(draw: Draw) -> None:
    block_problems.block_dense(draw, draw.choice(block_problems.FORMS))


def model_operator(draw: Draw) -> None:
    if draw.chance(0.3):
        operators.check_pool(draw, *draw.choice(operators.POOLINGS))
    elif draw.chance(0.5):
        operators.check_gather(draw, draw.choice(("int64", "int32", "uint8")))
    else:
        operators.check_random_product(draw)


def graph(draw: Draw) -> None:
    check_random_graph(draw.getrandbits(32))


# Products have the most paths, and are the quickest to check.
_MIX = (*[problems.product] * 12, *problems.KINDS, any_block_format, model_operator, check_random_layer)


def first_failure(seeds: range) -> str | None:
    """A report on the first of `seeds` whose problem goes wrong. The seed alone decides problem and kernel."""
    kernels = list(isa_models.testable())
    for seed in seeds:
        draw = Draw(seed, STAGE_FORMS)
        kind, kernel = draw.choice(_MIX) if seed % _SEEDS_PER_GRAPH else graph, draw.choice(kernels)
        with pytest.MonkeyPatch.context() as patch:
            isa_models.select(kernel, patch)
            try:
                kind(draw)
            except (Exception, pytest.fail.Exception):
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
