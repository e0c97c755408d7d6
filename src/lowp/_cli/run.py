"""Run a quantized .onnx or .tflite model on inputs from .npy or .npz files."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from lowp._cli import files
from lowp._model_files import open_session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .onnx or .tflite file")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="X.npy in the model's order, NAME=X.npy, or X.npz")
    parser.add_argument("-o", "--output", required=True, help="a .npy, or a .npz, which several tensors need")
    parser.add_argument(
        "--tensor", action="append", metavar="NAME", help="write this tensor, inner or not, instead; may be repeated"
    )
    parser.add_argument("--explain", action="store_true", help="print each step's operators, kernel and time")


def _storable(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name!r} is a {type(value).__name__}, which no .npy can hold; choose tensors with --tensor")
    return np.asarray(value, str if value.dtype == object else None)


def run(args: argparse.Namespace) -> None:
    session = open_session(args.model)
    names = list(dict.fromkeys(args.tensor or (port.name for port in session.get_outputs())))
    if len(names) != 1 and not files.is_archive(args.output):
        raise ValueError(
            f"--output must end in .npz to hold {names}, but is {args.output!r}; or choose one with --tensor"
        )
    feeds = files.read_feeds(args.inputs, [port.name for port in session.get_inputs()])
    results = {name: _storable(name, value) for name, value in zip(names, session.run(names, feeds), strict=True)}
    if args.explain:
        print(session.explain(feeds))
    if files.is_archive(args.output):
        files.write_arrays(args.output, results)
    else:
        files.write_array(args.output, results[names[0]])
