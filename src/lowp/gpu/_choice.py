"""Which GPUs there are, and which of them a product runs on."""

from __future__ import annotations

import contextlib
import functools
import os

from lowp._exit import after_exit_handlers
from lowp._spec.checks import check_choice
from lowp.gpu._adapters import BACKENDS, Adapter
from lowp.gpu._device import Device
from lowp.gpu._driver import close, exclusive
from lowp.gpu._wgpu import adapters as wgpu_adapters
from lowp.gpu._wgpu.device import WgpuDevice

_INSTALL = (
    "install your GPU's Vulkan or OpenGL ES 3.1 driver, or Mesa's (on Debian: apt install mesa-vulkan-drivers "
    "libvulkan1 for vulkan; libegl1 libegl-mesa0 libgles2 libgl1-mesa-dri for gles)"
)

_open_devices: dict[Adapter, Device] = {}


def _requested_backend() -> str:
    backend = os.environ.get("LOWP_GPU_BACKEND", "")
    if backend:
        check_choice("LOWP_GPU_BACKEND", backend, BACKENDS)
    return backend


def _allowed(backend: str) -> list[Adapter]:
    return [adapter for adapter in wgpu_adapters.find_adapters() if backend in ("", adapter.backend)]


@exclusive
def adapters() -> list[Adapter]:
    """The adapters that `LOWP_GPU_BACKEND` allows, best first and software last. Products run on the first."""
    return _allowed(_requested_backend())


def _no_adapter(backend: str) -> RuntimeError:
    old = [adapter for adapter in wgpu_adapters.left_out() if backend in ("", adapter.backend)]
    reason = "".join(f"; {adapter} has no compute shaders, so use Vulkan" for adapter in old)
    if others := sorted({adapter.backend for adapter in _allowed("")}):
        return RuntimeError(
            f"there is no GPU adapter for LOWP_GPU_BACKEND={backend}{reason}; "
            f"unset it to use {' or '.join(others)}, or {_INSTALL}"
        )
    return RuntimeError(f"wgpu found no GPU adapter{reason}; {_INSTALL}")


@exclusive
def current_device() -> Device:
    backend = _requested_backend()
    allowed = _allowed(backend)
    if not allowed:
        raise _no_adapter(backend)
    if allowed[0] not in _open_devices:
        _open_devices[allowed[0]] = WgpuDevice(allowed[0])
    return _open_devices[allowed[0]]


def _finish_queued_work() -> None:
    for device in list(_open_devices.values()):
        with contextlib.suppress(RuntimeError):  # a lost device has none
            device._guarded(device.finish)


# Mesa crashes if the process ends while any thread, its own included, is compiling a shader.
after_exit_handlers(functools.partial(close, _finish_queued_work))
