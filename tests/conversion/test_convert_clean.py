"""Clean copies: edits, merging, lower rates, changed frames and validation splits."""

import json
import re
import shlex
import tempfile
from pathlib import Path

import av
import builders
import numpy as np
import pytest
from builders import (
    CAMERA,
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    played,
    recorded_frames,
    shown,
    snapshot,
    write_lines,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.job import ConvertJob
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.parameters import ConvertParameters
from retime_nb.conversion.provenance import frames_text
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.shards.assignment import Shard

FORMATS = ["lerobot-v3", "lerobot-v2.1", "zarr"]
JOINTS = ["base", "shoulder", "elbow", "roll", "pitch", "yaw", "gripper"]
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def edit_list(folder, episodes):
    (path := Path(folder, "edits.json")).write_text(json.dumps({"episodes": episodes}))
    return path


def origins(copy):
    """The source, the recorded episode and the recorded frame of every row."""
    return [
        (episode.metadata["source_dataset"], episode.metadata["source_episode"], frame)
        for episode in copy
        for frame in recorded_frames(episode)
    ]


def edit_features(root, change):
    edit_info(root, features=change(json.loads((root / "meta/info.json").read_text())["features"]))
    return root


def named(root, names):
    def name_values(features):
        return features | {"action": features["action"] | {"names": names}}

    return edit_features(root, name_values)


def job_for(source, target, **more):
    asked = {"source": source, "target": target, "to": "lerobot-v3"}
    return ConvertJob(ConvertParameters.parse(asked | more))


# Edits


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30))
def test_the_text_of_frames_gives_them_back(steps):
    text, frames = frames_text(np.cumsum(steps).tolist()), np.cumsum(steps).tolist()
    ranges = [range(*map(int, part.split(":"))) for part in text.split(",")]
    assert [frame for evenly_spaced in ranges for frame in evenly_spaced] == frames


@pytest.mark.parametrize("to", FORMATS)
def test_a_clean_copy_has_the_kept_rows(retime, demo, tmp_path, to):
    cuts = {0: {"cut": [[0, 3], [14, 19], [42, 50]], "task": "stack"}, 1: {"drop": "a slip"}}
    flags = ["--to", to, "--edits", edit_list(tmp_path, cuts), "--episodes", "0-2"]
    assert retime("convert", demo, tmp_path / "out", *flags).status == 0
    source, copy = rt.open_dataset(demo), rt.open_dataset(tmp_path / "out")
    ends = len(source.episode(0)), len(source.episode(2))
    kept = [(0, np.r_[3:14, 19:42]), (0, np.r_[50 : ends[0]]), (2, np.r_[: ends[1]])]
    for new, (id, frames) in zip(copy, kept, strict=True):
        old = source.episode(id)
        assert new.metadata["source_episode"] == id and recorded_frames(new) == frames.tolist()
        assert np.array_equal(new.actions, old.actions[frames])
        assert np.allclose(new.timestamps, np.arange(len(frames)) / 10, atol=1e-4)
        assert new.task == ("stack" if id == 0 else old.task)
        assert (
            np.abs(new.frames("top", [0, 11]) - 1.0 * old.frames("top", frames[[0, 11]])).mean() < 2
        )
    if to != "zarr":
        assert copy.features.keys() == source.features.keys()
        assert np.concatenate([e["index"] for e in copy]).tolist() == list(
            range(len(origins(copy)))
        )
        stats = json.loads((copy.path / "meta/stats.json").read_text())["action"]
        actions = np.concatenate([source.episode(id).actions[frames] for id, frames in kept])
        assert np.allclose(stats["q99"], np.quantile(actions, 0.99, axis=0))
    again = rt.open_dataset(rt.convert(copy.path, tmp_path / "again", "zarr", drop="*images*").path)
    assert origins(again) == origins(copy) and again.episode(1).metadata["parent_episode"] == 1


