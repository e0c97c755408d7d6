"""Compiled kernels on disk: reused when sound, ignored when not, and never one for each shape."""

import compileall
import os
import py_compile
import shutil
import stat
import sys
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
import pytest
from child import in_child, run_python
from draws import Draw

import lowp
from lowp._cpu import kernels
from lowp._cpu.kernels.amx import TileRegisters
from lowp._cpu.kernels.base import tiles
from lowp._cpu.llvm import cache, cache_key, jit
from lowp._cpu.ops.product.panel import narrow_tiles

POSIX_ONLY = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
COUNT_COMPILES = """
import workload
from lowp._cpu import host
from lowp._cpu.llvm import jit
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


CHANGES = {
    "cpu features": "features = host.features() | {'new'}; host.features = lambda: features",
    "cpu name": "host.cpu_name = lambda: 'another'",
    "system": "triple = host.triple(); host.triple = lambda: triple + '2'",
    "llvm": "llvmlite.binding.llvm_version_info = (99,)",
    "llvmlite": "llvmlite.__version__ += '.1'",
    "numpy": "numpy.__version__ += '.1'",
    "python": "sys.version += '+'",
    "abi": "sys.abiflags = 'another'",
    "byte order": "sys.byteorder = 'big'",
    "object header": "cache_key.object = complex",
}


def test_each_part_of_the_platform_is_in_the_key():
    program = f"""
import sys, llvmlite.binding, numpy
from lowp._cpu import host
from lowp._cpu.llvm import cache_key
seen = {{None, cache_key.key()}}
for name, change in {CHANGES!r}.items():
    exec(change)
    cache_key._platform.cache_clear()
    assert cache_key.key() not in seen, name
    seen.add(cache_key.key())
"""
    run_python(program)


def test_another_compiler_shares_no_kernel(folder):
    assert compiles() == compiles("jit.llvm.llvm_version_info = (99,)")


def test_the_key_holds_arguments_by_value_and_refuses_code_from_elsewhere():
    plain, altered = (type(kernels.choose("portable").isa)() for _ in range(2))
    altered.lanes = 64
    assert cache_key.key(plain) == cache_key.key(kernels.choose("portable").isa) != cache_key.key(altered)
    assert cache_key.key(partial(lowp.matmul, 1)) != cache_key.key(partial(lowp.matmul, 2))
    word = "signed"
    assert cache_key.key(word, word) == cache_key.key(word, word.upper().lower())
    for unknown in (run_python, Draw(0), lambda: 0, type("Subclass", (type(plain),), {})()):
        assert cache_key.key(unknown) is None


def test_every_kind_of_kernel_is_cached(folder):
    program = """
import numpy as np, lowp
from lowp._cpu.llvm import jit
x, w = np.ones((1, 9, 9, 8), np.int8), np.ones((8, 3, 3, 8), np.int8)
stage = lowp.FixedPoint.from_scale(0.5)
lowp.conv2d(x, w, output=stage), lowp.conv2d(x, w[..., :1], groups=8), lowp.Dense(np.ones((8, 8)))(np.ones((2, 8)))
lowp.requantize(lowp.row_sums(x[0, 0]), stage), lowp.matmul(*[np.ones(9000, np.int8)] * 2)
print(len(jit._units))
"""
    assert int(run_python(program)) == len(cache.files())


# A generator in a module that is imported late, whose constant comes from another, imported later still.
PROBE = """
from lowp._cpu.llvm.ir import I64
from lowp._cpu.llvm.records import Signature
class Probe(Signature, returns=I64): ...
def probe(module, isa):
    from lowp._constant import VALUE
    Probe.define(module).code.leave(VALUE)
