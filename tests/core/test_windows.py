"""What lowp asks of Windows, with real calls. `tools/wine` runs these on Linux."""

import ctypes
import os
import struct
import sys

import pytest
from child import in_child

from lowp._cpu import host
from lowp._cpu.llvm import cache

if sys.platform == "win32":
    from lowp._cpu.host import windows
else:
    pytestmark = pytest.mark.skip(reason="needs Windows")


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@in_child
def test_the_affinity_mask_limits_the_cores():
    assert host.usable_cores() > 1
    this_process, mask = ctypes.c_void_p(-1), ctypes.c_size_t()
    ctypes.windll.kernel32.GetProcessAffinityMask(this_process, ctypes.byref(mask), ctypes.byref(ctypes.c_size_t()))
    assert ctypes.windll.kernel32.SetProcessAffinityMask(this_process, ctypes.c_size_t(mask.value & -mask.value))
    assert host.usable_cores() == 1


def test_the_level_2_cache_is_asked_for(monkeypatch):
    monkeypatch.setattr(host, "_GUESSED_L2_BYTES", 0)
    assert 2**17 <= host.l2_bytes.__wrapped__() <= 2**25


def test_a_level_2_cache_is_divided_among_cores_and_not_their_threads(monkeypatch):
    cores = [struct.pack("<QQ16x", threads, 0) for threads in (0b11, 0b1100, 0b110000)]
    caches = [struct.pack("<QQBBHIQ", 0b1111, 2, level, 8, 64, level << 20, 0) for level in (1, 3, 2)]
    answer = b"".join(cores + caches)

    def report(table, size):
        size._obj.value = len(answer)
        return table is not None and ctypes.memmove(table, answer, len(answer))

    monkeypatch.setattr(windows._kernel, "GetLogicalProcessorInformation", report)
    assert windows.l2_bytes() == 1 << 20


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWP_CACHE_DIR", str(tmp_path))
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    return cache.files()[0]


@pytest.mark.parametrize(("everyones_rights", "expected"), [("FR", b"code"), ("FW", None), ("FA", None)])
def test_a_cache_file_that_others_may_write_is_not_trusted(file, everyones_rights, expected):
    security, descriptor, access_list = ctypes.windll.advapi32, ctypes.c_void_p(), 4
    text = f"D:P(A;;FA;;;{windows._this_user()})(A;;{everyones_rights};;;WD)"
    assert security.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, 1, ctypes.byref(descriptor), None)
    assert security.SetFileSecurityW(str(file), access_list, descriptor)
    assert cache.read("key") == expected


def test_another_users_cache_file_is_not_trusted(file, monkeypatch):
    monkeypatch.setattr(windows, "_this_user", lambda: "S-1-5-21-1-2-3-4")
    monkeypatch.setattr(windows, "_ALWAYS_TRUSTED", ())  # an administrator's files belong to that group
    assert cache.read("key") is None
