import ast
import graphlib
import io

import pytest

import lnf_lens as ll
from lnf_lens.progress import progress_bar
from support.commands import ROOT

ROWS = [
    ["cli"],
    ["benchmarks"],
    ["studies"],
    ["boolean", "language", "circuits"],
    ["interventions"],
    ["engine"],
    ["prompts"],
    ["models", "tables", "report", "jobs"],
]
DEPTH = {package: depth for depth, row in enumerate(ROWS) for package in row}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    """The modules at the package's root lie below all of its folders."""
    paths = set((ROOT / "lnf_lens").rglob("*.py")) - {ROOT / "lnf_lens/__init__.py"}
    assert {path.parent.name for path in paths if path.parent.parent.name == "lnf_lens"} >= DEPTH.keys()
    for path in paths:
        own = path.relative_to(ROOT / "lnf_lens").parts[0]
        assert own in DEPTH or own.endswith(".py")
        for module in imported_modules(path):
            top, _, rest = module.partition(".")
            target = rest.partition(".")[0]
            if top == "lnf_lens" and (not rest or target in ll.__all__):
                assert own in ("cli", "benchmarks", "studies"), f"{path} imports the whole API"
            elif top == "lnf_lens" and target in DEPTH and target != own:
                assert DEPTH[target] > DEPTH.get(own, len(ROWS)), f"{path} imports {module}"


def test_no_files_import_each_other():
    """Not through other files either."""
    paths = (ROOT / "lnf_lens").rglob("*.py")
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    imports = {}
    for module, path in modules.items():
        files = {name if name in modules else name.rpartition(".")[0] for name in imported_modules(path)}
        imports[module] = files & modules.keys()
    assert "lnf_lens.errors" in imports["lnf_lens.prompts.prompts"]
    graphlib.TopologicalSorter(imports).prepare()


def test_the_api_is_documented():
    manual = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in ll.__all__:
        assert getattr(ll, name).__doc__ and f"`{name}" in manual, name


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_in_a_terminal_and_not_in_a_log(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    with progress_bar("sweeping", 3) as bar:
        bar.refresh()
    assert ("sweeping" in stream.getvalue()) == terminal
