"""A conversion reuses stored statistics of cameras only where the frames bear them out."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.conversion.stored_pixels import MIN_EPISODES
from retime_nb.conversion.video import Encoding
from retime_nb.stats.pixels import NO_PIXELS, Pixels
from retime_nb.stats.stored import stored_episode_stats, stored_stats

ROWS, NUDGE = 20, 0.004  # a nudge is within the tolerance, and shows that a number was reused


@pytest.fixture(scope="module")
def true(tmp_path_factory):
    def recording(number):
        frames = np.zeros((ROWS, 64, 64, 3), np.uint8)
        frames[:, :40] = [200, 100 + number, 30]
        return EpisodeArrays(
            "wave", {"action": np.arange(ROWS, dtype="f4")[:, None]}, {"top": frames}
        )

    folder, episodes = tmp_path_factory.mktemp("true"), map(recording, range(MIN_EPISODES + 2))
    root = write_lerobot_v3(folder / "v3", episodes, Layout(10), Encoding("h264"))
    return rt.convert(root, folder / "v21", "lerobot-v2.1").path


def episode_stats(root, key="top"):
    return [stats[key] for _, _, stats in stored_episode_stats(root)]


def nudged(true, target, change=lambda id, stats: None, episodes=None):
    path = shutil.copytree(true, target) / "meta/episodes_stats.jsonl"
    entries = [json.loads(line) for line in path.read_text().splitlines()[:episodes]]
    for entry in entries:
        for stats in (entry["stats"]["top"], entry["stats"]["action"]):
            stats["mean"] = (np.array(stats["mean"]) + NUDGE).tolist()
        change(entry["episode_index"], entry["stats"]["top"])
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return target


def shifts(root, true):
    pairs = zip(episode_stats(root), episode_stats(true), strict=False)
    return [round(float(np.subtract(a["mean"], b["mean"]).mean()), 9) for a, b in pairs]


def test_confirmed_statistics_are_reused_and_those_of_columns_never(true, tmp_path):
    v3 = rt.convert(nudged(true, tmp_path / "in"), tmp_path / "v3", "lerobot-v3").path
    again = rt.convert(v3, tmp_path / "v21", "lerobot-v2.1", num_episodes=2).path
    assert set(shifts(v3, true)) == set(shifts(again, true)) == {NUDGE}
    assert episode_stats(v3, "action") == episode_stats(true, "action")
    whole, measured = stored_stats(v3)["top"], rt.compute_stats(v3)["top"]
    for name, values in measured.items():
        assert np.allclose(whole[name], values + NUDGE * (name == "mean"), atol=1e-3), name


@pytest.mark.parametrize(
    "wrong",
    [
        lambda stats: {"mean": stats["mean"][::-1]},
        lambda stats: {"std": [0.01] * 3},
        lambda stats: {"max": [255] * 3},
        lambda stats: {"mean": [float("nan")] * 3},
        lambda stats: {"min": "none"},
        lambda stats: {"count": [ROWS * 64 * 64]},
    ],
)
def test_an_episode_with_wrong_statistics_is_measured(true, tmp_path, wrong):
    source = nudged(true, tmp_path / "in", lambda id, stats: id == 1 and stats.update(wrong(stats)))
    copy = rt.convert(source, tmp_path / "out", "lerobot-v3", num_episodes=3).path
    assert shifts(copy, true) == [NUDGE, 0, NUDGE]
    means = [stats["mean"] for stats in episode_stats(copy)]
    assert np.allclose(stored_stats(copy)["top"]["mean"], np.mean(means, axis=0), atol=1e-12)


@pytest.mark.parametrize("options", [{"crf": 20}, {"flip": "horizontal"}, {"edits": "cut"}])
def test_changed_frames_are_measured(true, tmp_path, options):
    if "edits" in options:
        options = {"edits": tmp_path / "edits.yaml"}
        options["edits"].write_text("episodes: {0: {cut: [[0, 2]]}}")
    source = nudged(true, tmp_path / "in")
    copy = rt.convert(source, tmp_path / "out", "lerobot-v3", num_episodes=1, **options).path
    assert episode_stats(copy)[0]["mean"] == rt.compute_stats(copy)["top"]["mean"].tolist()


def test_few_episodes_are_measured(true, tmp_path):
    source = nudged(true, tmp_path / "in", episodes=MIN_EPISODES - 1)
    copy = rt.convert(source, tmp_path / "out", "lerobot-v3", num_episodes=2).path
    assert shifts(copy, true) == [0, 0]


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=5))
def test_stated_moments_merge_as_the_pixels_do(parts):
    rng, total, every = np.random.default_rng(0), NO_PIXELS, []
    for count, is_stated in parts:
        every.append(rng.integers(0, rng.integers(1, 257), (count, 4, 4, 3), np.uint8))
        pixels = Pixels.of(every[-1])
        if is_stated:
            pixels = Pixels(np.ones((3, 256), int), count, stated=pixels.moments())
        total += Pixels.from_json(json.loads(json.dumps(pixels.to_json())))
    assert np.allclose(total.moments(), Pixels.of(np.concatenate(every)).moments())


def test_a_file_of_one_episode_is_copied_whole_only_at_its_own_rate(true, tmp_path):
    same = rt.convert(true, tmp_path / "same", "lerobot-v2.1", num_episodes=1).path
    old, new = (rt.open_dataset(root).episode(0).footage("top") for root in (true, same))
    assert new.span.path.read_bytes() == old.span.path.read_bytes()
    with pytest.warns(rt.RetimeWarning):
        fast = rt.convert(rt.open_dataset(same, fps=20), tmp_path / "fast", "lerobot-v2.1").path
    assert np.allclose(
        rt.open_dataset(fast).episode(0).footage("top").index.times * 20, range(ROWS)
    )


@pytest.mark.parametrize("content", [b"[1]\n", b'{"stats": {"top": 3}}\n', b'{"epi', b"\xff\xfe\0"])
def test_a_damaged_file_of_statistics_does_not_stop_a_conversion(true, tmp_path, content):
    (nudged(true, tmp_path / "in") / "meta/episodes_stats.jsonl").write_bytes(content)
    copy = rt.convert(tmp_path / "in", tmp_path / "out", "lerobot-v3", num_episodes=1).path
    assert shifts(copy, true) == [0]
