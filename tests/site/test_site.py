"""The site runs nothing, so it can show only what the notebooks have stored."""

import ast
import json
from pathlib import Path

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
