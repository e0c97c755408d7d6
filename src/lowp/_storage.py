"""`save` and `load`: prepared layers in one safetensors file. docs/storage.md defines the format."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lowp._checks import check_choice, either
from lowp._conv import Conv2d, prepare_conv2d
from lowp._dense import Dense
from lowp._layer import Layer, prepare
from lowp._stages import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale

_VERSION = 1
_DENSE_SCHEME = "weights int8 symmetric per column, inputs uint8 asymmetric per row"


class _Kind(NamedTuple):
    """A layer or stage in the format. A record holds all of its `arguments`, so no default is ever assumed."""

    type: type
    build: Callable[..., Any]
    arguments: str


def _dense(scheme: str, values: np.ndarray, scale: np.ndarray, bias: np.ndarray | None) -> Dense:
    check_choice("scheme", scheme, [_DENSE_SCHEME])
    return Dense._from_quantized(np.asarray(values), scale, bias)


_LAYERS = {
    "matmul": _Kind(Layer, prepare, "b a_zero_point b_zero_point bias output"),
    "conv2d": _Kind(Conv2d, prepare_conv2d, "w stride padding dilation groups x_zero_point w_zero_point bias output"),
    "dense": _Kind(Dense, _dense, "scheme values scale bias"),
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
    metadata = {"format": "lowp", "version": str(_VERSION), "layers": text, "crc32": _text_checksum(text)}
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The layers in a file that `save` wrote, in their order, packed for this CPU. No code from the file runs."""
    import safetensors

    _check_path(path)
    shown = repr(os.fspath(path))
    open(path, "rb").close()  # safetensors' own OSErrors have no errno, and call a folder "No such device"
    try:
        opened = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{shown} is truncated or is not a safetensors file ({error}); pass a whole file that lowp.save wrote"
        ) from error
    with opened as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != "lowp":
            raise ValueError(
                f"{shown} is a safetensors file that lowp.save did not write; read its weights with the safetensors "
                "library, and pass them to lowp.Dense or lowp.prepare"
            )
        if (version := metadata.get("version")) != str(_VERSION):
            raise ValueError(
                f"{shown} has format version {version}, but this lowp reads version {_VERSION}; "
                "a newer file needs an upgrade of lowp"
            )
        try:
            text = metadata.get("layers", "null")
            if _text_checksum(text) != metadata.get("crc32"):
                raise ValueError("its list of layers does not match its checksum")
            return _decode_layers(text, file.get_tensor)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{shown} is damaged: {error}; save the layers again or restore a copy") from error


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
        if isinstance(value, kind.type):
            given = {"scheme": _DENSE_SCHEME, **value._arguments()}  # type: ignore[attr-defined]
            return {"kind": name} | {
                arg: _encode(given[arg], f"{key}.{arg}", tensors) for arg in kind.arguments.split()
            }
    return value


def _decode_layers(text: str, read: Callable[[str], np.ndarray]) -> dict[str, Any]:
    import json

    from safetensors import SafetensorError

    records = json.loads(text)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError("its list of layers is missing")
    layers: dict[str, Any] = {}
    for record in records:
        name = record.pop("name", None)
        if not isinstance(name, str) or name in layers:
            raise ValueError(f"each layer needs a name of its own, but one has {name!r}")
        try:
            layers[name] = _build(record, _LAYERS, read)
        except (TypeError, ValueError, SafetensorError) as error:
            raise ValueError(f"in layer {name!r}, {error}") from error
    return layers


def _build(record: dict[str, Any], kinds: dict[str, _Kind], read: Callable[[str], np.ndarray]) -> Any:
    name = record.pop("kind", None)
    check_choice("kind", name, list(kinds))
    if odd := record.keys() ^ kinds[name].arguments.split():
        raise ValueError(f"{name} takes exactly {kinds[name].arguments}, but {either(sorted(odd))} is missing or extra")
    return kinds[name].build(**{argument: _decode(value, read) for argument, value in record.items()})


def _decode(value: Any, read: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, read) for item in value)
    if not isinstance(value, dict):
        return value
    if "tensor" not in value:
        return _build(value, _STAGES, read)
    tensor = read(value["tensor"])
    if _checksum(tensor) != value.get("crc32"):
        raise ValueError(f"tensor {value['tensor']!r} does not match its checksum")
    return tensor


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
