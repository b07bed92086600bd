"""A list that is given with the copy that it has made."""

import numpy as np
import pytest

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")
EXCHANGE = "{exchange: [top, wrist]}"


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    """Four takes. The camera `top` is dark, and `wrist` is bright."""
    episodes = []
    for episode in range(4):
        action = np.sin(np.arange(12)[:, None] / 5 + [episode, 3 * episode]).astype("f4")
        dark = np.full((12, 64, 64, 3), 30, np.uint8)
        cameras = {"observation.images.top": dark, "observation.images.wrist": dark + 190}
        columns = {"action": action, "observation.state": action}
        episodes.append(EpisodeArrays("wave", columns, cameras))
    return write_lerobot_v3(tmp_path_factory.mktemp("data") / "cubes", episodes, Layout(fps=10))


def copy_with(text, cubes, folder, to="zarr", tied=False):
    path = folder / "edits.yaml"
    path.write_text(text)
    if tied:
        rt.open_edits(path, cubes).save(path)
    return rt.convert(cubes, folder / "clean", to, edits=path).path, path


@pytest.mark.parametrize(
    "entry", ["{drop: bad}", "{cut: [[0, 2]]}", "{task: pour}", "{shift: {top: 1}}", EXCHANGE]
)
def test_a_typed_entry_is_refused_on_its_copy_and_on_a_copy_of_that(cubes, tmp_path, entry):
    clean, path = copy_with(f"episodes:\n  1: {entry}\n", cubes, tmp_path)
    again = rt.convert(clean, tmp_path / "again", "zarr").path
    path.write_text(path.read_text() + "  2: {task: added later}\n")
    for copy in (clean, again):
        with pytest.raises(rt.RetimeError, match=r"applied already.* episodes 1 "):
            rt.open_dataset(copy, edits=path)
    assert len(rt.open_dataset(cubes, edits=path)) >= 3


@pytest.mark.parametrize("tied", ["never", "before", "after"])
@pytest.mark.parametrize(
    "text",
    [
        f"cameras: {{all: {EXCHANGE}}}\nepisodes: {{3: {{reviewed: true}}}}",
        f"cameras: {{1-2: {EXCHANGE}}}\nepisodes: {{0: {{drop: bad}}}}",
        f"episodes: {{0: {{drop: bad}}, 2: {EXCHANGE}}}",
    ],
)
def test_cameras_are_not_exchanged_back(cubes, tmp_path, text, tied):
    clean, path = copy_with(text, cubes, tmp_path, tied=tied == "before")
    if tied == "after":
        rt.open_edits(path, cubes).save(path)
    with pytest.raises(rt.RetimeError, match="applied already"):
        rt.convert(clean, tmp_path / "again", "zarr", edits=path)


def test_every_command_refuses_and_the_advice_works(cubes, tmp_path, retime):
    clean, path = copy_with("episodes: {1: {drop: bad}}", cubes, tmp_path, "lerobot-v3")
    before = path.read_bytes()
    for command in (["stats", clean, "--edits"], ["curate", clean, "--no-vision", "-o"]):
        done = retime(*command, path)
        assert done.status and "applied already" in done.err and "a new file" in done.err
    with pytest.raises(rt.RetimeError, match="applied already"):
        rt.curate(clean, vision=False).save(path)
    with pytest.raises(rt.RetimeError, match="applied already"):
        rt.explore(clean, edits=path)
    assert path.read_bytes() == before

    new_path = tmp_path / "new.yaml"
    assert not retime("curate", clean, "--no-vision", "-o", new_path).status
    edits = rt.open_edits(new_path, clean)
    edits[1].drop = "bad"
    edits.save(new_path)
    assert rt.open_dataset(clean, edits=new_path).episode_ids == [0, 2]


def test_another_take_of_the_same_number_can_be_exchanged(cubes, tmp_path):
    clean, _ = copy_with(f"episodes: {{0: {{drop: bad}}, 2: {EXCHANGE}}}", cubes, tmp_path)
    edits, path = rt.curate(clean, vision=False), tmp_path / "new.yaml"
    edits[2].exchange = [("top", "wrist")]
    edits.save(path)
    is_bright = [
        take.frames("top", [0]).mean() > 128 for take in rt.open_dataset(clean, edits=path)
    ]
    assert is_bright == [False, True, True]


def test_a_damaged_carried_list_stops_nothing(cubes, tmp_path):
    clean, path = copy_with("episodes: {1: {drop: bad}}", cubes, tmp_path)
    (clean / "retime_sources/cubes/edits.yaml").write_text("episodes: [")
    path.write_text("episodes: {0: {drop: dark}}")
    with pytest.warns(rt.RetimeWarning, match="unknown which edits"):
        assert rt.open_dataset(clean, edits=path).episode_ids == [1, 2]
