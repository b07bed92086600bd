"""Several people and programs save one list, and nobody's work is lost."""

import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import take, written

import retime_nb as rt
from retime_nb.edits.edit import Edit

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")


@pytest.fixture(params=["edits.yaml", "edits.json"])
def path(request, tmp_path):
    return tmp_path / request.param


def record(root, takes):
    shutil.rmtree(root, ignore_errors=True)
    return written(root, [take(number) for number in takes])


def change(path, id, **values):
    edits = rt.open_edits(path)
    vars(edits[id]).update(values)
    edits.save(path)


def said(edits):
    return {id: edit.drop or edit.task for id, edit in edits.items() if edit.drop or edit.task}


def test_both_peoples_edits_are_saved_and_a_clash_loses_nothing(path):
    rt.EditList(map(Edit, range(4))).save(path)
    mine = rt.open_edits(path)
    held = mine[1]
    change(path, 1, drop="bad")
    mine[2].task = "x"
    mine.save(path)
    assert said(rt.open_edits(path)) == said(mine) == {1: "bad", 2: "x"} and held.drop == "bad"

    change(path, 3, drop="dark")
    before = path.read_bytes()
    held.drop = "worse"
    mine[3].task = "y"
    with pytest.raises(rt.UsageError, match=r"episode 3, which now has \{drop: dark\}"):
        mine.save(path)
    assert path.read_bytes() == before and said(mine) == {1: "worse", 2: "x", 3: "y"}
    mine[3].task = None  # as the message advises
    mine.save(path)
    assert said(rt.open_edits(path)) == {1: "worse", 2: "x", 3: "dark"}


def test_the_tools_list_merges_on_every_save(tmp_path, path):
    dataset = record(tmp_path / "d", range(4))
    proposed = rt.curate(dataset)
    proposed.save(path)
    change(path, 1, drop="bad", task="a")
    proposed[2].task = "x"
    proposed.save(path)
    assert said(rt.open_edits(path)) == {1: "bad", 2: "x"}

    proposed = rt.curate(dataset, edits=path, strength=0)
    change(path, 1, drop=None, task="b")
    proposed.save(path)
    merged = rt.open_edits(path)
    assert said(merged) == {1: "b", 2: "x"} and not any(edit.cut for edit in merged.values())


def test_a_persons_change_merges_with_the_tools_new_cuts(tmp_path, path):
    dataset = record(tmp_path / "d", range(3))
    rt.curate(dataset, strength=0).save(path)
    mine = rt.open_edits(path, dataset)
    rt.curate(dataset, strength=1).save(path)
    theirs = rt.open_edits(path)
    mine[1].task = "x"
    mine.save(path)
    merged = rt.open_edits(path)
    assert merged[1].task == "x" and merged[1].cut == theirs[1].cut != [] and merged[1].is_sealed
    assert (merged.settings, merged.measures) == (theirs.settings, theirs.measures)


def test_the_header_merges_line_by_line(tmp_path):
    path = tmp_path / "edits.yaml"
    path.write_text("cameras: {all: {shift: {top: 1}}}\nsettings: {strength: 1}")
    mine = rt.open_edits(path)
    path.write_text(
        "cameras: {all: {shift: {top: 2}}}\nsettings: {strength: 1, pace: even}\n"
        "robot: {'action[6]': gripper position}"
    )
    mine.settings["strength"] = 2
    mine.save(path)
    merged = rt.open_edits(path)
    assert merged.settings == {"strength": 2, "pace": "even"} and merged.robot.lines
    assert merged.of(0).camera_edit.shift == mine.of(0).camera_edit.shift == {"top": 2}

    path.write_text("settings: {strength: 3}")
    mine.settings["strength"] = 4
    with pytest.raises(rt.UsageError, match="settings: strength"):
        mine.save(path)


@pytest.mark.parametrize("is_typed", [False, True])
def test_an_edit_reaches_its_take_in_a_file_that_was_renumbered(tmp_path, path, is_typed):
    dataset = record(tmp_path / "d", range(5))
    if is_typed:
        path.write_text('{"episodes": {"4": {"task": "last"}}}')
    else:
        rt.curate(dataset).save(path)
        change(path, 4, task="last")
    mine = rt.open_edits(path, dataset)
    rt.curate(dataset).save(path)
    with pytest.warns(rt.RetimeWarning, match=r"Edits moved with their takes: 4 to 3\."):
        rt.curate(record(dataset, (1, 2, 3, 4, 5))).save(path)
    for id in (2, 3):  # the program still goes by the numbers that it knows
        mine[id].drop = f"take {id}"
        mine.save(path)
    assert said(rt.open_edits(path, dataset)) == {1: "take 2", 2: "take 3", 3: "last"}
    mine[0].drop = "take 0"
    with pytest.raises(rt.UsageError, match="episode 0 is not found"):
        mine.save(path)


