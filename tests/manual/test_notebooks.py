import re

import nbformat
import pytest
from nbclient import NotebookClient

from support.commands import ROOT

NOTEBOOKS = sorted((ROOT / "examples").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_cell_shows_something_and_nothing_warns(path, request, tmp_path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if "load_model" in cells[0].source:
        request.getfixturevalue("gpt2")
    cells[0].source = re.sub(r"(?m)^(SEEDS|EXAMPLES) = \d+", r"\1 = 8", cells[0].source)
    NotebookClient(notebook, timeout=300, extra_arguments=["--HistoryManager.enabled=False"]).execute(cwd=tmp_path)
    outputs = [output for cell in cells for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert all(any("data" in output for output in cell.outputs) for cell in cells)
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "application/vnd.plotly.v1+json"} <= kinds
