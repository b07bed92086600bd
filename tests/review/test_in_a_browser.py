"""The review screen in headless Chromium: on its own page, and in a real JupyterLab.

They are skipped without Chromium or Playwright, unless RETIME_REQUIRE_BROWSER is set.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import nbformat
import numpy as np
import psutil
import pytest
from builders import make_dataset, write_lines

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.demo.dataset import write_raw_dataset
from retime_nb.edits.edit import TOOL, Cut, Edit, encode_stops
from retime_nb.edits.edit_list import EditList
from retime_nb.review.serving import free_port

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    expect = sync_playwright = None

TIMEOUT_S = 120  # a kernel starts slowly on a busy machine; no test that passes waits this long


@pytest.fixture(scope="module")
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if sync_playwright is None or executable is None:
        reason = "chromium is not on the path" if sync_playwright else "playwright is not installed"
        if os.environ.get("RETIME_REQUIRE_BROWSER"):
            pytest.fail(f"RETIME_REQUIRE_BROWSER is set, but {reason}", pytrace=False)
        pytest.skip(reason)
    expect.set_options(timeout=1000 * TIMEOUT_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def browser(chromium):
    """Closes a test's pages, which would go on calling their server during the next test."""
    yield chromium
    for context in chromium.contexts:
        context.close()


def stop(server):
    server.terminate()
    try:
        server.wait(TIMEOUT_S)
    finally:
        server.kill()


@pytest.fixture
def review(retime_command):
    """Runs `retime review`, and gives its process and its address."""

    @contextmanager
    def run(*arguments):
        command = [*retime_command, "review", "--no-browser", "--port=0", *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                first_line = server.stdout.readline()
                assert first_line.startswith("Open "), "The server did not start."
                yield server, first_line.split()[-1]
            finally:
                stop(server)

    return run


class Screen:
    def __init__(self, browser, address, width=1400, height=900, **options):
        self.page = browser.new_page(viewport={"width": width, "height": height}, **options)
        self.page.set_default_timeout(1000 * TIMEOUT_S)
        self.faults = []
        origin = address.split("/")[2]
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("dialog", lambda dialog: self.faults.append(dialog.message))
        elsewhere = re.compile(rf"https?://(?!{re.escape(origin)}/)")
        self.page.route(elsewhere, lambda r: (self.faults.append(r.request.url), r.abort()))
        self.page.goto(address)

    def __getitem__(self, name):
        return self.page.locator(f'[data-is="{name}"]')

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        expect(self["saved"]).not_to_have_text("Saving…")

    def open(self, id):
        self["search"].fill(str(id))
        self.page.locator(".retime .row").first.click()
        expect(self["title"]).to_have_text(f"Episode {id}")
        self["search"].fill("")
        self.press("Enter")

    def point(self, frame, lane):
        frames = int(self["length"].inner_text().split()[0])
        box = self.page.locator(f".lane.{lane} .track").bounding_box()
        return box["x"] + box["width"] * frame / frames, box["y"] + box["height"] / 2

    def drag(self, start, stop, lane="action"):
        self.page.mouse.move(*self.point(start, lane))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(stop, lane), steps=3)
        self.page.mouse.up()

    def seek(self, frame):
        self.page.mouse.click(*self.point(frame + 0.5, "action"))
        expect(self["place"]).to_contain_text(f"frame {frame},")

    def watch(self):
        """Plays to the end, and gives the frames that were painted."""
        self["cameras"].evaluate(
            "box => { window.painted = [];"
            "new MutationObserver(() => painted.push(+box.dataset.frame))"
            ".observe(box, {attributeFilter: ['data-frame']}) }"
        )
        self.press("Space")
        last = int(self["length"].inner_text().split()[0]) - 1
        expect(self["cameras"]).to_have_attribute("data-frame", str(last))
        return self.page.evaluate("painted")


