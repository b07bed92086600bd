"""Depth in each way that it is stored, and LeRobot's messages and subtasks, through every job."""

import io
import json

import numpy as np
import pytest
from buffers_and_batches import batch_of, converted
from builders import (
    CAMERA,
    actions_of,
    data_file,
    edit_columns,
    make_dataset,
)
from depth_datasets import (
    DEPTH,
    EVENTS,
    PLAN,
    annotated,
    declare,
    in_hdf5,
    metres,
    numbers,
    stored_as,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import retime_nb as rt
from retime_nb.dataset.language import message_column, retime_messages
from retime_nb.demo.other_formats import write_rlds
from retime_nb.files.depth import Depth, Quantizer
from retime_nb.files.images import decode_image, encode_image
from retime_nb.stats.pixels import Pixels

WAYS = ["codes in mm", "codes in m", "unmarked video", "png", "unmarked png", "tiff"]


@pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
@pytest.mark.parametrize("way", [*WAYS, "hdf5", "zarr", "rlds"])
def test_depth_keeps_its_values(tmp_path, way):
    path, values, unit = stored_as(way, tmp_path / "source")
    dataset = rt.open_dataset(path, fps=10)
    assert np.array_equal(dataset.episode(1).frames("depth", [4, 1]), values(1)[[4, 1]])
    assert dataset.cameras[-1] == DEPTH or "unmarked" in way

    everything = np.array([values(0), values(1)], np.float64)
    stats = rt.compute_stats(dataset, work_dir=tmp_path / "stats")[DEPTH]
    assert stats["mean"].shape == (1, 1, 1) and stats["max"] == everything.max()
    expected = [everything.mean(), everything.std(), np.quantile(everything, 0.99)]
    assert np.allclose([stats[name].item() for name in ("mean", "std", "q99")], expected)

    run = {"datasets": [{"path": path, "cameras": ["depth"]}], "image_size": [16, 20]}
    for pack in (None, rt.pack(run, tmp_path / "pack", quality=30).path):
        batch = batch_of(path, 4, **run, pack_path=pack, num_workers=int(way == "png"))
        rows = everything[batch["episode_index"], batch["frame_index"], 1::2, 1::2]
        assert np.array_equal(batch[DEPTH], rows.transpose(0, 3, 1, 2))

    for to in ("lerobot-v3", "zarr"):
        copy, _ = converted(dataset, tmp_path / to, to, drop=None if way == "rlds" else "*top")
        assert np.array_equal(copy.episode(1).frames("depth", range(6)), values(1))
        feature = copy.features[DEPTH]
        assert feature.depth.unit == unit and ("sensor" in feature.info) == bool(unit)
    stored = json.loads((tmp_path / "lerobot-v3/meta/stats.json").read_text())
    assert np.isclose(stored[DEPTH]["mean"][0][0][0], everything.mean())
    assert not [f for f in rt.check(tmp_path / "lerobot-v3").findings if f.subject == DEPTH]


@pytest.mark.parametrize("values", [numbers, metres])
def test_depth_that_tensorflow_stores_as_png(tmp_path, monkeypatch, values):
    def png(frame, quality):
        pixels = frame[..., 0] if frame.dtype == "u2" else frame.view("u1")  # a float is RGBA
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "png")
        return file.getvalue()

    monkeypatch.setattr("retime_nb.demo.other_formats.encode_image", png)
    steps = {"steps/action": actions_of(0, 6), "steps/depth": values(0)}
    episode = rt.open_dataset(write_rlds(tmp_path, "rlds", [[steps]])).episode(0)
    assert np.array_equal(episode.frames("depth", [3, 0]), values(0)[[3, 0]])


def test_depth_as_a_column_of_lerobot_stays_one(tmp_path):
    root = make_dataset(tmp_path / "source", (6,), camera=None)
    edit_columns(data_file(root, 0), depth=lambda _: numbers(0)[..., 0].tolist())
    declare(root, depth={"dtype": "int64", "shape": [32, 40], "info": {"depth_unit": "mm"}})
    copy, _ = converted(root, tmp_path / "copy", "lerobot-v3")
    batch = batch_of(copy.path, 4)
    assert np.array_equal(batch["depth"], numbers(0)[batch["frame_index"], ..., 0])
    assert copy.features["depth"].info == {"depth_unit": "mm"}


