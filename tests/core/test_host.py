"""How lowp reads a machine: container quotas, a Mac's cores, and which instruction sets it may use."""

import ctypes
import os
from types import SimpleNamespace

import pytest

from lowp._cpu import host, kernels
from lowp._cpu.isa.amx import Amx
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.vnni import Avx512Vnni

VERSION_1 = "4:memory:/other\n2:cpu,cpuacct:/job"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": ""}, None),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ("0::/outside/the/container", {"cpu.max": "400000 100000"}, 4),
        (VERSION_1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "150000", "cpu,cpuacct/job/cpu.cfs_period_us": "50000"}, 3),
        (VERSION_1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1", "cpu,cpuacct/job/cpu.cfs_period_us": "50000"}, None),
        (None, {}, None),
    ],
)
def test_container_quotas(tmp_path, membership, files, cores):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(host.cgroup_quotas(tmp_path / "membership", tmp_path), default=None) == cores


@pytest.mark.parametrize(
    ("levels", "cores"),
    [
        ([("Performance", 8), ("Efficiency", 2)], 8),
        ([(None, 4), (None, 6)], 4),
        ([("Super", 6), ("Performance", 12)], 18),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6),
        ([(None, 3)], 3),
        ([], 20),
    ],
)
def test_a_macs_efficiency_cores_are_not_counted(monkeypatch, levels, cores):
    settings = {"hw.nperflevels": len(levels).to_bytes(4, "little")} if levels else {}
    for level, (name, count) in enumerate(levels):
        settings[f"hw.perflevel{level}.logicalcpu"] = count.to_bytes(4, "little")
        settings[f"hw.perflevel{level}.name"] = name and name.encode() + b"\0"

    def sysctlbyname(name, value, size, *_):
        if not (answer := settings.get(name.decode())):
            return -1
        value.raw, size._obj.value = answer, len(answer)
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
        patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
        patch.setattr(os, "cpu_count", lambda: 20)
        assert (host.usable_cores(), host.worker_cpus()) == (cores, frozenset())


def test_refused_executable_memory_names_the_entitlement_that_llvm_needs(monkeypatch):
    def refuse():
        raise PermissionError

    monkeypatch.setattr(host.llvm, "check_jit_execution", refuse)
    with pytest.raises(OSError, match="allow-unsigned-executable-memory"):
        host.check_executable_memory()


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ((), {"portable"}),
        ((*Avx2.features, "avx512f", "avx512bw"), {"avx2", "portable"}),
        (Avx512Vnni.features, {"avx512_vnni", "portable"}),
        (Amx.features, {"amx", "avx512_vnni", "portable"}),
    ],
)
def test_a_kernel_needs_all_its_features(features, expected):
    assert {kernel.name for kernel in kernels.TABLE if kernel.is_usable(frozenset(features))} == expected
