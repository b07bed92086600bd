"""What we read and write, beside the tools that own the formats, each in its own environment."""

import json
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from builders import make_dataset
from PIL import Image

import retime_nb as rt
from retime_nb.demo.other_formats import example_droid

HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def peer(name, *arguments):
    python = HERE.parents[1] / f".venv-{name}/bin/python"
    env = os.environ | {"HF_HUB_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(("name", "to"), [("lerobot", "lerobot-v3"), ("lerobot03", "lerobot-v2.1")])
def test_lerobot_reads_equal_values(real, tmp_path, monkeypatch, name, to):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    packed = make_dataset(tmp_path / "packed", (24, 16, 19), "v3.0")
    jobs = [(rt.open_dataset(path), {}) for path in (real / "cr5_v21", real / "gr1_v20", packed)]
    for path in ("bridge_rlds", "pusht_small.zarr", "robosuite_hdf5/lift.hdf5"):
        jobs.append((rt.open_dataset(real / path, fps=12.5 if "pusht" in path else 5), {}))
    for options in ({}, {"codec": "images"}, {"codec": "hevc"}):
        jobs.append((rt.open_dataset(example_droid()), {"preset": "droid-openpi", **options}))
    roots = []
    for number, (source, options) in enumerate(jobs):
        roots.append(rt.convert(source, tmp_path / str(number), to, keep_keys=True, **options).path)
    peer(name, HERE / "peer_lerobot.py", *(p for root in roots for p in (root, f"{root}.npz")))
    for root, (source, options) in zip(roots, jobs, strict=True):
        theirs, copy = dict(np.load(f"{root}.npz")), rt.open_dataset(root)
        stats = json.loads((root / "meta/stats.json").read_text())
        assert np.allclose(theirs["mean/index"], stats["index"]["mean"])
        declared = json.loads((root / "meta/info.json").read_text())["features"]
        # A LeRobot source's recorded times lie in meta/, so that the copy merges with its siblings.
        assert copy.features.keys() - declared <= {"recorded_timestamp"}
        for at, (id, row) in enumerate(
            zip(theirs["episode_index"], theirs["frame_index"], strict=True)
        ):
            ours, original = copy.episode(id), source.episode(source.episode_ids[id])
            assert theirs["task"][at] == original.task
            for key in declared:
                if key in copy.cameras:
                    pixels = theirs[key][at].transpose(1, 2, 0) * 255
                    assert np.abs(pixels - ours.frames(key, [row])[0]).mean() < 0.01, (root, key)
                else:
                    numbered = key.endswith("index") or "timestamp" in key or options
                    value = np.ravel((ours if numbered else original)[key][row])
                    read = theirs[key][at].ravel()  # LeRobot's tensors are float32
                    assert np.array_equal(read, value.astype(read.dtype)), (root, key)


def test_zarr_2_reads_equal_values(real, tmp_path):
    code = (
        "import sys, pickle, zarr; assert zarr.__version__.startswith('2.18');"
        "root = zarr.open(sys.argv[1], 'r');"
        "found = {k: a[:].tolist() if a.dtype == object else (a.dtype.str, a[:].tobytes())"
        " for group in root.values() for k, a in group.items()};"
        "pickle.dump(found, open(sys.argv[2], 'wb'))"
    )
    for name in ("bridge_rlds", "franka_tables_v21", "pusht_small.zarr", "pusht_lowdim.zarr"):
        source = rt.open_dataset(real / name)
        peer(
            "tfds", "-c", code, rt.convert(source, tmp_path / name, "zarr").path, tmp_path / "read"
        )
        theirs = pickle.loads((tmp_path / "read").read_bytes())
        ends = np.cumsum([len(episode) for episode in source])
        assert theirs.pop("episode_ends") == ("<i8", ends.tobytes()) and len(theirs) >= 3
        for key, read in theirs.items():
            ours = np.concatenate([episode[key] for episode in source])
            assert read == (
                ours.tolist() if ours.dtype == object else (ours.dtype.str, ours.tobytes())
            )


def assert_equals_tfds(dataset, tmp_path, decoding):
    output = tmp_path / "read"
    peer(
        "tfds", HERE / "peer_tfds.py", "read", dataset.path, dataset.options.split, output, decoding
    )

    def encoded(value):
        return value.encode() if isinstance(value, str) else value

    for episode, (steps, about) in zip(dataset, pickle.loads(output.read_bytes()), strict=True):
        assert steps.keys() == dataset.features.keys()
        for key, values in steps.items():
            assert list(map(encoded, episode[key].tolist())) == values, key
        assert {key: encoded(value) for key, value in episode.metadata.items()} == about


@pytest.mark.parametrize("split", ["train", "val"])
def test_tfds_reads_bridge_as_we_do(real, tmp_path, split):
    assert_equals_tfds(rt.open_dataset(real / "bridge_rlds", split=split), tmp_path, "accurate")


def test_we_read_every_kind_of_feature_that_tfds_writes(tmp_path):
    # TensorFlow Datasets cannot read its own sequence inside the steps back from a folder.
    peer("tfds", HERE / "peer_tfds.py", "write_odd", tmp_path / "all/1.0.0")
    listed = rt.open_dataset(tmp_path / "all").episode(2)["listed"]
    assert listed.tolist() == [[[0, 1], [2, 3], [4, 5]]] * 4
    peer("tfds", HERE / "peer_tfds.py", "write_odd", tmp_path / "odd/1.0.0", "listed")
    dataset = rt.open_dataset(tmp_path / "odd", fps=5)
    assert dataset.cameras == ["png", "raw"]
    assert_equals_tfds(dataset, tmp_path, "default")
    assert rt.check(dataset).ok
    assert rt.convert(dataset, tmp_path / "out", "lerobot-v3").frames == 8


def test_droid_from_tfds_converts_as_its_step_loop_does(real, tmp_path):
    def shrink(frame):
        return np.asarray(Image.fromarray(frame).resize((320, 180)))

    cr5, source = rt.open_dataset(real / "cr5_v21"), tmp_path / "droid/1.0.0"
    frames = [episode.frames("top", np.arange(len(episode)), shrink) for episode in cr5]
    np.save(tmp_path / "frames.npy", np.concatenate(frames))
    peer("tfds", HERE / "peer_tfds.py", "write_droid", source, tmp_path / "frames.npy", 20, 200)
    peer("tfds", HERE / "peer_tfds.py", "step_loop", source, tmp_path / "loop", 1)
    ours = rt.open_dataset(rt.convert(source, tmp_path / "ours", "zarr", preset="droid").path)
    theirs = rt.open_dataset(tmp_path / "loop/0.zarr")
    assert ours.features == theirs.features and len(ours) == 20
    for mine, other in zip(ours, theirs, strict=True):
        assert np.allclose(mine.actions, other.actions, rtol=0, atol=1e-7)
        assert np.array_equal(mine["obs.cartesian_position"], other["obs.cartesian_position"])
        for camera in ours.cameras:  # TensorFlow's default JPEG transform is the fast, inexact one
            difference = mine.frames(camera, [0, 199]).astype(int) - other.frames(camera, [0, 199])
            assert np.abs(difference).mean() < 1.5
