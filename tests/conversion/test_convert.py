"""Conversion: what survives, which frames land where, and what shards and faults change."""

import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from builders import (
    CAMERA,
    CODECS,
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    played,
    set_value,
    shown,
    snapshot,
    video_file,
    writable_copy,
    write_lines,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.job import ConvertJob
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.parameters import ConvertParameters
from retime_nb.conversion.parts import Part, common_schema
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.conversion.video import Encoding
from retime_nb.conversion.writer import Writer
from retime_nb.demo.other_formats import example_droid, write_rlds
from retime_nb.files.registry import WRITERS
from retime_nb.formats.locating import UNFINISHED
from retime_nb.formats.tfrecord import RecordFile
from retime_nb.shards.assignment import Shard
from retime_nb.shards.job import records_of

FORMATS = ["lerobot-v3", "lerobot-v2.1", "zarr"]
POSITIONAL = {"frame_index", "episode_index", "index", "task_index", "timestamp"}
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def sources_of(path):
    return [episode.metadata["source_episode"] for episode in rt.open_dataset(path)]


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(
    "name",
    [
        "cr5_v30",
        "gr1_v20",
        "franka_tables_v21",
        "so101_broken_v30",
        "bridge_rlds",
        "pusht_small.zarr",
        "robosuite_hdf5/wipe.hdf5",
    ],
)
def test_real_data_survives(real, tmp_path, name, to):
    fps = None if (real / name / "meta/info.json").exists() else 10
    source = rt.open_dataset(real / name, fps=fps)
    count = 2 if source.cameras else None
    done = rt.convert(source, tmp_path / "out", to, num_episodes=count, keep_keys=True)
    copy = rt.open_dataset(done.path)
    assert sources_of(done.path) == source.episode_ids[: len(copy)] and copy.fps == source.fps
    for new, old in zip(copy, source, strict=False):
        assert copy.reader.tasks(new.id) == source.reader.tasks(old.id)
        for key, value in old.metadata.items():
            assert new.metadata[key] in (value, json.dumps(value))
        for key in set(source.reader.keys(old.id)) - POSITIONAL - set(source.cameras):
            assert new[key].dtype == old[key].dtype
            assert new[key].ravel().tolist() == old[key].ravel().tolist()
        for camera in source.cameras:
            rows = [0, len(old) // 2, len(old) - 1]
            error = np.abs(new.frames(camera, rows).astype(int) - old.frames(camera, rows)).mean()
            assert error == 0 if to == "zarr" or old.video_span(camera) else error < 8
    if to != "zarr":
        stored, true = (
            json.loads((done.path / "meta/stats.json").read_text()),
            rt.compute_stats(copy),
        )
        for key in stored:
            for statistic, values in true[key].items():
                assert np.allclose(stored[key][statistic], values, rtol=1e-9, atol=1e-12)
        kinds = {finding.kind for finding in rt.check(copy).findings}
        assert kinds <= {
            "idle",
            "constant",
            "black_camera",
            "no_action",
            "pickles",
            "gripper_units",
            "narrow_quantiles",
        }


def test_cr5_goes_on_the_grid_and_keeps_its_clock(real, tmp_path):
    source = rt.open_dataset(real / "cr5_v21", episodes=[2])
    once = rt.convert(source, tmp_path / "once", "lerobot-v3").path
    twice = rt.convert(once, tmp_path / "twice", "lerobot-v2.1").path
    for path in (once, twice):
        episode = rt.open_dataset(path).episode(0)
        assert np.array_equal(episode["timestamp"], (np.arange(len(episode)) / 10).astype("f4"))
        assert np.array_equal(episode["recorded_timestamp"], source.episode(2)["timestamp"])
        assert "recorded_timestamp_2" not in episode.dataset.features


def test_annotations_still_point_at_their_tasks(real, tmp_path):
    source = rt.open_dataset(real / "gr1_v20", episodes=[3], cameras=[])
    root = rt.convert(source, tmp_path / "out", "lerobot-v2.1").path
    tasks = [
        json.loads(line)["task"] for line in (root / "meta/tasks.jsonl").read_text().splitlines()
    ]
    episode = rt.open_dataset(root, action_keys="action.left_arm").episode(0)
    assert tasks[episode["annotation.human.validity"][0]] == "valid"
    assert tasks[episode["annotation.human.action.task_description"][0]] == source.episode(3).task
    assert episode.actions.shape[1] == 7


def test_a_false_rate_is_asked_about(retime, tmp_path):
    root = make_dataset(tmp_path / "slow", timestamps=lambda rows: np.arange(rows) / 9.4)
    result = retime("convert", root, tmp_path / "out", "--to", "lerobot-v3")
    assert result.status == 2 and "--fps 9.4" in result.err and not (tmp_path / "out").exists()
    assert retime("convert", root, tmp_path / "out", "--to", "lerobot-v3", "--fps", 9.4).status == 0
    episode = rt.open_dataset(tmp_path / "out", align="time").episode(2)
    assert shown(episode[CAMERA]) == list(range(2000, 2025))
    assert np.allclose(episode.footage(CAMERA).index.times, np.arange(25) / 9.4, atol=1e-5)


@pytest.mark.parametrize("to", FORMATS[:2])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("codec", CODECS)
def test_no_frame_is_lost_or_leaks_in(tmp_path, codec, version, to):
    lengths = (24, 16, 1, 19, 20)
    root = make_dataset(tmp_path / "in", lengths, version, codec=codec)
    done = rt.convert(rt.open_dataset(root, exclude_episodes=[3]), tmp_path / "out", to)
    expected = [[1000 * id + row for row in range(lengths[id])] for id in (0, 1, 2, 4)]
    assert played(done.path) == [number for numbers in expected for number in numbers]
    assert [shown(e[CAMERA]) for e in rt.open_dataset(done.path, align="time")] == expected
    if version == "v2.1":
        assert done.cameras == {"copied": 4}
    elif codec != "av1":
        assert done.cameras["encoded"]
    else:
        assert done.cameras == {"copied": 4}  # all four begin on even frames


@pytest.mark.parametrize("video_fps", [5, 30])
def test_a_video_at_another_rate_gets_a_frame_per_row(tmp_path, video_fps):
    source = rt.open_dataset(make_dataset(tmp_path / "in", (20, 10), video_fps=video_fps))
    root = rt.convert(source, tmp_path / "out", "lerobot-v3").path
    assert played(root) == [number for episode in source for number in shown(episode[CAMERA])]


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc", "mpeg4"])
def test_codec_quality_and_gop(demo, tmp_path, codec):
    source, sizes = rt.open_dataset(demo, episodes=[0, 1], cameras=["top"]), []
    for crf in (10, 45):
        root = rt.convert(
            source, tmp_path / str(crf), "lerobot-v3", codec=codec, crf=crf, gop=7
        ).path
        (path,) = root.rglob("*.mp4")
        with av.open(str(path)) as container:
            keys = [number for number, packet in enumerate(container.demux()) if packet.is_keyframe]
        sizes.append(path.stat().st_size)
        assert np.diff(keys).max() == 7 and rt.check(root).ok
        assert rt.open_dataset(root).features["observation.images.top"].codec == codec
    assert sizes[0] > sizes[1]


def test_images_stay_exact_where_asked_or_where_no_codec_fits(tmp_path):
    odd = np.random.default_rng(0).integers(0, 255, (3, 33, 65, 3), np.uint8)
    episode = {"steps/action": np.eye(3), "steps/image": odd}
    small = write_rlds(tmp_path, "odd", [[episode]])
    for path, options in [(small, {}), (example_droid(), {"codec": "images", "num_episodes": 1})]:
        source = rt.open_dataset(path, fps=5)
        target = tmp_path / f"{source.name}_out"
        done = rt.convert(source, target, "lerobot-v3", keep_keys=True, **options)
        camera = source.cameras[0]
        assert set(done.cameras) == {"images"}
        assert np.array_equal(
            rt.open_dataset(done.path).episode(0)[camera], source.episode(0)[camera]
        )


def test_a_video_that_no_encoder_takes_becomes_images(retime_command, tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (6, 32, 48, 3), np.uint8)
    recording = EpisodeArrays("wave", {"action": np.eye(6)}, {"top": frames})
    root = write_lerobot_v3(tmp_path / "in", [recording], Layout(10), Encoding("h264"))
    command = [*retime_command, "convert", root, tmp_path / "out", "--to", "lerobot-v3", "--gop=5"]
    # In a process of its own, so that waiting for a decoder that it holds fails instead of hanging.
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "stored as images" in done.stderr
    old, new = (rt.open_dataset(path).episode(0)["top"] for path in (root, tmp_path / "out"))
    assert np.array_equal(new, old)


@pytest.mark.parametrize("to", FORMATS)
def test_tasks_that_change_and_values_that_are_not_finite(tmp_path, to):
    root = make_dataset(tmp_path / "in", (4, 3), camera=None)
    texts = ['say "hi"\n', "größer {x}"]
    write_lines(
        root / "meta/tasks.jsonl", [{"task_index": 5 * n, "task": t} for n, t in enumerate(texts)]
    )
    edit_columns(data_file(root, 0), task_index=lambda _: [5, 5, 0, 5])
    set_value(data_file(root, 1), "action", 1, float("nan"))
    copy = rt.open_dataset(rt.convert(root, tmp_path / "out", to).path)
    assert copy.reader.tasks(0) == [texts[n] for n in (1, 1, 0, 1)]
    assert np.isnan(copy.episode(1).actions[1, 0])
    if to != "zarr":
        stats = json.loads((copy.path / "meta/stats.json").read_text(), parse_constant=pytest.fail)
        assert (stats["action"]["count"], stats["observation.state"]["count"]) == ([6], [7])


def test_many_episodes_fill_several_files(tmp_path):
    episodes = [{"steps/action": np.full((2, 1), n, np.float32)} for n in range(1003)]
    source = rt.open_dataset(write_rlds(tmp_path, "many", [episodes]), fps=10)
    root = rt.convert(source, tmp_path / "out", "lerobot-v3").path
    assert len(list((root / "data").rglob("*.parquet"))) == 2
    assert [episode.actions[0, 0] for episode in rt.open_dataset(root)] == list(range(1003))


def test_the_droid_buffer(tmp_path, monkeypatch):
    reads, read = Counter(), RecordFile.read
    monkeypatch.setattr(RecordFile, "read", lambda f, n: reads.update([(f.path, n)]) or read(f, n))
    root = rt.convert(
        example_droid(), tmp_path / "out", "zarr", preset="droid", success_only=True
    ).path
    assert list(reads.values()) == [1] * 8
    buffer, source = zarr.open_group(str(root), mode="r"), rt.open_dataset(example_droid())
    cameras = [key.replace("observation", "obs") for key in source.cameras]
    assert sorted(buffer["data"]) == sorted(
        ["action", "obs.cartesian_position", "obs.gripper_position", *cameras]
    )
    kept = [source.episode(id) for id in (0, 1, 3, 4, 6, 7)]
    assert buffer["meta/episode_ends"][:].tolist() == np.cumsum([len(e) for e in kept]).tolist()
    velocity, gripper = (
        np.concatenate([e[f"action_dict.{key}"] for e in kept])
        for key in ("cartesian_velocity", "gripper_position")
    )
    action = np.hstack([velocity[:, :3], rt.euler_to_rotation_6d(velocity[:, 3:]), gripper])
    assert np.array_equal(buffer["data/action"][:], action.astype("f4"))
    assert buffer["data/action"].dtype == buffer["data/obs.gripper_position"].dtype == "float32"
    wrist = np.concatenate([episode["observation.wrist_image_left"] for episode in kept])
    assert np.array_equal(buffer["data/obs.wrist_image_left"][:], wrist)
    header = json.loads((root / "data/obs.wrist_image_left/.zarray").read_text())
    assert header["chunks"] == [1, 96, 128, 3]
    assert header["compressor"].items() >= {"cname": "lz4", "clevel": 5, "shuffle": 0}.items()


def test_the_openpi_preset(tmp_path):
    root = rt.convert(
        example_droid(), tmp_path, "lerobot-v2.1", preset="droid-openpi", num_episodes=1
    ).path
    copy, source = rt.open_dataset(root), rt.open_dataset(example_droid()).episode(0)
    cameras = {f"{name}_left" for name in ("exterior_image_1", "exterior_image_2", "wrist_image")}
    assert (
        set(copy.features) - POSITIONAL
        == {"joint_position", "gripper_position", "actions"} | cameras
    )
    expected = source.joined(["action_dict.joint_velocity", "action_dict.gripper_position"])
    assert copy.fps == 15 and np.array_equal(copy.episode(0).actions, expected.astype("f4"))
    assert pq.read_table(data_file(root, 0))["actions"].type.list_size == 8


def test_a_key_mapping(retime, demo, tmp_path):
    flags = ["--rename", "action=observation.state", "--rename", "observation.state=command"]
    flags += ["--concat", "action=action[6:],observation.state[:2]", "--drop", "*.images.*"]
    assert retime("convert", demo, tmp_path, "--to", "lerobot-v3", *flags).status == 0
    old, new = rt.open_dataset(demo).episode(1), rt.open_dataset(tmp_path).episode(1)
    assert np.array_equal(new["observation.state"], old.actions) and not new.dataset.cameras
    assert np.array_equal(new.actions, np.hstack([old.actions[:, 6:], new["command"][:, :2]]))
    names = old.dataset.features["action"].names
    assert new.dataset.features["action"].names == (names[6], *names[:2])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--filter-key a --except-key a", "different texts"),
        ("--filter-key a", "recording_folderpath"),
        ("--rename acton=a", "Did you mean 'action'"),
        ("--rename action=../a", "cannot name a folder"),
        ("--rename action", "OLD=NEW"),
        ("--drop nothing*", "Unknown key"),
        ("--concat a=action[3:9]", "out of range"),
        ("--preset droid", "Unknown key"),
        ("--preset android", "Unknown preset"),
        ("--to zar", "Did you mean 'zarr'"),
        ("--num-episodes 0", "num_episodes"),
        ("--crf 20", "for video"),
        ("--partition gpu", "--launcher slurm"),
        ("--shard-index 2 --shard-count 2", "--shard-index"),
    ],
)
def test_a_wrong_call_does_not_spoil_the_target(retime, demo, tmp_path, flags, words):
    command = ["convert", demo, tmp_path / "out", "--to", "zarr"]
    result = retime(*command, *flags.split())
    assert result.status == 2 and words in result.err
    assert retime(*command, "--drop", "*images*").status == 0


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("--filter-key lab_b --num-episodes 2", [1, 3]),
        ("--except-key lab_b --success-only", [0, 4, 6]),
        ("--require-task --success-only --num-episodes 9", [0, 1, 4, 6]),
    ],
)
def test_filters_apply_before_the_count(retime, tmp_path, flags, ids):
    result = retime("convert", example_droid(), tmp_path, "--to", "zarr", *flags.split())
    assert result.status == 0 and sources_of(tmp_path) == ids
    assert ("fewer than" in result.err) == ("9" in flags)


