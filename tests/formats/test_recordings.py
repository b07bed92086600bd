"""Raw recordings as ALOHA, LIBERO, ManiSkill and UMI write them, and all that is passed over."""

import io
import json
import pickle
import shutil
import sys

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from buffers_and_batches import ZARR_3, batch_of, buffer, converted, frames_of
from builders import (
    EPISODE_TABLE,
    PACKED_DATA,
    actions_of,
    data_file,
    edit_columns,
    make_dataset,
    shown,
)
from PIL import Image

import retime_nb as rt
from retime_nb.dataset.outcomes import outcome_in_path
from retime_nb.demo.other_formats import write_rlds
from retime_nb.files.frame_sources import VideoSpan
from retime_nb.files.video import VideoFile
from retime_nb.formats import locating, zarr_arrays

needs_zarr_3 = pytest.mark.skipif(not ZARR_3, reason="format 3 needs zarr 3")


def is_red_on_top(frame):
    red, _, blue = frame[1, 8].astype(int)
    return red > blue + 100


def jpeg(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "jpeg", quality=95)
    return file.getvalue()


def aloha(root, frames="raw", ids=(0, 2, 10)):
    root.mkdir()
    for id in ids:
        with h5py.File(root / f"episode_{id}.hdf5", "w") as file:
            file.attrs["sim"] = False
            file["action"] = file["observations/qpos"] = actions_of(id, 6, 14)
            key = "observations/images/top"
            pixels = frames_of(id)
            if frames == "raw":
                file[key] = pixels
            elif frames == "padded":  # OpenCV takes the RGB that it is given for BGR
                file.attrs["compress"] = True
                images = [jpeg(frame[..., ::-1]) for frame in pixels]
                width = max(map(len, images)) + 9
                file[key] = [np.frombuffer(image.ljust(width, b"\0"), "u1") for image in images]
                file["compress_len"] = [list(map(len, images))]
            elif frames == "strings":
                file[key] = np.array(list(map(jpeg, pixels)))
            else:
                ragged = file.create_dataset(key, (6,), h5py.vlen_dtype("u1"))
                for row, frame in enumerate(pixels):
                    ragged[row] = np.frombuffer(jpeg(frame), "u1")
    return root


@pytest.mark.parametrize("frames", ["raw", "padded", "strings", "ragged"])
def test_aloha(tmp_path, frames):
    root = aloha(tmp_path / "aloha", frames)
    dataset = pickle.loads(pickle.dumps(rt.open_dataset(root, fps=50)))
    assert (dataset.episode_ids, dataset.cameras) == ([0, 2, 10], ["observations.images.top"])
    assert rt.open_dataset(root / "episode_2.hdf5").episode_ids == [2] and rt.check(dataset).ok
    copy, warnings = converted(dataset, tmp_path / "copy", "lerobot-v3", codec="images")
    assert "Not converted" not in warnings and ("red and blue" in warnings) == (frames == "padded")
    states = {dataset.episode(10): "observations.qpos", copy.episode(2): "observation.state"}
    for episode, state_key in states.items():
        assert np.array_equal(episode[state_key], actions_of(10, 6, 14))
        decoded = episode.frames("top", [5, 0, 2])
        assert shown(decoded) == [1005, 1000, 1002]
        assert is_red_on_top(decoded[0]) and episode.metadata["file_path"] == "episode_10.hdf5"


def test_a_damaged_take_is_one_bad_episode(tmp_path):
    root = aloha(tmp_path / "aloha")
    (root / "episode_2.hdf5").write_bytes((root / "episode_2.hdf5").read_bytes()[:3000])
    h5py.File(root / "episode_3.hdf5", "w").close()
    (root / "notes.txt").write_text("a loose finger")
    assert 2 in rt.check(root).exclude_episodes
    copy, warnings = converted(root, tmp_path / "copy", skip_bad=True)
    assert [episode.metadata["source_episode"] for episode in copy] == [0, 10]
    assert all(name in warnings for name in ("Skipped episode 2", "episode_3.hdf5", "notes.txt"))


def test_a_lab_s_own_reader_keeps_its_folder(tmp_path, monkeypatch):
    class LabReader(rt.Reader):
        format = "lab"
        recognizes = classmethod(lambda cls, path: path.name == "aloha")
        column = None

    monkeypatch.setattr(locating, "_registered", {})
    monkeypatch.setenv(locating.READERS_VARIABLE, "{}")
    rt.register_reader(LabReader)
    assert locating.reader_for(aloha(tmp_path / "aloha")) is LabReader


