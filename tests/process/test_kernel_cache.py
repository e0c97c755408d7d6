"""Compiled kernels on disk: reused when sound, ignored when not, and never one for each shape."""

import os
import stat
import sys

import numpy as np
import pytest
from child import in_child, run_python
from draws import Draw

import lowp
from lowp._cpu import cache, jit

POSIX_ONLY = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
COUNT_COMPILES = """
import workload
from lowp._cpu import host, jit
compiled, optimize = [], jit._optimized
jit._optimized = lambda *arguments: compiled.append(arguments) or optimize(*arguments)
{}
assert workload.multiplies_correctly()
print(len(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWP_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compiles(setup=""):
    """How many modules a new process compiles for one product."""
    return int(run_python(COUNT_COMPILES.format(setup)))


def test_a_second_process_compiles_only_what_is_damaged(folder):
    assert compiles() == len(cache.files()) > 0
    assert compiles() == 0
    truncated, altered, *_ = cache.files()
    truncated.write_bytes(truncated.read_bytes()[:200])
    altered.write_bytes(altered.read_bytes()[:-1] + b"?")
    assert compiles() == 2
    assert compiles() == 0


@pytest.mark.parametrize(
    "change",
    ["features = host.features() | {'new'}; host.features = lambda: features", "jit.llvm.llvm_version_info = (99,)"],
    ids=["cpu", "llvm"],
)
def test_another_cpu_or_compiler_shares_no_kernel(folder, change):
    assert compiles() == compiles(change)


def test_a_file_is_good_only_whole_and_for_its_own_key(folder):
    cache.write("first", b"code")
    [first] = cache.files()
    sound = first.read_bytes()
    cache.write("second", b"other code")
    [second] = set(cache.files()) - {first}
    for damaged in (b"", sound[:10], sound[:-1], sound + b"\0", second.read_bytes()):
        first.write_bytes(damaged)
        assert cache.read("first") is None
    first.write_bytes(sound)
    assert cache.read("first") == b"code"


@POSIX_ONLY
def test_files_are_private_and_others_are_not_trusted(folder, monkeypatch):
    cache.write("key", b"code")
    [file] = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    for mode, expected in ((0o620, None), (0o602, None), (0o444, b"code")):
        file.chmod(mode)
        assert cache.read("key") == expected
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    assert cache.read("key") is None


@POSIX_ONLY
def test_a_folder_that_cannot_be_written_only_costs_a_compile(folder):
    if os.geteuid() == 0:  # no mode stops root, but a file in the way does
        folder.touch()
    else:
        folder.mkdir(0o500)
    assert compiles() > 0
    assert not cache.files()


def test_a_failed_write_leaves_nothing_behind(folder, monkeypatch):
    def fail(*_):
        raise OSError

    monkeypatch.setattr(os, "replace", fail)
    cache.write("key", b"code")
    assert not list(folder.iterdir())


@in_child
def test_explain_compiles_nothing_and_500_shapes_compile_a_handful():
    lowp.explain(np.ones((300, 300), np.uint8), np.ones((300, 300), np.int8), output=lowp.FloatScale(1))
    assert not jit._units
    draw = Draw(0)
    for _ in range(500):
        m, k, n = (draw.size(200) for _ in range(3))
        a, b = draw.eight_bit((m, k)), draw.eight_bit((k, n))
        stage = lowp.FloatScale(draw.fractions(draw.choice(((), (n,)))), zero_point=draw.randint(-9, 9))
        lowp.matmul(a, b, a_zero_point=draw.randint(0, 99), b_zero_point=draw.randint(0, 1), output=stage)
    assert len(jit._units) <= 13