def test_from_the_real_takes_to_a_batch(browser, review, real, tmp_path):
    cr5, path = real / "cr5_v30", tmp_path / "edits.yaml"
    (proposed := rt.curate(cr5)).save(path)
    cache = rt.score(rt.open_dataset(cr5, episodes=[0]), tmp_path / "scores", vision=False)
    with review(cr5, "--edits", path, "--cache", cache.path) as (server, address):
        screen = Screen(browser, address, width=1200)
        screen.open(0)
        expect(screen["timeline"]).to_contain_text(f"{len(cache['cr5_v30', 0].keep_indices)} of")
        screen.press("e")  # at recorded speed, so that even a slow machine paints many frames
        painted, kept = screen.watch(), proposed[0].durations > 0
        assert painted == sorted(painted) and kept[painted[:-1]].all() and len(painted) > 50

        lead_in = proposed[0].cut[0].stop
        screen.drag(lead_in - 0.3, lead_in + 9.7, "edits")
        expect(screen.page.locator(f'.span.cut[data-stop="{lead_in + 10}"]')).to_be_visible()
        screen.drag(120, 140)
        screen.press("s", "3", "Enter")
        expect(screen.page.locator(".span.speed")).to_be_visible()
        if target := os.environ.get("RETIME_SCREENSHOT"):
            screen.seek(55)
            screen.page.mouse.move(0, 0)  # a curve under the pointer is drawn thick
            expect(screen["cameras"]).to_have_attribute("data-frame", "55")
            bottom = screen.page.locator(".retime footer").bounding_box()["y"]
            screen.page.screenshot(
                path=target, full_page=True, clip={"x": 0, "y": 0, "width": 1200, "height": bottom}
            )
        screen.open(1)
        screen.press("d", "d", "d", "z", "y")
        screen.open(2)
        screen.seek(100)
        screen.press("i", "Shift+ArrowRight", "o", "x")
        expect(screen["reasons"]).to_contain_text("a new episode begins")
        screen.seek(105)
        screen.press("Delete", "]")
        screen["search"].fill("2-3")
        screen["task"].fill("lift the cup")
        screen["setTasks"].click()
        expect(screen.page.locator(".row", has_text="lift the cup")).to_have_count(2)

        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    edits = rt.open_edits(path)
    assert edits[0].cut[0].stop == lead_in + 10 and edits[0].speed[0][:3] == (120, 140, 3)
    assert screen.faults == []
    config = {"datasets": [rt.open_dataset(cr5, edits=path, cameras=[])], "num_workers": 0}
    batch = next(
        iter(
            rt.build_dataloader(
                config | {"per_device_batch_size": 3000, "traceable_sampling": False}
            )
        )
    )
    ids, frames = batch["episode_index"].numpy(), batch["frame_index"].numpy()
    assert set(ids) == {0, 2, 3, 4, 5} and frames[ids == 0].min() == lead_in + 10
    assert frames[ids == 2].max() == 105
    assert [task == "lift the cup" for task in batch["task"]] == np.isin(ids, [2, 3]).tolist()


@pytest.mark.parametrize("name", ["gr1_v20", "bridge_rlds", "pusht_small.zarr"])
def test_every_format_plays(browser, review, real, tmp_path, name):
    with review(real / name, "--edits", tmp_path / "edits.yaml") as (_, address):
        screen, dataset = Screen(browser, address, width=900), rt.open_dataset(real / name)
        screen.open(dataset.episode_ids[1])
        screen.press("f", "f")
        assert max(screen.watch()) == len(dataset.episode(dataset.episode_ids[1])) - 1
        expect(screen.page.locator("figcaption")).to_have_text(dataset.cameras)
        assert ("rate unknown" in screen["place"].inner_text()) == (dataset.fps is None)
        screen["robotHeading"].click()
        expect(screen["robotLines"]).to_contain_text("action", use_inner_text=True)
        rights = "all => all.map(control => control.getBoundingClientRect().right)"
        assert max(screen.page.locator(".retime :is(button, select)").evaluate_all(rights)) <= 900
        assert screen.faults == []


def test_two_pages_a_reload_the_token_and_a_datasets_text(browser, review, tmp_path):
    markup = '<img src=x onerror="alert(1)">$x$'
    root, path = make_dataset(tmp_path / "a'<b>"), tmp_path / "edits.yaml"
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": markup}])
    path.write_text(json.dumps({"episodes": {0: {"cut": [[0, 2, markup]]}}}))
    with review(root, "--edits", path) as (server, address):
        left, right = Screen(browser, address), Screen(browser, address)
        for screen in (left, right):
            expect(screen["task"]).to_have_value(markup)
            expect(screen.page.locator(".span.cut")).to_have_text(markup)
        left.press("d")
        right.press("r")
        expect(right["alert"]).to_contain_text("another page")
        expect(right["drop"]).to_contain_text("Restore")
        left.page.reload()
        expect(left["totals"]).to_contain_text("1 dropped")
        assert left.faults == right.faults == [] and rt.open_edits(path)[0].drop

        parent = psutil.Process(server.pid)
        family = [parent, *parent.children(recursive=True)]
        sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        plain = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert "/login" in plain.open(address.split("?")[0]).url
        with pytest.raises(urllib.error.HTTPError):
            plain.open(address.split("?")[0] + f"api/kernels/{'-'.join('aaaaa')}")
    assert server.returncode == 0 and not psutil.wait_procs(family[1:], timeout=TIMEOUT_S)[1]


