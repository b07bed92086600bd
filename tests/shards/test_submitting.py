"""Which shards go to Slurm, with a stand-in for the cluster that runs each task at once."""

import shutil
from types import SimpleNamespace

import pytest
import submitit
from builders import data_file, make_dataset, set_value

import retime_nb as rt
from retime_nb.curation.job import CurateJob, CurateParameters
from retime_nb.shards import slurm, submissions
from retime_nb.shards.assignment import Shard


@pytest.fixture
def submitted(monkeypatch):
    """The names of the shards that were submitted."""
    names = []

    def run_without_a_kernel(runs, gpus, progress_file):
        for run in runs:
            parameters = dict(run.parameters)
            shard = Shard(parameters.pop("shard_index"), parameters.pop("shard_count"))
            CurateJob(CurateParameters.parse(parameters)).run_shard(shard)

    def map_array(executor, task, runs, progress_files):
        jobs = []
        for run, progress_file in zip(runs, progress_files, strict=True):
            names.append(run.record.stem)
            task(run, progress_file)
            jobs.append(SimpleNamespace(job_id=str(len(names)), paths=SimpleNamespace(stderr="")))
        return jobs

    monkeypatch.setattr(shutil, "which", lambda program: program)
    monkeypatch.setattr(submitit.SlurmExecutor, "map_array", map_array)
    monkeypatch.setattr(submissions, "_read_queue", dict)
    monkeypatch.setattr(slurm, "_cluster_config", lambda: "MaxArraySize = 2")
    monkeypatch.setattr(slurm, "run_in_slots", run_without_a_kernel)
    return names


def test_a_shard_is_submitted_again_only_if_its_results_may_be_stale(tmp_path, submitted):
    root, work = make_dataset(tmp_path / "arm", [20] * 6, camera=None), tmp_path / "work"

    def count_submissions():
        submitted.clear()
        edits = rt.curate(root, shard_count=2, work_dir=work, slurm={"time": "1:00:00"})
        assert dict(edits) == dict(rt.curate(root))
        return len(submitted)

    assert [count_submissions(), count_submissions()] == [2, 0]
    assert [shard.state for shard in submissions.submissions(work)] == ["done", "done"]
    rt.curate(root, strength=2, work_dir=work)  # replaces the takes, and Slurm knows nothing of it
    assert [count_submissions(), count_submissions()] == [2, 0]
    set_value(data_file(root, 1), "action", 3, 7.0)
    assert [count_submissions(), count_submissions()] == [2, 0]


def test_shards_that_a_full_queue_refused_are_submitted_later(tmp_path, submitted, monkeypatch):
    root = make_dataset(tmp_path / "arm", [20] * 6, camera=None)
    on_slurm = {"shard_count": 5, "work_dir": tmp_path / "work", "slurm": {"cpus": 3}}
    accept = submitit.SlurmExecutor.map_array

    def accept_one_array(executor, task, runs, progress_files):
        assert len(runs) <= 2 and executor.parameters["srun_args"] == ["--cpus-per-task=3"]
        if submitted:
            raise submitit.core.utils.FailedJobError("QOSMaxSubmitJobPerUserLimit")
        return accept(executor, task, runs, progress_files)

    with monkeypatch.context() as full:
        full.setattr(submitit.SlurmExecutor, "map_array", accept_one_array)
        with pytest.raises(rt.RetimeError, match="It took 2 of 5 shards"):
            rt.curate(root, **on_slurm)
    assert dict(rt.curate(root, **on_slurm)) == dict(rt.curate(root))
    assert len(submitted) == len(set(submitted)) == 5


def test_a_local_run_on_other_data_makes_the_shards_run_again(tmp_path, submitted):
    root, work = make_dataset(tmp_path / "arm", [20] * 6, camera=None), tmp_path / "work"
    on_slurm = {"shard_count": 2, "work_dir": work, "slurm": {"time": "1:00:00"}}
    first = rt.curate(root, **on_slurm)
    rt.curate(rt.open_dataset(root, align="index"), work_dir=work)
    submitted.clear()
    assert dict(rt.curate(root, **on_slurm)) == dict(first)
    assert len(submitted) == 2
