"""Unfinished conversions of `stored/data/arm`. Only release b96caab may run this.

The first of two shards has run, which has the episodes 0 and 5.
"""

import json
import shutil
import tempfile
from pathlib import Path

import retime_nb as rt

HERE = Path(__file__).parent
FIRST_SHARD = {"shard_count": 2, "shard_index": 0}
FORMS = {
    "video": {"to": "lerobot-v3", "codec": "h264", "crf": 25},
    "images": {"to": "lerobot-v2.1", "codec": "images"},
    "zarr": {"to": "zarr", "resize": "16x16"},
}

with tempfile.TemporaryDirectory() as folder:
    arm = shutil.copytree(HERE.parents[1] / "stored/data/arm", Path(folder, "arm"))

    # Frames 5 to 8 of each episode.
    cuts = {id: {"cut": [[0, 5], [9, len(rt.open_dataset(arm).episode(id))]]} for id in (0, 1, 5)}
    edits = HERE / "parts_edits.json"
    edits.write_text(json.dumps({"episodes": cuts}) + "\n")
    for name, settings in FORMS.items():
        source = rt.open_dataset(arm, episodes=[0, 1, 5], edits=edits)
        rt.convert(source, HERE / f"parts_{name}", **settings, **FIRST_SHARD)

    (arm / "data/chunk-000/episode_000005.parquet").write_bytes(b"cut short")
    source = rt.open_dataset(arm, episodes=[0, 1, 5], cameras=[])
    rt.convert(source, HERE / "parts_bad", "zarr", skip_bad=True, **FIRST_SHARD)

for lock in HERE.rglob("*lock"):
    lock.unlink()
