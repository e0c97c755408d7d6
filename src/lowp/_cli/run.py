"""Run a quantized .onnx or .tflite model on inputs from files."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowp._cli import files, inputs
from lowp._model_files import open_session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_model_and_inputs(parser)
    parser.add_argument("-o", "--output", required=True, help="a file; several tensors need a .npz")
    files.add_format_flag(parser)
    parser.add_argument(
        "--tensor", action="append", metavar="NAME", help="write this tensor, inner or not, instead; may be repeated"
    )
    parser.add_argument("--explain", action="store_true", help="print each step's operators, kernel and time")


def _storable(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name!r} is a {type(value).__name__}, which no .npy can hold; choose tensors with --tensor")
    return np.asarray(value, str if value.dtype == object else None)


def _joined(name: str, values: Sequence[Any]) -> np.ndarray:
    """The results of several runs, along their batch axis of 1, or else a new axis."""
    arrays = [_storable(name, value) for value in values]
    if len(arrays) == 1:
        return arrays[0]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"{name!r} has the shapes {sorted(shapes)} for these samples; run each on its own")
    return np.concatenate(arrays) if arrays[0].shape[:1] == (1,) else np.stack(arrays)


def run(args: argparse.Namespace) -> None:
    session = open_session(args.model)
    names = list(dict.fromkeys(args.tensor or (port.name for port in session.get_outputs())))
    form, ports = files.output_format(args), session.get_inputs()
    if len(names) != 1 and form != "npz":
        raise ValueError(
            f"--output must end in .npz to hold {names}, but is {args.output!r}; or choose one with --tensor"
        )
    runs = inputs.runs(args, ports)
    outputs = zip(*[session.run(names, feeds) for feeds in runs], strict=True)
    results = {name: _joined(name, values) for name, values in zip(names, outputs, strict=True)}
    if len(runs) > 1:
        print(f"lowp: the model ran on each of {len(runs):,} samples in turn", file=sys.stderr)
    if args.explain:
        print(session.explain(runs[0]))
    files.write(args.output, form, results)
