"""A second `curate` keeps the first one's settings and rule, and decodes only what is new."""

import json
import warnings

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import Take, aloha_files, at_times, take, written

import retime_nb as rt
from retime_nb.curation.earlier_lists import checked_settings, settings_of
from retime_nb.curation.fits import Fit
from retime_nb.dataset.footage import Footage
from retime_nb.robot.finding import find_robot


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def decoded(monkeypatch):
    """The ids of the episodes of which a frame is decoded."""
    ids, decode = set(), Footage.decode

    def noting(footage, *more):
        ids.add(footage.episode.id)
        return decode(footage, *more)

    monkeypatch.setattr(Footage, "decode", noting)
    return ids


def short_take(seed):
    return at_times(take(seed, noise=1e-4 * (1 + seed)), np.arange(0, 444, 6))


def plain(path, seeds):
    return written(path, [short_take(seed) for seed in seeds], fps=5)


def filmed(path, seeds, ball_in=None):
    """Takes with a camera. In that of the seed `ball_in`, something rolls while the robot waits."""
    takes = [short_take(seed) for seed in seeds]
    cameras = []
    for seed, recording in zip(seeds, takes, strict=True):
        frames = np.full((len(recording.state), 64, 96, 3), 180, np.uint8)
        for row, place in enumerate((20 * recording.state[:, 0]).astype(int) % 80):
            frames[row, 5:25, place : place + 12] = 30
            left = 8 * min(row, 10) * (seed == ball_in)
            frames[row, 50:58, left : left + 8] = 220, 40, 40
        cameras.append(frames)
    return written(path, takes, cameras=cameras, fps=5)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return filmed(tmp_path_factory.mktemp("again") / "arm", range(4))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "edits.yaml"


@pytest.fixture
def curate(retime, path):
    """Run the command on the list at `path`, and give what it prints as JSON."""

    def run(dataset, *flags):
        done = retime("curate", dataset, "-o", path, "--json", *flags)
        assert done.status == 0, done.err
        return json.loads(done.out) | {"said": done.err}

    return run


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


# Settings


@pytest.mark.parametrize(
    "flags",
    [
        "--strength 2.5",
        "--pace even --gripper-dims 5",
        "--speed 1.2 --gripper-dims 5",
        "--no-vision",
        "--gripper-dims none",
        "--action-type delta",
        "--action-keys observation.state --state-keys action",
        "--align index --fps 7.5",
        "--cameras top",
        "--cameras=",
    ],
)
def test_a_setting_is_kept_and_named(arm, path, retime, flags):
    first = retime("curate", arm, "-o", path, *flags.split())
    content = path.read_bytes()
    again = retime("curate", arm, "-o", path)
    assert again.status == 0 and path.read_bytes() == content
    assert again.out.splitlines()[0] == f"Kept from {path}: {flags.replace('=', ' ' + repr(''))}"
    assert again.out.splitlines()[-2:] == first.out.splitlines()[-2:]  # the commands to type next


@pytest.mark.parametrize(
    ("first", "anew", "changed"),
    [
        ("--strength 2 --fps 6", "--strength 1", {"fps": 6}),
        ("--no-vision --strength 2", "--vision", {"strength": 2}),
        ("--speed 1.2 --gripper-dims 5", "--pace recorded", {"gripper_dims": ["5"]}),
        ("--speed 1.2", "--pace even --gripper-dims 5", {"pace": "even", "gripper_dims": ["5"]}),
        ("--align index", "--align auto", {}),
    ],
)
def test_a_setting_that_is_given_anew_replaces_the_kept_one(arm, curate, first, anew, changed):
    curate(arm, *first.split())
    expected = {"pace": "recorded", "strength": 1} | changed
    assert curate(arm, *anew.split())["settings"] == expected == curate(arm)["settings"]


names = st.lists(st.sampled_from(["6", "007", "1.5", "none", "no", "a b", "top"]), max_size=2)


@settings(max_examples=30)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "speed": st.floats(1, 10),
            "strength": st.floats(0, 10),
            "vision": st.booleans(),
            "fps": st.floats(1e-3, 1e4),
            "gripper_dims": names,
            "cameras": names,
        },
    ),
    st.sampled_from(["edits.yaml", "edits.json"]),
)
def test_settings_come_back_from_a_file_as_they_were(tmp_path_factory, values, name):
    path = tmp_path_factory.mktemp("settings") / name
    rt.EditList(settings=values).save(path)
    assert settings_of(rt.open_edits(path)) == checked_settings(values)


