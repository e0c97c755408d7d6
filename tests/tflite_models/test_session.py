"""The session's interface, and what it says of bad files and feeds."""

import cProfile
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tflite_models import cases, stateful_cases  # noqa: F401  (it adds its cases)
from tflite_models.building import Model, table

import lowp


def classifier():
    """Floats in and out, for any batch."""
    m = Model()
    images = m.random.normal(size=(1, 6, 6, 3)).astype(np.float32)
    x = m.input(images, Name="images", ShapeSignature=np.int32([-1, 6, 6, 3]))
    x = m.add("QUANTIZE", [x], m.result("int8"))
    features, options = m.tensor("int8", 0.02, Name="features"), cases.window("Conv2DOptions", cases.SAME, (2, 2))
    x = m.add("CONV_2D", [x, *cases.weights(m, x, (4, 3, 3, 3), 0, 27, "plain")], features, options)
    x = m.add("RESHAPE", [x, [-1, 36]])
    x = m.add(
        "FULLY_CONNECTED", [x, *cases.weights(m, x, (5, 36), 0, 36, "plain")], m.tensor("int8", 0.02, Name="logits")
    )
    m.add("DEQUANTIZE", [x], m.tensor("float32", shape=(1, 5), Name="scores", ShapeSignature=np.int32([-1, 5])))
    return m


@pytest.fixture(scope="module")
def session():
    return lowp.tflite.Session(bytes(classifier()))


FEEDS = classifier().feeds


def test_it_describes_itself(session):
    assert [(p.name, p.shape, p.type) for p in session.get_inputs()] == [("images", [None, 6, 6, 3], "tensor(float)")]
    assert [(p.name, p.shape, p.type) for p in session.get_outputs()] == [("scores", [None, 5], "tensor(float)")]
    assert session.lowp_nodes == ["features", "logits"]
    assert "CONV_2D features" in str(session.explain(FEEDS))


def test_ports_of_codes_have_a_scale_and_a_zero_point(session):
    assert {(p.scale, p.zero_point) for p in (*session.get_inputs(), *session.get_outputs())} == {(None, None)}
    m = Model()
    m.add("QUANTIZE", [m.input(np.int8([1]), 0.5, -3)], m.tensor("uint8", 0.25, 128))
    coded = lowp.tflite.Session(bytes(m))
    assert [(p.scale, p.zero_point) for p in (*coded.get_inputs(), *coded.get_outputs())] == [(0.5, -3), (0.25, 128)]


