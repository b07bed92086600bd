"""Edits stay on their takes while a dataset shrinks, grows, is split and is merged."""

import itertools
import warnings

import h5py
import numpy as np
import pytest
from builders import actions_of
from hypothesis import given, settings
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.edits.edit import TOOL, Cut
from retime_nb.edits.twins import Pairing

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
_folders = itertools.count()


def recorded(folder, takes, shades=None):
    """ALOHA's files. A take's number decides its values, and its shade its pictures."""
    root = folder / f"takes_{next(_folders)}"
    root.mkdir()
    for id, take in enumerate(takes):
        moving = actions_of(take, 30 + take % 3)
        action = np.vstack([moving[:1].repeat(15, axis=0), moving])
        with h5py.File(root / f"episode_{id}.hdf5", "w") as file:
            file["action"] = action
            file["observations/qpos"] = action + 0.001
            file["observations/qvel"] = np.diff(action, axis=0, prepend=action[:1])
            if shades:
                shape = (len(action), 16, 16, 3)
                file["observations/images/top"] = np.full(shape, shades[id], np.uint8)
    return root


def opened(root, **options):
    return rt.open_dataset(root, fps=10, **options)


def curate(root, path):
    rt.curate(opened(root), vision=False).save(path)
    return rt.open_edits(path)


def reviewed(root, path, **keys_by_id):
    edits = curate(root, path)
    for key, values in keys_by_id.items():
        for id, value in values.items():
            setattr(edits[id], key, value)
    edits.save(path)
    return edits


def tasks_of(edits):
    return [edits[id].task if id in edits else None for id in range(max(edits) + 1)]


@st.composite
def histories(draw):
    """What a dataset holds after each of some changes."""
    takes, unused, history = list(range(5)), iter(range(5, 99)), []
    for change in draw(st.lists(st.sampled_from("dsamb"), min_size=1, max_size=4)):
        if change == "d" and len(takes) > 2:  # some are deleted, or split off
            takes = [take for take in takes if take < 1 or draw(st.booleans())]
        elif change == "s":
            takes = draw(st.permutations(takes))
        elif change == "a":
            takes = [*takes, next(unused)]
        elif change == "m":
            takes = [next(unused), next(unused), *takes]
        elif change == "b":  # those that were gone are merged back in
            takes = [*takes, *(take for take in range(5) if take not in takes)]
        history.append(list(takes))
    return history


@settings(max_examples=12)
@given(histories(), st.randoms(use_true_random=False))
def test_each_edit_is_on_the_take_that_it_was_made_for(tmp_path, history, random):
    path = tmp_path / f"edits_{next(_folders)}.yaml"
    reviewed(recorded(tmp_path, range(5)), path, task={id: f"take {id}" for id in range(5)})
    for takes in history:
        root = recorded(tmp_path, takes)
        expected = [f"take {take}" if take < 5 else "" for take in takes]
        try:
            assert [episode.task for episode in opened(root, edits=path)] == expected
        except rt.DataError as refusal:
            assert "have been replaced" in str(refusal)
        else:
            if random.random() < 0.5:
                continue
        edits = curate(root, path)
        assert [task or "" for task in tasks_of(edits)] == expected
        assert {edit.task for edit in edits.gone} == {f"take {n}" for n in {*range(5)} - {*takes}}


@given(st.lists(st.sampled_from("abc"), max_size=12), st.data())
def test_twins_between_the_same_neighbours_keep_their_order(twins, data):
    listed = [take for at, twin in enumerate(twins) for take in (twin, f"unique {at}")]
    kept = [at for at in range(len(listed)) if at % 2 or data.draw(st.booleans())]
    pairing = Pairing(range(len(listed)), len(kept))
    pairing.pair(dict(enumerate(listed)), {now: listed[at] for now, at in enumerate(kept)})
    assert pairing.listed_of == dict(enumerate(kept))


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([7, 1, 7, 2], ["first", None, "second", None]),
        ([0, 1, 7, 2], [None, None, "second", None]),
        ([7, 2, 0, 7, 1], ["second", None, None, "first", None]),
    ],
)
def test_twins_are_told_apart_by_their_neighbours(tmp_path, after, expected):
    path = tmp_path / "edits.yaml"
    reviewed(recorded(tmp_path, [0, 7, 1, 7, 2]), path, task={1: "first", 3: "second"})
    assert tasks_of(curate(recorded(tmp_path, after), path)) == expected


def test_twins_are_told_apart_by_their_pictures(tmp_path):
    path = tmp_path / "edits.yaml"
    before = recorded(tmp_path, [7, 7, 7], shades=[40, 120, 200])
    reviewed(before, path, task={0: "dark", 1: "grey", 2: "light"})
    after = recorded(tmp_path, [7, 7], shades=[202, 118])
    assert [episode.task for episode in opened(after, edits=path)] == ["light", "grey"]


