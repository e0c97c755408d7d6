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
        ("a.csv", b",a,b,c\n17,1,-2,3\n4,4,5,-128\n", ""),
        ("a.csv", b",0,1,2\n0,1,-2,3\n1,4,5,-128\n", ""),
        ("a.csv", b"Unnamed: 0,0,1,2\n0,1,-2,3\n1,4,5,-128\n", ""),
        ("a.csv", b",Unnamed: 0,a,b,c\n0,900,1,-2,3\n1,901,4,5,-128\n", ""),
        ("a.csv", b'"";"a";"b";"c"\n"one";1;-2;3\n"2024-01-02";4;5;-128\n', ""),
        ("a.csv", b'Title,,\n,,a,b,c\n"x, y",7,1,-2,3\nz,8,4,5,-128\n', ""),
        ("a.tsv", b"\ta\tb\tc\n0\t1\t-2\t3\n1\t4\t5\t-128\n", ""),
        ("a.csv", b'x,y,z\n,mV,mV\n"1", "-2","3",""\n"","",""\n4,5,-128', ""),
        ("a.hex", b"00000001 fffffffe 00000003\n00000004 00000005 ffffff80\n", "--a-dtype int8"),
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
        ("a.csv", "1,2,3".encode("utf-16-le"), "", "CSV UTF-8"),
        ("a.csv", "x\nµV\n1".encode("cp1252"), "", "line 2 has the byte 0xb5; save it"),
        ("a.hex", "01".encode("utf-16"), "--a-dtype int8", "UTF-8"),
        ("a.csv", b",2,3\n4,5,6", "", "line 1, column 1"),
        ("a.csv", b"x,y,z\n,0,1\n4,5,6", "", "line 2, column 1"),
        ("a.csv", b",x,y\n0,1,2\n\n1,two,3\n2,3,4", "", "line 4, column 2"),
        ("a.csv", b"name,x,y\nfirst,1,2", "", "labels the rows"),
        ("a.csv", b"x,y,note\n1,2,checked", "", "labels the rows"),
        ("a.csv", b"#N/A,1,2\n3,4,5", "", "fill in the missing value"),
        ("a.csv", b"1,0;2;3", "", "with a decimal point"),
        ("a.hex", b"ff7f", "--a-dtype int8", "8 bits"),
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


@pytest.mark.parametrize(
    ("name", "content", "first_row", "note"),
    [
        ("a.csv", "0,1\n5,7", [0, 1], "header=False"),
        ("a.csv", "0,1\n2,3", [0, 1], ""),
        ("a.csv", "0,5\n1,7", [0, 5], "index=False"),
        ("a.csv", "id,x\n1,5\n2,7", [1, 5], "index=False"),
        ("a.csv", "x,y,z\n4,5,\n6,7,", [4, 5], "3 names over 2 columns"),
        ("a.csv", "2.000;5\n7;3", [2, 5], "if they mark thousands"),
        ("a.csv", "2.000;5\n0.000;3", [2, 5], ""),
        ("a.txt", "fe ff\n10 20", [10, 20], "name it .hex"),
        ("a.hex", "7f fe", [127, 254], "fe is 254, not -2"),
        ("a.hex", "7f 01", [127, 1], ""),
        ("a.hex", "0000fffe 00000001", [-2, 1], "65534 is -2"),
    ],
)
def test_an_ambiguous_file_draws_a_note(cli, capsys, name, content, first_row, note):
    Path(name).write_text(content)
    np.save("eye", np.eye(2, dtype=np.int8))
    assert main(["matmul", name, "eye.npy", "--a-dtype", "int16", "-o", "y.npy"]) == 0
    errors = capsys.readouterr().err
    assert (np.load("y.npy")[0].tolist(), note in errors, bool(errors)) == (first_row, True, bool(note))


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--bias v.hex", "f830 is 63536, not -2000"),
        ("--stage dequantize --scale v.hex", "16-bit words are read as float32"),
        ("--format hex -o y.txt", "name it .hex"),
    ],
)
def test_bits_that_could_be_misread_draw_a_note(cli, capsys, flags, note):
    Path("v.hex").write_text("03e8\nf830\n")
    assert main(shlex.split(f"matmul a.npy b.npy -o y.npy {flags}")) == 0
    assert note in capsys.readouterr().err


def test_a_free_size_does_not_take_up_a_column_of_labels(cli, capsys):
    onnx.save(parsed("m (int8[n, 3] a) => (int32[n, 2] y) { y = MatMulInteger(a, b) }", b=B), "m.onnx")
    Path("a.csv").write_text("id,x,y,z\n9,1,2,3\n4,1,2,3\n7,1,2,3\n" + "5,1,2,3\n" * 3)
    assert "lines have 4 values, but each sample has 3" in cli("run m.onnx a.csv -o y.npy")
    assert cli("run m.onnx a.csv --size a=8x3 -o y.npy") == ""
    Path("a.csv").write_text("1,2,3,4,5,6\n" * 2)
    assert main(shlex.split("run m.onnx a.csv -o y.npy")) == 0
    assert (len(np.load("y.npy")), "read as several" in capsys.readouterr().err) == (4, True)


@pytest.mark.parametrize(
    ("name", "form"),
    [(f"y.{form}", form) for form in ("csv", "tsv", "txt", "hex", "raw")]
    + [(f"y.{suffix}", form) for suffix in ("bin", "mem", "csv", "npy", "npz", "out") for form in ("npy", "npz")],
)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64", "float16", "float32", "float64", "bool"])
def test_every_file_that_is_written_reads_back(tmp_path, name, form, dtype):
    dtype, path = np.dtype(dtype), str(tmp_path / name)
    array = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, (2, 3, 4 * dtype.itemsize), np.uint8)
    array = array.view(dtype)
    if dtype.kind == "f":
        array[np.isnan(array)] = 1
        array[0, 0] = np.nan, -np.inf, -0.0, np.inf
    files.write(path, form, {"y": array})
    found = files.read_array(files.Wanted("y", [dtype], array.shape), path)
    assert (found.dtype, found.shape, found.tobytes()) == (dtype, array.shape, array.tobytes())


def test_an_array_named_like_raw_bytes_keeps_its_dtype_and_shape(cli):
    assert cli("matmul a.npy b.npy --stage float-scale --scale 0.1 -o y.bin") == ""
    np.save("eye", np.eye(2, dtype=np.int8))
    assert cli("matmul y.bin eye.npy -o z.npy") == ""
    assert np.load("z.npy").tolist() == [[1, 3], [-62, -78]]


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
