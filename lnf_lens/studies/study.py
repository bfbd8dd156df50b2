"""What a whole experiment gives: findings with their figures, and the tables behind them."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import encode_arrays, load_arrays, write_atomically
from lnf_lens.report.figures import Figure
from lnf_lens.report.page import Section, render
from lnf_lens.tables.write import csv_bytes

STUDY_FILE = "study.safetensors"
_TEMPLATE = "plotly_white"


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    title: str
    sections: list[Section]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def join(cls, title: str, parts: Iterable["Study"]) -> "Study":
        parts = list(parts)
        tables = {name: table for part in parts for name, table in part.tables.items()}
        return cls(title, [section for part in parts for section in part.sections], tables)

    @property
    def figures(self) -> list[Figure]:
        evidence = (item for section in self.sections for item in section.evidence)
        return [item for item in evidence if not isinstance(item, str | pd.DataFrame)]

    def to_frame(self) -> pd.DataFrame:
        rows = [(section.title, finding) for section in self.sections for finding in section.findings]
        return pd.DataFrame(rows, columns=["question", "finding"])

    def __repr__(self) -> str:
        answered = (section for section in self.sections if section.findings)
        return "\n\n".join([self.title, *("\n  ".join([section.title, *section.findings]) for section in answered)])

    def _repr_html_(self) -> str:
        parts = (
            f"<p><b>{escape(section.title)}</b></p>" + "".join(f"<p>{escape(text)}</p>" for text in section.findings)
            for section in self.sections
            if section.findings
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _page(self) -> bytes:
        return render(self.title, self.sections).encode()

    def save_report(self, path: str | Path) -> None:
        """One HTML file that opens offline."""
        write_atomically(path, self._page())

    def publish(self, job: Job) -> None:
        """Write the tables, the report and the study itself to the running job's folder."""
        for name, table in self.tables.items():
            job.write(f"{name}.csv", partial(csv_bytes, table))
        job.write("report.html", self._page)
        job.write(STUDY_FILE, self._encode)

    def _encode(self) -> bytes:
        sections = [[s.title, s.findings, list(map(_encode_item, s.evidence))] for s in self.sections]
        tables = {name: _encode_item(table) for name, table in self.tables.items()}
        return encode_arrays("study", {}, {"title": self.title, "sections": sections, "tables": tables})

    @classmethod
    def load(cls, path: str | Path) -> "Study":
        saved = load_arrays(path, "study")[1]
        sections = [Section(title, found, list(map(_decode_item, shown))) for title, found, shown in saved["sections"]]
        return cls(saved["title"], sections, {name: _decode_item(table) for name, table in saved["tables"].items()})


def _encode_item(item: Figure | pd.DataFrame | str) -> dict[str, Any]:
    if isinstance(item, pd.DataFrame):
        return {"table": item.to_dict("list")}
    return {"note": item} if isinstance(item, str) else {"figure": _figure_text(item)}


def _decode_item(item: dict[str, Any]) -> Any:
    ((kind, content),) = item.items()
    return {"table": pd.DataFrame, "note": str, "figure": _figure_from}[kind](content)


def _figure_text(figure: Figure) -> str:
    """Without the template, which lists every trace type of one plotly version, and which another refuses."""
    return Figure(figure).update_layout(template=None).to_json()


def _figure_from(text: str) -> Figure:
    fields = json.loads(text, object_hook=_typed_array)
    # This also drops the template that format 1 stored.
    fields["layout"]["template"] = _TEMPLATE
    return Figure(fields)


def _typed_array(fields: dict[str, Any]) -> Any:
    """Plotly writes an array as base64, and would leave it so on reading."""
    if "bdata" not in fields:
        return fields
    shape = [int(size) for size in fields.get("shape", "-1").split(",")]
    return np.frombuffer(base64.b64decode(fields["bdata"]), fields["dtype"]).reshape(shape)
