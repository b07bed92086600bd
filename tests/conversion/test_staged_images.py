"""Images pass through a conversion in batches, and each stays with its row."""

from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import snapshot
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion import staged_images
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


@given(images=st.lists(st.binary(max_size=9), max_size=20), limit=st.integers(1, 30))
def test_batches_are_bounded_and_lose_nothing(tmp_path_factory, images, limit):
    path = tmp_path_factory.mktemp("images") / "camera"
    with mock.patch.object(staged_images, "BATCH_BYTES", limit):
        staged_images.write_images(path, iter(images))
        batches = list(staged_images.image_batches([images, images[::-1]]))
    assert list(staged_images.read_images(path)) == images
    assert [row for batch in batches for row in batch] == list(
        zip(images, images[::-1], strict=True)
    )
    for batch in batches:
        assert sum(len(image) for row in batch[:-1] for image in row) < limit


@pytest.mark.parametrize("to", ["lerobot-v3", "lerobot-v2.1"])
def test_an_episode_of_many_batches_is_copied_and_updated(tmp_path, monkeypatch, to):
    generator = np.random.default_rng(0)
    takes = []
    for length in (11, 7, 9):
        cameras = {
            key: generator.integers(0, 255, (length, 64, width, 3), np.uint8)
            for key, width in (("observation.images.top", 64), ("observation.images.wrist", 96))
        }
        takes.append(EpisodeArrays("lift", {"action": generator.random((length, 2))}, cameras))
    root = write_lerobot_v3(tmp_path / "in", takes, Layout(10))
    source = rt.open_dataset(root)
    monkeypatch.setattr(staged_images, "BATCH_BYTES", 70_000)

    fresh = rt.convert(source, tmp_path / "fresh", to, codec="images").path
    copy = rt.open_dataset(fresh)
    for old, new in zip(source, copy, strict=True):
        for key in ("action", *source.cameras):
            assert np.array_equal(new[key], old[key])
    groups = sum(pq.read_metadata(path).num_row_groups for path in fresh.glob("data/*/*"))
    assert groups > 2 * len(copy) and rt.check(fresh).ok

    updated = tmp_path / "updated"
    rt.convert(rt.open_dataset(root, episodes=[1, 2]), updated, to, codec="images")
    rt.convert(source, updated, to, codec="images", update=True)
    assert snapshot(updated / "data") == snapshot(fresh / "data")
