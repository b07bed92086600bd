"""Keys that LeRobot trains on, cameras as people store them, and all that a copy is without."""

import json
import re
import shlex

import av
import h5py
import numpy as np
import pytest
from buffers_and_batches import buffer, converted, frames_of
from builders import (
    CAMERA,
    PACKED_DATA,
    PACKED_VIDEO,
    actions_of,
    edit_columns,
    edit_info,
    make_dataset,
    numbered,
    played,
    shown,
    snapshot,
    video_file,
)
from hypothesis import given
from hypothesis import strategies as st
from robots import robomimic_file

import retime_nb as rt
from retime_nb.conversion.frames import Framing, frames_by_row
from retime_nb.conversion.job import ConvertJob
from retime_nb.conversion.parameters import ConvertParameters
from retime_nb.conversion.video import Encoding, encode_video
from retime_nb.demo.other_formats import write_rlds
from retime_nb.shards.assignment import Shard

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")

IMAGES = {"to": "lerobot-v3", "codec": "images"}
AGENTVIEW = "observation.images.agentview_image"


def declare(root, key, **entry):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    edit_info(root, features=features | {key: entry})


def test_robomimic_gets_lerobot_s_keys_and_no_view_of_the_future(tmp_path):
    path = robomimic_file(tmp_path / "lift.hdf5")
    source = rt.open_dataset(path)
    assert source.cameras == ["obs.agentview_image"]
    copy, warnings = converted(path, tmp_path / "copy", **IMAGES)
    assert copy.declared_cameras == [AGENTVIEW] and copy.fps == 20
    assert "next_obs.agentview_image" in warnings and "LeRobot" not in warnings
    old, new = source.episode(1), copy.episode(1)
    assert np.array_equal(new["action"], old["actions"])
    assert np.array_equal(new["observation.state"], old["obs.robot0_eef_pos"])
    for episode in (old, new):
        assert shown(episode.frames("agentview_image", [0, 5])) == [100, 105]

    with_future = rt.open_dataset(path, cameras="agentview_image,next_obs.agentview_image")
    assert shown(with_future.episode(1).frames(with_future.cameras[1], [0])) == [101]
    assert "--drop next_obs.agentview_image" in converted(with_future, tmp_path / "b", **IMAGES)[1]


def test_the_next_step_is_no_camera_in_any_format(tmp_path):
    root = buffer(tmp_path / "buffer", **{"data/next_observations/top": frames_of(1, 12)})
    assert rt.open_dataset(root).cameras == ["top"]


def test_a_state_that_is_in_doubt_is_asked_for(retime, tmp_path):
    observations = ["robot0_eef_pos", "robot0_gripper_qpos", "robot0_joint_vel", "object"]
    path = robomimic_file(tmp_path / "lift.hdf5", observations)
    command = ["convert", path, tmp_path / "copy", "--to", "lerobot-v3", "--codec", "images"]
    (keys,) = re.findall(r"--state-keys, from: (.*)\.", retime(*command).err)
    assert keys == "obs.robot0_eef_pos, obs.robot0_gripper_qpos"
    assert "observation.state" not in rt.open_dataset(tmp_path / "copy").features
    assert "LeRobot" not in retime(*command, "--update", "--state-keys", keys).err
    assert rt.open_dataset(tmp_path / "copy").episode(0)["observation.state"].shape == (6, 6)


def test_text_is_no_observation(tmp_path):
    steps = {
        "steps/action": actions_of(0, 4),
        "steps/observation/instruction": np.array(["pour"] * 4),
    }
    source = rt.open_dataset(write_rlds(tmp_path, "rlds", [[steps]]), fps=5)
    done = rt.convert(source, tmp_path / "copy", "lerobot-v3")
    assert done.keys == {"observation.instruction": "instruction"}
    assert rt.open_dataset(done.path).episode(0)["instruction"][0] == "pour"


def test_kept_keys_stay_until_an_update(tmp_path):
    path, copy = robomimic_file(tmp_path / "lift.hdf5"), tmp_path / "copy"
    asked = ConvertParameters(source=path, target=copy, keep_keys=True, **IMAGES)
    ConvertJob(asked).run_shard(Shard(0, 2))
    assert rt.convert(path, copy, **IMAGES).finished
    assert rt.open_dataset(copy).cameras == ["obs.agentview_image"]
    assert rt.convert(path, copy, update=True, **IMAGES).changes.cameras == {"kept": 3}
    assert snapshot(copy) == snapshot(rt.convert(path, tmp_path / "new", **IMAGES).path)
    with pytest.raises(rt.RetimeError, match="--update"):
        rt.convert(path, copy, keep_keys=True, **IMAGES)


