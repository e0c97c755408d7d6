"""The commands' files, in each format. Any damage is one clear error, and an output appears only once it is whole."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from lowp._cli import hex_words, tables
from lowp._spec.checks import either, limits
from lowp._storage import reading, replacing

if TYPE_CHECKING:
    from lowp._graph.session import Port

MAX_TEXT_BYTES = 2**28
_SEPARATORS = {"csv": ",", "tsv": "\t", "txt": " "}
_OUTPUT_FORMATS = {f".{name}": name for name in ("npy", "npz", *_SEPARATORS, "hex")}
INPUT_FORMATS = _OUTPUT_FORMATS | {".mem": "hex", ".memh": "hex", ".bin": "raw", ".raw": "raw"}
# How NumPy's files start. A .npz is a zip file whose first member is a .npy, which a spreadsheet's is not.
_SIGNATURES = {"npy": rb"\x93NUMPY[\x01-\x03]\x00", "npz": rb"(?s)PK\x03\x04.{26}[^\x00]*\.npy"}
_SIGNATURE_BYTES = 4096
_SAVE_AS_UTF8 = 'save it as "CSV UTF-8" in a spreadsheet, or with `Out-File -Encoding utf8` in PowerShell'


class Wanted(NamedTuple):
    """What a file is read as. `name` and the flags are for errors."""

    name: str
    dtypes: Sequence[np.dtype] = ()  # integers become the first that holds them; hex and raw need exactly one
    shape: Sequence[int | None] | None = None  # for formats that hold none; None is a size that the count gives
    dtype_flag: str = ""
    shape_flag: str = ""
    shape_is_stated: bool = False  # by the user, so that it applies to any format
    takes_nan: bool = True  # in a table's cells


def parse_shape(given: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([x,]\d+)*", given):
        raise argparse.ArgumentTypeError(f"a shape must be like 16x64, not {given!r}")
    return tuple(map(int, re.split("[x,]", given)))


@contextmanager
def opened(name: str, path: str) -> Iterator[IO[bytes]]:
    try:
        with reading(path) as file:
            yield file
    except OSError as error:
        raise OSError(f"cannot read {name} from {path!r}: {error.strerror or error}") from error


@contextmanager
def _opened_for_numpy(name: str, path: str, form: str) -> Iterator[IO[bytes]]:
    with opened(name, path) as file:
        try:
            yield file
        except OSError:
            raise
        except Exception as error:  # NumPy parses the header as Python, so a damaged one can raise almost anything
            reason = str(error) or type(error).__name__
            raise ValueError(f"{name}, {path!r}, must be a whole {form} ({reason})") from error


def _array(file: IO[bytes]) -> np.ndarray:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if not array.itemsize:  # a header alone can declare any number of these
        raise ValueError(f"its dtype is {array.dtype}")
    return array


def read_arrays(name: str, path: str) -> dict[str, np.ndarray]:
    with (
        _opened_for_numpy(name, path, ".npz file of numbers, as numpy.savez writes it") as file,
        zipfile.ZipFile(file) as archive,
    ):
        return {member.removesuffix(".npy"): _array(archive.open(member)) for member in archive.namelist()}


def _member(name: str, path: str, key: str) -> np.ndarray:
    arrays = read_arrays(name, path)
    keys = [key] if key else [held for held in arrays if len(arrays) == 1 or held.lower() == name.lower()]
    if len(keys) != 1 or keys[0] not in arrays:
        raise ValueError(f"{name} must be one of the arrays {list(arrays)} in {path!r}; choose it as {path}:NAME")
    return arrays[keys[0]]


def _text(content: bytes) -> str:
    """UTF-16 without its mark decodes as UTF-8, but is full of zeros."""
    try:
        if b"\0" not in content:
            return content.decode("utf-8-sig")
        place = content.index(b"\0")
    except UnicodeDecodeError as error:
        content, place = error.object, error.start
    line = content.count(b"\n", 0, place) + 1
    raise ValueError(f"it must be UTF-8 text, but line {line} has the byte {content[place]:#04x}; {_SAVE_AS_UTF8}")


def _parsed(file: IO[bytes], form: str, wanted: Wanted) -> tables.Parsed:
    dtypes, size = wanted.dtypes, os.fstat(file.fileno()).st_size
    if form in ("hex", "raw") and (len(dtypes) != 1 or dtypes[0].kind not in "biuf"):
        raise ValueError(f"a {form} file does not say what its bits are; use {wanted.dtype_flag or 'a .npy file'}")
    if form == "raw":
        if size % dtypes[0].itemsize:
            raise ValueError(f"its size must be a multiple of {dtypes[0].itemsize} bytes, for {dtypes[0]}, not {size}")
        return tables.Parsed(np.fromfile(file, dtypes[0].newbyteorder("<")).astype(dtypes[0], copy=False), [])
    if size > MAX_TEXT_BYTES:
        raise ValueError(f"text may have at most {MAX_TEXT_BYTES} bytes, not {size}; use a .npy or raw file")
    content = _text(file.read())
    if form == "hex":
        return hex_words.read_hex(content, dtypes[0])
    if not dtypes or dtypes[0].kind not in "biu":
        values, doubts = tables.read_table(content, None, wanted.takes_nan)
        return tables.Parsed(values.astype(dtypes[0] if dtypes else np.float64), doubts)
    lows, highs = zip(*map(value_limits, dtypes), strict=True)
    return tables.read_table(content, (min(lows), max(highs)))


def value_limits(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind == "f":  # within which it holds every integer
        return -(2 << np.finfo(dtype).nmant), 2 << np.finfo(dtype).nmant
    return (0, 1) if dtype.kind == "b" else limits(dtype)


def _shaped(values: np.ndarray, wanted: Wanted) -> np.ndarray:
    """Gives the wanted shape to a table, which has two axes, or to a run of words, which has one."""
    fix = f"; give its shape with {wanted.shape_flag}" if wanted.shape_flag else ""
    if wanted.shape is None:
        if not wanted.shape_flag:  # a flag's values, which may run along a row or down a column
            return values.ravel() if 1 in values.shape else values
        if values.ndim == 1:
            raise ValueError(f"it holds {values.size} values and no shape{fix}")
        return values
    shape = list(wanted.shape)
    if None not in shape and not wanted.shape_is_stated:  # the model fixes it, so no flag can help
        fix = "; check that it is this input's file"
    if shape == [None, None] and values.ndim == 2:
        return values
    described = str(tuple(shape)).replace("None", "any")
    free_size = values.size // max(math.prod(size for size in shape if size is not None), 1)
    sizes = [free_size if size is None else size for size in shape]
    if shape.count(None) > 1 or math.prod(sizes) != values.size:
        raise ValueError(f"its {values.size} values do not give one array of shape {described}{fix}")
    # Lines that cut across the array's axes are more likely a transposed table than a wrapped one.
    widths = {1, *(math.prod(sizes[axis:]) for axis in range(len(sizes)))}
    if values.ndim == 2 and list(values.shape[::-1]) == sizes[-2:] and values.shape[1] not in widths:
        raise ValueError(f"it has {len(values)} lines of {values.shape[1]}, but must be {described}; transpose it")
    return values.reshape(sizes)


def _sample_doubts(table: np.ndarray, wanted: Wanted) -> list[str]:
    """A free size takes up any number of values, so only a table's lines can show that it has a column too many."""
    shape = list(wanted.shape or ())
    rows, width = table.shape
    if shape.count(None) != 1 or rows == 1:
        return []
    sample = math.prod(size or 1 for size in shape[shape.index(None) :])
    if sample % width == 0 or rows == math.prod(size or 1 for size in shape[: shape.index(None)]):
        return []
    mismatch = f"its lines have {width} values, but each sample has {sample}"
    fix = f"delete any column of labels, or state the shape with {wanted.shape_flag}"
    if width % sample:
        raise ValueError(f"{mismatch}; {fix}")
    return [f"{mismatch}, so a line is read as several; {fix}"]


