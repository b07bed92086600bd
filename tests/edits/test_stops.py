"""Short stops: one text per episode, which everything treats as cut frames."""

import base64
import zlib
from dataclasses import replace

import numpy as np
import pytest
from builders import make_dataset, played, recorded_frames, shown
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.demo.examples import example_dataset
from retime_nb.demo.other_formats import example_droid
from retime_nb.edits.authorship import persons_part, with_persons_part
from retime_nb.edits.edit import TOOL, Cut, Edit, Speed, decode_stops, encode_stops
from retime_nb.edits.edit_list import EditList, read_edits
from retime_nb.edits.entries import entry_of, parse_edit
from retime_nb.edits.splits import cuts_to_test
from retime_nb.files.hashing import hash_of
from retime_nb.trainers.droid_ranges import ranges_of


def stops_at(*stopped, frames=100):
    return encode_stops(np.isin(np.arange(frames), stopped))


def from_tool(*stopped, cut=(), frames=100, id=0):
    cuts = [Cut(start, stop, "pause", TOOL) for start, stop in cut]
    edit = Edit(id, cuts, frames=frames, stops=stops_at(*stopped, frames=frames))
    edit.seal = edit.expected_seal
    return edit


def curated_again(old, new):
    """The entry after curating, saved and opened."""
    return parse_edit(0, entry_of(with_persons_part(new, persons_part(old))))


@given(st.lists(st.booleans(), min_size=1, max_size=70), st.integers(0, 80))
def test_stops_fit_only_their_own_length(is_stop, frames):
    stops = encode_stops(np.array(is_stop))
    assert decode_stops(stops, len(is_stop)).tolist() == is_stop
    assert bool(stops) == any(is_stop)
    if stops and frames != len(is_stop):
        with pytest.raises(rt.UsageError, match="another episode's"):
            decode_stops(stops, frames)


def test_a_long_episodes_stops_take_about_two_letters_each():
    runs = np.random.default_rng(0).integers(1, 15, 14_000)
    is_stop = np.repeat(np.arange(len(runs)) % 2 == 1, runs)[:100_000]
    stops = encode_stops(is_stop)
    assert np.array_equal(decode_stops(stops, 100_000), is_stop)
    assert len(stops) < 14_000


@pytest.mark.parametrize(
    "stops",
    [
        "yes",
        "Käse",
        stops_at(3, 50)[:-4],
        base64.b64encode(base64.b64decode(stops_at(3, 50)) + b"more").decode(),
        base64.b64encode(zlib.compress(b"\xff" * 10**6)).decode(),
        stops_at(3, frames=99),
        [[3, 5]],
    ],
    ids=["word", "not ASCII", "cut short", "too long", "oversized", "another's", "ranges"],
)
def test_damaged_stops_are_refused(stops):
    with pytest.raises(rt.UsageError, match="episode 7: stops"):
        parse_edit(7, {"frames": 100, "stops": stops})


@pytest.mark.parametrize("name", ["edits.yaml", "edits.json"])
def test_stops_are_saved_and_counted(tmp_path, name):
    edit = from_tool(5, 6, 20, 21, 50, cut=[(0, 6)])
    edit.cut.append(Cut(21, 30))
    edit.speed.append(Speed(40, 61, 2))
    EditList([edit]).save(tmp_path / name)
    edits = read_edits(tmp_path / name)
    assert edits[0] == edit and edits[0].is_sealed
    totals = edits.totals()
    assert totals["frames_cut"] == {"pause": 6, "by hand": 9, "short stops": 3}
    assert (totals["frames_kept"], totals["frames_after"]) == (82, 72)


def test_stops_count_towards_every_frame_being_cut():
    edit = from_tool(0, 99)
    edit.cut.append(Cut(1, 99))
    with pytest.raises(rt.UsageError, match="every frame is cut"):
        parse_edit(0, entry_of(edit))
    joined = curated_again(Edit(0, [Cut(1, 99)]), from_tool(0, 99))
    assert np.flatnonzero(joined.durations).tolist() == [0, 99]


def test_a_seal_without_stops_is_as_it_was_released():
    assert from_tool(cut=[(0, 9)]).seal == hash_of([[(0, 9)], None, None])[:8]


def test_curating_again_replaces_stops_beside_a_persons_cut():
    old = from_tool(10)
    old.cut.append(Cut(50, 60))
    new = curated_again(old, from_tool(20))
    assert np.flatnonzero(new.is_cut).tolist() == [20, *range(50, 60)]
    assert new.is_sealed and not new.reviewed


