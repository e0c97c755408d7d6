"""`save` and `load`, and format version 1 as the fixture pins it."""

import errno
import json
import math
import os
import re
import stat
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import oracle
import pytest
import safetensors.numpy
from child import run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import lowp

# Written once, by lowp 0.1.0, from `cases()`. Every later release must load it, so it is never written again.
FIXTURE = Path(__file__).parent / "fixtures" / "version1.safetensors"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def codes(dtype, *shape):
    """Scattered bytes that, unlike a random generator's, are the same in every NumPy."""
    return (np.arange(np.prod(shape)) ** 2 * 37 // 5 % 256).astype(np.uint8).view(dtype).reshape(shape)


def cases():
    """For each name: the layer, an input, and the oracle's result."""
    steps, found = np.arange(1, 4), {}
    stages = {
        "accumulator": lowp.Accumulator(np.int64),
        "fixed point": lowp.FixedPoint(2**30 + steps, steps + 7, zero_point=-2, clamp=(-90, None), rounding="single"),
        "integer scale": lowp.IntegerScale(steps, 9, offset=steps * 500, dtype=np.int16, rounding="nearest"),
        "float scale": lowp.FloatScale(steps / 3000, zero_point=100, dtype=np.uint8, rounding="away"),
        "one float scale": lowp.FloatScale(0.001, clamp=(-5, 100)),
        "dequantize": lowp.Dequantize(0.1, row_scale=[1, 2, 3, 4], float_bias=steps / 7, clamp=(-np.inf, 900.5)),
    }
    a, b = codes(np.uint8, 4, 5), codes(np.int8, 3, 5).T
    for name, stage in stages.items():
        options = {"a_zero_point": 120, "b_zero_point": steps - 2, "bias": steps * 1000, "output": stage}
        found[name] = lowp.prepare(b, **options), a, oracle.matmul(a, b, **options)
    found["by row"] = lowp.prepare(a, a_zero_point=steps), b.T[:, :4], oracle.matmul(b.T[:, :4], a, a_zero_point=steps)
    x = codes(np.int8, 1, 6, 5, 3)
    for name, w, options in [
        ("conv", codes(np.int8, 3, 2, 3, 3), {"stride": (2, 1), "padding": ((1, 0), (2, 1)), "dilation": (1, 2)}),
        ("depthwise", codes(np.uint8, 3, 3, 3, 1), {"groups": 3, "padding": "same", "w_zero_point": steps + 126}),
    ]:
        options |= {"x_zero_point": -7, "bias": steps, "output": stages["float scale"]}
        found[name] = lowp.prepare_conv2d(w, **options), x, oracle.conv2d(x, w, **options)
    x, w = a.astype(np.float32) / 50 - 2, b.astype(np.float32) / 90
    for name, bias in [("dense", steps.astype(np.float32) / 3), ("dense without bias", None)]:
        found[name] = lowp.Dense(w, bias), x, oracle.dense(x, w, bias)
    return found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my läyers.safetensors"


@pytest.fixture
def layers():
    return {"one": lowp.prepare(codes(np.int8, 5, 3))}


def check_all(loaded):
    assert list(loaded) == list(cases())
    for name, (_, x, expected) in cases().items():
        oracle.assert_same(loaded[name](x), expected)


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    return safetensors.numpy.load_file(path), metadata


@pytest.mark.parametrize("kernel", {lowp.kernels()[0]: None, "portable": None})
def test_version_1_loads_on_any_kernel(kernel, monkeypatch):
    monkeypatch.setenv("LOWP_KERNEL", kernel)
    check_all(lowp.load(FIXTURE))


def test_every_kind_survives_a_round_trip_and_is_written_as_version_1(path):
    lowp.save(str(path), {name: layer for name, (layer, _, _) in cases().items()})
    assert contents(path)[1] == contents(FIXTURE)[1]
    loaded = lowp.load(path)
    path.write_bytes(b"the layers no longer need their file")
    check_all(loaded)


@settings(max_examples=25)
@given(
    names=st.lists(st.text() | st.sampled_from(["", "a/b", "0.b", "__metadata__", "\ud800"]), unique=True),
    data=st.data(),
)
def test_any_names_and_shapes_come_back_in_order(tmp_path_factory, names, data):
    path, sizes = tmp_path_factory.getbasetemp() / "names.safetensors", st.integers(0, 70)
    weights = {name: codes(np.int8, data.draw(sizes), data.draw(sizes)).T for name in names}
    lowp.save(path, {name: lowp.prepare(b, bias=np.arange(b.shape[1])) for name, b in weights.items()})
    loaded = lowp.load(path)
    assert list(loaded) == names
    for name, b in weights.items():
        a = codes(np.uint8, 2, len(b))
        oracle.assert_same(loaded[name](a), oracle.matmul(a, b, bias=np.arange(b.shape[1])))


def test_a_float64_scale_keeps_its_last_bit(path):
    lowp.save(path, {"": lowp.prepare(np.int8([[1]]), output=lowp.FloatScale(np.nextafter(0.5, 0), rounding="away"))})
    assert lowp.load(path)[""](np.int8([[1]])) == 0


@pytest.mark.parametrize("kept", [0, 7, 8, 200, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(FIXTURE.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"läyers.*truncated"):
        lowp.load(path)


def test_a_flipped_bit_is_refused(path):
    *whole, last = FIXTURE.read_bytes()
    path.write_bytes(bytes([*whole, last ^ 1]))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        lowp.load(path)


def test_a_changed_digit_in_a_layers_record_is_refused(path):
    path.write_bytes(re.sub(rb'(zero_point\\": -?)[1-8]', rb"\g<1>9", FIXTURE.read_bytes(), count=1))
    with pytest.raises(ValueError, match=r"damaged.*list of layers.*checksum"):
        lowp.load(path)


def listing(text):
    return {"layers": text, "crc32": str(zlib.crc32(text.encode()))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "pt"}, "lowp.save did not write"),
        ({"version": "3"}, "version 3.*upgrade"),
        (listing("[{"), "damaged"),
        (listing("[1]"), "list of layers is missing"),
    ],
)
def test_a_foreign_or_newer_file_is_refused(path, change, message):
    tensors, metadata = contents(FIXTURE)
    safetensors.numpy.save_file(tensors, path, metadata | change)
    with pytest.raises(ValueError, match=message):
        lowp.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda records: records[0].pop("bias"), "'accumulator'.*bias is missing"),
        (lambda records: records[0].update(kernel="avx2"), "kernel is missing or extra"),
        (lambda records: records[0].update(kind="lstm"), "kind must be"),
        (lambda records: records[0].update(name="dense"), "name of its own"),
        (lambda records: records[0].update(b=records[0]["bias"]), "b must be int8"),
        (lambda records: records[0]["b"].update(tensor="gone"), "gone"),
        (lambda records: records[0]["b"].update(tensor=[]), "tensor .* is missing"),
        (lambda records: records[0].update(b=[records[0]["b"]]), "b must be a tensor"),
        (lambda records: records[0].update(bias=["x" * 999, *[""] * 999]), "must be a pair"),
        (lambda records: records[-3].update(groups=0), "groups must be"),
        (lambda records: records[1]["output"].update(right_shift=99), "right_shift"),
        (lambda records: records[-1].update(scheme="per tensor"), "scheme"),
    ],
)
def test_an_inconsistent_file_is_refused(path, edit, message):
    tensors, metadata = contents(FIXTURE)
    records = json.loads(metadata["layers"])
    edit(records)
    safetensors.numpy.save_file(tensors, path, metadata | listing(json.dumps(records)))
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        lowp.load(path)