def _reshaped(array: np.ndarray, wanted: Wanted) -> np.ndarray:
    """To a stated shape. Its own axes in another order, as NCHW is to NHWC, would be scrambled."""
    stated = tuple(size for size in wanted.shape or () if size is not None)
    old, new = ([size for size in shape if size != 1] for shape in (array.shape, stated))
    mismatch = f"{wanted.name} has shape {array.shape}, but {wanted.shape_flag} states {stated}"
    if array.size != math.prod(stated):
        raise ValueError(f"{mismatch}; state a shape of {array.size} values")
    if old != new and sorted(old) == sorted(new):
        raise ValueError(f"{mismatch}; transpose it, or save it flat to keep its order")
    return array.reshape(stated)


def _fitted(array: np.ndarray, wanted: Wanted) -> np.ndarray:
    """Converts integers to a wanted dtype. Any other array is left for its user to check."""
    dtypes = [dtype for dtype in wanted.dtypes if dtype.kind in "biuf"]
    if array.dtype.kind not in "iu" or not dtypes or array.dtype in dtypes:
        return array
    low, high = (int(array.min()), int(array.max())) if array.size else (0, 0)
    for dtype in dtypes:
        if value_limits(dtype)[0] <= low and high <= value_limits(dtype)[1]:
            return array.astype(dtype)
    raise ValueError(f"{wanted.name} must fit {either(dtypes)}, but has values from {low} to {high}")


def _suffix_format(path: str) -> str:
    return INPUT_FORMATS.get(Path(path).suffix.lower(), "npy")


def _input_format(path: str) -> str:
    """NumPy's files say what they are, and lowp writes them under any name."""
    with suppress(OSError), reading(path) as file:  # whoever reads the file reports that
        start = file.read(_SIGNATURE_BYTES)
        for form, signature in _SIGNATURES.items():
            if re.match(signature, start):
                return form
    return _suffix_format(path)


def note(path: str, doubt: str) -> None:
    print(f"lowp: {path!r}: {doubt}", file=sys.stderr)


def holds_bits(path: str) -> bool:
    return _input_format(path) in ("hex", "raw")


