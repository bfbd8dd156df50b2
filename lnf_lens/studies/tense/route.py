"""By what route does the tense get from the source verb to the logits?"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens.choices import TASKS
from lnf_lens.circuits.circuit import Circuit
from lnf_lens.circuits.search import find_circuit
from lnf_lens.engine.baselines import COUNTERFACTUAL
from lnf_lens.engine.edits import Replace
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.sites import RESID, Tap
from lnf_lens.interventions.subspace import interchange_table
from lnf_lens.language.tasks import Task, drawn_for_one_length, labels, of_one_length
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report.display import with_interval
from lnf_lens.report.figures import captioned
from lnf_lens.report.page import Section
from lnf_lens.studies.circuit import CURVE_CAPTION, GRAPH_CAPTION
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.roles import LAST, PLACES, VERB, roles, roles_sentence
from lnf_lens.studies.tense.setting import Setting, TooFewVerbs
from lnf_lens.studies.tense.writer import no_effect_sentence

ROUTE_FILE = "route.safetensors"
_TITLE = "By what route does the tense travel?"
_LEARNING_STEPS = 160
_TRANSFER_EXAMPLES = 40
# A part is named only if its paths' exact drops sum to this share of the whole effect.
_LEAST_NAMED_SHARE = 0.02
_METHOD = (
    "The circuit is found by position, in all the layers, on prompts whose two tenses have as many tokens. It is "
    "tested on other verbs. The number beside a part is the sum of the exact drops of its paths in that role, and a "
    f"part needs {_LEAST_NAMED_SHARE:.0%} of the whole effect to be named. The share that goes straight from the verb "
    "needs no circuit: it is what is left when every token between the verb and pre_verb_gen is patched in every layer."
)


def route(setting: Setting, circuit_of: Callable[[], Circuit]) -> Study:
    try:
        prompts = setting.even_prompts
    except TooFewVerbs as reason:
        return Study("", [Section(_TITLE, [f"The circuit is left out: {reason}."])])
    gap = setting.gap(prompts)
    if not gap[1] > 0:
        return Study("", [Section(_TITLE, [no_effect_sentence("tense", gap, "so there is no route to find")])])
    circuit = circuit_of()
    setting.sweep_job.write(ROUTE_FILE, circuit.encode)
    tables = {"route": circuit.to_frame(), "route_curve": circuit.curve, "route_prompts": prompts.to_frame()}
    tables["route_roles"] = roles(tables["route"])
    findings = [
        roles_sentence(tables["route_roles"], _LEAST_NAMED_SHARE * gap[0]),
        f"Of the whole effect of {with_interval(*gap)}, {with_interval(*straight_share(setting, prompts), '.0%')} goes "
        "straight from the verb to pre_verb_gen, and not by way of the tokens between.",
        *circuit.findings(),
    ]
    graph, curve = captioned(circuit.plot(), GRAPH_CAPTION), captioned(circuit.plot_curve(), CURVE_CAPTION)
    section = Section(_TITLE, findings, [_METHOD, graph, tables["route_roles"].head(20), curve])
    return Study.join("", [Study("", [section], tables, findings[:2]), _transfer(setting, circuit)])


def route_circuit(setting: Setting) -> Circuit:
    """The tense circuit by position, found on `even_prompts` with a quarter of their verbs held out.

    >>> study.route_circuit.evaluate(lm, ll.tense_prompts(lm, "same_verb", same_length=True))  # doctest: +SKIP
    """
    prompts = setting.even_prompts
    by_verb = replace(prompts, columns=labels(prompts).assign(group=labels(prompts)["verb"]))
    places = PLACES if set(PLACES) <= set(prompts.span_names) else (VERB, LAST)
    options: dict[str, Any] = {"learning_steps": _LEARNING_STEPS, "seed": setting.seed, "job": setting.sweep_job}
    return find_circuit(setting.model, by_verb, by_position=places, **options)


def straight_share(setting: Setting, prompts: Prompts) -> tuple[float, float, float]:
    """The share of the gap that is left when the last token sees the verb as it is, and the other tense all between."""
    between = [Tap(RESID, layer, "after_src_verb") for layer in range(setting.adapter.n_layers)]
    variant = [Replace(tap, None, COUNTERFACTUAL) for tap in between]
    with setting.sharing():
        (relayed,) = interchange_table(
            Engine(setting.model, prompts, job=setting.sweep_job), {"": variant}
        ).itertuples()
    return 1 - relayed.share, 1 - relayed.share_high, 1 - relayed.share_low


def _transfer(setting: Setting, circuit: Circuit) -> Study:
    title = "Does that circuit work on the other tasks?"
    if setting.has_own_sentences:
        return Study("", [Section(title, ["Left out: the other tasks would use our sentences, and not yours."])])
    found_on = labels(setting.even_prompts)["verb"].drop(circuit.held_out)
    rows, findings = [], []
    for name in TASKS:
        drawn = drawn_for_one_length(setting.model, Task.of(name, setting.task.style, setting.seed), setting.size)
        unseen = np.flatnonzero(~labels(drawn)["verb"].isin(found_on))
        usable = np.intersect1d(of_one_length(drawn), unseen)[:_TRANSFER_EXAMPLES]
        if not len(usable):
            findings.append(f"{name} is left out: no unseen verb has as many tokens in both tenses.")
            continue
        row = circuit.evaluate(setting.model, drawn.take(usable)).to_frame().assign(task=name, examples=len(usable))
        rows.append(row)
        findings.append(_transfer_finding(row.iloc[0], is_own=name == setting.task.name))
    return Study("", [Section(title, findings)], {"route_transfer": pd.concat(rows)} if rows else {})


def _transfer_finding(row: pd.Series, is_own: bool) -> str:
    opening = f"On {row['examples']} {row['task']} prompts with unseen verbs{', its own task' if is_own else ''},"
    if np.isnan(row["recovered_low"]):
        return f"{opening} the source's tense has no clear effect for it to keep."
    recovered, kl = (
        with_interval(row[name], row[f"{name}_low"], row[f"{name}_high"], ".0%")
        for name in ("recovered", "kl_explained")
    )
    verdict = "most" if row["recovered_low"] > 0.5 else "under half" if row["recovered_high"] < 0.5 else ""
    kept = f"{verdict} of the gap in logit_diff, {recovered}," if verdict else f"{recovered} of the gap in logit_diff"
    return f"{opening} it keeps {kept} and explains {kl} of the KL."