def test_of_twins_side_by_side_the_one_that_is_left_is_not_dropped(tmp_path):
    path = tmp_path / "edits.yaml"
    reviewed(recorded(tmp_path, [0, 7, 7, 1]), path, drop={1: "a duplicate"})
    with pytest.warns(rt.RetimeWarning, match="What was 1-2 had equal content"):
        assert opened(recorded(tmp_path, [0, 7, 1]), edits=path).episode_ids == [0, 1, 2]


def test_a_bad_take_does_not_come_back_through_a_merge(tmp_path):
    path = tmp_path / "edits.yaml"
    reviewed(recorded(tmp_path, [0, 1, 2]), path, drop={1: "the cup fell"})
    assert opened(recorded(tmp_path, [0, 1, 2, 1, 3]), edits=path).episode_ids == [0, 2, 4]


def test_one_chosen_episode_gets_the_edit_of_its_take(tmp_path):
    path = tmp_path / "edits.yaml"
    reviewed(recorded(tmp_path, range(4)), path, task={3: "pour"})
    assert (
        opened(recorded(tmp_path, [0, 3, 1, 2]), edits=path, episodes=[1]).episode(1).task == "pour"
    )


@pytest.mark.parametrize("to", ["lerobot-v3", "zarr"])
def test_edits_follow_into_a_format_with_other_columns(tmp_path, to):
    path = tmp_path / "edits.yaml"
    before = reviewed(root := recorded(tmp_path, range(4)), path, task={3: "pour"})
    renamed = {"rename": {"observations.qpos": "observation.state"}, "drop": "observations.qvel"}
    rt.convert(opened(root, episodes="2-3"), tmp_path / "copy", to, **renamed)

    assert opened(tmp_path / "copy", edits=path).episode(1).task == "pour"
    followed = rt.open_edits(path, opened(tmp_path / "copy"))
    assert followed[1].cut == before[3].cut != [] and followed[1].is_sealed
    edits = curate(tmp_path / "copy", path)
    assert tasks_of(edits) == [None, "pour"] and not edits[1].reviewed
    assert tasks_of(curate(root, path)) == [None, None, None, "pour"]


def test_a_take_that_has_changed_is_refused_until_it_is_curated_again(tmp_path, retime):
    path = tmp_path / "edits.yaml"
    reviewed(recorded(tmp_path, range(3)), path, drop={1: "shaky"})
    after = recorded(tmp_path, [0, 9, 2])
    with pytest.raises(rt.DataError, match=r"the episodes 1 of .* `retime curate`"):
        opened(after, edits=path)
    assert retime("curate", after, "-o", path, "--fps", 10).status == 0
    assert opened(after, edits=path).episode_ids == [0, 1, 2]
    assert [(edit.id, edit.drop) for edit in rt.open_edits(path).gone] == [(1, "shaky")]


def test_edits_stay_on_a_take_whose_state_is_corrected(tmp_path):
    path = tmp_path / "edits.yaml"
    reviewed(recorded(tmp_path, range(3)), path, drop={1: "shaky"})
    root = recorded(tmp_path, range(3))
    with h5py.File(root / "episode_1.hdf5", "r+") as file:
        file["observations/qpos"][...] += 0.1
    with pytest.raises(rt.DataError, match="the episodes 1 of"):
        opened(root, edits=path)
    assert curate(root, path)[1].drop == "shaky"


def test_a_review_of_other_data_is_not_replaced(tmp_path, retime):
    path = tmp_path / "edits.yaml"
    reviewed(recorded(tmp_path, range(3)), path, drop={1: "shaky"})
    content = path.read_bytes()
    done = retime("curate", recorded(tmp_path, [7, 8]), "-o", path, "--fps", 10)
    assert done.status == 1 and "another file" in done.err and path.read_bytes() == content


def test_a_line_under_cameras_follows_the_takes_that_it_names(tmp_path):
    path = tmp_path / "edits.yaml"
    before = recorded(tmp_path, range(4), shades=[9] * 4)
    path.write_text("cameras: {2-3: {shift: {top: 2}}}")
    curate(before, path)
    edits = curate(recorded(tmp_path, [3, 0, 1], shades=[9] * 3), path)
    assert [edit.camera_edit.shift for edit in edits.values()] == [{"top": 2}, {}, {}]
    edits = curate(before, path)
    assert [edit.camera_edit.is_shifted for edit in edits.values()] == [False, False, True, True]


