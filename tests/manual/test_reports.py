"""Reports in headless Chromium with no network. LNF_LENS_SCREENSHOTS names a folder to keep pictures of them in."""

import os
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import lnf_lens as ll
from lnf_lens.interventions.effects import Effects
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study
from support import tiny

XOR = ll.BooleanFunction.parse("0110")
AWKWARD = ["<|endoftext|>", "</script>", "<b>", "$x$", "=1+1", "&amp;"]
LABEL_BOXES = """() => [...document.querySelectorAll('.js-plotly-plot')].map(plot =>
    [...plot.querySelectorAll('svg text')]
        .filter(text => text.textContent.trim() && !/rotate\\((?!0|-?90)/.test(text.getAttribute('transform')))
        .map(text => [text.textContent, ...[text, plot].map(each => each.getBoundingClientRect().toJSON())]))"""


@pytest.fixture(scope="module")
def open_report(chromium):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])

        def opened(path, name, width=1150):
            page, problems = browser.new_page(offline=True, viewport={"width": width, "height": 900}), []
            page.on("pageerror", lambda error: problems.append(error))
            page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
            page.goto(path.as_uri())
            page.wait_for_function("[...document.querySelectorAll('.plotly-graph-div')].every(p => p._fullLayout)")
            page.wait_for_timeout(300)
            if folder := os.environ.get("LNF_LENS_SCREENSHOTS"):
                page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)
            assert not problems
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert_readable(page.evaluate(LABEL_BOXES))
            return page

        yield opened
        browser.close()


def assert_readable(plots):
    """No level or upright label is cut off, or covers another."""
    assert plots and all(plots)
    for labels in plots:
        for text, box, plot in labels:
            assert all(box[side] >= plot[side] - 2 for side in ("left", "top")), text
            assert all(box[side] <= plot[side] + 2 for side in ("right", "bottom")), text
        for (one, a, _), (other, b, _) in combinations(labels, 2):
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            assert min(across, down) < 4, (one, other)


@pytest.mark.parametrize("size", [12, 32])
def test_heatmaps(size, open_report, tmp_path):
    variants = pd.MultiIndex.from_product([["logit_diff"], ["zero", "patch"], ["head"], range(size), range(size)])
    variants = variants.to_frame(index=False, name=["metric", "mode", "component", "layer", "head"])
    random = np.random.default_rng(0)
    drops = 0.1 * random.standard_t(3, len(variants)) + 0.05 * random.normal(size=(40, len(variants)))
    figure = Effects(variants, pd.DataFrame(index=range(40)), drops, 0 * drops).plot(3)
    Study("Heads", [Section("Which heads matter?", evidence=[figure])]).save_report(tmp_path / "report.html")
    page = open_report(tmp_path / "report.html", f"heads-{size}")
    assert page.locator(".scatterlayer path.point").count() == 6
    assert all(label in page.inner_text("body") for label in ("layer", "head", "drop in logit_diff"))
    heatmap = figure.data[0]
    assert heatmap.zmin == -heatmap.zmax and [heatmap.colorscale[k][1] for k in (0, -1)] == [
        "rgb(5,48,97)",
        "rgb(103,0,31)",
    ]


def test_text_stays_text(lm, open_report, tmp_path):
    text = " ".join(AWKWARD)
    prompts = ll.Prompts.from_frame(lm, tiny.frame().assign(prompt=lambda old: f"{text} " + old["prompt"]))
    row = ll.attention_row(lm, prompts.take([0]), (1, 0))
    row.prompts.vocabulary.update(
        zip(prompts.right_padded_ids[0, : prompts.lengths[0]].unique().tolist(), AWKWARD * 9, strict=False)
    )
    sets = ll.ablate_sets(lm, prompts, {name: [(0, 1)] for name in AWKWARD})
    sections = [Section(text, [text], [text, prompts.to_frame(), row.plot(last=50), sets.plot()])]
    Study(text, sections).save_report(tmp_path / "report.html")
    page = open_report(tmp_path / "report.html", "text")
    assert page.title() == text and page.locator("body b").count() == 0
    assert all(text in page.locator(tag).first.inner_text() for tag in ("h1", "h2", ".finding", ".note", "td"))
    for plot in page.locator(".js-plotly-plot").all():
        assert all(word in plot.text_content() for word in AWKWARD)
    assert "<b>" not in prompts._repr_html_() + row.prompts.show()._repr_html_() + sets._repr_html_()


