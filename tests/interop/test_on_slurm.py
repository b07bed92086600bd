"""The launcher on a real Slurm of one node on loopback. It needs root, and Debian's packages
slurmctld, slurmd, slurm-client and munge."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from builders import make_dataset, record_lines, snapshot
from printed import follow

import retime_nb as rt
from retime_nb.demo.other_formats import example_droid
from retime_nb.shards.submissions import submissions

DAEMONS = ("munged", "slurmctld", "slurmd")
pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, DAEMONS)), reason="needs root, and Slurm"
)
CONFIG = """
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
MaxArraySize=2
MpiDefault=none
GresTypes=gpu
ReturnToService=2
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 Gres=gpu:model:2 Features=fast,wide
PartitionName=work Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            second.bind(("127.0.0.1", 0))
            ports = [first.getsockname()[1], second.getsockname()[1]]
        host = socket.gethostname().partition(".")[0]
        Path(home, "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, home=home))
        # Slurm takes any device files for GPUs, and only hands out their numbers.
        devices = (f"Name=gpu Type=model File=/dev/{name}\n" for name in ("zero", "full"))
        Path(home, "gres.conf").write_text("".join(devices))
        Path(home, "munge.key").write_bytes(os.urandom(128))
        Path(home, "munge.key").chmod(0o600)
        patch.setenv("SLURM_CONF", f"{home}/slurm.conf")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files]
        running = [subprocess.Popen(munge)]
        try:
            until(Path(home, "munge.socket").exists)
            running += [subprocess.Popen([name, "-D"]) for name in DAEMONS[1:]]
            until(lambda: "idle" in output("sinfo", "--noheader"))
            yield
        finally:
            output("scancel", "--user=root")
            for daemon in reversed(running):
                daemon.terminate()
                daemon.wait()


SLURM = ["--launcher", "slurm", "--cpus", "1", "--memory", "1G", "--shard-count", "2"]
SLOW = ["--method", "slowly:score"]
SLOWLY = """
import time

def score(episode):
    time.sleep(1)
    return episode.actions[:, 0]
"""


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    """A dataset that takes each shard a while, and its records from an uninterrupted run."""
    folder = tmp_path_factory.mktemp("long")
    root = make_dataset(folder / "numbers", [20] * 24, camera=None)
    (folder / "slowly.py").write_text(SLOWLY)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield root, record_lines(rt.score(root, folder / "whole", method=SLOW[1]).path)


def midway(cache):
    """The job of the second shard, once it has stored its first record."""
    log = cache / "shard_01_of_02.jsonl"
    until(lambda: log.exists() and log.stat().st_size)
    return submissions(cache)[1].job


def test_a_cancelled_task_is_named_and_alone_submitted_again(
    retime, retime_command, long_job, tmp_path
):
    (root, whole), cache = long_job, tmp_path / "my cache"
    command = [
        "score",
        root,
        "-o",
        cache,
        *SLOW,
        *SLURM,
        "--partition",
        "work",
        "--time",
        "0:30:00",
    ]
    with subprocess.Popen(
        [*retime_command, *command], stderr=subprocess.PIPE, text=True
    ) as waiting:
        job = midway(cache)
        assert "TimeLimit=00:30:00" in output("scontrol", "show", "job", job)
        output("scancel", job)
        assert "shard_01_of_02" in waiting.communicate()[1] and waiting.returncode == 1
    status = json.loads(retime("status", cache, "--json").out)
    assert [shard["state"] for shard in status["slurm"]] == ["done", "failed"] and status["missing"]
    log = status["slurm"][1]["log"]
    assert log in retime("status", cache).out and "CANCELLED" in Path(log).read_text()

    for submitted in (1, 0):
        again = retime(*command)
        assert again.status == 0 and f"Submitted {submitted} of 2" in again.err
    assert submissions(cache)[0].job == status["slurm"][0]["job"] and record_lines(cache) == whole
    (cache / "shard_00_of_02.jsonl").unlink()
    assert "Submitted 1 of 2" in retime(*command).err and record_lines(cache) == whole


@pytest.mark.parametrize("cause", ["time limit", "preemption"])
def test_an_interrupted_task_requeues_and_resumes(
    retime, retime_command, long_job, tmp_path, cause
):
    root, whole = long_job
    command = ["score", root, "-o", tmp_path, *SLOW, *SLURM]
    with subprocess.Popen([*retime_command, *command]) as waiting:
        job = midway(tmp_path)
        waiting.kill()  # the shards go on without their command
    if cause == "preemption":
        output(
            "sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true"
        )
    else:  # Slurm's own warning, which it sends shortly before a job's time is up
        output("scancel", "--signal=USR2", job)
    until(lambda: "Restarts=1" in output("scontrol", "show", "job", job))
    again = retime(*command)
    assert again.status == 0 and "Submitted 0 of 2" in again.err
    assert submissions(tmp_path)[1].job == job and record_lines(tmp_path) == whole
    assert json.loads((tmp_path / "shard_01_of_02.status.json").read_text())["completed_before"]


