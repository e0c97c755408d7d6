"""The command line. Nothing here asserts a speed."""

import json
import os
import runpy
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import oracle
import pytest
from child import run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models.building import parsed
from tflite_models import cases
from tflite_models.building import Model

import lowp
from lowp._bench import race, runtimes
from lowp._bench.contenders import Contender
from lowp._bench.environment import lacking
from lowp._bench.peers import PEERS, Peer
from lowp._bench.workload import ProductShape, Workload
from lowp._cli import info, main

RANDOM = np.random.default_rng(0)
A, B = RANDOM.integers(0, 256, (4, 9), np.uint8), RANDOM.integers(-128, 128, (9, 3), np.int8)
STEPS = np.arange(1, 4)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of sample files, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name, array in {"a": A, "b": np.asfortranarray(B), "steps": STEPS, "rows": np.arange(4), "f": A / 2}.items():
        np.save(name, array)
    np.save("pickled", np.array([{}]))
    np.savez("zipped", A)
    whole = Path("a.npy").read_bytes()
    for name, data in {
        "cut": whole[:-1],
        "empty": b"",
        "text": b"1,2\n",
        "header": whole.replace(b"}", b"(", 1),
    }.items():
        Path(f"{name}.npy").write_bytes(data)

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    threads = lowp.get_num_threads()
    yield run
    lowp.set_num_threads(threads)


def test_python_dash_m_runs_the_demo():
    output = subprocess.run([sys.executable, "-m", "lowp", "demo"], capture_output=True, text=True, check=True).stdout
    assert all(text in output for text in ("exact: all 196,608", "NumPy float32", "NumPy int32", "GOPS"))


def test_help_lists_the_commands(cli):
    commands = "demo,info,run,dump,check,export,matmul,bench"
    assert f"{{{commands}}}" in cli("")[1]
    assert all(cli(f"{command} --help")[0] == 0 for command in commands.split(","))
    assert cli("--version")[1] == f"lowp {lowp.__version__}\n"


