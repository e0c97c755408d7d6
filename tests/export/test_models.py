"""An exported model, linked with a C program, gives the session's bits."""

import platform
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from emulated.small_models import BUILDERS
from export.linking import KERNELS_HERE, NEEDS_C, RESET, Program, export, macro, replies, size_flags, succeed
from onnx_models.building import codes, parsed
from tflite_models import cases, stateful_cases

from lowp._model_files import open_session

pytestmark = NEEDS_C
ON_EMULATED_X86 = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-user"
)


def saved(folder, text, **constants):
    onnx.save(parsed(text, **constants), folder / "model.onnx")
    return folder / "model.onnx"


def saved_case(folder, name):
    model = cases.build(name)
    (folder / "model.tflite").write_bytes(bytes(model))
    return folder / "model.tflite", model.feeds_in_turn()


def linked(path, feeds, *flags):
    """The program and the session."""
    session, folder = open_session(path), export(path, path.parent / "out put", *size_flags(feeds), *flags)
    results = session.run(None, feeds)
    session.reset()
    return Program(folder, feeds, results), session


@pytest.mark.parametrize("name", BUILDERS)
def test_small_models(name, tmp_path):
    feeds = BUILDERS[name](tmp_path / name)
    program, session = linked(tmp_path / name, feeds)
    stream = [RESET, feeds, {name: np.roll(x, 5) for name, x in feeds.items()}]
    assert program.run(stream) == replies(session, stream)


@pytest.mark.parametrize("name", KERNELS_HERE)
def test_each_kernel_needs_only_memcpy_and_its_like(name, tmp_path):
    feeds = BUILDERS["encoder.onnx"](tmp_path / "model.onnx")
    program, session = linked(tmp_path / "model.onnx", feeds, "--kernel", name)
    assert program.run([RESET, feeds]) == replies(session, [feeds])
    symbols = [line.split()[-2:] for line in succeed("nm", tmp_path / "out put/net.o").stdout.decode().splitlines()]
    assert {symbol for kind, symbol in symbols if kind == "U"} <= {"memcpy", "memmove", "memset"}
    assert {symbol for kind, symbol in symbols if kind == "T"} == {"net_reset", "net_run", "net_run_threads"}
    assert {kind for kind, _ in symbols} <= set("UTtr"), "nothing in the object may change"


def test_a_streaming_model_keeps_its_state_until_it_is_reset(tmp_path):
    path, turns = saved_case(tmp_path, next(name for name in cases.CASES if name.startswith("streaming")))
    program, session = linked(path, turns[0])
    stream = [RESET, *turns[:3], turns[0], RESET, *turns]
    expected = replies(session, stream)
    assert expected[0] != expected[3]
    assert program.run(stream) == program.run(stream, threads=2) == expected
    assert program.run(turns[:1])[0][0] == int(macro(tmp_path / "out put", "NET_BAD_WORKSPACE"))


def test_the_callers_threads_give_the_same_bits(tmp_path):
    random = np.random.default_rng(0)
    text = "g (int8[300, 500] x) => (int32[300, 200] y) { y = MatMulInteger(x, w) }"
    feeds, w = {"x": codes(random, (300, 500), np.int8)}, codes(random, (500, 200), np.int8)
    program, _ = linked(saved(tmp_path, text, w=w), feeds, "--threads", "3")
    expected = (feeds["x"].astype(np.int64) @ w).astype(np.int32).tobytes()
    for threads in (1, 2, 3, 9):
        assert program.run([RESET, feeds], threads) == [(0, expected)]
        assert program.shared_steps == (threads > 1)


@pytest.mark.filterwarnings("ignore:nothing in this model")
def test_outputs_that_need_no_work_and_inputs_that_nothing_reads(tmp_path):
    text = """g (float[n, 3] x, int32[2] unused, bool[2] flags) => (float[n, 3] y, int64[2] shape, int8[2] c,
        bool[2] flags, float[n, 3] y, float[n, 3] same) { y = Neg(x) shape = Shape(x) same = Identity(x) }"""
    feeds = {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "unused": np.int32([7, 8]), "flags": np.array([True, False])}
    program, _ = linked(saved(tmp_path, text, c=np.int8([9, -9])), feeds)
    expected = -feeds["x"], np.int64([2, 3]), np.int8([9, -9]), feeds["flags"], -feeds["x"], feeds["x"]
    assert program.run([feeds]) == [(0, b"".join(y.tobytes() for y in expected))]


def test_a_bad_index_is_an_error_code_and_leaves_the_state_alone(tmp_path):
    m = cases.Model()
    stateful_cases.initialize(m, total=(np.int32([10, 20]),))
    variable, ids = stateful_cases.handle(m, "total"), m.input(np.int32([0, 1]))
    total = m.add("ADD", [m.add("READ_VARIABLE", [variable], m.tensor("int32", shape=(2,))), ids])
    m.add("ASSIGN_VARIABLE", [variable, total], [])
    m.outputs = [total, m.add("GATHER", [[5, 6, 7], ids], m.tensor("int32"), cases.table("GatherOptions"))]
    (tmp_path / "model.tflite").write_bytes(bytes(m))
    program, _ = linked(tmp_path / "model.tflite", m.feeds)
    first, *bad, last = program.run([RESET, *({"": np.int32(x)} for x in ([1, 2], [0, 3], [-(2**31), 0], [2, 2]))])
    assert [status for status, _ in bad] == [int(macro(tmp_path / "out put", "NET_BAD_INDEX"))] * 2
    assert [first, last] == [(0, np.int32([11, 22, 6, 7]).tobytes()), (0, np.int32([13, 24, 7, 7]).tobytes())]


