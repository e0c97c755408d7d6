"""Each layer of a model on lowp and on other runtimes, from the same input codes."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lowp._bench.models import attempt
from lowp._bench.runtimes import RUNTIMES, Feeds
from lowp._check import Part
from lowp._check.product import FoundProduct, products
from lowp._check.slack import slack
from lowp._diagnosis.diagnose import MAX_RESULTS
from lowp._graph.session import BaseSession
from lowp._model_files import open_session

_FLOAT_STEPS = 255  # a float output is compared as if its range were 8-bit codes


def codes_apart(found: np.ndarray, expected: np.ndarray, allowed: float = 0) -> np.ndarray:
    """Beyond what is `allowed`."""
    apart = np.maximum(np.abs(found.astype(float) - expected) - allowed, 0)
    if expected.dtype.kind == "f":
        step = (float(expected.max(initial=0)) - float(expected.min(initial=0))) / _FLOAT_STEPS
        apart = np.nan_to_num(np.rint(apart / (step or 1)), nan=_FLOAT_STEPS, posinf=_FLOAT_STEPS)
    return apart


def far_channels(apart: np.ndarray) -> list[int]:
    return np.flatnonzero((apart > 1).reshape(-1, apart.shape[-1]).any(axis=0)).tolist()


def _on_peer(peer: str, path: Path, feeds: Feeds, expected: np.ndarray) -> np.ndarray:
    found = np.asarray(RUNTIMES[peer].loader(path)(feeds, 1)(feeds)[0])
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"it gives {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}")
    return found


def _result(found: np.ndarray, expected: np.ndarray, allowed: float, product: FoundProduct | None) -> dict[str, Any]:
    apart = codes_apart(found, expected, allowed)
    result = {"differing": int(np.count_nonzero(apart)), "largest": int(apart.max(initial=0))}
    if not apart.any() or product is None:
        return result | {"channels": [], "causes": []}
    channels = far_channels(product.arranged(apart))
    has_cause = found.dtype.kind != "f" and found.size <= MAX_RESULTS
    return result | {"channels": channels, "causes": product.causes(found) if has_cause else []}


def blank_row(name: str, operator: str) -> dict[str, Any]:
    unknown = dict.fromkeys(("outputs", "can_saturate", "can_wrap"))
    return {"name": name, "operator": operator, **unknown, "wrapping_channels": [], "results": {}, "refusals": {}}


def _row(part: Part, path: Path, feeds: Feeds, peers: Sequence[str]) -> dict[str, Any]:
    path.write_bytes(part.cut(feeds))
    row, session = blank_row(part.name, part.operator), open_session(path)
    try:
        expected = session.run(None, feeds)[0]
    except OverflowError as error:
        expected, row["refusals"]["lowp"] = None, str(error)
    if found := products(session, feeds):
        row["can_saturate"] = any(product.can_saturate() for product in found)
        row["wrapping_channels"] = sorted({channel for product in found for channel in product.wrapping_channels()})
        row["can_wrap"] = bool(row["wrapping_channels"])
    if expected is None:
        return row | {"can_wrap": True}
    last = next((product for product in found if product.views is not None), None)
    allowed = slack(session, None, feeds)[0] if peers and expected.dtype.kind == "f" else 0
    for peer in peers:
        observed, reason = attempt(partial(_on_peer, peer, path, feeds, expected))
        if reason:
            row["refusals"][peer] = reason
        else:
            row["results"][peer] = _result(observed, expected, allowed, last)
    return row | {"outputs": expected.size}


def _inputs(session: BaseSession, parts: Sequence[Part], feeds: Feeds) -> Mapping[str, np.ndarray]:
    names = list(dict.fromkeys(name for part in parts for name in part.inputs))
    free = {name: x for name, x in feeds.items() if name not in session._fixed}
    return dict(zip(names, map(np.asarray, session.run(names, free)), strict=True)) if names else {}


def layers(path: Path, session: BaseSession, feeds: Feeds, peers: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each of `session.lowp_nodes`."""
    suffix = path.suffix.lower()
    cutter = importlib.import_module(f"lowp._check.{suffix[1:]}_parts")
    parts = [part for part in cutter.parts(path, set(session.lowp_nodes)) if part.inputs]
    tensors, rows = _inputs(session, parts, feeds), []
    with tempfile.TemporaryDirectory() as folder:
        for index, part in enumerate(tqdm(parts, unit="layer", leave=False, disable=None)):
            file = Path(folder, f"{index}{suffix}")
            rows.append(_row(part, file, {name: tensors[name] for name in part.inputs}, peers))
            file.unlink()
    checked = {part.name for part in parts}
    refusal = {"refusals": {"lowp": "it is in a subgraph, or has only constant inputs"}}
    return rows + [blank_row(name, "") | refusal for name in session.lowp_nodes if name not in checked]