def test_no_match_is_an_error(retime, tmp_path):
    result = retime("convert", example_droid(), tmp_path, "--to", "zarr", "--filter-key", "LAB")
    assert result.status == 1 and "8 did not match" in result.err and not snapshot(tmp_path)


@settings(max_examples=30)
@given(data=st.data(), kinds=st.lists(st.sampled_from("ssfb"), min_size=1, max_size=9))
def test_any_shards_in_any_order_choose_the_same_episodes(data, kinds):
    def episode(number, kind):
        path = np.array(["failure" if kind == "f" else "success"])
        rows = {"steps/a": np.full(2, number), "steps/b": np.zeros(3 if kind == "b" else 2)}
        return rows | {"episode_metadata/file_path": path}

    count, enough, skip = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 5), st.booleans()))
    good = [number for number, kind in enumerate(kinds) if kind == "s"][:enough]
    reached = kinds[: good[-1]] if len(good) == enough else kinds
    with tempfile.TemporaryDirectory() as folder:
        source = write_rlds(Path(folder), "d", [[episode(*pair) for pair in enumerate(kinds)]])
        asked = {"source": source, "target": Path(folder, "out"), "to": "zarr", "skip_bad": skip}
        asked |= {"num_episodes": enough, "filters": {"success_only": True}}
        job = ConvertJob(ConvertParameters.parse(asked))
        for index in data.draw(st.permutations(range(count))):
            job.run_shard(Shard(index, count))
        if not good or ("b" in reached and not skip):
            with pytest.raises(rt.DataError):
                job.finish()
        else:
            assert len(job.finish()["skipped"]) == reached.count("b")
            assert sources_of(job.target.root) == good


