"""The site runs nothing, so it can show only what the notebooks have stored."""

import ast
import json
import re
from pathlib import Path

import yaml

from retime_nb.sampling.config import RunConfig

NBS = Path(__file__).parents[2] / "nbs"


def test_a_cell_whose_code_is_hidden_has_its_output_stored():
    shown = [
        (path.name, bool(cell["outputs"]))
        for path in NBS.glob("*/*.ipynb")
        for cell in json.loads(path.read_bytes())["cells"]
        if "#| echo: false\n" in cell["source"]
        and isinstance(ast.parse("".join(cell["source"])).body[-1], ast.Expr)
    ]
    assert ("commands.ipynb", True) in shown
    assert [name for name, stored in shown if not stored] == [], "Run: make notebooks"


def test_quarto_can_read_the_options_of_every_cell():
    """They are YAML, and CI builds only some of the pages."""
    options = [
        line.removeprefix("#|")
        for path in NBS.glob("*/*.ipynb")
        for cell in json.loads(path.read_bytes())["cells"]
        for line in cell["source"]
        if line.startswith("#|") and ":" in line
    ]
    assert options and all(isinstance(yaml.safe_load(option), dict) for option in options)


def test_no_stored_output_has_a_temporary_path():
    assert [path.name for path in NBS.rglob("*.ipynb") if "/tmp/retime-" in path.read_text()] == []


def test_every_key_of_a_config_has_a_meaning():
    cells = json.loads((NBS / "guides/config.ipynb").read_bytes())["cells"]
    rows = [line.split("|")[1:-1] for cell in cells for line in cell["source"] if line[:3] == "| `"]
    explained = {key for row in rows if row[-1].strip() for key in re.findall(r"\w+", row[0])}
    assert set(RunConfig.model_fields) <= explained
