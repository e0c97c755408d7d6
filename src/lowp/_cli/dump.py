"""Write each operator's inputs, weights, parameters, sums and outputs, as vectors for a testbench."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lowp._cli import files, inputs
from lowp._diagnosis.stage_faults import in_fixed_point
from lowp._model_files import open_session
from lowp._operations import Operation
from lowp._operations.arithmetic import Arithmetic
from lowp._operations.trace import RecordedRun, file_stem
from lowp._spec.checks import INT32
from lowp._spec.stages import Accumulator, CodeStage, Dequantize, FixedPoint, FloatScale
from lowp._spec.window import check_window

MANIFEST = "manifest.json"
_SUFFIXES = {"npy": ".npy", "hex": ".hex", "raw": ".bin", "csv": ".csv"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_model_and_inputs(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help=f"a folder for the files and {MANIFEST}")
    parser.add_argument("--format", choices=list(_SUFFIXES), default="npy", help="hex is for $readmemh; default: npy")


def _registers(product: Arithmetic) -> dict[str, np.ndarray]:
    """What a device loads for each output channel. A value that all share is repeated, so one testbench suits all."""
    stage = product.stage
    found: dict[str, Any] = {"bias": np.int32(0) if product.bias is None else product.bias}
    if np.any(product.weights_zero_point):
        found["weights_zero_point"] = np.asarray(product.weights_zero_point, np.int32)
    if isinstance(stage, FixedPoint | FloatScale):
        fixed = stage if isinstance(stage, FixedPoint) else in_fixed_point(stage)
        found |= {name: np.asarray(getattr(fixed, name), np.int32) for name in ("multiplier", "right_shift")}
    if isinstance(stage, FloatScale | Dequantize):
        found["scale"] = np.asarray(stage.scale, np.float64 if getattr(stage, "rounding", "") == "away" else np.float32)
    if isinstance(stage, Dequantize) and stage.float_bias is not None:
        found["float_bias"] = np.asarray(stage.float_bias, np.float32)
    return {role: np.broadcast_to(values, product.channels) for role, values in found.items()}


def _parameters(product: Arithmetic, x: np.ndarray) -> dict[str, Any]:
    stage, window = product.stage, product.window
    found = {"input_zero_point": product.input_zero_point, "stage": type(stage).__name__}
    if isinstance(stage, CodeStage):
        found |= {"rounding": stage.rounding, "clamp": stage._code_limits}
        found["output_zero_point"] = getattr(stage, "zero_point", 0)
    if window and not product.is_transposed:
        sliding = check_window(product.weights.shape, window["stride"], window["padding"], window["dilation"])
        if (image := product.as_input(x)).size == x.size:  # or else `as_input` has padded it
            found |= {**window, "padding": [sliding.padding_for(axis, image.shape[1 + axis]) for axis in (0, 1)]}
    return found


def _sums(product: Arithmetic, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    sums = product.run(x, y.shape, Accumulator(np.int64))
    fits = x.dtype != np.int16 and INT32[0] <= sums.min(initial=0) and sums.max(initial=0) <= INT32[1]
    return sums.astype(np.int32) if fits else sums


def _contents(trace: RecordedRun, operation: Operation) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """An operator's parameters, and its arrays by role."""
    arrays, parameters = trace.arrays(operation.inputs), {}
    if product := trace.arithmetic(operation):
        x, y = arrays["input"], trace.tensor(product.output)
        if not np.array_equal(product.run(x, y.shape), y, equal_nan=True):
            raise RuntimeError(f"the parameters of {operation.name!r} do not give its output; please report this bug")
        arrays |= {"weights": product.stored_weights, **_registers(product), "sums": _sums(product, x, y)}
        parameters = _parameters(product, x)
    return parameters, arrays | trace.arrays(operation.outputs)


def _described(operation: Operation, role: str, array: np.ndarray) -> dict[str, Any]:
    names = operation.inputs | operation.outputs
    found = ({"name": names[role]} if role in names else {}) | {"dtype": array.dtype.name, "shape": array.shape}
    if role in operation.codings and array.dtype.kind != "f":
        found |= dict(zip(("scale", "zero_point"), operation.codings[role], strict=True))
    return found


def _for_json(value: Any) -> Any:
    """JSON has no infinity, so such a number is written as a string."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def _write(trace: RecordedRun, folder: Path, form: str) -> list[dict[str, Any]]:
    layers = []
    for place, operation in enumerate(tqdm(trace.operations, unit="operator", leave=False, disable=None)):
        parameters, arrays = _contents(trace, operation)
        names = {role: file_stem(place, operation, role) + _SUFFIXES[form] for role in arrays}
        for role, array in arrays.items():
            files.write(str(folder / names[role]), form, {role: np.asarray(array, order="C")})
        tensors = {role: _described(operation, role, array) for role, array in arrays.items()}
        entry = {"name": operation.name, "operator": operation.operator, **parameters, "options": operation.parameters}
        layers.append(entry | {"files": names, "tensors": tensors})
    return layers


def run(args: argparse.Namespace) -> None:
    session, folder = open_session(args.model), Path(args.output)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output must be a folder, but {args.output!r} is a file; choose another name")
    trace = RecordedRun(session, inputs.one_run(inputs.runs(args, session.get_inputs())))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".draft", ".lowp-", folder) as draft:
        layers = _write(trace, Path(draft), args.format)
        manifest = {"model": Path(args.model).name, "format": args.format, "layers": layers}
        Path(draft, MANIFEST).write_text(json.dumps(_for_json(manifest), indent=1), "utf-8")
        names = [name for layer in layers for name in layer["files"].values()]
        # No manifest may describe a mixture of two dumps.
        (folder / MANIFEST).unlink(missing_ok=True)
        for name in (*names, MANIFEST):
            os.replace(Path(draft, name), folder / name)
    print(f"Wrote {len(names)} files for {len(layers)} operators; {folder / MANIFEST} lists them.")