def test_three_hundred_stops(browser, review, tmp_path):
    root, path = make_dataset(tmp_path / "arm", (940,), fps=30), tmp_path / "edits.yaml"
    is_stop = (np.arange(940) % 3 > 0) & (np.arange(940) >= 39) & (np.arange(940) < 939)
    edit = Edit(0, [Cut(0, 30, "lead-in", TOOL)], frames=940, stops=encode_stops(is_stop))
    edit.seal = edit.expected_seal
    EditList([edit]).save(path)
    with review(root, "--edits", path) as (_, address):
        screen = Screen(browser, address, width=1700)
        expect(screen["length"]).to_have_text("940 → 310 frames")
        expect(screen.page.locator(".stops title")).to_contain_text("300, with 600 frames")
        assert screen["timeline"].locator("*").count() < 100
        screen.seek(0)
        screen.press("e", "f")
        painted = screen.watch()
        assert len(painted) > 20 and not edit.is_cut[[frame for frame in painted if frame]].any()

        screen.seek(100)
        expect(screen["place"]).to_contain_text("cut (short stop)")
        screen.press("c")
        expect(screen["length"]).to_contain_text("940 → 312")
        screen.drag(300, 600, "stops")
        screen.press("c")
        expect(screen["length"]).to_contain_text("940 → 512")
        screen.press("z", "z", "y")
        expect(screen["length"]).to_contain_text("940 → 312")
        expect(screen["reasons"]).to_be_empty()
        assert screen.faults == []
    is_stop[100:102] = False
    assert np.array_equal(rt.open_edits(path)[0].is_stop, is_stop)


def test_ten_thousand_episodes(browser, review, tmp_path):
    rows = {"action": np.sin(np.arange(8.0, dtype="f4"))[:, None]}
    takes = (EpisodeArrays(f"task {n % 100}", rows) for n in range(10_000))
    root, path = write_lerobot_v3(tmp_path / "many", takes, Layout(10)), tmp_path / "edits.yaml"
    with review(root, "--edits", path) as (_, address):
        screen = Screen(browser, address)
        screen.open(9_999)
        assert screen.page.locator(".retime .row").count() < 30
        screen["search"].fill("task 42")
        expect(screen["count"]).to_have_text("100")
        screen["task"].fill("stack")
        screen["setTasks"].click()
        expect(screen.page.locator(".row").first).to_contain_text("stack")
    assert list(rt.open_edits(path)) == list(range(42, 10_000, 100))


CELLS = [
    "import retime_nb as rt\nrt.explore('cubes', edits='edits.yaml')",
    "import time\n"
    "def slow(episode):\n    time.sleep(0.3)\n    return episode.timestamps\n"
    "rt.score('cubes', 'cache', method=slow)",
]


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook, on a server of this test's own on loopback."""
    rt.curate(write_raw_dataset(tmp_path / "cubes")).save(tmp_path / "edits.yaml")
    cells = [nbformat.v4.new_code_cell(cell) for cell in CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "try.ipynb")
    homes = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    flags = ["--ip=127.0.0.1", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    flags += [f"--port={free_port(0)}"]
    flags += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    token = secrets.token_hex()
    env = os.environ | homes | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=env)
    try:
        deadline = time.monotonic() + TIMEOUT_S
        while not list(tmp_path.glob("RUNTIME/jpserver-*.html")):  # written after the JSON
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        (info,) = tmp_path.glob("RUNTIME/jpserver-*.json")
        yield f"{json.loads(info.read_text())['url']}lab/tree/try.ipynb?token={token}"
    finally:
        stop(server)


def test_in_jupyterlab_the_keys_are_the_screens(browser, lab, tmp_path):
    screen = Screen(browser, lab, height=1200)
    expect(screen.page.get_by_text("| Idle")).to_be_visible()
    screen.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    expect(screen.page.locator(".widget-hprogress .progress-bar-success")).to_be_visible()
    screen.open(4)
    screen.seek(60)
    screen.press("d", "d", "[", "x", "Enter")  # to JupyterLab, these delete and cut the cell
    expect(screen["title"]).not_to_have_text("Episode 4")
    edit = rt.open_edits(tmp_path / "edits.yaml")[4]
    assert (edit.cut[0][:2], edit.drop, edit.reviewed) == ((0, 60), None, True)

    screen["method"].select_option("idle")
    expect(screen["timeline"]).to_contain_text("the ratio has no effect")
    expect(screen["ratio"]).to_be_disabled()