def test_the_reviews_of_two_datasets_are_joined(tmp_path):
    first, second = tmp_path / "first.yaml", tmp_path / "second.yaml"
    reviewed(recorded(tmp_path, [0, 1], shades=[9, 9]), first, task={1: "pour"})
    second.write_text("cameras: {all: {shift: {top: 1}}}")
    reviewed(recorded(tmp_path, [2, 3], shades=[9, 9]), second, cut={0: [Cut(20, 25)]})
    merged = recorded(tmp_path, [2, 3, 0, 1], shades=[9] * 4)
    for _ in range(2):
        rt.curate(opened(merged, edits=first), vision=False).save(second)
        edits = rt.open_edits(second)
        assert tasks_of(edits) == [None, None, None, "pour"] and edits[0].cut == [Cut(20, 25)]


@pytest.mark.parametrize(("shade", "stays_reviewed"), [(103, True), (180, False)])
def test_other_video_has_the_tools_cuts_proposed_again(tmp_path, shade, stays_reviewed):
    path = tmp_path / "edits.yaml"
    before = reviewed(
        recorded(tmp_path, range(3), shades=[100] * 3), path, reviewed={1: True}, task={1: "pour"}
    )
    assert [cut.by for cut in before[1].cut] == [TOOL]
    after = recorded(tmp_path, range(3), shades=[100, shade, 100])
    with h5py.File(after / "episode_1.hdf5", "r+") as file:
        for row in range(1, 15):  # something moves while the robot waits
            file["observations/images/top"][row, :, row - 1 : row + 3] = 255
    edit = curate(after, path)[1]
    assert edit.task == "pour" and edit.reviewed == stays_reviewed
    assert (edit.cut == before[1].cut) == stays_reviewed


TYPED = "episodes: {2: {drop: shaky}, 3: {task: pour}}"


@pytest.mark.parametrize("first_command", ["curate", "info"])
@pytest.mark.parametrize(("after", "dropped"), [([1, 2, 3, 4], [1]), ([0, 1, 3, 4], [])])
def test_a_typed_list_follows_once_it_has_been_used(
    tmp_path, retime, first_command, after, dropped
):
    before, path = recorded(tmp_path, range(5)), tmp_path / "edits.yaml"
    root = recorded(tmp_path, after)
    path.write_text(TYPED)
    flag = "-o" if first_command == "curate" else "--edits"
    done = retime(first_command, before, flag, path, "--fps", 10)
    assert done.status == 0 and "not tied" not in done.err
    if first_command == "info":
        assert path.read_text() == TYPED
        with pytest.raises(rt.DataError, match="goes by numbers"):
            opened(root, edits=path)
    edits = curate(root, path)
    assert [id for id, edit in edits.items() if edit.drop] == dropped
    assert tasks_of(edits) == [None, None, "pour", None]


def test_a_typed_entry_stays_on_its_own_twin(tmp_path):
    root, path = recorded(tmp_path, [0, 7, 1, 2, 3, 7]), tmp_path / "edits.yaml"
    path.write_text("episodes: {5: {task: pour}}")
    opened(root, edits=path)
    after = recorded(tmp_path, [7, 1, 2, 3, 7])
    assert tasks_of(curate(after, path)) == [None, None, None, None, "pour"]


def test_numbers_that_a_person_has_corrected_count(tmp_path):
    before, path = recorded(tmp_path, range(5)), tmp_path / "edits.yaml"
    path.write_text("episodes: {2: {drop: bad}, 3: {drop: bad}}")
    opened(before, edits=path)
    after = recorded(tmp_path, [1, 2, 3, 4])
    path.write_text("episodes: {1: {drop: bad}, 2: {drop: bad}}")
    with pytest.warns(rt.RetimeWarning, match="The episodes 2 have changed"):
        assert opened(after, edits=path).episode_ids == [0, 3]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert opened(after, edits=path).episode_ids == [0, 3]


def test_a_typed_list_that_is_older_than_its_dataset_gets_a_warning(tmp_path):
    (path := tmp_path / "edits.yaml").write_text(TYPED)
    with pytest.warns(rt.RetimeWarning, match="changed or copied since"):
        opened(recorded(tmp_path, range(5)), edits=path)


def test_saving_ties_a_typed_list(tmp_path):
    root, path = recorded(tmp_path, range(5)), tmp_path / "edits.yaml"
    path.write_text(TYPED)
    rt.open_edits(path, opened(root)).save(other := tmp_path / "other.json")
    assert opened(recorded(tmp_path, [2, 3]), edits=other).episode_ids == [1]


def test_a_real_review_follows_into_smaller_video_and_another_version(real, tmp_path):
    path = tmp_path / "edits.yaml"
    edits = rt.curate(rt.open_dataset(real / "cr5_small_v21", episodes="3-7"), vision=False)
    edits[4].reviewed = True
    edits[7].drop = "the wrong cube"
    edits.save(path)
    rt.curate(rt.open_dataset(real / "cr5_v30", episodes=[4]), vision=False).save(path)
    followed = rt.open_edits(path)
    assert followed[4].reviewed and followed[4].cut == edits[4].cut
    assert [edit.id for edit in followed.gone] == [7]
