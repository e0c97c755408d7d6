"""Multiply two int8 or uint8 .npy files exactly, through any output stage."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import lowp
from lowp._cli.files import read_array, write_array
from lowp._spec.checks import INT32, check_integer, either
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
_NUMBER_FORMS: list[Callable[[str], float]] = [int, partial(int, base=0), float]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse's own pattern takes -0x80, -1e3 and -inf for flags.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)", re.IGNORECASE)
    parser.epilog = "Each VALUE is a number or a .npy file."
    parser.add_argument("a", metavar="A.npy", help="shape (..., M, K)")
    parser.add_argument("b", metavar="B.npy", help="shape (..., K, N)")
    parser.add_argument("-o", "--output", required=True, metavar="Y.npy", help="replaced only by a whole result")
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


def _number(text: str) -> float | None:
    for form in _NUMBER_FORMS:
        with contextlib.suppress(ValueError):
            return form(text)
    return None


def _values(args: argparse.Namespace, names: dict[str, str]) -> dict[str, Any]:
    """Those of the flags `names` that were given, as numbers or as arrays from files."""
    values: dict[str, Any] = {}
    for name in names:
        if (text := getattr(args, name)) is not None:
            number = _number(text)
            values[name] = read_array(f"{_flag(name)} (a number or a .npy file)", text) if number is None else number
    return values


def _bound(text: str) -> float | None:
    number = _number(text)
    if number is None and text.lower() != "none":
        raise ValueError(f"each bound of --clamp must be a number or `none`, not {text!r}")
    return number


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
    a, b = read_array("A", args.a), read_array("B", args.b)
    if "bias" in options and np.size(options["bias"]) == 1:
        bias = check_integer("bias", options.pop("bias"), INT32)
        if 0 not in lowp.explain(a, b).shape:  # an empty b can declare any number of columns
            options["bias"] = np.full(b.shape[-1] if b.ndim > 1 else 1, bias, np.int32)
    try:
        result = lowp.matmul(a, b, output=stage, kernel=args.kernel, **options)
    except OverflowError as error:
        raise OverflowError(f"{error} (for whole sums: --stage accumulator --dtype int64)") from error
    write_array(args.output, result)