def test_libero(tmp_path):
    root = tmp_path / "suite"
    root.mkdir()
    for number, task in enumerate(["close", "open"]):
        with h5py.File(root / f"{task}_demo.hdf5", "w") as file:
            data = file.create_group("data")
            data.attrs["problem_info"] = json.dumps({"language_instruction": f"{task} it"})
            data.attrs["macros_image_convention"] = ["opengl", "opencv"][number]
            for demo in range(2):
                id = 2 * number + demo
                step = 1 if number else -1
                data[f"demo_{demo}/actions"] = actions_of(id, 6)
                data[f"demo_{demo}/states"] = np.ones((6, 40 + number))
                data[f"demo_{demo}/obs/agentview_rgb"] = frames_of(id)[:, ::step]
    copy, warnings = converted(root, tmp_path / "copy")
    assert "upside down" in warnings and "'states' is not alike" in warnings
    for dataset in (rt.open_dataset(root), copy):
        assert [episode.task for episode in dataset] == ["close it"] * 2 + ["open it"] * 2
        for id, episode in enumerate(dataset):
            assert np.array_equal(episode["obs.agentview_rgb"], frames_of(id))
            assert np.array_equal(episode.actions, actions_of(id, 6))
    assert copy.episode(3).metadata.items() >= {("demo", "demo_1"), ("file_path", "open_demo.hdf5")}
    assert set(batch_of(root, 24)["task"]) == {"close it", "open it"} and rt.check(root).ok
    assert is_red_on_top(
        rt.open_dataset(root / "close_demo.hdf5").episode(0)["obs/agentview_rgb"][0]
    )


def test_maniskill(tmp_path):
    path = tmp_path / "trajectory.h5"
    with h5py.File(path, "w") as file:
        for id in range(2):
            file[f"traj_{id}/actions"] = actions_of(id, 5, 8)
            file[f"traj_{id}/obs/agent/qpos"] = actions_of(id + 5, 6, 9)
            file[f"traj_{id}/obs/sensor_data/base/rgb"] = frames_of(id)
            file[f"traj_{id}/obs/sensor_data/base/depth"] = np.full((6, 64, 64, 1), 1250, "i2")
    episodes = [{"episode_id": id, "episode_seed": 7, "success": id == 1} for id in range(2)]
    about = {"env_info": {"env_id": "PickCube-v1"}, "episodes": episodes}
    path.with_suffix(".json").write_text(json.dumps(about))
    dataset = rt.open_dataset(path, fps=20)
    assert [camera.split(".")[-1] for camera in dataset.cameras] == ["rgb", "depth"]
    copy, warnings = converted(dataset, tmp_path / "copy", "lerobot-v3", success_only=True)
    (episode,) = copy
    assert "last row" in warnings and episode.metadata["env_id"] == "PickCube-v1"
    assert np.array_equal(episode["observation.state"], actions_of(6, 6, 9)[:5])
    assert shown(episode.frames("rgb", range(5))) == list(range(100, 105))
    assert (episode.frames("depth", [4]) == 1250).all()
    assert copy.features[copy.cameras[1]].depth.unit == "mm"
    shutil.copy(path, tmp_path / "trajectory.rgb.pd_joint_pos.h5")
    with pytest.raises(rt.DataError, match="replays"):
        rt.open_dataset(tmp_path)


@pytest.mark.parametrize("opened", ["trajectory.h5", "."])
def test_maniskill_s_json_file_is_watched(tmp_path, opened):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:
        file["traj_0/actions"] = actions_of(0, 5, 8)
    stamps = [rt.open_dataset(tmp_path / opened).stamp()]
    for success in (False, True):
        content = {"episodes": [{"episode_id": 0, "success": success}]}
        (tmp_path / "trajectory.json").write_text(json.dumps(content))
        dataset = rt.open_dataset(tmp_path / opened)
        assert dataset.episode(0).metadata["success"] == success
        stamps.append(dataset.stamp())
    assert len(set(stamps)) == 3


@pytest.mark.parametrize(
    ("shape", "words"),
    [((10**10, 7), "10,000,000,000 rows"), ((10**7, 7), "never written"), ((5, 10**10), "written")],
)
def test_hdf5_that_declares_what_it_does_not_hold(retime, tmp_path, shape, words):
    path = tmp_path / "huge.hdf5"
    with h5py.File(path, "w") as file:
        file.create_dataset("data/demo_0/actions", shape, "f4", chunks=True)
    for command in (["check", path], ["convert", path, tmp_path / "out", "--to", "zarr"]):
        result = retime(*command)
        assert result.status == 1 and words in result.out + result.err


