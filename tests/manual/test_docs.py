"""The manual's Python runs, its commands parse, and its links and limits are right."""

import re
import runpy
import shlex

import pytest
import typer

from lnf_lens import limits
from lnf_lens.cli import app
from support.commands import ROOT
from support.marks import replicated

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
COMMANDS = typer.main.get_command(app).commands
GPT2 = "openai-community/gpt2"


def python_in(name):
    """A block after the comment `untested` needs a machine that tests don't have."""
    return "\n".join(re.findall(r"(?s)(?<!<!-- untested -->\n)```python\n(.*?)```", TEXTS[name]))


@pytest.fixture
def run_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(code):
        (tmp_path / "page.py").write_text(code, encoding="utf-8")
        return runpy.run_path("page.py")

    return run


CASES = [(name, "narrow") for name in PAGES if python_in(name)]
CASES += [replicated(name, "real") for name in PAGES if GPT2 in python_in(name)]


@pytest.mark.parametrize(("name", "size"), CASES)
def test_the_code_runs(name, size, run_code, on_model, monkeypatch):
    monkeypatch.setattr("plotly.io.show", lambda figure, *args, **options: figure.to_json())
    assert "ll" in run_code(on_model(python_in(name), size))


def test_the_recipes_run_on_another_model(run_code, tiny_folder):
    code = python_in("hook-recipes.md").replace(GPT2, str(tiny_folder("gemma2"))).replace("(8, 6)", "(2, 1)")
    assert run_code(code)["effects"].path == "fast"


@pytest.mark.parametrize("name", PAGES)
def test_commands_parse_and_links_lead_somewhere(name):
    text = TEXTS[name].replace("python scripts/ablate_heads.py", "lnf-lens ablate")
    for line in re.findall(r"(?m)^lnf-lens (.*)", text.replace("python scripts/benchmark.py", "lnf-lens benchmark")):
        command, *arguments = shlex.split(line, comments=True)
        assert COMMANDS[command].make_context(command, arguments).params
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (PAGES[name].parent / target).exists(), target
    assert name == "README.md" or f"(docs/{name})" in TEXTS["README.md"]


def test_every_option_and_limit_is_documented():
    for command in COMMANDS.values():
        for option in (name for parameter in command.params for name in parameter.opts if name.startswith("--")):
            assert f"`{option}" in TEXTS["commands.md"], option
    for name, value in vars(limits).items():
        if name.isupper():
            assert (f"{value >> 20} MiB" if name == "FILE_BYTES" else f"{value:,}") in TEXTS["limits.md"], name
