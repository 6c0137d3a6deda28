"""Minari stores images as JPEG by default. Nothing but a JPEG is decoded."""

import io
import pathlib

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from numpy.testing import assert_array_equal
from PIL import Image

import flowrl
from tests.datasets.logs import NUMBER, TWO, drawn, edit_metadata, store

GRAY, COLOUR = (spaces.Box(0, 255, shape, np.uint8) for shape in ((32, 40), (32, 40, 3)))


def observations(path):
    dataset = flowrl.Dataset(path)
    return next(dataset.read(dataset.spaces)).observations


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_jpegs_come_back_as_minari_decodes_them(tmp_path, data_format):
    space = spaces.Dict(colour=COLOUR, pair=spaces.Tuple([GRAY, NUMBER]))
    one = drawn(space, TWO)
    one["observations"]["pair"][0][:] = 7  # Equal images have bytes of one length, which HDF5 stores as a table.
    path = store(tmp_path, [one], space, TWO, data_format, jpeg=True)
    (wanted,) = MinariStorage.read(tmp_path / "data").get_episodes([0])
    np.testing.assert_equal(observations(path), wanted["observations"])


def test_plain_pixels_are_read_from_a_dataset_whose_metadata_predates_jpegs(tmp_path):
    edit_metadata(path := store(tmp_path, [one := drawn(COLOUR, TWO)], COLOUR), jpeg_encoding=None)
    assert_array_equal(observations(path), one["observations"])


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [("EPS", (40, 32), "cannot identify"), ("PNG", (40, 32), "cannot identify"), ("JPEG", (9, 9), "has the shape")],
)
def test_another_format_or_size_is_refused_undecoded(tmp_path, kind, size, message):
    path, content = store(tmp_path, [drawn(GRAY, TWO, steps=1)], GRAY, jpeg=True), io.BytesIO()
    Image.new("L", size).save(content, kind)
    with h5py.File(pathlib.Path(path, "data", "main_data.hdf5"), "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = [np.frombuffer(content.getvalue(), np.uint8)] * 2
    with pytest.raises(flowrl.ConfigError, match=f"episode 0's observations .*{message}"):
        observations(path)