def write_header(path, header, data=b""):
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)


def write_layers(path, kind, shape, *, size=None, dtype="I8", count=1, **arguments):
    """Any number of layers that share one tensor of zeros, written without the checks of `save`."""
    data = bytes(math.prod(shape) if size is None else size)
    record = next(record for record in json.loads(contents(FIXTURE)[1]["layers"]) if record["kind"] == kind)
    weights = {"tensor": "weights", "crc32": zlib.crc32(data)}
    plain = {"b": weights, "w": weights, "values": weights, "bias": None, "scale": 1}
    plain |= {"a_zero_point": 0, "b_zero_point": 0, "w_zero_point": 0}
    plain |= {"output": {"kind": "accumulator", "dtype": "int32"}} | arguments
    records = [{key: plain.get(key, value) for key, value in record.items()} | {"name": str(i)} for i in range(count)]
    metadata = {"format": "lowp", "version": "1"} | listing(json.dumps(records))
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}
    write_header(path, json.dumps({"__metadata__": metadata, "weights": entry}), data)


@pytest.mark.parametrize(
    ("kind", "shape", "options", "message"),
    [
        ("matmul", (0, 10**7), {}, "past the limit"),
        ("matmul", (2**31 - 1, 0), {}, "past the limit"),
        ("dense", (0, 10**7), {}, "past the limit"),
        ("conv2d", (10**7, 1, 1, 0), {}, "past the limit"),
        ("conv2d", (0, 1, 1, 1), {"groups": 2**31 - 1}, "past the limit"),
        ("conv2d", (10**6, 1, 1, 1), {"groups": 10**6}, "past the limit"),
        ("matmul", (0, 10**5), {"count": 100}, "past the limit"),
        ("matmul", (300, 300), {"count": 1000}, "repeated"),
        ("matmul", (0, 2**64 - 1), {}, "damaged"),
    ],
)
def test_a_small_file_that_declares_much_is_refused_before_it_takes_memory(path, kind, shape, options, message):
    write_layers(path, kind, shape, **options)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"läyers.*{message}"):
            lowp.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20 + 20 * path.stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((0, 300_000), 1), ((1, 10**6), 1), ((10**6, 1), 1), ((200_000, 3, 3, 1), 200_000), ((8192, 1, 1, 1), 8192)],
)
def test_thin_layers_load_within_the_documented_memory(path, shape, groups):
    w = np.ones(shape, np.int8)
    lowp.save(path, {"thin": lowp.prepare(w) if w.ndim == 2 else lowp.prepare_conv2d(w, groups=groups)})
    assert lowp.load(path)["thin"].nbytes <= 2**26 + 512 * path.stat().st_size


