"""What `curate` cuts and flags, on simulated takes with known faults and on real robots."""

import json
import time

import numpy as np
import pyarrow as pa
import pytest
import yaml
from builders import (
    CAMERA,
    data_file,
    edit_columns,
    make_dataset,
    rows_of,
    set_value,
    snapshot,
    video_file,
    write_table,
)
from robots import GRASP, LEAD_IN, PAUSE, TAIL, Take, at_times, take, written

import retime_nb as rt
from retime_nb.curation import rule
from retime_nb.dataset import changes
from retime_nb.dataset.ranges import true_ranges
from retime_nb.edits.described import robot_of

NAMES = ["pan", "lift", "elbow", "flex", "roll", "gripper"]


def cut(edits, id):
    return edits[id].durations == 0


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return written(tmp_path_factory.mktemp("arm") / "arm", [take(n) for n in range(6)], NAMES)


@pytest.mark.parametrize("kind", ["position", "velocity", "delta"])
def test_dead_time_goes_and_work_stays(tmp_path, kind):
    takes = [take(n, kind, steady=kind == "delta") for n in range(3)]
    edits = rt.curate(written(tmp_path / "d", takes))
    gone = cut(edits, 0)
    assert [removed.reason for removed in edits[0].cut] == ["lead-in", "pause", "tail"]
    assert not edits.flagged
    assert gone[LEAD_IN].all() and gone[PAUSE[3] : PAUSE[-1]].all() and gone[TAIL[4] :].all()
    assert not gone[GRASP[7] : GRASP[16]].any() and edits[0].is_stop[GRASP[17] : GRASP[-1]].all()
    assert gone[takes[0].travelling].mean() <= (0 if kind == "delta" else 0.03)


def test_strength_says_how_much_is_cut(arm):
    left = [
        rt.curate(arm, strength=strength).totals()["frames_after"] for strength in (0, 0.5, 1, 3)
    ]
    assert left[0] == 6 * len(take(0).action) and left == sorted(set(left), reverse=True)


def test_a_robot_that_still_follows_its_command_is_not_cut(tmp_path):
    edits = rt.curate(written(tmp_path / "d", [take(n, lag=14) for n in range(3)]))
    assert not cut(edits, 0)[PAUSE[:12]].any() and cut(edits, 0)[PAUSE[25]]


@pytest.mark.parametrize("ball", [0, 0.01])
def test_short_stops_of_a_settling_robot_go_unless_something_passes(tmp_path, ball):
    stops, takes = [range(40, 56), range(130, 150)], []
    for seed in range(3):
        steps = (
            np.random.default_rng(seed).uniform(0.5, 1, 3) * np.sin(np.arange(240) / 30)[:, None]
        )
        steps[[*stops[0], *stops[1]]] = 0
        closed, state = (np.arange(240) >= 150).astype(float), np.zeros((240, 5))
        wanted = np.column_stack([0.02 * steps.cumsum(axis=0), closed])
        for row in range(1, 240):  # the arm lags, and the fingers take 20 frames
            way = wanted[row - 1] - state[row - 1, :4]
            state[row, :4] = state[row - 1, :4] + [*0.25 * way[:3], min(way[3], 0.05)]
        state[:, 4] = ball * np.clip(np.arange(240) - 36, 0, 24)
        takes.append(Take(np.column_stack([0.02 * steps, closed]), state, steps.any(axis=1)))
    edits = rt.curate(path := written(tmp_path / "d", takes))
    gone = cut(edits, 0)
    assert "observation.state[3]: gripper position" in str(edits.robot)
    assert gone[stops[0]].sum() == 0 if ball else gone[stops[0]].sum() >= 5
    assert gone[stops[1]].sum() >= 8 and not gone[150:175].any()
    for edit in edits.values():  # as a person's cuts, they split nothing
        edit.seal = None
    edits.save(tmp_path / "edits.yaml")
    assert len(rt.open_dataset(path, edits=edits.path)) == 3


def scene(recording, ball=range(0)):
    """A camera that sees the first joint, and in the frames `ball` something that rolls."""
    frames = np.full((len(recording.state), 64, 96, 3), 180, np.uint8)
    for row, frame in enumerate(frames):
        left = int(20 * recording.state[row, 0] + 0.5) % 80
        frame[5:25, left : left + 12] = 30
        left = np.clip(row - ball.start, 0, len(ball))
        frame[50:56, left : left + 6] = 220, 40, 40
    return frames


