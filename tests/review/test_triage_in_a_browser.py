"""The grid, flags, cameras and curves of the review screen, in headless Chromium."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from browsers import Screen, expect
from builders import numbered, shown
from PIL import Image
from robots import take

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.edits.camera_remedies import shift_remedy
from retime_nb.edits.edit import Cut, Edit, Flag
from retime_nb.edits.edit_list import EditList

FRAMES = 60
BLACK, TOP, WRIST = (f"observation.images.{name}" for name in ("black", "top", "wrist"))
WRIST_ADDS = 500  # to the number that the top camera shows
SEARCH_BEFORE_THE_FIRST_ANSWER = """new MutationObserver((_, observer) => {
  const search = document.querySelector("[data-is=search]");
  if (!search) return;
  observer.disconnect();
  search.value = "4";
  search.dispatchEvent(new Event("input"));
}).observe(document, {childList: true, subtree: true})"""


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    """Eight takes of two arms. Frame i of take e shows 1000 e + i. The first camera is black."""
    takes = []
    for id in range(8):
        arms = [take(id + side, width=3) for side in (0, 100)]
        columns = {
            "action": np.hstack([arm.action for arm in arms])[::7][:FRAMES].astype("f4"),
            "observation.state": np.hstack([arm.state for arm in arms])[::7][:FRAMES].astype("f4"),
        }
        cameras = {BLACK: np.zeros((FRAMES, 64, 64, 3), np.uint8)}
        for camera, first in ((TOP, 1000 * id), (WRIST, 1000 * id + WRIST_ADDS)):
            cameras[camera] = np.stack([numbered(first + frame) for frame in range(FRAMES)])
        takes.append(EpisodeArrays("lift", columns, cameras))
    joints = ("yaw", "shoulder", "elbow", "gripper")
    names = [f"{side}_{joint}" for side in ("left", "right") for joint in joints]
    layout = Layout(10, names={"action": names, "observation.state": names})
    return write_lerobot_v3(tmp_path_factory.mktemp("arms") / "arms", takes, layout)


@pytest.fixture
def path(arms, tmp_path):
    hand = Flag("A hand", 25, 35, 6, camera=WRIST, frame=30, box=(0.25, 0.5, 0.75, 1))
    jump = Flag("The elbow jumps", 40, 42, 5, value="action[2]")
    remedy = shift_remedy(rt.open_dataset(arms), [3], TOP, 4)
    edits = [
        Edit(0, drop="it fell", flags=[Flag("No video", weight=9)]),
        Edit(1, reviewed=True, flags=[Flag("Too long", weight=8)]),
        Edit(3, [Cut(44, 52)], flags=[Flag("top is late", weight=4, camera=TOP, remedy=remedy)]),
        Edit(5, flags=[hand, jump]),
    ]
    edits = EditList(edits)
    edits.notes = ["No pictures were judged."]
    edits.save(tmp_path / "edits.yaml")
    return edits.path


def numbers_on(canvases):
    pixels = (
        "all => all.map(canvas => [...canvas.getContext('2d').getImageData(0, 0, 64, 64).data])"
    )
    return shown(np.reshape(canvases.evaluate_all(pixels), (-1, 64, 64, 4)))


def dropped(path):
    return sorted(id for id, edit in rt.open_edits(path).items() if edit.drop)


def test_the_grid(browser, review, arms, path):
    before = dict(rt.open_edits(path))
    with review(arms, "--edits", path) as (_, address):
        screen = Screen(browser, address)
        expect(screen.page.locator(".tile canvas")).to_have_count(17)
        expect(screen["notes"]).to_contain_text("No pictures were judged.", use_inner_text=True)
        order = screen.tiles()
        assert order == [5, 3, 2, 4, 6, 7, 0, 1]
        assert numbers_on(screen.tile(2).locator("canvas")) == [2000, 2059]
        assert numbers_on(screen.tile(5).locator("canvas")) == [5500, 5530, 5559]
        box = screen.tile(5).locator("figure").nth(1).locator("rect")
        sides = [box.get_attribute(side) for side in ("x", "y", "width", "height")]
        assert sides == ["16", "32", "32", "32"] and screen.page.locator(".tile rect").count() == 1

        place = screen.tile(4).bounding_box()
        screen.tile(3).click()
        screen.tile(6).click(modifiers=["Shift"])
        screen.tile(2).click()
        assert screen.tiles("[aria-selected=true]") == [3, 4, 6]
        screen.press("d")
        assert dropped(path) == [0, 3, 4, 6] and not screen.tiles("[aria-selected=true]")
        screen.press("z", "z")
        expect(screen["alert"]).to_contain_text("nothing to undo")
        assert dropped(path) == [0] and rt.open_edits(path)[3].cut == before[3].cut
        assert screen.tiles() == order and screen.tile(4).bounding_box() == place

        screen.press("Home", "Shift+ArrowRight", "Shift+ArrowRight", "Shift+ArrowLeft", "t")
        screen.page.keyboard.type("add a cup")
        screen.press("Enter")
        assert [id for id, edit in rt.open_edits(path).items() if edit.task] == [3, 5]
        screen.press("a", "/")
        screen.page.keyboard.type("0, 5,")
        screen.press("Enter", "c")  # of all that were selected, only those still shown are kept
        edits = rt.open_edits(path)
        assert dropped(path) == [] and [id for id in edits if edits[id].reviewed] == [0, 1, 5]
        screen["search"].fill("")
        assert screen.tiles() == [3, 2, 4, 6, 7, 5, 0, 1]

        screen["gridCamera"].select_option(WRIST)
        expect(screen.tile(2).locator("figure").first).to_have_attribute(
            "title", f"Frame 0 of {WRIST}"
        )
        assert numbers_on(screen.tile(2).locator("canvas")) == [2500, 2559]
        screen.tile(6).dblclick()
        screen.expect_open(6)
        screen.press("j", "g")
        assert screen.tiles(".current") == [7] and not screen.tiles("[aria-selected=true]")

        screen.page.add_init_script(SEARCH_BEFORE_THE_FIRST_ANSWER)
        screen.page.reload()
        expect(screen["targets"]).to_have_text("Episode 4")
        assert screen.faults == []


def test_flags_curves_and_cameras(browser, review, arms, path):
    def expect_pictures(frame, numbers):
        expect(screen["cameras"]).to_have_attribute("data-frame", str(frame))
        assert numbers_on(screen["cameras"].locator("canvas"))[1:] == numbers

    def drawn():
        keys = "paths => paths.map(path => path.dataset.value)"
        return sorted(screen.page.locator(".track path[data-value]").evaluate_all(keys))

    with review(arms, "--edits", path) as (_, address):
        screen = Screen(browser, address, height=1100)
        screen.open(5)
        screen["reasons"].get_by_text("A hand").click()
        expect_pictures(30, [5030, 5530])
        figures = screen["cameras"].locator("figure").all()
        assert [figure.locator("rect").count() for figure in figures] == [0, 0, 1]
        screen["reasons"].get_by_text("The elbow jumps").click()
        expect(screen["allCurves"]).to_be_visible()
        expect_pictures(40, [5040, 5540])
        assert drawn() == ["action[2]"] and screen["cameras"].locator("rect").count() == 0
        values = screen.page.locator('.key[data-value^="action["] output').all_text_contents()
        recorded = rt.open_dataset(arms).episode(5).actions[40]
        assert np.allclose(sorted(map(float, values)), sorted(recorded), rtol=1e-3)

        expect(screen.page.locator(".lane.state")).to_be_hidden()
        screen.page.locator(".action .group", has_text="right").click()
        expect(screen.page.locator('.track path[data-value="action[4]"]')).to_be_attached()
        right_arm = [f"{key}[{at}]" for key in ("action", "observation.state") for at in (4, 5, 6)]
        assert drawn() == right_arm
        screen.page.locator('.key[data-value="observation.state[1]"]').click()
        expect(screen.page.locator(".track path[data-value]")).to_have_count(1)
        assert drawn() == ["observation.state[1]"]
        screen.press("Escape")
        expect(screen.page.locator(".track path[data-value]")).to_have_count(16)

        screen.open(3)
        screen.seek(10)
        screen["reasons"].get_by_role("button", name="Shift the camera").click()
        expect(screen["reasons"].get_by_role("button")).to_have_count(0)
        expect_pictures(10, [3014, 3510])
        screen.press("m")
        screen["camera"].select_option("top")
        expect(screen["late"]).to_have_value("4")
        screen["otherCamera"].select_option("wrist")
        screen["exchangeForm"].get_by_role("button").click()
        expect(screen["reasons"]).to_contain_text("top and wrist exchanged")
        expect_pictures(10, [3514, 3010])
        screen["late"].fill("-2")
        screen.press("Enter")
        expect(screen["reasons"]).to_contain_text("2 frames later")
        expect_pictures(10, [3508, 3010])

        screen["search"].fill("3, 6")
        screen["mendsAll"].check()
        screen["late"].fill("1")
        screen.press("Enter", "g")
        screen["gridCamera"].select_option(WRIST)
        first_picture = screen.tile(6).locator("figure").first
        expect(first_picture).to_have_attribute("title", f"Frame 0 of {WRIST}")
        assert numbers_on(screen.tile(3).locator("canvas")) == [3000, 3059]
        assert rt.open_edits(path)[6].shift == {"top": 1}
        screen.press("z")
        assert screen.faults == []
    episode = rt.open_dataset(arms, edits=path).episode(3)
    assert shown(episode.frames(TOP, [0])) == [3500] and shown(episode.frames(WRIST, [0])) == [3002]


def test_keys_reach_the_episode_and_the_frames_that_were_meant(browser, review, arms, path):
    with review(arms, "--edits", path) as (_, address):
        screen = Screen(browser, address, height=1100)
        screen.open(2)
        screen.press("/", "4", "Enter", "d", "/", "6", "Enter", "t", "x", "Enter")
        screen.press("/", "7", "Enter", "Enter", "/", "9", "Enter", "d", "Enter")
        expect(screen["title"]).to_have_text("No episode fits")
        edits = rt.open_edits(path)
        assert dropped(path) == [0, 4] and edits[6].task == "x" and edits[7].reviewed
        assert 2 not in edits

        screen.open(3)
        for stop in (20, 46):  # the second lies in a cut
            screen.seek(12)
            screen.press("i")
            screen.seek(stop)
            screen.press("o")
            expect(screen["selected"]).to_have_text(f"frames 12:{stop + 1}")
        screen.drag(8, 28)
        screen.press("s", "4", "Enter")
        expect(screen["reasons"]).to_contain_text("times as fast as its recorded top speed")

        whole = path.read_text()
        path.write_text(whole + "mistyped: 1\n")
        screen.press("z")
        expect(screen["alert"]).to_contain_text("mistyped")
        path.write_text(whole)
        screen.press("z")
        assert not rt.open_edits(path)[3].speed and rt.open_edits(path)[7].reviewed

        screen["method"].select_option("uniform")
        expect(screen["timeline"]).to_contain_text("12 of 60 frames kept")  # this moves the slider
        screen["ratio"].click()
        expect(screen["timeline"]).to_contain_text("30 of 60 frames kept")
        screen.press("ArrowDown")
        screen.expect_open(2)
        assert screen.faults == []


def test_a_slow_kernel_and_a_step_back_before_it_answers(browser, review, arms, path):
    with review(arms, "--edits", path) as (_, address):
        screen = Screen(browser, address)
        screen.open(3)
        with screen.silent_kernel():
            screen.press("ArrowDown")
            expect(screen["alert"]).to_contain_text("does not answer yet")
            screen.press("ArrowUp")
        expect(screen["alert"]).to_be_hidden()  # so the answer about episode 2 has come
        screen.expect_open(3)
        expect(screen["cameras"]).to_have_attribute("data-frame", "0")
        assert numbers_on(screen["cameras"].locator("canvas"))[1:] == [3000, 3500]
        assert screen.faults == []


def save_screenshot(screen, path, height):
    """With 256 colours, which makes it far smaller."""
    clip = {"x": 0, "y": 0, "width": screen.page.viewport_size["width"], "height": height}
    image = Image.open(io.BytesIO(screen.page.screenshot(clip=clip))).convert("RGB")
    image.quantize(256, Image.Quantize.MEDIANCUT, kmeans=1, dither=Image.Dither.NONE).save(
        path, optimize=True
    )


@pytest.mark.skipif("RETIME_SCREENSHOT" not in os.environ, reason="RETIME_SCREENSHOT is not set")
def test_the_pictures_of_the_manual(browser, review, real, tmp_path):
    target = Path(os.environ["RETIME_SCREENSHOT"])
    for name in ("g1_small_v21", "cr5_small_v21"):
        rt.curate(real / name).save(tmp_path / name / "edits.yaml")

    with review(real / "g1_small_v21", "--edits", tmp_path / "g1_small_v21/edits.yaml") as served:
        screen = Screen(browser, served[1], width=1100, height=800)
        tiles = screen.page.locator(".tile")
        expect(tiles.locator("rect").first).to_be_visible()
        expect(tiles.locator(".pictures:empty")).to_have_count(0)
        tiles.first.click()
        tiles.nth(3).click(modifiers=["Shift"])
        last = tiles.nth(11).bounding_box()
        save_screenshot(screen, target, last["y"] + last["height"])

    with review(real / "cr5_small_v21", "--edits", tmp_path / "cr5_small_v21/edits.yaml") as served:
        screen = Screen(browser, served[1], width=1100, height=800)
        screen.open(26)
        screen["reasons"].locator(".leads").first.click()
        expect(screen["cameras"].locator("rect").first).to_be_visible()
        tools = screen["tools"].bounding_box()
        save_screenshot(screen, target.with_name("episode.png"), tools["y"] + tools["height"] + 4)
