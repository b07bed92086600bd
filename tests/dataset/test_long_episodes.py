"""A very long episode fits in memory, and working in blocks changes no result."""

import resource
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import PACKED_DATA, make_dataset

import retime_nb as rt
from retime_nb.dataset import ranges
from retime_nb.stats import summaries


def test_the_statistics_of_a_million_rows_take_under_a_gigabyte(tmp_path, retime_command):
    root = make_dataset(tmp_path / "arm", (9,), "v3.0", camera=None, width=14)
    length = 10**6
    values = pa.FixedSizeListArray.from_arrays(np.tile(np.float32(range(14)), length), 14)
    columns = {"action": values, "observation.state": values, "timestamp": np.arange(length) / 10}
    columns |= dict.fromkeys(["index", "frame_index"], np.arange(length))
    columns |= dict.fromkeys(["episode_index", "task_index"], np.zeros(length, int))
    pq.write_table(pa.table(columns), root / PACKED_DATA)
    done = subprocess.run(
        ["env", "OMP_NUM_THREADS=1", *retime_command, "stats", root],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
    )
    assert done.returncode == 0 and "1,000,000 frames" in done.stdout, done.stderr


@pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
def test_blocks_give_what_the_whole_gives(demo, tmp_path, monkeypatch):
    def results(folder):
        dataset = rt.open_dataset(demo, cameras=[])
        edits = rt.curate(dataset, pace="even")
        idle = rt.score(dataset, folder / "idle", method="idle")
        cues = rt.score(dataset, folder / "cues", vision=False)
        scores = [cache[key].scores.tolist() for cache in (idle, cues) for key in cache]
        return list(edits.values()), scores, rt.compute_stats(dataset).measurements.tables.tolist()

    whole = results(tmp_path / "whole")
    monkeypatch.setattr(ranges, "BLOCK", 7)
    monkeypatch.setattr(summaries, "_MOST_SORTED_VALUES", 200)
    assert results(tmp_path / "blocks") == whole and any(edit.pace for edit in whole[0])
