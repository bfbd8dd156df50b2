"""The result of the main job: a sweep with its report."""

from dataclasses import dataclass, replace

import pandas as pd

from lnf_lens.interventions.effects import EFFECTS_FILE, Effects
from lnf_lens.jobs.job import Job
from lnf_lens.report import figures
from lnf_lens.report.display import Shown
from lnf_lens.report.opening import WhatWasRun
from lnf_lens.studies.study import Study
from lnf_lens.tables.write import csv_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Ablation(Shown):
    """A sweep with its report: `effects`, the `highlights` that are worth printing, and the whole `study`.

    >>> ll.ablate_function("x1 ^ x2").study.save_report("xor.html")
    """

    effects: Effects
    study: Study
    highlights: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """A row for each head."""
        return self.study.tables["heads"]

    def plot(self) -> figures.Figure:
        """The heatmap, with stars on the largest effects."""
        return self.study.figures[0]

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return "\n".join([self.study.title, *self.study.to_frame()["finding"]]), self.highlights

    def published(self, what_was_run: WhatWasRun, job: Job) -> "Ablation":
        """The same result, once its report says what was run, and its files are in the job's folder."""
        study = self.study.opened_with(what_was_run, job)
        job.write("effects.csv", lambda: csv_bytes(self.effects.frames()))
        job.write(EFFECTS_FILE, self.effects.encode)
        study.publish(job)
        return replace(self, study=study)
