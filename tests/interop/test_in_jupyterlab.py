"""The explorer and the progress bar in a real JupyterLab, through headless Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import retime_nb as rt

CELLS = [
    "import retime_nb as rt\nrt.explore(rt.open_dataset({path!r}))",
    "import time\n"
    "def slow(episode):\n    time.sleep(0.3)\n    return episode.timestamps\n"
    "rt.score({path!r}, 'cache', method=slow)",
]


@pytest.fixture
def lab(tmp_path, demo):
    """The address of a notebook, on a server of this test's own on loopback."""
    cells = [nbformat.v4.new_code_cell(cell.format(path=str(demo))) for cell in CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "try.ipynb")
    homes = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    flags = ["--ip=127.0.0.1", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    flags += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    token = secrets.token_hex()
    env = os.environ | homes | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=env)
    try:
        while not list(tmp_path.glob("RUNTIME/jpserver-*.html")):  # written after the JSON
            assert server.poll() is None
            time.sleep(0.2)
        (info,) = tmp_path.glob("RUNTIME/jpserver-*.json")
        yield f"{json.loads(info.read_text())['url']}lab/tree/try.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def type_into(page, label, value):
    readout = page.locator(".widget-hslider", has_text=label).locator(".widget-readout")
    readout.fill(value)
    readout.press("Enter")


def test_the_explorer_follows_its_controls(lab, demo, tmp_path):
    record = rt.score(demo, tmp_path / "c", method="events", ratio=0.3)[demo.name, 1]
    grasp = record.protected_indices[1]
    pause = record.scores.argmin()
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 1100}, device_scale_factor=1.5)
        page.goto(lab)
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
        expect(page.get_by_text("frames kept")).to_be_visible()
        expect(page.locator(".widget-hprogress .progress-bar-success")).to_be_visible()
        expect(page.get_by_text("Score cache cache")).to_be_visible()
        picture, plot = page.locator("img.widget-image").all()
        before = [image.get_attribute("src") for image in (picture, plot)]

        page.get_by_label("episode", exact=True).select_option("1")
        page.get_by_label("method").select_option("events")
        type_into(page, "ratio", "0.3")
        kept = f"{len(record.keep_indices)} of {len(record)} frames kept"
        expect(page.get_by_text(kept)).to_be_visible()
        for frame, fate in ((pause, "dropped"), (grasp, "kept")):
            type_into(page, "frame", str(frame))
            expect(page.get_by_text(f"frame {frame}: {fate}")).to_be_visible()
        for image, source in zip((picture, plot), before, strict=True):
            expect(image).not_to_have_attribute("src", source)
            assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100

        cursor = page.locator("[style*='border-left:2px']")
        expect(cursor).to_be_visible()
        box = plot.bounding_box()
        share = ((cursor.bounding_box()["x"] - box["x"]) / box["width"] - 0.08) / 0.72
        assert share == pytest.approx((grasp + 0.5) / len(record), abs=0.01)
        if target := os.environ.get("RETIME_SCREENSHOT"):
            page.locator(".widget-vbox").first.screenshot(path=target)

        page.locator(".widget-play button").first.click()
        expect(page.get_by_text(f"frame {len(record) - 1}:")).to_be_visible()
        browser.close()