REPORTS = {
    "xor": lambda lm, job: ll.ablate_function(mode=["zero", "mean"], job=job),
    "model": lambda lm, job: ll.ablate_model(lm, ll.tense_prompts(lm, examples=12, style="zero_shot"), job=job),
    "probe": lambda lm, job: ll.probe_study("x1 ^ x2", extra_heads=1, seeds=8, steps=40, job=job),
    "tense": lambda lm, job: ll.tense_study(lm, examples=8, style="zero_shot", job=job),
    "route": lambda lm, job: ll.tense_study(lm, examples=16, style="zero_shot", parts=["route", "feature"], job=job),
    "circuit": lambda lm, job: ll.circuit_study(
        ll.train("0110", 3, 1).model(), ll.Prompts.from_function(XOR), paths=6, learning_steps=2, job=job
    ),
    "atlas": lambda lm, job: ll.atlas(4, job=job),
}


@pytest.mark.parametrize("name", REPORTS)
def test_each_report(name, lm, open_report, tmp_path):
    REPORTS[name](lm, ll.Job(tmp_path))
    page, study = open_report(tmp_path / "report.html", name), ll.load(tmp_path / "study.safetensors")
    assert page.locator(".js-plotly-plot").count() == len(study.figures)
    assert page.locator(".finding").all_inner_texts() == study.to_frame()["finding"].tolist()
    answers = page.locator(".answers li").all_inner_texts()
    assert answers == study.answers and 1 <= sum(len(re.findall(r"\.( |$)", answer)) for answer in answers) <= 5
    assert page.locator("nav a").count() == 1 + len(study.sections)
    assert all(label in page.inner_text("#run") for label in ("Model:", "Data:", "ll."))
    assert all(page.locator("figcaption").all_inner_texts())
    assert "(s)" not in page.inner_text("body")
    assert not [name for name in page.locator("th").all_text_contents() if "_" in name and name != "frac_norm"]
    terms = page.locator(".terms dt").all_inner_texts()
    assert terms and len(terms) == len(set(terms))
    if name == "tense":
        assert {"writer:", "Edge/Full:", "frac_norm:", "pre_verb_gen:", "[low, high]:"} <= set(terms)
    if name == "model":
        assert "answer" in page.inner_text(".prompt")
        open_report(tmp_path / "report.html", "phone", width=390)


def sweep_of(**labels):
    """Random effects for every combination of the labels."""
    labels = {"metric": ["logit_diff"], "mode": ["patch"], "component": ["head"]} | labels
    variants = pd.MultiIndex.from_product(labels.values()).to_frame(index=False, name=list(labels))
    drops = np.random.default_rng(0).normal(size=(12, len(variants)))
    return Effects(variants, pd.DataFrame(index=range(12)), drops, 0 * drops, tokens=["<b>", " cat"] * 500)


@pytest.mark.parametrize(
    "labels",
    [
        {"position": range(1000), "layer": range(4), "head": range(3)},
        {"position": ["last"], "layer": [0], "seed": range(4), "head": range(256)},
    ],
    ids=["tokens", "boolean-heads"],
)
def test_a_large_sweep_is_one_heatmap(labels, open_report, tmp_path):
    figure = sweep_of(**labels).plot()
    assert len(list(figure.select_traces({"type": "heatmap"}))) == 1 and figure.layout.height < 700
    Study("Heads", [Section("Which?", evidence=[figure])]).save_report(tmp_path / "report.html")
    open_report(tmp_path / "report.html", f"large-{len(labels)}")