def test_info_reports_the_settings_in_force(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("LOWP_KERNEL", "portable")
    monkeypatch.setenv("LOWP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(lowp.gpu, "adapters", lambda: ["first card", "second card"])
    lowp.set_num_threads(7)
    status, output, _ = cli("info")
    assert status == 0
    assert all(text in output for text in ("portable (default)", "Threads  7", str(tmp_path), "second card"))


def test_info_says_when_there_is_no_cache_folder(cli, monkeypatch):
    monkeypatch.setattr(info.kernel_cache, "folder", lambda: None)
    monkeypatch.setattr(lowp.gpu, "adapters", list)
    assert "Cache    none; set LOWP_CACHE_DIR" in cli("info")[1]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        (
            "--a-zero-point rows.npy --b-zero-point -3 --bias steps.npy",
            {"a_zero_point": np.arange(4), "b_zero_point": -3, "bias": STEPS},
        ),
        (
            "--b-zero-point -0x80 --stage dequantize --scale 1 --float-bias -1e3 --clamp -inf -1e-3",
            {"b_zero_point": -128, "output": lowp.Dequantize(1, float_bias=-1000, clamp=(None, -0.001))},
        ),
        ("--bias 7 --dtype int64 --kernel portable", {"bias": np.full(3, 7), "output": lowp.Accumulator(np.int64)}),
        (
            "--stage fixed-point --multiplier 0x40000000 --right-shift 9 --zero-point -4 --clamp -4 none "
            "--rounding single",
            {"output": lowp.FixedPoint(2**30, 9, zero_point=-4, clamp=(-4, None), rounding="single")},
        ),
        ("--stage fixed-point --scale 0.375 --dtype int32", {"output": lowp.FixedPoint(3 << 29, 1, dtype=np.int32)}),
        (
            "--stage integer-scale --multiplier steps.npy --right-shift 10 --offset 30000 --rounding nearest",
            {"output": lowp.IntegerScale(STEPS, 10, offset=30000, rounding="nearest")},
        ),
        (
            "--stage float-scale --scale 1e-3 --dtype uint8 --zero-point 128",
            {"output": lowp.FloatScale(1e-3, dtype=np.uint8, zero_point=128)},
        ),
        (
            "--stage dequantize --scale steps.npy --row-scale rows.npy --float-bias -0.5 --clamp none 6000.5",
            {"output": lowp.Dequantize(STEPS, row_scale=np.arange(4), float_bias=-0.5, clamp=(None, 6000.5))},
        ),
    ],
)
def test_matmul_writes_the_oracles_result(cli, flags, options):
    assert cli(f"matmul a.npy b.npy -o 'my result' {flags}") == (0, "", "")
    oracle.assert_same(np.load("my result"), oracle.matmul(A, B, **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"{name} b.npy", name)
            for name in ("gone.npy", "cut.npy", "empty.npy", "text.npy", "header.npy", "pickled.npy")
        ),
        ("f.npy b.npy", "float64"),
        ("a.npy a.npy", "(4, 9)"),
        ("a.npy", "required: B"),
        ("a.npy b.npy --a-zero-point 1.5", "a_zero_point"),
        ("a.npy b.npy --bias 1,2,3", "a number or a file"),
        ("a.npy b.npy --scale 2", "accumulator does not take --scale"),
        ("a.npy b.npy --stage fixed-point --multiplier 5", "needs --right-shift"),
        ("a.npy b.npy --stage fixed-point --multiplier 5 --scale 1", "not both"),
        ("a.npy b.npy --stage float-scale --scale 1 --clamp low 3", "'low'"),
        ("a.npy b.npy --dtype int9", "int9"),
        ("a.npy b.npy --a-zero-point 32767 --b-zero-point 32767", "--dtype int64"),
        ("a.npy b.npy --kernel z80", "z80"),
        ("a.npy b.npy -o nowhere/y.npy", "nowhere"),
    ],
)
def test_a_failed_matmul_says_why_in_one_line_and_keeps_the_output(cli, arguments, message):
    Path("y.npy").write_bytes(b"old")
    before = set(Path().iterdir())
    status, output, errors = cli(f"matmul -o y.npy {arguments}")
    assert status != 0
    assert (output, errors.count("\n")) == ("", 1)
    assert message in errors
    assert Path("y.npy").read_bytes() == b"old"
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("descr", "shape"),
    [
        ("'V0'", 10**7),
        ("'S0'", 10**7),
        ("'i1'", 2**50),
        ("'i1'", 2**70),
        ("()", 1),
        ("{[]: 1}", 1),
        pytest.param("'i1'", "1+" * 4000 + "1", id="deep"),
    ],
)
def test_matmul_names_a_file_whose_header_is_absurd(cli, descr, shape):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': ({shape},)}}\n".encode()
    Path("odd.npy").write_bytes(np.lib.format.magic(1, 0) + len(header).to_bytes(2, "little") + header)
    status, _, errors = cli("matmul a.npy b.npy -o y.npy --bias odd.npy")
    assert status == 1
    assert "'odd.npy', must be a whole .npy file of numbers" in errors


def test_matmul_takes_no_memory_for_the_columns_of_an_empty_result(cli):
    np.save("a.npy", np.zeros((0, 0), np.int8))
    np.save("b.npy", np.zeros((0, 10**8), np.int8))
    tracemalloc.start()
    status = cli("matmul a.npy b.npy -o y.npy --bias 7")[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, np.load("y.npy").shape) == (0, (0, 10**8))
    assert peak < 10**8


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")
def test_matmul_does_not_wait_for_a_fifo(tmp_path):
    os.mkfifo(fifo := str(tmp_path / "fifo"))
    line = ["matmul", fifo, fifo, "-o", str(tmp_path / "y.npy")]
    output = run_python(f"import sys, lowp._cli; sys.stderr = sys.stdout; lowp._cli.main({line!r})", timeout=60)
    assert "Not a regular file" in output


TWO_BY_TWO = """sample (uint8[rows, 9] a, int64[rows] ids) => (int32[rows, 3] file, int32[rows, 3] picked) {
    sums = MatMulInteger(a, b)
    file = Neg(sums)
    picked = Gather(table, ids)
}"""
SUMS, IDS, TABLE = A.astype(np.int32) @ B, np.array([3, 0, 0, 1]), np.arange(1, 13, dtype=np.int32).reshape(4, 3)