def test_settings_may_be_typed_and_a_mistake_is_named(arm, path, curate, retime):
    path.write_text("settings: {Strength: 2}")
    refused = retime("curate", arm, "-o", path)
    assert refused.status == 2
    assert f"{path}: settings:" in refused.err and "'strength'" in refused.err
    path.write_text("settings: {strength: 2, gripper_dims: 5, vision: No}")
    assert curate(arm)["kept_settings"] == {"strength": 2, "gripper_dims": ["5"], "vision": False}


def test_a_kept_option_does_not_overrule_a_line_that_was_corrected_since(arm, path, curate):
    curate(arm, "--action-type", "delta", "--gripper-dims", "5")
    replace_in(path, "action[0:5]: delta", "action[0:5]: position")
    done = curate(arm)
    assert done["robot"]["action[0:5]"] == "position (stated)"
    assert done["kept_settings"] == {"gripper_dims": ["5"]} and "Not kept" in done["said"]
    replace_in(path, "action[5]: gripper ", "action[5]: ")
    assert "gripper" not in curate(arm)["robot"].get("action[5]", "")


def test_a_camera_that_is_gone_is_not_kept(arm, tmp_path, curate):
    curate(arm, "--cameras", "top", "--strength", 2)
    done = curate(plain(tmp_path / "blind", range(4)))
    assert done["kept_settings"] == {"strength": 2} and "has other cameras" in done["said"]


def test_a_list_of_other_recordings_passes_on_nothing(tmp_path, curate):
    curate(plain(tmp_path / "one", range(3)), "--strength", 2, "--gripper-dims", "none")
    other = plain(tmp_path / "other", range(3, 6))
    fresh = rt.curate(other)
    done = curate(other)
    assert (done["settings"], done["robot"]) == (fresh.settings, fresh.robot.as_mapping())


def test_a_shard_goes_by_the_list(arm, path, tmp_path, curate, retime, decoded):
    curate(arm, "--strength", 2, "--gripper-dims", "none", "--episodes", "0-2")
    work = ["--work-dir", tmp_path / "work"]
    done = retime("curate", arm, "-o", path, *work, "--shard-count", 1, "--shard-index", 0)
    assert "--strength 2 --gripper-dims none" in done.out
    decoded.clear()
    assert curate(arm, *work)["reused"] == 4 and not decoded


def test_python_keeps_the_settings_of_a_list_that_it_is_told_of(arm, path):
    first = rt.curate(rt.open_dataset(arm, gripper_dims="none"), strength=2)
    first[1].cut.append((30, 33, "a wobble", "person"))
    first[1].cut.sort()
    first.save(path)
    content = path.read_bytes()
    with warnings.catch_warnings():
        warnings.simplefilter("error", rt.RetimeWarning)
        rt.curate(arm, edits=path).save(path)
        rt.curate(rt.open_dataset(arm, edits=path)).save(path)
        assert path.read_bytes() == content
        rt.curate(rt.open_dataset(arm, gripper_dims="none"), strength=3).save(path)
    with pytest.warns(rt.RetimeWarning, match=r"with strength=3.0, gripper_dims=\('none',\)"):
        rt.curate(arm).save(path)


# Only what is new


def robot_in(path):
    return Fit.from_text(rt.open_edits(path).measures).rule.robot


def cuts_of(path):
    return [(edit.cut, edit.stops, edit.pace) for edit in rt.open_edits(path).values()]


@pytest.mark.parametrize("flags", [[], ["--speed", 1.2]])
def test_added_takes_alone_are_decoded_and_move_no_cut(
    arm, path, tmp_path, curate, decoded, monkeypatch, flags
):
    assert curate(arm, "--no-vision", *flags)["judged"] == 4
    before, earlier_list = cuts_of(path), path.read_bytes()
    grown = filmed(tmp_path / "grown", range(6))
    assert find_robot(rt.open_dataset(grown)) != robot_in(path)
    decoded.clear()
    done = curate(grown)
    assert (done["judged"], done["reused"]) == (2, 4) and decoded == {4, 5}
    assert cuts_of(path)[:4] == before

    with_stored_takes = path.read_bytes()
    path.write_bytes(earlier_list)
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "another user's cache"))
    assert curate(grown)["reused"] == 0 and path.read_bytes() == with_stored_takes


def test_deleted_and_merged_takes_are_not_decoded_and_the_moves_are_said(
    arm, path, tmp_path, curate, retime, decoded
):
    curate(arm, "--no-vision", "--strength", 2)
    before = cuts_of(path)
    edits = rt.open_edits(path)
    edits[2].drop = "grasped twice"
    edits[3].shift = {"top": 1}
    edits.save(path)
    assert curate(arm)["judged"] == 1  # the one whose camera is now shifted
    mixed = filmed(tmp_path / "mixed", [7, 3, 1, 2])
    decoded.clear()
    said = retime("curate", mixed, "-o", path).out
    assert decoded == {0} and "1 judged, 3 reused" in said and "--strength 2" in said
    assert "New: 0." in said and "Gone: what was 0." in said and "3 to 1" in said
    edits = rt.open_edits(path)
    assert edits[3].drop and edits[1].shift and cuts_of(path)[2:] == before[1:3]
    assert not any(curate(mixed)["moves"][str(path)].values())


