"""All that lowp asks the operating system. Linux is tested; macOS and Windows follow their documentation."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
import stat
import sys
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

_GUESSED_L2_BYTES = 512 * 1024


def architecture() -> str:
    """The architecture of this process as LLVM names it, such as "x86_64" or "aarch64"."""
    name = llvm.get_process_triple().partition("-")[0]
    return "aarch64" if name == "arm64" else name


def cpu_name() -> str:
    """LLVM's name for this CPU. It steers scheduling alone: in a VM, name and features can disagree."""
    return llvm.get_host_cpu_name()


def description() -> str:
    return f"{cpu_name()} ({architecture()}, {platform.system()})"


@cache
def features() -> frozenset[str]:
    """The instruction sets that both the CPU and the system support, by their LLVM names."""
    if architecture() == "x86_64":  # LLVM reads CPUID, and XCR0 for the registers that the system saves
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    if architecture() == "aarch64":
        return frozenset({"neon", *(name for name, present in _arm_extensions().items() if present)})
    return frozenset()


def _arm_extensions() -> dict[str, int]:
    if sys.platform == "linux":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        hwcap, hwcap2 = getauxval(16), getauxval(26)
        return {"dotprod": hwcap >> 20 & 1, "i8mm": hwcap2 >> 13 & 1}
    if sys.platform == "darwin":
        return {"dotprod": _sysctl("hw.optional.arm.FEAT_DotProd"), "i8mm": _sysctl("hw.optional.arm.FEAT_I8MM")}
    if sys.platform == "win32":
        return {"dotprod": ctypes.windll.kernel32.IsProcessorFeaturePresent(43)}  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
    return {}


def _sysctl(name: str) -> int:
    """A macOS integer setting, or 0 if there is none of that name."""
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


@cache
def request_amx() -> bool:
    """Asks for AMX's tile registers, without which its first instruction kills the process."""
    if sys.platform == "linux":
        arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
        return ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
    return False


@cache
def l2_bytes() -> int:
    """The level 2 cache of one core."""
    if sys.platform == "darwin":
        cores_sharing = max(_sysctl("hw.perflevel0.cpusperl2"), 1)
        return _sysctl("hw.perflevel0.l2cachesize") // cores_sharing or _GUESSED_L2_BYTES
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if int((folder / "level").read_text()) == 2:
                return int((folder / "size").read_text().strip().removesuffix("K")) * 1024 or _GUESSED_L2_BYTES
    return _GUESSED_L2_BYTES


def usable_cores() -> int:
    """The cores that this process's affinity mask and its container's quota allow."""
    if sys.platform == "linux":
        return min([len(os.sched_getaffinity(0)), *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])
    return os.cpu_count() or 1


def cgroup_quotas(membership: Path, root: Path) -> list[int]:
    """The CPU quota, in whole cores, of each control group that holds this process."""
    folders: list[Path] = []
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders += [root / controllers / level for level in (group, *group.parents)]
    quotas = []
    for folder in folders:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, then version 1
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas


def yield_function() -> int:
    """The address of a C function that offers this thread's core to another."""
    if sys.platform == "win32":
        return function_address(ctypes.windll.kernel32.SwitchToThread)
    return function_address(ctypes.CDLL(None).sched_yield)


def function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def check_executable_memory() -> None:
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise OSError(
            "lowp runs code that it generates, but this system refuses to make memory executable; allow it for this "
            "process (systemd's MemoryDenyWriteExecute, SELinux's execmem, or macOS's JIT entitlement)"
        ) from error


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to a file. Windows guards a user's folders with access lists."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def around_fork(**handlers: object) -> None:
    """os.register_at_fork, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)  # type: ignore[arg-type]
