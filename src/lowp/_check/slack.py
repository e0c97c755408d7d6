"""How far apart two right results of a layer can be, if each runtime quantizes its float input in its own way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from lowp._graph.session import BaseSession

_LARGEST_CODE = 127
_TRIALS = 4
_MARGIN = 1.5  # since a few trials do not find the very largest move


def slack(session: BaseSession, names: Sequence[str] | None, feeds: Mapping[str, np.ndarray]) -> list[float]:
    """For each output of a layer, about the most that it moves when each input moves by up to one 8-bit code.

    That is 0 unless it is an integer layer from floats to floats. The first of `feeds` is its input.
    """

    def run(changed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        session.reset()
        return list(map(np.asarray, session.run(names, {**feeds, **changed})))

    results = run({})
    moves = [0.0] * len(results)
    source, x = next(iter(feeds.items()), ("", np.zeros(0, int)))
    if x.dtype.kind != "f" or not session.lowp_nodes:
        return moves
    rng, code = np.random.default_rng(0), _largest_finite(x) / _LARGEST_CODE
    for _ in range(_TRIALS):
        nudged = (x + code * rng.uniform(-1, 1, x.shape)).astype(x.dtype)
        for index, (moved, y) in enumerate(zip(run({source: nudged}), results, strict=True)):
            if y.dtype.kind == "f":
                with np.errstate(invalid="ignore"):
                    moves[index] = max(moves[index], _MARGIN * _largest_finite(moved - y))
    return moves


def _largest_finite(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))