@pytest.mark.parametrize("to", FORMATS)
def test_workers_and_shards_change_no_byte(retime, tmp_path, to):
    def convert(name, *flags):
        flags = ["--to", to, "--preset", "droid", "--success-only", "--num-episodes", 4, *flags]
        assert retime("convert", example_droid(), tmp_path / name, *flags).status == 0
        return snapshot(tmp_path / name)

    alone = convert("alone", "--num-workers", 0)
    assert convert("threads", "--num-workers", 4) == alone
    convert("{shards} é", "--shard-count", 2, "--shard-index", 1)
    with pytest.raises(rt.DataError, match="unfinished conversion"):
        rt.open_dataset(tmp_path / "{shards} é")
    assert convert("{shards} é", "--shard-count", 2, "--shard-index", 0) == alone
    assert len(list(records_of(tmp_path / "{shards} é").glob("shard_*.ipynb"))) == 2


@pytest.mark.parametrize("to", FORMATS)
def test_killed_at_any_point(tmp_path, to):
    source = make_dataset(tmp_path / "in", (3, 2))
    whole = snapshot(rt.convert(source, tmp_path / "whole", to).path)
    command = [Path(__file__).parents[1] / "support/interrupted.py", tmp_path / "killed", "2"]
    command += ["convert", source, "TARGET", "--to", to]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    looks = json.loads(done.stdout)
    assert len(looks) > 15
    for name, files in looks.items():
        assert snapshot(tmp_path / "killed" / name) == whole
        if {".zgroup", "meta/info.json"} & set(files):
            assert set(files) >= set(map(str, whole))


