"""Depth and messages beside the real LeRobot 0.6.1, which records them and reads our copies."""

import os

import numpy as np
import pytest
from depth_datasets import DEPTH, EVENTS, PLAN, annotated, metres, numbers, stored_as

import retime_nb as rt

os.environ["HF_HUB_OFFLINE"] = "1"
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


def theirs(root, unit="mm"):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/data", root=root, depth_output_unit=unit, video_backend="pyav")


def depth_of(root, unit):
    dataset = theirs(root, unit)
    return np.stack([dataset[row][DEPTH].numpy() for row in range(len(dataset))])


@pytest.mark.parametrize("dtype", ["video", "image"])
@pytest.mark.parametrize(("values", "unit"), [(numbers, "mm"), (metres, "m")])
def test_depth_as_lerobot_records_it(tmp_path, dtype, values, unit):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    axes, root = ["height", "width", "channels"], tmp_path / "recorded"
    features = {"action": {"dtype": "float32", "shape": (2,), "names": None}}
    features[DEPTH] = {"dtype": dtype, "shape": (32, 40, 1), "names": axes}
    features[DEPTH]["info"] = {"is_depth_map": True}
    recorder = LeRobotDataset.create("local/data", 10, features=features, root=root)
    for id in range(2):
        for row, frame in enumerate(values(id)):
            recorder.add_frame({"action": np.full(2, row, "f4"), DEPTH: frame, "task": "look"})
        recorder.save_episode()
    recorder.finalize()

    dataset, expected = rt.open_dataset(root), depth_of(root, unit)
    samples = rt.build_dataloader({"datasets": [root], "per_device_batch_size": 1}).dataset
    for sample in (samples[draw] for draw in range(12)):  # LeRobot reckons in float32
        assert np.allclose(sample[DEPTH], expected[sample["index"]], 0, 1 if unit == "mm" else 1e-5)
    stats = rt.compute_stats(dataset)[DEPTH]
    assert np.allclose(stats["mean"], theirs(root, unit).meta.stats[DEPTH]["mean"], rtol=1e-3)
    assert not [finding for finding in rt.check(root).findings if finding.subject == DEPTH]
    for name, flip, step in [("copy", None, 1), ("flipped", "vertical", -1)]:
        copy = rt.convert(dataset, tmp_path / name, "lerobot-v3", flip=flip).path
        assert np.array_equal(depth_of(copy, unit), expected[:, :, ::step])
        assert rt.open_dataset(copy).features[DEPTH].dtype == dtype


def test_lerobot_reads_depth_from_hdf5(tmp_path):
    path, values, unit = stored_as("hdf5", tmp_path / "source")
    copy = rt.convert(rt.open_dataset(path, fps=10), tmp_path / "copy", "lerobot-v3").path
    assert np.array_equal(
        depth_of(copy, unit), np.vstack([values(0), values(1)]).transpose(0, 3, 1, 2)
    )


def test_lerobot_reads_our_messages_and_we_read_its(tmp_path):
    from lerobot.datasets.language_render import active_at

    source = annotated(tmp_path / "source")
    dataset = theirs(copy := rt.convert(source, tmp_path / "copy", "lerobot-v3").path)
    for row in range(16):
        assert dataset[row]["language_persistent"] == PLAN
        assert dataset[row]["language_events"] == EVENTS.get(row, [])
    dataset.hf_dataset.with_format(None).to_parquet(copy / "data/chunk-000/file-000.parquet")
    episode = rt.open_dataset(copy).episode(0)
    assert list(episode["language_events"]) == [EVENTS.get(row, []) for row in range(8)]
    assert list(episode["language_persistent"]) == [PLAN] * 8

    (edits := tmp_path / "edits.yaml").write_text("episodes: {0: {cut: [[0, 2]]}}")
    cut = theirs(rt.convert(source, tmp_path / "cut", "lerobot-v3", edits=edits).path)
    active = [
        active_at(item["timestamp"].item(), persistent=item["language_persistent"], style="subtask")
        for item in (cut[row] for row in range(6))
    ]
    assert [message["content"] for message in active] == [
        "reach",
        "grasp",
        "grasp",
        "lift",
        "lift",
        "lift",
    ]
