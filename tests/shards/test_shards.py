"""Shards as real processes: killed, interrupted, doubled and run by plain papermill."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pyarrow.parquet as pq
import pytest
from builders import CAMERA, data_file, make_dataset, record_lines, set_value
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.formats import parquet
from retime_nb.loading.packing import PackJob, PackParameters
from retime_nb.methods.frameskip import FrameSkip
from retime_nb.scoring.job import ScoreJob, ScoreParameters
from retime_nb.shards.assignment import shard_of, shards_to_run
from retime_nb.shards.job import Sharding
from retime_nb.shards.runner import Lifeline, NotebookRun, job_notebook, run_notebook
from retime_nb.stats.job import StatsJob, StatsParameters


@pytest.mark.parametrize(
    ("name", "id", "count", "shard"),
    [
        ("cr5_v21", 0, 4, 3),
        ("cr5_v21", 5, 4, 1),
        ("libero_goal", 123, 64, 22),
        ("droid", "ep-é", 1000, 380),
    ],
)
def test_frameskips_assignment(name, id, count, shard):
    assert shard_of(name, id, count) == shard


@given(st.text(), st.integers() | st.text(), st.integers(1, 40))
def test_shards_partition_the_episodes(name, id, count):
    assert sum(shard.owns(name, id) for shard in shards_to_run(count)) == 1


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """A dataset that takes a moment to score, and the records of an uninterrupted run."""
    folder = tmp_path_factory.mktemp("many")
    root = make_dataset(folder / "many", (200,) * 1500, camera=None)
    rt.score(root, folder / "cache", vision=False)
    return root, record_lines(folder / "cache")


def wait_until(condition):
    deadline = time.monotonic() + 120  # only so that a fault cannot hang the suite
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_records(cache):
    return any(path.stat().st_size for path in cache.glob("*.jsonl"))


@pytest.mark.parametrize("moment", ["starting", "writing", "ctrl-c", "kernel"])
def test_a_stopped_run_resumes_and_leaves_no_process(tmp_path, retime_command, moment):
    root, cache = make_dataset(tmp_path / "arm", (20,) * 80, camera=None), tmp_path / "cache"
    whole = record_lines(rt.score(root, tmp_path / "whole", vision=False).path)
    # Opening a pipe waits for ever, so neither shard can end before it is stopped.
    last = [
        data_file(root, max(i for i in range(80) if shard_of("arm", i, 2) == s)) for s in (0, 1)
    ]
    for path in last:
        path.rename(tmp_path / path.name)
        os.mkfifo(path)
    command = [*retime_command, "score", root, "-o", cache, "--no-vision", "--shard-count", "2"]

    def heed_ctrl_c():  # a shell ignores it in background jobs, and their children inherit that
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with (tmp_path / "log").open("w") as log:
        run = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=heed_ctrl_c)
    parent = psutil.Process(run.pid)
    wait_until(parent.children if moment == "starting" else lambda: has_records(cache))
    children = parent.children(recursive=True)
    if moment == "kernel":
        for child in children:
            child.kill()
    else:
        run.send_signal(signal.SIGINT if moment == "ctrl-c" else signal.SIGKILL)
    assert run.wait(120) == {"ctrl-c": 130, "kernel": 1}.get(moment, -signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, children)))
    assert children and len(rt.open_cache(cache)) < len(whole)
    assert not re.search("Traceback|Kernel died", (tmp_path / "log").read_text())

    for path in last:
        (tmp_path / path.name).replace(path)
    subprocess.run(command, check=True, capture_output=True)
    assert record_lines(cache) == whole


def test_two_processes_on_one_shard(many, tmp_path):
    (root, whole), code = many, "import sys, retime_nb as rt; rt.score(*sys.argv[1:], vision=False)"
    command = [sys.executable, "-c", code, root, tmp_path]
    runs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    outcomes = [(run.communicate()[1], run.returncode) for run in runs]
    assert all(status == 0 or "Another process" in text for text, status in outcomes)
    assert record_lines(tmp_path) == whole


def shown_text(path):
    outputs = [out for cell in nbformat.read(path, 4).cells for out in cell.get("outputs", [])]
    return json.dumps(outputs)


def test_shards_one_by_one_then_under_another_count(tmp_path, retime, monkeypatch):
    # Hostile names, and a user's own `python3` kernel that must not be the one to run.
    root = make_dataset(tmp_path / 'a {b} "é" $(c)', (20,) * 6, camera=None)
    cache, name = tmp_path / "cache {0} é", root.name
    (tmp_path / "kernels/python3").mkdir(parents=True)
    (tmp_path / "kernels/python3/kernel.json").write_text('{"argv": ["false"], "display_name": ""}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    set_value(data_file(root, 2), "action", 3, float("nan"))
    index = shard_of(name, 2, 2)
    ids = [id for id in range(6) if shard_of(name, id, 2) == index]
    score = ("score", root, "-o", cache, "--no-vision")

    first = retime(*score, "--shard-count", 2, "--shard-index", index)
    assert first.status == 1 and "NaN" in first.err and "--exclude-episodes" in first.err
    counts = json.loads(retime("status", cache, "--json").out)
    assert [counts[k] for k in ("done", "failed", "missing")] == [len(ids) - 1, 1, 6 - len(ids)]
    record = shown_text(cache / f"shard_0{index}_of_02.ipynb")
    assert all(part in record for part in ("gripper_boost", "written", "NaN", "image/png"))

    set_value(data_file(root, 2), "action", 3, 0.0)
    assert retime(*score, "--shard-count", 3).status == 0
    statuses = [json.loads(path.read_text()) for path in cache.glob("*_of_03.status.json")]
    assert sum(status["completed_before"] for status in statuses) == len(ids) - 1
    rt.score(root, tmp_path / "fresh", vision=False)
    assert record_lines(cache) == record_lines(tmp_path / "fresh")


def test_the_job_notebook_under_plain_papermill(tmp_path):
    root = make_dataset(tmp_path / "arm", camera=None)
    values = {"datasets": root, "output_dir": tmp_path / "cache", "vision": False, "ratio": 0.5}
    command = [
        sys.executable,
        "-m",
        "papermill",
        job_notebook("score_shard"),
        tmp_path / "out.ipynb",
    ]
    command += [part for key, value in values.items() for part in ("-p", key, str(value))]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    options = {"capture_output": True, "env": os.environ | {"PATH": path}}
    subprocess.run(command, check=True, **options)
    assert len(rt.open_cache(tmp_path / "cache")["arm", 0].keep_indices) == 10

    set_value(data_file(root, 1), "action", 0, float("nan"))
    assert subprocess.run(command, **options).returncode == 1
    assert "NaN" in shown_text(tmp_path / "out.ipynb")


def scoring_shard(root, folder):
    given = ScoreParameters.parse({"datasets": [root], "output_dir": folder})
    told = ScoreJob(given, FrameSkip(vision=False), Sharding.of()).parameters()
    given = given.parse({key: told[key] for key in ScoreParameters.model_fields})
    return lambda: ScoreJob(given, FrameSkip.parse(told["settings"]), None)


def statistics_shard(root, folder):
    told = StatsJob(StatsParameters.parse({"datasets": [root], "work_dir": folder})).parameters()
    return lambda: StatsJob(StatsParameters.parse(told))


def packing_shard(root, folder):
    config = {"datasets": [root], "delta_timestamps": {CAMERA: [-0.1, 0]}, "window_align": "time"}
    told = PackJob(PackParameters.parse({"config": config, "output_dir": folder})).parameters()
    return lambda: PackJob(PackParameters.parse(told))


@pytest.mark.parametrize("start", [scoring_shard, statistics_shard, packing_shard])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_shard_reads_only_its_own_episodes(tmp_path, monkeypatch, version, start):
    root = make_dataset(tmp_path / "d", [17] * 40, version)  # a row group each
    job_in_a_shard = start(root, tmp_path / "out")
    parquet._open.cache_clear()  # a shard is a new process, and has nothing from its starter
    monkeypatch.setattr(parquet, "_groups", parquet._Groups(2**28))
    read, batches, whole = set(), pq.ParquetFile.iter_batches, pq.ParquetFile.read

    def note(file, groups):
        if "action" in file.schema_arrow.names:
            ids = (next(batches(file, row_groups=[g]))["episode_index"][0] for g in groups)
            read.update(id.as_py() for id in ids)
        return file

    def noted_batches(file, size, groups, *more, **named):
        return batches(note(file, groups), size, groups, *more, **named)

    def noted_whole(file, *more, **named):
        return whole(note(file, range(file.num_row_groups)), *more, **named)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", noted_batches)
    monkeypatch.setattr(pq.ParquetFile, "read", noted_whole)
    job_in_a_shard().run_shard(shards_to_run(2, 1)[0])
    assert read == {id for id in range(40) if shard_of("d", id, 2) == 1}


def test_the_interrupt_before_a_shutdown_cannot_disturb_a_cell(tmp_path):
    code = "import signal; signal.raise_signal(signal.SIGINT); print(6 * 7)"
    kernel = {"kernelspec": {"name": "python3", "display_name": "", "language": "python"}}
    job = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel)
    nbformat.write(job, tmp_path / "job.ipynb")
    with Lifeline() as lifeline:
        run_notebook(NotebookRun(tmp_path / "job.ipynb", {}, tmp_path / "out.ipynb"), lifeline, {})
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[0].text == "42\n"
