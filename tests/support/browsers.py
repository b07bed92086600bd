"""Headless Chromium, `retime review` in a process of its own, and its page.

Their tests are skipped without Chromium or Playwright, unless RETIME_REQUIRE_BROWSER is set.
"""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    expect = sync_playwright = None

TIMEOUT_S = 120  # a kernel starts slowly on a busy machine; no test that passes waits this long
HOLD_QUESTIONS = """() => {
  const send = WebSocket.prototype.send;
  window.held = [];
  WebSocket.prototype.send = function (message) { held.push([this, message]) };
  window.release = () => {
    WebSocket.prototype.send = send;
    for (const [socket, message] of held) socket.send(message);
  };
}"""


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
        """Opens an episode, from either view."""
        expect(self["totals"]).to_contain_text("reviewed")
        self["search"].fill(str(id))
        self.press("Enter")
        if self["grid"].is_visible():
            self.press("Enter")
        self.expect_open(id)
        self["search"].fill("")
        self.press("Enter")

    def expect_open(self, id):
        expect(self["title"]).to_have_text(f"Episode {id}")
        expect(self["main"]).to_have_attribute("aria-busy", "false")

    @contextmanager
    def silent_kernel(self):
        """What the page asks in this block reaches the kernel only at its end."""
        self.page.evaluate(HOLD_QUESTIONS)
        yield
        self.page.evaluate("release()")

    def tile(self, id):
        return self.page.locator(f'.tile[data-id="{id}"]')

    def tiles(self, selector=""):
        """The episodes whose tiles are in view, in their order."""
        ids = "tiles => tiles.map(tile => +tile.dataset.id)"
        return self.page.locator(f".tile{selector}").evaluate_all(ids)

    def point(self, frame, lane):
        frames = int(self["length"].inner_text().split()[0])
        # In one step, since the screen may draw the lane anew at any moment.
        place = """selector => {
            const track = document.querySelector(selector);
            track?.scrollIntoViewIfNeeded();
            return track?.clientWidth && track.getBoundingClientRect().toJSON();
        }"""
        box = self.page.wait_for_function(place, arg=f".lane.{lane} .track").json_value()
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
        """Plays to the end, and gives the frames that were painted after the present one."""
        present = re.match(r"frame (\d+),", self["place"].inner_text())[1]
        expect(self["cameras"]).to_have_attribute("data-frame", present)
        self["cameras"].evaluate(
            "box => { window.painted = [];"
            "new MutationObserver(() => painted.push(+box.dataset.frame))"
            ".observe(box, {attributeFilter: ['data-frame']}) }"
        )
        self.press("Space")
        last = int(self["length"].inner_text().split()[0]) - 1
        expect(self["cameras"]).to_have_attribute("data-frame", str(last))
        return self.page.evaluate("painted")
