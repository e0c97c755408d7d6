"""One model's figures for every runtime, and the report on many models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from lowp._bench import environment, footprint
from lowp._bench.race import summarize
from lowp._bench.runtimes import REFERENCES, RUNTIMES, Feeds, Run
from lowp._bench.turns import Stream, best_seconds, median_seconds

LEAST_COSINE = 0.99  # runtimes round in their own ways, and a deep model spreads the difference


class Case(NamedTuple):
    name: str
    path: Path
    feeds: Callable[[int], Feeds]  # for a seed
    stream: Stream | None = None  # if the sizes change from call to call


def requests(feeds: Callable[[int], Feeds], turn: int, count: int = 16) -> Callable[[Run], int]:
    """A `Stream` of calls that do not depend on each other."""
    batch = [feeds(seed) for seed in range(turn * count, (turn + 1) * count)]
    return lambda run: sum(1 for _ in map(run, batch))


def _is_close(found: Any, expected: Any) -> bool:
    x, y = np.ravel(found), np.ravel(expected)
    if x.shape != y.shape or np.array_equal(x, y) or x.dtype.kind not in "biuf":
        return np.array_equal(x, y)
    x, y = x.astype(float), y.astype(float)
    return bool(x @ y > LEAST_COSINE * np.linalg.norm(x) * np.linalg.norm(y))


def attempt(step: Callable[[], Any]) -> tuple[Any, str | None]:
    """The result, or why there is none. Each runtime has its own exceptions, with no common base."""
    try:
        return step(), None
    except Exception as error:
        return None, " ".join(str(error).split())[:200] or type(error).__name__


def _is_exact(found: Any, expected: Any) -> bool:
    """A float may differ in its last bits, but not by a step of dequantized codes."""
    if found.dtype.kind != "f" or found.shape != expected.shape:
        return np.array_equal(found, expected)
    return np.allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max(initial=0))


def _verdicts(case: Case, runs: dict[str, Run]) -> dict[str, bool | None]:
    """On other inputs than the one run so far, so that no remembered result can pass. State carries over from that."""
    suffix, feeds = case.path.suffix.lower(), case.feeds(2)

    def second_run() -> Any:
        reference = REFERENCES[suffix].loader(case.path)(feeds, 1)
        reference(case.feeds(1))
        return reference(feeds)

    expected, _ = attempt(second_run)

    def is_right(name: str) -> bool:
        found = runs[name](feeds)
        agree = _is_exact if (name, suffix) == ("lowp", ".tflite") else _is_close
        return len(found) == len(expected) and all(map(agree, found, expected))

    return {name: None if expected is None else is_right(name) for name in runs}


def race(case: Case, peers: Sequence[str], *, threads: int, rounds: int, with_load: bool) -> dict[str, Any]:
    """A peer that cannot run the model is noted and left out. A wrong one still counts."""
    feeds, runs, refusals = case.feeds(1), dict[str, Run](), {}

    def start(name: str) -> None:
        run = RUNTIMES[name].loader(case.path)(feeds, threads)
        run(feeds)
        runs[name] = run

    start("lowp")
    for name in (name for name in peers if case.path.suffix.lower() in RUNTIMES[name].suffixes):
        if reason := attempt(partial(start, name))[1]:
            refusals[name] = reason
    verdicts = _verdicts(case, runs)
    if case.stream:
        seconds = median_seconds(runs, case.stream, rounds, rival_pools=threads > 1)
    else:
        calls = {name: partial(run, feeds) for name, run in runs.items()}
        seconds = best_seconds(calls, rounds, rival_pools=threads > 1)
    results = {
        name: {"seconds": seconds[name], "right": is_right}
        | (footprint.measure(name, case.path, feeds, threads) if with_load else {})
        for name, is_right in verdicts.items()
    }
    rivals = [seconds[name] for name in runs if name != "lowp"]
    return {
        "model": case.name,
        "inputs": {name: list(value.shape) for name, value in feeds.items()},
        "sizes_change": case.stream is not None,
        "results": results,
        "refusals": refusals,
        "over_fastest_peer": min(rivals) / seconds["lowp"] if rivals else None,
    }


def report(
    cases: Sequence[Case], peers: Sequence[str], *, threads: int, rounds: int, with_load: bool
) -> dict[str, Any]:
    options: dict[str, Any] = {"threads": threads, "rounds": rounds, "with_load": with_load}
    rows = [race(case, peers, **options) for case in tqdm(cases, unit="model", leave=False)]
    return environment.describe(None, threads, (RUNTIMES[name].package for name in peers)) | {
        "models": rows,
        "over_fastest_peer": summarize([row["over_fastest_peer"] for row in rows]),
    }
