"""`lowp bench --gpu`."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from lowp._bench.workload import ProductShape

SHAPES = ["1x4096x4096", "128x384x1536", "512x512x512", "1024x1024x1024"]
_DTYPES = ("float32", "float16", "int8")
_STEPS = ("compute", "upload", "download")


def _torch_with_cublas(adapter: str) -> Any:
    """torch, if it has cuBLAS and lowp runs on an NVIDIA GPU too. Otherwise None."""
    if not ("NVIDIA" in adapter or " on cuda " in adapter) or not importlib.util.find_spec("torch"):
        return None
    import torch

    return torch if torch.version.cuda and torch.cuda.is_available() else None


@contextlib.contextmanager
def _summing_in_float32(torch: Any) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before = settings.allow_tf32, settings.allow_fp16_reduced_precision_reduction
    settings.allow_tf32 = settings.allow_fp16_reduced_precision_reduction = False
    try:
        yield
    finally:
        settings.allow_tf32, settings.allow_fp16_reduced_precision_reduction = before


def _cublas_seconds(torch: Any, m: int, k: int, n: int, dtype: str) -> float:
    """Times cuBLAS with whichever layout of B is faster, since a prepared layer can choose too."""
    from lowp.gpu._timing import best_seconds, operands

    a, b = operands(m, k, n, dtype)
    product = torch.matmul
    if dtype == "int8":  # torch takes no smaller or odder shapes
        a = np.pad(a, ((0, max(32 - m, 0)), (0, -k % 16)))
        b = np.pad(b, ((0, -k % 16), (0, -n % 16)))
        product = torch._int_mm
    left, by_columns = torch.from_numpy(a).cuda(), torch.from_numpy(b.T.copy()).cuda().T
    layouts = [by_columns] if dtype == "int8" else [by_columns, by_columns.contiguous()]
    with _summing_in_float32(torch):
        return min(best_seconds(partial(product, left, right), torch.cuda.synchronize) for right in layouts)


def measure(shapes: list[ProductShape]) -> dict[str, Any]:
    from lowp.gpu._timing import time_product

    for shape in shapes:
        if len(shape.a) != 2:
            raise ValueError(f"--gpu takes shapes MxKxN, not the convolution {shape.name!r}")
    rows = []
    for shape, dtype in tqdm(list(itertools.product(shapes, _DTYPES)), unit="product", leave=False):
        m, k = shape.a
        n = shape.columns
        timing, billions = time_product(m, k, n, np.dtype(dtype)), 2 * m * k * n / 1e9
        torch = _torch_with_cublas(timing["adapter"])
        rows.append(
            {
                "shape": shape.name,
                "dtype": dtype,
                "gops": billions / timing["compute"],
                "layer_gops": billions / timing["layer"],
                "cublas_gops": billions / _cublas_seconds(torch, m, k, n, dtype) if torch else None,
                "seconds": {step: timing[step] for step in _STEPS},
            }
        )
    return {"adapter": timing["adapter"], "shapes": rows}


def print_table(report: dict[str, Any]) -> None:
    has_cublas = any(row["cublas_gops"] for row in report["shapes"])
    print(report["adapter"], end="\n\n")
    peer = f"{'cuBLAS':>11}{'ratio':>7}" if has_cublas else ""
    print(f"{'GOPS':20}{'dtype':8}{'matmul':>11}{'layer':>11}{peer}", *(f"{step + ' ms':>12}" for step in _STEPS))
    for row in report["shapes"]:
        peer = f"{row['cublas_gops']:11.1f}{row['layer_gops'] / row['cublas_gops']:7.2f}" if has_cublas else ""
        times = (f"{row['seconds'][step] * 1e3:12.3f}" for step in _STEPS)
        print(f"{row['shape']:20}{row['dtype']:8}{row['gops']:11.1f}{row['layer_gops']:11.1f}{peer}", *times)
    if has_cublas:
        print("\nThe ratio is the layer's speed over cuBLAS's, through torch, with TF32 off. Both give int8 as int32.")