@pytest.fixture(scope="module", params=builders.CODECS)
def packed(request, tmp_path_factory):
    """One still robot in a packed video, so that no cut splits an episode."""
    root = make_dataset(
        tmp_path_factory.mktemp("packed") / "in", (13, 60), "v3.0", codec=request.param
    )
    still = dict.fromkeys(["action", "observation.state"], lambda rows: [[0.5] * 7] * len(rows))
    edit_columns(root / builders.PACKED_DATA, **still)
    return root


@settings(max_examples=6)
@given(borders=st.lists(st.integers(0, 58), min_size=2, max_size=6, unique=True))
def test_any_cuts_show_the_right_frames(packed, borders):
    cuts = np.sort(borders)[: len(borders) // 2 * 2].reshape(-1, 2).tolist()
    kept = [1000 + n for n in range(60) if not any(a <= n < b for a, b in cuts)]
    with tempfile.TemporaryDirectory() as folder:
        edits = edit_list(folder, {1: {"cut": cuts}})
        root = rt.convert(packed, Path(folder, "out"), "lerobot-v3", edits=edits).path
        assert played(root) == [*range(13), *kept]
        copy = rt.open_dataset(root, align="time")
        sought = [shown(e.frames(CAMERA, [row]))[0] for e in copy for row in range(len(e))]
        assert sought == [1000 * id + frame for _, id, frame in origins(copy)] == played(root)


@pytest.mark.parametrize(
    ("codec", "cut", "form"),
    [
        ("av1", [[0, 4], [11, 20]], "copied"),
        ("av1", [[0, 3], [11, 21]], "spliced"),
        ("h264-b-frames", [[0, 12], [24, 36]], "copied"),
        ("h264-b-frames", [[0, 13]], "encoded"),
        ("h264-open-gop", [[41, 60]], "encoded"),
    ],
)
def test_packets_are_copied_where_the_cuts_allow(tmp_path, codec, cut, form):
    root = make_dataset(tmp_path / "in", (60,), codec=codec)
    edit_columns(
        data_file(root, 0),
        **dict.fromkeys(["action", "observation.state"], lambda _: [[0.5] * 7] * 60),
    )
    done = rt.convert(
        root, tmp_path / "out", "lerobot-v2.1", edits=edit_list(tmp_path, {0: {"cut": cut}})
    )
    assert done.cameras == {form: 1}
    new, old = (rt.open_dataset(path).episode(0) for path in (done.path, root))
    frames = np.array(recorded_frames(new))
    changed = frames[new.footage(CAMERA).index.sizes != old.footage(CAMERA).index.sizes[frames]]
    assert form == "encoded" or changed.tolist() == [3, 21] * (form == "spliced")


def test_a_video_of_other_colours_gets_no_patch(tmp_path, monkeypatch):
    name, options = builders.CODECS["av1"]
    monkeypatch.setitem(builders.CODECS, "hd", (name, options | {"colorspace": "bt709"}))
    root, edits = make_dataset(tmp_path / "in", (30,), codec="hd"), {0: {"cut": [[0, 3]]}}
    with av.open(str(builders.video_file(root, 0))) as container:
        assert container.streams.video[0].codec_context.colorspace == 1
    done = rt.convert(root, tmp_path / "out", "lerobot-v3", edits=edit_list(tmp_path, edits))
    assert done.cameras == {"encoded": 1} and played(done.path) == list(range(3, 30))


@pytest.mark.parametrize(
    ("name", "to", "form"),
    [
        ("cr5_v21", "lerobot-v3", "spliced"),
        ("cr5_v30", "lerobot-v2.1", "spliced"),
        ("gr1_v20", "lerobot-v3", "encoded"),
        ("bridge_rlds", "zarr", "chunks"),
        ("pusht_small.zarr", "lerobot-v3", "encoded"),
    ],
)
def test_real_data_is_trimmed(real, tmp_path, name, to, form):
    fps = None if (real / name / "meta/info.json").exists() else 10
    source = rt.open_dataset(real / name, fps=fps, episodes=[1])
    old, camera = source.episode(1), source.cameras[0]
    frames = np.arange(3, min(len(old) - 2, 40))
    edits = edit_list(tmp_path, {1: {"cut": [[0, 3], [int(frames[-1]) + 1, len(old)]]}})
    done = rt.convert(source, tmp_path / "out", to, edits=edits, keep_keys=True)
    (new,) = rt.open_dataset(done.path)
    assert set(done.cameras) == {form} and recorded_frames(new) == frames.tolist()
    assert np.array_equal(new.actions, old.actions[frames])
    errors = np.abs(new[camera].astype(np.int16) - old.frames(camera, frames)).mean(axis=(1, 2, 3))
    assert errors.max() < 5 and (form == "encoded" or not errors[1:].any())
    if name.startswith("cr5"):
        assert np.array_equal(new["recorded_timestamp"], old["timestamp"][frames])


def test_changed_edits_leave_nothing_stale(tmp_path):
    root = make_dataset(tmp_path / "in", (20, 20, 20), codec="av1")
    edits = edit_list(tmp_path, {0: {"cut": [[0, 2]]}, 1: {"cut": [[5, 15]]}})
    source = {"path": root, "edits": edits}
    assert job_for(source, tmp_path / "out").run_shard(Shard(0, 1))["staged"] == 4
    edit_list(tmp_path, {0: {"cut": [[0, 4]]}, 1: {"task": "wave"}, 2: {"drop": "a slip"}})
    assert job_for(source, tmp_path / "out").finish() is None
    out, fresh = (rt.convert(root, tmp_path / n, "lerobot-v3", edits=edits) for n in ("out", "new"))
    assert snapshot(out.path) == snapshot(fresh.path) and out.frames == 36

    moved = edits.rename(tmp_path / "moved.json")
    assert rt.convert(root, out.path, "lerobot-v3", edits=moved) == out
    for first in ({"cut": [[0, 5]]}, {"cut": [[0, 4]], "task": "bow"}, {"drop": "too"}):
        edit_list(tmp_path, {0: first, 1: {"task": "wave"}, 2: {"drop": "a slip"}})
        with pytest.raises(rt.RetimeError, match="with other edits"):
            rt.convert(root, out.path, "lerobot-v3", edits=edits)
    with pytest.raises(rt.RetimeError, match="edits is True there"):
        rt.convert(root, out.path, "lerobot-v3")


def test_a_codec_that_lerobot_cannot_edit_is_named(retime, tmp_path):
    root = make_dataset(tmp_path / "in", (8,), codec="mpeg4")
    assert "--codec av1" in retime("convert", root, tmp_path / "a", "--to", "lerobot-v3").err
    result = retime("convert", root, tmp_path / "b", "--to", "lerobot-v3", "--codec", "av1")
    assert result.status == 0 and "MPEG-4" not in result.err


# Clocks


def ramp(root, kind):
    """An arm that moves at a steady speed for 60 frames at 30 fps, and feels a force."""
    place = np.arange(61)[:, None] * [0.01, -0.02]
    action = {"position": place[:-1], "delta": np.diff(place, axis=0)}[kind]
    columns = {"action": action, "observation.state": place[:-1], "force": np.arange(60.0)}
    frames = np.stack([builders.numbered(row) for row in range(60)])
    recording = EpisodeArrays("push", columns, {CAMERA: frames})
    return rt.open_dataset(write_lerobot_v3(root, [recording], Layout(30)), action_type=kind)


@pytest.mark.parametrize("kind", ["position", "delta"])
@pytest.mark.parametrize(
    ("to", "resample", "speed"),
    [("lerobot-v3", 12, 1), ("zarr", 10, 1), ("lerobot-v2.1", None, 2.5)],
)
def test_rows_go_on_the_new_clock(tmp_path, kind, to, resample, speed):
    edits = edit_list(tmp_path, {0: {"speed": [[0, 60, speed]]}}) if speed != 1 else None
    with pytest.warns(rt.RetimeWarning, match=r"nearest recorded row: force\.$"):
        done = rt.convert(
            ramp(tmp_path / "in", kind), tmp_path / "out", to, edits=edits, resample=resample
        )
    (new,), fps = rt.open_dataset(done.path), resample or 30
    times = np.arange(0, 60, step := speed * 30 / fps)
    assert new.dataset.fps == fps and np.allclose(new.timestamps, np.arange(len(times)) / fps)
    assert np.allclose(new["observation.state"], times[:, None] * [0.01, -0.02])
    moves = times[:, None] if kind == "position" else step
    assert np.allclose(new.actions, moves * np.array([0.01, -0.02]))
    assert shown(new[CAMERA]) == recorded_frames(new) == new["force"].tolist()
    assert np.abs(new["force"] - times).max() <= 0.5


def test_relabelling_against_sound_timestamps_is_a_warning(retime, tmp_path):
    root = make_dataset(tmp_path / "in", camera=None)
    for fps, warns in [(5, True), (10, False), (10.2, False)]:
        result = retime("convert", root, tmp_path / str(fps), "--to", "lerobot-v3", "--fps", fps)
        assert result.status == 0 and ("--resample 5" in result.err) == warns == (
            "warning" in result.err
        )
        assert len(rt.open_dataset(tmp_path / str(fps)).episode(0)) == 20


def test_deltas_that_outgrow_their_limit_are_a_warning(tmp_path):
    action = np.clip(2 * np.sin(np.arange(200)[:, None] / [7, 11]), -1, 1)
    root = write_lerobot_v3(
        tmp_path / "in", [EpisodeArrays("push", {"action": action})], Layout(20)
    )
    with pytest.warns(rt.RetimeWarning, match="end at ±1"):
        done = rt.convert(
            rt.open_dataset(root, action_type="delta"), tmp_path / "out", "zarr", resample=10
        )
    assert np.allclose(rt.open_dataset(done.path).episode(0).actions, action[::2] + action[1::2])


def test_a_dense_reward_takes_the_nearest_row_and_a_sparse_one_is_kept(tmp_path):
    columns = {"action": np.arange(20.0)[:, None], "dense_reward": np.linspace(0, 1, 20)}
    columns["dense_reward"][:12] = 0
    columns["next.reward"] = columns["next.done"] = np.eye(20)[-1]
    root = write_lerobot_v3(tmp_path / "in", [EpisodeArrays("push", columns)], Layout(20))
    source = rt.open_dataset(root, action_type="position")
    with pytest.warns(rt.RetimeWarning, match=r"nearest recorded row: dense_reward\.$"):
        (episode,) = rt.open_dataset(rt.convert(source, tmp_path / "out", "zarr", resample=10).path)
    assert np.array_equal(episode["dense_reward"], columns["dense_reward"][::2])
    assert episode["next.reward"].sum() == episode["next.done"].sum() == 1


def test_a_false_rate_is_not_resampled(tmp_path):
    root = make_dataset(tmp_path / "in", camera=None, timestamps=lambda rows: np.arange(rows) / 8)
    with pytest.raises(rt.UsageError, match="--fps 8"):
        rt.convert(
            rt.open_dataset(root, action_type="position"), tmp_path / "out", "zarr", resample=4
        )


# Frames


@pytest.mark.parametrize(("flip", "axes"), [("vertical", 1), ("horizontal", 2), ("both", (1, 2))])
def test_one_camera_is_flipped(retime, demo, tmp_path, flip, axes):
    flags = ["--to", "zarr", "--num-episodes", 1, "--flip", f"front={flip}"]
    assert retime("convert", demo, tmp_path, *flags).status == 0
    new, old = (rt.open_dataset(path).episode(0) for path in (tmp_path, demo))
    assert np.array_equal(
        new["observation.images.front"], np.flip(old["observation.images.front"], axes)
    )
    assert np.array_equal(new[CAMERA], old[CAMERA])


@pytest.mark.parametrize("camera", ["video", "image"])
def test_frames_are_resized(tmp_path, camera):
    root = make_dataset(tmp_path / "in", (9,), camera=camera)
    done = rt.convert(root, tmp_path / "out", "lerobot-v3", resize=(128, 192), flip="vertical")
    copy = rt.open_dataset(done.path)
    assert copy.features[CAMERA].shape == (128, 192, 3) and rt.check(copy).ok
    assert shown(copy.episode(0)[CAMERA][:, ::-2, ::3]) == list(range(9))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--resize 240", "like 240x320"),
        ("--resize 0x10", "like 240x320"),
        ("--resize wrist=64x64", "Unknown camera"),
        ("--flip top=sideways", "'vertical'"),
        ("--flip top=both --drop *.top", "is not converted"),
        ("--flip both --drop *images*", "no camera"),
        ("--resample 20", "only lowers"),
        ("--validation-fraction 1", "less than 1"),
        ("--validation-fraction 0.5 --episodes 0", "cannot be split"),
        ("--by-position action", "one source"),
        ("--edits a --edits b", "once for each"),
    ],
)
def test_a_wrong_change_is_refused(retime, demo, tmp_path, flags, words):
    result = retime("convert", demo, tmp_path, "--to", "lerobot-v3", *flags.split())
    assert result.status == 2 and words in result.err
    assert retime("convert", demo, tmp_path, "--to", "lerobot-v3", "--episodes", 0).status == 0


