"""A format from outside the package, and what recognizing a format may cost."""

import json
import os
import shutil
import subprocess
import sys

import h5py
import npz_format
import numpy as np
import pytest
from builders import actions_of, make_dataset, numbered, png, shown
from npz_format import NpzReader

import retime_nb as rt
from retime_nb.dataset.features import Feature
from retime_nb.dataset.reader import Reader
from retime_nb.demo.other_formats import write_rlds
from retime_nb.formats import locating
from retime_nb.formats.opening import register_reader

LENGTHS = {0: 20, 2: 31, 10: 25}
ALL_ACTIONS = np.concatenate([actions_of(*pair) for pair in LENGTHS.items()])


@pytest.fixture(autouse=True)
def _nothing_stays_registered(monkeypatch):
    monkeypatch.setenv(locating.READERS_VARIABLE, "")
    monkeypatch.setattr(locating, "_registered", {})


def save(root, id, **changes):
    frames = np.stack([numbered(1000 * id + row) for row in range(LENGTHS[id])])
    arrays = {"action": actions_of(id, LENGTHS[id]), "top": frames}
    np.savez(root / f"episode_{id}.npz", **arrays | changes)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "recorded"
    root.mkdir()
    for id in LENGTHS:
        save(root, id)
    return root


def install(site, name, address):
    folder = site / f"{name}-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[retime_nb.readers]\n{name} = {address}\n")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The toy reader as an installed package, beside two that are broken."""
    site = tmp_path / "site"
    install(site, "lab", "lab_readers:NpzReader")
    shutil.copy(npz_format.__file__, site / "lab_readers.py")
    install(site, "broken", "broken_readers:Reader")
    (site / "broken_readers.py").write_text("raise RuntimeError('needs a licence')")
    install(site, "also_broken", "json:dumps")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def test_every_command_reads_an_installed_format(installed, root, retime, tmp_path):
    facts = json.loads(retime("info", root, "--json").out)
    assert (facts["format"], facts["episodes"], facts["cameras"]) == ("NPZ", 3, ["top"])
    assert retime("check", root).status == 0
    stats = json.loads(retime("stats", root, "--json").out)
    assert np.allclose(stats["action"]["mean"], ALL_ACTIONS.mean(axis=0), atol=1e-6)
    assert "no place for statistics" in retime("stats", root, "--write").err
    assert retime("score", root, "-o", tmp_path / "scores", "--no-vision").status == 0
    assert {id: len(r) for (_, id), r in rt.open_cache(tmp_path / "scores").items()} == LENGTHS
    assert retime("report", tmp_path / "scores", "-o", tmp_path / "report.html").status == 0
    assert retime("convert", root, tmp_path / "copy", "--to", "lerobot-v3").status == 0
    copy = rt.open_dataset(tmp_path / "copy")
    assert np.array_equal(np.concatenate([episode.actions for episode in copy]), ALL_ACTIONS)
    assert shown(copy.episode(1).frames("top", [0, 30])) == [2000, 2030]


@pytest.mark.parametrize("packed", [False, True])
def test_the_loader_reads_a_registered_format(root, tmp_path, packed):
    register_reader(NpzReader)
    config = {"datasets": [root], "per_device_batch_size": 8, "num_workers": 1}
    config["delta_timestamps"] = {"action": [0, 0.1]}
    if packed:
        rt.pack(config, tmp_path / "pack")
        config["pack_path"] = tmp_path / "pack"
    batch = next(iter(rt.build_dataloader(config)))
    places = list(zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True))
    assert shown(batch["top"].permute(0, 2, 3, 1) * 255) == [1000 * id + row for id, row in places]
    actions = [actions_of(id, LENGTHS[id])[row] for id, row in places]
    assert np.allclose(batch["action"][:, 0], actions)


def test_the_command_and_its_shards_see_an_entry_point(installed, root, retime_command, tmp_path):
    arguments = ["score", root, "-o", tmp_path / "scores", "--no-vision", "--shard-count", "2"]
    subprocess.run([*retime_command, *arguments], check=True)
    assert {id: len(r) for (_, id), r in rt.open_cache(tmp_path / "scores").items()} == LENGTHS


def test_shards_import_a_registered_reader(root, tmp_path):
    register_reader(NpzReader)  # its module is on this process's path only
    cache = rt.score(root, tmp_path / "scores", vision=False, shard_count=2)
    assert {id: len(record) for (_, id), record in cache.items()} == LENGTHS


def test_a_reader_that_shards_cannot_import_says_so(root, tmp_path):
    @register_reader
    class Local(NpzReader):
        pass

    assert len(rt.score(root, tmp_path / "here", vision=False)) == 3
    with pytest.raises(rt.RetimeError, match="Move the class into a module"):
        rt.score(root, tmp_path / "there", vision=False, shard_count=2)


def test_broken_readers_are_named_and_stop_nothing(installed, demo, root, retime, tmp_path):
    assert len(rt.open_dataset(demo)) == 6
    with pytest.raises(rt.DataError) as refusal:
        rt.open_dataset(tmp_path)
    for words in (
        "meta/info.json (LeRobot), dataset_info.json (RLDS)",
        "or episode_*.npz (NPZ)",
        f"Did you mean {root}?",
        "broken_readers:Reader could not be asked: RuntimeError('needs a licence')",
        "json:dumps could not be asked: Expected a subclass",
    ):
        assert words in str(refusal.value)


def test_an_incomplete_reader_is_told_what_it_lacks(root):
    with pytest.raises(rt.UsageError, match="define column, format, recognizes"):
        register_reader(type("Empty", (Reader,), {}))
    register_reader(type("Forgetful", (NpzReader,), {"__init__": Reader.__init__}))
    with pytest.raises(rt.UsageError, match="set features, declared_lengths"):
        rt.open_dataset(root)


@pytest.mark.parametrize(
    "shape, dtype", [((31, 64, 64, 3), "f4"), ((31, 3, 64, 64), "u1"), ((30, 64, 64, 3), "u1")]
)
def test_images_that_would_be_wrong_are_refused(root, shape, dtype):
    register_reader(NpzReader)
    save(root, 2, top=np.zeros(shape, dtype))
    with pytest.raises(rt.DataError, match="expected 31 images"):
        rt.open_dataset(root).episode(2).frames("top", [0])
    assert rt.check(root).exclude_episodes == [2]


def test_text_encoded_images_and_a_short_column(root):
    @register_reader
    class Richer(NpzReader):
        def __init__(self, root):
            super().__init__(root)
            self.features["phase"] = Feature("string", ())

        def column(self, episode, key):
            values = super().column(episode, key)
            return np.array([*map(png, values)], object) if key == "top" else values

    save(root, 0, phase=np.array(["reach"] * 20))
    save(root, 2, phase=np.array(["reach"] * 30))
    dataset = rt.open_dataset(root)
    assert dataset.episode(0)["phase"].dtype == object
    assert shown(dataset.episode(2).frames("top", [7, 3])) == [2007, 2003]
    with pytest.raises(rt.DataError, match="has 30 rows; expected 31"):
        dataset.episode(2)["phase"]


def test_the_default_stamp_notices_a_changed_episode(root):
    register_reader(NpzReader)
    before = rt.open_dataset(root).stamp()
    assert rt.open_dataset(root).stamp() == before
    save(root, 2, action=np.zeros((30, 7), np.float32))
    assert rt.open_dataset(root).stamp() != before


def test_statistics_follow_a_reader_that_is_corrected_in_a_notebook(root):
    for scale in (1, 2):

        def column(self, episode, key, scale=scale):
            return NpzReader.column(self, episode, key) * scale

        register_reader(type("Draft", (NpzReader,), {"column": column, "__module__": "notebook"}))
        stats = rt.compute_stats(root, images="none", work_dir=root.parent / "statistics")
        assert np.allclose(stats["action"]["max"], scale * ALL_ACTIONS.max(axis=0))


def test_no_format_pays_for_anothers_library(tmp_path):
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.zeros((3, 2))
    (tmp_path / "d.zarr").mkdir()
    (tmp_path / "d.zarr/.zgroup").write_text("{}")
    rlds = write_rlds(tmp_path, "named", [[{"steps/action": np.zeros((3, 2), np.float32)}]])
    lerobot = make_dataset(tmp_path / "lerobot", camera=None)
    program = """
import sys
from retime_nb.dataset.options import DatasetOptions
from retime_nb.formats.locating import locate_options

def loaded():
    libraries = ("av", "PIL", "pyarrow", "h5py", "zarr", "google.protobuf")
    return [name for name in libraries if name in sys.modules]

print([locate_options(DatasetOptions(path=path)).dataset_name for path in sys.argv[1:]], loaded())
from retime_nb import open_dataset
open_dataset(sys.argv[1])
print(loaded())
"""
    paths = [tmp_path / "d.hdf5", tmp_path / "d.zarr", rlds.parent, lerobot]
    done = subprocess.run([sys.executable, "-c", program, *paths], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "['d.hdf5', 'd.zarr', 'named', 'lerobot'] []",
        "['av', 'PIL', 'h5py']",
    ], done.stderr
