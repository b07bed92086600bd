"""Two more conversions of `stored/data/arm`. Only release b96caab may run this."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import retime_nb as rt
from retime_nb.conversion.writer import Writer

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    arm = shutil.copytree(HERE.parents[1] / "stored/data/arm", Path(folder, "arm"))

    # Killed in the final step, after its video was moved into place.
    killing = patch.object(Writer, "store_record", side_effect=KeyboardInterrupt)
    with killing, contextlib.suppress(KeyboardInterrupt):
        rt.convert(rt.open_dataset(arm, episodes=[3]), HERE / "sealed", "lerobot-v2.1")

    # At a lower rate, with a validation split and a bad episode.
    (arm / "data/chunk-000/episode_000002.parquet").write_bytes(b"cut short")
    source = rt.open_dataset(arm, episodes="0-3", cameras=[], action_type="position")
    rt.convert(source, HERE / "split", "zarr", resample=5, validation_fraction=0.3, skip_bad=True)

for lock in HERE.rglob("*lock"):
    lock.unlink()
