"""Loads wgpu, and finds the GPUs that it can compute on."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from lowp.gpu._adapters import Adapter, rank
from lowp.gpu._driver import keep_forever, skip_exit_handlers_in_children

# From wgpu's names to ours.
_BACKENDS = {"Vulkan": "vulkan", "Metal": "metal", "D3D12": "dx12", "OpenGL": "gles", "OpenGLES": "gles"}
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}


def import_wgpu() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise ImportError("lowp.gpu needs the wgpu package; in lowp's checkout, run: pip install '.[gpu]'") from error
    try:
        import wgpu.backends.auto
    except (ImportError, OSError, RuntimeError, AttributeError) as error:  # the last for a missing symbol
        fix = (
            f"correct or unset WGPU_LIB_PATH={path!r}"
            if (path := os.environ.get("WGPU_LIB_PATH"))
            else "install a wheel for this system with: pip install --force-reinstall --only-binary wgpu wgpu"
        )
        raise ImportError(f"wgpu's native library will not load ({' '.join(str(error).split())}); {fix}") from error
    return wgpu


def can_compute(adapter: Adapter) -> bool:
    """Compute shaders came with OpenGL 4.3 and OpenGL ES 3.1. An older context may report limits for them anyway."""
    version = re.search(r"(\d+)\.(\d+)", adapter.driver)  # for OpenGL, the driver's text is GL_VERSION
    if adapter.backend != "gles" or not version:
        return True
    return (int(version[1]), int(version[2])) >= ((3, 1) if "OpenGL ES" in adapter.driver else (4, 3))


@functools.cache
def _enumerate() -> dict[Adapter, Any]:
    wgpu = import_wgpu()
    skip_exit_handlers_in_children()
    handles: dict[Adapter, Any] = {}
    for handle in keep_forever(wgpu.gpu.enumerate_adapters_sync()):
        info = handle.info
        if backend := _BACKENDS.get(info["backend_type"]):
            kind = _KINDS.get(info["adapter_type"], "unknown")
            handles.setdefault(Adapter(info["device"], backend, kind, info["description"]), handle)
    return handles


@functools.cache
def find_adapters() -> dict[Adapter, Any]:
    """Each with wgpu's own object, best first. The caller holds the lock."""
    handles = _enumerate()
    return {
        adapter: handles[adapter]
        for adapter in sorted(handles, key=rank)
        if can_compute(adapter) and handles[adapter].limits["max-compute-invocations-per-workgroup"]
    }


def left_out() -> list[Adapter]:
    """The adapters that have no compute shaders. The caller holds the lock."""
    return [adapter for adapter in _enumerate() if adapter not in find_adapters()]