def test_hdf5_names_all_that_it_passes_over(tmp_path):
    path = tmp_path / "lab.hdf5"
    with h5py.File(path, "w") as file:
        for id in range(2):
            file[f"data/demo_{id}/actions"] = actions_of(id, 6)
            file.create_dataset(f"data/demo_{id}/effort", (6, 7), "f4")
            file[f"data/demo_{id}/cloud"] = np.ones((6, 2000, 3))
        file["data/demo_0/one_more"] = np.ones((7, 3))
        file["data/demo_0/linked"] = h5py.ExternalLink("other.h5", "/x")
        file["data/demo_1/audio"] = np.ones(10**5)
        file["data/retake/actions"] = file["calibration"] = np.eye(3)
    copy, warnings = converted(path, tmp_path / "copy")
    for name in ("one_more", "linked", "audio", "data/retake", "calibration", "'effort' was never"):
        assert name in warnings
    assert copy.episode(1)["cloud"].shape == (6, 2000, 3)
    assert {"gap", "wide", "unread"} <= {finding.kind for finding in rt.check(path).findings}


def zipped(root, with_folder=False):
    where = (root.parent, root.name) if with_folder else (root,)
    return shutil.make_archive(str(root), "zip", *where)


FORMATS = [2, pytest.param(3, marks=needs_zarr_3)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("packing", ["folder", "zip", "zipped folder"])
def test_zarr_in_every_store(tmp_path, format, packing):
    others = {"stats/mean": np.ones(7), "meta/bounds": np.ones(5), "meta/seed": np.array([3, 4])}
    root = buffer(tmp_path / "buffer", format, **others)
    (root / "data/notes.txt").write_text("a loose finger")
    path = root if packing == "folder" else zipped(root, packing != "zip")
    dataset = pickle.loads(pickle.dumps(rt.open_dataset(path)))
    copy, warnings = converted(dataset, tmp_path / "copy")
    assert all(name in warnings for name in ("stats/mean", "meta/bounds", "data/notes.txt"))
    for episode in (dataset.episode(1), copy.episode(1)):
        assert np.array_equal(episode.actions, actions_of(0, 12)[6:])
        assert shown(episode.frames("top", [4, 0])) == [10, 6] and episode.metadata["seed"] == 4
    assert rt.check(path).ok


@needs_zarr_3
def test_format_3_with_shards_and_text(tmp_path):
    root = buffer(tmp_path / "buffer", 3)
    group = zarr.open_group(root, mode="a")
    group.create_array("data/state", data=actions_of(1, 12), chunks=(2, 7), shards=(4, 7))
    group.create_array("data/note", shape=(12,), dtype=str)[:] = ["é"] * 12
    episode = rt.open_dataset(root).episode(1)
    assert np.array_equal(episode["state"], actions_of(1, 12)[6:]) and episode["note"][0] == "é"
    path = root / "data/state/zarr.json"
    header = json.loads(path.read_text())
    path.write_text(json.dumps(header | {"codecs": [{"name": "numcodecs.pickle"}]}))
    assert "state" not in rt.open_dataset(root).features


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_missing_chunk_is_never_zero_actions(retime, tmp_path, format, is_zipped):
    root = buffer(tmp_path / "buffer.zarr", format)
    (root / "data/action" / ("3.0" if format == 2 else "c/3/0")).unlink()
    path = zipped(root) if is_zipped else root
    result = rt.check(path)
    assert not result.ok and result.exclude_episodes == [1] and "rows 9 to 11" in str(result)
    for command in (["stats", path], ["convert", path, tmp_path / "out", "--to", "zarr"]):
        result = retime(*command)
        assert result.status == 1 and "lacks its chunk" in result.err
    with pytest.warns(rt.RetimeWarning, match="unreadable|lacks its chunk"):
        assert set(batch_of(path)["episode_index"].tolist()) == {0}


@needs_zarr_3
def test_chunks_that_zarr_3_leaves_out(tmp_path):
    rewards = np.r_[np.zeros(11), 1]
    root = buffer(tmp_path / "buffer", 3, **{"data/reward": rewards})
    copy, warnings = converted(root, tmp_path / "copy")
    assert "read as zeros" in warnings and np.array_equal(copy.episode(1)["reward"], rewards[6:])
    (copy.path / "data/top/8.0.0.0").unlink()  # ReTime writes every chunk, so this one is lost
    assert rt.check(root).ok and not rt.check(copy.path).ok
    with pytest.raises(rt.DataError, match="rows 8 to 8"):
        copy.episode(1).frames("top", [2])


def test_umi(retime, tmp_path, monkeypatch):
    import imagecodecs

    camera = buffer(tmp_path / "dataset.zarr") / "data/top"
    shutil.rmtree(camera)
    camera.mkdir()
    unset = [
        "effort",
        "distance",
        "lossless",
        "decodingspeed",
        "photometric",
        "planar",
        "usecontainer",
        "index",
    ]
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "numthreads": 1, "keeporientation": None}
    header = {"zarr_format": 2, "shape": [12, 64, 64, 3], "chunks": [1, 64, 64, 3], "dtype": "|u1"}
    header |= {"fill_value": 0, "filters": None, "order": "C"}
    header["compressor"] = codec | dict.fromkeys(unset)
    (camera / ".zarray").write_text(json.dumps(header))
    for row, frame in enumerate(frames_of(0, 12)):
        content = imagecodecs.jpegxl_encode(frame, lossless=True, effort=1)
        (camera / f"{row}.0.0.0").write_bytes(content)
    path = zipped(tmp_path / "dataset.zarr")
    assert np.array_equal(rt.open_dataset(path).episode(1)["top"], frames_of(0, 12)[6:])
    batch = batch_of(
        path, num_workers=1, image_dtype="uint8"
    )  # a fork of a process that has read it
    rows = 6 * batch["episode_index"] + batch["frame_index"]
    assert shown(batch["top"].permute(0, 2, 3, 1)) == rows.tolist()
    zarr_arrays._register_imagecodecs.cache_clear()
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    assert "retime-nb[jpegxl]" in retime("convert", path, tmp_path / "out", "--to", "zarr").err
    assert retime("stats", path, "--no-images").status == 0


