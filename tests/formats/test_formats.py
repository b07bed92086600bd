"""RLDS, zarr and HDF5: real files, files by the formats' own libraries, and damaged ones."""

import io
import json
import pickle
import re
import struct
import zlib

import h5py
import numpy as np
import pytest
import zarr
from builders import numbered, shown, writable_copy
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import retime_nb as rt
from retime_nb.demo.other_formats import write_rlds
from retime_nb.formats.rlds_features import Leaf, values_of
from retime_nb.formats.tfrecord import RecordFile, example_type

SOURCES = ["bridge_rlds", "pusht_small.zarr", "robosuite_hdf5/lift.hdf5"]


def nested_rlds(root, files=((4, 6), (5,))):
    def episode(length):
        return {
            "steps/action/world_vector": np.full((length, 3), length, np.float32),
            "steps/action/grip": np.arange(length) % 2 == 0,
            "steps/observation/image": np.stack([numbered(row) for row in range(length)]),
            "steps/observation/natural_language_instruction": np.array(["öffne"] * length),
        }

    return write_rlds(root, "nested", [[episode(n) for n in lengths] for lengths in files])


@pytest.mark.parametrize("name", SOURCES)
def test_every_command_works_in_place_without_a_rate(retime, real, tmp_path, name):
    assert json.loads(retime("info", real / name, "--json").out)["fps"] is None
    assert retime("check", real / name).status == 0
    dataset = rt.open_dataset(real / name)
    actions = np.concatenate([episode.actions for episode in dataset]).astype(np.float64)
    stats = json.loads(retime("stats", real / name, "--json").out)
    assert np.allclose(stats["action"]["q99"], np.quantile(actions, 0.99, axis=0))
    assert "-o" in retime("stats", real / name, "--write").err
    assert retime("score", real / name, "-o", tmp_path / "cache", "--no-vision").status == 0
    assert set(rt.open_cache(tmp_path / "cache")) == {(dataset.name, e.id) for e in dataset}
    assert retime("report", tmp_path / "cache", "-o", tmp_path / "report.html").status == 0
    assert len(pickle.loads(pickle.dumps(dataset)).episode(1).actions) == len(dataset.episode(1))


@pytest.mark.parametrize("name", SOURCES)
def test_the_loader_asks_for_a_rate_only_for_windows(real, name, recwarn):
    config = {"datasets": [{"path": real / name}], "per_device_batch_size": 4, "num_workers": 1}
    assert "timestamp" not in next(iter(rt.build_dataloader(config)))
    assert any("retime convert" in str(w.message) for w in recwarn) == (name == "bridge_rlds")
    config["delta_timestamps"] = {"action": [0, 0.1]}
    with pytest.raises(rt.UsageError, match="--fps"):
        rt.build_dataloader(config)
    config["datasets"][0]["fps"] = 10
    batch = next(iter(rt.build_dataloader(config)))
    dataset = rt.open_dataset(real / name)
    episode = dataset.episode(int(batch["episode_index"][0]))
    row = int(batch["frame_index"][0])
    assert np.allclose(batch["action"][0, 0], episode.actions[row])
    for camera in dataset.cameras:
        pixels = batch[camera][0].permute(1, 2, 0) * 255
        assert np.allclose(pixels, episode.frames(camera, [row])[0], atol=1e-3)


def test_bridge(real):
    for path in ("bridge_rlds", "bridge_rlds/1.0.0"):
        dataset = rt.open_dataset(real / path, split="val")
        assert (dataset.name, dataset.episode_ids) == ("bridge_dataset", list(range(25)))
    assert dataset.cameras == [f"observation.image_{n}" for n in range(4)]
    assert {len(episode) for episode in dataset} == {10}
    assert len(rt.check(dataset).suspects) < 10  # though one camera is black in all
    raw = (real / "bridge_rlds/1.0.0/bridge_dataset-val.tfrecord-00000-of-00001").read_bytes()
    episode = dataset.episode(24)
    assert episode.actions.astype("<f4").tobytes() in raw
    assert episode.task.encode() in raw and episode.metadata["file_path"].encode() in raw
    first = raw.index(b"\xff\xd8", raw.index(b"steps/observation/image_0"))
    expected = Image.open(io.BytesIO(raw[first:]))
    assert np.array_equal(dataset.episode(0).frames("image_0", [0])[0], expected)
    with pytest.raises(rt.UsageError, match="train, val"):
        rt.open_dataset(real / "bridge_rlds", split="test")