@pytest.fixture
def models(cli):
    """Adds m.onnx and m.tflite to the sample files, and gives the second's input."""
    onnx.save(parsed(TWO_BY_TWO, b=B, table=TABLE), "m.onnx")
    np.save("ids", IDS)
    np.save("far", IDS + 1)
    np.savez("both", ids=IDS, a=A)
    np.savez("objects", a=np.array([{}]))
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:-30])
    for name in ("text.onnx", "text.tflite"):
        Path(name).write_text("not a model")
    m = Model()
    x = m.random_input("int8", (2, 16))
    m.add("FULLY_CONNECTED", [x, *cases.weights(m, x, (24, 16), 0, 16, "plain")], m.result("int8"))
    Path("m.tflite").write_bytes(bytes(m))
    return m.feeds[x.name]


@pytest.mark.parametrize("inputs", ["a.npy ids.npy", "ids=ids.npy a=a.npy", "ids.npy a=a.npy", "both.npz"])
def test_run_takes_inputs_by_position_or_name_and_writes_each_output(cli, models, inputs):
    assert cli(f"run m.onnx {inputs} -o y.npz") == (0, "", "")
    with np.load("y.npz") as found:
        assert list(found) == ["file", "picked"]
        oracle.assert_same(found["file"], -SUMS)
        oracle.assert_same(found["picked"], TABLE[IDS])


def test_run_gives_an_inner_tensor_from_only_the_inputs_that_it_needs(cli, models):
    os.rename("a.npy", "k=v.npy")
    assert cli("run m.onnx k=v.npy -o 'my result' --tensor sums") == (0, "", "")
    oracle.assert_same(np.load("my result"), SUMS)


def test_run_opens_a_tflite_file_and_explains_it(cli, models):
    np.save("x", models)
    status, output, _ = cli("run m.tflite x.npy -o y.npy --explain")
    assert (status, "FULLY_CONNECTED" in output) == (0, True)
    oracle.assert_same(np.load("y.npy"), lowp.tflite.Session("m.tflite").run(None, {"t0": models})[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((f"{name} both.npz", name) for name in ("gone.onnx", "gone.tflite", "text.onnx", "text.tflite")),
        *((f"m.onnx {name}", name) for name in ("gone.npz", "cut.npz", "objects.npz", "cut.npy", "pickled.npy")),
        ("a.npy a.npy", ".onnx or .tflite"),
        ("m.onnx a.npy", "lacks ['ids']"),
        ("m.onnx a.npy ids.npy b.npy", "no input is left for 'b.npy'"),
        ("m.onnx a.npy idz=ids.npy", "names no input; the model takes ['a', 'ids']"),
        ("m.onnx both.npz a=a.npy", "more than once"),
        ("m.onnx zipped.npz", "arr_0"),
        ("m.onnx f.npy ids.npy", "must be uint8"),
        ("m.onnx a.npy far.npy", "index"),
        ("m.onnx both.npz --tensor sum", "['sums']"),
        ("m.onnx both.npz -o y.npy", "must end in .npz"),
        ("m.onnx both.npz -o nowhere/y.npz", "nowhere"),
    ],
)
def test_a_failed_run_says_why_in_one_line_and_keeps_the_output(cli, models, arguments, message):
    Path("y.npz").write_bytes(b"old")
    before = set(Path().iterdir())
    status, output, errors = cli(f"run -o y.npz {arguments}")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert Path("y.npz").read_bytes() == b"old"
    assert set(Path().iterdir()) == before


def test_bench_races_each_installed_runtime_on_the_models_that_it_reads(cli, models):
    status, output, _ = cli("bench m.onnx m.tflite --size rows=5 --rounds 1 --json")
    rows = json.loads(output)["models"]
    assert status == 0
    assert rows[0]["inputs"] == {"a": [5, 9], "ids": [5]}
    for row, home in zip(rows, ("onnxruntime", "litert"), strict=True):
        peers = [name for name in (home, "openvino") if not lacking(runtimes.RUNTIMES[name].package)]
        ours, *theirs = row["results"].values()
        assert {*row["results"], *row["refusals"]} == {"lowp", *peers}
        assert home not in row["refusals"]
        assert ours["right"] is (True if home in peers else None)
        assert row["over_fastest_peer"] == (min(r["seconds"] for r in theirs) / ours["seconds"] if theirs else None)


