"""The formats that the commands read and write."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models.building import parsed

from lowp._cli import files, main

A, B = np.int8([[1, -2, 3], [4, 5, -128]]), np.int8([[1, 2], [3, -4], [5, 6]])
Y = A.astype(np.int32) @ B


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line, and gives its stderr."""
    monkeypatch.chdir(tmp_path)
    np.save("a", A.astype(np.int64))
    np.save("b", B)
    np.savez("both", a=A, b=B.astype(">i4"))

    def run(line):
        status, errors = main(shlex.split(line)), capsys.readouterr().err
        assert status == bool(errors)
        return errors

    return run


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", b"1,-2,3\n4,5,-128", ""),
        ("a.CSV", b'\xef\xbb\xbfMy table\r\nk0;k1;k2\r\n\r\n1;"-2";3.0;\r\n4; 5;-1.28e2;\r\n;;;\r\n', ""),
        ("a.csv", b'Title\n""\nx,y,z\n-,-,-\n1,-2,3\n4,5,-128', ""),
        ("a.tsv", b"1\t-2\t3\n4\t5\t-0x80\t\n", ""),
        ("a.txt", b"# 2 rows\n  1  -2    3\n  4   5 -128 \n", ""),
        ("a.hex", b"// A\n@0 01 FE 0_3\n04 /* two\nlines */ 05 80", "--a-dtype int8 --a-shape 2x3"),
        ("a.mem", b"0001 fffe 0003\n0004 0005 ff80\n", "--a-dtype int16"),
        ("a.bin", A.astype("<i2").tobytes(), "--a-dtype int16 --a-shape 2x3"),
    ],
)
def test_each_form_gives_the_same_product(cli, name, content, flags):
    Path(name).write_bytes(content)
    assert cli(f"matmul {name} b.npy -o y.npy {flags}") == ""
    assert np.load("y.npy").tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.csv", b"x,y,z\n\n1,2,3\n4,five,6", "", "line 4, column 2"),
        ("a.csv", b"#N/A,2,3\n4,5,6", "", "line 1, column 1"),
        ("a.csv", b"x,y,z\n#N/A,#DIV/0!,NA\n4,5,6", "", "line 2, column 1"),
        ("a.csv", b"x\nn/a\n4", "", "line 2, column 1"),
        ("a.csv", b'1\n""\n4', "", "line 2, column 1"),
        ("a.csv", b"1,2,3\n4,5,6\nend", "", "line 3, column 1"),
        ("a.dat", b"1,2,3\n4,5,6", "", ".csv"),
        ("a.csv", b"1,,3", "", "line 1, column 2"),
        ("a.csv", b"1O\n2", "", "line 1, column 1"),
        ("a.csv", b"1;2;3,5", "", "line 1, column 3"),
        ("a.csv", b"1,2,nan", "", "line 1, column 3"),
        ("a.csv", b"1,2,200", "--a-dtype int8", "column 3 must be an integer from -128 to 127"),
        ("a.csv", b"1,2,3\n4,5", "", "line 2 must have 3 columns"),
        ("a.csv", b"1,2\n3,4\n5,6", "--a-shape 2x3", "transpose"),
        ("a.csv", b"x,y", "", "has none"),
        ("a.csv", "1,2,3".encode("utf-16"), "", "UTF-8"),
        ("a.csv", b"1," * 100, "", "at most 99 bytes"),
        ("a.hex", b"01 02 03", "", "--a-dtype"),
        ("a.hex", b"01\n02\n03", "--a-dtype int8", "--a-shape"),
        ("a.hex", b"01\n02 xx", "--a-dtype int8", "line 2, column 2"),
        ("a.hex", b"01 100", "--a-dtype int8", "8 bits"),
        ("a.hex", b"01 @2 03", "--a-dtype int8", "@1"),
        ("a.bin", b"12345", "--a-dtype int8 --a-shape 2x3", "5 values"),
        ("a.bin", b"12345", "--a-dtype int16 --a-shape 1x3", "multiple of 2"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(cli, monkeypatch, name, content, flags, message):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 99)
    Path(name).write_bytes(content)
    errors = cli(f"matmul {name} b.npy -o y.npy {flags}")
    assert (name in errors, message in errors, Path("y.npy").exists()) == (True, True, False)