def test_nested_actions_need_their_keys(tmp_path):
    root = nested_rlds(tmp_path)
    with pytest.raises(rt.UsageError, match=r"--action-keys.*action.grip, action.world_vector"):
        print(rt.open_dataset(root).episode(0).actions)
    for keys in ("action.world_vector,action.grip", "action/world_vector,steps/action/grip"):
        episode = rt.open_dataset(root, action_keys=keys).episode(2)
        assert episode.actions[:2].tolist() == [[5, 5, 5, 1], [5, 5, 5, 0]]
    assert episode.task == "öffne" and shown(episode.frames("image", [4, 0])) == [4, 0]


def test_metadata_as_people_save_it(tmp_path):
    root = nested_rlds(tmp_path)
    info = json.loads((root / "dataset_info.json").read_text())
    del info["splits"][0]["shardLengths"]
    text = json.dumps(info, indent=1).replace("\n", "\r\n")
    (root / "dataset_info.json").write_bytes(text.encode("utf-8-sig"))
    assert [len(episode) for episode in rt.open_dataset(root)] == [4, 6, 5]
    for broken in (
        {"splits": 3},
        {"splits": [{}]},
        {"splits": [{"name": "train", "shardLengths": ["x"]}]},
    ):
        (root / "dataset_info.json").write_text(json.dumps(broken))
        with pytest.raises(rt.DataError, match=r"dataset_info\.json"):
            rt.open_dataset(root)


@pytest.fixture(scope="module")
def two_records(tmp_path_factory):
    return next(nested_rlds(tmp_path_factory.mktemp("rlds")).glob("*-00000-of-*")).read_bytes()


@given(data=st.data(), is_truncated=st.booleans())
def test_any_damage_to_a_record_is_found(two_records, tmp_path, data, is_truncated):
    second_start = 16 + struct.unpack_from("<Q", two_records)[0]
    borders = [0, 8, second_start - 4, second_start, second_start + 8, len(two_records) - 4]
    near_a_border = st.sampled_from(borders).flatmap(lambda start: st.integers(start, start + 3))
    position = data.draw(near_a_border | st.integers(0, len(two_records) - 1))
    content = bytearray(two_records)
    if is_truncated:
        del content[position:]
    else:
        content[position] ^= 1
    path = tmp_path / "file"
    path.write_bytes(content)

    is_first_damaged = position < second_start
    is_second_damaged = is_truncated or position < 12 or position >= second_start
    cause = "truncated" if is_truncated else "checksum"
    for number, is_damaged in enumerate([is_first_damaged, is_second_damaged]):
        if is_damaged:
            message = f"{re.escape(str(path))}.*record {number}.*{cause}"
            with pytest.raises(rt.DataError, match=message):
                RecordFile(path).read(number)
        else:
            grips = RecordFile(path).read(number)["steps/action/grip"].int64_list.value
            assert len(grips) in (4, 6)


@given(
    dtype=st.sampled_from(["float16", "float64", "int8", "uint16", "bool"]),
    shape=st.lists(st.integers(1, 3), max_size=3).map(tuple),
    encoding=st.sampled_from(["bytes", "zlib"]),
)
def test_tensors_stored_as_bytes(dtype, shape, encoding):
    values = np.random.default_rng(0).uniform(0, 2, (4, *shape)).astype(dtype)
    record = example_type()().features.feature
    pack = zlib.compress if encoding == "zlib" else bytes
    record["steps/x"].bytes_list.value.extend(pack(row.tobytes()) for row in values)
    decoded = values_of(Leaf("steps/x", dtype, shape, encoding, 1), record)
    assert decoded.dtype == dtype and np.array_equal(decoded, values)


def test_a_record_that_does_not_fit_its_features(tmp_path):
    root = nested_rlds(tmp_path)
    path = root / "features.json"
    path.write_text(re.sub(r'"dimensions": \[\s*3\s*\]', '"dimensions": [2]', path.read_text()))
    with pytest.raises(rt.DataError, match=r"record 1: steps/action/world_vector.*9 of 6 steps"):
        print(rt.open_dataset(root).episode(1)["action.world_vector"])