def test_bench_gives_every_runtime_the_same_stream_of_changing_sizes(cli, models, monkeypatch):
    seen = {"lowp": [], "onnxruntime": []}
    for name, rows in seen.items():

        def loader(path, load=runtimes.RUNTIMES[name].loader, rows=rows):
            def recording(example, threads):
                run = load(path)(example, threads)
                return lambda feeds: rows.append((len(feeds["a"]), len(feeds["ids"]))) or run(feeds)

            return recording

        monkeypatch.setitem(runtimes.RUNTIMES, name, runtimes.RUNTIMES[name]._replace(loader=loader))
    status, output, _ = cli("bench m.onnx --size rows=3..9 --peers onnxruntime --rounds 2")
    assert status == 0
    assert "takes sizes that change" in output
    assert "Every result is right" in output
    assert seen["lowp"] == seen["onnxruntime"]
    assert set(seen["lowp"]) == {(rows, rows) for rows in range(3, 10)}


def test_bench_takes_real_inputs_and_weighs_each_runtime_in_a_fresh_process(cli, models):
    ballast = np.ones(2**29, np.uint8)
    status, output, _ = cli("bench m.onnx --input a=a.npy --size ids=4 --peers onnxruntime --rounds 1 --load")
    peaks = output.split("peak MiB")[1].splitlines()[1].split()[1:]
    assert status == 0
    assert all(text in output for text in ("ms to load", "takes ids 4, a 4x9", "Every result is right"))
    assert len(peaks) == 2
    assert sys.platform != "linux" or all(10 < int(peak) < ballast.nbytes / 2**20 for peak in peaks)


def altered(runtime, change):
    def loader(path):
        return lambda *setup: lambda feeds: [*map(change, runtime.loader(path)(*setup)(feeds))]

    return runtime._replace(loader=loader)


def test_bench_marks_a_runtime_that_is_wrong_or_refuses_or_is_unchecked(cli, models, monkeypatch):
    table, line = runtimes.RUNTIMES, "bench m.onnx --peers onnxruntime --rounds 1"
    monkeypatch.setitem(table, "onnxruntime", altered(table["onnxruntime"], np.zeros_like))
    status, output, _ = cli(line)
    _, ours, theirs, _ = next(row for row in output.splitlines() if row.startswith("m.onnx")).split()
    assert (status, "*" in ours, "*" in theirs) == (0, False, True)
    monkeypatch.setitem(table, "onnxruntime", altered(table["onnxruntime"], lambda y: 1 / 0))
    monkeypatch.setitem(runtimes.REFERENCES, ".onnx", table["onnxruntime"])
    status, output, _ = cli(line)
    assert status == 0
    assert all(text in output for text in ("onnxruntime cannot run m.onnx: division by zero", "? marks"))


def test_bench_fails_if_lowp_is_one_code_from_a_tflite_reference(cli, models, monkeypatch):
    monkeypatch.setitem(runtimes.REFERENCES, ".tflite", altered(runtimes.RUNTIMES["lowp"], lambda y: y ^ 1))
    status, _, errors = cli("bench m.tflite --peers none --rounds 1")
    assert status == 1
    assert "wrong for m.tflite" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.onnx 4x4x4", "separate commands"),
        ("m.onnx --gpu --kernel avx2", "leave out --kernel and --gpu"),
        ("4x4x4 --load", "leave out --load"),
        ("m.onnx --size rows", "tokens=128"),
        ("m.onnx --size rows=9..3", "low end first"),
        ("m.onnx --size row=2", "['rows', 'a', 'ids']"),
        ("m.onnx --size rows=2x2", "one number"),
        ("m.onnx --size a=2x2", "(any, 9)"),
        ("m.onnx --peers ruy", "onnxruntime"),
        ("gone.tflite", "gone.tflite"),
    ],
)
def test_bench_names_a_bad_argument_for_a_model(cli, models, arguments, message):
    status, output, errors = cli(f"bench {arguments}")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_the_benchmark_of_models_takes_more_files(models, monkeypatch, capsys):
    line = "models.py m.tflite --skip resnet50 --skip minilm --skip minilm-4bit --peers none --rounds 1 --json"
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/models.py"), run_name="__main__")
    assert [row["model"] for row in json.loads(capsys.readouterr().out)["models"]] == ["m"]


