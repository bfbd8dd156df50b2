"""Does moving the source along the tense direction change what the model generates?"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.engine.edits import Transform
from lnf_lens.engine.engine import Engine, Measured
from lnf_lens.engine.metrics import NAMED
from lnf_lens.engine.sites import RESID, Tap
from lnf_lens.interventions import hooks
from lnf_lens.language.activations import residuals
from lnf_lens.language.paraphrases import CHANGED, CHANGED_COPY, COPY, KEPT
from lnf_lens.language.steering import Direction, Steer
from lnf_lens.language.tasks import Example, labels
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting

_SCOPES = {"source verb": "src_verb_tok[-1]", "whole sentence": "src_sentence"}
_DOSES = [("erase", 1), ("flip", 1), ("flip", 2), ("add", 1), ("add", 2), ("add", 4)]
_MOST_CHOOSING, _MOST_SCORING = 12, 40
_METHOD = (
    "Half of the verbs give the direction, which is the past's mean less the present's at the source verb. The layer "
    "and strength are chosen on some of those too, as the heatmaps show, and the findings are from the other half. A "
    "flip is a greedy continuation of the prefix that gives the verb in the other tense. Each random control moves "
    "every token as far, along a random direction."
)


@dataclass(frozen=True)
class _Move:
    """One way to steer."""

    scope: str
    layer: int
    operation: str
    strength: int
    direction: Direction

    @property
    def name(self) -> str:
        return f"{self.operation} ×{self.strength} at the {self.scope}, layer {self.layer}"

    @property
    def labels(self) -> dict[str, object]:
        return {"scope": self.scope, "layer": self.layer, "operation": self.operation, "strength": self.strength}

    def edit(self, prompts: Prompts, random: bool = False) -> Transform:
        steer = Steer(self.direction, self.operation, self.strength, _is_past(prompts), self.layer if random else None)
        return Transform(Tap(RESID, self.layer, _SCOPES[self.scope]), None, steer)


def steering(setting: Setting) -> Study:
    """Whether moving the source along the tense direction changes the tense that is generated."""
    training, examples = _split(setting)
    moves = _moves(setting, training)
    choosing = training.take(range(min(len(training), _MOST_CHOOSING)))
    grid = pd.DataFrame([move.labels for move in moves]).assign(
        flipped=_flips(setting, choosing, [move.edit(choosing) for move in moves]).values["accuracy"].mean(0)
    )
    ranked = grid.sort_values(["flipped", "strength"], ascending=[False, True], kind="stable")
    chosen = [moves[row] for row in ranked.drop_duplicates(["scope", "operation"]).sort_index().index]

    table, findings = _scored(setting, setting.task.prompts(setting.model, examples), chosen)
    best = moves[ranked.index[0]]
    sentences, counts = _free_generation(setting, examples, best)
    findings += [f"Generating freely under {best.name}, a paraphrase in the other tense comes as follows.", *counts]
    shown = grid.assign(dose=grid["operation"] + " ×" + grid["strength"].astype(str))
    figure = figures.heatmaps(shown, "dose", "layer", "flipped", "share flipped", ["scope"], shared=True)
    figures.captioned(figure, "The share of continuations that change tense, by layer and move. Darker is more.")
    evidence = [_METHOD, figure, sentences.filter(regex="^sentence$|paraphrase$").head(10)]
    vectors = pd.DataFrame({layer: vector.numpy() for layer, vector in directions(setting).items()}).T
    tables = {"steering": table, "steering_choice": grid, "steered_sentences": sentences}
    tables["directions"] = vectors.add_prefix("d").reset_index(names="layer")
    # After the unsteered share, there is a finding for each chosen move.
    of_best = findings[1 + [move is best for move in chosen].index(True)]
    answer = f"Steering the verb that follows the prefix: {of_best[0].lower()}{of_best[1:]}"
    return Study("", [Section("Can the tense be steered from the source?", findings, evidence)], tables, [answer])


def directions(setting: Setting) -> dict[int, Float[Tensor, " d_model"]]:
    """For each layer, the past's mean less the present's in the stream that enters it, at the source verb's end.

    It comes from the half of the verbs that steering is not scored on.

    >>> ll.hooks.add(lm, prompts, study.directions[4], layers=[4], position="source[-1]")  # doctest: +SKIP
    """
    training, position = _split(setting)[0], _SCOPES["source verb"]
    with setting.sharing():
        streams = residuals(setting.model, training, [position], setting.layers)[position]
    found = [Direction.between(stream, _is_past(training), stream) for stream in streams]
    return {layer: torch.from_numpy(each.gap * each.unit) for layer, each in zip(setting.layers, found, strict=True)}


def _is_past(prompts: Prompts) -> np.ndarray:
    return (labels(prompts)["tense"] == "past").to_numpy()


def _split(setting: Setting) -> tuple[Prompts, list[Example]]:
    """The prompts that give the direction, in both tenses, and examples with other verbs to score it on."""
    verbs = list(dict.fromkeys(pair.verb for pair, _ in setting.studied_examples))
    tested = set(verbs[: len(verbs) // 2])
    others = dict.fromkeys(pair for pair, _ in setting.studied_examples if pair.verb not in tested)
    training = setting.task.prompts(setting.model, list(product(others, ("past", "present"))))
    return training, [example for example in setting.studied_examples if example[0].verb in tested][:_MOST_SCORING]


def _moves(setting: Setting, training: Prompts) -> list[_Move]:
    with setting.sharing():
        streams = residuals(setting.model, training, _SCOPES.values(), setting.spread_layers)
    at_verb, moves = streams[_SCOPES["source verb"]], []
    for (scope, position), (k, layer) in product(_SCOPES.items(), enumerate(setting.spread_layers)):
        direction = Direction.between(at_verb[k], _is_past(training), streams[position][k])
        moves += [_Move(scope, layer, operation, strength, direction) for operation, strength in _DOSES]
    return moves


def _flips(setting: Setting, prompts: Prompts, edits: list[Transform]) -> Measured:
    """With the other tense as the answer and no foil, accuracy says exactly whether greedy decoding gives that form."""
    assert prompts.foils is not None
    engine = Engine(setting.model, replace(prompts, answers=prompts.foils, foils=None), job=setting.sweep_job)
    return engine.measure([[edit] for edit in edits], [NAMED["accuracy"]])


def _scored(setting: Setting, prompts: Prompts, moves: list[_Move]) -> tuple[pd.DataFrame, list[str]]:
    cases = list(product(moves, ("tense", "random")))
    measured = _flips(setting, prompts, [move.edit(prompts, direction == "random") for move, direction in cases])
    groups = labels(prompts)["group"]
    shares = [estimate(column > 0, groups) for column in measured.values["accuracy"].T]
    table = pd.DataFrame([move.labels | {"direction": direction} for move, direction in cases])
    table[["flipped", "low", "high"]] = shares
    unsteered = with_interval(*estimate(measured.clean["accuracy"] > 0, groups), ".0%")
    findings = [f"Unsteered, {unsteered} of {len(prompts)} continuations on held-out verbs have the other tense."]
    for move, real, control in zip(moves, shares[::2], shares[1::2], strict=True):
        findings.append(
            f"The chosen {move.name}, flips {with_interval(*real, '.0%')}; a random direction flips "
            f"{with_interval(*control, '.0%')}."
        )
    return table, findings


def _free_generation(setting: Setting, examples: list[Example], move: _Move) -> tuple[pd.DataFrame, list[str]]:
    prompts = setting.task.prompts(setting.model, examples, "start")
    sentences, findings = labels(prompts)[["sentence", "tense"]].copy(), []
    for name in ("unsteered", "steered", "random"):
        edit = move.edit(prompts, name == "random")
        options: dict = {"component": "resid", "layers": move.layer, "position": edit.tap.position}
        recipe = [] if name == "unsteered" else hooks.transform(setting.model, prompts, edit.function, **options)
        found = setting.paraphrases(examples, prompts, recipe)
        sentences[[f"{name}_paraphrase", f"{name}_outcome"]] = found[["paraphrase", "outcome"]]
        findings.append(f"{name.capitalize()}: {_outcomes_sentence(found['outcome'], labels(prompts)['group'])}")
    return sentences, findings


def _outcomes_sentence(outcomes: pd.Series, groups: pd.Series) -> str:
    counts = outcomes.value_counts().reindex([KEPT, CHANGED_COPY, COPY, CHANGED], fill_value=0)
    return (
        f"{with_interval(*estimate(outcomes == CHANGED, groups), '.0%')} of {len(outcomes)}. Of the rest, "
        f"{counts[KEPT]} paraphrase the source in its own tense, {counts[CHANGED_COPY]} copy it in the other tense, "
        f"{counts[COPY]} copy it as it is, and {len(outcomes) - counts.sum()} are other text."
    )
