"""Exchanged and shifted cameras, on frames that show where they were recorded."""

import json
import pickle
import warnings

import av
import h5py
import numpy as np
import pytest
import yaml
from builders import (
    CAMERA,
    actions_of,
    edit_info,
    make_dataset,
    numbered,
    recorded_frames,
    shown,
    write_video,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.conversion.video import Encoding
from retime_nb.dataset.fingerprints import Reads, fingerprint
from retime_nb.demo.other_formats import example_droid, write_rlds
from retime_nb.edits.camera_remedies import exchange_remedy, proposed_edit, shift_remedy
from retime_nb.edits.camera_timelines import with_camera_edits
from retime_nb.edits.edit import Edit, Flag
from retime_nb.files.errors import UsageError
from retime_nb.trainers.droid_ranges import ranges_of
from retime_nb.trainers.lerobot_edits import require_true_cameras
from retime_nb.trainers.openpi import OpenPiSampler

LENGTHS = 20, 31, 25
NAMES = "top", "wrist", "side"
FORMATS = "v2.1", "v3.0", "zarr", "hdf5", "rlds"
WRIST = "observation.images.wrist"


def number(camera, episode, frame):
    return 10_000 * NAMES.index(camera) + 1000 * episode + frame


def pictures(camera, episode, scale=1):
    frames = [numbered(number(camera, episode, frame)) for frame in range(LENGTHS[episode])]
    return np.stack(frames).repeat(scale, 1).repeat(scale, 2)


def numbers_in(episode, camera):
    frames = episode.frames(camera, range(len(episode)))
    scale = frames.shape[1] // 64
    return shown(frames[:, ::scale, ::scale])


def columns(episode):
    length = LENGTHS[episode]
    actions = actions_of(episode, length)
    reward = (np.arange(length) == length - 1).astype(np.float32)
    return {"action": actions, "observation.state": actions, "next.reward": reward}


def write_v3(path, scales=(1, 1, 1), codec="av1"):
    episodes = []
    for id in range(3):
        cameras = {
            f"observation.images.{name}": pictures(name, id, scale)
            for name, scale in zip(NAMES, scales, strict=True)
        }
        episodes.append(EpisodeArrays("count", columns(id), cameras))
    return write_lerobot_v3(path, episodes, Layout(fps=10), Encoding(codec))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cameras")
    paths = {"v3.0": write_v3(folder / "v3")}
    paths["v2.1"] = rt.convert(paths["v3.0"], folder / "v21", "lerobot-v2.1", codec="h264").path
    paths["zarr"] = rt.convert(paths["v3.0"], folder / "buffer.zarr", "zarr").path
    paths["hdf5"] = folder / "takes.hdf5"
    with h5py.File(paths["hdf5"], "w") as file:
        for id in range(3):
            file[f"data/demo_{id}/actions"] = columns(id)["action"]
            for name in NAMES:
                file[f"data/demo_{id}/obs/{name}"] = pictures(name, id)
    records = []
    for id in range(3):
        record = {f"steps/observation/{name}": pictures(name, id) for name in NAMES}
        records.append(record | {"steps/action": columns(id)["action"]})
    paths["rlds"] = write_rlds(folder, "takes", [records])
    paths["sizes"] = write_v3(folder / "sizes", scales=(1, 2, 1))
    paths["sizes.zarr"] = rt.convert(paths["sizes"], folder / "sizes.zarr", "zarr").path
    return paths


def edited(path, folder, text, **options):
    edits = folder / "edits.yaml"
    edits.write_text(text)
    known = {"fps": 10, "action_type": "position", "gripper_dims": [6]}
    return rt.open_dataset(path, edits=edits, **known, **options)


MENDED = """
episodes:
  0: {exchange: [top, wrist]}
  1: {exchange: [Top, WRIST], shift: {top: 3, side: -2}}
"""
# By episode: its first and last row that are left, and each camera's stored one and lag.
MENDED_FEEDS = {
    0: (range(20), {"top": ("wrist", 0), "wrist": ("top", 0), "side": ("side", 0)}),
    1: (range(2, 28), {"top": ("wrist", 3), "wrist": ("top", 0), "side": ("side", -2)}),
    2: (range(25), {name: (name, 0) for name in NAMES}),
}


def mended_numbers(id, camera, frames=None):
    kept, feeds = MENDED_FEEDS[id]
    stored, late = feeds[camera]
    return [number(stored, id, frame + late) for frame in (kept if frames is None else frames)]


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("to", ["lerobot-v3", "lerobot-v2.1", "zarr"])
def test_a_dataset_and_its_copy_show_the_mended_cameras(sources, source, to, tmp_path):
    dataset = edited(sources[source], tmp_path, MENDED)
    codec = {"codec": "h264"} if to != "zarr" and source in FORMATS[2:] else {}
    copy = rt.open_dataset(rt.convert(dataset, tmp_path / "copy", to, **codec).path)
    for seen in (dataset, copy):
        for id, episode in enumerate(seen):
            assert np.array_equal(episode.actions, columns(id)["action"][MENDED_FEEDS[id][0]])
            for camera in NAMES:
                assert numbers_in(episode, camera) == mended_numbers(id, camera)


@st.composite
def entries(draw):
    pair = st.permutations(NAMES).map(lambda names: list(names[:2]))
    entry = {
        "exchange": draw(st.lists(pair, max_size=2)),
        "shift": draw(st.dictionaries(st.sampled_from(NAMES), st.integers(-4, 4))),
    }
    if draw(st.booleans()):
        start = draw(st.integers(0, 24))
        entry["cut"] = [[start, start + draw(st.integers(1, 6))]]
    if draw(st.booleans()):
        entry["speed"] = [[3, 14, draw(st.sampled_from([0.5, 1.5, 2]))]]
    return entry


@pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
@settings(max_examples=40, deadline=None, derandomize=True)
@given(entry=entries(), source=st.sampled_from(FORMATS), is_shared=st.booleans())
def test_each_row_shows_its_true_picture_and_never_another_episodes(
    sources, tmp_path_factory, entry, source, is_shared
):
    stored = dict(zip(NAMES, NAMES, strict=True))
    for one, other in entry["exchange"]:
        stored[one], stored[other] = stored[other], stored[one]
    lags = [entry["shift"].get(name, 0) for name in NAMES]
    kept = [frame for frame in range(31) if all(0 <= frame + late < 31 for late in lags)]
    for start, stop in entry.get("cut", ()):
        kept = [frame for frame in kept if not start <= frame < stop]

    content = {"episodes": {1: dict(entry)}}
    if is_shared:
        line = {key: content["episodes"][1].pop(key) for key in ("exchange", "shift")}
        content["cameras"] = {"1-2": line}
    folder = tmp_path_factory.mktemp("edits")
    dataset = edited(sources[source], folder, json.dumps(content), episodes=[1])
    pieces = list(pickle.loads(pickle.dumps(dataset)))
    assert np.concatenate([piece.timeline.frames for piece in pieces]).tolist() == kept
    assert all(dataset.declared_lengths[piece.id] in (None, len(piece)) for piece in pieces)
    for camera, late in zip(NAMES, lags, strict=True):
        seen = [value for piece in pieces for value in numbers_in(piece, camera)]
        assert seen == [number(stored[camera], 1, frame + late) for frame in kept]


@pytest.mark.parametrize("source", ["v3.0", "v2.1"])
@pytest.mark.parametrize("options", [{}, {"resample": 5}, {"resize": "128x128"}])
def test_a_copy_combines_them_with_cuts_speeds_and_rates(sources, source, options, tmp_path):
    text = MENDED.replace("shift:", "cut: [[9, 12]], speed: [[20, 26, 2]], shift:")
    dataset = edited(sources[source], tmp_path, text, episodes=[1])
    copy = rt.open_dataset(rt.convert(dataset, tmp_path / "copy", "lerobot-v3", **options).path)
    for episode in copy:
        frames = recorded_frames(episode)
        assert set(frames) <= set(range(2, 28)) - {9, 10, 11}
        for camera in NAMES:
            assert numbers_in(episode, camera) == mended_numbers(1, camera, frames)


def test_packets_are_copied_across_an_exchange_and_spliced_across_a_shift(sources, tmp_path):
    dataset = edited(sources["v3.0"], tmp_path, MENDED)
    copy = rt.open_dataset(rt.convert(dataset, tmp_path / "copy", "lerobot-v3").path)
    for id, first_copied in [(0, 0), (1, 1)]:  # every second frame is a keyframe
        written = copy.episode(id).footage("top").checksums()
        recorded = dataset.recorded.episode(id).footage("wrist").checksums()
        assert np.array_equal(written[first_copied:], recorded[[0, 6][id] :])


def test_a_shift_follows_rows_that_are_matched_by_time(tmp_path):
    root = make_dataset(tmp_path / "takes", version="v3.0", video_fps=20)
    episode = edited(root, tmp_path, "episodes: {1: {shift: {top: 3}}}").episode(1)
    assert numbers_in(episode, "top") == [1000 + 2 * row for row in range(3, 31)]


@pytest.mark.parametrize("source", ["sizes", "sizes.zarr"])
@pytest.mark.parametrize("options", [{}, {"codec": "images"}, {"flip": {"side": "both"}}])
@pytest.mark.parametrize(("episodes", "top", "wrist"), [("1", 64, 128), ("all", 128, 64)])
def test_a_camera_has_one_size_after_an_exchange(
    sources, source, options, episodes, top, wrist, tmp_path
):
    text = f"cameras: {{{episodes}: {{exchange: [top, wrist]}}}}"
    dataset = edited(sources[source], tmp_path, text, episodes=[1, 2])
    copy = rt.open_dataset(rt.convert(dataset, tmp_path / "copy", "lerobot-v3", **options).path)
    for seen in (dataset, copy):
        for camera, other, side in [("top", "wrist", top), ("wrist", "top", wrist)]:
            assert seen.features[seen.camera_key(camera)].shape == (side, side, 3)
            assert {episode.frames(camera, [0]).shape for episode in seen} == {(1, side, side, 3)}
            assert numbers_in(next(iter(seen)), camera) == [number(other, 1, i) for i in range(31)]


@pytest.mark.parametrize(("episodes", "codec"), [("0", "h264"), ("all", "mpeg4")])
def test_a_copy_states_each_cameras_true_codec_and_statistics(episodes, codec, tmp_path):
    root = make_dataset(tmp_path / "takes", (20, 20))
    for id in range(2):
        bright = [np.full((64, 64, 3), 230, np.uint8)] * 20
        write_video(root / f"videos/chunk-000/{WRIST}/episode_{id:06d}.mp4", bright, codec="mpeg4")
    features = json.loads((root / "meta/info.json").read_text())["features"]
    edit_info(root, features=features | {WRIST: features[CAMERA]})
    dataset = edited(root, tmp_path, f"cameras: {{{episodes}: {{exchange: [top, wrist]}}}}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*MPEG-4")
        copy = rt.convert(dataset, tmp_path / "copy", "lerobot-v2.1").path
    assert rt.open_dataset(copy).features[CAMERA].codec == codec
    for path in copy.glob(f"videos/*/{CAMERA}/*.mp4"):
        with av.open(str(path)) as video:
            assert video.streams.video[0].codec_context.name == codec
    stats = json.loads((copy / "meta/episodes_stats.jsonl").read_text().splitlines()[0])["stats"]
    assert np.allclose(stats[CAMERA]["mean"], 0.9, atol=0.02) and np.max(stats[WRIST]["mean"]) < 0.3
    measured = rt.compute_stats(dataset.with_options(episodes=[0]))
    assert np.allclose(measured[CAMERA]["mean"], 0.9, atol=0.02)


@pytest.mark.parametrize("source", ["v3.0", "hdf5"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_loader_and_its_pack_show_the_mended_cameras(sources, source, is_packed, tmp_path):
    dataset = edited(sources[source], tmp_path, MENDED)
    top = dataset.camera_key("top")
    run = {"datasets": [dataset], "num_workers": 0, "per_device_batch_size": 71}
    run |= {"delta_timestamps": {top: [0, 0.1]}, "image_size": None, "image_dtype": "uint8"}
    if is_packed:
        rt.pack(run, tmp_path / "pack", lossless=True)
        run["pack_path"] = tmp_path / "pack"
    batch = next(iter(rt.build_dataloader(run)))
    drawn = zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True)
    for (id, frame), window in zip(drawn, np.asarray(batch[top]), strict=True):
        kept = MENDED_FEEDS[id][0]
        frames = [frame, min(frame + 1, kept[-1])]
        assert frame in kept
        assert shown(window.transpose(0, 2, 3, 1)) == mended_numbers(id, "top", frames)


def test_a_row_whose_shifted_picture_is_missing_is_never_drawn(tmp_path):
    root = make_dataset(tmp_path / "takes", (30,))
    write_video(next(root.rglob("*.mp4")), [numbered(frame) for frame in range(20)])
    dataset = edited(root, tmp_path, "episodes: {0: {shift: {top: 4}}}", align="index")
    with pytest.warns(rt.RetimeWarning):
        plan = rt.DrawPlan.from_config({"datasets": [dataset]})
    assert len(plan.stream.anchors[0]) == 16


@pytest.mark.parametrize("source", ["v3.0", "hdf5"])
def test_only_what_an_edit_changes_gets_another_fingerprint(sources, source, tmp_path):
    recorded = rt.open_dataset(sources[source])

    def changed(text):
        dataset = edited(sources[source], tmp_path, text)
        parts = {name: Reads(cameras=(name,)) for name in NAMES}
        parts["rows"] = Reads(all_columns=True)
        return {
            (episode.id, name)
            for episode in dataset
            for name, reads in parts.items()
            if fingerprint(episode, reads) != fingerprint(recorded.episode(episode.id), reads)
        }

    assert changed("episodes: {1: {exchange: [top, wrist]}}") == {(1, "top"), (1, "wrist")}
    assert changed("episodes: {1: {shift: {top: 0}, exchange: none}}") == set()
    assert {id for id, _ in changed("episodes: {1: {shift: {top: 2}}}")} == {1}


def test_a_label_outlives_the_rows_without_a_picture_and_totals_count_them(sources, tmp_path):
    dataset = edited(sources["v3.0"], tmp_path, MENDED)
    assert dataset.episode(1)["next.reward"].ravel().tolist() == [0] * 25 + [1]
    totals = rt.open_edits(dataset.options.edits, dataset).totals()
    assert totals["frames_cut"] == {"no picture": 5} and totals["frames_after"] == 71
    assert (totals["exchanged"], totals["shifted"]) == (2, 1)


def test_a_grasp_without_a_picture_is_not_cut_in_silence(sources, tmp_path):
    with pytest.warns(rt.RetimeWarning, match="a grasp or a release.* episodes 0[.]"):
        edited(sources["v3.0"], tmp_path, "cameras: {all: {shift: {top: 10}}}")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        text = "cameras: {all: {shift: {top: 10}}}\nepisodes: {0: {cut: [[10, 20]]}}"
        edited(sources["v3.0"], tmp_path, text)


def test_the_more_particular_edit_counts(sources, tmp_path):
    text = """
    cameras:
      1-2: {shift: {TOP: 2}, exchange: [wrist, side]}
      All: {shift: {top: 1, side: 1}}
    episodes:
      2: {shift: {observation.images.top: 0, side: 0}, exchange: none}
    """
    dataset = edited(sources["v3.0"], tmp_path, text)
    firsts = [[numbers_in(episode, name)[0] for name in NAMES] for episode in dataset]
    assert firsts == [[1, 10_000, 20_001], [1002, 21_000, 11_001], [2000, 12_000, 22_000]]
    assert [len(episode) for episode in dataset] == [19, 29, 25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episodes: {1: {exchange: [top, wirst]}}", "episode 1: .*Unknown camera 'wirst'"),
        ("episodes: {1: {exchange: [top, TOP]}}", "expected two cameras"),
        ("episodes: {1: {exchange: top}}", r"as in \[top, wrist\]"),
        ("episodes: {1: {exchange: [top, wrist, side]}}", "expected two cameras"),
        ("episodes: {1: {shift: 15}}", "as in {top: 15}"),
        ("episodes: {1: {shift: {top: 0.5}}}", "whole number of frames"),
        ("episodes: {1: {shift: {top: 1, Top: 2}}}", "twice"),
        ("episodes: {1: {shift: {top: 31}}}", "episode 1: shift: .*none of its 31 frames"),
        ("episodes: {1: {shift: {top: 20, side: -20}}}", "none of its 31 frames"),
        ("episodes: {1: {shift: {top: 6}, cut: [[0, 25]]}}", "every frame is cut"),
        ("cameras: {all: {shift: {top: 22}}}", "episode 0: shift: .*none of its 20 frames"),
        ("cameras: {shift: {top: 2}}", "expected episodes or `all` first"),
        ("cameras: {1-7: {shift: {top: 2}}}", "cameras: 1-7: .*has no episode"),
        ("cameras: {all: {cut: [0, 5]}}", "Unknown key 'cut'"),
        ("cameras: {all: {shift: {front: 2}}}", "cameras: all: .*Unknown camera"),
    ],
)
def test_a_mistake_is_named(sources, text, message, tmp_path):
    with pytest.raises(UsageError, match=f"edits.yaml.*{message}"):
        edited(sources["v3.0"], tmp_path, text)


def test_depth_is_not_exchanged_with_colour(tmp_path):
    path = tmp_path / "takes.hdf5"
    with h5py.File(path, "w") as file:
        file["data/demo_0/actions"] = columns(0)["action"]
        file["data/demo_0/obs/top"] = pictures("top", 0)
        file["data/demo_0/obs/top_depth"] = np.ones((20, 64, 64, 1), np.float32)
    with pytest.raises(UsageError, match="only one is depth"):
        edited(path, tmp_path, "episodes: {0: {exchange: [top, top_depth]}}")


@pytest.mark.parametrize("name", ["edits.yaml", "edits.json"])
def test_they_survive_curating_again(name, tmp_path):
    root = make_dataset(tmp_path / "takes")
    path = tmp_path / name
    content = {"cameras": {"all": {"shift": {"top": 1}}}, "episodes": {1: {"shift": {"top": -3}}}}
    path.write_text(json.dumps(content))
    for _ in range(2):
        rt.curate(rt.open_dataset(root, cameras=[]), strength=0).save(path)
    assert not any(edit.reviewed for edit in rt.open_edits(path).values())
    dataset = rt.open_dataset(root, edits=path)
    assert [numbers_in(episode, "top")[0] for episode in dataset] == [1, 1000, 2001]
    assert [len(episode) for episode in dataset] == [19, 28, 24]


def test_a_line_is_not_carried_over_to_other_recordings(tmp_path):
    def curate(name, lengths):
        root = make_dataset(tmp_path / name, lengths)
        rt.curate(rt.open_dataset(root, cameras=[]), strength=0).save(path)

    path = tmp_path / "edits.yaml"
    path.write_text("cameras: {0-1: {shift: {top: 1}}}")
    curate("before", LENGTHS)
    curate("one_replaced", (20, 30, 25))
    edits = rt.open_edits(path)
    assert [bool(edit.camera_edit) for edit in edits.values()] == [True, False, False]
    assert [(edit.id, edit.shift) for edit in edits.gone] == [(1, {"top": 1})]

    path.write_text("cameras: {all: {shift: {top: 1}}}")
    curate("again", LENGTHS)
    with pytest.raises(rt.RetimeError, match="made for other data"):
        curate("all_replaced", (21, 30, 24))


@pytest.mark.parametrize("ids", [[1], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize(
    "text", ["episodes: {}", "cameras: {all: {shift: {top: -1}, exchange: [top, side]}}", MENDED]
)
def test_a_remedy_does_what_it_says_on_top_of_any_list(sources, ids, text, tmp_path):
    path = edited(sources["v3.0"], tmp_path, text).options.edits
    recorded = rt.open_dataset(sources["v3.0"])
    before = with_camera_edits(recorded, rt.open_edits(path))

    def followed(remedy):
        edits = rt.open_edits(path)
        for id in ids:
            proposed = proposed_edit(remedy, id)
            edits.put(Edit(id, exchange=proposed.exchange, shift=proposed.shift))
        return with_camera_edits(recorded, edits)

    shifted = followed(shift_remedy(before, ids, CAMERA, 2))
    exchanged = followed(exchange_remedy(before, ids, "side", "top"))
    for id in ids:
        was = {name: numbers_in(before.episode(id), name) for name in NAMES}
        assert numbers_in(shifted.episode(id), "top")[5] == was["top"][7]
        assert numbers_in(shifted.episode(id), "side") == was["side"]
        assert numbers_in(exchanged.episode(id), "top")[5] // 1000 == was["side"][5] // 1000


@pytest.mark.parametrize("named", [["all"], ["0-2"], ["0", "1-2"], ["all", "1"], ["0-2", "2"]])
def test_a_line_typed_as_advised_outranks_the_lists_other_lines(sources, named):
    recorded = rt.open_dataset(sources["v3.0"])
    lines = {episodes: {"shift": {"top": -1}} for episodes in named}
    remedy = shift_remedy(with_camera_edits(recorded, {"cameras": lines}), [0, 1, 2], CAMERA, 3)

    ((episodes, keys),) = yaml.safe_load(remedy.split("`")[-2]).items()
    lines.pop(episodes, None)
    mended = with_camera_edits(recorded, {"cameras": lines | {episodes: keys}})
    first_pictures = [numbers_in(episode, "top")[0] for episode in mended]
    assert first_pictures == [number("top", id, 2) for id in range(3)]


def test_whole_recordings_hold_their_last_picture(sources, tmp_path):
    text = "episodes: {1: {shift: {top: 3}, cut: [[0, 9]], drop: true}}"
    dataset = edited(sources["v3.0"], tmp_path, text)
    episode = with_camera_edits(dataset, rt.open_edits(dataset.options.edits)).episode(1)
    assert numbers_in(episode, "top") == [*range(1003, 1031), 1030, 1030, 1030]
    assert episode.footage("top").has_picture(range(31)).tolist() == [True] * 28 + [False] * 3


@pytest.mark.parametrize("name", ["edits.yaml", "edits.json"])
def test_a_flags_details_and_the_notes_are_stored(name, tmp_path):
    box = np.array([0.1, 0.25, 1 / 3, 1])
    seen = Flag("odd", 4, 5, 2, kind="outcome", camera=CAMERA, frame=np.int64(0), box=box)
    jump = Flag("a jump", 1, 3, value="action[2]", remedy="Give it `drop`.")
    edits = rt.EditList([Edit(3, flags=[seen, jump, Flag("plain")])])
    edits.notes = ["No pictures were judged: 'no', really.", "yes"]
    edits.save(tmp_path / name)
    back = pickle.loads(pickle.dumps(rt.open_edits(tmp_path / name)))
    assert back.notes == edits.notes
    assert [vars(flag) for flag in back[3].flags] == [vars(flag) for flag in edits[3].flags]
    assert (back[3].flags[0].frame, back[3].flags[0].box) == (0, (0.1, 0.25, 0.333, 1))


def test_trainers_that_cannot_follow_say_so(sources, tmp_path):
    dataset = edited(sources["v3.0"], tmp_path, "cameras: {all: {shift: {top: 1}}}")
    with pytest.raises(UsageError, match=r"exchanged or shifted.*retime convert"):
        OpenPiSampler({"datasets": [dataset]}, batch_size=4)

    dataset = edited(sources["sizes"], tmp_path, "cameras: {all: {exchange: [top, wrist]}}")
    with pytest.raises(UsageError, match=r"sizes.*retime convert"):
        require_true_cameras(dataset, uses_imagenet_stats=True)

    droid = edited(example_droid(), tmp_path, "cameras: {0-1: {shift: {wrist_image_left: 1}}}")
    with pytest.warns(rt.RetimeWarning, match="episodes 0, 1 are lost"):
        assert ranges_of(droid) == ranges_of(droid.recorded)
