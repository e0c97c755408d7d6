"""All that lowp asks the operating system. Windows has run only under Wine, and macOS only with faked answers."""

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

from lowp._cpu.host.lock import exclusive

if sys.platform == "linux":
    from lowp._cpu.host import openmp
elif sys.platform == "win32":
    from lowp._cpu.host import windows

_GUESSED_L2_BYTES = 512 * 1024
# Some other cores' scheduling models in LLVM 20 and 22 abort the process (oryon-1, ampere1b), or make tiles spill.
_SOUND_ARM_MODELS = ("cortex-", "neoverse-", "apple-")


@cache
@exclusive
def triple() -> str:
    return llvm.get_process_triple()


def architecture() -> str:
    """The architecture of this process as LLVM names it, such as "x86_64" or "aarch64"."""
    name = triple().partition("-")[0]
    return "aarch64" if name == "arm64" else name


@exclusive
def cpu_name() -> str:
    """The CPU that LLVM should schedule for. It never chooses instructions: in a VM, name and features can disagree."""
    name = llvm.get_host_cpu_name()
    return name if architecture() != "aarch64" or name.startswith(_SOUND_ARM_MODELS) else "generic"


def description() -> str:
    return f"{exclusive(llvm.get_host_cpu_name)()} ({architecture()}, {platform.system()})"


@cache
@exclusive
def features() -> frozenset[str]:
    """The instruction sets that both the CPU and the system support, by their LLVM names."""
    if architecture() == "x86_64":  # LLVM reads CPUID, and XCR0 for the registers that the system saves
        names = (name for name, present in llvm.get_host_cpu_features().items() if present)
        return frozenset(name for name in names if sys.platform == "linux" or not name.startswith("amx"))
    if architecture() == "aarch64":
        return frozenset(name for name, present in _arm_features().items() if present)
    return frozenset()


def _arm_features() -> dict[str, int]:
    """Each system reports only what all of its cores have. llvmlite's own list lacks dotprod and i8mm."""
    if sys.platform == "linux":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        hwcap, hwcap2 = getauxval(16), getauxval(26)
        # HWCAP_ASIMD, HWCAP_ASIMDDP and HWCAP2_I8MM
        return {"neon": hwcap >> 1 & 1, "dotprod": hwcap >> 20 & 1, "i8mm": hwcap2 >> 13 & 1}
    # macOS and Windows both require NEON, and answer 0 for a feature that they are too old to know.
    if sys.platform == "darwin":
        dotprod, i8mm = (_sysctl(f"hw.optional.arm.FEAT_{name}") for name in ("DotProd", "I8MM"))
        return {"neon": 1, "dotprod": dotprod, "i8mm": i8mm}
    if sys.platform == "win32":
        # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE
        dotprod, i8mm = map(ctypes.windll.kernel32.IsProcessorFeaturePresent, (43, 66))
        return {"neon": 1, "dotprod": dotprod, "i8mm": i8mm}
    return {}


def _sysctl_bytes(name: str) -> bytes:
    """A macOS setting, which is empty if there is none of that name."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _sysctl(name: str) -> int:
    return int.from_bytes(_sysctl_bytes(name), "little")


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
    if sys.platform == "win32":
        return windows.l2_bytes() or _GUESSED_L2_BYTES
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if int((folder / "level").read_text()) == 2:
                return int((folder / "size").read_text().strip().removesuffix("K")) * 1024 or _GUESSED_L2_BYTES
    return _GUESSED_L2_BYTES


def usable_cores() -> int:
    """The cores that this process's affinity mask and its container's quota allow, but for a Mac's efficiency cores."""
    if sys.platform == "linux":
        cpus = worker_cpus() or os.sched_getaffinity(0)
        return min([len(cpus), *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])
    if sys.platform == "darwin":
        return _fast_mac_cores() or os.cpu_count() or 1
    if sys.platform == "win32":
        return windows.affinity_count() or os.cpu_count() or 1
    return os.cpu_count() or 1


def worker_cpus() -> frozenset[int]:
    """The CPUs to which a thread started by this one must widen its mask; none if it should keep what it inherits."""
    if sys.platform == "linux":
        return openmp.cpus_before_binding()
    return frozenset()


def _fast_mac_cores() -> int:
    """Levels are listed fastest first. The last is of efficiency cores, unless it is named otherwise (M5 Pro)."""
    levels = [f"hw.perflevel{level}" for level in range(_sysctl("hw.nperflevels"))]
    if len(levels) > 1 and _sysctl_bytes(f"{levels[-1]}.name").rstrip(b"\0") in (b"Efficiency", b""):
        levels.pop()
    return sum(_sysctl(f"{level}.logicalcpu") for level in levels)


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


@exclusive
def check_executable_memory() -> None:
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise OSError(
            "lowp runs code that it generates, but this system refuses to make memory executable; allow it for this "
            "process (systemd's MemoryDenyWriteExecute, SELinux's execmem, or on macOS the entitlement "
            "com.apple.security.cs.allow-unsigned-executable-memory)"
        ) from error


def is_private(descriptor: int) -> bool:
    """Whether only this user can write to a file."""
    if sys.platform == "win32":
        return windows.is_private(descriptor)
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def around_fork(**handlers: object) -> None:
    """os.register_at_fork, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)  # type: ignore[arg-type]
