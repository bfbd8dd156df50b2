import re

import nbformat
import pytest
from nbclient import NotebookClient

from support.commands import ROOT
from support.marks import replicated

NOTEBOOKS = {path.stem: path.read_text(encoding="utf-8") for path in sorted((ROOT / "examples").glob("*.ipynb"))}
CASES = [(name, "narrow") for name in NOTEBOOKS]
CASES += [replicated(name, "real") for name, text in NOTEBOOKS.items() if "load_model" in text]


@pytest.mark.parametrize(("name", "size"), CASES)
def test_each_cell_shows_something_and_nothing_warns(name, size, on_model, tmp_path):
    notebook = nbformat.reads(NOTEBOOKS[name], 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source = re.sub(r"(?m)^(SEEDS|EXAMPLES) = \d+", r"\1 = 8", on_model(cells[0].source, size))
    NotebookClient(notebook, timeout=300, extra_arguments=["--HistoryManager.enabled=False"]).execute(cwd=tmp_path)
    outputs = [output for cell in cells for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert all(any("data" in output for output in cell.outputs) for cell in cells)
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "application/vnd.plotly.v1+json"} <= kinds
