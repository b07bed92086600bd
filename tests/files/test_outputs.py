"""No output replaces an input, and what replaces a file keeps all that it should."""

import errno
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import typer
from builders import edit_info, make_dataset, snapshot

import retime_nb as rt
from retime_nb.cli.app import make_app
from retime_nb.demo.examples import example_dataset
from retime_nb.files.atomic import write_output
from retime_nb.shards.resources import Slurm


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A dataset whose info.json is a link, as in the Hub's cache, and all that a run reads."""
    folder = tmp_path_factory.mktemp("project")
    arm = make_dataset(folder / "arm", camera=None)
    (arm / "meta/info.json").rename(folder / "blob")
    (arm / "meta/info.json").symlink_to(folder / "blob")
    (folder / "link").symlink_to(arm)
    (folder / "edits.yaml").write_text("episodes: {0: {cut: [[0, 3]]}}")
    entry = {"path": str(arm), "edits": str(folder / "edits.yaml")}
    config = {"datasets": [entry], "temporal_proposal_path": str(folder / "cache"), "max_steps": 1}
    (folder / "run.yaml").write_text(json.dumps(config))
    rt.score(rt.open_dataset(**entry), folder / "cache", method="idle")
    return folder


DATASET = ["arm/meta/info.json", "link/meta/tasks.jsonl", "cache/../arm/new.json", "arm"]
CACHE = ["cache/retime_cache.json", "cache/shard_00_of_01.jsonl"]
INPUTS = {
    "plan run.yaml -o": [*DATASET, *CACHE, "run.yaml", "edits.yaml", "cache", os.devnull],
    "stats --config run.yaml -o": [*DATASET, *CACHE, "run.yaml", "edits.yaml"],
    "stats arm --edits edits.yaml -o": [*DATASET, "edits.yaml"],
    "stats arm --write -o": DATASET,
    "stats arm --work-dir": DATASET,
    "report cache -o": [*DATASET, *CACHE, "edits.yaml"],
    "report arm --edits edits.yaml -o": [*DATASET, "edits.yaml"],
    "export-ranges arm --edits edits.yaml -o": [*DATASET, "edits.yaml"],
    "import-ranges arm run.yaml -o": [*DATASET, "run.yaml"],
    "export-scores arm cache --repo-id me/arm -o": [*DATASET, *CACHE, "edits.yaml"],
    "prune cache --ratio 0.5 -o": [*DATASET, "cache"],
    "episodes arm --edits edits.yaml -o": [*DATASET, "arm/new.csv", "edits.yaml"],
    "curate arm -o": [*DATASET, "run.yaml"],
    "score arm --method idle -o": DATASET,
    "convert --to zarr arm": DATASET,
}


@pytest.mark.parametrize("command", INPUTS)
def test_no_output_replaces_an_input(project, retime, monkeypatch, command):
    monkeypatch.chdir(project)
    before = snapshot(project)
    for output in INPUTS[command]:
        done = retime(*command.split(), output)
        assert done.status == 2 and Path(output).name in done.err, output
        assert snapshot(project) == before and (project / "arm/meta/info.json").is_symlink()


def test_no_command_with_an_output_is_left_out_above():
    commands = typer.main.get_command(make_app()).commands
    writing = set()
    for name, command in commands.items():
        if any("-o" in parameter.opts for parameter in command.params):
            writing.add(name)
    # The demo has no input, and a pack needs cameras.
    assert writing - {command.split()[0] for command in INPUTS} == {"demo", "pack"}


def test_a_pack_stays_outside(demo):
    with pytest.raises(rt.UsageError, match="inside the dataset"):
        rt.pack({"datasets": [demo]}, demo / "meta")


