"""`save` and `load`, and format version 1 as the fixture pins it."""

import errno
import json
import os
import re
import stat
import sys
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
        ({"version": "2"}, "version 2.*upgrade"),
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