def _read_untyped(wanted: Wanted, path: str, form: str) -> np.ndarray:
    """A table, hex words or raw bytes."""
    with opened(wanted.name, path) as file:
        try:
            values, doubts = _parsed(file, form, wanted)
            array = _shaped(values, wanted)
            doubts += _sample_doubts(values, wanted) if form in _SEPARATORS else []
        except ValueError as error:
            raise ValueError(f"{wanted.name}, {path!r}: {error}") from error
    for doubt in doubts:
        note(path, doubt)
    return array


def read_array(wanted: Wanted, path: str) -> np.ndarray:
    """A .npy or .npz keeps its own shape, unless one is stated."""
    if member := re.fullmatch(r"(.*\.npz):(.+)", path, re.IGNORECASE):
        array = _member(wanted.name, member[1], member[2])
    elif (form := _input_format(path)) == "npz":
        array = _member(wanted.name, path, "")
    elif form == "npy":
        described = ".npy file of numbers, as numpy.save writes it"
        if Path(path).suffix.lower() != ".npy":
            described += f", or have the suffix of its format: {either(list(INPUT_FORMATS))}"
        with _opened_for_numpy(wanted.name, path, described) as file:
            array = _array(file)
    else:
        array = _read_untyped(wanted, path, form)
    return _as_wanted(array, wanted)


def _as_wanted(array: np.ndarray, wanted: Wanted) -> np.ndarray:
    return _fitted(_reshaped(array, wanted) if wanted.shape_is_stated else array, wanted)


def read_feeds(
    texts: Sequence[str],
    ports: Sequence[Port],
    shapes: Mapping[str, Sequence[int]] | None = None,
    read: Callable[[str, Wanted, str], np.ndarray] = lambda _, wanted, path: read_array(wanted, path),
) -> dict[str, np.ndarray]:
    """Each text is NAME=FILE, a .npz of named arrays, or a file for the first of `ports` that the others leave.

    `shapes` are those that --size has stated, by input. `read` takes an input's name first.
    """
    stated, wanted = shapes or {}, {}
    for port in ports:
        declared = None if port.shape is None else [size if isinstance(size, int) else None for size in port.shape]
        dtypes = [] if port.dtype is None else [port.dtype]
        shape, flag = stated.get(port.name, declared), f"--size {port.name}=AxB"
        wanted[port.name] = Wanted(
            f"input {port.name!r}", dtypes, shape, shape_flag=flag, shape_is_stated=port.name in stated
        )
    named, unnamed = list[tuple[str, np.ndarray]](), []
    for given in texts:
        # Both a name and a path may hold "=", so only the model's own names count.
        if name := max((name for name in wanted if given.startswith(f"{name}=")), key=len, default=None):
            named.append((name, read(name, wanted[name], given.removeprefix(f"{name}="))))
        elif "=" in given and not os.path.exists(given.rpartition(":")[0] if ".npz:" in given.lower() else given):
            raise ValueError(f"{given!r} is no file, and names no input; the model takes {list(wanted)}")
        elif _input_format(given) == "npz":
            arrays = read_arrays("the inputs", given)
            if len(arrays) == len(wanted) == len(texts) == 1:  # so its name cannot matter
                arrays = dict(zip(wanted, arrays.values(), strict=True))
            named += [(key, _as_wanted(array, wanted.get(key, Wanted(key)))) for key, array in arrays.items()]
        else:
            unnamed.append(given)
    names = [name for name, _ in named]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"the inputs {repeated} are given more than once; give each one file")
    left = [name for name in wanted if name not in names]
    if len(unnamed) > len(left):
        raise ValueError(f"no input is left for {unnamed[len(left)]!r}; the model takes {list(wanted)}")
    return dict(named) | {name: read(name, wanted[name], path) for name, path in zip(left, unnamed, strict=False)}


def add_format_flag(parser: argparse.ArgumentParser) -> None:
    choices = [*_OUTPUT_FORMATS.values(), "raw"]
    parser.add_argument("--format", choices=choices, help="the output's; default: that of its suffix, or else npy")


def output_format(args: argparse.Namespace) -> str:
    return args.format or _OUTPUT_FORMATS.get(Path(args.output).suffix.lower(), "npy")


def write(path: str, form: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Only a .npz holds several arrays, or their names."""
    if form == "npz":
        _write_archive(path, arrays)
        return
    ((name, array),) = arrays.items()
    if form != "npy" and array.dtype.kind not in "biuf":
        raise TypeError(f"a {form} file holds only numbers, but {name!r} is {array.dtype}; write a .npy or .npz")
    with replacing(path) as file:
        if form == "npy":
            np.save(file, array, allow_pickle=False)
        elif form == "raw":
            file.write(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
        elif form == "hex":
            hex_words.write_hex(file, array)
        else:
            tables.write_table(file, array, _SEPARATORS[form])
    read_as = _suffix_format(path)
    if "npy" not in (form, read_as) and form != read_as and not {form, read_as} <= _SEPARATORS.keys():
        note(path, f"lowp reads that suffix as {read_as}; to read this file back, name it .{form}")


def _write_archive(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """`np.savez` takes names as keywords, and so has no room for a tensor called "file"."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
