"""The report in headless Chromium, and the server of `retime review`."""

import os
import shlex
import stat
import subprocess
import time
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import psutil
import pytest
from browsers import TIMEOUT_S, Screen, expect, stop
from builders import make_dataset, write_lines

import retime_nb as rt

# Holds the page up while the widget's script loads, for longer than anywidget waits.
STALL = """
const create = URL.createObjectURL;
URL.createObjectURL = (blob) => {
  const end = Date.now() + 2200;
  while (blob.type.includes("javascript") && Date.now() < end) window.hasStalled = true;
  return create(blob);
};
"""


@pytest.fixture
def report(tmp_path):
    root, path = make_dataset(tmp_path / "arm", (30,) * 12), tmp_path / "edits.yaml"
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": "pick_up_" * 20}])
    path.write_text("episodes: {2: {cut: [[0, 5]]}, 3: {drop: blurred}}")
    rt.write_report(root, tmp_path / "report.html", 2, edits=path)
    return (tmp_path / "report.html").as_uri()


def test_without_scripts_takes_are_ticked_and_a_curve_is_shown_alone(browser, report):
    page = browser.new_page(java_script_enabled=False)
    page.goto(report)
    expect(page.locator(".tray")).to_be_hidden()
    for id in (1, 10, 11, 1):
        page.locator(f'.card[data-id="{id}"] img').first.click()
    page.locator(".tray output").click()
    assert sorted(page.evaluate("getSelection().toString()").split()) == ["10,", "11,"]
    page.locator(".tray button").click()
    expect(page.locator(".tray")).to_be_hidden()

    panel = page.locator("article").first
    key = panel.locator(".action .key:not(.undrawn)").nth(1)
    key.click()
    lit = "all => all.filter(p => getComputedStyle(p).opacity == 1).map(p => p.dataset.pair)"
    assert set(panel.locator("path[data-pair]").evaluate_all(lit)) == {
        key.get_attribute("data-pair")
    }


def test_on_a_phone_nothing_is_cut_off_or_too_small(browser, report):
    page = browser.new_page(viewport={"width": 375, "height": 700})
    page.goto(report)
    boxes = "all => all.map(one => one.getBoundingClientRect().toJSON())"
    assert max(box["right"] for box in page.locator("td, img, .key, p").evaluate_all(boxes)) <= 375
    assert min(box["width"] for box in page.locator("img").evaluate_all(boxes)) > 75
    assert min(box["width"] for box in page.locator(".track").evaluate_all(boxes)) > 330


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_server_from_its_start_to_a_stale_page(browser, retime_command, tmp_path):
    deep = tmp_path / ("scratch" * 12)
    deep.mkdir()
    given = tmp_path / "given to the browser"
    program = tmp_path / "browser"
    program.write_text(f'#!/bin/sh\necho "$@" > {shlex.quote(str(given))}\n')
    program.chmod(0o700)
    environment = os.environ | {"TMPDIR": str(deep), "BROWSER": str(program)}
    root = make_dataset(tmp_path / "arm")
    command = [*retime_command, "review", root, "--edits", tmp_path / "edits.yaml", "--port=0"]
    server = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
    kernels = psutil.Process(server.pid).children
    try:
        address = server.stdout.readline().split()[-1]
        plain_address, token = address.split("?token=")
        wait_until(lambda: given.exists() and given.read_text().endswith("\n"))
        argument = given.read_text().strip()
        forwarding_file = Path(url2pathname(urlparse(argument).path))
        assert token not in argument and stat.S_IMODE(forwarding_file.stat().st_mode) == 0o600

        page = browser.new_page()
        page.set_default_timeout(1000 * TIMEOUT_S)
        page.goto(argument, wait_until="commit")
        totals = page.locator('[data-is="totals"]')
        expect(totals).to_contain_text("0 of 3 reviewed")
        (first_kernel,) = kernels()

        page.add_init_script(STALL)
        page.reload()
        expect(totals).to_contain_text("0 of 3 reviewed")
        assert page.evaluate("window.hasStalled")
        wait_until(lambda: first_kernel not in kernels())

        page.route("**/voila.js*", lambda route: route.abort())  # as if it were still loading
        page.reload()
        page.goto("about:blank")
        wait_until(lambda: not kernels())

        stale = Screen(browser, f"{plain_address}?token=of-an-earlier-run").page
        expect(stale.locator("h1")).to_have_text("Open the new address")
        assert not stale.locator("input").count() and token not in stale.content()
        assert not kernels()
    finally:
        stop(server)
        server.stdout.close()
    assert not list(deep.iterdir())
