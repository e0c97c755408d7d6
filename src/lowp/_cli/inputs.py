"""From the files that a user has to the feeds that a model takes, for one run or for several."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lowp._bench.feeds import parse_size
from lowp._cli import files, media

if TYPE_CHECKING:
    from lowp._graph.session import Port

Feeds = dict[str, np.ndarray]


def add_conversions(parser: argparse.ArgumentParser) -> None:
    media.add_arguments(parser)
    parser.add_argument("--quantize", action="store_true", help="files hold real values, for inputs that are codes")


def add_model_and_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .onnx or .tflite file")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="FILE in the model's order, NAME=FILE, or X.npz")
    parser.add_argument(
        "--size", action="append", metavar="INPUT=1x128", help="an input's shape, where its file and the model lack it"
    )
    add_conversions(parser)


def _first(is_marked: np.ndarray) -> list[int]:
    return [int(index) for index in np.unravel_index(is_marked.argmax(), is_marked.shape)]


def _quantized(port: Port, reals: np.ndarray) -> np.ndarray:
    assert port.dtype is not None
    if not isinstance(port.scale, float) or not isinstance(port.zero_point, int):
        raise ValueError(
            f"input {port.name!r} is {port.dtype} without one scale, so real values have no codes; pass codes"
        )
    if np.isnan(reals).any():
        raise ValueError(f"input {port.name!r} is NaN at {_first(np.isnan(reals))}, which has no code; fill it in")
    low, high = files.value_limits(port.dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(np.divide(reals, port.scale, dtype=np.float32)).astype(float) + port.zero_point
    # The end of a range such as -1 to 1 is often just one code too far.
    if outside := np.count_nonzero((steps < low - 1) | (steps > high + 1)):
        ends = " to ".join(f"{(end - port.zero_point) * port.scale:.3g}" for end in (low, high))
        files.note(port.name, f"{outside:,} of its {steps.size:,} values are outside {ends}, and are clamped")
    return steps.clip(low, high).astype(port.dtype)


def _of_floats(port: Port, x: np.ndarray, are_reals: bool) -> np.ndarray:
    """Converts floats to the port's dtype."""
    name, dtype = f"input {port.name!r}", port.dtype
    if dtype is None or dtype.kind not in "biuf":
        return x
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = x.astype(dtype, copy=False)
        if (overflows := np.isinf(rounded) & np.isfinite(x)).any():
            raise ValueError(f"{name} is {x[overflows][0]} at {_first(overflows)}, which is too large for {dtype}")
        if np.isnan(x).any():
            files.note(port.name, f"it is NaN at {_first(np.isnan(x))}, so the results may mean nothing")
        return rounded
    if are_reals:
        return _quantized(port, x)
    low, high = files.value_limits(dtype)
    if (is_unfit := (x != np.rint(x)) | (x < low) | (x >= high + 1)).any():
        fix = "pass --quantize if the file holds real values" if port.scale else "save it as integers"
        raise ValueError(f"{name} must be {dtype}, but is {x[is_unfit][0]} at {_first(is_unfit)}; {fix}")
    if port.scale:
        files.note(port.name, "its whole numbers are read as codes; if they are real values, pass --quantize")
    return x.astype(dtype)


def _sizes(port: Port) -> list[int | None] | None:
    return None if port.shape is None else [size if isinstance(size, int) else None for size in port.shape]


def _fits(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    return len(shape) == len(sizes) and all(size in (None, n) for n, size in zip(shape, sizes, strict=True))


def _samples(port: Port, x: np.ndarray) -> list[np.ndarray]:
    """The feed of each run. Any array that is not understood is left for the session to refuse."""
    sizes = _sizes(port)
    if not sizes or _fits(x.shape, sizes) or not x.size:
        return [x]
    if sizes[0] not in (1, None):
        return list(x) if _fits(x.shape[1:], sizes) else [x]
    # A last axis of one channel is as often left out as the batch's.
    for one in (x, x[..., None]) if sizes[-1] == 1 else (x,):
        if _fits(one.shape, sizes[1:]):
            return [one[None]]
        if _fits(one.shape[1:], sizes[1:]):
            return [one] if sizes[0] is None else list(one[:, None])
        if _fits(one.shape[1:], sizes):
            return list(one)
    return [x]


def _as_read(port: Port, quantizes: bool) -> Port:
    """A file with no shape of its own may hold several samples, if no other size is free."""
    sizes = _sizes(port) or []
    if len(sizes) > 1 and sizes[0] == 1 and None not in sizes:
        port = port._replace(shape=[None, *sizes[1:]])
    return port._replace(dtype=np.dtype(np.float32)) if quantizes and port.scale else port


def _read(
    texts: Sequence[str], ports: Mapping[str, Port], shapes: Mapping[str, Sequence[int]], args: argparse.Namespace
) -> dict[str, list[np.ndarray]]:
    from_media = set()

    def read_file(name: str, wanted: files.Wanted, path: str) -> np.ndarray:
        if not media.is_media(path):
            return files.read_array(wanted._replace(takes_nan=False), path)
        from_media.add(name)
        return media.read(ports[name], [*shapes[name]] if name in shapes else _sizes(ports[name]), path, args)

    samples = {}
    as_read = [_as_read(port, args.quantize) for port in ports.values()]
    for name, x in files.read_feeds(texts, as_read, shapes, read_file).items():
        if (port := ports.get(name)) and x.dtype.kind == "f":
            x = _of_floats(port, x, name in from_media or bool(args.quantize and port.scale))
        samples[name] = _samples(port, x) if port else [x]
    return samples


def read(
    texts: Sequence[str], ports: Sequence[Port], shapes: Mapping[str, Sequence[int]], args: argparse.Namespace
) -> list[Feeds]:
    """The feeds of each run. `args` has the flags of `add_conversions`."""
    by_name = {port.name: port for port in ports}
    if args.quantize and not any(port.scale for port in ports):
        raise ValueError(f"--quantize needs an input with a scale, but {list(by_name)} have none; leave it out")
    if len(ports) == 1 and len(texts) > 1 and all(map(media.is_media, texts)):
        return [feeds for text in texts for feeds in read([text], ports, shapes, args)]
    samples = _read(texts, by_name, shapes, args)
    counts = {name: len(some) for name, some in samples.items()}
    if len(set(counts.values()) - {1}) > 1:
        raise ValueError(f"the inputs hold {counts} samples; give each as many, or one for all runs")
    runs = range(max(counts.values(), default=1))
    return [{name: some[run % len(some)] for name, some in samples.items()} for run in runs]


def runs(args: argparse.Namespace, ports: Sequence[Port]) -> list[Feeds]:
    """`args` has the arguments of `add_model_and_inputs`."""
    shapes, names = dict(map(parse_size, args.size or ())), [port.name for port in ports]
    if unknown := [name for name in shapes if name not in names]:
        raise ValueError(f"--size names {unknown[0]!r}, which is no input; choose from {names}")
    return read(args.inputs, ports, shapes, args)


def one_run(found: list[Feeds]) -> Feeds:
    if len(found) > 1:
        raise ValueError(
            f"this command follows one run of the model, but the inputs hold {len(found)}; give one sample"
        )
    return found[0]