def test_files_that_a_conversion_leaves_behind(tmp_path):
    root = make_dataset(tmp_path / "lerobot", (4, 5), camera=None)
    assert converted(root, tmp_path / "whole")[1] == ""
    shutil.copy(data_file(root, 0), data_file(root, 7))
    (root / "meta/calibration.json").write_text("{}")
    (root / ".gitattributes").touch()
    _, warnings = converted(root, tmp_path / "copy")
    assert (
        warnings == "Not converted: data/chunk-000/episode_000007.parquet, meta/calibration.json."
    )
    root = write_rlds(tmp_path, "rlds", [[{"steps/action": actions_of(0, 4)}]])
    (root / "rlds-val.tfrecord-00000-of-00001").touch()
    assert "rlds-val.tfrecord" in converted(root, tmp_path / "other")[1]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_two_takes_with_one_id(retime, tmp_path, version):
    root = make_dataset(tmp_path / "resumed", (8, 8, 8), version, camera=None)
    if version == "v3.0":
        for path in (PACKED_DATA, EPISODE_TABLE):
            edit_columns(root / path, episode_index=lambda ids: [min(id, 1) for id in ids])
    else:
        takes = [pq.ParquetFile(data_file(root, id)).read() for id in (1, 2)]
        pq.write_table(pa.concat_tables(takes), data_file(root, 1))
    with pytest.warns(rt.RetimeWarning, match="2 takes"):
        batch = batch_of(root, 40, delta_timestamps={"action": [0, 0.1]})
    assert 1 not in batch["episode_index"]
    command = ["convert", root, tmp_path / "out", "--to", "lerobot-v3"]
    for result in (retime(*command), retime("stats", root), retime("check", root)):
        assert result.status == 1 and "duplicate episode_index 1" in result.out + result.err
    assert retime(*command, "--exclude-episodes", 1).status == 0


def test_success_is_a_word_of_its_own():
    good = ["lab/success/a.h5", "Lab/Successful/a", "pick_success_01.h5", "success/fail_safe/a"]
    bad = ["lab/unsuccessful/a", "lab/not_success/a", "success_rate/failure/a", "successor/a", ""]
    assert all(map(outcome_in_path, good)) and not any(map(outcome_in_path, bad))


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (5, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
def test_a_video_s_own_matrix_and_range(tmp_path, matrix, red, blue, is_full):
    r, g, b = colour = np.array([0.2, 0.8, 0.4])
    y = red * r + (1 - red - blue) * g + blue * b
    yuv = np.array([y, (b - y) / 2 / (1 - blue), (r - y) / 2 / (1 - red)])
    yuv = yuv * 255 + [0, 128, 128] if is_full else yuv * [219, 224, 224] + [16, 128, 128]
    options = {"colorspace": str(matrix), "color_range": str(1 + is_full), "crf": "1"}
    path = tmp_path / "colour.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options=options)
        stream.height, stream.width, stream.pix_fmt = 64, 64, "yuv420p"
        planes = np.repeat(yuv.round(), [4096, 1024, 1024]).astype("u1").reshape(96, 64)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode())
    video = VideoFile(path)
    for size in (None, (32, 32)):
        (frame,) = video.decode(video.index(VideoSpan(path)), [0], size)
        assert np.abs(frame - colour * 255).max() <= 3
