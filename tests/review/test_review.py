"""The review screen behind its page, and the report. test_in_a_browser.py tests the page itself."""

import io
import json
import re
import shlex
import threading

import numpy as np
import pytest
import yaml
from bs4 import BeautifulSoup
from builders import (
    data_file,
    make_dataset,
    set_value,
    shown,
    video_file,
    write_lines,
    write_video,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from robots import LEAD_IN, PAUSE, take, written

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.edits import edit_list
from retime_nb.edits.edit import TOOL, Cut, Edit, encode_pace, encode_stops
from retime_nb.review import changes, thumbnails
from retime_nb.review.episode_lanes import _heights_of_moving
from retime_nb.review.lanes import make_marks
from retime_nb.review.screen import reply_to
from retime_nb.robot.values import Value

MARKUP = "<script>alert(1)</script>$\\bad{{ 7*7 }}$"


class Page:
    """Asks as the page does, and remembers the rows that it was sent."""

    def __init__(self, *arguments, **options):
        self.session, self.rows = rt.explore(*arguments, **options).children[0].session, {}
        self.ask("rows")

    def ask(self, question, **values):
        reply, buffers = reply_to(self.session, {"id": 0, "question": question, "values": values})
        answer = json.loads(json.dumps(reply)).get("answer", reply)
        self.rows |= {row["id"]: row for row in answer.get("rows", ())}
        return answer | {"buffers": buffers}

    def change(self, ids, how, **values):
        versions = [(self.rows[id]["index"], self.rows[id]["version"]) for id in ids]
        return self.ask("change", how=how, values=values, versions=versions)["refusal"]

    def episode(self, id, **values):
        answer = self.ask("episode", index=self.rows[id]["index"], **values)
        return answer | {"soup": BeautifulSoup(answer["timeline"], "html.parser")}

    def notes(self, id, **values):
        return [note.text for note in self.episode(id, **values)["soup"].select(".scores > small")]


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return written(tmp_path_factory.mktemp("arm") / "arm", [take(n) for n in range(4)])


@pytest.fixture
def path(arm, tmp_path):
    rt.curate(arm).save(tmp_path / "edits.yaml")
    return tmp_path / "edits.yaml"


ranges = st.lists(st.integers(0, 60), min_size=2, max_size=2, unique=True).map(sorted)


@given(
    st.lists(st.tuples(st.sampled_from(["cut", "keep", 0.5, 1, 3]), ranges), max_size=8),
    st.sets(st.integers(0, 59)),
    st.booleans(),
)
def test_changes_are_strokes_on_the_durations(strokes, stopped, breaks_seal):
    is_stop = np.isin(np.arange(61), list(stopped))
    edit = Edit(0, [Cut(0, 10, "lead-in", TOOL)], frames=61, stops=encode_stops(is_stop))
    edit.seal = edit.expected_seal
    if breaks_seal:
        edit.cut = [Cut(0, 10)]
        edit.drop, edit.drop_by = "typed under the tool's name", TOOL
    kept, speeds = (np.arange(61) >= 10) & ~is_stop, np.ones(61)
    for how, (start, stop) in strokes:
        if isinstance(how, str):
            edit = changes.apply_change(edit, how, start=start, stop=stop)
            kept[start:stop] = how == "keep"
        else:
            edit = changes.apply_change(edit, "speed", start=start, stop=stop, speed=how)
            speeds[start:stop] = how
    assert np.allclose(edit.durations, kept / speeds) and edit.reviewed == bool(strokes)
    assert all(cut[:2] == (0, 10) for cut in edit.cut if cut.by == TOOL)
    assert edit.is_sealed != breaks_seal and edit.has_sealed_stops == bool(edit.stops)


def test_an_episode_can_start_and_end_inside_its_first_and_last_stop():
    edit = Edit(0, frames=12, stops=encode_stops(np.arange(12) % 5 < 2))
    edit = changes.end_at(changes.start_at(edit, 1), 10)
    assert np.flatnonzero(edit.durations).tolist() == [1, 2, 3, 4, 7, 8, 9, 10]


def with_stops(path, is_sealed=True):
    """Leaves episode 0 with no cut, and with every fourth frame as a stop."""
    edits = rt.open_edits(path)
    edit = edits[0]
    edit.cut, edit.stops = [], encode_stops(np.arange(edit.frames) % 4 == 1)
    edit.pace = encode_pace(np.full(edit.frames, 0.5))
    edit.seal = edit.expected_seal if is_sealed else None
    edits.save(path)
    return edit


def test_stops_are_counted_restored_and_undone(arm, path):
    edit = with_stops(path)
    page, other, before = Page(arm, edits=path), Page(arm, edits=path), path.read_bytes()
    assert (page.rows[0]["frames"], page.rows[0]["after"]) == (444, round(333 / 2))
    assert page.rows[0]["reason"] == "cut: short stops; re-timed"
    answer = page.episode(0)
    assert np.array_equal(np.frombuffer(answer["buffers"][0], "f4"), edit.durations)
    assert answer["reasons"] == [] and len(answer["soup"].select(".span, .shade")) < 20
    assert answer["soup"].select_one(".stops title").text == "short stops: 111, with 111 frames"
    assert answer["soup"].select_one(".pace path")["d"].count("M") == 1

    assert not page.change([0], "keep", start=0, stop=200)
    assert not page.change([0], "review", reviewed=False) and not page.ask("undo")["refusal"]
    assert np.flatnonzero(rt.open_edits(path)[0].is_cut).tolist() == list(range(201, 444, 4))
    assert not page.ask("undo")["refusal"] and path.read_bytes() == before
    assert not page.ask("redo")["refusal"] and other.episode(0)["reasons"] == []

    assert not page.change([0], "keep", start=200, stop=300)  # only the stops change
    assert "another page" in other.change([0], "keep", start=400, stop=444)
    rt.curate(arm).save(path)
    assert np.flatnonzero(rt.open_edits(path)[0].is_cut).tolist() == list(range(301, 444, 4))


def test_stops_from_elsewhere_split_an_episode_without_filling_the_screen(arm, path):
    with_stops(path, is_sealed=False)
    pieces = len(rt.open_dataset(arm, edits=path)) - 3
    reasons = Page(arm, edits=path).episode(0)["reasons"]
    assert pieces > 6 and len(reasons) == 6 and f"into {pieces}." in reasons[-1]["text"]


@given(st.integers(1, 200_000), st.floats(0, 1))
def test_marks_cover_their_share_of_the_strip_at_a_bounded_cost(frames, share):
    is_marked = np.random.default_rng(0).random(frames) < share
    outline = make_marks("", is_marked).path
    edges, tops = np.array(re.findall(r"H(\d+)V(\d+)", outline), int).T
    area = np.diff(edges) @ (1 - tops[:-1] / 100)
    assert is_marked.sum() - 1e-6 <= area <= is_marked.sum() + frames / 100 and len(outline) < 6000


def test_the_report_counts_stops_and_draws_them_as_one_strip(arm, path, tmp_path):
    with_stops(path)
    rt.write_report(rt.open_dataset(arm, episodes=[0]), tmp_path / "report.html", edits=path)
    soup = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert "save 9.3 s of 14.8 s" in soup.select_one(".lead").text
    assert len(soup.select(".stops path")) == 1 and not soup.select(".span.cut, .shade")


def test_marks_reach_a_batch_a_copy_and_survive_curating(arm, path, tmp_path, retime, monkeypatch):
    page = Page(rt.open_dataset(arm, exclude_episodes=[3]), edits=path)
    assert not page.change([0], "drop", dropped=True)
    assert not page.change([1], "start_at", frame=100)
    assert not page.change([2], "keep", start=0, stop=len(LEAD_IN))
    assert not page.change([1, 2], "task", text=MARKUP)
    rt.curate(arm).save(path)

    about = page.ask("about")
    config = yaml.safe_load(about["config"]) | {"num_workers": 0, "per_device_batch_size": 500}
    batch = next(iter(rt.build_dataloader(config)))
    episodes, frames = batch["episode_index"].numpy(), batch["frame_index"].numpy()
    assert set(episodes) == {1, 2} and set(batch["task"]) == {MARKUP}
    assert frames[episodes == 1].min() >= 100 and frames[episodes == 2].min() < 30

    monkeypatch.chdir(tmp_path)
    assert retime(*shlex.split(about["command"])[1:]).status == 0
    lengths = [len(episode) for episode in rt.open_dataset("clean")]
    assert lengths == [page.rows[1]["after"], page.rows[2]["after"]]


def test_undo_and_redo_restore_the_file(arm, path):
    page, states = Page(arm, edits=path), [path.read_bytes()]
    for ids, how, values in [
        ([0], "speed", {"start": 60, "stop": 100, "speed": 2}),
        ([0, 1, 2], "task", {"text": "lift"}),
        ([0], "drop", {"dropped": True}),
    ]:
        assert not page.change(ids, how, **values)
        states.append(path.read_bytes())
    assert len(set(states)) == 4
    for question, order in (("undo", states[-2::-1]), ("redo", states[1:])):
        for state in order:
            assert not page.ask(question)["refusal"] and path.read_bytes() == state
        assert f"nothing to {question}" in page.ask(question)["error"]


def test_two_pages_never_overwrite_each_other(arm, path):
    left, right = Page(arm, edits=path), Page(arm, edits=path)
    assert not left.change([0], "task", text="left")
    assert "another page" in right.change([0, 1], "task", text="right")
    assert [edit.task for edit in rt.open_edits(path).values()] == ["left", None, None, None]
    assert right.rows[0]["task"] == "left" and not right.change([0], "task", text="right")
    assert "another page" in left.ask("undo")["refusal"] and rt.open_edits(path)[0].task == "right"

    def work(page, id):
        for frame in range(61, 81):
            page.change([id], "start_at", frame=frame)

    threads = [threading.Thread(target=work, args=args) for args in ((left, 2), (right, 3))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [rt.open_edits(path)[id].cut[0].stop for id in (2, 3)] == [80, 80]


def test_a_change_that_is_not_saved_is_not_shown(arm, path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    page, before = Page(arm, edits=path), path.read_bytes()
    assert "every frame is cut" in page.change([0], "cut", start=0, stop=page.rows[0]["frames"])
    with monkeypatch.context() as patch:
        patch.setattr(edit_list, "write_output", full)
        assert "No space" in page.change([0], "drop", dropped=True)
    assert not page.rows[0]["dropped"] and path.read_bytes() == before
    assert not page.change([1], "drop", dropped=True) and not rt.open_edits(path)[0].drop

    path.write_text("episodes: {0: {cutt: [[0, 5]]}}")
    answer = page.ask("change", how="drop", values={"dropped": True}, versions=[[0, ""]])
    assert "cutt" in answer["error"] and "cutt" in path.read_text()
    assert "name a file" in Page(arm).change([0], "drop", dropped=True)


def test_a_cut_through_motion_is_said_to_split(arm, tmp_path):
    page = Page(arm, edits=tmp_path / "new" / "edits.json")
    assert not page.change([0], "cut", start=PAUSE[10], stop=PAUSE[30])
    assert page.episode(0)["reasons"] == []
    assert not page.change([0], "cut", start=70, stop=90)
    assert [reason["frame"] for reason in page.episode(0)["reasons"]] == [90]
    assert len(rt.open_dataset(arm, edits=page.session.file.path)) == 5
    assert "has no camera" in page.episode(0)["noVideo"]


def test_a_guess_is_shown_and_confirming_it_takes_effect_on_the_open_page(tmp_path):
    takes = [EpisodeArrays("lift", {"action": take(n).action[:, :3].astype("f4")}) for n in (0, 1)]
    root, path = write_lerobot_v3(tmp_path / "blind", takes, Layout(30)), tmp_path / "edits.yaml"
    page, speed = Page(root, edits=path), {"start": 60, "stop": 100, "speed": 2}
    assert page.episode(0)["robot"]["heading"].endswith("3 values, 3 of them guessed")
    refusal = page.change([0], "speed", **speed)
    lines = [line for line in refusal.splitlines() if line.startswith("  action")]
    path.write_text("\n".join(["robot:", *lines]))
    assert lines and not page.change([0], "speed", **speed)
    answer = page.episode(0)
    assert "none of them" in answer["robot"]["heading"]
    assert answer["soup"].select_one(".action title").text.endswith("position (stated)")

    rt.write_report(root, tmp_path / "report.html", edits=path)
    soup = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert "action[0:3]: position (stated)" in soup.select_one(".robot pre").text


def test_neither_jitter_nor_a_spike_hides_the_values_that_work():
    wave, jitter = np.sin(np.arange(50) / 5), 0.002 * (np.arange(50) % 2)
    spike = 1000 * (np.arange(50) == 0)
    position = Value(name="works", column="action", index=0, travel=2)
    rate = position.but(kind="velocity", travel=30, noise=0.01)
    unused = rate.but(name="unused", travel=0.01, noise=0.003)
    assert list(_heights_of_moving(np.column_stack([wave, jitter]), [rate, unused])) == [0]
    heights = _heights_of_moving(np.column_stack([wave, spike]), [position, position])
    assert np.ptp(heights[0]) > 0.99


def numbers_in(jpegs):
    return shown(np.stack([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs]))


def test_each_picture_is_its_rows_and_a_broken_episode_opens(tmp_path):
    root = make_dataset(tmp_path / "arm", (30, 30, 30))
    video_file(root, 1).write_bytes(b"no video")
    set_value(data_file(root, 2), "action", 3, float("nan"))
    page, episode = Page(root), rt.open_dataset(root).episode(0)
    for start in (0, 10, 20, 5):
        pictures = page.ask("pictures", index=page.rows[0]["index"], start=start, count=10)[
            "buffers"
        ]
        assert numbers_in(pictures) == shown(episode.frames("top", range(start, start + 10)))
    broken = page.ask("pictures", index=page.rows[1]["index"], start=0, count=2)
    assert broken["buffers"] == [b"", b""] and "cannot be read" in broken["errors"][0]
    soup = page.episode(2)["soup"]
    assert "NaN" in soup.text and soup.select(".action path") and "nan" not in str(soup)


def test_old_scores_of_a_changed_episode_are_never_shown(tmp_path, retime):
    root = make_dataset(tmp_path / "arm", (20, 20))
    cache = rt.score(root, tmp_path / "cache", method="uniform", ratio=0.5)
    assert retime("status", cache.path).err == ""
    set_value(data_file(root, 1), "action", 0, 5.0)
    assert "the episodes 1 have changed" in retime("status", cache.path).err
    status = json.loads(retime("status", cache.path, "--json").out)
    assert status["changed_episodes"] == [{"dataset": "arm", "episode": 1}]

    page = Page(root.rename(tmp_path / "moved"), cache)
    assert page.notes(0) == ["10 of 20 frames kept."]
    assert page.notes(0, method="cache", ratio=0.25) == ["5 of 20 frames kept."]
    assert "has changed" in page.notes(1)[0] and not page.episode(1)["soup"].select(".scores path")


def test_scores_through_edits_stand_at_their_recorded_frames(arm, path, tmp_path):
    dataset = rt.open_dataset(arm, edits=path)
    page = Page(dataset, rt.score(dataset, tmp_path / "cache", method="uniform"))
    line = page.episode(0)["soup"].select(".scores path")[1]["d"]
    frames = [int(float(x)) for x in re.findall(r"([\d.]+),", line)]
    assert frames == np.flatnonzero(rt.open_edits(path)[0].durations).tolist()


def test_a_method_on_trial_keeps_the_grippers_and_says_if_it_has_no_ratio(arm, tmp_path):
    def kept(**options):
        cache = rt.score(arm, tmp_path / str(options), method="idle", **options)
        return f"{len(cache['arm', 0].keep_indices)} of"

    cache = rt.score(arm, tmp_path / "cache", method="events", gripper_dims="none")
    assert kept() != kept(gripper_dims="none")
    for page in (Page(arm, cache), Page(rt.open_dataset(arm, gripper_dims="none"))):
        note = page.notes(0, method="idle", ratio=0.5)[-1]
        assert note.startswith(kept(gripper_dims="none")) and "ratio has no effect" in note
    assert page.episode(0, method="events", ratio=0.5)["heedsRatio"]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=thumbnails.THUMBNAIL_COUNT).map(sorted))
def test_thumbnails_keep_their_order_and_never_overlap(places):
    lefts = thumbnails.left_edges(np.array(places))
    width = thumbnails.THUMBNAIL_WIDTH
    assert (np.diff([-width, *lefts, 1]) >= width - 1e-9).all()


@pytest.mark.parametrize("subject", ["edits", "cache"])
def test_the_report_opens_with_every_broken_take_of_cr5(real, tmp_path, retime, subject):
    cr5, report = real / "cr5_tables_v21", tmp_path / "report.html"
    if subject == "edits":
        (edits := rt.curate(cr5)).save(tmp_path / "edits.yaml")
        source, after = [cr5, "--edits", edits.path], edits.totals()["frames_after"]
    else:
        cache = rt.score(cr5, tmp_path / "cache", method="idle")
        source, after = [cache.path], sum(len(record.keep_indices) for record in cache.values())
    assert retime("report", *source, "-o", report, "--episodes", "3,24").status == 0
    soup = BeautifulSoup(report.read_text(), "html.parser")
    first, *_, every = ([row.td.text for row in t.select("tr:has(td)")] for t in soup("table"))
    assert soup.h1.text == "cr5_tables_v21" and first[0] == "24" and len(every) == 41
    assert len(first) <= 14
    stale_rows = soup.select('tr:-soup-contains("stale or filled in") [data-name="episodes"]')
    if subject == "edits":  # the list cuts them, so they are no longer a fault
        assert not stale_rows and all(edits[id].is_cut[0] for id in (11, 15, 27, 28, 34, 37))
    else:
        assert {"11", "15", "27", "28", "34", "37"} <= set(re.findall(r"\d+", stale_rows[0].text))
    before = sum(map(len, rt.open_dataset(cr5)))
    assert f"or {1 - after / before:.0%}" in soup.select_one(".lead").text
    assert [panel.h3.text for panel in soup("article")] == ["Episode 24", "Episode 3"]
    assert all(panel.select(".action path") and panel.select(".move") for panel in soup("article"))


def test_the_report_shows_both_sides_of_a_cut_and_all_black_cameras(tmp_path, retime):
    root, report = make_dataset(tmp_path / "arm", (30,) * 5), tmp_path / "report.html"
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": MARKUP}])
    for id in (1, 3):
        write_video(video_file(root, id), np.full((30, 64, 64, 3), 3, np.uint8))
    edits = {0: {"cut": [[8, 14, MARKUP]]}, 2: {"drop": MARKUP}}
    (path := tmp_path / "edits.json").write_text(json.dumps({"episodes": edits}))
    rt.write_report(root, report, edits=path, episodes=[0])
    soup = BeautifulSoup(report.read_text(), "html.parser")
    assert not soup("script") and soup.text.count(MARKUP) >= 7
    assert [row.td.text for row in soup.table.select("tr:has(td)")] == ["1", "3"]
    assert {"8: left out", "14: goes on"} < {caption.text for caption in soup("figcaption")}
    assert retime("report", root, "--edits", path, "-o", path).status == 2

    cache = rt.score(root, tmp_path / "cache", method="uniform")
    done = retime("report", cache.path, "-o", report, "--max-episodes", 0, "--cameras", "top")
    assert done.status == 0 and "is black in the episodes 1, 3," in done.err


def test_the_report_lists_only_the_chosen_episodes(arm, path, tmp_path):
    report = tmp_path / "report.html"
    rt.write_report(rt.open_dataset(arm, exclude_episodes=[1]), report, 0, edits=path)
    every = BeautifulSoup(report.read_text(), "html.parser")("table")[-1]
    assert sorted(row.td.text for row in every.select("tr:has(td)")) == ["0", "2", "3"]


def test_the_report_shows_only_scores_where_the_data_has_changed_or_moved(tmp_path):
    def panels():
        rt.write_report(cache, tmp_path / "report.html")
        soup = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
        return {panel.h3.text: panel for panel in soup("article")}

    root = make_dataset(tmp_path / "arm", (20, 20))
    cache = rt.score(root, tmp_path / "cache", method="uniform")
    set_value(data_file(root, 1), "action", 0, 5.0)
    with pytest.warns(rt.RetimeWarning, match="the episodes 1 have changed"):
        by_title = panels()
    assert by_title["Episode 0"].img and by_title["Episode 0"].select(".action")
    assert "has changed" in by_title["Episode 1"].text and not by_title["Episode 1"].img

    root.rename(tmp_path / "moved")
    by_title = panels()
    assert len(by_title) == 2
    for panel in by_title.values():
        assert panel.select(".scores path") and not panel.select(".action, img")
