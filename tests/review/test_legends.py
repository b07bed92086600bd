"""The curves of a timeline: their legend, their colours, and the flags that point to them."""

from itertools import combinations

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.edits.edit import Edit, Flag
from retime_nb.edits.edit_list import EditList
from retime_nb.review.episode_lanes import MAX_CURVES, lanes_of, robot_or_reason
from retime_nb.review.lanes import Span, draw_lanes, in_rows, range_text
from retime_nb.review.legends import legend_of
from retime_nb.review.scores import ScoredPiece, score_lane

MARKUP = '"><script>alert(1)</script>'
NAMES = [f"{side}_joint_{number}" for side in ("left", "right") for number in range(15)]
NAMES[7] = f"left{MARKUP}"
FRAMES = 80


@pytest.fixture(scope="module")
def humanoid(tmp_path_factory):
    """In episode 0 the left arm rests, in episode 1 the right one, and in episode 2 neither."""
    takes = []
    for resting in (slice(0, 15), slice(15, 30), slice(0, 0)):
        action = 100 + 10 * np.sin(np.arange(FRAMES)[:, None] / 9 + np.arange(30))
        action[:, resting] = 100
        action[40, resting] += 0.01
        columns = {"action": action.astype("f4"), "observation.state": action.astype("f4")}
        takes.append(EpisodeArrays("wave", columns))
    layout = Layout(30, names={"action": NAMES, "observation.state": NAMES})
    return rt.open_dataset(write_lerobot_v3(tmp_path_factory.mktemp("two") / "arms", takes, layout))


def drawn(dataset, id, flags=(), alone=()):
    edit = Edit(id, frames=FRAMES, flags=list(flags))
    lanes = lanes_of(dataset.episode(id), edit, robot_or_reason(EditList(), dataset), alone)
    return BeautifulSoup(draw_lanes(lanes, FRAMES), "html.parser")


def styles(soup, lane):
    return {path["data-value"]: tuple(path["class"]) for path in soup.select(f".{lane} path")}


def test_a_value_looks_the_same_in_every_episode_and_in_both_lanes(humanoid):
    right, left, both = (drawn(humanoid, id) for id in range(3))
    by_value = styles(right, "action") | styles(left, "action")
    assert len(set(by_value.values())) == 30
    assert len(styles(both, "action")) == MAX_CURVES
    assert styles(both, "action").items() <= by_value.items()
    for key, style in styles(right, "state").items():
        assert style == by_value[key.replace("observation.state", "action")]


def test_the_legend_has_every_value_with_its_arm_and_its_recorded_range(humanoid):
    soup = drawn(humanoid, 0)
    keys = {key.span.text: key for key in soup.select(".action .key")}
    assert set(keys) == set(NAMES) and not soup("script")
    assert keys["right_joint_0"].small.text == "90 to 110"
    assert keys["left_joint_0"].small.text == "100 to 100.01"
    assert [key["data-group"] for key in soup.select(".action .rest .key")] == ["left arm"] * 15


def test_a_value_that_hardly_moves_is_drawn_for_a_flag_or_alone(humanoid):
    assert "action[3]" not in styles(drawn(humanoid, 0), "action")
    flagged = drawn(humanoid, 0, [Flag("it jumps", 39, 42, value="action[3]")])
    assert (
        flagged.select_one("path.flagged")["data-value"]
        == flagged.select_one(".flag")["data-value"]
    )
    (path,) = drawn(humanoid, 0, alone=["action[3]", "no value"])("path")
    assert path["data-value"] == "action[3]" and " 39.5,100 40.5,0 " in path["d"]


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("g1_tables_v21", {"left arm": 14, "right arm": 14, "left hand": 12, "right hand": 12}),
        ("gr1_v20", {"left arm": 14, "right hand": 12, "left leg": 12, "neck": 6, "waist": 6}),
        ("aloha_cube_human.hdf5", {"arm 1": 12, "arm 2": 12}),
    ],
)
def test_real_robots_fall_into_their_limbs(real, name, groups):
    curves = legend_of(robot_or_reason(EditList(), rt.open_dataset(real / name)))
    assert {group: sum(curve.group == group for curve in curves) for group in groups} == groups


@given(st.lists(st.lists(st.integers(0, 30), min_size=2, max_size=2, unique=True).map(sorted)))
def test_no_flag_is_printed_over_another(ranges):
    spans = in_rows([Span(start, stop, "", "flag") for start, stop in ranges])
    assert [[span.start, span.stop] for span in spans] == ranges
    for one, other in combinations(spans, 2):
        assert one.row != other.row or one.stop <= other.start or other.stop <= one.start


@given(st.lists(st.floats(-1e9, 1e9, width=32), min_size=2, max_size=2).map(sorted))
def test_a_range_reads_back_as_its_ends(ends):
    numbers = [float(text) for text in range_text(np.array(ends)).replace("−", "-").split(" to ")]
    assert np.allclose([numbers[0], numbers[-1]], ends, rtol=0.006, atol=0)


def test_a_score_lane_has_a_key_for_all_that_it_draws(demo, tmp_path):
    dataset = rt.open_dataset(demo, episodes=[0])
    (record,) = rt.score(dataset, tmp_path / "cache", vision=False, ratio=0.02).values()
    lane = score_lane("cache", [ScoredPiece(record, np.arange(len(record)))])
    soup = BeautifulSoup(draw_lanes([lane], len(record)), "html.parser")
    assert soup.select(".span.lost")
    assert [key.span.text for key in soup.select(".key")] == [
        "kept",
        "score",
        "protected, but not kept",
    ]
