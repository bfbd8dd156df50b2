"""The study's parts, one by one or all together, and the results to build on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from lnf_lens.choices import ALL_PARTS, PARTS
from lnf_lens.engine.parts import Head
from lnf_lens.errors import LensError, check_choice
from lnf_lens.interventions.subspace import Subspace
from lnf_lens.language.features import VALUES
from lnf_lens.models.adapter import Model
from lnf_lens.report.opening import WhatWasRun, python_call
from lnf_lens.studies.facts import what_was_run
from lnf_lens.studies.study import MOST_ANSWERS, Study
from lnf_lens.studies.tense import behaviour, circuit, heads, induction, probes, steering
from lnf_lens.studies.tense.behaviour import data_sections
from lnf_lens.studies.tense.decision import decision
from lnf_lens.studies.tense.feature import Feature, measure_feature
from lnf_lens.studies.tense.route import route, route_circuit
from lnf_lens.studies.tense.setting import Setting
from lnf_lens.studies.tense.steering import directions
from lnf_lens.studies.tense.writer import Leader

_BY_INTEREST = ("behaviour", "heads", "route", "feature", "steering", "circuit", "probes", "induction")
_MARKED = ("src_verb_tok", "pre_verb_gen")
_QUESTION = (
    "the model reads a sentence, and must put its paraphrase's verb in the same tense. Each prompt has a twin, its "
    "counterfactual, in the other tense"
)


class TenseStudy(Setting):
    """Each method answers one question. They share their prompts, clean activations and head sweep.

    `prompts`, `writer`, `directions`, `route_circuit` and `subspaces` are results to build on, each found on first use.
    """

    behaviour = behaviour.behaviour
    heads = heads.heads
    circuit = circuit.circuit
    induction = induction.induction
    probes = probes.probes
    steering = steering.steering
    directions = cached_property(directions)
    route_circuit = cached_property(route_circuit)

    def route(self) -> Study:
        """The circuit by position, whether it works on the other tasks, and when the tense is decided."""
        return Study.join("", [route(self, lambda: self.route_circuit), decision(self)])

    def feature(self) -> Study:
        """How many dimensions cause the tense, the number and the voice, at each position and layer."""
        parts = [feature.study for feature in self._features.values()]
        names = dict.fromkeys(name for part in parts for name in part.tables)
        tables = {name: pd.concat([part.tables.get(name) for part in parts], ignore_index=True) for name in names}
        return Study("", Study.join("", parts).sections, tables, parts[0].answers)

    @cached_property
    def _features(self) -> dict[str, Feature]:
        return {feature: measure_feature(self, feature) for feature in VALUES}

    @property
    def subspaces(self) -> dict[tuple[str, str, int], Subspace]:
        """The smallest subspace that was enough, by feature, position and layer, as in ("tense", "src_verb_tok", 2)."""
        features = self._features.items()
        return {(name, *place): each for name, feature in features for place, each in feature.subspaces.items()}

    @property
    def leading_head(self) -> Head:
        """The head whose opposite-tense patch does most, however little that is."""
        return Leader.of(self.edges).head

    @property
    def writer(self) -> Head:
        """`leading_head`, if it carries a tenth of the whole effect. Otherwise there is none, which is an error."""
        leader = Leader.of(self.edges)
        if not leader.is_writer:
            raise LensError(f"{leader.sentence(self.among_layers)} For the leading head all the same, use leading_head")
        return leader.head

    def run(self, parts: str | Sequence[str] = PARTS) -> Study:
        """The chosen parts in one report, written to the job's folder if it has one. Ask for "route" and "feature"."""
        wanted = [parts] if isinstance(parts, str) else parts
        for part in wanted or [""]:
            check_choice("part", part, ALL_PARTS)
        chosen = [part for part in ALL_PARTS if part in wanted]
        with self.running(chosen):
            title = f"Tense transfer in {self.model.cfg.model_name}: {self.task.name}, {self.task.style}"
            data = [] if "behaviour" in chosen else data_sections(self)
            opening = Study("", data, {"prompts": self.prompts.to_frame()})
            results = {part: getattr(self, part)() for part in chosen}
            study = replace(Study.join(title, [opening, *results.values()]), answers=_answers(results))
            study = study.opened_with(self._what_was_run(chosen), self.job)
            study.publish(self.job)
        return study

    def _what_was_run(self, parts: list[str]) -> WhatWasRun:
        given = ["model", repr(self.task.name), str(self.size), *(["sentences=sentences"] * self.has_own_sentences)]
        options = {"style": self.task.style, "prefix": self.prefix, "layers": self.layers, "seed": self.seed}
        command = python_call("tense_study", *given, **options, parts=parts)
        prompts = self.prompts
        if self.sentences_file:
            prompts = replace(prompts, origin=f"{self.sentences_file}, in the {self.task.style} style")
        return what_was_run(self.model, prompts, self.layers, command, _MARKED, Question=_QUESTION)


def _answers(results: dict[str, Study]) -> list[str]:
    """A part with no answer of its own was left out, and its first finding says why."""
    answers = []
    for part in sorted(results, key=_BY_INTEREST.index):
        answers += results[part].answers or results[part].sections[0].findings[:1]
    return answers[:MOST_ANSWERS]


def tense_study(model: Model, *args: Any, parts: str | Sequence[str] = PARTS, **options: Any) -> Study:
    """`TenseStudy(model, ...).run(parts)`."""
    return TenseStudy(model, *args, **options).run(parts)