@pytest.mark.parametrize(
    ("to", "limit"), [("zarr", 1500), ("lerobot-v3", 8000), ("lerobot-v3", 40_000)]
)
def test_a_full_disk(retime_command, demo, tmp_path, to, limit):
    command = [*retime_command, "convert", demo, tmp_path / "out", "--to", to]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 1 and "Make room" in result.stderr, result.stderr
    assert "Traceback" not in result.stderr
    resumed, whole = (rt.convert(demo, tmp_path / name, to).path for name in ("out", "whole"))
    assert snapshot(resumed) == snapshot(whole)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("options", [{}, {"gop": 3}, {"codec": "images"}])
def test_videos_are_closed_without_a_garbage_collection(tmp_path, options):
    source = make_dataset(tmp_path / "in", (4,) * 6)
    video_file(source, 3).write_bytes(video_file(source, 3).read_bytes()[:-200])
    gc.disable()
    try:
        done = rt.convert(source, tmp_path / "out", "lerobot-v3", skip_bad=True, **options)
        paths = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    finally:
        gc.enable()
    assert done.episodes == 5 and not [path for path in paths if UNFINISHED in path]
    videos = {path for path in paths if path.startswith(f"{source.resolve()}/videos")}
    assert videos <= {str(video_file(source, 0).resolve())}  # shared, and asked for its codec


