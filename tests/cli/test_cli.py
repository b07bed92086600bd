"""The commands, as a user types them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from builders import (
    data_file,
    edit_columns,
    make_dataset,
    set_value,
    video_file,
    write_lines,
    write_video,
)

import retime_nb as rt
from retime_nb.cli.app import make_app
from retime_nb.sampling.config import RunConfig


def test_the_demo(tmp_path, retime):
    done = retime("demo", "-o", tmp_path)
    cache = rt.open_cache(tmp_path / "cache")
    assert done.status == 0 and "warning" not in done.err and len(cache) == 6
    assert len(list(cache.path.glob("shard_*_of_02.ipynb"))) == 2
    for episode in rt.open_dataset(tmp_path / "pick_place"):
        record = cache["pick_place", episode.id]
        gripping = np.flatnonzero(np.diff(episode.actions[:, -1])) + 1
        assert record.details["vac_frames"] == 16 and set(gripping) <= set(record.keep_indices)
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 6 * (8 + 2)
    edits, clean = rt.open_edits(tmp_path / "edits.yaml"), rt.open_dataset(tmp_path / "clean")
    assert [edit.id for edit in edits.flagged] == [3, 6]
    assert [len(episode) for episode in clean] == [edit.durations.sum() for edit in edits.values()]


def test_info(real, retime):
    known = json.loads(retime("info", real / "so101_broken_v30", "--json").out)
    assert (known["episodes"], known["frames"], known["cameras"]) == (3, 612, [])
    done = retime("info", real / "so101_broken_v30")
    assert done.status == 0 and "LeRobot v3.0" in done.out and "claims 28 episodes" in done.err


def test_only_vision_imports_torch(demo, tmp_path):
    code = (
        "import sys, retime_nb as rt, retime_nb.cli.app; assert 'numpy' not in sys.modules; "
        "rt.score(*sys.argv[1:], vision=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, demo, tmp_path], check=True)


def test_the_real_datasets_without_video_and_their_warnings(real, tmp_path, retime):
    config = tmp_path / "run.yaml"
    entries = [
        {"path": str(real / n)} for n in ("cr5_v30", "gr1_v20", "rebot_v30", "so101_broken_v30")
    ]
    keys = ["action.delta_eef_position", "action.delta_eef_rotation", "action.gripper_close"]
    entries.append({"path": str(real / "franka_tables_v21"), "action_keys": keys, "weight": 2})
    config.write_text(json.dumps({"datasets": entries, "seed": 1}))
    scored = retime("score", "--config", config, "-o", tmp_path / "cache", "--no-vision")
    assert scored.status == 0 and len(rt.open_cache(tmp_path / "cache")) == 19
    reported = retime("report", tmp_path / "cache", "-o", tmp_path / "r.html", "--max-episodes", 5)
    page = (tmp_path / "r.html").read_text()
    assert scored.out in reported.out and page.count("<article>") == 5
    for text in (scored.err, reported.err, page):
        assert re.findall(r"(\w+): (?:FrameSkip|The gripper\S+) (misses|units)", text) == [
            ("gr1_v20", "misses"),
            ("rebot_v30", "units"),
            ("so101_broken_v30", "misses"),
        ]


def test_a_gripper_in_metres_is_missed(tmp_path):
    root = make_dataset(tmp_path / "arm", (20,), camera=None)
    edit_columns(data_file(root, 0), action=lambda rows: (np.array(rows) * 0.08).tolist())
    (warning,) = rt.summarize(rt.score(root, tmp_path / "cache", vision=False)).warnings
    assert "misses the gripper" in warning and "0.08" in warning


@pytest.mark.parametrize("vision", [True, False])
def test_a_black_camera(tmp_path, vision):
    root = make_dataset(tmp_path / "arm", (6, 6))
    write_video(video_file(root, 1), np.full((6, 64, 64, 3), 3, np.uint8))
    cache = rt.score(root, tmp_path / "cache", vision=vision, visual_frames=2)
    assert len(rt.summarize(cache).warnings) == vision
    (warning,) = rt.write_report(cache, tmp_path / "report.html").warnings
    assert "is black in the episodes 1," in warning


def test_the_report_keeps_text_as_text_and_needs_no_dataset(tmp_path):
    attack = "<script>alert(1)</script>$\\bad{{ 7*7 }}$"
    root = make_dataset(tmp_path / "<img src=x>")
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": attack}])
    set_value(data_file(root, 2), "action", 0, float("nan"))
    with pytest.warns(rt.RetimeWarning):
        cache = rt.score(rt.open_dataset(root, name=attack), tmp_path / "cache", vision=False)
    set_value(data_file(root, 1), "action", 0, 5.0)
    rt.write_report(cache, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "{{ 7*7 }}" in page
    assert all(source.startswith('"data:') for source in re.findall(r"<img src=(\S+)", page))
    assert page.count("data:image/jpeg") == 8 + 2 * 2  # one strip, and two cards
    assert "has changed since" in page and "NaN" in page

    root.rename(tmp_path / "moved")
    rt.write_report(cache, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("No thumbnails") == 2


def test_limiting_the_work(tmp_path, retime):
    left, right = (make_dataset(tmp_path / s / "arm", (9,) * 5, camera=None) for s in "lr")
    draws = tmp_path / "draws.json"
    draws.write_text(json.dumps({"datasets": {"a": [0, "1", 2, 4], "b": [1, 2]}}))
    flags = ["--name", "a", "--name", "b", "--episodes", "0-3", "--exclude-episodes", "b:2"]
    done = retime(
        "score", left, right, "-o", tmp_path / "c", "--no-vision", "--required-draws", draws, *flags
    )
    cache = rt.open_cache(tmp_path / "c")
    assert done.status == 0 and not cache.missing
    assert list(cache) == [("a", 0), ("a", 1), ("a", 2), ("b", 1)]
    assert not list(cache.path.glob("*.ipynb"))  # no shards were asked for


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--ratio 0", 2, "ratio"),
        ("--ratio nan", 2, "ratio"),
        ("--weights 1,2", 2, "three numbers"),
        ("--weights a,b,c", 2, "weights"),
        ("--method best", 2, "frameskip"),
        ("--align frame", 2, "align"),
        ("--shard-count 0", 2, "--shard-count"),
        ("--shard-index 2 --shard-count 2", 2, "--shard-index"),
        ("--episodes 0,9", 2, "no episode 9"),
        ("--exclude-episodes other:1", 2, "no episode other:1"),
        ("--exclude-episodes 0-5", 2, "nothing to score"),
        ("--cameras wrist", 2, "observation.images.front"),
        ("--action-keys acton", 2, "Did you mean 'action'"),
        ("--required-draws names.json", 2, "Unknown dataset 'other'"),
        ("--required-draws ids.json", 2, "no episode 77"),
        ("--required-draws shape.json", 1, "must have the form"),
        ("--required-draws absent.json", 1, "absent.json"),
        ("--config run.yaml", 2, "not both"),
        ("absent", 1, "does not exist"),
        ("-o ids.json/cache", 1, "ids.json"),
    ],
)
def test_mistakes_get_a_message_and_make_no_cache(
    demo, tmp_path, retime, monkeypatch, arguments, status, words
):
    monkeypatch.chdir(tmp_path)
    files = {"names": {"other": [0]}, "ids": {"pick_place": [77]}, "shape": [0]}
    for name, datasets in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"datasets": datasets}))
    done = retime("score", demo, "-o", "cache", "--no-vision", *arguments.split())
    assert (done.status, done.out) == (status, "") and words in done.err
    assert not (tmp_path / "cache").exists()


def test_a_dataset_without_video_names_no_vision(real, tmp_path, retime):
    done = retime("score", real / "so101_broken_v30", "-o", tmp_path)
    assert done.status == 1 and "--no-vision" in done.err


def test_a_folder_that_is_no_cache(tmp_path, retime):
    for command in (
        ["status"],
        ["report", "-o", tmp_path / "r.html"],
        ["prune", "-o", tmp_path / "p"],
    ):
        done = retime(*command, tmp_path / "absent")
        assert done.status == 1 and "not a score cache" in done.err


def test_the_manual_has_every_flag_and_config_key():
    def page(name):
        return (Path(__file__).parents[2] / f"nbs/guides/{name}.ipynb").read_text("utf-8")

    commands = typer.main.get_command(make_app()).commands.values()
    flags = {flag for c in commands for p in c.params for flag in p.opts if flag[0] == "-"}
    assert not {flag for flag in flags if f"`{flag}`" not in page("commands")}
    assert not {key for key in RunConfig.model_fields if f"`{key}`" not in page("config")}
    assert not {name for name in rt.__all__ if f"`{name}`" not in page("python")}


def test_progress_in_a_log_is_plain_lines(demo, tmp_path, retime_command, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    call = [*retime_command, "score", demo, "-o", tmp_path, "--method", "idle"]
    log = subprocess.run([*call, "--shard-count", "1"], capture_output=True, check=True).stderr
    assert b"\r" not in log and b"\x1b" not in log and log.isascii()
    assert log.splitlines()[-1].startswith(b"progress: 6 of 6 (100%)")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stats arm --write", "meta is read-only. Write the statistics to a file with -o."),
        ("stats arm -o locked/stats.json", "error: locked/stats.json: Permission denied."),
        ("score arm --method idle -o locked/cache", "locked/cache: Permission denied."),
        ("score arm --method idle -o cache", None),
    ],
)
def test_read_only_folders(tmp_path, retime_command, words, message):
    root = make_dataset(tmp_path / "arm", (20, 20), camera=None)
    (tmp_path / "locked").mkdir()
    for folder in [tmp_path / "locked", root, *root.glob("**/")]:
        folder.chmod(0o555)
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if subprocess.run(["env", *as_user, "test", "!", "-w", root]).returncode:
        pytest.skip("root cannot give up writing here")
    command = [*as_user, *retime_command, *words.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert bool(done.returncode) == bool(message)
    assert (message or "40 (") in done.stderr + done.stdout
