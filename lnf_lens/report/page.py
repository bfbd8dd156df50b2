"""A report: one HTML file that opens offline."""

from dataclasses import dataclass, field

import jinja2
import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from lnf_lens.report.display import counted
from lnf_lens.report.figures import Figure, caption_of
from lnf_lens.report.glossary import Glossary
from lnf_lens.report.opening import WhatWasRun
from lnf_lens.report.tables import for_readers

type Evidence = Figure | pd.DataFrame | str
_FOLDED_FROM_ROWS = 13
_MOST_ROWS = 300


@dataclass(frozen=True)
class Section:
    """A question, the sentences that answer it, and the figures, tables and notes behind them."""

    title: str
    findings: list[str] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)


def _html(item: Evidence) -> Markup:
    if isinstance(item, str):
        return Markup('<p class="note">{}</p>').format(item)
    if isinstance(item, pd.DataFrame):
        return _table_html(item)
    drawing = Markup(item.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False}))
    figure = Markup('<figure><div class="figure"><div>{}</div></div><figcaption>{}</figcaption></figure>')
    return figure.format(drawing, caption_of(item))


def _table_html(frame: pd.DataFrame) -> Markup:
    cells = for_readers(frame.head(_MOST_ROWS)).to_html(index=False, border=0)
    table = Markup(f'<div class="table">{cells}</div>')
    if len(frame) < _FOLDED_FROM_ROWS:
        return table
    cut = f", of which the first {_MOST_ROWS} are here" if len(frame) > _MOST_ROWS else ""
    return Markup("<details><summary>A table of {}{}</summary>{}</details>").format(
        counted(len(frame), "row"), cut, table
    )


def _words(item: Evidence) -> list[str]:
    """What a reader meets in it."""
    if isinstance(item, str):
        return [item]
    if isinstance(item, pd.DataFrame):
        return list(for_readers(item[:0]).columns)
    titles = [note.text for note in item.layout.annotations] + [axis.title.text for axis in item.select_yaxes()]
    ticks = [str(label) for trace in item.select_traces({"type": "heatmap"}) for label in trace.x]
    return [caption_of(item), *filter(None, titles), *ticks]


def render(title: str, answers: list[str], run: WhatWasRun, sections: list[Section]) -> str:
    """The page. Each term is explained in the first part that uses it."""
    glossary = Glossary()
    terms = {"answers": glossary.new_in([title, *answers])}
    positions = [name for names in run.prompt.positions for name in names] if run.prompt else []
    terms["run"] = glossary.new_in([*run.facts.values(), *positions, *(run.prompt.endings if run.prompt else [])])
    explained = []
    for section in sections:
        words = [word for item in section.evidence for word in _words(item)]
        explained.append((section, glossary.new_in([section.title, *section.findings, *words])))

    environment = jinja2.Environment(loader=jinja2.PackageLoader("lnf_lens.report", "."), autoescape=True)
    environment.filters["html"] = _html
    prompt = Markup(run.prompt.html()) if run.prompt else None
    parts = {"title": title, "answers": answers, "run": run, "prompt": prompt, "sections": explained, "terms": terms}
    return environment.get_template("page.html").render(**parts, plotly=Markup(get_plotlyjs()))
