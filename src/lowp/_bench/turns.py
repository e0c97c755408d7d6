"""Timing that is fair on a busy machine: contenders take turns, and each keeps its best time."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

_SECONDS_PER_SAMPLE = 0.004
_SAMPLES_PER_TURN = 4
_LONGEST_TURN_SECONDS = 0.2
_SPIN_SECONDS = 0.15  # OpenBLAS's idle workers, the slowest to sleep, spin for about 0.1 s


def _seconds_per_call(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def best_seconds(
    runs: Mapping[str, Callable[[], object]], rounds: int, *, rival_pools: bool = False
) -> dict[str, float]:
    """Each run's shortest time per call. With `rival_pools`, a turn waits for the last one's threads to sleep."""
    best = {name: _seconds_per_call(run, 1) for name, run in runs.items()}
    for _ in range(rounds):
        for name, run in runs.items():
            if rival_pools:
                time.sleep(_SPIN_SECONDS)
            end = time.perf_counter() + _LONGEST_TURN_SECONDS
            for _ in range(_SAMPLES_PER_TURN):
                calls = max(1, int(_SECONDS_PER_SAMPLE / best[name]))
                best[name] = min(best[name], _seconds_per_call(run, calls))
                if time.perf_counter() > end:
                    break
    return best
