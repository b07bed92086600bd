"""Windows and valid anchors, against the plain reading of their rules."""

import json
import shutil

import numpy as np
import pytest
from builders import (
    CAMERA,
    actions_of,
    data_file,
    edit_columns,
    make_dataset,
    numbered,
    set_value,
    shown,
    video_file,
    write_video,
)
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.dataset.windows import by_time
from retime_nb.sampling.validity import Inspection


@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=12),
    st.lists(st.integers(-30, 30), min_size=1, max_size=4),
    st.sampled_from([(0, np.float32), (12_345, np.float32), (170_000_000_000, np.float64)]),
)
def test_time_windows_equal_exact_arithmetic(ticks, deltas, clock):
    """In hundredths of a second, ties and distances of exactly the tolerance are common."""
    stamps = ((np.array(ticks) + clock[0]) / 100).astype(clock[1]).astype(np.float64)
    window = by_time(np.arange(len(ticks)), np.array(deltas) / 100, stamps, 0.04)
    for (anchor, offset), row in np.ndenumerate(window.rows):
        query = ticks[anchor] + deltas[offset]
        assert row == min(range(len(ticks)), key=lambda r: (abs(ticks[r] - query), ticks[r]))
        far = abs(ticks[row] - query) > 4
        inside = min(ticks) <= query <= max(ticks)
        assert window.is_pad[anchor, offset] == (far and not inside)
        assert window.out_of_sync[anchor, offset] == (far and inside)


def test_windows_stay_in_their_episode(tmp_path):
    episode = rt.open_dataset(make_dataset(tmp_path, version="v3.0")).episode(1)
    sample = episode.window(1, {CAMERA: [-0.3, -0.1, 0], "action": [0, 2.9, 3.0]})
    assert shown(sample[CAMERA]) == [1000, 1000, 1001]
    assert np.array_equal(sample["action"], actions_of(1, 31)[[1, 30, 30]])
    assert sample[f"{CAMERA}_is_pad"].tolist() == [True, False, False]
    assert sample["action_is_pad"].tolist() == [False, False, True]


def anchors_of(plan):
    draws = plan.draws(np.arange(plan.epoch_draws))
    return sorted(zip(draws.episode.tolist(), draws.frame.tolist(), strict=True))


def test_a_hole_in_time_is_raised_directly_and_left_out_of_training(tmp_path):
    root = make_dataset(tmp_path, (5,), camera=None, timestamps=lambda _: [0, 0.1, 0.5, 0.6, 0.7])
    run = {"datasets": [root], "delta_timestamps": {"action": [0, 0.1]}, "window_align": "time"}
    with pytest.raises(rt.SynchronizationError, match=r"\+0.1 s from frame 1"):
        rt.open_dataset(root).episode(0).window(1, run["delta_timestamps"], "time")
    with pytest.warns(rt.RetimeWarning, match="1 out_of_sync"):
        assert anchors_of(rt.DrawPlan.from_config(run)) == [(0, 0), (0, 2), (0, 3), (0, 4)]


@pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
@given(
    st.sets(st.integers(0, 11), max_size=3),
    st.lists(st.integers(-3, 3), min_size=1, max_size=3),
    st.booleans(),
    st.integers(0, 3),
)
def test_anchors_are_the_frames_with_usable_windows(tmp_path_factory, bad, offsets, pad, drop):
    root = make_dataset(tmp_path_factory.mktemp("anchors"), (12, 12), camera=None)
    for row in bad:
        set_value(data_file(root, 1), "action", row, float("nan"))
    run = {"delta_timestamps": {"action": [o / 10 for o in offsets]}, "drop_n_last_frames": drop}
    plan = rt.DrawPlan.from_config({"datasets": [root], "pad": pad, **run})
    expected = [
        (episode, frame)
        for episode in (0, 1)
        for frame in range(12 - drop)
        if pad or all(0 <= frame + o < 12 for o in offsets)
        if not episode or not any(min(max(frame + o, 0), 11) in bad for o in offsets)
    ]
    assert anchors_of(plan) == expected
    assert sum(plan.left_out[root.name].values()) == 24 - len(expected)


