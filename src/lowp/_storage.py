"""`save` and `load`: prepared layers in one safetensors file. docs/storage.md defines the format."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import reprlib
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lowp._conv import Conv2d, prepare_conv2d
from lowp._dense import Dense
from lowp._layer import Layer, prepare
from lowp._spec.blocks import RUN, SUPER_BLOCK, BlockArrays
from lowp._spec.checks import INT32, check_choice, check_integer, either
from lowp._spec.stages import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale

_VERSIONS = (1, 2)
_DENSE_SCHEME = "weights int8 symmetric per column, inputs uint8 asymmetric per row"
_BLOCK_SCHEME = "weights in scaled blocks, inputs int8 symmetric per 32"
_TENSOR_DTYPES = {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}
_TENSOR_DTYPES |= {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_LENGTH_BYTES = 8  # a file starts with the length of its header
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MAX_NESTING = 8  # `save` needs 5

# Bounds on any kernel's packing, so that a file loads on every CPU or on none.
_PADDED_TO = 64
_BYTES_PER_COLUMN = 100
_BYTES_PER_BLOCK_WEIGHT = 2  # with its share of the scales and offsets
# What packed layers may take: enough for small layers of any shape, and for any number of 3x3 depthwise filters.
_FREE_BYTES = 2**26
_BYTES_PER_FILE_BYTE = 512


class _Kind(NamedTuple):
    """A layer or stage in the format. A record holds all of its `arguments`, so no default is ever assumed."""

    type: type
    build: Callable[..., Any]
    arguments: str
    weights: str = ""  # the argument that a layer packs
    scheme: str = ""
    version: int = 1  # the first that has it


def _dense(scheme: str, values: np.ndarray, scale: np.ndarray, bias: np.ndarray | None) -> Dense:
    check_choice("scheme", scheme, [_DENSE_SCHEME])
    return Dense._from_quantized(np.asarray(values), scale, bias)


def _block_dense(scheme: str, bias: np.ndarray | None, **arrays: Any) -> Dense:
    check_choice("scheme", scheme, [_BLOCK_SCHEME])
    return Dense._from_blocks(bias, *BlockArrays(**arrays))


_LAYERS = {
    "matmul": _Kind(Layer, prepare, "b a_zero_point b_zero_point bias output", "b"),
    "conv2d": _Kind(
        Conv2d, prepare_conv2d, "w stride padding dilation groups x_zero_point w_zero_point bias output", "w"
    ),
    "dense": _Kind(Dense, _dense, "scheme values scale bias", "values", _DENSE_SCHEME),
    "block_dense": _Kind(
        Dense, _block_dense, f"scheme {' '.join(BlockArrays._fields)} bias", "codes", _BLOCK_SCHEME, 2
    ),
}
_STAGES = {
    "accumulator": _Kind(Accumulator, Accumulator, "dtype"),
    "fixed_point": _Kind(FixedPoint, FixedPoint, "multiplier right_shift zero_point dtype clamp rounding"),
    "integer_scale": _Kind(IntegerScale, IntegerScale, "multiplier right_shift offset dtype clamp rounding"),
    "float_scale": _Kind(FloatScale, FloatScale, "scale zero_point dtype clamp rounding"),
    "dequantize": _Kind(Dequantize, Dequantize, "scale row_scale float_bias clamp"),
}


def save(path: str | os.PathLike[str], layers: Mapping[str, Layer | Conv2d | Dense]) -> None:
    """Writes named layers to one file that any CPU can load. If this fails, an earlier file at `path` stays whole."""
    import json

    import safetensors.numpy

    _check_path(path)
    if not isinstance(layers, Mapping):
        raise TypeError(f'layers must be a dict, such as {{"name": layer}}, not a {type(layers).__name__}')
    tensors: dict[str, np.ndarray] = {}
    records = []
    for index, (name, layer) in enumerate(layers.items()):
        if not isinstance(name, str):
            raise TypeError(f"each name in layers must be a str, not {name!r}")
        if not isinstance(layer, Layer | Conv2d | Dense):
            raise TypeError(
                f"layers[{name!r}] must come from lowp.prepare, lowp.prepare_conv2d or lowp.Dense, "
                f"not be a {type(layer).__module__}.{type(layer).__name__}"
            )
        records.append({"name": name, **_encode(layer, str(index), tensors)})
    text = json.dumps(records)
    version = max((_LAYERS[record["kind"]].version for record in records), default=1)
    metadata = {"format": "lowp", "version": str(version), "layers": text, "crc32": _text_checksum(text)}
    data = safetensors.numpy.save(tensors, metadata)
    sizes = {}
    for record in records:
        kind = _LAYERS[record["kind"]]
        weights = tensors[record[kind.weights]["tensor"]]
        sizes[record["name"]] = _packed_bytes(kind, weights.shape, record.get("groups", 1))
    _check_memory(sizes, len(data), "lowp.load would refuse these layers", "pickle such a layer instead")
    with replacing(path) as file:
        file.write(data)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The layers in a file that `save` wrote, in their order, packed for this CPU. No code from the file runs."""
    _check_path(path)
    shown = repr(os.fspath(path))
    metadata, tensors = _read_file(path, shown)
    file_bytes = tensors.file_bytes
    with _as_damage(shown):
        records = _decode_layers(metadata, tensors)
    del tensors  # so that each layer's are freed once it is packed
    sizes = {name: record.packed_bytes for name, record in records.items()}
    _check_memory(sizes, file_bytes, f"{shown} is refused", "build such a layer from its weights instead")
    layers = {}
    for name in list(records):
        kind, arguments, _ = records.pop(name)
        with _as_damage(shown), _in_layer(name):
            layers[name] = kind.build(**arguments)
    return layers


