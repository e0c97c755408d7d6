"""Images and sounds as a model's inputs. A model's file does not say how they were scaled, so nothing is inferred."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lowp._cli import files

if TYPE_CHECKING:
    from lowp._graph.session import Port

IMAGES, SOUNDS = (".png", ".jpg", ".jpeg"), (".wav",)
_CODES = "codes"
_NAMED = {
    "bytes": "0/1",
    "unit": "0/255",
    "signed": "127.5/127.5",
    "imagenet": "123.675,116.28,103.53/58.395,57.12,57.375",
}
_CHOICES = "codes, bytes (0 to 255), unit (0 to 1), signed (-1 to 1), imagenet, or MEAN/STD for (pixel - MEAN) / STD"
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FULL_SCALE = 2**15


class Pixels(NamedTuple):
    """`real = (pixel - mean) / std`, each of one value or one a channel. Both are empty if pixels are the codes."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


def _parse_pixels(text: str) -> Pixels:
    if text == _CODES:
        return Pixels()
    try:
        mean, std = (tuple(map(float, part.split(","))) for part in _NAMED.get(text, text).split("/"))
        if np.isfinite([*mean, *std]).all() and min(std) > 0:
            return Pixels(mean, std)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"it must be {_CHOICES}, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pixels", type=_parse_pixels, help=f"what an image's pixels become: {_CHOICES}")
    parser.add_argument("--resize", action="store_true", help="stretch an image to the input's size")


def is_media(path: str) -> bool:
    return Path(path).suffix.lower() in (*IMAGES, *SOUNDS)


def _described(shape: list[int | None]) -> str:
    return str(tuple(shape)).replace("None", "any")


def _image_axes(name: str, shape: list[int | None]) -> tuple[str, dict[str, int | None]]:
    """The order of an input's axes, and their sizes."""
    orders = {2: ["HW"], 3: ["HWC", "NHW", "CHW"], 4: ["NHWC", "NCHW"]}.get(len(shape), [])
    for order in orders:
        sizes = {"N": 1, "C": 1} | dict(zip(order, shape, strict=True))
        if sizes["C"] in _MODES and sizes["N"] in (1, None) and sizes["H"] != 1:
            return order, sizes
    raise ValueError(
        f"{name} has the shape {_described(shape)}, which is not one image of 1, 3 or 4 channels; use a .npy"
    )


def _decoded(name: str, path: str, sizes: dict[str, int | None], resizes: bool) -> np.ndarray:
    """(height, width, channels), the right way up."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with files.opened(name, path) as file:
        try:
            image = ImageOps.exif_transpose(Image.open(file, formats=("PNG", "JPEG")))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            reason = "it is neither" if isinstance(error, UnidentifiedImageError) else error
            raise ValueError(f"{name}, {path!r}, must be a whole PNG or JPEG file ({reason})") from error
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"{name}, {path!r}, has more than 8 bits a channel; save it with 8, or as a .npy")
    mode = _MODES[sizes["C"] or 0]
    if mode != "RGBA" and image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        files.note(path, "its transparency is dropped")
    if mode == "L" and image.mode not in ("1", "L", "LA"):
        files.note(path, "its colours are read as grey")
    image, size = image.convert(mode), (sizes["W"] or image.width, sizes["H"] or image.height)
    if size != image.size and not resizes:
        raise ValueError(
            f"{path!r} is {image.width} wide and {image.height} high, but {name} is {size[0]} by {size[1]}; "
            "crop it, or pass --resize to stretch it"
        )
    return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))


def _ask_for_pixels(port: Port, path: str) -> ValueError:
    hint = ""
    if isinstance(port.scale, float) and isinstance(port.zero_point, int) and port.dtype is not None:
        low, high = ((end - port.zero_point) * port.scale for end in files.value_limits(port.dtype))
        hint = f", whose codes stand for {low:.3g} to {high:.3g}"
    return ValueError(
        f"the model does not say how the pixels of {path!r} become its {port.dtype} input {port.name!r}{hint}; "
        f"pass --pixels with {_CHOICES}"
    )


def _image(port: Port, shape: list[int | None], path: str, args: argparse.Namespace) -> np.ndarray:
    name = f"input {port.name!r}"
    order, sizes = _image_axes(name, shape)
    if args.pixels is None and port.dtype != np.uint8:
        raise _ask_for_pixels(port, path)
    pixels = _decoded(name, path, sizes, args.resize)
    mean, std = args.pixels or Pixels()
    if not {len(mean), len(std)} <= {0, 1, pixels.shape[2]}:
        raise ValueError(f"--pixels has values for {max(len(mean), len(std))} channels, but {name} has {sizes['C']}")
    values: np.ndarray = pixels
    if mean:
        values = (pixels - np.array(mean)) / std
    elif port.dtype == np.int8:
        values = (pixels.astype(np.int16) - 128).astype(np.int8)
    elif port.dtype != np.uint8:
        raise ValueError(f"--pixels codes needs an 8-bit input, but {name} is {port.dtype}; for 0 to 255, pass bytes")
    elif args.pixels is None:
        files.note(path, "its pixels are the input's uint8 codes, unchanged; --pixels chooses otherwise")
    return np.einsum(f"NHWC->{order}", values[None]).astype(values.dtype, copy=False)


def _sound(port: Port, shape: list[int | None], path: str) -> np.ndarray:
    import soundfile

    name = f"input {port.name!r}"
    with files.opened(name, path) as file:
        try:
            samples, rate = soundfile.read(file, always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{name}, {path!r}, must be a whole WAV file ({error.error_string})") from error
    if samples.shape[1] != 1:
        raise ValueError(f"{path!r} has {samples.shape[1]} channels, but lowp reads one; save it as mono")
    # A free first axis is the batch, unless it is the only axis.
    sizes = [1 if size is None and axis == 0 and shape[1:] else size for axis, size in enumerate(shape)]
    if sum(size != 1 for size in sizes) != 1:
        raise ValueError(
            f"{name} has the shape {_described(shape)}, so it takes features such as a spectrogram's, "
            f"not the samples of {path!r}; save those as a .npy"
        )
    clip = [len(samples) if size is None else size for size in sizes]
    if not samples.size or len(samples) % math.prod(clip):
        raise ValueError(
            f"{path!r} has {len(samples)} samples, but {name} takes {math.prod(clip)} at a time; trim or pad it"
        )
    clips = samples.reshape(-1, *clip[1:]) if clip[0] == 1 else samples.reshape(-1, *clip)
    if port.dtype == np.int16:
        files.note(path, f"its samples, at {rate} Hz, are the input's int16 codes")
        return np.rint(clips * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16)
    files.note(path, f"its samples, at {rate} Hz, are real values from -1 to 1")
    return clips


def read(port: Port, shape: list[int | None] | None, path: str, args: argparse.Namespace) -> np.ndarray:
    """Codes of the port's dtype, or real values as float64."""
    if shape is None:
        raise ValueError(
            f"the model gives its input {port.name!r} no shape; state it, like --size {port.name}=1x3x64x64"
        )
    try:
        return _image(port, shape, path, args) if Path(path).suffix.lower() in IMAGES else _sound(port, shape, path)
    except ModuleNotFoundError as error:
        raise ImportError(f"reading {path!r} needs {error.name}; run `pip install pillow soundfile`") from error