@pytest.mark.parametrize(
    "change, to_test",
    [
        ({"stops": ""}, [[70, 90]]),
        ({"stops": stops_at(30)}, [[30, 31], [70, 90]]),
        ({"seal": None}, [[10, 11], [70, 90]]),
        ({"reviewed": True}, []),
        ({"cut": []}, []),
    ],
)
def test_stops_stay_as_a_person_left_them(change, to_test):
    edit = replace(from_tool(10, cut=[(70, 90)]), **change)
    is_cut = edit.is_cut
    for _ in range(2):
        edit = curated_again(edit, from_tool(20))
        assert edit.reviewed and np.array_equal(edit.is_cut, is_cut)
        assert cuts_to_test(edit) == to_test


@pytest.mark.parametrize(
    "cuts, to_test",
    [
        ([], []),
        ([(12, 20)], [[12, 20]]),
        ([(5, 10), (12, 20)], [[5, 20]]),
        ([(2, 8), (90, 99)], []),
    ],
)
def test_only_what_a_persons_cut_hides_is_tested(cuts, to_test):
    edit = from_tool(0, 1, 10, 11, 20, 21, 99, cut=[(22, 40)])
    edit.cut += [Cut(*cut) for cut in cuts]
    assert cuts_to_test(edit) == to_test


def test_a_dataset_is_seen_without_its_stops(tmp_path):
    recorded = example_dataset()
    frames = len(recorded.episode(0))
    path = tmp_path / "edits.yaml"
    stamps = set()
    for stopped in ([41, 42, 46], [41, 42, 47]):  # the robot travels here
        EditList([from_tool(*stopped, frames=frames)]).save(path)
        edited = example_dataset(edits=path)
        assert edited.episode_ids == recorded.episode_ids and not edited.timelines.is_retimed
        assert edited.declared_lengths[0] == frames - 3
        expected = np.delete(recorded.episode(0).actions, stopped, axis=0)
        assert np.array_equal(edited.episode(0).actions, expected)
        stamps.add(edited.stamp())
    assert len(stamps) == 2

    edit = from_tool(40, 41, 50, 51, frames=frames)
    edit.cut.append(Cut(42, 50))
    EditList([edit]).save(path)
    edited = example_dataset(edits=path)
    assert edited.episode(0).timeline.frames.tolist() == list(range(40))
    assert edited.episode(1000).timeline.frames.tolist() == list(range(52, frames))
    assert edited.declared_lengths[1000] == frames - 52


def test_droid_ranges_are_trimmed_before_cuts_and_not_before_stops(tmp_path):
    droid = example_droid()
    frames = len(rt.open_dataset(droid).episode(0))
    path = tmp_path / "edits.yaml"
    EditList([from_tool(2, 5, 6, 9, cut=[(11, 13)], frames=frames)]).save(path)
    edited = rt.open_dataset(droid, edits=path, episodes=[0])
    with pytest.warns(rt.RetimeWarning, match="short stops of the episodes 0, but"):
        (untrimmed,), (trimmed,) = ranges_of(edited).values(), ranges_of(edited, 3).values()
    assert untrimmed == [[0, 2], [3, 5], [7, 9], [10, 11], [13, frames]]
    assert trimmed == [[0, 2], [3, 5], [7, 8], [13, frames]]


@pytest.mark.parametrize("codec, form", [("av1", "spliced"), ("h264-b-frames", "encoded")])
def test_a_copy_has_every_frame_between_hundreds_of_stops(tmp_path, codec, form):
    random = np.random.default_rng(0)
    runs = np.column_stack([random.integers(1, 10, 200), random.integers(1, 4, 200)]).ravel()
    is_stop = np.repeat(np.arange(400) % 2 == 1, runs)
    kept = np.flatnonzero(~is_stop).tolist()
    root = make_dataset(tmp_path / "arm", (len(is_stop),), codec=codec)
    path = tmp_path / "edits.yaml"
    EditList([from_tool(*np.flatnonzero(is_stop), frames=len(is_stop))]).save(path)
    done = rt.convert(root, tmp_path / "copy", "lerobot-v3", edits=path)
    assert done.cameras == {form: 1}
    (episode,) = rt.open_dataset(tmp_path / "copy")
    assert list(recorded_frames(episode)) == kept == played(tmp_path / "copy")
    assert shown(episode.frames("top", range(len(kept)))) == kept
    assert np.array_equal(episode.actions, rt.open_dataset(root).episode(0).actions[kept])
    assert np.allclose(np.diff(episode.timestamps), 0.1, atol=1e-4)
