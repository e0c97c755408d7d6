"""Multiply two files of integers exactly, through any output stage."""

from __future__ import annotations

import argparse
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

import lowp
from lowp._cli import files
from lowp._cli.tables import number
from lowp._spec.checks import CODES, EIGHT_BIT, INT32, INT48, check_integer, either
from lowp._spec.stages import Stage

_STAGES: dict[str, Callable[..., Stage]] = {
    "accumulator": lowp.Accumulator,
    "fixed-point": lowp.FixedPoint,
    "integer-scale": lowp.IntegerScale,
    "float-scale": lowp.FloatScale,
    "dequantize": lowp.Dequantize,
}
_PRODUCT_VALUES = {
    "a_zero_point": "subtracted from A: one value, or one per row",
    "b_zero_point": "subtracted from B: one value, or one per column",
    "bias": "added to the sums: one value, or one per column",
}
_STAGE_VALUES = {
    "multiplier": "fixed-point, integer-scale",
    "right_shift": "fixed-point, integer-scale",
    "offset": "integer-scale: added before the multiplier",
    "scale": "float-scale, dequantize; fixed-point derives its multiplier and shift from it",
    "zero_point": "fixed-point, float-scale: added to the result",
    "row_scale": "dequantize: one value, or one per row",
    "float_bias": "dequantize: added to the result",
}
_REAL_VALUES = ("scale", "row_scale", "float_bias")
_OPERANDS = {"a": CODES, "b": EIGHT_BIT}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse's own pattern takes -0x80, -1e3 and -inf for flags.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)", re.IGNORECASE)
    parser.epilog = "Each VALUE is a number or a file: .npy, .npz, .csv, .tsv, .txt, .hex, .mem, or raw bytes in .bin."
    parser.add_argument("a", metavar="A", help="shape (..., M, K)")
    parser.add_argument("b", metavar="B", help="shape (..., K, N)")
    parser.add_argument("-o", "--output", required=True, metavar="Y", help="replaced only by a whole result")
    files.add_format_flag(parser)
    for name, dtypes in _OPERANDS.items():
        choices, operand = [*map(str, dtypes)], name.upper()
        parser.add_argument(f"--{name}-dtype", choices=choices, help=f"{operand}'s; hex and raw files need it")
        parser.add_argument(f"--{name}-shape", type=files.parse_shape, metavar="RxC", help=f"{operand}'s, in C order")
    for name, text in _PRODUCT_VALUES.items():
        parser.add_argument(_flag(name), metavar="VALUE", help=text)
    parser.add_argument("--kernel", help="one that `lowp info` lists; all give the same bits")
    stage = parser.add_argument_group("output stage")
    stage.add_argument("--stage", choices=_STAGES, default="accumulator", help="default: accumulator")
    for name, text in _STAGE_VALUES.items():
        stage.add_argument(_flag(name), metavar="VALUE", help=text)
    stage.add_argument("--dtype", help="the result's, such as int8, uint8, int16 or int64; not for dequantize")
    stage.add_argument("--clamp", nargs=2, metavar=("LOW", "HIGH"), help="inclusive; either may be `none`")
    stage.add_argument(
        "--rounding",
        help="fixed-point: double, double_up, single or q15; integer-scale: floor or nearest; "
        "float-scale: even or away",
    )


def _operand(args: argparse.Namespace, name: str) -> np.ndarray:
    dtype, shape = getattr(args, f"{name}_dtype"), getattr(args, f"{name}_shape")
    dtypes = [np.dtype(dtype)] if dtype else _OPERANDS[name]
    wanted = files.Wanted(name.upper(), dtypes, shape, f"--{name}-dtype", f"--{name}-shape", shape is not None)
    return files.read_array(wanted, getattr(args, name))


def _value_file(name: str, path: str) -> np.ndarray:
    """Bits are read as 32-bit words, but a table keeps all of its digits."""
    word, wide = (np.float32, np.float64) if name in _REAL_VALUES else (np.int32, np.int64)
    dtype = np.dtype(word if files.holds_bits(path) else wide)
    return files.read_array(files.Wanted(f"{_flag(name)} (a number or a file)", [dtype]), path)


def _values(args: argparse.Namespace, names: dict[str, str]) -> dict[str, Any]:
    """Those of the flags `names` that were given, as numbers or as arrays from files."""
    values: dict[str, Any] = {}
    for name in names:
        if (text := getattr(args, name)) is not None:
            value = number(text)
            values[name] = _value_file(name, text) if value is None else value
    return values


def _bound(text: str) -> float | None:
    bound = number(text)
    if bound is None and text.lower() != "none":
        raise ValueError(f"each bound of --clamp must be a number or `none`, not {text!r}")
    return bound


def _stage(args: argparse.Namespace) -> Stage:
    clamp = args.clamp and tuple(map(_bound, args.clamp))
    options = {"dtype": args.dtype, "rounding": args.rounding, "clamp": clamp}
    given = _values(args, _STAGE_VALUES) | {name: value for name, value in options.items() if value is not None}
    build = _STAGES[args.stage]
    parameters = dict(inspect.signature(build).parameters)
    if build is lowp.FixedPoint and "scale" in given:
        if given.keys() & {"multiplier", "right_shift"}:
            raise ValueError("--stage fixed-point takes either --scale or --multiplier and --right-shift, not both")
        build = lowp.FixedPoint.from_scale
        del parameters["multiplier"], parameters["right_shift"]
        parameters["scale"] = inspect.signature(build).parameters["scale"]
    if extra := [_flag(name) for name in given if name not in parameters]:
        raise ValueError(
            f"--stage {args.stage} does not take {either(extra)}; choose another --stage, "
            f"or use {either([*map(_flag, parameters)])}"
        )
    if missing := [_flag(name) for name, p in parameters.items() if p.default is p.empty and name not in given]:
        raise ValueError(f"--stage {args.stage} needs {' and '.join(missing)}")
    return build(**given)


def run(args: argparse.Namespace) -> None:
    stage, options = _stage(args), _values(args, _PRODUCT_VALUES)
    a, b = _operand(args, "a"), _operand(args, "b")
    if "bias" in options and np.size(options["bias"]) == 1:
        bias = check_integer("bias", options.pop("bias"), INT48 if a.itemsize > 1 else INT32)
        if 0 not in lowp.explain(a, b).shape:  # an empty b can declare any number of columns
            options["bias"] = np.full(b.shape[-1] if b.ndim > 1 else 1, bias, np.int64)
    try:
        result = lowp.matmul(a, b, output=stage, kernel=args.kernel, **options)
    except OverflowError as error:
        raise OverflowError(f"{error} (for whole sums: --stage accumulator --dtype int64)") from error
    files.write(args.output, files.output_format(args), {"y": result})