def test_archives_wide_integers_and_vectors(cli):
    Path("bias.csv").write_text("bias\n10\n20\n")
    for operands in ("both.npz both.npz", "a.npy both.npz:b"):
        assert cli(f"matmul {operands} --bias bias.csv -o y.npz") == ""
        assert (np.load("y.npz")["y"] - Y).tolist() == [[10, 20]] * 2
    assert "['a', 'b']" in cli("matmul both.npz:c b.npy -o y.npy")
    assert "must fit uint8, but has values from -128" in cli("matmul a.npy b.npy --a-dtype uint8 -o y.npy")


def test_a_stated_shape_does_not_scramble_an_arrays_axes(cli):
    np.save("flat", A.ravel())
    assert cli("matmul flat.npy b.npy --a-shape 2x3 -o y.npy") == ""
    assert np.load("y.npy").tolist() == Y.tolist()
    assert "transpose it" in cli("matmul b.npy b.npy --a-shape 2x3 -o y.npy")
    assert "a shape of 6 values" in cli("matmul a.npy b.npy --a-shape 3x3 -o y.npy")


def test_one_bias_may_fit_48_bits_with_int16(cli):
    assert cli(f"matmul a.npy b.npy --a-dtype int16 --bias {2**40} --dtype int64 -o y.npy") == ""
    assert (np.load("y.npy") - 2**40).tolist() == Y.tolist()


@pytest.mark.parametrize(("second", "is_noted"), [("1,-2,3", True), ("3,4,5", False)])
def test_a_first_row_like_pandas_default_header_is_noted(cli, capsys, second, is_noted):
    Path("a.csv").write_text(f"0,1,2\n{second}\n")
    assert main(["matmul", "a.csv", "b.npy", "-o", "y.npy"]) == 0
    assert (np.load("y.npy").shape, "header" in capsys.readouterr().err) == ((2, 2), is_noted)


@pytest.mark.parametrize(
    ("output", "start"),
    [
        ("y.csv", b"10,28\n-621,-780\n"),
        ("y.tsv", b"10\t28\n"),
        ("y.txt --stage dequantize --scale 0.1", b"1 2.79999995\n"),
        ("y.hex", b"0000000a\n0000001c\nfffffd93\n"),
        ("y.bin", b"\x93NUMPY"),
        ("y.bin --format raw", Y.astype("<i4").tobytes()),
    ],
)
def test_an_outputs_name_or_flag_gives_its_format(cli, output, start):
    assert cli(f"matmul a.npy b.npy -o {output}") == ""
    assert Path(output.split()[0]).read_bytes().startswith(start)


def test_run_takes_the_dtype_and_shape_from_the_model(cli):
    onnx.save(parsed("m (int8[n, m, 3] a) => (int32[n, m, 2] y) { y = MatMulInteger(a, b) }", b=B), "free.onnx")
    onnx.save(parsed("m (int8[n, 3] a) => (int32[n, 2] y) { y = MatMulInteger(a, b) }", b=B), "m.onnx")
    Path("a.bin").write_bytes(A.tobytes())
    np.savetxt("a.txt", A)
    np.savez("only", A)
    for arguments in (
        *(f"m.onnx {given}" for given in ("a.bin", "a=a.txt", "a.npy", "only.npz")),
        *(f"free.onnx {given} --size a=1x2x3" for given in ("a.bin", "only.npz")),
    ):
        assert cli(f"run {arguments} -o y.csv") == ""
        assert np.loadtxt("y.csv", delimiter=",").tolist() == Y.tolist()
    assert "--size a=" in cli("run free.onnx a.bin -o y.csv")
    assert main(shlex.split("check free.onnx --input a.bin --size a=1x2x3 --peers none")) == 0
