"""Writes this folder's runs and manifests, with the code of commit b96caab."""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import retime_nb as rt
from retime_nb.data.fingerprints import hash_arrays, old_anchors_fingerprint
from retime_nb.sampling import validity

HERE = Path(__file__).parent
EDITS = {id: {"cut": [[7, 9]]} for id in range(6)} | {1: {"cut": [[7, 9]], "speed": [[10, 24, 2]]}}


def first_form(inspection, stored=""):
    checksums = [footage.checksums() for footage in inspection.cameras]
    more = [inspection.times, *checksums, *inspection.has_frame.values()]
    present = hash_arrays(inspection.episode.actions)
    return old_anchors_fingerprint(present, inspection.columns, inspection.task, *more)


def write(folder):
    arm = shutil.copytree(HERE.parents[1] / "stored/data/arm", folder / "arm")
    (folder / "edits.json").write_text(json.dumps({"episodes": EDITS}))
    entry = {"path": str(arm), "edits": str(folder / "edits.json"), "action_type": "position"}
    config = {
        "datasets": [entry],
        "validation_fraction": 0.25,
        "normalize": {"action": "mean_std"},
        "per_device_batch_size": 8,
        "num_workers": 0,
        "output_dir": str(folder / "run"),
    }
    loader = rt.build_dataloader(config, start_step=3)
    saved = {"config": config, "state": loader.state_dict()}
    batch = next(iter(loader))
    saved["batch"] = {
        key: batch[key].tolist() for key in ("episode_index", "frame_index", "action")
    }
    saved["validation_episodes"] = loader.plan.validation_episodes
    (folder / "saved.json").write_text(json.dumps(saved))

    for sample_format in ("lerobot", "starvla"):
        run = {"datasets": [{"path": arm, "align": "time"}], "sample_format": sample_format}
        path = folder / f"later_{sample_format}.json"
        rt.DrawPlan.from_config(run | {"valid_anchor_manifest_path": path})
        with mock.patch.object(validity, "episode_fingerprint", first_form):
            path = folder / f"first_{sample_format}.json"
            rt.DrawPlan.from_config(run | {"valid_anchor_manifest_path": path})

    (HERE / "run").mkdir(exist_ok=True)
    for pattern in ("[!.]*.json", "run/retime_config.yaml", "run/valid_anchor_manifest.json"):
        for path in folder.glob(pattern):
            text = path.read_text().replace(str(folder), "$FOLDER")
            (HERE / path.relative_to(folder)).write_text(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
