"""Run a quantized .onnx or .tflite model on inputs from files."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from lowp._bench.feeds import parse_size
from lowp._cli import files
from lowp._model_files import open_session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .onnx or .tflite file")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="FILE in the model's order, NAME=FILE, or X.npz")
    parser.add_argument("-o", "--output", required=True, help="a file; several tensors need a .npz")
    files.add_format_flag(parser)
    parser.add_argument(
        "--size", action="append", metavar="INPUT=1x128", help="an input's shape, where its file and the model lack it"
    )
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
    form, ports = files.output_format(args), session.get_inputs()
    if len(names) != 1 and form != "npz":
        raise ValueError(
            f"--output must end in .npz to hold {names}, but is {args.output!r}; or choose one with --tensor"
        )
    shapes, inputs = dict(map(parse_size, args.size or ())), [port.name for port in ports]
    if unknown := [name for name in shapes if name not in inputs]:
        raise ValueError(f"--size names {unknown[0]!r}, which is no input; choose from {inputs}")
    feeds = files.read_feeds(args.inputs, ports, shapes)
    results = {name: _storable(name, value) for name, value in zip(names, session.run(names, feeds), strict=True)}
    if args.explain:
        print(session.explain(feeds))
    files.write(args.output, form, results)
