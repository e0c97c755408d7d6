"""What `lowp export` writes and refuses. Little of this needs a C compiler."""

import re

import numpy as np
import onnx
import pytest
from emulated.small_models import BUILDERS
from export.bounds import check_bounds
from export.linking import KERNELS_HERE, NEEDS_C, export, size_flags, succeed
from hypothesis import given
from hypothesis import strategies as st
from onnx_models.building import codes, parsed
from tflite_models.building import Model

from lowp._cli import main
from lowp._cpu import host, kernels, programs
from lowp._cpu.llvm import jit
from lowp._cpu.ops.product.plan import MAX_SLICE_DEPTH
from lowp._export.tables import Data
from lowp._export.targets import exported
from lowp._model_files import open_session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model")
PRODUCT = "g (int8[batch, rows, 64] x) => (int32[batch, rows, 256] y) { y = MatMulInteger(x, w) }"
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


@pytest.fixture
def product(tmp_path):
    onnx.save(parsed(PRODUCT, w=codes(np.random.default_rng(0), (64, 256), np.int8)), tmp_path / "product.onnx")
    return tmp_path / "product.onnx"


@pytest.mark.parametrize("name", [kernel.name for kernel in kernels.TABLE])
def test_any_kernel_is_exported_with_no_code_run_and_no_compiler(name, product, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(jit, "load", lambda *_: pytest.fail("generated code was loaded"))
    monkeypatch.setattr(host, "request_amx", lambda: pytest.fail("the system was asked for AMX"))
    architecture = "aarch64" if name.startswith("neon") else "x86_64"
    flags = "--target", f"{architecture}-linux-gnu", "--kernel", name, "--size", "rows=64"
    first, second = ((export(product, tmp_path / folder, *flags) / "net.o").read_bytes() for folder in "ab")
    assert first[:4] == b"\x7fELF"
    assert first[18] == ELF_MACHINES[architecture]
    assert first == second


@pytest.mark.parametrize("name", KERNELS_HERE)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_numpy_packs_as_native_code_does(name, dtype):
    kernel, random = next(kernel for kernel in kernels.TABLE if kernel.name == name), np.random.default_rng(0)
    for formats, micro in kernel.microkernels.items():
        for groups, k, n in [(1, 0, 3), (1, 2, 1), (3, 70, 75), (1, MAX_SLICE_DEPTH + 10, 17)]:
            matrices = codes(random, (groups, n, k), dtype).transpose(0, 2, 1)
            ours, native = (programs.pack(x, matrices) for x in (exported(kernel).microkernels[formats], micro))
            np.testing.assert_array_equal(ours.unpack(), matrices, strict=True)
            if micro.value_bytes == 1:  # the others have no column sums; and all have junk where ours are zeros
                np.testing.assert_array_equal(ours.data[ours.data != 0], native.data[ours.data != 0])


@given(st.slices(6), st.slices(5), st.booleans())
def test_a_constant_keeps_its_strides(rows, columns, is_broadcast):
    view, data = np.arange(30, dtype=np.int16).reshape(6, 5)[rows, columns].T, Data()
    view = np.broadcast_to(view, (3, *view.shape)) if is_broadcast else view
    data.add(b"before")
    start = data.add_array(view)
    np.testing.assert_array_equal(np.ndarray(view.shape, view.dtype, data.bytes, start, view.strides), view)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_object_and_the_workspace_keep_their_bounds(name, tmp_path):
    feeds = BUILDERS[name](tmp_path / name)
    export(tmp_path / name, tmp_path, "--target", "aarch64-linux-gnu", *size_flags(feeds))
    check_bounds(tmp_path, open_session(tmp_path / name), feeds, "aarch64-linux-gnu", None)


@pytest.mark.parametrize(("size", "shape"), [("rows=7", [1, 7]), ("x=2x3x64", [2, 3])])
def test_sizes(size, shape, product, tmp_path):
    header = (export(product, tmp_path, "--size", size) / "net.h").read_text()
    assert f'input is "x": int8, shape {[*shape, 64]}, no scale' in header
    assert f'output is "y": int32, shape {[*shape, 256]}, no scale' in header
    assert "int net_run(const int8_t *input, int32_t *output, void *workspace);" in header


@NEEDS_C
def test_the_header_gives_each_coding_and_keeps_names_as_text(tmp_path):
    m, name = Model(), 'a*/\n#error "b"\n/* ??/ é {name}\\'
    x = m.input(np.zeros((2, 3), np.int8), 1e-5, -3, Name=name)
    m.outputs = [m.add("QUANTIZE", [x], m.tensor("uint8", 2.0, 7)), m.input(np.zeros(2, np.int8), [0.5, 0.25], [1, -2])]
    (tmp_path / "*.tflite").write_bytes(bytes(m))
    header = (export(tmp_path / "*.tflite", tmp_path) / "net.h").read_text("ascii")
    quoted = re.search(r'input0 is (".*"): int8, shape \[2, 3\], scale 1e-05, zero point -3 \*/', header)[1]
    assert quoted.encode().decode("unicode_escape") == f'"{name}"'
    (tmp_path / "main.c").write_text(
        '#include "net.h"\nint main(void) { float scales[] = NET_OUTPUT1_SCALE; int zeros[] = NET_INPUT1_ZERO_POINT;\n'
        "return !(NET_INPUT0_SCALE == 1e-5f && 1-NET_INPUT0_ZERO_POINT == 4 && NET_OUTPUT0_SCALE == 2 &&\n"
        "NET_OUTPUT0_ELEMENTS == 6 && scales[1] == 0.25f && zeros[1] == -2); }\n"
    )
    succeed("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "main.c", "-o", "main", cwd=tmp_path)
    succeed(tmp_path / "main")


def refusal(capsys, model, folder, *flags):
    assert main(["export", str(model), "-o", str(folder), *flags]) == 1
    assert not folder.exists()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--name", "my-net"], "--name must be a letter .* not 'my-net'"),
        (["--target", "armv7-linux-gnueabihf"], "--target must be .* not 'armv7-linux-gnueabihf'"),
        (["--target", "x86_64-linux-gnu", "--kernel", "neon"], "not 'neon'; that one needs --target aarch64-linux-gnu"),
        (["--target", "aarch64-linux-gnu", "--kernel", "sve"], "--kernel must be 'neon_i8mm', .* not 'sve'$"),
        (["--threads", "0"], "--threads must be .*0"),
        ([], "axis 1 of the input 'x' has no fixed size; add one, like --size rows=128"),
        (["--size", "row=3"], "--size names 'row', .*'rows'"),
        (["--size", "rows=3x3"], "--size rows is one axis"),
        (["--size", "x=1x3x65"], "--size x must fit batchxrowsx64, but is 1x3x65"),
        (["--size", "rows=4000000000000000"], "too large"),
    ],
)
def test_a_bad_flag_is_refused(flags, message, product, tmp_path, capsys):
    target = [] if "--target" in flags else ["--target", "aarch64-linux-gnu"]
    assert re.search(message, refusal(capsys, product, tmp_path / "out", *flags, *target))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[2, 2] x) => (float y) { [volume] y = Det(x) }", r"runs 'volume' \(Det\) in NumPy"),
        ("g (float[1] x, int64[1] s) => (float[n] y) { y = Expand(x, s) }", "values of the input 's' shape"),
        ("g (float[1] x, int64[1] s) => (float[n] y) { t = Abs(s) [grow] y = Expand(x, t) }", r"'grow' \(Expand\)"),
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", r"input 'x' is a tensor\(string\)"),
    ],
)
def test_a_model_that_is_not_one_native_plan_is_refused(text, message, tmp_path, capsys):
    onnx.save(parsed(text), tmp_path / "model.onnx")
    found = refusal(capsys, tmp_path / "model.onnx", tmp_path / "out", "--target", "aarch64-linux-gnu")
    assert re.search(message, found)