def _packed_bytes(kind: _Kind, shape: tuple[int, ...], groups: int) -> int:
    """The most that any kernel makes of a (K, N) matrix, filters or packed codes. Even an empty side is padded."""
    if kind is _LAYERS["block_dense"]:
        # A damaged file's codes may have any rank, so an axis that is missing counts as 1.
        n = math.prod(shape[:1])
        k = RUN * math.prod(shape[1:2])
        return _BYTES_PER_BLOCK_WEIGHT * (_padded(k) + SUPER_BLOCK) * _padded(n)
    k, n = shape if len(shape) == 2 else (math.prod(shape[1:]), math.prod(shape[:1]))
    return groups * _padded(k) * _padded(-(-n // groups)) + n * _BYTES_PER_COLUMN


def _padded(size: int) -> int:
    return max(-(-size // _PADDED_TO), 1) * _PADDED_TO


def _check_memory(packed_bytes: dict[str, int], file_bytes: int, refusal: str, fix: str) -> None:
    needed, limit = sum(packed_bytes.values()), _FREE_BYTES + _BYTES_PER_FILE_BYTE * file_bytes
    if needed > limit:
        largest = max(packed_bytes, key=packed_bytes.__getitem__)
        raise ValueError(
            f"{refusal}: packing could take {needed:,} bytes of memory, past the limit of {limit:,} for a file of "
            f"{file_bytes:,} bytes; the largest layer, {largest!r}, would be almost all padding, so {fix}"
        )


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path, the first argument, must be a str or a Path, not a {type(path).__name__}")


def _checksum(tensor: np.ndarray) -> int:
    import zlib

    return zlib.crc32(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data)


def _text_checksum(text: str) -> str:
    return str(_checksum(np.frombuffer(text.encode(), np.uint8)))


def _encode(value: Any, key: str, tensors: dict[str, np.ndarray]) -> Any:
    """`value` as JSON. Arrays go into `tensors`, and so do floats, since JSON has no infinity."""
    if isinstance(value, np.ndarray | np.generic | float):
        tensors[key] = np.asarray(value, order="C")  # safetensors ignores strides
        return {"tensor": key, "crc32": _checksum(tensors[key])}
    if isinstance(value, tuple):
        return [_encode(item, f"{key}.{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, np.dtype):
        return value.name
    for name, kind in (_LAYERS | _STAGES).items():
        if isinstance(value, kind.type) and (kind.scheme == _BLOCK_SCHEME) == getattr(value, "_has_blocks", False):
            given = {"scheme": kind.scheme, **value._arguments()}  # type: ignore[attr-defined]
            return {"kind": name} | {
                arg: _encode(given[arg], f"{key}.{arg}", tensors) for arg in kind.arguments.split()
            }
    return value


class _Tensors:
    """A file's tensors. Records may not multiply its size by naming one of them many times."""

    def __init__(self, entries: dict[str, dict[str, Any]], file_bytes: int) -> None:
        self._entries = entries
        self._bytes_read = 0
        self.file_bytes = file_bytes

    def read(self, key: Any, checksum: Any) -> np.ndarray:
        if not isinstance(key, str) or key not in self._entries:
            raise ValueError(f"tensor {key!r} is missing")
        entry = self._entries[key]
        check_choice(f"the dtype of tensor {key!r}", entry["dtype"], list(_TENSOR_DTYPES))
        tensor = np.frombuffer(entry["data"], _TENSOR_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        self._bytes_read += tensor.nbytes
        if self._bytes_read > self.file_bytes:
            raise ValueError(f"tensor {key!r} and those before it add up to more than the file, so some are repeated")
        if _checksum(tensor) != checksum:
            raise ValueError(f"tensor {key!r} does not match its checksum")
        return tensor


class _Record(NamedTuple):
    """A layer that is read but not yet packed."""

    kind: _Kind
    arguments: dict[str, Any]
    packed_bytes: int


def _read_file(path: str | os.PathLike[str], shown: str) -> tuple[dict[str, str], _Tensors]:
    """The metadata and tensors. The file is not mapped, since truncating a mapped file kills its reader."""
    import safetensors

    def not_whole(reason: object) -> ValueError:
        return ValueError(
            f"{shown} is truncated or is not a safetensors file ({reason}); pass a whole file that lowp.save wrote"
        )

    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            metadata = _read_metadata(file, size)
        except ValueError as error:
            raise not_whole(error) from error
        _check_format(metadata, shown)  # before reading what may be another library's vast file
        file.seek(0)
        try:
            deserialize: Callable[[bytes], Any] = safetensors.deserialize  # typed only in some versions
            return metadata, _Tensors(dict(deserialize(file.read(size))), size)
        except safetensors.SafetensorError as error:
            raise not_whole(error) from error


def _read_metadata(file: BinaryIO, size: int) -> dict[str, str]:
    """safetensors gives this only for a path, which it opens again and maps."""
    length = int.from_bytes(file.read(min(size, _LENGTH_BYTES)), "little")
    if length > min(size - _LENGTH_BYTES, _MAX_HEADER_BYTES):
        raise ValueError(f"its header would be {length:,} bytes long, in a file of {size:,}")
    header = _parse_json(file.read(length).decode())
    if not isinstance(header, dict) or not isinstance(metadata := header.get("__metadata__") or {}, dict):
        raise ValueError("its header or metadata is not a JSON object")
    return metadata


def _check_format(metadata: dict[str, str], shown: str) -> None:
    if metadata.get("format") != "lowp":
        raise ValueError(
            f"{shown} is a safetensors file that lowp.save did not write; read its weights with the safetensors "
            "library, and pass them to lowp.Dense or lowp.prepare"
        )
    if (version := metadata.get("version")) not in list(map(str, _VERSIONS)):
        raise ValueError(
            f"{shown} has format version {version}, but this lowp reads version {either(_VERSIONS)}; "
            "a newer file needs an upgrade of lowp"
        )


def _parse_json(text: str) -> Any:
    """The depth is checked first: under a raised recursion limit, json overflows the C stack."""
    import json

    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    depths = itertools.accumulate(1 if mark in "[{" else -1 for mark in outside_strings if mark in "[]{}")
    if any(depth > _MAX_NESTING for depth in depths):
        raise ValueError(f"its JSON is nested more than {_MAX_NESTING} deep")
    return json.loads(text)


@contextlib.contextmanager
def _as_damage(shown: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{shown} is damaged: {error}; save the layers again or restore a copy") from error


@contextlib.contextmanager
def _in_layer(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"in layer {name!r}, {error}") from error


def _decode_layers(metadata: dict[str, str], tensors: _Tensors) -> dict[str, _Record]:
    text = metadata.get("layers", "null")
    if _text_checksum(text) != metadata.get("crc32"):
        raise ValueError("its list of layers does not match its checksum")
    records = _parse_json(text)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError("its list of layers is missing")
    layers: dict[str, _Record] = {}
    for record in records:
        name = record.pop("name", None)
        if not isinstance(name, str) or name in layers:
            raise ValueError(f"each layer needs a name of its own, but one has {name!r}")
        with _in_layer(name):
            kind, arguments = _decode_record(record, _LAYERS, tensors)
            if not isinstance(weights := arguments[kind.weights], np.ndarray):
                raise ValueError(f"{kind.weights} must be a tensor, not {reprlib.repr(weights)}")
            groups = check_integer("groups", arguments.get("groups", 1), (1, INT32[1]))
            layers[name] = _Record(kind, arguments, _packed_bytes(kind, weights.shape, groups))
    return layers


def _decode_record(record: dict[str, Any], kinds: dict[str, _Kind], tensors: _Tensors) -> tuple[_Kind, dict[str, Any]]:
    name = record.pop("kind", None)
    check_choice("kind", name, list(kinds))
    if odd := record.keys() ^ kinds[name].arguments.split():
        raise ValueError(f"{name} takes exactly {kinds[name].arguments}, but {either(sorted(odd))} is missing or extra")
    return kinds[name], {argument: _decode(value, tensors) for argument, value in record.items()}


def _decode(value: Any, tensors: _Tensors) -> Any:
    if isinstance(value, list):
        if len(value) > 2:  # NumPy would pad each of many strings to the longest
            raise ValueError(f"a list must be a pair, not {reprlib.repr(value)}")
        return tuple(_decode(item, tensors) for item in value)
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors.read(value["tensor"], value.get("crc32"))
    stage, arguments = _decode_record(value, _STAGES, tensors)
    return stage.build(**arguments)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A regular file. A pipe or a device might never answer, or never end."""
    without_waiting = getattr(os, "O_NONBLOCK", 0)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | without_waiting)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
        yield file


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file, which takes the place and permissions of `path` once it is whole and on disk."""
    target = Path(os.path.realpath(path))  # write through a symbolic link, as open() does
    draft = target.parent / f".lowp-{os.urandom(8).hex()}.draft"
    try:
        if not os.path.basename(path):  # realpath drops the slash of "folder/"
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        mode = _replaceable_mode(target)
        file = draft.open("xb")
        try:
            with file:
                if mode is not None:
                    draft.chmod(mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:  # name the caller's path, not the draft
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    _sync_folder(target.parent)


def _replaceable_mode(target: Path) -> int | None:
    """The permissions of the file at `target`, if any. A rename would also replace devices and read-only files."""
    if not target.exists():
        return None
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return stat.S_IMODE(target.stat().st_mode)


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut. The file is already in place, so a folder that refuses is no failure."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
