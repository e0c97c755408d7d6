"""One shape's figures for every contender, and the summary of many shapes."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from lowp._bench.contenders import on_lowp, on_numpy
from lowp._bench.peers import PEERS
from lowp._bench.turns import best_seconds
from lowp._bench.workload import ProductShape, Workload

_PEER_TOLERANCE = 1  # each library rounds its output stage in its own way


def race(shape: ProductShape, peers: Sequence[str], *, kernel: str | None, threads: int, rounds: int) -> dict[str, Any]:
    """Each contender's `seconds` per call, its `gops`, its `largest_error` in output codes, and if it is `exact`."""
    layer = Workload.random(shape)
    contenders = {"lowp": on_lowp(layer, kernel)}
    if not layer.is_conv:
        contenders["numpy"] = on_numpy(layer, np.float32)
    contenders |= {name: PEERS[name].build(layer, threads) for name in peers}
    with threadpool_limits(threads, "blas"):
        expected = layer.expected().astype(np.int16)
        seconds = best_seconds({name: c.run for name, c in contenders.items()}, rounds, rival_pools=threads > 1)
    errors = {name: int(np.abs(contender.read() - expected).max()) for name, contender in contenders.items()}
    return {
        name: {
            "seconds": seconds[name],
            "gops": layer.operations / seconds[name] / 1e9,
            "largest_error": error,
            "exact": error <= (0 if name == "lowp" else _PEER_TOLERANCE),
        }
        for name, error in errors.items()
    }


def lead(results: dict[str, Any], *, exact_only: bool) -> float | None:
    """lowp's speed over the fastest peer's. NumPy is no peer, since it skips the output stage."""
    rivals = [r["gops"] for name, r in results.items() if name in PEERS and (r["exact"] or not exact_only)]
    return results["lowp"]["gops"] / max(rivals) if rivals else None


def summarize(leads: Sequence[float | None]) -> dict[str, float] | None:
    known = [value for value in leads if value is not None]
    return {"geometric_mean": geometric_mean(known), "worst": min(known)} if known else None