def test_save_refuses_what_load_would(path):
    with pytest.raises(ValueError, match=r"load would refuse.*'empty'.*pickle"):
        lowp.save(path, {"small": lowp.prepare(np.int8([[1]])), "empty": lowp.prepare(np.zeros((0, 10**6), np.int8))})
    assert not path.exists()


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("F8_E4M3", 4), ("F8_E5M2", 4), ("F8_E8M0", 4), ("F4", 2), ("BF16", 8), ("BOOL", 4), ("C64", 32), ("Q3", 4)],
)
def test_a_tensor_of_an_odd_dtype_is_refused(path, dtype, size):
    write_layers(path, "matmul", (2, 2), dtype=dtype, size=size)
    # safetensors 0.4 knows none of these, and refuses the header without naming them.
    reason = f"({dtype}|InvalidHeader)" if dtype in ("F8_E8M0", "F4", "C64", "Q3") else dtype
    with pytest.raises(ValueError, match=f"läyers.*{reason}"):
        lowp.load(path)


@pytest.mark.parametrize("header", ["[]", '{"__metadata__": [1]}', "{", ""])
def test_a_header_of_the_wrong_form_is_refused(path, header):
    write_header(path, header)
    with pytest.raises(ValueError, match="not a safetensors file"):
        lowp.load(path)


def refusal_in_child(path, setup=""):
    program = f"import lowp, os, sys\n{setup}\ntry: lowp.load({str(path)!r})\nexcept Exception as e: print(repr(e))"
    return run_python(program, timeout=60)


@pytest.mark.parametrize("place", ["header", "layers"])
def test_deep_json_is_refused_under_any_recursion_limit(path, place):
    deep = '["\\\\", "\\"]", ' * 10**6
    metadata = {"format": "lowp", "version": "1"} | listing(deep)
    write_header(path, deep if place == "header" else json.dumps({"__metadata__": metadata}))
    assert "nested more than" in refusal_in_child(path, "sys.setrecursionlimit(10**8)")


@posix_only
def test_only_a_regular_file_is_loaded(path):
    os.mkfifo(path)
    assert "Not a regular file" in refusal_in_child(path)
    with pytest.raises(OSError, match=f"Not a regular file.*{os.devnull}"):
        lowp.load(os.devnull)
    with pytest.raises(IsADirectoryError):
        lowp.load(path.parent)


@posix_only
def test_truncating_the_file_at_any_point_gives_the_layers_or_an_error(path):
    program = f"""
import itertools, os, sys
import numpy as np, lowp
path, b = {str(path)!r}, np.ones((300, 300), np.int8)
lowp.save(path, {{"b": lowp.prepare(b)}})
whole = open(path, "rb").read()
for point in itertools.count():
    with open(path, "wb") as file:
        file.write(whole)
    calls = itertools.count()
    def truncate(frame, event, _):
        if frame.f_globals["__name__"] == "lowp._storage" and event == "c_call" and next(calls) == point:
            os.truncate(path, 1000)
    sys.setprofile(truncate)
    try:
        print(lowp.load(path)["b"](b).min())
    except ValueError as error:
        print("refused" if "truncated" in str(error) else error)
    sys.setprofile(None)
    if os.path.getsize(path) == len(whole):
        break
"""
    assert set(run_python(program).splitlines()) == {"refused", "300"}


def test_wrong_arguments_are_named(path, layers):
    for wrong, message in [(layers["one"], "must be a dict"), ({1: layers["one"]}, "str"), ({"w": np.eye(2)}, "'w'")]:
        with pytest.raises(TypeError, match=message):
            lowp.save(path, wrong)
    with pytest.raises(TypeError, match="path"):
        lowp.save(layers, path)
    with pytest.raises(FileNotFoundError, match="läyers"):
        lowp.load(path)
    with pytest.raises(FileNotFoundError, match="inner"):
        lowp.save(path / "inner", layers)
    assert not path.exists()


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, layers, error, monkeypatch):
    def fail(descriptor):
        raise error

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        lowp.save(path, layers)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@posix_only
def test_permissions_and_links_are_treated_as_open_would(path, layers):
    plain, link = path.with_name("plain"), path.with_name("link")
    plain.touch()
    lowp.save(path, {})
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    lowp.save(link, layers)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(lowp.load(path)) == ["one"]


@posix_only
def test_only_a_regular_file_is_replaced(path, layers):
    os.mkfifo(path)
    with pytest.raises(OSError, match="regular file"):
        lowp.save(path, layers)
    for folder in (path.parent, f"{path.parent}/new/"):
        with pytest.raises(IsADirectoryError):
            lowp.save(folder, layers)
    assert path.is_fifo()


def test_importing_lowp_does_not_import_safetensors():
    assert run_python("import sys, lowp; print('safetensors' in sys.modules)").strip() == "False"