"""
RUN_PROBE = """
import ctypes, importlib, pathlib, lowp
from lowp._cpu import kernels
from lowp._cpu.llvm import jit
def upgrade():
    pathlib.Path(lowp.__file__).with_name("_constant.py").write_text("VALUE = 22")
{}
from lowp._probe import probe
print(ctypes.CFUNCTYPE(ctypes.c_int64)(jit.load(probe, kernels.choose("portable").isa)["Probe"])())
"""


@pytest.fixture
def build(tmp_path, folder):
    """A copy of the package, with the probe."""
    package = tmp_path / "site" / "lowp"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(lowp.__file__).parent, package, ignore=ignore, copy_function=shutil.copyfile)
    (package / "_probe.py").write_text(PROBE)
    (package / "_constant.py").write_text("VALUE = 1")
    return package


def probe(path, setup=""):
    environment = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": 1, "PYTHONPYCACHEPREFIX": None}
    return int(run_python(RUN_PROBE.format(setup), environment=environment))


def test_a_constant_anywhere_in_the_package_is_in_the_key(build):
    assert probe(build.parent) == 1
    (build / "_constant.py").write_text("VALUE = 2")
    assert probe(build.parent) == 2
    assert len(cache.files()) == 2


@pytest.mark.parametrize(
    ("setup", "value"),
    [
        ("import lowp._constant; upgrade()", 1),
        ("upgrade()", 22),
        ("import lowp._probe; lowp._source.fingerprint(); upgrade()", 22),
        ("import lowp._probe, lowp._constant as c; lowp._source.fingerprint(); upgrade(); importlib.reload(c)", 22),
    ],
    ids=["after the import", "before a lazy import", "before the generator's own import", "before a reload"],
)
def test_an_upgrade_under_a_running_process_spoils_neither_build(build, setup, value):
    assert probe(build.parent, setup) == value
    assert probe(build.parent) == 22
    (build / "_constant.py").write_text("VALUE = 1")
    assert probe(build.parent) == 1


def test_stale_bytecode_is_not_taken_for_its_source(build):
    source = build / "_constant.py"
    bytecode = build / "__pycache__" / f"_constant.{sys.implementation.cache_tag}.pyc"
    py_compile.compile(source, bytecode, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    os.utime(bytecode, (1e9, 1e9))
    source.write_text("VALUE = 2")
    assert probe(build.parent) == 1
    bytecode.unlink()
    assert probe(build.parent) == 2


@pytest.mark.parametrize("form", ["zipped", "bytecode only"])
def test_a_build_without_source_files_caches_nothing(build, form):
    if form == "zipped":
        path = shutil.make_archive(str(build.parent), "zip", build.parent)
    else:
        path = build.parent
        compileall.compile_dir(build, legacy=True, quiet=1)
        for source in list(build.rglob("*.py")):
            source.unlink()
    assert probe(path) == 1
    assert not cache.files()


@POSIX_ONLY
def test_a_user_with_no_home_only_pays_for_a_compile(tmp_path):
    program = f"""
import os, pwd
os.chdir({str(tmp_path)!r})
pwd.getpwuid = {{}}.__getitem__
import workload
from lowp._cpu.llvm import cache
print(workload.multiplies_correctly(), cache.folder(), cache.files())
"""
    unset = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOWP_CACHE_DIR"])
    assert run_python(program, environment=unset) == "True None []\n"
    assert not list(tmp_path.iterdir())


def test_an_unexpanded_home_is_not_taken_for_a_folder(monkeypatch):
    monkeypatch.delenv("LOWP_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda *_, **__: "~/.cache/lowp")
    assert cache.folder() is None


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
    by_width = [unit for unit in jit._units if unit[0] in (tiles, narrow_tiles)]
    for_amx = [unit for unit in jit._units if isinstance(unit[1], TileRegisters)]
    assert len(jit._units) - len(by_width) - len(for_amx) <= 12
    assert len(for_amx) <= 2  # a driver and its tiles; all else is shared with VNNI
    assert len(by_width) <= 8  # one for each count of strips in a panel, and with VNNI a fused one too
