"""The v3.0 writer, read back by plain pyarrow and PyAV as well as by our reader."""

import json

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import actions_of, numbered, shown

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.conversion.video import Encoding

LENGTHS = (70, 1, 90, 33)


def recordings():
    for id, length in enumerate(LENGTHS):
        frames = np.stack([numbered(1000 * id + row) for row in range(length)])
        yield EpisodeArrays(f"task {id % 2}", {"action": actions_of(id, length)}, {"top": frames})


@pytest.mark.parametrize("codec", ["h264", "av1"])
@pytest.mark.parametrize("megabytes", [100, 1e-4])
def test_round_trip(tmp_path, codec, megabytes):
    sizes = {"data_file_mb": megabytes, "video_file_mb": megabytes, "files_per_chunk": 2}
    layout = Layout(30, **sizes)
    root = write_lerobot_v3(tmp_path / "out", recordings(), layout, Encoding(codec, gop=25))
    assert (len(list(root.rglob("*.mp4"))) > 1) == (megabytes < 1)
    for episode, source in zip(rt.open_dataset(root), recordings(), strict=True):
        assert np.array_equal(episode.actions, source.columns["action"])
        assert shown(episode["top"]) == shown(source.cameras["top"]) and episode.task == source.task
        span = episode.video_span("top")
        with av.open(str(span.path)) as container:
            keys = [float(p.pts * p.time_base) for p in container.demux() if p.is_keyframe]
        assert min(abs(key - span.start) for key in keys) < 1e-6

    rows = [pq.ParquetFile(path).read() for path in sorted((root / "data").rglob("*.parquet"))]
    assert [i for table in rows for i in table["index"].to_pylist()] == list(range(sum(LENGTHS)))
    stats = json.loads((root / "meta/stats.json").read_text())
    actions = np.concatenate([source.columns["action"] for source in recordings()])
    assert np.allclose(stats["action"]["q99"], np.quantile(actions, 0.99, axis=0))
    assert np.shape(stats["top"]["mean"]) == (3, 1, 1)


def test_an_unfinished_dataset_never_opens(tmp_path):
    odd = EpisodeArrays("odd", {"action": np.zeros((3, 2))})
    with pytest.raises(rt.DataError, match="Episode 4 differs"):
        write_lerobot_v3(tmp_path / "out", [*recordings(), odd], Layout(30))
    assert not (tmp_path / "out").exists()
    assert len(rt.open_dataset(write_lerobot_v3(tmp_path / "out", [odd], Layout(30)))) == 1


@pytest.mark.parametrize("room", [0, 150, 10**6])
def test_quantiles_are_exact_whether_or_not_the_rows_are_kept(tmp_path, monkeypatch, room):
    monkeypatch.setattr("retime_nb.stats.running.BATCH_VALUES", room)
    actions = np.random.default_rng(0).normal(size=(4, 10, 2))
    episodes = (EpisodeArrays("wave", {"action": rows}) for rows in actions)
    root = write_lerobot_v3(tmp_path / "out", episodes, Layout(10))
    stored = json.loads((root / "meta/stats.json").read_text())["action"]
    assert stored["q90"] == np.quantile(np.vstack(actions), 0.9, axis=0).tolist()