def test_waiting_for_something_that_moves_is_kept(tmp_path):
    takes = [take(n) for n in range(3)]
    cameras = [scene(takes[0]), scene(takes[1], PAUSE), scene(takes[2], LEAD_IN[30:])]
    edits = rt.curate(written(tmp_path / "seen", takes, NAMES, cameras))
    assert cut(edits, 0)[PAUSE[10] : PAUSE[-5]].all() and not cut(edits, 1)[PAUSE].any()
    assert cut(edits, 2)[:20].all() and not cut(edits, 2)[LEAD_IN[32:]].any()
    assert "a picture moves" in edits.notes[0]

    for recording, rolls in zip(takes, (0, 1, 0), strict=True):
        ball = np.clip(np.arange(len(recording.state)) - PAUSE.start, 0, len(PAUSE)) / 100 * rolls
        recording.state = np.column_stack([recording.state, ball])
    edits = rt.curate(written(tmp_path / "measured", takes))
    assert cut(edits, 0)[PAUSE[10]] and not cut(edits, 1)[PAUSE].any()


def test_a_sensor_that_never_rests_is_named_and_the_advice_works(tmp_path, retime):
    takes = [take(n) for n in range(3)]
    for recording in takes:
        warming = 20 + np.arange(len(recording.state)) / 1000
        recording.state = np.column_stack([recording.state, warming])
    dataset, path = written(tmp_path / "d", takes), tmp_path / "edits.yaml"
    assert "since observation.state.6 moves" in retime("curate", dataset, "-o", path).out
    assert not rt.open_edits(path)[0].cut
    path.write_text(path.read_text().replace("[6]: position (guessed)", "[6]: other"))
    assert "moves in them" not in retime("curate", dataset, "-o", path).out
    assert cut(rt.open_edits(path), 0)[LEAD_IN].all()


def test_each_bad_take_is_flagged_with_its_frames_and_only_the_unusable_is_dropped(tmp_path):
    takes = [take(n) for n in range(20)]
    takes[1].action[230:240, 5] = 1 - takes[1].action[230:240, 5].round()
    takes[1].action[260:280, 5] = 0
    takes[2].action[:, 5], takes[2].state[:, 5] = 0, 0.08
    takes[3].state[130:, 2] += 0.4
    takes[4].action[80, 1] += 0.8
    takes[5] = Take(np.degrees(takes[5].action), np.degrees(takes[5].state), None)
    takes[6] = takes[0]
    takes[7].action[200, 3] = np.nan
    takes[8] = at_times(takes[8], np.arange(0, 440, 0.4))
    takes[9].action[:, 0] += 3
    takes[9].state[:, 0] += 3
    takes[10] = Take(*(rows[:40] for rows in (takes[10].action, takes[10].state)), None)
    edits = rt.curate(written(tmp_path / "d", takes, NAMES))

    expected = [
        "more grasps",
        "fewer grasps",
        "elbow jumps by 0.4",
        "lift spikes by 0.8",
        "other units",
    ]
    expected += [
        "same actions as episode 0",
        "NaN",
        "unusually long",
        "another calibration",
        "does not move",
    ]
    for id, words in enumerate(expected, 1):
        assert any(words in flag for flag in edits[id].flags), (id, edits[id].flags)
    assert {edit.id for edit in edits.flagged} == set(range(1, 11)) and edits.flagged[0].id == 7
    assert edits[3].flags[0].frames == (129, 131) and edits[4].flags[0].frames == (79, 82)
    assert [id for id in edits if edits[id].drop] == [7] and not edits[5].cut and not edits[10].cut


def test_black_frozen_and_missing_video(tmp_path):
    takes = [take(n) for n in range(5)]
    cameras = [scene(recording) for recording in takes]
    cameras[1][200:], cameras[2][:] = 0, cameras[2][0]
    rt.convert(
        written(tmp_path / "v3", takes, NAMES, cameras), path := tmp_path / "d", "lerobot-v2.1"
    )
    video_file(path, 3).unlink()
    data_file(path, 4).write_bytes(b"PAR1")
    edits = rt.curate(path)
    assert "black" in edits[1].flags[0] and edits[1].flags[0].frames[0] in range(200, 232)
    assert "frozen" in edits[2].flags[0] and not edits[0].flags
    assert [id for id in edits if edits[id].drop] == [3, 4] and str(tmp_path) not in edits[3].drop
    edits.save(tmp_path / "edits.yaml")
    assert rt.open_dataset(path, edits=tmp_path / "edits.yaml").episode_ids == [0, 1, 2]


def test_a_fault_of_most_episodes_drops_none(tmp_path):
    path = make_dataset(tmp_path / "d", lengths=[20] * 5)
    for id in range(1, 5):
        video_file(path, id).unlink()
    edits = rt.curate(path)
    assert not any(edit.drop for edit in edits.values()) and "4 of 5 episodes" in edits.notes[0]


# Running it again


def rerun(retime, dataset, path, change, *more):
    content = yaml.safe_load(path.read_text())
    change(content["episodes"])
    path.write_text(yaml.safe_dump(content))
    done = retime("curate", dataset, "-o", path, *more)
    assert done.status == 0, done.err
    return rt.open_edits(path)