def test_finished_and_foreign_folders_are_left_alone(retime, demo, tmp_path):
    source = make_dataset(tmp_path / "in", camera=None)
    command = ["convert", source, tmp_path / "out", "--to", "lerobot-v3"]
    assert retime(*command).status == 0
    times = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}
    assert retime(*command, "--shard-count", 2).status == 0
    assert "num_episodes is None there and 1 here" in retime(*command, "--num-episodes", 1).err
    set_value(data_file(source, 0), "action", 0, 5)
    assert "other files" in retime(*command).err
    assert times == {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}

    before = snapshot(source)
    for target in (source, source / "meta", source / "meta/info.json"):
        result = retime("convert", demo, target, "--to", "zarr")
        assert result.status == 1 and "left alone" in result.err
    assert retime("convert", source, source / "copy", "--to", "zarr").status == 2
    assert snapshot(source) == before


def test_bad_records_are_named_and_can_be_skipped(retime, tmp_path):
    source = writable_copy(example_droid(), tmp_path / "in")
    first, second = sorted(source.glob("*.tfrecord*"))
    content = bytearray(sound := first.read_bytes())
    content[len(content) // 2] ^= 1
    first.write_bytes(content)
    second.write_bytes(second.read_bytes()[:-100])
    command = ["convert", source, tmp_path / "out", "--to", "zarr"]
    result = retime(*command)
    assert result.status == 1 and first.name in result.err
    assert "record 2 has a bad checksum" in result.err and "--skip-bad" in result.err
    first.write_bytes(sound)
    assert "record 2 is cut short" in retime(*command).err
    for _ in range(2):
        result = retime(*command, "--skip-bad")
        assert result.status == 0 and f"Skipped episode 7: {second}" in result.err
    assert sources_of(tmp_path / "out") == list(range(7))


def test_settings_bind_once_a_shard_is_at_work_or_has_staged(demo, tmp_path):
    def job(drop):
        asked = {"source": demo, "target": tmp_path, "to": "zarr", "mapping": {"drop": drop}}
        return ConvertJob(ConvertParameters.parse(asked))

    job("*top")
    chosen, shard = job("*images*"), Shard(0, 2)
    with chosen.holding(shard), pytest.raises(rt.RetimeError, match="drop is"):
        job("*top")
    chosen.run_shard(shard)
    with pytest.raises(rt.RetimeError, match="drop is"):
        job("*top")
    everything = chosen.assigned(Shard(0, 1))
    assert chosen.missing(everything) == chosen.assigned(Shard(1, 2)) and chosen.finish() is None
    chosen.run_shard(Shard(1, 2))
    with chosen.holding(shard):
        assert chosen.finish() is None  # the shard that is still at work will take the final step
    assert chosen.finish()["episodes"] == 6 and not chosen.missing(everything)
    assert not chosen.run_shard(shard) and not chosen.folder.exists()


class ActionsWriter(Writer):
    opening_file, record_file = "index.json", "conversion.json"

    def stage_camera(self, footage, path):
        return {"dtype": "none", "shape": [], "form": "ignored"}

    def assemble(self, root, folders):
        schema = common_schema(map(Part, folders))
        return {"actions": [Part(path).columns(schema)["action"].tolist() for path in folders]}


def test_a_new_format_is_one_class_and_one_line(demo, tmp_path, monkeypatch):
    monkeypatch.setitem(WRITERS._addresses, "actions", f"{__name__}:ActionsWriter")
    asked = {"source": demo, "target": tmp_path, "to": "Actions", "num_episodes": 2}
    for staged in (2, 0):
        job = ConvertJob(ConvertParameters.parse(asked))
        assert job.run_shard(Shard(0, 1))["staged"] == staged and job.finish()["episodes"] == 2
    written = json.loads((tmp_path / "index.json").read_text())["actions"]
    assert written == [rt.open_dataset(demo).episode(id).actions.tolist() for id in (0, 1)]
    with pytest.raises(rt.RetimeError, match="to is 'actions' there and 'zarr' here"):
        rt.convert(demo, tmp_path, "zarr", num_episodes=2)


def test_an_odd_episode_can_be_excluded_without_starting_again(tmp_path):
    source = make_dataset(tmp_path / "in", camera=None)
    edit_columns(data_file(source, 1), action=lambda rows: [row[:3] for row in rows])
    with pytest.raises(rt.DataError, match=r"Episode 1 differs from episode 0: action"):
        rt.convert(source, tmp_path / "out", "zarr")
    rt.convert(rt.open_dataset(source, exclude_episodes=[1]), tmp_path / "out", "zarr")
    assert sources_of(tmp_path / "out") == [0, 2]


@pytest.mark.parametrize("to", FORMATS)
def test_a_declared_feature_that_is_left_behind_is_named(tmp_path, to):
    root = make_dataset(tmp_path / "arm", (6, 6))
    features = json.loads((root / "meta/info.json").read_text())["features"]
    features[CAMERA]["dtype"] = "vidoe"
    edit_info(root, features=features | {"force": {"dtype": "float32", "shape": [1]}})
    with pytest.warns(rt.RetimeWarning, match=f"declares '?{CAMERA}'?, and has no values there"):
        rt.convert(root, tmp_path / "out", to, drop="force")