def test_python_calls_are_guarded_too(project):
    inside = project / "arm/meta/info.json"
    with pytest.raises(rt.UsageError, match="inside the dataset"):
        rt.write_report(project / "cache", inside)
    with pytest.raises(rt.UsageError, match="inside the dataset"):
        rt.curate(project / "arm").save(inside)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_some_episodes_do_not_speak_for_the_dataset(tmp_path, retime, version):
    root = make_dataset(tmp_path / "arm", version=version, camera=None)
    assert "stays as it is" in retime("stats", root, "--write", "--episodes", "0-1").err
    whole = root / "meta/stats.json"
    assert not whole.exists()
    edit_info(root, splits={"train": "0:2", "val": "2:3"})
    assert "warning" not in retime("stats", root, "--write").err
    before = whole.read_text()
    assert json.loads(before)["action"]["count"] == [76]
    for flags in (["--split", "val"], ["--split", "train"], ["--exclude-episodes", "1"]):
        assert "stays as it is" in retime("stats", root, "--write", *flags).err
        assert whole.read_text() == before


def test_a_configs_relative_statistics_are_written_for_all_splits(tmp_path, retime):
    def written(name, **info):
        root = shutil.copytree(example_dataset().path, tmp_path / name)
        edit_info(root, **info)
        run = {
            "datasets": [str(root)],
            "relative": {"action": "observation.state"},
            "delta_timestamps": {"action": [0, 0.1]},
        }
        config = tmp_path / f"{name}.yaml"
        config.write_text(json.dumps(run))
        assert retime("stats", "--config", config, "--write", "--no-images").status == 0
        return json.loads((root / "meta/stats.json").read_text())["action"]

    of_one_split = written("whole")
    assert written("split", splits={"train": "0:4", "val": "4:6"}) == of_one_split
    assert max(of_one_split["max"][:3]) < 0.1  # steps, where positions reach 0.28


def test_writing_keeps_modes_and_clears_leftovers(tmp_path, retime, monkeypatch):
    meta = make_dataset(tmp_path / "arm", camera=None) / "meta"
    (meta / "stats.json").write_text("{}")
    (meta / "stats.json").chmod(0o660)
    for name in ("stats.json", "stats.json.bak", "episodes_stats.jsonl"):
        (meta / f".{name}.0a1b2c3d.partial").write_text("{")
    steps = []
    real_fsync = os.fsync
    real_replace = Path.replace

    def fsync(descriptor):
        steps.append(os.fstat(descriptor).st_ino)
        real_fsync(descriptor)

    def replace(source, target):
        steps.append(target.name)
        return real_replace(source, target)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "replace", replace)
    assert retime("stats", meta.parent, "--write").status == 0
    backup = meta / "stats.json.bak"
    new = meta / "stats.json"
    assert {stat.S_IMODE(path.stat().st_mode) for path in (backup, new)} == {0o660}
    assert not list(meta.glob(".*"))
    on_disk = [[path.stat().st_ino, path.name, meta.stat().st_ino] for path in (backup, new)]
    assert steps[-6:] == on_disk[0] + on_disk[1]


def test_writers_of_one_file_do_not_trip_each_other(tmp_path):
    contents = [bytes([number]) * 1000 for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_output(tmp_path / "out", content), contents))
    assert [path.read_bytes() in contents for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize(
    "command", ["score --method idle -o", "stats --work-dir", "curate --work-dir"]
)
def test_a_full_disk_names_the_path(project, tmp_path, retime, monkeypatch, command):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("retime_nb.shards.log._repair_end", full)
    done = retime(*command.split(), tmp_path / "out", project / "arm")
    assert done.status == 1 and f"{tmp_path / 'out'}: No space left on device. Make" in done.err


@pytest.mark.parametrize("name", ["a\ntouch b", "100%", "a\\b"])
def test_a_path_never_becomes_a_line_of_a_slurm_script(project, tmp_path, monkeypatch, name):
    monkeypatch.setattr(shutil, "which", lambda program: program)
    monkeypatch.setattr("retime_nb.shards.slurm._submit", None)
    with pytest.raises(rt.UsageError, match="Slurm cannot take"):
        rt.score(project / "arm", tmp_path / name, method="idle", slurm={})


@pytest.mark.parametrize("key", ["partition", "account", "qos", "constraint", "gpu_type", "memory"])
@pytest.mark.parametrize("text", ["1\n", "1\ntouch b", "1 --wrap=b"])
def test_nor_does_a_resource(key, text):
    with pytest.raises(rt.UsageError, match=key):
        Slurm.parse({"gpus": 1, key: text})