def test_each_cause_is_counted(tmp_path):
    root = make_dataset(tmp_path / "arm", (20,) * 6)
    video_file(root, 0).unlink()
    write_video(video_file(root, 1), map(numbered, range(10)))  # the camera stopped halfway
    data_file(root, 2).write_text("PAR1")
    edit_columns(data_file(root, 3), action=lambda rows: [row[:6] for row in rows])
    set_value(data_file(root, 4), "observation.state", 5, 1e300)  # infinite as float32
    with pytest.warns(rt.RetimeWarning, match=r"episodes 0, 1, 2, 3, 4.*is missing"):
        plan = rt.DrawPlan.from_config({"datasets": [root]})
    assert plan.left_out == {"arm": {"no_video": 29, "unreadable": 40, "non_finite": 1}}
    with pytest.raises(rt.DataError, match=r"no usable frame.*20 no_video"):
        rt.DrawPlan.from_config({"datasets": [{"path": root, "episodes": [0]}]})
    without = {"datasets": [{"path": root, "episodes": [4]}], "exclude_keys": ["observation.state"]}
    assert rt.DrawPlan.from_config(without).epoch_draws == 20


@pytest.fixture
def inspected(monkeypatch):
    """The episodes that get read."""
    ids = []
    original = Inspection.__init__

    def counting(self, episode, *more):
        ids.append(episode.id)
        original(self, episode, *more)

    monkeypatch.setattr(Inspection, "__init__", counting)
    return ids


def test_a_named_manifest_survives_a_copy_and_refuses_a_change(tmp_path, inspected):
    root = make_dataset(tmp_path / "arm")
    path = tmp_path / "valid_anchor_manifest.json"
    run = {"datasets": [root], "valid_anchor_manifest_path": path}
    before = anchors_of(rt.DrawPlan.from_config(run))
    assert json.loads(path.read_text())["datasets"]["arm"]["anchors"]["stops"] == [20, 31, 25]
    assert anchors_of(rt.DrawPlan.from_config(run)) == before and inspected == [0, 1, 2]

    copy = shutil.copytree(root, tmp_path / "b/arm", copy_function=shutil.copyfile)
    assert anchors_of(rt.DrawPlan.from_config(run | {"datasets": [copy]})) == before
    stored = path.read_bytes()
    with pytest.raises(rt.RetimeError, match=r"stale.*pad is True there and False here"):
        rt.DrawPlan.from_config(run | {"pad": False})
    write_video(video_file(root, 2), map(numbered, range(100, 125)))
    with pytest.raises(rt.RetimeError, match=r"stale.*1 changed \(2\).*migration_path"):
        rt.DrawPlan.from_config(run)
    assert path.read_bytes() == stored


def test_migration_rechecks_only_what_changed(tmp_path, inspected):
    root = make_dataset(tmp_path / "arm", (9,) * 5)
    old = tmp_path / "old.json"
    new = tmp_path / "new.json"
    rt.DrawPlan.from_config(
        {"datasets": [{"path": root, "episodes": "0-3"}], "valid_anchor_manifest_path": old}
    )
    stored = old.read_bytes()
    moved = root.rename(tmp_path / "renamed")
    set_value(data_file(moved, 1), "action", 4, float("nan"))
    inspected.clear()
    run = {"datasets": [{"path": moved, "exclude_episodes": [0]}]}
    paths = {"valid_anchor_manifest_path": new, "valid_anchor_manifest_migration_path": old}
    with pytest.warns(rt.RetimeWarning) as caught:
        plan = rt.DrawPlan.from_config(run | paths)
        assert inspected == [1, 4] and old.read_bytes() == stored
        assert anchors_of(plan) == anchors_of(rt.DrawPlan.from_config(run))
    assert "2 episodes unchanged, 1 added (4), 1 changed (1), 1 removed (0)" in str(
        caught[0].message
    )


def test_the_default_manifest_follows_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))
    root = make_dataset(tmp_path / "arm", camera=None)
    assert rt.DrawPlan.from_config({"datasets": [root]}).epoch_draws == 76
    set_value(data_file(root, 1), "action", 4, float("nan"))
    for _ in range(2):
        with pytest.warns(rt.RetimeWarning):
            assert rt.DrawPlan.from_config({"datasets": [root]}).epoch_draws == 75
        (path,) = (tmp_path / "cache").rglob("valid_anchor_manifest.json")
        path.write_text("{")
    with pytest.raises(rt.UsageError, match="inside the dataset"):
        rt.DrawPlan.from_config({"datasets": [root], "valid_anchor_manifest_path": root})
