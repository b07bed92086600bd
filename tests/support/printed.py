"""Runs the commands of a page of the manual as they are printed there."""

import json
import os
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

NBS = Path(__file__).parents[2] / "nbs"
# A person ends `retime review`. Here it is ended once it has answered.
PREAMBLE = f"""set -euo pipefail
retime() {{
  if [ "$1" = review ]; then {shlex.join([sys.executable, __file__])} "$@"
  else command retime "$@"; fi
}}
"""
# The settings of the recipe for bags that fit those of `write_arm_bags`.
ARM_BAG_SETTINGS = {
    "FPS": 10,
    "ACTION": "joint_commands.position",
    "STATE": "joint_states.position",
    "CAMERAS": "front.compressed",
}


def blocks(page, language="sh"):
    """The code blocks of a page's prose, joined under each heading."""
    cells = json.loads((NBS / f"{page}.ipynb").read_bytes())["cells"]
    prose = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    parts = re.split(r"^## (.*)$", prose, flags=re.MULTILINE)
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    sections = zip(["", *parts[1::2]], parts[::2], strict=True)
    return {heading: code for heading, text in sections if (code := "".join(fence.findall(text)))}


def run(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command, env = ["bash", "-c", PREAMBLE + script], os.environ | {"PATH": path}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def follow(recipe, folder, train=False, before="", **settings):
    """Follow a recipe from after its installation, with other values for all of its settings."""
    steps = blocks(f"guides/{recipe}")
    assert set(re.findall(r"\b([A-Z_]+)=", steps.pop("Your settings"))) == set(settings)
    exports = "".join(
        f"export {key}={shlex.quote(str(value))}\n" for key, value in settings.items()
    )
    skipped = {"Install"} if train else {"Install", "Train"}
    return run(
        before + exports + "".join(steps[name] for name in steps if name not in skipped), folder
    )


if __name__ == "__main__":
    command = ["retime", *sys.argv[1:], "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1].split("?")[0]
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address)
        finally:
            server.terminate()
    sys.exit(server.returncode)