def test_two_reviews_are_joined_and_each_keeps_its_cameras(arm, path, tmp_path, curate, decoded):
    second, other = filmed(tmp_path / "second", [4, 5]), tmp_path / "other.yaml"
    path.write_text("{cameras: {all: {shift: {top: 1}}}, episodes: {1: {drop: shaky}}}")
    other.write_text("{cameras: {all: {shift: {top: -2}}}, episodes: {1: {task: stack}}}")
    curate(arm, "--no-vision")
    rt.curate(second, strength=2, edits=other).save(other)
    merged = filmed(tmp_path / "merged", [4, 5, 0, 1, 2, 3])
    done = curate(merged, "--edits", other)
    assert (done["judged"], done["reused"]) == (2, 4)
    assert f"Not kept from {other}: --strength 2" in done["said"]
    assert [moves["new"] for moves in done["moves"].values()] == [[], []]
    edits = rt.open_edits(path)
    assert [edit.camera_edit.shift["top"] for edit in edits.values()] == [-2, -2, 1, 1, 1, 1]
    assert (edits[1].task, edits[3].drop) == ("stack", "shaky")
    decoded.clear()
    assert curate(merged)["judged"] == 0 and not decoded  # they were judged as they are listed


def test_a_converted_dataset_keeps_the_settings_that_still_fit(tmp_path, curate):
    files = aloha_files(tmp_path / "aloha")
    curate(files, "--fps", 50, "--gripper-dims", "6,13", "--state-keys", "observations.qpos")
    takes = [Take(one.actions, one["observations.qpos"], None) for one in rt.open_dataset(files)]
    done = curate(written(tmp_path / "with another name for the state", takes, fps=50))
    assert done["kept_settings"] == {"fps": 50, "gripper_dims": ["6", "13"]}
    assert done["robot"]["action[6]"] == "gripper position (stated)"


def test_a_changed_video_is_cut_again(arm, path, tmp_path, curate):
    curate(arm)
    before = cuts_of(path)
    edits = rt.open_edits(path)
    edits[2].reviewed = True
    edits.save(path)
    done = curate(filmed(tmp_path / "refilmed", range(4), ball_in=2))
    assert done["judged"] == 1 and done["moves"][str(path)]["new_video"] == [2]
    assert [now == then for now, then in zip(cuts_of(path), before, strict=True)] == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        ("doubled", True),
        ("another strength", True),
        ("more than doubled", False),
        ("another rate", False),
        ("a corrected line", False),
        ("deleted", False),
        ("damaged", False),
    ],
)
def test_the_robot_is_measured_again_only_for_a_reason(tmp_path, path, curate, change, is_kept):
    curate(plain(tmp_path / "first", range(3)))
    before, measures = robot_in(path), yaml.safe_load(path.read_text())["measures"]
    if change == "a corrected line":
        replace_in(path, "state[0:5]: position", "state[0:5]: other")
    if change in ("deleted", "damaged"):
        replace_in(path, measures, measures[:-50] if change == "damaged" else "")
    flags = {"another strength": ["--strength", 2], "another rate": ["--fps", 6]}.get(change, [])
    curate(plain(tmp_path / "grown", range(7 if change == "more than doubled" else 6)), *flags)
    assert (robot_in(path).state[0].noise == before.state[0].noise) == is_kept


def test_a_damaged_stored_take_is_judged_again(arm, tmp_path):
    expected = rt.curate(arm)
    stored = sorted((tmp_path / "cache/curate/takes").glob("*/*.json"))
    for file, content in zip(stored, ["{", "[]", '{"take": {}}'], strict=False):
        file.write_text(content)
    again = rt.curate(rt.open_dataset(arm, name="another work folder"))
    assert again.reused == 1 and dict(again) == dict(expected)


@pytest.mark.parametrize("name", ["g1_tables_v21", "bridge_rlds", "aloha_cube_human.hdf5"])
def test_a_real_robots_rule_comes_back_from_its_list(real, path, name):
    ids = rt.open_dataset(real / name).episode_ids
    first = rt.curate(rt.open_dataset(real / name, cameras=[], episodes=ids[:6]))
    first.save(path)
    more = rt.curate(rt.open_dataset(real / name, episodes=ids[:9]), edits=path)
    assert more.measures == first.measures
    assert all(np.array_equal(more[id].durations, first[id].durations) for id in first)
