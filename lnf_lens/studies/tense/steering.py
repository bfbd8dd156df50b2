"""Does moving the source along the tense direction change what the model generates?"""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from lnf_lens.engine.edits import Transform
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.metrics import NAMED
from lnf_lens.engine.sites import RESID, Tap
from lnf_lens.interventions import hooks
from lnf_lens.language.activations import residuals
from lnf_lens.language.steering import Direction, Steer
from lnf_lens.language.tasks import Example
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting, labels

_SCOPES = {"source verb": "src_verb_tok[-1]", "whole sentence": "src_sentence"}
_DOSES = [("erase", 1), ("flip", 1), ("flip", 2), ("add", 1), ("add", 2), ("add", 4)]
_LAYERS = 6
_MOST_EXAMPLES = 40
_METHOD = (
    "The direction is the past's mean less the present's at the source verb, on other verbs than those tested. A flip "
    "is a greedy continuation of the prefix that gives the verb in the other tense. Each random control moves every "
    "token as far, along a random direction. The best layer and strength are picked on these same examples, which "
    "flatters them."
)


def steering(setting: Setting) -> Study:
    """Whether moving the source along the tense direction changes the tense that is generated."""
    verbs = list(dict.fromkeys(pair.source.lemma for pair, _ in setting.studied_examples))
    tested = verbs[: len(verbs) // 2]
    examples = [example for example in setting.studied_examples if example[0].source.lemma in tested][:_MOST_EXAMPLES]
    training = setting.prompts.take(~labels(setting.prompts)["verb"].isin(tested))
    prompts = setting.task.prompts(setting.model, examples)
    grid, edits = _grid(setting, training, prompts)

    # With the other tense as the answer and no foil, accuracy says exactly whether greedy decoding gives that form.
    assert prompts.foils is not None
    engine = Engine(setting.model, replace(prompts, answers=prompts.foils, foils=None), job=setting.job)
    measured = engine.measure([[edit] for edit in edits], [NAMED["accuracy"]])
    groups = labels(prompts)["group"]
    grid[["flipped", "low", "high"]] = [estimate(column > 0, groups) for column in measured.values["accuracy"].T]
    real = grid[grid["direction"] == "tense"].sort_values(
        ["flipped", "strength"], ascending=[False, True], kind="stable"
    )
    unsteered = with_interval(*estimate(measured.clean["accuracy"] > 0, groups), ".0%")
    findings = [f"Unsteered, {unsteered} of {len(prompts)} continuations have the other tense."]
    findings += [_finding(grid, row) for row in real.drop_duplicates(["scope", "operation"]).sort_index().index]

    best = real.index[0]
    sentences, finding = _free_generation(setting, examples, edits[best], edits[best + 1])
    findings.append(f"Generating the whole paraphrase under {_name(grid.loc[best])}: {finding}")
    shown = grid.assign(dose=grid["operation"] + " ×" + grid["strength"].astype(str))
    figure = figures.heatmaps(shown, "dose", "layer", "flipped", "share flipped", ["scope", "direction"], shared=True)
    evidence = [_METHOD, figure, sentences.filter(regex="^sentence$|paraphrase$").head(10)]
    tables = {"steering": grid, "steered_sentences": sentences}
    return Study("", [Section("Can the tense be steered from the source?", findings, evidence)], tables)


def _grid(setting: Setting, training: Prompts, prompts: Prompts) -> tuple[pd.DataFrame, list[Transform]]:
    """Each edit is followed by its control."""
    layers = sorted(setting.layers)
    layers = [layers[k] for k in np.unique(np.linspace(0, len(layers), _LAYERS, endpoint=False).astype(int))]
    streams = residuals(setting.model, training, _SCOPES.values(), layers)
    trained_past, past = ((labels(each)["tense"] == "past").to_numpy() for each in (training, prompts))
    rows, edits = [], list[Transform]()
    for (scope, position), (k, layer) in product(_SCOPES.items(), enumerate(layers)):
        direction = Direction.between(streams[_SCOPES["source verb"]][k], trained_past, streams[position][k])
        for (operation, strength), random in product(_DOSES, (False, True)):
            steer = Steer(direction, operation, strength, past, control=len(edits) if random else None)
            edits.append(Transform(Tap(RESID, layer, position), None, steer))
            rows.append((scope, layer, operation, strength, "random" if random else "tense"))
    return pd.DataFrame(rows, columns=["scope", "layer", "operation", "strength", "direction"]), edits


def _name(row: pd.Series) -> str:
    return f"{row['operation']} ×{row['strength']} at the {row['scope']}, layer {row['layer']}"


def _finding(grid: pd.DataFrame, row: int) -> str:
    real, control = (with_interval(r.flipped, r.low, r.high, ".0%") for r in grid.loc[row : row + 1].itertuples())
    return f"The best {_name(grid.loc[row])}, flips {real}; a random direction flips {control}."


def _free_generation(
    setting: Setting, examples: list[Example], real: Transform, control: Transform
) -> tuple[pd.DataFrame, str]:
    prompts = setting.task.prompts(setting.model, examples, "start")
    sentences, shares = labels(prompts)[["sentence", "tense"]].copy(), []
    for name, edit in (("unsteered", None), ("steered", real), ("random", control)):
        recipe = []
        if edit:
            recipe = hooks.transform(
                setting.model,
                prompts,
                edit.function,
                component="resid",
                layers=edit.tap.layer,
                position=edit.tap.position,
            )
        found = setting.paraphrases(examples, prompts, recipe)
        sentences[[f"{name}_paraphrase", f"{name}_outcome"]] = found[["paraphrase", "outcome"]]
        shares.append(
            f"{with_interval(*estimate(found['outcome'] == 'changed', labels(prompts)['group']), '.0%')} {name}"
        )
    return sentences, f"the tense changes in {', '.join(shares)}."