def test_a_depth_video_keeps_its_metadata(retime, tmp_path):
    path, values, _ = stored_as("codes in mm", tmp_path / "source")
    edits = tmp_path / "edits.yaml"
    edits.write_text("episodes: {1: {cut: [[0, 1]]}}")
    changed = {"edits": edits, "flip": {"depth": "both"}, "codec": "h264", "crf": 40}
    for name, options, expected in [
        ("copied", {}, values(1)),
        ("encoded", changed, values(1)[1:, ::-1, ::-1]),
    ]:
        copy, _ = converted(path, tmp_path / name, "lerobot-v2.1", drop="*top", **options)
        feature = copy.features[DEPTH]
        assert np.array_equal(copy.episode(1)[DEPTH], expected) and feature.shape == (32, 40, 1)
        assert feature.info.items() >= rt.open_dataset(path).features[DEPTH].info.items()
        record = json.loads((copy.path / "meta/retime_conversion.json").read_text())
        assert record["cameras"] == {name: 2}
    assert retime("stats", path, "--write").status == 0
    stored = json.loads((path / "meta/stats.json").read_text())
    assert np.isclose(stored[DEPTH]["mean"][0][0][0], np.mean([values(0), values(1)]))


def test_depth_from_two_sources(retime, tmp_path):
    coded, png, tiff = (stored_as(way, tmp_path / way) for way in ("codes in mm", "png", "tiff"))
    copy, _ = converted([coded[0], png[0]], tmp_path / "both", "lerobot-v3")
    assert np.array_equal(copy.episode(1)[DEPTH], coded[1](1))
    assert np.array_equal(copy.episode(3)[DEPTH], numbers(1))
    with pytest.raises(rt.UsageError, match="depth in mm in png and depth in m in tiff"):
        rt.convert([png[0], tiff[0]], tmp_path / "mixed", "zarr")
    with pytest.raises(rt.UsageError, match="mm in png, m in tiff"):
        batch_of(None, datasets=[png[0], tiff[0]])
    assert "mm in png, m in tiff" in retime("stats", png[0], tiff[0]).err


def test_jobs_that_want_pictures(retime, tmp_path):
    path = in_hdf5(tmp_path / "flat.h5", lambda id: metres(id)[..., 0])
    assert rt.open_dataset(path).episode(0)[DEPTH].shape == (6, 32, 40)
    sample = batch_of(path, sample_format="starvla")[0]
    assert len(sample["image"]) == 1 and set(sample["depth"][0].ravel()) <= {
        *metres(0).flat,
        *metres(1).flat,
    }
    only = [path, "--cameras", "depth"]
    assert retime("curate", *only, "-o", tmp_path / "edits.yaml").status == 0
    assert retime("score", *only, "-o", tmp_path / "cache", "--no-vision").status == 0
    assert retime("report", tmp_path / "cache", "-o", tmp_path / "report.html").status == 0


def test_a_mixture_does_without_depth_that_only_some_have(tmp_path):
    with_depth = stored_as("png", tmp_path / "png")[0]
    without = make_dataset(tmp_path / "plain", (6, 6))
    with pytest.warns(rt.RetimeWarning, match=DEPTH):
        batch = batch_of(None, datasets=[with_depth, without])
    assert CAMERA in batch and DEPTH not in batch


def test_impossible_settings_of_a_depth_video(tmp_path):
    root = make_dataset(tmp_path / "source", (4,), camera=None)
    info = {"is_depth_map": True, "video.depth_min": 5, "video.depth_max": 1}
    declare(root, **{DEPTH: {"dtype": "video", "shape": [32, 40, 1], "info": info}})
    with pytest.raises(rt.DataError, match="depth_min under depth_max"):
        rt.open_dataset(root)


@given(arrays(st.sampled_from(["u1", "u2", "i2", "i4", "f2", "f4"]), (3, 4, 1)))
def test_any_depth_map_survives_an_image_and_is_counted(frame):
    assert np.array_equal(decode_image(encode_image(frame, 10)), frame, equal_nan=True)
    counted = Pixels.from_json(json.loads(json.dumps(Pixels.of(frame[None]).to_json())))
    finite = frame[np.isfinite(frame)].tolist() or [0]
    summary = (counted + counted).summary()
    assert (summary["min"], summary["max"]) == (min(finite), max(finite))


