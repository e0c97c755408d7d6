"""`lowp bench --gpu`."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from tqdm import tqdm

from lowp._bench.workload import Shape

SHAPES = ["1x4096x4096", "128x384x1536", "512x512x512", "1024x1024x1024"]
_DTYPES = ("float32", "float16", "int8")
_STEPS = ("compute", "upload", "download")


def measure(shapes: list[Shape]) -> dict[str, Any]:
    from lowp.gpu._timing import time_product

    for shape in shapes:
        if len(shape.a) != 2:
            raise ValueError(f"--gpu takes shapes MxKxN, not the convolution {shape.name!r}")
    rows = []
    for shape, dtype in tqdm(list(itertools.product(shapes, _DTYPES)), unit="product", leave=False):
        (m, k), n = shape.a, shape.columns
        timing = time_product(m, k, n, np.dtype(dtype))
        gops, seconds = 2 * m * k * n / timing["compute"] / 1e9, {step: timing[step] for step in _STEPS}
        rows.append({"shape": shape.name, "dtype": dtype, "gops": gops, "seconds": seconds})
    return {"adapter": timing["adapter"], "shapes": rows}


def print_table(report: dict[str, Any]) -> None:
    print(report["adapter"], end="\n\n")
    print(f"{'shape':20}{'dtype':8}{'GOPS':>9}", *(f"{step + ' ms':>12}" for step in _STEPS))
    for row in report["shapes"]:
        times = (f"{row['seconds'][step] * 1e3:12.3f}" for step in _STEPS)
        print(f"{row['shape']:20}{row['dtype']:8}{row['gops']:9.1f}", *times)
