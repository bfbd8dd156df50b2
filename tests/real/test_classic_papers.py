"""The notebook's own cells give the published findings on GPT-2. `make replicate` runs them at the notebook's size."""

import runpy

import nbformat
import pandas as pd
import pytest

import lnf_lens as ll
from support.commands import ROOT
from support.marks import replicated

NOTEBOOK = nbformat.read(ROOT / "examples/5_classic_papers.ipynb", 4)
CELLS = [cell.source for cell in NOTEBOOK.cells if cell.cell_type == "code"]
FULL_SIZE = 64
SIZES = [32, replicated(FULL_SIZE)]


@pytest.fixture
def run_cells(gpt2, tmp_path):
    """Runs the cells that assign these names, and gives their variables."""

    def run(examples, *names):
        cells = [next(cell for cell in CELLS if f"\n{name} = " in f"\n{cell}") for name in names]
        (tmp_path / "cells.py").write_text("\n".join(cells), encoding="utf-8")
        return runpy.run_path(tmp_path / "cells.py", {"ll": ll, "pd": pd, "lm": gpt2, "EXAMPLES": examples})

    return run


def ranked(table, by="drop"):
    table = table.sort_values(by, ascending=False)
    print(table.head(10).to_string(), table.tail(3).to_string(header=False), sep="\n")
    return list(zip(table["layer"], table["head"], strict=True))


def test_each_cell_is_short_and_writes_no_hook():
    assert f"EXAMPLES = {FULL_SIZE}\n" in CELLS[0]
    assert all(len(cell.splitlines()) <= 10 and "def " not in cell and "lambda" not in cell for cell in CELLS)


@pytest.mark.replicate
def test_the_published_heads_recover_the_logit_difference(run_cells):
    found = run_cells(FULL_SIZE, "circuit", "kept")
    kept = found["kept"]
    print(kept.groupby("template")[["clean", "intervened"]].mean(), kept[["clean", "intervened"]].mean())
    assert len(found["circuit"]) == 26 and len(kept) == FULL_SIZE
    assert 0.8 <= kept["intervened"].mean() / kept["clean"].mean() <= 1.2


def test_tracing_finds_an_early_site_and_a_late_one(run_cells):
    traced = run_cells(FULL_SIZE, "fact_table", "traced")["traced"]
    shares = traced.summary(normalize=True).pivot(index="layer", columns="position", values="drop")
    print(shares)
    subject, last = shares["source[-1]"], shares["last"]
    assert subject.idxmax() <= 6 and subject.max() > 0.2 and subject[11] < 0.1
    assert last.idxmax() == 11 and last.max() > 0.5 and last[:6].max() < 0.1


@pytest.mark.replicate
def test_the_greater_than_heads_lead_their_layers(run_cells):
    order = ranked(run_cells(FULL_SIZE, "year_heads")["year_heads"].summary())
    assert set(order[:7]) == {(5, 1), (5, 5), (6, 9), (7, 10), (8, 8), (8, 11), (9, 1)}


@pytest.mark.replicate
def test_the_last_mlps_lead_the_paths_into_the_logits(run_cells):
    order = ranked(run_cells(FULL_SIZE, "into_logits")["into_logits"].summary())
    assert set(order[:3]) == {(9, -1), (10, -1), (11, -1)}
    # MLP 8 is next among the MLPs, but head 9.1 is ahead of it and head 10.7 is level with it.
    assert set(order[3:6]) == {(8, -1), (9, 1), (10, 7)}


@pytest.mark.replicate
def test_backups_take_over_from_the_name_movers(run_cells):
    found = run_cells(FULL_SIZE, "circuit", "taking_over")
    heads = found["taking_over"].assign(gain=lambda table: table["after"] - table["before"])
    assert set(ranked(heads, "gain")[:4]) == {(10, 7), (11, 2), (10, 2), (10, 6)}
    assert set(ranked(heads, "after")[:3]) <= set(found["backups"])


@pytest.mark.parametrize("examples", SIZES)
def test_direct_effects_find_the_name_movers(examples, run_cells):
    order = ranked(run_cells(examples, "direct")["direct"].summary())
    assert set(order[:2]) == {(9, 9), (9, 6)} and set(order[-2:]) == {(10, 7), (11, 10)}