def test_a_path_and_onnxruntimes_keywords_give_the_same(session, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(bytes(classifier()))
    for source in (path, str(path), bytearray(path.read_bytes())):
        found = lowp.tflite.Session(source).run(output_names=["scores"], input_feed=FEEDS)
        np.testing.assert_array_equal(found, session.run(None, FEEDS))


def test_results_are_private(session):
    first, second, images = session.run(["logits", "logits", "images"], FEEDS)
    expected = second.copy()
    first += 1
    np.testing.assert_array_equal([second, *session.run(["logits"], FEEDS)], [expected, expected])
    assert not np.shares_memory(images, FEEDS["images"])


def test_threads_share_a_session_over_many_batch_sizes(session):
    images = np.random.default_rng(0).normal(size=(12, 6, 6, 3)).astype(np.float32)
    singly = np.concatenate([session.run(None, {"images": image[None]})[0] for image in images])
    with ThreadPoolExecutor(4) as pool:
        for size, (y,) in enumerate(pool.map(lambda size: session.run(None, {"images": images[:size]}), range(13))):
            np.testing.assert_array_equal(y, singly[:size], strict=True)


@pytest.mark.parametrize(
    ("names", "feeds", "error", "message"),
    [
        (["logit"], FEEDS, ValueError, r"'logit'.*\['logits'\]"),
        ("logits", FEEDS, TypeError, "names must be None or a list"),
        (None, {}, ValueError, r"lacks \['images'\]"),
        (None, FEEDS["images"], TypeError, "feeds must be a dict"),
        (None, {**FEEDS, "mask": 1}, ValueError, "'mask', which is not an input"),
        (None, {"images": np.zeros((1, 6, 6, 3))}, TypeError, "must be float32, not float64"),
        (None, {"images": np.zeros((1, 3, 6, 6), np.float32)}, ValueError, r"shape \(any, 6, 6, 3\), not \(1, 3, 6, 6"),
    ],
)
def test_bad_arguments_are_named(session, names, feeds, error, message):
    with pytest.raises(error, match=message):
        session.run(names, feeds)


@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_out_of_range_is_an_error(index):
    m = cases.build("embedding-int8")
    with pytest.raises(IndexError, match="from 0 to 8"):
        lowp.tflite.Session(bytes(m)).run(None, dict.fromkeys(m.feeds, np.int32([0, index, 0])))


def test_an_output_shape_that_is_an_input_must_be_the_declared_one():
    m = Model()
    shape, x = m.input(np.int32([1, 4, 4, 2])), m.random_input("int8", (1, 2, 2, 3))
    w, options = cases.weights(m, x, (2, 2, 2, 3), 0, 3, "no_bias")[0], cases.window("TransposeConvOptions", 0, (2, 2))
    m.add("TRANSPOSE_CONV", [shape, w, x], m.tensor("int8", 0.1, shape=(1, 4, 4, 2)), options)
    session = lowp.tflite.Session(bytes(m))
    assert session.run(None, m.feeds)[0].shape == (1, 4, 4, 2)
    with pytest.raises(ValueError, match=r"declares, \[1, 4, 4, 2\], not \[1, 3, 3, 2\]"):
        session.run(None, {**m.feeds, shape.name: np.int32([1, 3, 3, 2])})


def test_free_image_sizes_need_not_suit_the_model_as_they_are_declared():
    def model(side, **fields):
        m = Model()
        x = m.input(np.zeros((1, side, side, 3), np.int8), 0.02, **fields)
        y = m.tensor("int8", 0.02, shape=(1, 1, 1, 4), ShapeSignature=np.int32([1, -1, -1, 4]))
        options = cases.window("Conv2DOptions", cases.VALID, (2, 2))
        m.add("CONV_2D", [x, *cases.weights(m, x, (4, 3, 3, 3), 0, 27, "plain")], y, options)
        return bytes(m)

    session = lowp.tflite.Session(model(1, ShapeSignature=np.int32([1, -1, -1, 3])))
    assert session.get_outputs()[0].shape == [1, None, None, 4]
    images = Model().codes_of("int8", (1, 9, 9, 3))
    expected = lowp.tflite.Session(model(9)).run(None, {"t0": images})
    np.testing.assert_array_equal(session.run(None, {"t0": images}), expected, strict=True)
    with pytest.raises(ValueError, match="do not suit this model"):
        session.run(None, {"t0": images[:, :1, :1]})
    with pytest.raises(ValueError, match="is not valid"):
        lowp.tflite.Session(model(1))


def test_tensors_without_a_name_of_their_own_get_one():
    m = Model()
    x = m.input(np.int32([3]), Name="")
    m.add("NEG", [m.add("NEG", [x], m.tensor("int32", Name="y"))], m.tensor("int32", Name="y"))
    assert np.ravel(lowp.tflite.Session(bytes(m)).run(["y", "y#2"], {"#0": np.int32([3])})).tolist() == [-3, 3]


def test_a_buffer_may_lie_after_the_flatbuffer():
    m = Model()
    m.add("ADD", [m.input(np.int32([1, 2])), [0, 0]])
    m.buffers[1] = table("Buffer", Offset=2001, Size=8)
    content = bytes(m).ljust(2001, b"\0") + np.int32([10, 20]).tobytes()
    assert lowp.tflite.Session(content).run(None, m.feeds)[0].tolist() == [11, 22]
    with pytest.raises(ValueError, match="damaged"):
        lowp.tflite.Session(content[:-1])


def test_every_unsupported_operator_is_named_at_load():
    m = Model()
    x = m.input(np.zeros((1, 4), np.float32))
    for _ in range(2):
        x = m.add("SIN", [x])
    m.add("ADD", [x, m.constant(np.zeros(4, np.float16))])
    m.add("MUL", [codes := m.random_input("int16", (2,)), codes], m.result("int8"))
    m.add("SQUARE", [codes])
    expected = r"SIN \(2 times\), ADD on float16, MUL from int16 to int8, SQUARE on int16. Run this model on LiteRT"
    with pytest.raises(ValueError, match=expected):
        lowp.tflite.Session(bytes(m))


def test_what_is_not_a_model_is_refused(tmp_path):
    with pytest.raises(TypeError, match="path_or_bytes must be a path"):
        lowp.tflite.Session(3)
    with pytest.raises(FileNotFoundError):
        lowp.tflite.Session(tmp_path / "absent.tflite")
    for content in (b"", b"\x08\x07\x12\x04onnx"):
        with pytest.raises(ValueError, match=r"not a \.tflite model"):
            lowp.tflite.Session(content)


HUGE = 2**31 - 1
POOL = cases.window("Pool2DOptions", cases.SAME, (1, 1), FilterHeight=20_000, FilterWidth=20_000)
ABSURD = {
    "input": lambda m, x: m.inputs.append(m.tensor("int8", shape=(HUGE, HUGE))) or m.add("RELU", [x]),
    "short buffer": lambda m, x: m.add("ADD", [x, m.tensor("int8", 1, shape=(9, 9), Buffer=m.constant([1]).index)]),
    "pad": lambda m, x: m.add("PAD", [x, [[0, HUGE]] * 4]),
    "padded constant": lambda m, x: m.add("PAD", [m.constant([[1]]), [[0, 2**16]] * 2]),
    "filled constant": lambda m, x: m.add("NEG", [m.add("FILL", [[2**16, 2**16], 1])]),
    "tile": lambda m, x: m.add("TILE", [x, [HUGE] * 4]),
    "resize": lambda m, x: m.add("RESIZE_BILINEAR", [x, [HUGE, 1]]),
    "pool": lambda m, x: m.add("MAX_POOL_2D", [x], options=POOL),
    "scale": lambda m, x: m.add("QUANTIZE", [x], m.tensor("int8", np.nan)),
    "cycle": lambda m, x: m.add("ADD", [x, y := m.like(x)], y),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_model_is_refused_with_little_work_and_memory(name):
    m = Model()
    ABSURD[name](m, m.random_input("int8", (1, 2, 2, 1)))
    content, load = bytes(m), lowp.tflite.Session  # the import is not counted
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile, pytest.raises(ValueError, match=r"damaged|not valid"):
            load(content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(function.callcount for function in profile.getstats()) < 100_000
    assert peak_bytes < 2**24


def damage(content, random):
    data = bytearray(content)
    if random.random() < 0.1:
        return data[: random.integers(len(data))]
    for _ in range(random.integers(1, 4)):
        if random.random() < 0.5:
            data[random.integers(len(data))] = random.integers(256)
        else:
            word = random.choice([0, 1, 2, -1, -2, 5, 40_000, HUGE, -HUGE - 1])
            np.frombuffer(data, np.int32)[random.integers(len(data) // 4)] = word
    return data


DAMAGED = ["classifier", "slices-int8", "joins_and_pads-uint8", "pools-int8-AVERAGE_POOL_2D", "streaming-int8"]


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_loads_or_raises_value_error(name):
    content, random = bytes(classifier() if name == "classifier" else cases.build(name)), np.random.default_rng(0)
    refused = 0
    for _ in range(100):
        try:
            lowp.tflite.Session(damage(content, random))
        except ValueError:
            refused += 1
    assert 30 < refused < 100


def test_the_schema_package_is_imported_late_and_its_absence_explained():
    program = "import sys, lowp; assert 'tflite' not in sys.modules; sys.modules['tflite'] = None; lowp.tflite"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install tflite" in result.stderr
