"""`lowp check --device`: a folder of a device's outputs, and what is said of the first that differs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lowp._check.compare import blank_row
from lowp._check.device import DeviceFollower
from lowp._cli import files
from lowp._cli.inputs import Feeds
from lowp._model_files import open_session
from lowp._operations.trace import RecordedRun, file_stem
from lowp._spec.checks import printable

DEVICE = "device"


def _listing(folder: str) -> dict[str, list[str]]:
    """The paths of the files that lowp can read, by their stems."""
    try:
        paths = [Path(folder, name) for name in sorted(os.listdir(folder))]
    except OSError as error:
        raise OSError(
            f"--device must be a folder of outputs, but {folder!r} cannot be read: {error.strerror}"
        ) from error
    found: dict[str, list[str]] = {}
    for path in paths:
        if path.suffix.lower() in files.INPUT_FORMATS:
            found.setdefault(path.stem, []).append(str(path))
    return found


def _read(paths: list[str], like: np.ndarray) -> np.ndarray:
    """A file's values are taken in the order that it has them, so that a wrong order is found as a fault."""
    if len(paths) > 1:
        raise ValueError(f"--device has several files for one output, {paths}; keep only the device's")
    y = files.read_array(files.Wanted("the device's output", [like.dtype]), paths[0])
    if y.size != like.size:
        raise ValueError(
            f"{paths[0]!r} has {y.size:,} values, but that output has {like.size:,}, in the shape {like.shape}; "
            "check that the device finished it, and for this input"
        )
    with np.errstate(invalid="ignore"):
        typed = y.astype(like.dtype) if y.dtype.kind in "biuf" else None
    if typed is None or (like.dtype.kind != "f" and not np.array_equal(typed, y)):
        raise ValueError(
            f"{paths[0]!r} must hold values of {like.dtype}, as that output does; its {y.dtype} are others"
        )
    return typed.reshape(like.shape)


def rows(model: str, feeds: Feeds, folder: str) -> list[dict[str, Any]]:
    """One for each operator. It has no result if the folder has none of its outputs."""
    listing, session = _listing(folder), open_session(model)
    trace = RecordedRun(session, feeds)
    stems = [
        {name: file_stem(place, operation, role) for role, name in operation.outputs.items() if name in trace.tensors}
        for place, operation in enumerate(trace.operations)
    ]
    wanted = [stem for some in stems for stem in some.values()]
    if listing.keys().isdisjoint(wanted):
        raise ValueError(
            f"--device {folder!r} has no output of this model; name its files as `lowp dump` does, "
            f"such as {next(iter(wanted), 'output')}.hex or .npy"
        )
    for stem in sorted(stem for stem in listing.keys() - set(wanted) if stem.endswith("_output")):
        files.note(listing[stem][0], "it is no output of this model, and is passed over")
    device, found = DeviceFollower(Path(model), type(session), trace), []
    for place, operation in enumerate(tqdm(trace.operations, unit="operator", leave=False, disable=None)):
        given = {
            name: _read(listing[stem], trace.tensors[name]) for name, stem in stems[place].items() if stem in listing
        }
        row = blank_row(operation.name, operation.operator)
        row |= {"place": place, "outputs": sum(trace.tensors[name].size for name in stems[place])}
        if result := device.compare(operation, given):
            row["results"][DEVICE] = result
        found.append(row)
    return found


def merged(operators: list[dict[str, Any]], products: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows of `operators`, with what those of `products` add."""
    left, found = list(products), []
    for row in operators:
        if other := next((other for other in left if other["name"] == row["name"]), None):
            left.remove(other)
            row = (
                other
                | {key: row[key] for key in ("operator", "place", "outputs")}
                | {"results": row["results"] | other["results"]}
            )
        found.append(row)
    return found + left


def differing(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in found if row["results"].get(DEVICE, {}).get("differing")]


def print_first(row: dict[str, Any]) -> None:
    result = row["results"][DEVICE]
    print(
        printable(f"The first layer that differs on the device is {row['place']:03}, {row['operator']} {row['name']}.")
    )
    print(
        result["report"]
        or f"{result['differing']:,} of {row['outputs']:,} results differ, by at most {result['largest']}."
    )
    if not result["causes"] and not result["inputs_are_seen"]:
        print("The device gave no file for this layer's input, so the fault may be in an earlier layer.")