def test_an_edit_that_has_only_a_number_is_refused_after_renumbering(tmp_path, path):
    path.write_text('{"episodes": {"2": {}, "3": {"task": "last"}}}')
    mine = rt.open_edits(path)
    for takes in ((0, 1, 2, 3), (1, 2, 3, 4)):
        rt.curate(record(tmp_path / "d", takes)).save(path)
    mine[3].task = "the last"
    with pytest.raises(rt.UsageError, match="episode 3 is not found"):
        mine.save(path)


def test_a_list_that_is_replaced_is_kept_if_it_has_other_work(tmp_path, path):
    rt.EditList([Edit(0, drop="bad")]).save(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rt.EditList([Edit(0, drop="bad"), Edit(1, task="x")]).save(path)
    with pytest.warns(rt.RetimeWarning, match="replaces: episode 1. The old file is kept"):
        rt.EditList([Edit(0, drop="bad")]).save(path)
    (kept,) = tmp_path.glob("edits.replaced-*")
    assert said(rt.open_edits(kept)) == {0: "bad", 1: "x"}

    kept.unlink()
    proposed = rt.curate(record(tmp_path / "d", range(2)))
    proposed[0].drop = "worse"
    with pytest.warns(rt.RetimeWarning, match="replaces: episode 0"):
        proposed.save(path)
    (kept,) = tmp_path.glob("edits.replaced-*")
    assert said(rt.open_edits(kept)) == {0: "bad"} and said(rt.open_edits(path)) == {0: "worse"}


def test_a_file_that_is_no_list_is_never_replaced(path):
    edits = rt.EditList([Edit(0, drop="bad")])
    edits.save(path)
    path.write_text('{"episodes": {"1": {"cutt": [0, 5]}}}')
    for saved in (edits, rt.EditList()):
        with pytest.raises(rt.UsageError, match="cutt"):
            saved.save(path)
    assert "cutt" in path.read_text()


def test_saves_at_the_same_time_take_turns(path):
    rt.EditList(map(Edit, range(12))).save(path)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda id: change(path, id, task=f"task {id}"), range(12)))
    assert len(said(rt.open_edits(path))) == 12


TAKES = "abcde"
steps = st.one_of(
    st.tuples(st.integers(0, 1), st.sampled_from(TAKES)),
    st.permutations(TAKES).flatmap(lambda order: st.sampled_from([order, order[:3]])),
)


@settings(max_examples=50)
@given(st.lists(steps, max_size=8))
def test_each_saved_edit_is_on_its_take_whatever_happens_between(tmp_path, steps):
    """Two programs set tasks, while the file is renumbered and takes go and come back."""
    (path := tmp_path / "edits.json").unlink(missing_ok=True)
    rt.EditList(Edit(id, fingerprint=name) for id, name in enumerate(TAKES)).save(path)
    programs = [rt.open_edits(path), rt.open_edits(path)]
    expected = dict.fromkeys(TAKES)
    for number, step in enumerate(steps):
        if isinstance(step, tuple):
            edits, name = programs[step[0]], step[1]
            (edit,) = [one for one in [*edits.values(), *edits.gone] if one.fingerprint == name]
            seen, edit.task = edit.task, f"step {number}"
            if seen == expected[name]:
                edits.save(path)
                expected[name] = edit.task
            else:
                with pytest.raises(rt.UsageError, match="meanwhile changed episode"):
                    edits.save(path)
                edit.task = seen
        else:
            entries = [Edit(id, fingerprint=one, task=expected[one]) for id, one in enumerate(step)]
            renumbered = rt.EditList(entries)
            gone = [one for one in TAKES if one not in step]
            renumbered.gone = [Edit(9, fingerprint=one, task=expected[one]) for one in gone]
            path.unlink()
            renumbered.save(path)
        stored = rt.open_edits(path)
        assert {one.fingerprint: one.task for one in [*stored.values(), *stored.gone]} == expected