def test_a_persons_edits_survive_and_the_tools_are_replaced(arm, tmp_path, retime):
    before = snapshot(arm)
    path = tmp_path / "edits.yaml"
    assert retime("curate", arm, "-o", path).status == 0
    first = path.read_bytes()
    assert retime("curate", arm, "-o", path).status == 0 and path.read_bytes() == first

    def change(episodes):
        episodes[0]["cut"].append([170, 180, "a wobble"])
        episodes[1] |= {"drop": "wrong cube", "task": "lift it", "speed": [[60, 100, 2]]}
        del episodes[2]["cut"][1]
        episodes[3]["cut"][0][1] = 20
        episodes[4] = {"cut": [[0, 5]]}

    for edits in (
        rerun(retime, arm, path, change, "--strength", 3),
        rerun(retime, arm, path, len, "--strength", 3),
    ):
        bold = rt.curate(arm, strength=3)
        assert edits[0].cut == sorted([*bold[0].cut, (170, 180, "a wobble", "person")])
        assert (edits[1].drop, edits[1].task, edits[1].durations[70]) == (
            "wrong cube",
            "lift it",
            0.5,
        )
        assert (
            edits[2].reviewed and not cut(edits, 2)[PAUSE].any() and cut(edits, 3)[:40].sum() == 20
        )
        assert edits[4].cut == sorted([*bold[4].cut, (0, 5, "", "person")]) and edits[5] == bold[5]

    subset = rerun(
        retime, arm, path, len, "--episodes", 5, "--strength", 0, "--state-keys", "action"
    )
    assert not subset[5].cut and subset[0].cut == edits[0].cut and subset[2].reviewed
    assert len(rt.open_dataset(arm, edits=path)) == 6 and snapshot(arm) == before


def test_a_restored_episode_stays_restored(tmp_path, retime):
    takes = [take(n) for n in range(3)]
    takes[1].state[5, 0] = np.nan
    dataset, path = written(tmp_path / "d", takes), tmp_path / "edits.yaml"
    rt.curate(dataset).save(path)
    assert "NaN" in rt.open_edits(path)[1].drop
    assert rerun(retime, dataset, path, lambda episodes: episodes[1].pop("drop"))[1].drop is None


def test_the_output_replaces_nothing_else(arm, tmp_path, retime):
    (config := tmp_path / "run.yaml").write_text("datasets: [arm]\n")
    for output in (config, arm / "meta/info.json", arm / "edits.yaml"):
        before = output.exists() and output.read_bytes()
        assert retime("curate", arm, "-o", output).status == 2
        assert (output.exists() and output.read_bytes()) == before


def test_shards_give_the_same_list_and_resume(arm, tmp_path, retime, monkeypatch):
    call = ["curate", arm, "--work-dir", tmp_path / "work", "--json", "-o"]
    done = retime(*call, tmp_path / "no.yaml", "--shard-count", 2, "--shard-index", 1)
    assert done.status == 0 and not (tmp_path / "no.yaml").exists()
    assert (tmp_path / "work/shard_01_of_02.ipynb").exists()

    read, take_of = [], rule.take_of
    monkeypatch.setattr(rule, "take_of", lambda *given: read.append(given) or take_of(*given))
    assert json.loads(retime(*call, tmp_path / "sharded.yaml").out)["episodes"] == 6
    assert 0 < len(read) < 6
    retime("curate", arm, "-o", tmp_path / "whole.yaml")
    assert (tmp_path / "sharded.yaml").read_bytes() == (tmp_path / "whole.yaml").read_bytes()
    bolder = rt.curate(arm, strength=2, work_dir=tmp_path / "work")
    assert dict(bolder) == dict(rt.curate(arm, strength=2))


@pytest.mark.parametrize("in_shards", [False, True])
def test_a_new_list_opens_without_reading_the_data_again(arm, tmp_path, monkeypatch, in_shards):
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))
    rt.curate(arm, work_dir=tmp_path / "work" if in_shards else None).save(tmp_path / "edits.yaml")
    monkeypatch.setattr(changes, "fingerprint", None)
    assert len(rt.open_dataset(arm, edits=tmp_path / "edits.yaml")) == 6


@pytest.mark.parametrize("in_shards", [False, True])
def test_a_file_that_changes_while_curating_is_not_vouched_for(tmp_path, monkeypatch, in_shards):
    root, take_of = make_dataset(tmp_path / "arm", camera=None), rule.take_of
    dataset = rt.open_dataset(root)
    # With this, only the moment at which the stamp is taken can tell that a file has changed.
    dataset.opened_ns = time.time_ns() + 10**12

    def change_the_first_at_the_last(look, *more):
        if look.episode.id == 2:
            set_value(data_file(root, 0), "action", 3, 7.0)
        return take_of(look, *more)

    monkeypatch.setattr(rule, "take_of", change_the_first_at_the_last)
    edits = rt.curate(dataset, work_dir=tmp_path / "work" if in_shards else None)
    edits.save(tmp_path / "edits.yaml")
    with pytest.raises(rt.DataError, match="other data: the episodes 0 "):
        rt.open_dataset(root, edits=tmp_path / "edits.yaml")


