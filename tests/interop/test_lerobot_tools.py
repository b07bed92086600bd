"""Beside LeRobot's tools that delete, merge and split. `make interop` runs this in two releases."""

import json
import os
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
from builders import CAMERA, PACKED_DATA, edit_columns, make_dataset, shown, writable_copy

import retime_nb as rt
from retime_nb.demo.hub import stand_in_hub

os.environ["HF_HUB_OFFLINE"] = "1"
pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


class Tools:
    """LeRobot's tools, from folders to new folders."""

    def __init__(self, folder):
        from lerobot.datasets import dataset_tools

        self._tools = dataset_tools
        self._new_folders = (folder / f"step{number}" for number in count())

    def open(self, root, **options):
        return self._tools.LeRobotDataset("local/data", root=root, **options)

    def delete(self, root, episodes):
        output = next(self._new_folders)
        return self._tools.delete_episodes(self.open(root), episodes, output, "local/fewer").root

    def merge(self, *roots):
        datasets = [self.open(root) for root in roots]
        return self._tools.merge_datasets(datasets, "local/both", next(self._new_folders)).root

    def split(self, root, *parts):
        splits = {f"part{number}": part for number, part in enumerate(parts)}
        made = self._tools.split_dataset(self.open(root), splits, next(self._new_folders))
        return [dataset.root for dataset in made.values()]

    def encode_anew(self, root, **settings):
        from lerobot.configs import RGBEncoderConfig

        copy = self.open(shutil.copytree(root, next(self._new_folders)))
        return self._tools.reencode_dataset(copy, RGBEncoderConfig(**settings)).root


@pytest.fixture
def lerobot(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "tables")
    return Tools(tmp_path)


def edit_list(path, episodes):
    path.write_text(json.dumps({"episodes": episodes}))
    return path