def test_bench_reports_each_installed_peer_as_json(cli):
    status, output, errors = cli("bench 5x20x7 6:3:4:3:2 6:4:4:3:2:dw --rounds 1 --json")
    report, peers = json.loads(output), [name for name, peer in PEERS.items() if not peer.lacks]
    product, convolution, _ = report["shapes"]
    assert status == 0
    assert "0/3" in errors
    assert list(product["results"]) == ["lowp", "numpy", *peers]
    assert list(convolution["results"]) == ["lowp", *peers]
    ours = product["results"]["lowp"]
    assert ours["gops"] == pytest.approx(2 * 5 * 20 * 7 / ours["seconds"] / 1e9)
    assert product["share_of_limit"] == pytest.approx(ours["gops"] / report["limit_gops"])
    never_saturate = {"lowp", "numpy", "ort-u8u8", "xnnpack"}
    assert all(r["exact"] for row in report["shapes"] for name, r in row["results"].items() if name in never_saturate)


def zeros(layer, *options):
    return Contender(lambda: np.zeros(1), lambda: np.zeros(layer.out_shape, np.int8))


def test_bench_marks_a_wrong_peer_and_fails_if_lowp_is_wrong(cli, monkeypatch):
    monkeypatch.setitem(PEERS, "zeros", Peer(zeros, ("numpy",)))
    status, output, _ = cli("bench 5x20x7 --peers zeros --rounds 1")
    assert status == 0
    assert next(line for line in output.splitlines() if line.startswith("5x20x7")).endswith("*")
    assert "over fastest peer" in output
    assert "over fastest exact peer" not in output
    monkeypatch.setitem(PEERS, "absent", Peer(zeros, ("not-installed",)))
    assert "--peers absent needs `pip install not-installed`" in cli("bench 5x20x7 --peers absent")[2]
    monkeypatch.setattr(race, "on_lowp", zeros)
    status, _, errors = cli("bench 5x20x7 --peers none --rounds 1")
    assert status == 1
    assert "wrong at 5x20x7" in errors


@pytest.mark.parametrize(
    "arguments",
    ["4x4", "0x4x4", "8:2:4:3:1:dw", "--threads 0", "--rounds 0", "--peers blas", "--gpu 8:2:4:3:1", "--gpu --conv"],
)
def test_bench_names_a_bad_argument(cli, arguments):
    status, output, errors = cli(f"bench {arguments}")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert arguments.split()[-1] in errors


def test_bench_times_the_gpu_with_transfers_apart(cli):
    pytest.importorskip("wgpu")
    if not lowp.gpu.adapters():
        pytest.skip("no GPU adapter")
    rows = json.loads(cli("bench --gpu 8x8x8 --json")[1])["shapes"]
    assert [row["dtype"] for row in rows] == ["float32", "float16", "int8"]
    assert set(rows[0]["seconds"]) == {"upload", "compute", "download"}
    assert "upload ms" in cli("bench --gpu 8x8x8")[1]


@settings(max_examples=25)
@given(sizes=st.tuples(*[st.integers(1, 6)] * 5), depthwise=st.booleans())
def test_the_benchmarks_judge_agrees_with_the_oracle(sizes, depthwise):
    size, inputs, outputs, window, stride = sizes
    text = (
        f"{size}:{inputs}:{inputs}:{window}:{stride}:dw"
        if depthwise
        else f"{size}:{inputs}:{outputs}:{window}:{stride}"
    )
    layer = Workload.random(ProductShape.parse(text))
    options = {"stride": stride, "padding": "same", "groups": inputs if depthwise else 1, "bias": layer.bias}
    stage = lowp.FloatScale(layer.scale, zero_point=layer.zero_point)
    expected = oracle.conv2d(layer.a, layer.b, x_zero_point=layer.a_zero_point, output=stage, **options)
    oracle.assert_same(layer.expected(), expected)
