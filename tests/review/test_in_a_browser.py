"""The review screen in headless Chromium: on its own page, and in a real JupyterLab."""

import json
import os
import secrets
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress

import nbformat
import numpy as np
import psutil
import pytest
from browsers import TIMEOUT_S, Screen, expect, stop
from builders import make_dataset, write_lines

import retime_nb as rt
from retime_nb.conversion.lerobot import Layout
from retime_nb.conversion.recordings import EpisodeArrays, write_lerobot_v3
from retime_nb.demo.dataset import write_raw_dataset
from retime_nb.edits.edit import TOOL, Cut, Edit, encode_stops
from retime_nb.edits.edit_list import EditList
from retime_nb.review.serving import free_port


def test_from_the_real_takes_to_a_batch(browser, review, real, tmp_path):
    cr5, path = real / "cr5_v30", tmp_path / "edits.yaml"
    (proposed := rt.curate(cr5, vision=False)).save(path)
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
        expect(screen.page.locator(".tile").first.locator("canvas")).to_have_count(2)
        screen.open(dataset.episode_ids[1])
        screen.press("f", "f")
        assert max(screen.watch()) == len(dataset.episode(dataset.episode_ids[1])) - 1
        expect(screen["cameras"].locator("figcaption")).to_have_text(dataset.cameras)
        assert ("rate unknown" in screen["place"].inner_text()) == (dataset.fps is None)
        screen["robotHeading"].click()
        expect(screen["robotLines"]).to_contain_text("action", use_inner_text=True)
        rights = "all => all.map(control => control.getBoundingClientRect().right)"
        assert max(screen.page.locator(".retime :is(button, select)").evaluate_all(rights)) <= 900
        screen.press("d", "g")
        lengths = [len(episode) for episode in dataset]
        expect(screen["totals"]).to_contain_text(f" {lengths[1] / sum(lengths):.0%} shorter")
        assert screen.faults == []


def test_two_pages_a_reload_the_token_and_a_datasets_text(browser, review, tmp_path):
    markup = '<img src=x onerror="alert(1)">$x$'
    root, path = make_dataset(tmp_path / "a'<b>"), tmp_path / "edits.yaml"
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": markup}])
    entry = {"cut": [[0, 2, markup]], "flags": [[0, 9, markup]]}
    path.write_text(json.dumps({"episodes": {0: entry}, "notes": [markup]}))
    with review(root, "--edits", path) as (server, address):
        left, right = Screen(browser, address), Screen(browser, address)
        for screen in (left, right):
            expect(screen.tile(0)).to_contain_text(markup)
            screen.open(0)
            expect(screen["task"]).to_have_value(markup)
            expect(screen["reasons"]).to_contain_text(markup)
            expect(screen["noteLines"]).to_have_text(markup)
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
        screen.open(0)
        expect(screen["length"]).to_have_text("940 → 310 frames")
        expect(screen.page.locator(".stops title")).to_contain_text("300, with 600 frames")
        assert screen["timeline"].locator(":not(.legend *)").count() < 100
        screen.seek(0)
        screen.press("e", "f")
        painted = screen.watch()
        assert len(painted) > 20 and not edit.is_cut[painted].any()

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
        expect(screen.tile(0).locator("path")).to_have_count(1)
        screen.press("End")
        expect(screen.tile(9_999).locator("path")).to_have_count(1)
        assert len(screen.tiles()) < 40
        screen.press("Enter")
        screen.expect_open(9_999)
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
    rt.curate(write_raw_dataset(tmp_path / "cubes"), vision=False).save(tmp_path / "edits.yaml")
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