def test_a_lerobot_source_keeps_its_keys_and_is_told_what_to_rename(retime, tmp_path):
    rename = {"action": "actions", "observation.state": "state", CAMERA: "image"}
    root = make_dataset(tmp_path / "source", (4,), camera="image")
    other = rt.convert(root, tmp_path / "other", rename=rename, **IMAGES).path
    command = ["convert", other, tmp_path / "copy", "--to", "lerobot-v3"]
    (flags,) = re.findall(r"Add (--rename .*)\.", retime(*command).err)
    assert rt.open_dataset(tmp_path / "copy").cameras == ["image"]
    assert "LeRobot" not in retime(*command, "--update", *shlex.split(flags)).err
    keys = {"action", "observation.state", "observation.images.image"}
    assert keys <= rt.open_dataset(tmp_path / "copy").features.keys()


def test_one_source_is_still_renamed_to_fit_another(tmp_path):
    first = buffer(tmp_path / "a")
    second = buffer(tmp_path / "b")
    (second / "data/top").rename(second / "data/overhead")
    sources = [rt.open_dataset(root, fps=10) for root in (first, second)]
    rename = {"b:overhead": "top"}
    copy, _ = converted(sources, tmp_path / "copy", rename=rename, pool_anyway=True, **IMAGES)
    assert copy.cameras == ["top"] and len(copy) == 4


@given(st.sampled_from([0, 90, 180, 270]), st.sampled_from([None, "horizontal"]), st.booleans())
def test_each_pixel_goes_where_the_framing_says(demo, degrees, flip, is_bgr):
    footage = rt.open_dataset(demo).episode(0).footage("front")
    (expected,) = frames_by_row(footage, [9])
    if flip:
        expected = expected[:, ::-1]
    for _ in range(degrees // 90):
        expected = expected[::-1].transpose(1, 0, 2)
    (frame,) = frames_by_row(Framing(None, flip, degrees, is_bgr).apply(footage), [9])
    assert np.array_equal(frame, expected[..., ::-1] if is_bgr else expected)
    (frame,) = frames_by_row(Framing((20, 30), flip, degrees, is_bgr).apply(footage), [9])
    assert frame.shape == (20, 30, 3)


def test_one_source_of_a_merge_is_turned_as_advised_and_gets_its_colours(retime, tmp_path):
    upright = frames_of(0, 12)[:, :48]
    first = buffer(tmp_path / "a", **{"data/top": upright})
    second = buffer(tmp_path / "b", **{"data/top": np.rot90(upright, axes=(1, 2))[..., ::-1]})
    command = ["convert", first, second, tmp_path / "copy", "--to", "zarr", "--pool-anyway"]
    (flags,) = re.findall(r"on its side there, use (.*?),", retime(*command).err)
    assert flags == "--rotate b:top=90"
    assert retime(*command, *flags.split()).status == 0
    assert retime(*command, *flags.split(), "--channels", "b:*=BGR", "--update").status == 0
    frames = np.concatenate([episode["top"] for episode in rt.open_dataset(tmp_path / "copy")])
    assert np.array_equal(frames, np.concatenate([upright, upright]))
    assert "clockwise" in retime(*command, "--rotate", "45").err


@pytest.mark.parametrize(
    ("dtype", "shape", "store"),
    [
        ("uint8", [64, 64, 3], lambda frame: frame),
        ("uint8", [64, 64, 3], np.ravel),
        ("image", [64, 64, 3], lambda frame: frame),
        ("float32", [3, 64, 64], lambda frame: frame.transpose(2, 0, 1) / 255),
    ],
)
def test_an_array_in_parquet_is_a_camera(retime, tmp_path, dtype, shape, store):
    root = make_dataset(tmp_path / "source", (3, 4), "v3.0", camera=None)
    frames = frames_of(0, 7)
    cells = [store(frame).tolist() for frame in frames]
    edit_columns(root / PACKED_DATA, **{CAMERA: lambda _: cells})
    declare(root, CAMERA, dtype=dtype, shape=shape, names=None)
    source = rt.open_dataset(root, cameras="top")
    assert np.array_equal(source.episode(1)[CAMERA], frames[3:])
    assert len(retime("stats", root).out.splitlines()) < 60
    assert ("as bare numbers" in str(rt.check(root, vision=False))) == (dtype != "image")
    copy, warnings = converted(source, tmp_path / "copy", "lerobot-v3")
    assert played(copy.path) == list(range(7)) and not warnings
    assert copy.features[CAMERA].shape == (64, 64, 3) and rt.check(copy, vision=False).ok


@pytest.mark.parametrize("to", ["lerobot-v3", "lerobot-v2.1", "zarr"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_an_empty_column_is_named_and_left_out(tmp_path, to, is_declared):
    root = make_dataset(tmp_path / "a", (3, 4), "v3.0", camera=None)
    plain = make_dataset(tmp_path / "b", (3,), "v3.0", camera=None)
    edit_columns(root / PACKED_DATA, target=lambda _: [np.zeros(0, "f4")] * 7)
    if is_declared:
        declare(root, "target", dtype="float32", shape=[0])
    for name, sources in [("alone", root), ("merged", [root, plain])]:
        copy, warnings = converted(sources, tmp_path / name, to, pool_anyway=True)
        assert "target" not in copy.features and "target, and has no values" in warnings
        assert np.array_equal(copy.episode(1).actions, actions_of(1, 4))


@pytest.mark.parametrize("codec", ["hevc", "h264", "av1", "mpeg4"])
def test_episodes_of_very_few_frames(tmp_path, codec):
    lengths = (1, 2, 3, 1, 9, 2)
    root = make_dataset(tmp_path / "source", lengths, camera="image")
    copy, _ = converted(root, tmp_path / "copy", "lerobot-v3", codec=codec, gop=8)
    expected = [[1000 * id + row for row in range(length)] for id, length in enumerate(lengths)]
    assert [shown(episode[CAMERA]) for episode in copy] == expected
    assert played(copy.path) == [number for numbers in expected for number in numbers]


def test_a_short_hevc_video_is_decoded_when_it_is_shown(tmp_path):
    encode_video(tmp_path / "two.mp4", map(numbered, range(2)), 10, Encoding("hevc"))
    with av.open(str(tmp_path / "two.mp4")) as container:
        packets = [packet for packet in container.demux() if packet.size]
        assert [packet.dts * packet.time_base * 10 for packet in packets] == [0, 1]


def test_h264_has_the_same_bytes_in_every_run(tmp_path):
    """Only a processor with AVX-512 shows the fault, and only for some pictures and lengths."""
    lengths = (76,) * 6
    numbers = (100 * np.arange(6)[:, None] + np.arange(76)).ravel()
    stripes = (numbers[:, None] >> np.arange(12) & 1).repeat(16, axis=1) * 200 + 30
    frames = np.full((len(numbers), 64, 192, 3), 30, np.uint8)
    frames[:, :8] = 230
    frames[:, 8:-8] = stripes[:, None, :, None]
    root = make_dataset(tmp_path / "source", lengths, "v3.0", fps=30)
    encode_video(root / PACKED_VIDEO, frames, 30, Encoding("h264", crf=23, gop=10))
    edits = tmp_path / "edits.yaml"
    edits.write_text(
        "episodes: {0: {cut: [[0, 7], [20, 31]]}, 2: {speed: [[5, 40, 2]]}, 4: {cut: [[33, 50]]}}"
    )
    source = rt.open_dataset(root, edits=edits, action_type="position", gripper_dims="none")
    videos = set()
    for run in range(4):
        done = rt.convert(source, tmp_path / str(run), "lerobot-v3", resample=15, num_workers=2)
        videos.add((done.path / PACKED_VIDEO).read_bytes())
    assert len(videos) == 1


def add_sound(path, frames):
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 10)
        video.height, video.width, video.pix_fmt = 64, 64, "yuv420p"
        sound = container.add_stream("aac", 8000)
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 4000), "f4"), "fltp", "stereo")
        silence.sample_rate = 8000
        container.mux([*sound.encode(silence), *sound.encode(), *video.encode()])