def test_why_an_episode_is_unusable_is_said_without_any_path(tmp_path):
    root = make_dataset(tmp_path / "arm", [20] * 12)
    set_value(data_file(root, 0), "action", 3, float("nan"))
    write_table(data_file(root, 1), pa.table(rows_of(1, 0)))
    edit_columns(data_file(root, 9), action=lambda rows: [[*row, 0.0] for row in rows])
    data_file(root, 3).write_bytes(b"PAR1")
    video_file(root, 4).unlink()
    edits = rt.curate(root)
    assert {id: edit.drop for id, edit in edits.items() if edit.drop} == {
        0: "'action' is NaN or infinite in 1 rows, first in row 3",
        1: "The episode has no rows",
        9: "A part of it cannot be read; `retime check` says why",
        3: "A part of it cannot be read; `retime check` says why",
        4: f"{CAMERA} cannot be read; `retime check` says why",
    }
    assert dict(rt.curate(root, work_dir=tmp_path / "work")) == dict(edits)


# Real robots


@pytest.mark.parametrize(("options", "share"), [({}, 0.6), ({"gripper_dims": "none"}, 0.4)])
def test_g1_loses_its_swaying_lead_ins(real, options, share):
    dataset = rt.open_dataset(real / "g1_tables_v21", **options)
    edits, waits, gone = rt.curate(dataset), 0, 0
    for episode in dataset:
        arms = episode["observation.state"][:, :14]
        waits += (first := (np.abs(arms - arms[0]).max(axis=1) > 0.1).argmax())
        gone += cut(edits, episode.id)[:first].sum()
        assert edits[episode.id].cut[:1] == [] or edits[episode.id].cut[0].stop <= first + 1
    assert gone / waits >= share


def test_cr5_has_its_bad_takes_flagged_and_keeps_every_grasp(real):
    edits = rt.curate(dataset := rt.open_dataset(real / "cr5_tables_v21"))
    for id in (11, 15, 24, 27, 28, 34, 37):  # their first row is stale
        assert cut(edits, id)[0] and f"{id} (0:1)" in edits.notes[0]
    assert edits[0].cut[0][:3] == (0, 25, "lead-in") and not cut(edits, 8)[69:90].any()
    assert len(edits.flagged) <= 3
    assert edits.flagged[0].id == 24 and any("more grasps" in flag for flag in edits[24].flags)
    for episode in dataset:
        still = np.abs(np.diff(episode["observation.state"], axis=0)).max(axis=1) < 1e-3
        for change in np.flatnonzero(np.diff(episode.actions[:, 6])):
            last = change - np.argmax(still[change::-1])
            first = last - np.argmin(still[last::-1])
            if last - first > 1:  # else the gripper has moved while the arm did
                assert not cut(edits, episode.id)[first : change + 3].any()


@pytest.mark.parametrize(
    "name",
    [
        *("cr5_tables_v21", "g1_tables_v21", "gr1_v20", "rebot_v30", "so101_broken_v30"),
        *("bridge_rlds", "pusht_lowdim.zarr", "aloha_cube_human.hdf5", "robosuite_hdf5/lift.hdf5"),
    ],
)
def test_no_motion_is_cut_after_the_lead_in(real, name):
    edits = rt.curate(dataset := rt.open_dataset(real / name, cameras=[]))
    key = next(
        k for k in ("observation.state", "state", "obs.qpos", "states") if k in dataset.features
    )
    states = {e.id: e[key][:, slice(1, 10) if key == "states" else slice(None)] for e in dataset}
    speeds = {id: np.linalg.norm(np.diff(state, axis=0), axis=1) for id, state in states.items()}
    clear_move = np.quantile(np.concatenate(list(speeds.values())), 0.75)
    grippers = [dim for dim, value in enumerate(robot_of(dataset).action) if value.gripper]
    travel = np.ptp(np.vstack([episode.actions[:, grippers] for episode in dataset]), axis=0)
    sways = [3 * robot_of(dataset).action[dim].sway for dim in grippers]
    for episode in dataset:
        for start, stop in true_ranges(cut(edits, episode.id)).tolist():
            if start > 0:
                assert speeds[episode.id][start:stop].max(initial=0) <= clear_move
                moves = np.ptp(episode.actions[start - 1 : stop, grippers], axis=0)
                assert (moves <= np.maximum(travel / 20, sways)).all()
