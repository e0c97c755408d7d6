"""Which Arm kernels each system's answers lead to. The systems are faked here; tests/emulated asks a real Linux."""

import ctypes
from types import SimpleNamespace

import pytest

from lowp._cpu import host
from lowp._cpu.kernels import TABLE

# What a system reports, and the best kernel. A VM may hide any one feature.
CORES = [
    (set(), "neon"),
    ({"dotprod"}, "neon_dot"),
    ({"dotprod", "i8mm"}, "neon_i8mm"),
    ({"i8mm"}, "neon"),
]


@pytest.fixture
def best_kernel(monkeypatch):
    def on(platform):
        with monkeypatch.context() as patch:
            patch.setattr(host, "architecture", lambda: "aarch64")
            patch.setattr(host, "sys", SimpleNamespace(platform=platform))
            features = host.features.__wrapped__()
        return next(kernel.name for kernel in TABLE if kernel.is_usable(features))

    return on


@pytest.mark.parametrize(("extensions", "kernel"), CORES)
def test_macos(extensions, kernel, best_kernel, monkeypatch):
    names = {"hw.optional.arm.FEAT_DotProd": "dotprod", "hw.optional.arm.FEAT_I8MM": "i8mm"}
    monkeypatch.setattr(host, "_sysctl", lambda name: int(names[name] in extensions))
    assert best_kernel("darwin") == kernel


@pytest.mark.parametrize(("extensions", "kernel"), CORES)
def test_windows(extensions, kernel, best_kernel, monkeypatch):
    names = {43: "dotprod", 66: "i8mm"}
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent=lambda number: int(names[number] in extensions))
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    assert best_kernel("win32") == kernel


def test_an_unknown_system_gets_portable(best_kernel):
    assert best_kernel("freebsd14") == "portable"


@pytest.mark.parametrize(
    ("core", "tuning"),
    [("neoverse-v1", "neoverse-v1"), ("oryon-1", "generic"), ("ampere1b", "generic"), ("carmel", "generic")],
)
def test_a_core_with_a_faulty_model_is_scheduled_as_generic(core, tuning, monkeypatch):
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host.llvm, "get_host_cpu_name", lambda: core)
    assert host.cpu_name() == tuning
    assert core in host.description()
