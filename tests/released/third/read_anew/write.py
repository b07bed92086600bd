"""Writes this folder with the code of commit b96caab, which had tests/support on its path.

That release took no rate from `lift.hdf5`, and left the columns of `spoken` with the old task.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import h5py
from builders import actions_of, data_file, edit_columns, make_dataset

import retime_nb as rt

HERE = Path(__file__).parent
METHOD = "released_methods:Versioned"


def write_data(folder):
    with h5py.File(folder / "lift.hdf5", "w") as file:
        file.create_group("data").attrs["env_args"] = '{"env_kwargs": {"control_freq": 20}}'
        for id in range(2):
            file[f"data/demo_{id}/actions"] = actions_of(id, 12)
    spoken = make_dataset(folder / "spoken", (12, 12), camera=None)
    for id in range(2):
        edit_columns(data_file(spoken, id), language_instruction=lambda _: ["count"] * 12)
    (folder / "edits.yaml").write_text("episodes: {0: {task: pour}}")


def write(folder):
    write_data(folder)
    entries = {
        "lift": {"path": str(folder / "lift.hdf5")},
        "spoken": {"path": str(folder / "spoken"), "edits": str(folder / "edits.yaml")},
    }
    saved = {}
    for name, entry in entries.items():
        results = folder / "results" / name
        rt.score(rt.open_dataset(**entry), results / "cache", method=METHOD)
        rt.convert(rt.open_dataset(**entry), results / "copy", "zarr")
        config = {
            "datasets": [entry],
            "temporal_proposal_path": str(results / "cache"),
            "valid_anchor_manifest_path": str(results / "manifest.json"),
            "per_device_batch_size": 8,
            "num_workers": 0,
        }
        loader = rt.build_dataloader(config, start_step=3)
        saved[name] = {"config": config, "state": loader.state_dict()}
        saved[name]["frames"] = next(iter(loader))["frame_index"].tolist()
    with_rate = rt.open_dataset(folder / "lift.hdf5", fps=20)
    rt.score(with_rate, folder / "results/lift/cache_with_rate", method=METHOD)
    (folder / "saved.json").write_text(json.dumps(saved))

    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace(str(folder), "$FOLDER"))
    shutil.copytree(folder, HERE, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    sys.path.append(str(HERE.parent / "score_caches"))
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
