"""What is installed, and what a report says of the machine that it ran on."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import lowp
from lowp._cpu import choose_kernel, host


def lacking(*packages: str) -> str:
    """How to get these packages, or "" if all are installed."""
    are_installed = all(find_spec(package.replace("-", "_")) for package in packages)
    return "" if are_installed else f"`pip install {' '.join(packages)}`"


def versions(packages: Iterable[str]) -> dict[str, str]:
    return {"lowp": lowp.__version__} | {name: version(name) for name in packages}


def describe(kernel: str | None, threads: int, peer_packages: Iterable[str]) -> dict[str, Any]:
    return {
        "cpu": host.description(),
        "kernel": choose_kernel(kernel).name,
        "threads": threads,
        "versions": versions(["numpy", "llvmlite", *peer_packages]),
    }