# Merging


def other_camera(root, key="observation.images.overhead"):
    (root / f"videos/chunk-000/{CAMERA}").rename(root / f"videos/chunk-000/{key}")

    def rename(features):
        return {key if name == CAMERA else name: features[name] for name in features}

    return edit_features(root, rename)


@pytest.mark.parametrize("to", FORMATS)
def test_sources_are_merged_by_name(retime, tmp_path, to):
    a = named(make_dataset(tmp_path / "a", (12, 9), codec="av1"), JOINTS)
    b = other_camera(named(make_dataset(tmp_path / "b", (7, 11)), JOINTS[::-1]))
    write_lines(b / "meta/tasks.jsonl", [{"task_index": 0, "task": "wave"}])
    flags = ["--edits", edit_list(tmp_path, {0: {"cut": [[0, 3]]}}), "--edits", "none", "--to", to]
    flags += ["--rename", f"b:observation.images.overhead={CAMERA}", "--exclude-episodes", "b:0"]
    result = retime("convert", a, b, tmp_path / "out", "--pool-anyway", *flags)
    assert result.status == 0 and "action in b are reordered" in result.err
    assert "names no values of observation.state" in result.err
    copy = rt.open_dataset(tmp_path / "out")
    rows = [("a", 0, range(3, 12)), ("a", 1, range(9)), ("b", 1, range(11))]
    assert origins(copy) == [(name, id, frame) for name, id, frames in rows for frame in frames]
    assert [n for e in copy for n in shown(e[CAMERA])] == [
        1000 * i + n for _, i, n in origins(copy)
    ]
    assert np.array_equal(copy.episode(2).actions, builders.actions_of(1, 11)[:, ::-1])
    assert np.array_equal(copy.episode(2)["observation.state"], builders.actions_of(1, 11))
    assert [episode.task for episode in copy] == ["count", "count", "wave"]
    assert to == "zarr" or (list(copy.features["action"].names) == JOINTS and rt.check(copy).ok)


