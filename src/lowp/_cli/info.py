"""Show the CPU, kernels, threads, kernel cache and GPU adapters."""

from __future__ import annotations

import argparse
import platform
from importlib.metadata import version

import lowp
from lowp._cpu import choose_kernel, host, kernel_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The report has no options."""


def _adapters() -> list[str]:
    try:
        return [str(adapter) for adapter in lowp.gpu.adapters()] or ["none found"]
    except ImportError as error:
        return [f"not checked: {error}"]


def _show(label: str, *lines: str) -> None:
    for index, line in enumerate(lines):
        print(f"{'' if index else label:9}{line}", flush=True)


def run(args: argparse.Namespace) -> None:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "llvmlite"))
    _show("lowp", f"{lowp.__version__} (Python {platform.python_version()}, {libraries})")
    _show("CPU", f"{host.description()}, {host.l2_bytes() // 1024} KiB of L2 cache per core")
    default = choose_kernel(None).name
    _show("Kernels", ", ".join(f"{name} (default)" if name == default else name for name in lowp.kernels()))
    _show("Threads", f"{lowp.get_num_threads()} (usable cores: {host.usable_cores()})")
    folder = kernel_cache.folder()
    used, limit = kernel_cache.total_bytes(".plan") >> 20, kernel_cache.limit_bytes() >> 20
    held = f"compiled kernels: {len(kernel_cache.files())}; models: {used} of {limit} MB"
    _show("Cache", f"{folder} ({held})" if folder else "none; set LOWP_CACHE_DIR")
    _show("GPU", *_adapters())
