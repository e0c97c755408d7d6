"""What `lowp run` makes of images, sounds, real values and several samples. Each model gives its input back."""

import shlex
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models.building import parsed
from PIL import Image
from tflite_models.building import Model

from lowp._cli import main

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
SAMPLES = np.int16([0, 1, -1, 32767, -32768, 1000, -2000, 256])
pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")


@pytest.fixture
def fed(tmp_path, monkeypatch, capsys):
    """Gives what an input of this dtype and shape is fed, or None; and stderr."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a b.png")
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(SAMPLES.tobytes())

    def run(dtype, shape, arguments, coding=(1 / 128, 0)):
        if dtype == "float":
            sizes = ", ".join(map(str, shape))
            onnx.save(parsed(f"m (float[{sizes}] x) => (float[{sizes}] y) {{ y = Identity(x) }}"), name := "m.onnx")
        else:
            m = Model()
            m.add("RESHAPE", [m.input(np.zeros(shape, dtype), *coding), list(shape)])
            Path(name := "m.tflite").write_bytes(bytes(m))
        status = main(["run", name, *shlex.split(arguments), "-o", "y.npy"])
        return None if status else np.load("y.npy"), capsys.readouterr().err

    return run


def test_pixels_are_a_uint8_input_s_codes_and_a_note_says_so(fed):
    x, note = fed("uint8", (1, 5, 6, 3), "'a b.png'")
    assert (x.tolist(), "uint8 codes" in note) == ([PIXELS.tolist()], True)


@pytest.mark.parametrize("dtype", ["int8", "float"])
def test_any_other_input_needs_its_pixels_stated(fed, dtype):
    x, error = fed(dtype, (1, 5, 6, 3), "'a b.png'")
    assert (x, "--pixels" in error, "-1 to 0.992" in error) == (None, True, dtype == "int8")


@pytest.mark.parametrize(
    ("pixels", "coding"),
    [("codes", (0.3, 5)), ("bytes", (1, -128)), ("unit", (1 / 255, -128)), ("128/64", (1 / 64, 0))],
)
def test_each_convention_gives_the_codes_of_a_model_that_has_it(fed, pixels, coding):
    x, note = fed("int8", (1, 5, 6, 3), f"'a b.png' --pixels {pixels}", coding)
    assert (x.tolist(), note) == ([(PIXELS.astype(int) - 128).tolist()], "")


def test_a_convention_that_does_not_suit_the_model_is_noted(fed):
    assert "are clamped" in fed("int8", (1, 5, 6, 3), "'a b.png' --pixels bytes")[1]


def test_floats_with_their_channels_first(fed):
    expected = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x, _ = fed("float", ("n", 3, "h", "w"), "'a b.png' --pixels imagenet")
    np.testing.assert_allclose(x, expected.transpose(2, 0, 1)[None], atol=1e-6)
    np.testing.assert_allclose(fed("float", (5, 6, 3), "'a b.png' --pixels signed")[0], PIXELS / 127.5 - 1, atol=1e-6)


def test_a_jpeg_is_turned_upright_and_is_resized_only_if_asked(fed):
    dark_on_the_left = np.repeat(np.uint8([[0, 255]]), 16, 1).repeat(16, 0)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    Image.fromarray(dark_on_the_left).save("a.JPG", exif=exif, quality=100)
    assert "16 wide and 32 high" in fed("uint8", (1, 8, 4), "a.JPG")[1]
    x, _ = fed("uint8", (1, 8, 4), "a.JPG --resize")
    assert (x.shape, x[0, :3].max(), x[0, 5:].min()) == ((1, 8, 4), 0, 255)


def test_several_images_are_several_samples(fed):
    Image.fromarray(PIXELS[..., 0]).save("grey.png")
    x, _ = fed("uint8", (1, 5, 6, 3), "'a b.png' grey.png")
    np.testing.assert_array_equal(x, [PIXELS, PIXELS[..., :1].repeat(3, 2)])


def test_a_wav_file_as_codes_as_reals_and_in_clips(fed):
    x, note = fed("int16", (1, 8), "a.wav")
    assert (x.tolist(), "8000 Hz" in note) == ([SAMPLES.tolist()], True)
    assert fed("float", ("n", "time"), "a.wav")[0].tolist() == [(SAMPLES / 32768).tolist()]
    assert fed("int8", (1, 4, 1), "a.wav")[0][..., 0].tolist() == [[0, 0, 0, 127], [-128, 4, -8, 1]]


@pytest.mark.parametrize(
    ("shape", "saved", "found"),
    [
        ((1, 2, 3), (2, 3), (1, 2, 3)),
        ((1, 2, 3, 1), (2, 3), (1, 2, 3, 1)),
        ((1, 2, 3), (4, 2, 3), (4, 2, 3)),
        ((1, 2, 3), (4, 1, 2, 3), (4, 2, 3)),
        ((2, 3), (4, 2, 3), (4, 2, 3)),
        (("n", 3), (3,), (1, 3)),
    ],
)
def test_float64_without_a_batch_axis_or_with_several_samples(fed, shape, saved, found):
    np.save("x", values := np.random.default_rng(0).normal(size=saved))
    np.testing.assert_array_equal(fed("float", shape, "x.npy")[0], np.float32(values).reshape(found), strict=True)


def test_each_line_of_a_table_is_a_sample(fed):
    Path("x.csv").write_text("a,b,c\n1,2,3\n4,5,-6\n")
    x, note = fed("int8", (1, 3), "x.csv")
    assert (x.tolist(), "2 samples" in note) == ([[1, 2, 3], [4, 5, -6]], True)


def test_floats_are_codes_unless_they_are_said_to_be_real(fed):
    np.save("whole", [1.0, 0, -1])
    Path("x.csv").write_text("0.5,0.26,-1\n")
    x, note = fed("int8", (1, 3), "whole.npy", (0.25, 3))
    assert (x.tolist(), "--quantize" in note) == ([[1, 0, -1]], True)
    assert fed("int8", (1, 3), "whole.npy --quantize", (0.25, 3))[0].tolist() == [[7, 3, -1]]
    assert fed("int8", (1, 3), "x.csv --quantize", (0.25, 3))[0].tolist() == [[5, 4, -1]]


def test_a_nan_in_an_array_of_floats_is_noted(fed):
    np.save("x", [[1, 2, np.nan]])
    x, note = fed("float", (1, 3), "x.npy")
    assert (np.isnan(x[0, 2]), "NaN at [0, 2]" in note) == (True, True)


@pytest.mark.parametrize(
    ("dtype", "shape", "arguments", "message"),
    [
        ("float", (1, 3), "nan.csv", "line 3, column 2"),
        ("int8", (1, 3), "nan.csv --quantize", "line 3, column 2"),
        ("int8", (1, 3), "nan.npy --quantize", "NaN at [1]"),
        ("int8", (1, 3), "huge.npy", "is 0.5 at [0]; pass --quantize"),
        ("float", (1, 3), "huge.npy", "1e+300 at [2]"),
        ("float", (1, 3), "huge.npy --quantize", "needs an input with a scale"),
        ("float", (1, 4), "nan.npy", "must have shape (1, 4)"),
        ("float", (1, 5, 6, 3), "'a b.png' --pixels codes", "pass bytes"),
        ("float", (1, 5, 6, 1), "'a b.png' --pixels imagenet", "3 channels"),
        ("uint8", (1, 90), "'a b.png'", "not one image"),
        ("uint8", (1, 5, 6, 3), "cut.png", "whole PNG or JPEG"),
        ("uint8", (1, 5, 6, 3), "text.jpg", "whole PNG or JPEG"),
        ("uint8", (1, 5, 6, 3), "gone.png", "cannot read"),
        ("uint8", (1, 5, 6, 1), "deep.png", "more than 8 bits"),
        ("int16", (1, 8), "text.wav", "whole WAV"),
        ("int16", (1, 8), "stereo.wav", "mono"),
        ("int16", (1, 5), "a.wav", "has 8 samples"),
        ("int8", (1, 2, 4, 1), "a.wav", "features"),
    ],
)
def test_what_is_refused_is_named(fed, dtype, shape, arguments, message):
    Path("nan.csv").write_text("a,b,c\n1,2,3\n4,NaN,6\n")
    np.save("nan", [1, np.nan, 3])
    np.save("huge", [0.5, 2, 1e300])
    Path("cut.png").write_bytes(Path("a b.png").read_bytes()[:70])
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    for name in ("text.jpg", "text.wav"):
        Path(name).write_text("not what its name says")
    with wave.open("stereo.wav", "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(SAMPLES.tobytes())
    x, error = fed(dtype, shape, arguments)
    assert (x, message in error) == (None, True), error
