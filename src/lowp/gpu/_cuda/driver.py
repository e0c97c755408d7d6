"""NVIDIA's driver through cuda-bindings, and the GPUs on it that have the tensor cores that lowp needs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from lowp.gpu._adapters import Adapter

_LEAST_CAPABILITY = (8, 0)
_LEAST_HOPPER_DRIVER = 12040  # CUDA 12.4, whose PTX 8.4 lets wgmma mix uint8 with int8


class DriverError(RuntimeError):
    def __init__(self, function: str, status: Any) -> None:
        super().__init__(f"NVIDIA's driver gave {status.name} in {function}")
        self.status = status.name


class Chip(NamedTuple):
    ordinal: int
    multiprocessors: int
    memory_bytes: int
    hopper: bool  # whether it takes the wgmma kernels


class Survey(NamedTuple):
    chips: dict[Adapter, Chip]
    lack: str  # why there are none, and what to do


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: Any) -> Any:
    """The result of a driver function, or None if it has none."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise DriverError(function, status)
    return results[0] if results else None


def _describe(ordinal: int, version: int) -> tuple[Adapter, Chip] | None:
    handle = call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        return call(
            "cuDeviceGetAttribute", getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle
        )

    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    if (major, minor) < _LEAST_CAPABILITY:
        return None
    name = call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode()
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}, device {ordinal}, sm_{major}{minor}"
    adapter = Adapter(name, "cuda", "integrated" if attribute("INTEGRATED") else "discrete", driver)
    hopper = (major, minor) == (9, 0) and version >= _LEAST_HOPPER_DRIVER
    return adapter, Chip(ordinal, attribute("MULTIPROCESSOR_COUNT"), call("cuDeviceTotalMem", handle), hopper)


@functools.cache
def survey() -> Survey:
    """It opens no device. The caller holds the lock."""
    try:
        bindings()
    except ImportError:
        return Survey({}, "cuda-bindings is missing; in lowp's checkout, run: pip install '.[cuda]'")
    try:
        call("cuInit", 0)
        version = call("cuDriverGetVersion")
        found = [_describe(ordinal, version) for ordinal in range(call("cuDeviceGetCount"))]
    except RuntimeError as error:  # which cuda-bindings raises too, when it cannot load the driver's library
        return Survey({}, f"NVIDIA's driver did not start ({' '.join(str(error).split())})")
    return Survey(dict(filter(None, found)), "no NVIDIA GPU here has compute capability 8.0 or more")