@given(st.floats(0, 1), st.floats(1.1, 60), st.booleans(), st.sampled_from(["m", "mm"]))
def test_codes_give_their_values_back(low, high, use_log, unit):
    depth = Depth(unit, Quantizer(low, high, 1.0, use_log))
    assert np.array_equal(depth.values(depth.codes(depth.levels)), depth.levels)


@pytest.mark.parametrize("to", [None, "lerobot-v3", "lerobot-v2.1", "zarr"])
def test_messages_and_subtasks_reach_samples(tmp_path, to):
    path = annotated(tmp_path / "source")
    if to:
        copy, warnings = converted(path, tmp_path / "copy", to)
        path = copy.path
        assert not warnings and rt.check(path).ok
    if to and to != "zarr":
        assert (path / "meta/subtasks.parquet").exists() and copy.reader.info["tools"]
        assert "subtask" not in copy.reader.info["features"]
    batch = batch_of(path, 64)
    rows = (8 * batch["episode_index"] + batch["frame_index"]).tolist()
    assert {3, 6} < set(rows) and batch["language_events"] == [EVENTS.get(row, []) for row in rows]
    assert batch["language_persistent"] == [PLAN] * 64
    texts = ["", *["reach"] * 3, *["lower"] * 4]
    assert list(batch["subtask"]) == [texts[row % 8] for row in rows]


def begins(messages):
    return {message["content"]: round(message["timestamp"], 3) for message in messages}


def test_messages_follow_their_frames(tmp_path):
    path = annotated(tmp_path / "source")
    edits = tmp_path / "edits.yaml"
    edits.write_text("episodes: {0: {cut: [[0, 2]]}}")
    edited = rt.open_dataset(path, edits=edits, action_type="position")
    cut, _ = converted(edited, tmp_path / "cut", "lerobot-v3", rename={CAMERA: "top"})
    for episode in (edited.episode(0), cut.episode(0)):
        assert begins(episode["language_persistent"][0]) == {"reach": 0, "grasp": 0.1, "lift": 0.3}
        assert [len(row) for row in episode["language_events"]] == [0, 1, 0, 0, 1, 0]
    assert cut.episode(0)["language_events"][1][0]["camera"] == "top"
    source = rt.open_dataset(path, action_type="position")
    halved = converted(source, tmp_path / "half", "lerobot-v3", resample=5)[0].episode(0)
    assert begins(halved["language_persistent"][0]) == {"reach": 0, "grasp": 0.4, "lift": 0.6}
    assert list(halved["language_events"]) == [[], [], EVENTS[3], EVENTS[6]]
    slower = converted(rt.open_dataset(path, fps=5), tmp_path / "slow", "lerobot-v3")[0].episode(0)
    assert begins(slower["language_persistent"][0]) == {"reach": 0, "grasp": 0.6, "lift": 1}


def test_merged_subtasks_keep_their_texts(tmp_path):
    sources = [annotated(tmp_path / "a"), annotated(tmp_path / "b", ("wipe", "reach"))]
    copy, _ = converted(sources, tmp_path / "both", "lerobot-v3", drop="*top")
    assert copy.episode(2)["subtask_index"].tolist() == [-1, 2, 2, 2, 0, 0, 0, 0]
    assert [copy.episode(id)["subtask"][1] for id in (0, 2)] == ["reach", "wipe"]


@given(st.sets(st.integers(0, 19), min_size=1), st.sets(st.integers(0, 19), min_size=1))
def test_a_kept_row_has_the_subtask_that_it_had(starts, kept):
    def active(messages, time):
        begun = [m for m in messages if np.float32(m["timestamp"]) <= np.float32(time)]
        return max(begun, key=lambda m: m["timestamp"])["content"] if begun else None

    plan = [{"content": row, "timestamp": row / 30} for row in starts]
    frames = np.array(sorted(kept))
    seconds = np.arange(20) / 30
    moved = retime_messages(message_column([plan] * 20), frames, seconds, seconds[: len(frames)])
    for row, frame in enumerate(frames):
        assert active(moved[row], row / 30) == active(plan, frame / 30)
