"""Which GPUs there are, and which of them a product runs on."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings

from lowp._exit import after_exit_handlers
from lowp._spec.checks import check_choice
from lowp.gpu._adapters import BACKENDS, Adapter
from lowp.gpu._cuda import known_answers
from lowp.gpu._cuda.device import CudaDevice
from lowp.gpu._cuda.driver import survey
from lowp.gpu._device import Device
from lowp.gpu._driver import close, exclusive
from lowp.gpu._wgpu import adapters as wgpu_adapters
from lowp.gpu._wgpu.device import WgpuDevice

_INSTALL = (
    "install your GPU's Vulkan or OpenGL ES 3.1 driver, or Mesa's (on Debian: apt install mesa-vulkan-drivers "
    "libvulkan1 for vulkan; libegl1 libegl-mesa0 libgles2 libgl1-mesa-dri for gles)"
)

_open_devices: dict[Adapter, Device] = {}
_cuda_failures: dict[Adapter, str] = {}


def _requested_backend() -> str:
    backend = os.environ.get("LOWP_GPU_BACKEND", "")
    if backend:
        check_choice("LOWP_GPU_BACKEND", backend, BACKENDS)
    return backend


def _cuda_adapters(backend: str) -> list[Adapter]:
    """None of them once the first has failed, so that the first of `adapters` is the one in use."""
    found = list(survey().chips) if backend in ("", "cuda") else []
    return [adapter for adapter in found if adapter not in _cuda_failures and found[0] not in _cuda_failures]


def _wgpu_adapters(backend: str) -> list[Adapter]:
    if backend == "cuda":
        return []
    return [adapter for adapter in wgpu_adapters.find_adapters() if backend in ("", adapter.backend)]


@exclusive
def adapters() -> list[Adapter]:
    """The adapters that `LOWP_GPU_BACKEND` allows, best first and software last. Products run on the first."""
    backend = _requested_backend()
    found = _cuda_adapters(backend)
    try:
        return found + _wgpu_adapters(backend)
    except ImportError:
        if found:
            return found
        raise


def _no_adapter(backend: str) -> RuntimeError:
    if backend == "cuda":
        reason = next(iter(_cuda_failures.values()), survey().lack)
        return RuntimeError(f"there is no GPU adapter for LOWP_GPU_BACKEND=cuda; unset it to use wgpu: {reason}")
    old = [adapter for adapter in wgpu_adapters.left_out() if backend in ("", adapter.backend)]
    reason = "".join(f"; {adapter} has no compute shaders, so use Vulkan" for adapter in old)
    if others := sorted({adapter.backend for adapter in _wgpu_adapters("")}):
        return RuntimeError(
            f"there is no GPU adapter for LOWP_GPU_BACKEND={backend}{reason}; "
            f"unset it to use {' or '.join(others)}, or {_INSTALL}"
        )
    return RuntimeError(f"wgpu found no GPU adapter{reason}; {_INSTALL}")


def _open_cuda(adapter: Adapter) -> Device | None:
    """The device, unless it has failed its known answers, now or before."""
    if adapter not in _open_devices and adapter not in _cuda_failures:
        try:
            device = CudaDevice(adapter, survey().chips[adapter])
            known_answers.check(device)
        except Exception as error:  # whatever went wrong, wgpu may still work
            _cuda_failures[adapter] = f"{adapter} failed lowp's check ({error})"
        else:
            _open_devices[adapter] = device
    return _open_devices.get(adapter)


@exclusive
def _first_device(backend: str) -> Device | str:
    """The device of the first adapter, or else how CUDA has just failed on it."""
    if found := _cuda_adapters(backend):
        return _open_cuda(found[0]) or _cuda_failures[found[0]]
    found = _wgpu_adapters(backend)
    if not found:
        raise _no_adapter(backend)
    if found[0] not in _open_devices:
        _open_devices[found[0]] = WgpuDevice(found[0])
    return _open_devices[found[0]]


def current_device() -> Device:
    backend = _requested_backend()
    while isinstance(device := _first_device(backend), str):
        if backend != "cuda":  # the warning comes outside the lock, since its handler may be anything
            message = f"{device}, so lowp.gpu will use wgpu, which is slower; please report this, with `lowp info`"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return device


@exclusive
def cuda_device(name: str, ordinal: int) -> CudaDevice:
    """The device that holds another library's CUDA tensor."""
    backend = _requested_backend()
    if backend not in ("", "cuda"):
        reason = f"LOWP_GPU_BACKEND is {backend}"
    elif adapter := next((adapter for adapter, chip in survey().chips.items() if chip.ordinal == ordinal), None):
        if isinstance(device := _open_cuda(adapter), CudaDevice):
            return device
        reason = _cuda_failures[adapter]
    else:
        reason = "its compute capability is under 8.0" if survey().chips else survey().lack
    raise TypeError(f"{name} is on CUDA device {ordinal}, which lowp cannot use ({reason}); copy it to the host first")


def _finish_queued_work() -> None:
    for device in list(_open_devices.values()):
        with contextlib.suppress(RuntimeError):  # a lost device has none
            device._guarded(device.finish)


# Mesa crashes if the process ends while any thread, its own included, is compiling a shader.
after_exit_handlers(functools.partial(close, _finish_queued_work))
