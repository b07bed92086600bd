"""What release 0.2.0 added to the stored files, on the sources of `stored/`.

Only that release may write them: `PYTHONPATH=tests python -m released.additions`.
"""

import json
import os
import shutil
import tempfile
from itertools import islice
from pathlib import Path

from released import jobs, write

import retime_nb as rt

TYPED = """
episodes:
  0: {cut: [[0, 4, setting up]], task: lift the cube}
  1: {speed: [[10, 24, 2]]}
  2: {cut: [[10, 15]]}
  4: {drop: grasped twice}
"""
LISTS = ["second/typed.yaml", "second/curated.yaml", "second/paced.json"]
ROBOT = jobs.ARM | {"action_type": "position", "gripper_dims": [6]}
EDITED = ROBOT | {"edits": LISTS[1], "cameras": [jobs.CAMERA]}
RUN = jobs.RUNS["next"] | {
    "datasets": [EDITED],
    "temporal_proposal_path": "second/cache",
    "valid_anchor_manifest_path": "second/manifest.json",
    "relative": {"action[0:2]": "observation.state[0:2]"},
    "pad_to": {"action": 9},
}
FUNCTIONS = ["EditList.save", "EditList.chunk_length", "Transform.inverse", "OpenPiSampler"]
COMMANDS = [*jobs.COMMANDS, "curate", "review", "export-ranges", "import-ranges", "starvla-train"]


def run_jobs(scores=True):
    """Each job that keeps its results. After the first time, none has anything to add."""
    rt.curate(rt.open_dataset(**ROBOT), work_dir="second/curating")
    edited = rt.open_dataset(**EDITED)
    if scores:
        rt.score(edited, "second/cache", method="idle")
    rt.compute_stats(edited, work_dir="second/statistics")
    rt.pack(RUN, "second/pack")
    other = rt.open_dataset(**ROBOT, name="other", episodes=[3])
    some = rt.open_dataset(**EDITED, episodes=[0, 1])
    rt.convert([some, other], "second/merged", "lerobot-v3")


def edited_values(path):
    dataset = rt.open_dataset(**ROBOT, edits=path)
    return {
        "edits": [
            [edit.id, edit.drop, edit.task, [*map(str, edit.flags)], jobs.rounded(edit.durations)]
            for edit in rt.open_edits(path).values()
            if edit.frames
        ],
        "episodes": [
            [episode.id, episode.task, jobs.rounded(episode.actions[:, 0])] for episode in dataset
        ],
    }


def values():
    """What is read from the stored files."""
    loader = rt.build_dataloader(RUN | {"pack_path": "second/pack"})
    loader.load_state_dict(json.loads(Path("second/state.json").read_text()))
    (batch,) = islice(loader, 1)
    state = {"observation.state": batch["observation.state"]}
    undone = rt.open_transform("second/run", "arm").inverse({"action": batch["action"]} | state)
    return {
        "lists": {path: edited_values(path) for path in LISTS},
        "run": {
            "cache": jobs.cache_values(rt.open_cache("second/cache")),
            "draws": jobs.draw_values(loader.plan),
            "batch": jobs.batch_values(batch),
            "undone": jobs.array_values(undone["action"]),
            "merged": jobs.dataset_values("second/merged"),
        },
    }


def write_files():
    Path("second").mkdir()
    for path in LISTS[:2]:
        Path(path).write_text(TYPED)
    rt.curate(rt.open_dataset(**ROBOT)).save(LISTS[1])
    rt.curate(rt.open_dataset(**ROBOT), speed=1.5).save(LISTS[2])
    run_jobs()
    loader = rt.build_dataloader(RUN | {"output_dir": "second/run"}, start_step=100)
    Path("second/state.json").write_text(json.dumps(loader.state_dict()))
    write.save("second/expected.json", values())
    write.save("second/interface.json", write.interface(FUNCTIONS, COMMANDS, ["curate"]))


def freeze(folder, write_folder):
    """Have a function write a new folder beside the sources, and keep that among the tests."""
    (write.HERE / folder).mkdir()
    os.chdir(shutil.copytree(write.HERE / "stored", jobs.WRITTEN_IN))
    try:
        with tempfile.TemporaryDirectory() as os.environ["RETIME_CACHE_DIR"]:
            jobs.set_file_times("data")
            write_folder()
        unwanted = shutil.ignore_patterns("*lock")
        shutil.copytree(folder, write.HERE / folder, ignore=unwanted, dirs_exist_ok=True)
    finally:
        shutil.rmtree(jobs.WRITTEN_IN)


if __name__ == "__main__":
    assert rt.__version__ == "0.2.0"
    freeze("second", write_files)