def test_pusht_equals_zarr(real):
    buffer = zarr.open_group(str(real / "pusht_small.zarr"), mode="r")
    ends = buffer["meta/episode_ends"][:]
    for episode, start, end in zip(
        rt.open_dataset(real / "pusht_small.zarr"), [0, *ends[:-1]], ends, strict=True
    ):
        assert np.array_equal(episode["keypoint"], buffer["data/keypoint"][start:end])
        assert np.array_equal(episode["img"], buffer["data/img"][start:end])
    assert episode.frames("img", [7, 0, 7]).dtype == np.uint8


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_zarr_with_pickles_and_short_arrays(real, tmp_path):
    root = writable_copy(real / "pusht_small.zarr", tmp_path / "pusht")
    edit_json(root / "data/state/.zarray", compressor={"id": "pickle"})
    edit_json(root / "data/n_contacts/.zarray", shape=[500, 1])
    edit_json(root / "data/action/.zarray", shape=[600, 2])  # padding
    dataset = rt.open_dataset(root)
    assert "state" not in dataset.features and sum(len(e.actions) for e in dataset) == 579
    assert sorted(finding.kind for finding in dataset.findings) == ["length", "unread"]
    with pytest.raises(rt.DataError, match="500 rows, and episode 3 ends at 579"):
        print(dataset.episode(3)["n_contacts"])


def test_robosuite_equals_h5py(real):
    for path in (real / "robosuite_hdf5").glob("*.hdf5"):
        with h5py.File(path) as file:
            episode = rt.open_dataset(path).episode(1)
            assert np.array_equal(episode.actions, file["data/demo_1/actions"])
            assert episode.metadata["model_file"] == file["data/demo_1"].attrs["model_file"]
    with pytest.raises(rt.DataError, match=r"Did you mean .*lift\.hdf5"):
        rt.open_dataset(real / "robosuite_hdf5")


def test_hdf5_as_other_tools_write_it(tmp_path):
    (tmp_path / "private").write_bytes(bytes(range(48)))
    path = tmp_path / "Demos.H5"
    with h5py.File(path, "w") as file:
        for number in (10, 2, 1):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.full((6, 2), number, ">f8")
            frames = np.stack([numbered(10 * number + row) for row in range(6)])
            demo["obs/cameras/top"] = np.moveaxis(frames, -1, 1) / 255
            demo["obs/note"] = ["é"] * 6
            demo["initial_state/pose"] = np.ones((1, 3))
            demo["obs/loop"] = demo
            demo["linked"] = h5py.ExternalLink("other.h5", "/x")
            demo.create_dataset(
                "outside", (6,), "f8", external=[(str(tmp_path / "private"), 0, 48)]
            )
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "lift it"})
        file["mask/train"], file["mask/valid"] = [b"demo_10", b"demo_1"], [b"demo_2"]
    assert rt.open_dataset(path).episode_ids == [1, 10]
    dataset = rt.open_dataset(path, split="all")
    assert dataset.episode_ids == [1, 2, 10]
    assert list(dataset.features) == ["actions", "obs.cameras.top", "obs.note"]
    episode = dataset.episode(10)
    assert shown(episode.frames("top", [5, 0, 2])) == [105, 100, 102]
    assert (episode.task, episode["obs/note"][0]) == ("lift it", "é")
    assert episode.metadata["initial_state.pose"] == [[1, 1, 1]]
    with pytest.warns(rt.RetimeWarning, match="1 episodes are not in the split"):
        done = rt.convert(rt.open_dataset(path, fps=20), tmp_path / "out", "lerobot-v3")
    copy = rt.open_dataset(done.path).episode(1)
    assert copy.metadata["source_episode"] == 10 and (copy.actions == 10).all()


def test_a_manifest_notices_a_changed_hdf5_file(real, tmp_path):
    path = tmp_path / "lift.hdf5"
    path.write_bytes((real / SOURCES[2]).read_bytes())
    config = {"datasets": [str(path)]}
    assert rt.DrawPlan.from_config(config).epoch_draws == 412
    other = tmp_path / "new"
    other.write_bytes((real / "robosuite_hdf5/wipe.hdf5").read_bytes())
    other.replace(path)
    assert rt.DrawPlan.from_config(config).epoch_draws == 174


ANGLE = st.floats(-np.pi, np.pi) | st.sampled_from([np.pi / 2, -np.pi / 2])


@given(st.tuples(ANGLE, ANGLE, ANGLE))
def test_rotations(angles):
    def about(axis, angle):
        cross = np.cross(np.eye(3), np.eye(3)[axis])
        return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross

    six = rt.euler_to_rotation_6d(angles)
    assert np.allclose(six, np.linalg.multi_dot([*map(about, range(3), angles)])[:2].ravel())
    skewed = np.concatenate([3 * six[:3], six[3:] / 2 + six[:3]])  # as a policy may predict
    for values in (six, six.astype(np.float32), skewed):
        assert np.allclose(rt.euler_to_rotation_6d(rt.rotation_6d_to_euler(values)), six, atol=1e-6)
    if max(np.abs(angles)) < 1.5:
        assert np.allclose(rt.rotation_6d_to_euler(six), angles)
