"""What release 0.3.0 stores, in format version 2, on the sources of `stored/`.

Only that release may write `fourth/`: `PYTHONPATH=tests python -m released.version_2`.
"""

import json
from itertools import islice
from pathlib import Path

from released import additions, jobs, write

import retime_nb as rt
from retime_nb.demo.hub import stand_in_hub
from retime_nb.publishing.pushing import push_with
from retime_nb.trainers.run_records import write_record

TYPED = "# Monday's takes" + additions.TYPED + f"  5: {{shift: {{{jobs.CAMERA}: 2}}}}  # it lags\n"
LISTS = ["fourth/typed.yaml", "fourth/curated.yaml", "fourth/paced.json"]
EDITED = additions.ROBOT | {"edits": LISTS[1], "cameras": [jobs.CAMERA]}
RUN = additions.RUN | {
    "datasets": [EDITED],
    "temporal_proposal_path": "fourth/frameskip",
    "loss_weight_path": "fourth/idle",
    "valid_anchor_manifest_path": "fourth/manifest.json",
    "validation_fraction": 0.3,
    "balance_tasks": True,
}
PACKS = {"fourth/jpeg": {}, "fourth/raw": {"lossless": True}}
COPIES = {"fourth/clean": "lerobot-v3", "fourth/buffer.zarr": "zarr"}
COMMANDS = [*additions.COMMANDS, "episodes", "export-scores", "push"]
REPOSITORY = "lab/arm"


def convert(target, to, **more):
    return rt.convert(rt.open_dataset(**EDITED, episodes=[0, 1]), target, to, **more)


def run_jobs():
    """Each job that keeps its results. After the first time, none has anything to add."""
    rt.curate(rt.open_dataset(**additions.ROBOT), work_dir="fourth/curating", vision=False)
    edited = rt.open_dataset(**EDITED)
    rt.score(edited, "fourth/frameskip", vision=False)
    rt.score(edited, "fourth/idle", method="idle")
    rt.compute_stats(edited, work_dir="fourth/statistics")
    for folder, settings in PACKS.items():
        rt.pack(RUN, folder, **settings)
    for folder, to in COPIES.items():
        convert(folder, to)


def resumed_values(pack):
    loader = rt.build_dataloader(RUN | {"pack_path": pack})
    loader.load_state_dict(json.loads(Path("fourth/state.json").read_text()))
    (batch,) = islice(loader, 1)
    relative = {key: batch[key] for key in ("action", "observation.state")}
    undone = rt.open_transform("fourth/run", "arm").inverse(relative)
    return {"batch": jobs.batch_values(batch), "undone": jobs.array_values(undone["action"])}


def values():
    """What is read from the stored files."""
    caches = ("fourth/frameskip", "fourth/idle")
    return {
        "lists": {path: additions.edited_values(path) for path in LISTS},
        "caches": {path: jobs.cache_values(rt.open_cache(path)) for path in caches},
        "draws": {"run": jobs.draw_values(rt.DrawPlan.from_config(RUN))},
        "resumed": {pack: resumed_values(pack) for pack in PACKS},
        "copies": {path: jobs.dataset_values(path) for path in COPIES},
    }


def write_lists():
    recorded = rt.open_dataset(**additions.ROBOT)
    for path in LISTS[:2]:
        Path(path).write_text(TYPED)
    rt.open_edits(LISTS[0], recorded).save(LISTS[0])
    rt.curate(recorded, edits=LISTS[1], vision=False).save(LISTS[1])
    rt.curate(recorded, speed=1.5, vision=False).save(LISTS[2])


def write_files():
    Path("fourth").mkdir()
    write_lists()
    run_jobs()
    convert("fourth/unfinished", "lerobot-v3", shard_count=2, shard_index=0)
    loader = rt.build_dataloader(RUN | {"output_dir": "fourth/run"}, start_step=100)
    Path("fourth/state.json").write_text(json.dumps(loader.state_dict()))
    write_record(Path("fourth/run"), loader.plan)
    with stand_in_hub() as hub:
        push_with(hub.api, Path("fourth/clean"), REPOSITORY, public=False, overwrite=False)
    for name, content in hub.repositories[REPOSITORY].files_at().items():
        if name in ("retime_push.json", "README.md"):
            Path("fourth/pushed").mkdir(exist_ok=True)
            Path("fourth/pushed", name).write_bytes(content)
    write.save("fourth/expected.json", values())
    write.save("fourth/interface.json", write.interface(additions.FUNCTIONS, COMMANDS, ["curate"]))


if __name__ == "__main__":
    assert rt.__version__ == "0.3.0"
    additions.freeze("fourth", write_files)
