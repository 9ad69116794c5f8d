"""What each kind of value takes, and what it refuses."""

import io
import pickle
import subprocess
import sys
import wave

import numpy as np
import pandas
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.figure import Figure

import stoker
from stoker.media import Audio, Histogram, Image, Matrix, Table

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


@pytest.mark.parametrize(
    "image",
    [
        Image(PIXELS),
        Image(PIXELS.astype(np.int64)),
        Image(TENSOR.clone().requires_grad_()),
        Image(TENSOR.half()[None]),
        Image(TENSOR * 2 - 1, value_range=(-1, 1)),
        Image(PIL.Image.fromarray(PIXELS)),
        Image([PIL.Image.fromarray(PIXELS)]),
    ],
)
def test_every_form_of_an_image_gives_the_same_png(image):
    assert np.array_equal(PIL.Image.open(io.BytesIO(image.to_bytes())), PIXELS)
    assert np.array_equal(image.data, PIXELS)


def test_a_batch_becomes_a_grid():
    batch = torch.arange(5.0).view(5, 1, 1, 1).expand(5, 1, 6, 7)
    grid = Image(batch, value_range="auto").data
    assert grid.shape == (6 + 2 + 6, 7 + 2 + 7 + 2 + 7)
    assert grid[::8, ::9].flatten()[:5].tolist() == [0, 64, 128, 191, 255]
    assert Image(list(batch[:3, 0] / 4), columns=1).data.shape == (22, 7)
    assert Image(batch[:, 0].bfloat16(), layout="NHW", value_range=(0, 4)) == Image(grid)


def test_a_figure_and_a_palette_image():
    assert Image(Figure((2, 1), 50, facecolor="red")).data[25, 99].tolist() == [255, 0, 0, 255]
    palette = PIL.Image.fromarray(PIXELS).quantize()
    assert np.array_equal(Image(palette).data, palette.convert("RGB"))


@pytest.mark.parametrize("make", [Image, Matrix, Table, Histogram, lambda x: Audio(x[0], 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_value_is_copied_when_it_is_made(make, dtype):
    source = torch.rand(5, 5, dtype=dtype)
    value, expected = make(source), make(source.clone())
    source.zero_()
    assert value == expected != make(source)
    assert np.array_equal(pickle.loads(pickle.dumps(value)).data, expected.data)
    with pytest.raises(ValueError, match="read-only"):
        value.data[0] = 0


def test_audio_is_a_plain_wav():
    sound = torch.tensor([[0.0, 0.5, -1.0, 1.0], [0.25, 0, 0, 0]])
    audio = Audio(sound, 8000)
    assert audio == Audio(sound.T, 8000)
    with wave.open(io.BytesIO(audio.to_bytes())) as file:
        assert (file.getnchannels(), file.getframerate()) == (2, 8000)
        samples = np.frombuffer(file.readframes(9), np.int16).reshape(4, 2)
    assert samples[:, 0].tolist() == [0, 16384, -32768, 32767]
    assert Audio(samples, 8000) == audio
    assert np.allclose(audio.data, sound.T, atol=1e-4)


@given(
    arrays(np.float32, st.integers(1, 30), elements={"allow_nan": False, "allow_infinity": False})
)
def test_a_histogram_counts_every_value_in_its_bin(values):
    histogram = Histogram(values, bins=8)
    assert histogram.edges[[0, -1]].tolist() == [values.min(), values.max()]
    assert np.array_equal(histogram.data, np.histogram(values.astype(float), histogram.edges)[0])


def test_every_form_of_a_table_gives_the_same():
    table = Table([["a", 1], ["b", torch.tensor(2)]], columns=["text", "n"])
    columns = {"text": ["a", "b"], "n": np.array([1, 2])}
    assert table == Table(columns) == Table(pandas.DataFrame(columns))
    assert table == Table([{"text": "a", "n": 1}, {"n": 2, "text": "b"}])
    assert (table.columns, table.data.tolist()) == (["text", "n"], [["a", 1], ["b", 2]])
    assert Table([], columns=["a"]).data.shape == (0, 1)
    assert table == Table(table.data, columns=pandas.Index(["text", "n"]))


def test_a_matrix_keeps_a_data_frame_s_labels():
    matrix = Matrix(pandas.crosstab(pandas.Series(["b", "a"]), pandas.Series(["x", "y"])))
    assert matrix == Matrix([[0, 1], [1, 0]], labels=["a", "b"], column_labels=["x", "y"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Image(torch.rand(3, 8, 3)), "first or last.*layout='CHW'"),
        (lambda: Image(torch.rand(8, 8, 8)), r"\(8, 8, 8\).*layout='NHW'"),
        (lambda: Image(torch.rand(2, 5, 8, 8)), "1, 3 or 4 channels"),
        (lambda: Image(torch.rand(8)), r"shape \(8,\)"),
        (lambda: Image(torch.rand(8, 8), layout="CHW"), "does not fit"),
        (lambda: Image(torch.ones(8, 8) * -0.5), "from -0.5 to -0.5.*value_range"),
        (lambda: Image(torch.ones(8, 8) * 255), "from 0 to 1"),
        (lambda: Image(torch.ones(8, 8), value_range=(1, 0)), "black and of white"),
        (lambda: Image(torch.ones(8, 8) * torch.nan, value_range="auto"), "64 of these 64"),
        (lambda: Image(np.zeros((4097, 4096), np.uint8)), "at most 16,777,216 pixels"),
        (lambda: Image(torch.zeros(1).expand(10**5, 10**5)), "at most"),
        (lambda: Image([torch.rand(8, 8), torch.rand(9, 9)]), "one shape"),
        (lambda: Image("cat.png"), "real numbers"),
        (lambda: Image(torch.rand(0, 3, 8, 8)), "no values"),
        (lambda: Image(torch.rand(8, 8), 3), "caption must be a string"),
        (lambda: Audio(torch.rand(3, 100), 8000), "two channels"),
        (lambda: Audio(torch.ones(100) * 2, 8000), "from -1 to 1"),
        (lambda: Audio(torch.ones(100), 0), "sample_rate"),
        (lambda: Histogram([1.0, float("inf")]), "isfinite"),
        (lambda: Histogram([1.0], bins=1000), "at most 512"),
        (lambda: Matrix(torch.rand(2, 2, 2)), "two dimensions"),
        (lambda: Matrix(torch.rand(2, 2), labels=["a"]), "1 names.*2 rows"),
        (lambda: Matrix(torch.rand(2, 2), labels={"cat": 1, "dog": 0}), "in order"),
        (lambda: Table([[1, 2]], columns={"a", "b"}), "in order"),
        (lambda: Matrix(torch.zeros(1025, 1024)), "at most 1,048,576"),
        (lambda: Table([[1, 2], [3]]), "row 1 has 1 cells"),
        (lambda: Table(["text"]), "row 0 is a str"),
        (lambda: Table({"x": [[1, 2]]}), "'x' has a list"),
        (lambda: Table([[0]] * 100_001), "at most 100,000"),
        (lambda: stoker.Log().current_row.update(x=torch.rand(8, 8)), "stoker.media's Image"),
        (lambda: stoker.Log().current_row.update(x='{"$media":"image"}'), "marks a media value"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make, words):
    with pytest.raises(stoker.StokerError, match=words):
        make()


def test_making_and_reading_media_imports_no_torch():
    code = """
import sys, stoker
log = stoker.Log()
log.current_row["a"] = stoker.media.Image([[0.0, 1.0]])
assert log.media("a")[0][1].data.tolist() == [[0, 255]]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