@pytest.mark.parametrize("to", ["lerobot-v3", "zarr"])
def test_sound_is_found_in_the_files(tmp_path, to):
    root = make_dataset(tmp_path / "source", (5, 5))
    assert "sound" not in converted(root, tmp_path / "silent", to)[1]
    add_sound(video_file(root, 1), [numbered(1000 + row) for row in range(5)])
    for _ in ("written", "recognized"):
        copy, warnings = converted(root, tmp_path / "copy", to)
        assert f"the sound in the videos of {CAMERA}" in warnings
    assert shown(copy.episode(1)[CAMERA]) == list(range(1000, 1005))


def test_every_command_names_the_hdf5_files_that_it_passes_over(retime, tmp_path):
    root = tmp_path / "takes"
    for number, folder in enumerate([".", ".", "day2/morning", "day2/morning", ".trash"]):
        (root / folder).mkdir(parents=True, exist_ok=True)
        with h5py.File(root / folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = actions_of(number, 30)
    for command, *flags in [
        ["info"],
        ["check"],
        ["stats"],
        ["curate", "-o", tmp_path / "edits.yaml"],
        ["score", "-o", tmp_path / "cache", "--method", "idle"],
        ["report", "--edits", tmp_path / "edits.yaml", "-o", tmp_path / "report.html"],
        ["convert", tmp_path / "copy", "--to", "zarr"],
    ]:
        result = retime(command, root, *flags, "--fps", 10)
        assert (result.out + result.err).count("not read: 2 in day2/morning.") == 1, command
    with pytest.warns(rt.RetimeWarning, match="day2/morning"):
        rt.open_dataset(root)
    assert rt.convert([root, root / "day2/morning"], tmp_path / "all", "zarr").episodes == 4
