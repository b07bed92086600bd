"""A person's comments in a YAML list stay in it, with the takes that they are about."""

import re
import shutil
from pathlib import Path
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from robots import take, written

import retime_nb as rt
from retime_nb.edits.edit import Cut, Edit, Flag, Speed
from retime_nb.review.saving import EditFile, version_of

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")

TYPED = """\
# Monday's takes
robot:  #the left arm
  ## measured
  action[5]: gripper position  # checked
Episodes:  # by Ana
  # above 0
  0: {cut: [[0, 4]], task: "lift cube #2"}   # after 0

  001:  # beside 1
    Cut:
      - [070, 80]  # a hand is in view
      # - [85, 90]
      - [100, 110]
    task: |-  # in two lines
      lift it,
      # and this is text
    # drop: shaky
  2: {cut: [[0, 2],  # first
            # between
            [5, 7]]}
  3:  # nothing but a comment
  # 4: {drop: undecided}
# the end
"""
SAVED = """\
# Monday's takes
format_version: 2
robot:  #the left arm
  ## measured
  'action[5]': gripper position (stated)  # checked
episodes:  # by Ana
  # above 0
  0:  # after 0
    task: 'lift cube #2'
    cut:
    - [0, 4]
  1:  # beside 1
    task: "lift it,\\n# and this is text"  # in two lines
    cut:
    - [70, 80]  # a hand is in view
    # - [85, 90]
    - [100, 110]
    # drop: shaky
  2:  # first
    cut:
    - [0, 2]
    # between
    - [5, 7]
  3: {}  # nothing but a comment
  # 4: {drop: undecided}
# the end
"""
REMINDER_LINES = 4


def comments_by_id(path):
    edits = rt.open_edits(path)
    texts = {id: sorted(one.text for one in edit.comments) for id, edit in edits.items()}
    return texts | {"list": sorted(one.text for one in edits.comments)}


@pytest.mark.parametrize(
    "text", [TYPED, "\ufeff" + TYPED.replace("\n", "\r\n")], ids=["LF", "CRLF"]
)
def test_each_comment_stays_on_its_line(tmp_path, text):
    (path := tmp_path / "edits.yaml").write_bytes(text.encode())
    for _ in range(2):
        rt.open_edits(path).save(path)
        assert path.read_text().split("\n", REMINDER_LINES)[-1] == SAVED


def test_a_comment_stays_with_its_cut_or_else_near_it(tmp_path):
    (path := tmp_path / "edits.yaml").write_text(TYPED)
    edits = rt.open_edits(path)
    edits[1].cut.insert(0, Cut(0, 9))
    edits.save(path)
    assert "- [0, 9]\n    - [70, 80]  # a hand is in view\n" in path.read_text()
    edits[1].cut = []
    edits.robot = None
    edits.save(path)
    assert "# a hand is in view\n  # - [85, 90]\n  1:  # beside 1\n" in path.read_text()
    assert "## measured\n# checked\nformat_version" in path.read_text()


def test_comments_go_with_their_takes_through_curate_and_back_from_gone(tmp_path, retime):
    (path := tmp_path / "edits.yaml").write_text(TYPED)
    typed = comments_by_id(path)
    for number, takes in enumerate([(0, 1, 2, 3), (2, 0), (3, 4, 0, 1, 2)]):
        dataset = written(tmp_path / f"d{number}", [take(n) for n in takes])
        assert retime("curate", dataset, "-o", path).status == 0
        expected = {id: typed.get(n, []) for id, n in enumerate(takes)}
        assert comments_by_id(path) == expected | {"list": typed["list"]}
        assert path.read_text().count("# nothing but a comment") == 1
    assert "[70, 80]  # a hand is in view" in path.read_text()


def test_the_screen_keeps_a_comment_that_is_typed_while_it_is_open(tmp_path):
    dataset = rt.open_dataset(written(tmp_path / "d", [take(n) for n in range(4)]))
    (path := tmp_path / "edits.yaml").write_text(TYPED)
    expected = comments_by_id(path)
    file = EditFile(path, dataset)
    before = file[2]
    file.save([Edit(2, drop="shaky")], {2: version_of(before)})
    path.write_text(path.read_text().replace("\n  2:", "\n  # why?\n  2:"))
    file.refresh()
    file.save([before], {2: version_of(file[2])})  # as undo does
    expected[2] = sorted([*expected[2], "# why?"])
    assert comments_by_id(path) == expected and rt.open_edits(path)[2].cut == before.cut


def test_a_program_keeps_what_was_commented_and_uncommented_meanwhile(tmp_path):
    (path := tmp_path / "edits.yaml").write_text(TYPED)
    edits = rt.open_edits(path)
    path.write_text(TYPED.replace("# after 0", "# seen twice").replace("# the end", "# Tuesday"))
    edits[0].drop = "shaky"
    for _ in range(2):
        edits.save(path)
        text = path.read_text()
        assert "0:  # seen twice\n    drop: shaky" in text and text.endswith("# Tuesday\n")
        assert "after 0" not in text and "the end" not in text


def test_an_earlier_reminder_is_not_taken_for_a_comment(tmp_path):
    released = Path(__file__).parents[1] / "released/second/curated.yaml"
    path = shutil.copy(released, tmp_path / "edits.yaml")
    rt.open_edits(path).save(path)
    assert sum(line.startswith("#") for line in path.read_text().splitlines()) == REMINDER_LINES
    assert "not your comments" not in path.read_text()


texts = st.one_of(
    st.text(st.characters(exclude_categories=["Cs"]), max_size=8),
    st.text("#:, '\"\n-?[]{}=<~%0o1e._a", max_size=6),
)


def remark(random, number):
    return "#" + "".join(random.choices("#: '\"-[{aé😀\t", k=3)) + str(number)


@settings(max_examples=40)
@given(texts, texts, st.integers(0, 999))
@example("-_", "0o07", 0)  # ruamel.yaml would take them for numbers
def test_comments_on_any_lines_change_no_value_and_stay_in_place(tmp_path, task, reason, seed):
    (path := tmp_path / "edits.yaml").unlink(missing_ok=True)
    cuts = [Cut(2, 9, reason, "tool"), Cut(20, 22)]
    flags = [Flag(reason, kind=task), Flag("again")]
    edits = rt.EditList(
        [
            Edit(3, cuts, [Speed(9, 12, 1.5, task)], task=task, flags=flags, shift={"top": 2}),
            Edit("take a"),
            Edit(4, task=task),
        ],
        settings={"strength": 2.0},
    )
    edits.notes = [f"note {reason}", "another"]
    edits.gone = [Edit(3, cuts), Edit(3, task=task)]
    edits.save(path)

    random = Random(seed)
    lines = path.read_text().split("\n")[:-1]
    for number in range(REMINDER_LINES, len(lines)):
        indent = re.match(" *", lines[number])[0]
        if random.random() < 0.4:
            lines[number] += f"  {remark(random, number)}"
        if random.random() < 0.4:
            lines[number] = f"{indent}{remark(random, number)}\n{lines[number]}"
    path.write_text(commented := "\n".join(lines) + "\n")
    rt.open_edits(path).save(path)
    typed_lines, saved_lines = commented.split("\n"), path.read_text().split("\n")
    for typed, saved in zip(typed_lines, saved_lines, strict=True):
        assert typed.rpartition('"')[2] == saved.rpartition('"')[2]  # escapes may differ
    back = rt.open_edits(path)
    assert (dict(back), back.gone, back.notes) == (dict(edits), edits.gone, edits.notes)
