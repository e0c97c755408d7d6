"""The GPUs that wgpu can see, and which of them lowp uses."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

from lowp._spec.checks import check_choice
from lowp.gpu._driver import exclusive, import_wgpu, keep_forever

# From wgpu's names to ours, best first.
_BACKENDS = {"Vulkan": "vulkan", "Metal": "metal", "D3D12": "dx12", "OpenGL": "gles", "OpenGLES": "gles"}
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "unknown", "CPU": "software"}


@dataclass(frozen=True)
class Adapter:
    """One GPU, as one back end sees it."""

    name: str
    backend: str  # vulkan, metal, dx12 or gles
    kind: str  # discrete, integrated, unknown or software
    driver: str

    def __str__(self) -> str:
        kind = {"software": "software, runs on the CPU", "unknown": "GPU"}.get(self.kind, f"{self.kind} GPU")
        return f"{self.name} on {self.backend} ({'; '.join(filter(None, [kind, self.driver]))})"


def _requested_backend() -> str:
    backend = os.environ.get("LOWP_GPU_BACKEND", "")
    if backend:
        check_choice("LOWP_GPU_BACKEND", backend, list(dict.fromkeys(_BACKENDS.values())))
    return backend


def rank(adapter: Adapter) -> tuple[int, int]:
    return list(_KINDS.values()).index(adapter.kind), list(_BACKENDS.values()).index(adapter.backend)


@functools.cache
def _find_adapters() -> list[tuple[Adapter, Any]]:
    """Each with wgpu's own object, best first. The caller is `exclusive`."""
    found = []
    for handle in keep_forever(import_wgpu().gpu.enumerate_adapters_sync()):
        info = handle.info
        # OpenGL ES 3.0 has an adapter, but no compute shaders.
        if info["backend_type"] in _BACKENDS and handle.limits["max-compute-invocations-per-workgroup"]:
            kind = _KINDS.get(info["adapter_type"], "unknown")
            found.append((Adapter(info["device"], _BACKENDS[info["backend_type"]], kind, info["description"]), handle))
    return sorted(found, key=lambda pair: rank(pair[0]))


def handle_of(adapter: Adapter) -> Any:
    return next(handle for found, handle in _find_adapters() if found == adapter)


@exclusive
def _all_adapters() -> list[Adapter]:
    return [adapter for adapter, _ in _find_adapters()]


def adapters() -> list[Adapter]:
    """The adapters that `LOWP_GPU_BACKEND` allows, best first and software last. Products run on the first."""
    backend = _requested_backend()
    return [adapter for adapter in _all_adapters() if backend in ("", adapter.backend)]


def best_adapter() -> Adapter:
    if allowed := adapters():
        return allowed[0]
    install = (
        "install your GPU's Vulkan or OpenGL ES 3.1 driver, or Mesa's (on Debian: apt install mesa-vulkan-drivers "
        "libvulkan1 for vulkan; libegl1 libegl-mesa0 libgles2 libgl1-mesa-dri for gles)"
    )
    if others := sorted({adapter.backend for adapter in _all_adapters()}):
        raise RuntimeError(
            f"there is no GPU adapter for LOWP_GPU_BACKEND={_requested_backend()}; "
            f"unset it to use {' or '.join(others)}, or {install}"
        )
    raise RuntimeError(f"wgpu found no GPU adapter; {install}")
