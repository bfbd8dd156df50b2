"""What a whole experiment gives: findings with their figures, and the tables behind them."""

import base64
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import encode_arrays, load_arrays, write_atomically
from lnf_lens.report.figures import Figure
from lnf_lens.report.opening import WhatWasRun
from lnf_lens.report.page import Section, render
from lnf_lens.tables.write import csv_bytes

STUDY_FILE = "study.safetensors"
MOST_ANSWERS = 5
_TEMPLATE = "plotly_white"


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """What a whole experiment found: a section for each question, and the `tables` behind them by name.

    Printing it gives the findings, and `save_report` writes them with their figures. The report opens with the
    `answers`, which are the main findings in short, and with `what_was_run`.

    >>> import lnf_lens as ll
    >>> study = ll.atlas(2).report()
    >>> print(study)
    Head complexity on 2 bits
    <BLANKLINE>
    How many heads does each function need?
      5 of 5 classes on 2 bits are closed: their bounds meet.
    >>> list(study.tables)
    ['atlas', 'open', 'counts']
    """

    title: str
    sections: list[Section]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    answers: list[str] = field(default_factory=list)
    what_was_run: WhatWasRun = field(default_factory=WhatWasRun)

    @classmethod
    def join(cls, title: str, parts: Iterable["Study"]) -> "Study":
        """One study with the sections and tables of all the parts, and the first five of their answers.

        >>> import lnf_lens as ll
        >>> study = ll.atlas(2).report()
        >>> len(Study.join("Twice", [study, study]).sections)
        2
        """
        parts = list(parts)
        tables = {name: table for part in parts for name, table in part.tables.items()}
        answers = [answer for part in parts for answer in part.answers]
        return cls(title, [section for part in parts for section in part.sections], tables, answers[:MOST_ANSWERS])

    def opened_with(self, what_was_run: WhatWasRun, job: Job | None = None) -> "Study":
        """The same study, saying what was run. A command's job knows the very words that repeat it."""
        command = job.command if job and job.command else what_was_run.command
        return replace(self, what_was_run=replace(what_was_run, command=command))

    @property
    def figures(self) -> list[Figure]:
        """Every section's plotly figures, in order."""
        evidence = (item for section in self.sections for item in section.evidence)
        return [item for item in evidence if not isinstance(item, str | pd.DataFrame)]

    def to_frame(self) -> pd.DataFrame:
        """A row a finding, beside the question that it answers.

        >>> import lnf_lens as ll
        >>> study = ll.atlas(2).report()
        >>> study.to_frame()["question"].tolist()
        ['How many heads does each function need?']
        """
        rows = [(section.title, finding) for section in self.sections for finding in section.findings]
        return pd.DataFrame(rows, columns=["question", "finding"])

    def __repr__(self) -> str:
        paragraphs = [self.title]
        for section in self._answered():
            paragraphs.append("\n  ".join([section.title, *section.findings]))
        return "\n\n".join(paragraphs)

    def _repr_html_(self) -> str:
        paragraphs = []
        for section in self._answered():
            paragraphs.append(f"<p><b>{escape(section.title)}</b></p>")
            paragraphs += [f"<p>{escape(finding)}</p>" for finding in section.findings]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(paragraphs)}</div>'

    def _answered(self) -> list[Section]:
        return [section for section in self.sections if section.findings]

    def _page(self) -> bytes:
        return render(self.title, self.answers, self.what_was_run, self.sections).encode()

    def save_report(self, path: str | Path) -> None:
        """Write the study as one HTML file that opens offline.

        >>> import tempfile
        >>> import lnf_lens as ll
        >>> study = ll.atlas(2).report()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     study.save_report(f"{folder}/report.html")
        """
        write_atomically(path, self._page())

    def publish(self, job: Job) -> None:
        """Write the tables, the report and the study itself to the running job's folder."""
        for name, table in self.tables.items():
            job.write(f"{name}.csv", partial(csv_bytes, table))
        job.write("report.html", self._page)
        job.write(STUDY_FILE, self._encode)

    def _encode(self) -> bytes:
        sections = []
        for section in self.sections:
            evidence = [_encode_item(item) for item in section.evidence]
            sections.append([section.title, section.findings, evidence])
        tables = {name: _encode_item(table) for name, table in self.tables.items()}
        opening = {"answers": self.answers, "what_was_run": asdict(self.what_was_run)}
        return encode_arrays("study", {}, {"title": self.title, "sections": sections, "tables": tables, **opening})

    @classmethod
    def load(cls, path: str | Path) -> "Study":
        """The study in a job folder's study.safetensors. `lnf_lens.load` takes the folder itself."""
        _, saved = load_arrays(path, "study")
        sections = []
        for title, findings, evidence in saved["sections"]:
            sections.append(Section(title, findings, [_decode_item(item) for item in evidence]))
        tables = {name: _decode_item(table) for name, table in saved["tables"].items()}
        # Format 1 has no opening.
        what_was_run = WhatWasRun.from_dict(saved.get("what_was_run", {}))
        return cls(saved["title"], sections, tables, saved.get("answers", []), what_was_run)


def _encode_item(item: Figure | pd.DataFrame | str) -> dict[str, Any]:
    if isinstance(item, pd.DataFrame):
        return {"table": item.to_dict("list")}
    if isinstance(item, str):
        return {"note": item}
    return {"figure": _figure_text(item)}


def _decode_item(item: dict[str, Any]) -> Figure | pd.DataFrame | str:
    if "table" in item:
        return pd.DataFrame(item["table"])
    if "note" in item:
        return item["note"]
    return _figure_from(item["figure"])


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