def test_stats_convert_and_pack(retime, demo, tmp_path):
    on_slurm = retime("stats", demo, "--json", "--work-dir", tmp_path / "work", *SLURM)
    assert on_slurm.status == 0 and on_slurm.out == retime("stats", demo, "--json").out

    assert retime("convert", demo, tmp_path / "out", "--to", "lerobot-v2.1", *SLURM).status == 0
    assert snapshot(tmp_path / "out") == snapshot(
        rt.convert(demo, tmp_path / "here", "lerobot-v2.1").path
    )

    config = {"datasets": [demo], "image_size": 32}
    packed = rt.pack(config, tmp_path / "pack", shard_count=2, slurm={"cpus": 1})
    assert packed.frames == rt.pack(config, tmp_path / "local").frames
    for folder in ("work", "out", "pack"):
        assert "2 of 2 done" in retime("status", tmp_path / folder).out


def test_a_refusal_by_slurm_is_an_error(retime, demo, tmp_path):
    for flags, words in [
        (["--partition", "none"], "partition"),
        (["--gpus", "1", "--gpu-type", "other"], "not available"),
        (["--constraint", "slow"], "feature"),
    ]:
        result = retime("score", demo, "-o", tmp_path, "--no-vision", *SLURM, *flags)
        assert result.status == 1 and words in result.err


WHERE = """
import os
from pathlib import Path

def where(episode):
    Path(os.environ["NOTES"], str(episode.id)).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    return episode.actions[:, 0]
"""


def test_a_shard_uses_all_its_gpus(retime, tmp_path, monkeypatch):
    root = make_dataset(tmp_path / "arm", [9] * 12, camera=None)
    (tmp_path / "where.py").write_text(WHERE)
    (notes := tmp_path / "notes").mkdir()
    monkeypatch.setenv("NOTES", str(notes))
    monkeypatch.chdir(tmp_path)
    asked = ["--gpus", "2", "--gpu-type", "model", "--constraint", "fast&wide", "--qos", "normal"]
    command = ["score", root, "-o", "it's #1", "--method", "where:where", *SLURM, *asked]
    done = retime(*command)
    assert done.status == 0, done.err
    assert len(rt.open_cache("it's #1")) == 12 and "Submitted 0 of 2" in retime(*command).err
    assert {note.read_text() for note in notes.iterdir()} == {"0", "1"}
    job = output("scontrol", "show", "job", submissions(Path("it's #1"))[0].job)
    assert "Features=fast&wide" in job and "gpu:model:2" in job


def test_more_shards_than_an_array_holds_are_each_told_their_cpus(retime, tmp_path):
    root, cache = make_dataset(tmp_path / "arm", [9] * 12, camera=None), tmp_path / "cache"
    command = ["score", root, "-o", cache, "--method", "uniform", "--launcher", "slurm"]
    done = retime(*command, "--cpus", "2", "--memory", "1G", "--shard-count", "3")
    assert done.status == 0 and len(rt.open_cache(cache)) == 12, done.err
    arrays = {shard.job.partition("_")[0] for shard in submissions(cache)}
    assert len(arrays) == 2
    for array in arrays:
        script = output("scontrol", "write", "batch_script", array, "-")
        assert re.search(r"^srun .*--cpus-per-task=2 ", script, re.MULTILINE)


def test_submitting_from_inside_srun(retime_command, demo, tmp_path):
    outer = ["srun", "--cpus-per-task=1", "--mem-per-cpu=500M", "--gres=gpu:1"]
    command = [*retime_command, "score", demo, "-o", tmp_path, "--method", "idle", *SLURM]
    subprocess.run([*outer, *command], check=True, timeout=240)
    assert len(rt.open_cache(tmp_path)) == 6


def test_the_recipe_for_droid_as_printed(tmp_path):
    settings = {"DROID": example_droid(), "SLURM": " ".join(SLURM), "HF_LEROBOT_HOME": "home"}
    follow("droid", tmp_path, OPENPI="", **settings)
    assert len(rt.open_dataset(tmp_path / "home/lab/droid")) == 4
    assert len(submissions(tmp_path / "curating")) == 2