def assert_merges_both_ways(lerobot, copy, sibling, backend):
    """LeRobot reads from the merged dataset what ReTime reads from each of the two."""
    for roots in ([copy, sibling], [sibling, copy]):
        merged = lerobot.open(lerobot.merge(*roots), video_backend=backend)
        first_row = 0
        for episode in (episode for root in roots for episode in rt.open_dataset(root)):
            for row in (0, 1, len(episode) // 2, len(episode) - 1):
                item = merged[first_row + row]
                assert item["task"] == episode.task
                assert np.array_equal(item["action"], episode.actions[row])
                for camera in episode.dataset.cameras:
                    pixels = item[camera].numpy().transpose(1, 2, 0) * 255
                    assert np.abs(pixels - episode.frames(camera, [row])[0]).mean() < 0.01
            first_row += len(episode)
        assert len(merged) == first_row
    return merged.root


@pytest.mark.parametrize("name", ["cr5_v30", "cr5_v21", "rebot_v30"])
def test_a_real_copy_merges_with_its_siblings(real, lerobot, tmp_path, name):
    sibling = writable_copy(real / name.replace("v21", "v30"), tmp_path / "sibling")
    recorded = rt.open_dataset(sibling)
    # LeRobot finds no frame at the CR5's own timestamps, which the copy's source still has.
    times = np.concatenate([np.arange(len(episode)) / recorded.fps for episode in recorded])
    edit_columns(sibling / PACKED_DATA, timestamp=lambda _: times.astype(np.float32))

    entries = {0: {"cut": [[0, 31], [60, 91]], "speed": [[100, 140, 2]], "task": "wave"}}
    source = rt.open_dataset(
        real / name,
        edits=edit_list(tmp_path / "edits.json", entries),
        episodes=recorded.episode_ids[:2],
        action_type="velocity" if name.startswith("cr5") else "position",
        gripper_dims=[6],
    )
    clean = rt.convert(source, tmp_path / "clean", "lerobot-v3").path
    merged = assert_merges_both_ways(lerobot, clean, sibling, "torchcodec")

    again = rt.convert(rt.open_dataset(merged, cameras=[]), tmp_path / "again", "zarr").path
    origins = [episode.metadata for episode in rt.open_dataset(again)]
    assert origins[0]["source_dataset"] == merged.name
    expected = {"source_dataset": name, "source_episode": 0, "source_frames": "31:60"}
    assert repr({key: origins[len(recorded)][key] for key in expected}) == repr(expected)


@pytest.mark.parametrize(("gop", "backend"), [(2, "torchcodec"), (4, "pyav"), (4, "torchcodec")])
@pytest.mark.parametrize("codec", ["libsvtav1", "h264", "hevc"])
def test_spliced_and_encoded_video_joins_lerobots(lerobot, tmp_path, codec, gop, backend):
    numbered = make_dataset(tmp_path / "numbered", (40, 40))
    in_v3 = rt.convert(numbered, tmp_path / "v3", "lerobot-v3").path
    source = lerobot.encode_anew(in_v3, vcodec=codec, crf=20, g=gop)
    entries = {0: {"cut": [[0, 7]]}, 1: {"speed": [[0, 30, 3]]}}
    edits = edit_list(tmp_path / "edits.json", entries)
    edited = rt.open_dataset(source, edits=edits, action_type="position", gripper_dims=[])
    clean = rt.convert(edited, tmp_path / "clean", "lerobot-v3").path
    merged = rt.open_dataset(assert_merges_both_ways(lerobot, clean, source, backend))
    assert shown(merged.episode(2).frames(CAMERA, range(33))) == list(range(7, 40))


def test_the_copy_of_one_split_merges_with_the_other(recorded, lerobot, tmp_path):
    one, other = lerobot.split(recorded, [0, 1], [2, 3])
    edits = edit_list(tmp_path / "edits.json", {0: {"cut": [[0, 33]]}})
    clean = rt.convert(one, tmp_path / "clean", "lerobot-v3", edits=edits).path
    assert_merges_both_ways(lerobot, clean, other, "torchcodec")


FROM_THE_HUB = """
from lerobot.datasets.lerobot_dataset import LeRobotDataset
dataset = LeRobotDataset("lab/cr5", force_cache_sync=True)
last = dataset[len(dataset) - 1]
print(dataset.num_episodes, len(dataset), last["task"], *last[dataset.meta.video_keys[0]].shape)
"""


def test_lerobot_loads_a_pushed_copy_and_its_update(real, tmp_path, retime_command):
    source = rt.open_dataset(real / "cr5_v21", episodes=[0, 1, 2])
    with stand_in_hub() as hub:
        environment = os.environ | hub.environment | {"HF_HOME": str(tmp_path / "hf")}
        environment["HF_LEROBOT_HOME"] = str(tmp_path / "lerobot")

        def run(*command):
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        for left, entries in [(3, {}), (2, {0: {"drop": "slipped"}})]:
            edits = edit_list(tmp_path / "edits.json", entries | {2: {"task": f"task{left}"}})
            done = rt.convert(source, tmp_path / "clean", "lerobot-v3", edits=edits, update=True)
            run(*retime_command, "push", done.path, "lab/cr5")
            loaded = run(sys.executable, "-c", FROM_THE_HUB).splitlines()[-1]
            assert loaded == f"{left} {done.frames} task{left} 3 480 640"


def test_the_carried_card_gives_the_copys_rows(real, tmp_path):
    import datasets
    from huggingface_hub import DatasetCard
    from lerobot.datasets.utils import create_lerobot_dataset_card

    source = writable_copy(real / "rebot_v30", tmp_path / "rebot")
    info = Tools(tmp_path).open(source).meta.info
    card = create_lerobot_dataset_card(dataset_info=info, license="mit", dataset_description="Ours")
    card.data["dataset_info"] = {"splits": [{"name": "train", "num_bytes": 1, "num_examples": 871}]}
    card.save(source / "README.md")
    edits = edit_list(tmp_path / "edits.json", {0: {"cut": [[0, 71]]}})
    clean = rt.convert(source, tmp_path / "clean", "lerobot-v3", edits=edits).path

    rows = datasets.load_dataset(str(clean), cache_dir=tmp_path / "tables")
    assert rows.num_rows == {"train": 800}
    carried = DatasetCard.load(clean / "README.md")
    assert carried.data.license == "mit" and "Ours" in carried.text and "871" not in carried.text


TAKES = 8
DROPPED = 5
TASKS = {0: "comes back", 6: "relabelled"}
CUT_BY_HAND, HAND_CUT = 2, (40, 55, "a hand in view")
REVIEWED = 4  # a person has taken the tool's cuts away


@pytest.fixture(scope="module")
def recorded(real, tmp_path_factory):
    """Real takes with video, in v3.0."""
    source = rt.open_dataset(real / "cr5_small_v21", episodes=range(TAKES))
    return rt.convert(source, tmp_path_factory.mktemp("cr5") / "cr5", "lerobot-v3").path


@pytest.fixture
def review(recorded, tmp_path, retime):
    return Review(recorded, tmp_path, retime)


class Review:
    """A person's edits of the takes, and what each take should become wherever it lies."""

    def __init__(self, recorded, folder, retime):
        self.path = folder / "edits.yaml"
        self._retime = retime
        self._new_folders = (folder / f"copy{number}" for number in count())
        self._recorded = rt.open_dataset(recorded)
        self.curate(recorded)
        edits = rt.open_edits(self.path, recorded)
        edits[DROPPED].drop = "the cube fell"
        for take, task in TASKS.items():
            edits[take].task = task
        edits[CUT_BY_HAND].cut.append(HAND_CUT)
        assert edits[REVIEWED].is_cut.any()
        edits[REVIEWED].cut, edits[REVIEWED].stops, edits[REVIEWED].reviewed = [], "", True
        edits.save(self.path)
        self.made = rt.open_edits(self.path)

    def curate(self, root):
        done = self._retime("curate", root, "-o", self.path, "--no-vision")
        assert not done.status, done.err
        return done.out + done.err

    def assert_is_read_right(self, root, takes):
        """`takes` has the first number of each episode at `root`."""
        for episode, take in zip(rt.open_dataset(root), takes, strict=True):
            assert np.array_equal(episode.actions, self._recorded.episode(take).actions)
        edits = rt.open_edits(self.path, root)
        expected = []
        for id, take in enumerate(takes):
            assert edits[id].reviewed == (take == REVIEWED)
            assert (HAND_CUT in [cut[:3] for cut in edits[id].cut]) == (take == CUT_BY_HAND)
            if take in (REVIEWED, DROPPED):
                assert edits[id].is_cut.any() == (take == DROPPED)
            if take != DROPPED:
                task = TASKS.get(take, self._recorded.episode(take).task)
                kept = self._recorded.episode(take).actions[~edits[id].is_cut]
                expected += [(task, action.tolist()) for action in kept]
        copy = rt.convert(root, next(self._new_folders), "lerobot-v3", edits=self.path).path
        for dataset in (rt.open_dataset(root, edits=self.path), rt.open_dataset(copy)):
            rows = [(episode.task, row.tolist()) for episode in dataset for row in episode.actions]
            assert rows == expected

    def assert_follows(self, root, takes):
        """Before `curate` has updated the file, and after. Returns what `curate` said."""
        self.assert_is_read_right(root, takes)
        said = self.curate(root)
        stored = rt.open_edits(self.path)
        assert [stored[id].fingerprint for id in stored] == [
            self.made[take].fingerprint for take in takes
        ]
        self.assert_is_read_right(root, takes)
        return said


def test_edits_follow_through_deleting_splitting_and_merging(recorded, review, lerobot):
    fewer = lerobot.delete(recorded, [1, 3])
    said = review.assert_follows(fewer, [0, 2, 4, 5, 6, 7])
    assert "moved" in said and "Gone" in said
    front, back = lerobot.split(fewer, [0, 1, 2], [3, 4, 5])
    review.assert_follows(lerobot.merge(back, front), [5, 6, 7, 0, 2, 4])


def test_the_edits_of_a_take_wait_until_it_comes_back(recorded, review, lerobot):
    away, staying = lerobot.split(recorded, [0, 4, 5], [1, 2, 3, 6, 7])
    review.assert_follows(staying, [1, 2, 3, 6, 7])
    said = review.assert_follows(lerobot.merge(staying, away), [1, 2, 3, 6, 7, 0, 4, 5])
    assert "Back" in said


def test_a_new_encoding_undoes_no_review(recorded, review, lerobot):
    encoded = lerobot.delete(lerobot.encode_anew(recorded, vcodec="h264", crf=33), [1])
    before, after = (rt.open_dataset(root).episode(0) for root in (recorded, encoded))
    assert not np.array_equal(before.frames(CAMERA, [5]), after.frames(CAMERA, [5]))
    assert review.made[REVIEWED].pictures
    review.assert_follows(encoded, [0, 2, 3, 4, 5, 6, 7])


def test_twins_share_edits_until_they_are_given_their_own(recorded, review, lerobot):
    # LeRobot gives a video other ticks when it cuts it, and joins only those with the same.
    front, back = lerobot.split(recorded, [0, 1, 2, 3], [4, 5, 6, 7])
    doubled = lerobot.merge(front, back, lerobot.delete(recorded, [0, 1, 2, 3, 7]))
    review.assert_follows(doubled, [*range(TAKES), 4, 5, 6])

    edits = rt.open_edits(review.path, doubled)
    edits[10].drop = "the second of two"
    edits.save(review.path)
    for deleted, dropped in [([0, 1], [3, 7, 8]), ([6], [5, 8, 9]), ([10], [5, 9])]:
        edits = rt.open_edits(review.path, lerobot.delete(doubled, deleted))
        assert [id for id in edits if edits[id].drop] == dropped


def test_a_typed_list_is_tied_by_curate_and_then_follows(recorded, lerobot, tmp_path, retime):
    path = tmp_path / "typed.yaml"
    path.write_text("episodes:\n  5: {drop: the cube fell}\n  6: {task: relabelled}\n")
    assert not retime("curate", recorded, "-o", path, "--no-vision").status
    edits = rt.open_edits(path, lerobot.delete(recorded, [0, 3]))
    assert [id for id in edits if edits[id].drop] == [3]
    assert [id for id in edits if edits[id].task] == [4]
