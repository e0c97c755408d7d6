"""Timing that is fair on a busy machine: contenders take turns, and each keeps its best or its median time."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

_SECONDS_PER_SAMPLE = 0.004
_SAMPLES_PER_TURN = 4
_LONGEST_TURN_SECONDS = 0.2
_SPIN_SECONDS = 0.15  # OpenBLAS's idle workers, the slowest to sleep, spin for about 0.1 s


Stream = Callable[[int], Callable[[Any], int]]
"""For a round's number, it gives a function that makes that round's calls to a contender, and counts them."""


def median_seconds(
    runs: Mapping[str, Any], stream: Stream, rounds: int, *, rival_pools: bool = False
) -> dict[str, float]:
    """Each run's time per call in its median round. Every round has new calls, and a first one is not counted."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds + 1):
        make_calls = stream(turn)
        for name, run in runs.items():
            if rival_pools:
                time.sleep(_SPIN_SECONDS)
            start = time.perf_counter()
            calls = make_calls(run)
            times[name].append((time.perf_counter() - start) / calls)
    return {name: median(seconds[1:]) for name, seconds in times.items()}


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
