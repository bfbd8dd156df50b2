"""The study's parts, one by one or all together."""

from collections.abc import Sequence
from typing import Any

from lnf_lens.choices import PARTS
from lnf_lens.errors import check_choice
from lnf_lens.models.adapter import Model
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense import behaviour, circuit, heads, induction, probes, steering
from lnf_lens.studies.tense.setting import Setting


class TenseStudy(Setting):
    """Each method answers one question. They share their prompts, clean activations and head sweep."""

    behaviour = behaviour.behaviour
    heads = heads.heads
    circuit = circuit.circuit
    induction = induction.induction
    probes = probes.probes
    steering = steering.steering

    def run(self, parts: str | Sequence[str] = PARTS) -> Study:
        """The chosen parts in one report, written to the job's folder if it has one."""
        wanted = [parts] if isinstance(parts, str) else parts
        for part in wanted or [""]:
            check_choice("part", part, PARTS)
        chosen = [part for part in PARTS if part in wanted]
        with self.job.running("tense", lambda: self.identity() | {"parts": chosen}):
            title = f"Tense transfer in {self.model.cfg.model_name}: {self.task.name}, {self.task.style}"
            study = Study.join(title, (getattr(self, part)() for part in chosen))
            study.publish(self.job)
        return study


def tense_study(model: Model, *args: Any, parts: str | Sequence[str] = PARTS, **options: Any) -> Study:
    """`TenseStudy(model, ...).run(parts)`."""
    return TenseStudy(model, *args, **options).run(parts)
