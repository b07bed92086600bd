"""The report's grid of takes, and that the report says what the edit list says."""

import base64
import io

import numpy as np
import pytest
from bs4 import BeautifulSoup
from builders import make_dataset, shown, video_file
from PIL import Image
from robots import take, written

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.edits.edit import Cut, Edit, Flag
from retime_nb.edits.edit_list import EditList
from retime_nb.quality import looking
from retime_nb.review import parts, report

MARKUP = '"><script>alert(1)</script></style>'
CAMERA = "observation.images.top"


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Frame i of episode e shows 1000 e + i."""
    return make_dataset(tmp_path_factory.mktemp("grid") / "arm", (30,) * 6)


@pytest.fixture
def path(counting, tmp_path):
    """A curated list, whose flags are those below."""
    edits = rt.curate(counting, strength=0, vision=False)
    for edit in edits.values():
        edit.flags = []
    boxed = {"camera": CAMERA, "box": (0.1, 0.2, 0.5, 0.75)}
    edits[4].flags = [Flag("the end is unusual", 29, 30, 6.5, frame=29, **boxed)]
    edits[2].flags = [Flag(MARKUP, 12, 16, 4, frame=14, **boxed)]
    edits[2].cut = [Cut(0, 10)]
    edits[1].flags, edits[1].reviewed = [Flag("was looked at", 0, 30, 9)], True
    edits[0].drop = "blurred"
    edits.notes = [f"No pictures were judged. {MARKUP}"]
    edits.save(tmp_path / "edits.yaml")
    return edits.path


def page_of(source, tmp_path, **options):
    rt.write_report(source, tmp_path / "report.html", **options)
    return BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")


def pixels_of(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].split(",")[1]))))


def numbers_in(element, selector="img"):
    return shown(np.stack([pixels_of(image) for image in element.select(selector)]))


def cards_in(soup):
    return {int(card["data-id"]): card for card in soup.select(".card")}


def test_the_grid_comes_first_with_the_ends_of_each_take_and_each_box_on_its_frame(
    counting, path, tmp_path
):
    soup = page_of(counting, tmp_path, edits=path)
    cards = cards_in(soup)
    assert soup.select_one(".grid, table, article, .robot").name == "form"
    assert list(cards) == [4, 2, 3, 5, 1, 0]
    assert numbers_in(cards[3]) == [3000, 3029] and numbers_in(cards[2]) == [2000, 2029, 2014]
    assert numbers_in(soup.select_one(".grid"), ".still:has(.box) img") == [4029, 2014]
    assert numbers_in(soup, "article .still:has(.box) img") == [4029, 2014]
    assert cards[4].select_one(".box")["style"] == "inset:20.0% 50.0% 25.0% 10.0%"
    assert MARKUP in cards[2].text and MARKUP in soup.select_one(".warning").text
    assert not soup("script") and soup.h3.text == "Episodes that need a look: 2"


def test_no_frame_of_a_dropped_take_is_said_to_be_kept(counting, path, tmp_path):
    figures = page_of(counting, tmp_path, edits=path, episodes=[0])("figure")
    assert len(figures) == 8 and all(figure["class"] == ["cut"] for figure in figures)
    assert not any("kept" in figure.text or "goes on" in figure.text for figure in figures)


def test_a_cache_scored_through_edits_has_the_lists_flags_and_notes(counting, path, tmp_path):
    cache = rt.score(rt.open_dataset(counting, edits=path), tmp_path / "cache", method="uniform")
    soup = page_of(cache, tmp_path)
    assert soup.h3.text == "Episodes that need a look: 2" and "1 more is flagged" in soup.text
    assert [row.td.text for row in soup.table.select("tr:has(td)")] == ["4", "2"]
    assert list(cards_in(soup)) == [4, 2, 3, 5, 1] and MARKUP in soup.select_one(".warning").text
    panel = soup("article")[1]  # its first ten frames are cut
    assert (panel.select_one(".flag")["data-start"], panel.select_one(".flag")["data-stop"]) == (
        "2",
        "6",
    )
    assert numbers_in(panel, ".still:has(.box) img") == [2014]


def test_the_report_flags_only_takes_that_the_list_has_not_judged(tmp_path):
    takes = [take(number) for number in range(8)]
    takes[5].action[:] = takes[5].action[0]
    takes[5].state[:] = takes[5].state[0]
    root, path = written(tmp_path / "arm", takes), tmp_path / "edits.yaml"
    edits = rt.curate(root)
    assert [edit.id for edit in edits.flagged] == [5]
    reason = edits[5].flags[0]
    edits[5].flags = []
    edits.save(path)
    assert reason not in page_of(root, tmp_path, edits=path).text
    path.write_text("episodes: {2: {task: lift}}")
    assert reason in page_of(root, tmp_path, edits=path).table.text


def test_each_take_is_shown_by_a_camera_that_shows_something(tmp_path):
    black, lit = (np.full((20, 32, 32, 3), level, "u1") for level in (0, 200))
    takes = []
    for one, other in [(black, lit), (lit, black), (black, black)]:
        cameras = {"observation.images.a": one, "observation.images.b": other}
        takes.append(EpisodeArrays("lift", {"action": take(0).action[60:80].astype("f4")}, cameras))
    root, path = write_lerobot_v3(tmp_path / "arm", takes, Layout(10)), tmp_path / "edits.yaml"
    EditList([Edit(0, task="lift")]).save(path)
    soup = page_of(root, tmp_path, edits=path)
    panels = {int(panel.h3.text.split()[1]): panel for panel in soup("article")}
    for id, is_lit in enumerate([True, True, False]):
        images = cards_in(soup)[id]("img") + panels[id]("img")
        assert [pixels_of(image).mean() > 150 for image in images] == [is_lit] * 10


def test_the_page_says_what_it_leaves_out_and_what_it_cannot_read(tmp_path, monkeypatch):
    root, path = make_dataset(tmp_path / "arm", (10,) * 6), tmp_path / "edits.yaml"
    video_file(root, 4).write_bytes(b"no video")
    path.write_text("episodes: {2: {task: lift}}")
    monkeypatch.setattr(parts, "MAX_CARDS", 4)
    monkeypatch.setattr(report, "MAX_LISTED", 5)
    soup = page_of(root, tmp_path, edits=path, max_episodes=0)
    assert len(cards_in(soup)) == 4 and "The other 2 are left out" in soup.text
    assert len(soup("table")[-1].select("tr:has(td)")) == 5 and "The last 1 of 6" in soup.text
    assert "cannot be read" in cards_in(soup)[4].small.text and not cards_in(soup)[4].img
    assert "was not judged in 6 of 6 episodes" in soup.text


def test_the_total_of_a_format_without_declared_lengths(real, tmp_path):
    dataset, path = rt.open_dataset(real / "bridge_rlds"), tmp_path / "edits.yaml"
    path.write_text("episodes: {2: {cut: [[0, 5]]}}")
    soup = page_of(dataset, tmp_path, edits=path, max_episodes=0)
    assert f"save 5 frames of {sum(map(len, dataset))} frames" in soup.select_one(".lead").text


@pytest.mark.parametrize("subject", ["edits", "cache"])
def test_the_pictures_follow_a_shift_and_a_split_take_has_one_card(counting, tmp_path, subject):
    path = tmp_path / "edits.yaml"
    path.write_text("episodes: {3: {shift: {top: 4}}, 5: {cut: [[10, 20]]}}")
    source = dataset = rt.open_dataset(counting, edits=path)
    if subject == "cache":
        source = rt.score(dataset, tmp_path / "cache", method="uniform")
    soup = page_of(source, tmp_path)
    assert len(dataset) == len(soup.select(".card")) + 1 == 7
    assert numbers_in(cards_in(soup)[3]) == [3004, 3029]


def test_the_report_never_asks_for_the_visual_encoder(counting, tmp_path, monkeypatch):
    monkeypatch.setattr(looking, "find_weights", lambda: pytest.fail("It looked for DINOv2."))
    soup = page_of(rt.score(counting, tmp_path / "cache", method="uniform"), tmp_path)
    assert "was not judged in 6 of 6 episodes" in soup.select_one(".notes").text