@settings(max_examples=10)
@given(orders=st.lists(st.permutations(range(4)), min_size=2, max_size=3))
def test_any_order_of_names_gives_the_first_sources(orders):
    with tempfile.TemporaryDirectory() as folder:
        roots = [
            write_lerobot_v3(
                Path(folder, str(number)),
                [EpisodeArrays("wave", {"action": np.tile(order, (3, 1))})],
                Layout(10, names={"action": [JOINTS[n] for n in order]}),
            )
            for number, order in enumerate(orders)
        ]
        done = rt.convert(roots, Path(folder, "out"), "lerobot-v3", pool_anyway=True)
        copy = rt.open_dataset(done.path)
        assert [episode.actions[2].tolist() for episode in copy] == [orders[0]] * len(orders)


def with_force(root):
    edit_columns(data_file(root, 0), force=lambda _: np.ones(12))
    return root


def larger(root):
    return rt.convert(
        make_dataset(root.with_name("small"), (12,)), root, "lerobot-v3", resize="96x96"
    ).path


MISFITS = {
    "rate": lambda root: make_dataset(root, (12,), fps=20),
    "names": lambda root: named(make_dataset(root, (12,)), list("abcdefg")),
    "camera": lambda root: other_camera(make_dataset(root, (12,))),
    "no camera": lambda root: make_dataset(root, (12,), camera=None),
    "column": lambda root: with_force(make_dataset(root, (12,))),
    "shape": lambda root: make_dataset(root, (12,), width=6),
    "size": larger,
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_what_does_not_fit_is_refused_with_advice_that_works(retime, tmp_path, misfit):
    a, b = named(make_dataset(tmp_path / "a", (12,)), JOINTS), MISFITS[misfit](tmp_path / "b")
    command = ["convert", a, b, tmp_path / "out", "--to", "lerobot-v3", "--action-type", "position"]
    result = retime(*command)
    assert (
        result.status == 2 and "cannot be merged" in result.err and not (tmp_path / "out").exists()
    )
    lines = [line for line in result.err.splitlines() if line.startswith("- ")]
    advice = [re.search(r"(--[\w-]+ \S+?)( --[\w-]+ \S+?)?\.( |$)", line)[0] for line in lines]
    result = retime(*command, *(word for text in advice for word in shlex.split(text.rstrip(". "))))
    assert result.status == 0, result.err
    merged = [episode.metadata for episode in rt.open_dataset(tmp_path / "out")]
    assert [about.get("parent_dataset", about["source_dataset"]) for about in merged] == ["a", "b"]


def test_folders_of_one_name_need_names(retime, tmp_path):
    a, b = (make_dataset(tmp_path / day / "cubes", (5,), camera=None) for day in "ab")
    command = ["convert", a, b, tmp_path / "out", "--to", "zarr", "--pool-anyway"]
    assert "--name once per dataset" in retime(*command).err
    assert retime(*command, "--name", "mon", "--name", "tue/2").status == 0
    assert origins(rt.open_dataset(tmp_path / "out"))[4:6] == [("mon", 0, 4), ("tue/2", 0, 0)]
    assert (
        retime("convert", a, b, b / "out", "--to", "zarr", "--name", "x", "--name", "y").status == 2
    )


def test_a_flip_is_never_applied_to_half_of_a_merge(tmp_path):
    sources = [make_dataset(tmp_path / "a", (5,)), other_camera(make_dataset(tmp_path / "b", (5,)))]
    rename = {"observation.images.overhead": CAMERA}
    with pytest.raises(rt.UsageError, match="NAME:CAMERA"):
        rt.convert(sources, tmp_path / "out", "zarr", rename=rename, flip={"top": "both"})
    flip = {"b:overhead": "both"}
    done = rt.convert(sources, tmp_path / "out", "zarr", rename=rename, flip=flip, pool_anyway=True)
    a, b = rt.open_dataset(done.path)
    assert shown(a[CAMERA]) == shown(b[CAMERA][:, ::-1, ::-1]) == list(range(5))


def test_formats_are_merged(real, tmp_path):
    buffer = rt.open_dataset(real / "pusht_small.zarr", fps=10, episodes=[0])
    second = rt.open_dataset(buffer.path, fps=10, episodes=[1])
    packed = rt.convert(second, tmp_path / "v3", "lerobot-v3")
    for to, rename in [("lerobot-v3", {}), ("zarr", packed.keys)]:
        done = rt.convert([buffer, packed.path], tmp_path / to, to, rename=rename)
        copy = rt.open_dataset(done.path)
        for new, old in zip(copy, rt.open_dataset(buffer.path, episodes=[0, 1]), strict=True):
            assert np.array_equal(new["observation.state"], old["state"])
            assert new["timestamp"][10] == 1


def test_annotations_follow_joined_and_edited_tasks(tmp_path):
    key, roots = (
        "annotation.human.task",
        [make_dataset(tmp_path / n, (4, 4), camera=None) for n in "ab"],
    )
    for root, texts in zip(roots, (["count", "valid"], ["wave", "bow", "valid"]), strict=True):
        write_lines(
            root / "meta/tasks.jsonl", [{"task_index": n, "task": t} for n, t in enumerate(texts)]
        )
        pointers = [0, 0, 0, len(texts) - 1]
        for id in range(2):
            edit_columns(data_file(root, id), **{key: lambda _, pointers=pointers: pointers})
    edits = [edit_list(tmp_path, {1: {"task": "stack"}}), None]
    root = rt.convert(roots, tmp_path / "out", "lerobot-v2.1", edits=edits).path
    table = [
        json.loads(line)["task"] for line in (root / "meta/tasks.jsonl").read_text().splitlines()
    ]
    pointed_at = [[table[n] for n in episode[key][2:]] for episode in rt.open_dataset(root)]
    assert pointed_at == [[task, "valid"] for task in ("count", "stack", "wave", "wave")]


def test_a_merge_resumes_in_shards_and_names_its_bad_episodes(tmp_path):
    roots = [make_dataset(tmp_path / name, (6, 5, 4), codec="av1") for name in "ab"]
    data_file(roots[1], 0).write_bytes(b"cut short")
    sources = [{"path": roots[0], "edits": edit_list(tmp_path, {1: {"cut": [[0, 1]]}})}, roots[1]]
    more = {"num_episodes": 4, "skip_bad": True, "validation_fraction": 0.25, "resize": "64x96"}
    whole, first = (job_for(sources, tmp_path / name, **more) for name in ("whole", "shards"))
    whole.run_shard(Shard(0, 1))
    assert list(whole.finish()["skipped"]) == ["b:0"]
    for index in (2, 0, 1):  # each is built as a shard's notebook does it
        job = ConvertJob(ConvertParameters.parse(json.loads(json.dumps(first.parameters()))))
        job.run_shard(Shard(index, 3))
    assert job.finish()["episodes"] == 4
    assert snapshot(job.target.root) == snapshot(whole.target.root)
    with pytest.raises(rt.RetimeError, match="sources is"):
        job_for(sources[::-1], tmp_path / "shards", **more)


# Splits


@pytest.mark.parametrize("to", FORMATS)
def test_a_validation_split(retime, tmp_path, to):
    root = make_dataset(tmp_path / "in", (30,) * 12, camera=None)
    edits = {id: {"cut": [[5, 25]], "task": "stack"} for id in range(12)}
    flags = ["--edits", edit_list(tmp_path, edits), "--validation-fraction", 0.25]
    result = retime("convert", root, tmp_path / "out", "--to", to, *flags)
    assert result.status == 0 and ("seq -s, 0 19" in result.err) == (to != "zarr")
    train, val = (rt.open_dataset(tmp_path / "out", split=name) for name in ("train", "val"))
    ours, theirs = ({id for _, id, _ in origins(split)} for split in (train, val))
    assert len(train) == 20 and not ours & theirs and len(ours | theirs) == 12
    for episode in val:
        recorded = builders.actions_of(episode.metadata["source_episode"], 30)
        assert np.array_equal(episode.actions, recorded[recorded_frames(episode)])
    for split in (train, val):
        assert not [finding for finding in rt.check(split).findings if "stat" in finding.kind]
