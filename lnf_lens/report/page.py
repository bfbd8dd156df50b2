"""A report: one HTML file that opens offline."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import jinja2
import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from lnf_lens.report.display import table_html
from lnf_lens.report.figures import Figure


@dataclass(frozen=True)
class Section:
    """A question, the sentences that answer it, and the figures, tables and notes behind them."""

    title: str
    findings: list[str] = field(default_factory=list)
    evidence: list[Figure | pd.DataFrame | str] = field(default_factory=list)


def _html(item: Figure | pd.DataFrame | str) -> Markup:
    if isinstance(item, str):
        return Markup('<p class="note">{}</p>').format(item)
    if isinstance(item, pd.DataFrame):
        return Markup(f'<div class="table">{table_html(item)}</div>')
    figure = item.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False})
    return Markup(f'<div class="figure">{figure}</div>')


def render(title: str, sections: Iterable[Section]) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("lnf_lens.report", "."), autoescape=True)
    environment.filters["html"] = _html
    return environment.get_template("page.html").render(title=title, sections=sections, plotly=Markup(get_plotlyjs()))
