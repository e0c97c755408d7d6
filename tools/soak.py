"""Compares random problems with the tests' oracle, on every kernel, until one differs or `--count` are done."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import block_problems
import isa_models
import problems
from core import test_graph_operators as operators
from draws import STAGE_FORMS, Draw
from graph.test_attention import check_appending, check_random_attention
from graph.test_changing_sizes import check_random_layer
from graph.test_float_convolution import check_random_float_convolution
from graph.test_native import check_random_graph
from onnx_models.test_recurrent import check_bits

_SEEDS_PER_BATCH = 500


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


def recurrence(draw: Draw) -> None:
    check_bits(1 + draw.size(70), draw.choice((np.float32, np.int8, np.uint8)))


def cache_append(draw: Draw) -> None:
    check_appending(1 + draw.size(130))


# How often each kind is drawn. Products have the most paths, and are the quickest to check.
# Those that plan a model and run it at changing sizes are the slowest, and each graph compiles kernels of its own.
_SHARES = {
    **dict.fromkeys((*problems.KINDS, any_block_format, model_operator), 40),
    problems.product: 700,
    check_random_layer: 10,
    check_random_attention: 2,
    check_random_float_convolution: 2,
    recurrence: 1,
    cache_append: 1,
    graph: 1,
}


def first_failure(seeds: range) -> str | None:
    """A report on the first of `seeds` whose problem goes wrong. The seed alone decides problem and kernel."""
    kernels = list(isa_models.testable())
    for seed in seeds:
        draw = Draw(seed, STAGE_FORMS)
        (kind,) = draw.choices(list(_SHARES), list(_SHARES.values()))
        kernel = draw.choice(kernels)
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
