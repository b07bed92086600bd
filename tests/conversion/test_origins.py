"""Where a copy's rows came from, and the files that it carries, also in copies of copies."""

import json
import os
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
import yaml
from builders import (
    CAMERA,
    PACKED_VIDEO,
    edit_info,
    make_dataset,
    numbered,
    played,
    recorded_frames,
    shown,
    snapshot,
    write_video,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.provenance import frames_text, parse_frames
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3

FORMATS = ["lerobot-v3", "lerobot-v2.1", "zarr"]
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def written(path, text):
    path.write_text(text)
    return path


def edit_list(path, episodes):
    return written(path, json.dumps({"episodes": episodes}))


def recordings(root, owner=0, count=3, length=60):
    """A moving arm, with a column that gives the owner, the episode and the frame of each row."""
    episodes = []
    for episode in range(count):
        frames = np.arange(length)
        action = np.sin(frames[:, None] / 9 + [episode, 2 * episode + 1]).astype("f4")
        label = np.column_stack([np.full(length, owner), np.full(length, episode), frames])
        columns = {"action": action, "observation.state": action, "label": label}
        episodes.append(EpisodeArrays("wave", columns))
    return write_lerobot_v3(root, episodes, Layout(fps=20))


def opened(path, **options):
    return rt.open_dataset(path, action_type="position", gripper_dims=[], **options)


@given(st.lists(st.integers(0, 40), min_size=1).map(sorted))
def test_frames_survive_their_text(frames):
    assert parse_frames(frames_text(frames), len(frames)) == frames
    assert parse_frames(frames_text(frames), len(frames) + 1) is None


STEPS = st.tuples(
    st.sampled_from(FORMATS), st.sampled_from(["plain", "cut", "drop", "speed", "rate", "merge"])
)


@settings(max_examples=15)
@given(st.lists(STEPS, min_size=2, max_size=3))
def test_each_row_names_its_first_recording(steps):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = recordings(folder / "owner0", count=4)
        for number, (to, change) in enumerate(steps, 1):
            parent = rt.open_dataset(source)
            third = len(parent.episode(1)) // 3
            entry = {
                "cut": {"cut": [[third, 2 * third, f"step {number}"]]},
                "drop": {"drop": f"step {number}"},
                "speed": {"speed": [[0, 2 * third, 2, f"step {number}"]]},
            }.get(change)
            edits = edit_list(folder / f"{number}.json", {1: entry}) if entry else None
            sources = [opened(source, edits=edits)]
            rate = parent.fps / 2 if change == "rate" else parent.fps
            if change == "merge":
                sources.append(opened(recordings(folder / f"owner{number}", number, count=1)))
            target = folder / f"copy{number}"
            source = rt.convert(sources, target, to, resample=rate, pool_anyway=True).path

        for episode in rt.open_dataset(source):
            about = episode.metadata
            owner, id, frames = episode["label"].T
            assert {(about["source_dataset"], about["source_episode"])} == {
                (f"owner{one}", other) for one, other in zip(owner, id, strict=True)
            }
            whole = f"0:{len(episode)}"
            assert parse_frames(about.get("source_frames", whole), len(episode)) == frames.tolist()
            if "parent_dataset" in about:
                rows = parse_frames(about.get("parent_frames", whole), len(episode))
                assert about["parent_dataset"] == parent.name
                labels = parent.episode(about["parent_episode"])["label"][rows]
                assert np.array_equal(labels, episode["label"])


def test_the_pictures_are_those_of_the_named_frames(tmp_path):
    source = make_dataset(tmp_path / "first", (20, 40))
    edits = edit_list(tmp_path / "a.json", {0: {"drop": "bad"}, 1: {"cut": [[0, 5], [15, 22]]}})
    clean = rt.convert(source, tmp_path / "clean", "lerobot-v3", edits=edits).path
    edits = edit_list(tmp_path / "b.json", {1: {"cut": [[0, 3]]}})
    _, piece = rt.open_dataset(rt.convert(clean, tmp_path / "again", "zarr", edits=edits).path)
    assert piece.metadata["source_episode"] == 1 and recorded_frames(piece) == list(range(25, 40))
    assert shown(piece.frames(CAMERA, range(15))) == list(range(1025, 1040))


@pytest.mark.parametrize("frames", ["0:7", "0:999999999", "all", "0:60:0"])
def test_the_trail_ends_at_a_copy_whose_frames_do_not_fit(tmp_path, frames):
    clean = rt.convert(recordings(tmp_path / "first", count=1), tmp_path / "clean", "lerobot-v2.1")
    table = clean.path / "meta/episodes.jsonl"
    table.write_text(json.dumps(json.loads(table.read_text()) | {"source_frames": frames}))
    (episode,) = rt.open_dataset(rt.convert(clean.path, tmp_path / "again", "zarr").path)
    assert episode.metadata["source_dataset"] == "clean"
    assert episode.metadata["source_frames"] == "0:60"


def takes_in(episodes):
    return {tuple(episode["label"][0, :2]) for episode in episodes}


def test_pieces_and_duplicates_stay_on_one_side_in_copies_of_copies(tmp_path):
    """Two folders called cubes, of which the first is copied twice, and all are cut twice."""
    copies = []
    for number, (owner, cut) in enumerate([(0, [25, 35]), (0, [10, 20]), (1, [25, 35])]):
        first = tmp_path / f"lab{owner}/cubes"
        if not first.exists():
            recordings(first, owner, count=5)
        edits = edit_list(tmp_path / f"{number}.json", {id: {"cut": [cut]} for id in range(5)})
        copies.append(rt.convert(first, tmp_path / f"copy{number}", "zarr", edits=edits).path)
    merged = rt.convert(copies, tmp_path / "merged", "lerobot-v3").path
    edits = edit_list(tmp_path / "more.json", {id: {"cut": [[3, 8, "more"]]} for id in range(30)})
    again = rt.convert(merged, tmp_path / "again", "lerobot-v2.1", edits=edits).path

    held_out_takes = {(0, 0), (0, 2), (1, 0), (1, 2)}  # the owners' actions are the same
    for number, source in enumerate([copies, again]):
        split = rt.convert(source, tmp_path / f"split{number}", "zarr", validation_fraction=0.3)
        training, validation = (
            rt.open_dataset(split.path, split=name) for name in ("train", "val")
        )
        assert takes_in(validation) == held_out_takes
        assert not takes_in(training) & takes_in(validation)

    plan = rt.DrawPlan.from_config({"datasets": [again], "validation_fraction": 0.3})
    held_out = set(plan.validation_episodes["again"])
    episodes = list(rt.open_dataset(again))
    validation = takes_in(episode for episode in episodes if episode.id in held_out)
    training = takes_in(episode for episode in episodes if episode.id not in held_out)
    assert validation == held_out_takes and not training & validation


CARD = """\ufeff---\r
license: cc-by-4.0\r
configs: [{config_name: default, data_files: rows/*.csv}]\r
dataset_info: {splits: [{name: train, num_examples: 180}]}\r
---\r
Recorded by Zoë.\r
```json\r
{"total_episodes": 3, "total_frames": 180}\r
```\r
```bibtex\r
@misc{cubes}\r
```\r
"""


def front_matter(root):
    return yaml.safe_load((root / "README.md").read_text().split("---\n")[1])


@pytest.mark.parametrize("to", FORMATS)
def test_a_copy_of_a_copy_carries_the_whole_chain(tmp_path, to, recwarn):
    cubes = recordings(tmp_path / "cubes")
    written(cubes / "Readme.md", CARD)
    (cubes / "LICENCE.txt").write_bytes(b"\xa9 Zo\xeb")
    first = written(tmp_path / "monday.yml", "episodes:\n  0: {drop: it fell}  # seen twice\n")
    second = edit_list(tmp_path / "tuesday.json", {0: {"task": "pour"}})
    clean = rt.convert(cubes, tmp_path / "clean", to, edits=first).path
    again = rt.convert(clean, tmp_path / "again", to, edits=second).path
    assert not [warning for warning in recwarn if "Not converted" in str(warning.message)]

    assert (again / "LICENCE.txt").read_bytes() == b"\xa9 Zo\xeb"
    assert (again / "retime_sources/clean/edits.json").read_bytes() == second.read_bytes()
    of_cubes = again / "retime_sources/clean/retime_sources/cubes"
    assert (of_cubes / "edits.yaml").read_bytes() == first.read_bytes()
    assert rt.open_dataset(cubes, edits=of_cubes / "edits.yaml").episode_ids == [1, 2]
    readme = (again / "README.md").read_text()
    assert "Recorded by Zoë." in readme and "@misc{cubes}" in readme and "180" not in readme
    configs = [{"config_name": "default", "data_files": "data/*/*.parquet"}]
    stated = {"license": "cc-by-4.0"} | ({} if to == "zarr" else {"configs": configs})
    assert front_matter(again) == stated
    assert rt.check(again, vision=False).ok


def test_a_merge_claims_no_licence_that_one_source_lacks(tmp_path):
    one, other = recordings(tmp_path / "one"), recordings(tmp_path / "other", owner=1)
    written(one / "README.md", CARD)
    written(one / "LICENSE", "CC BY")
    (other / "README").write_bytes("For our lab only.".encode("utf-16"))
    sources = [rt.open_dataset(one), rt.open_dataset(other, name="../lab/other")]
    merged = rt.convert(sources, tmp_path / "merged", "lerobot-v3").path
    assert "license" not in front_matter(merged) and not (merged / "LICENSE").exists()
    assert (merged / "retime_sources/one/LICENSE").read_text() == "CC BY"
    assert (merged / "retime_sources/%2E.%2Flab%2Fother/README").exists()
    readme = (merged / "README.md").read_text()
    assert "`cc-by-4.0`" in readme and "For our lab only." in readme


def test_no_local_path_is_carried(tmp_path):
    cubes = recordings(tmp_path / "ada lovelace/cubes")
    path = tmp_path / "ada lovelace/edits.yaml"
    written(cubes / "README.md", rf"root={cubes}, then C:\Users\ada\x. The topic is /arm/joints.")
    written(
        path, f"# retime review --edits {path}\nepisodes:\n  0: {{drop: {cubes}/a.mp4 broke}}\n"
    )
    with path.open("a") as file:
        file.write("  1: {drop: /mnt/ada/old/cubes/b.mp4 broke; see /home/ada/log}\n")
    clean = rt.convert(cubes, tmp_path / "clean", "lerobot-v3", edits=path).path
    for name, content in snapshot(clean).items():
        if name.parts[0] in ("README.md", "retime_sources"):
            assert b"ada" not in content and str(tmp_path).encode() not in content, name
    assert "The topic is /arm/joints." in (clean / "README.md").read_text()
    carried = rt.open_edits(clean / "retime_sources/cubes/edits.yaml")
    assert carried[0].drop == "cubes/a.mp4 broke"


def test_links_are_followed_only_inside_the_source(tmp_path):
    repository = tmp_path / "datasets--me--cubes"
    cubes = recordings(repository / "snapshots/5f3a")
    (repository / "blobs").mkdir()
    (tmp_path / "private").mkdir()
    written(repository / "blobs/9c", "From the Hub.")
    written(cubes / "terms.txt", "MIT")
    written(tmp_path / "private/key", "secret")
    (cubes / "README.md").symlink_to("../../blobs/9c")
    (cubes / "LICENSE").symlink_to("terms.txt")
    (cubes / "NOTICE").symlink_to(tmp_path / "private/key")
    (cubes / "COPYING").symlink_to("COPYING")
    for name in ("LICENSES", "retime_sources"):
        (cubes / name).symlink_to(tmp_path / "private")
    os.mkfifo(cubes / "CITATION.cff")
    with pytest.warns(rt.RetimeWarning, match="Not converted: .*NOTICE"):
        clean = rt.convert(cubes, tmp_path / "clean", "lerobot-v3").path
    assert not any(b"secret" in content for content in snapshot(clean).values())
    assert (clean / "LICENSE").read_text() == "MIT"
    assert "From the Hub." in (clean / "README.md").read_text()


def features_of(root):
    return json.loads((root / "meta/info.json").read_text())["features"]


@pytest.mark.parametrize("name", ["cr5_v30", "cr5_v21"])
def test_a_real_copy_has_the_features_of_its_siblings(real, tmp_path, name):
    edits = edit_list(tmp_path / "edits.json", {0: {"cut": [[0, 31]], "task": "wave"}})
    source = rt.open_dataset(real / name, episodes=[0], edits=edits)
    clean = rt.convert(source, tmp_path / "clean", "lerobot-v3").path
    again = rt.convert(clean, tmp_path / "again", "lerobot-v3").path
    for root in (clean, again):
        assert features_of(root) == features_of(real / "cr5_v30")
        times = rt.open_dataset(root).episode(0)["recorded_timestamp"]
        assert np.array_equal(times, source.episode(0).recorded["timestamp"][31:])
    assert not rt.check(again, vision=False).findings


def test_a_copy_repeats_an_entry_only_where_it_is_true(tmp_path):
    source = make_dataset(tmp_path / "first", (12,), "v3.0")
    camera = {"dtype": "video", "shape": [3, 64, 64], "names": ["channel", "height", "width"]}
    camera["video_info"] = {"video.codec": "h264", "video.fps": 10, "has_audio": True}
    action = {"dtype": "float32", "shape": [7], "names": {"motors": list("abcdefg")}, "fps": 10}
    state = {"dtype": "float64", "shape": [7], "names": ["state"]}
    edit_info(source, features={"action": action, "observation.state": state, CAMERA: camera})
    copy = rt.convert(opened(source), tmp_path / "copy", "lerobot-v3", resample=5, codec="av1")
    features = features_of(copy.path)
    assert features["action"] == action | {"fps": 5}
    info = {"video.codec": "av1", "video.fps": 5, "has_audio": False}
    assert features[CAMERA] == camera | {"video_info": info}
    assert features["observation.state"]["dtype"] == "float32"


def test_encoded_video_has_the_lead_and_the_ticks_of_its_source(tmp_path):
    source = make_dataset(tmp_path / "first", (20,), "v3.0")
    frames = [numbered(frame) for frame in range(20)]
    write_video(source / PACKED_VIDEO, frames, codec="h264-b-frames", video_track_timescale="90000")
    copy = rt.convert(source, tmp_path / "copy", "lerobot-v3", crf=25).path
    for root in (source, copy):
        with av.open(str(root / PACKED_VIDEO)) as video:
            first = next(video.demux())
            assert (first.pts - first.dts, first.time_base.denominator) == (18_000, 90_000)
    assert played(copy) == list(range(20))


def test_a_copy_opens_with_damaged_recorded_times(tmp_path):
    source = make_dataset(
        tmp_path / "first", (9,), camera=None, timestamps=lambda n: np.r_[:n] / 9.9
    )
    clean = rt.convert(source, tmp_path / "clean", "lerobot-v3").path
    (clean / "meta/recorded_timestamps.parquet").write_bytes(b"PAR1")
    with pytest.warns(rt.RetimeWarning, match="Not converted: .*recorded_timestamps"):
        assert rt.convert(clean, tmp_path / "again", "zarr").frames == 9