def test_an_overflow_is_an_error_code(tmp_path):
    text = "g (uint8[1, 40000] x) => (int32[1, 1] y) { y = MatMulInteger(x, w) }"
    small, large = ({"x": np.full((1, 40000), value, np.uint8)} for value in (1, 255))
    program, _ = linked(saved(tmp_path, text, w=np.full((40000, 1), 255, np.uint8)), small)
    (status, _), after = program.run([RESET, large, small])
    assert status == int(macro(tmp_path / "out put", "NET_OVERFLOW"))
    assert after == (0, np.int32(255 * 40000).tobytes())


@ON_EMULATED_X86
@pytest.mark.parametrize(
    ("name", "cpu", "runs"),
    [
        ("portable", "qemu64", True),
        ("avx2", "Nehalem", False),
        ("avx2", "Haswell,check=off,f16c=off", False),
        ("avx2", "Haswell,check=off", True),
        *((name, "Haswell,check=off", False) for name in ("avx_vnni", "avx512bw", "avx512_vnni", "amx")),
    ],
)
def test_a_cpu_that_lacks_the_kernel_is_an_error_code(name, cpu, runs, tmp_path):
    text, feeds = "g (int8[1, 4] x) => (int32[1, 1] y) { y = MatMulInteger(x, w) }", {"x": np.int8([[1, 2, 3, 4]])}
    program, _ = linked(saved(tmp_path, text, w=np.ones((4, 1), np.int8)), feeds, "--kernel", name)
    for status, y in program.run([feeds, RESET, feeds], cpu=cpu):
        if runs:
            assert (status, y) == (0, np.int32(10).tobytes())
        else:
            assert status == int(macro(tmp_path / "out put", "NET_UNSUPPORTED_CPU"))


def test_the_manuals_program(tmp_path):
    m = cases.Model()
    x = m.random_input("int8", (1, 40))
    m.add("QUANTIZE", [x], m.tensor("int8", 0.0625, -3))
    (tmp_path / "model.tflite").write_bytes(bytes(m))
    export(tmp_path / "model.tflite", tmp_path)
    page = (Path(__file__).parents[2] / "docs/export.md").read_text()
    (tmp_path / "main.c").write_text("".join(re.findall(r"^```c\n(.*?)^```", page, re.M | re.S)))
    succeed("cc", "main.c", "net.o", "-o", "classify", cwd=tmp_path)
    ((y,),) = open_session(tmp_path / "model.tflite").run(None, m.feeds)
    printed = succeed(tmp_path / "classify", input=m.feeds[x.name].tobytes()).stdout.decode()
    assert printed == f"class {y.argmax()}, score {(int(y.max()) + 3) / 16:g}\n"


TWO_MODELS = """
#include <fenv.h>
#include "a.h"
#include "b.h"
#include "a.h"
int check(void) {
    static char __attribute__((aligned(64))) workspace[A_WORKSPACE_BYTES + B_WORKSPACE_BYTES];
    float x = 1, a, b;
    fesetround(FE_DOWNWARD);
    a_reset(workspace);
    b_reset(workspace);
    if (a_run(&x, &a, workspace) || b_run(&x, &b, workspace)) return 1;
    if (a_run(&x, &a, workspace + 8) != A_BAD_WORKSPACE || b_run(&x, &b, 0) != B_BAD_WORKSPACE) return 2;
    return a == 0x1.555556p-2f && b == 0.25f && fegetround() == FE_DOWNWARD ? 0 : 3;
}
"""


@pytest.mark.filterwarnings("ignore:nothing in this model")
@pytest.mark.parametrize(("compiler", "language"), [("cc", "c"), ("c++", "c++")])
def test_two_models_share_a_library_and_a_workspace_in_any_rounding_mode(compiler, language, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    for name, divisor in [("a", 3), ("b", 4)]:
        path = saved(tmp_path, "g (float[1] x) => (float[1] y) { y = Div(x, d) }", d=np.float32(divisor))
        export(path, tmp_path, "--name", name)
    (tmp_path / "check").write_text(TWO_MODELS)
    (tmp_path / "main").write_text("int check(void); int main(void) { return check(); }")
    build = [compiler, "-Wall", "-Werror", "-Wl,--fatal-warnings", "-Wl,-z,text", "-x", language]
    succeed(*build, "check", "-x", "none", "a.o", "b.o", "-shared", "-fPIC", "-lm", "-o", "both.so", cwd=tmp_path)
    succeed(*build, "main", "-x", "none", tmp_path / "both.so", "-o", "program", cwd=tmp_path)
    succeed(tmp_path / "program")
