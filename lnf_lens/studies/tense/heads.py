"""Which heads carry the tense, and do they read it from the source verb?"""

import numpy as np
import pandas as pd

from lnf_lens.interventions.edges import EdgeTable, attention_row
from lnf_lens.interventions.heatmap import HEATMAP_CAPTION
from lnf_lens.interventions.sweep import sweep_heads
from lnf_lens.language.probes import folds_by_group
from lnf_lens.report import figures
from lnf_lens.report.display import head_name, with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.setting import Setting
from lnf_lens.studies.tense.writer import Leader

_MODES = ["patch", "zero", "mean"]
_ROW_EXAMPLES = 20
_SCATTER_CAPTION = "A point a head. Those far right look at the source verb, and those high up carry the tense."
_ROW_CAPTION = (
    "One prompt's last tokens, after any earlier ones that draw 2% of this head's attention. The source verb is gold."
)


def heads(setting: Setting) -> Study:
    """The heads that carry the tense, and how much of it they read from the source verb."""
    table, leader = setting.edges, Leader.of(setting.edges)
    effects = table.effects.select(mode=_MODES)
    edges = table.to_frame().assign(name=list(map(head_name, table.heads)), patch_drop=table.drops("patch").mean(0))
    reader = table.heads[int(edges["attention"].argmax())]
    ranked = edges.sort_values("patch_drop", ascending=False)
    featured = list(dict.fromkeys([*(table.heads[k] for k in ranked.index[:2]), reader]))
    indices = [table.heads.index(head) for head in featured]

    by_tense = effects.summary(by="tense")
    with setting.sharing():
        # logprob needs the whole vocabulary, which for every head would double the sweep's time.
        metrics = ["logit_diff", "logprob"]
        of_featured = sweep_heads(
            setting.model, setting.prompts, _MODES, metrics, heads=featured, job=setting.sweep_job
        )
    shown = of_featured.summary(by="tense")
    shown = shown.pivot(index=["layer", "head", "metric"], columns=["mode", "tense"], values="drop").sort_index(axis=1)
    shown.columns = [f"{mode}, {tense}" for mode, tense in shown.columns]
    carriers = Section(
        "Which heads carry the tense?",
        [leader.sentence(setting.among_layers), *_writer_findings(table, leader, ranked.index[:3])],
        [
            figures.captioned(
                effects.plot(), f"{HEATMAP_CAPTION} Zeroing also removes what a head writes in either tense."
            ),
            "Drops of the featured heads, by the source's tense:",
            shown.reset_index(),
        ],
    )

    per_example = table.per_example()
    histogram = per_example.merge(edges.loc[indices, ["layer", "head", "name"]])
    first = setting.prompts.take(range(min(_ROW_EXAMPLES, len(setting.prompts))))
    rows = [attention_row(setting.model, first, head, job=setting.sweep_job) for head in featured]
    verdict, test = dissociation(table, setting.among_layers)
    if not leader.is_writer:
        verdict, test = "With no writer, there is no dissociation to test.", test[:0]
    described = dict.fromkeys([leader.head, reader] if leader.is_writer else [reader])
    columns = [
        "name",
        "attention",
        "patch_drop",
        "full_drop",
        "edge_drop",
        "edge_over_full",
        "frac_norm",
        "edge_patch_drop",
    ]
    spread = figures.histograms(histogram, "attention", "attention to the source verb", "examples", "name")
    readers = Section(
        "Do they read it from the source verb?",
        [verdict, *(_edge_finding(edges.iloc[table.heads.index(head)]) for head in described)],
        [
            figures.captioned(table.plot("patch_drop"), _SCATTER_CAPTION),
            pd.concat([ranked.head(6), edges.nlargest(3, "attention")]).drop_duplicates("name")[columns],
            figures.captioned(spread, "Each example's attention to the source verb, for the featured heads."),
            *(figures.captioned(row.plot(last=20), _ROW_CAPTION) for row in rows),
        ],
    )
    tables = {"heads": effects.summary(), "heads_by_tense": by_tense, "edges": edges, "edges_by_example": per_example}
    tables["dissociation"] = test
    tables["attention_rows"] = pd.concat([row.to_frame().assign(head=head_name(row.head)) for row in rows])
    return Study("", [carriers, readers], tables, [leader.answer(setting.among_layers)])


def _writer_findings(table: EdgeTable, leader: Leader, top: pd.Index) -> list[str]:
    if not leader.is_writer:
        return []

    def drop(mode: str, index: int) -> str:
        return with_interval(*estimate(table.drops(mode)[:, index], table.effects.examples["group"]))

    others = " and ".join(f"{head_name(table.heads[k])} ({drop('patch', k)})" for k in top[1:])
    most_zero = int(table.drops("zero").mean(0).argmax())
    return [
        f"Patching it from the opposite tense lowers the logit "
        f"difference by {drop('patch', top[0])}, zeroing it by {drop('zero', top[0])} and mean-ablating it by "
        f"{drop('mean', top[0])}. Next come {others or 'no others'}. Zero ablation alone would pick "
        f"{head_name(table.heads[most_zero])}, whose patch drop is {drop('patch', most_zero)}."
    ]


def _edge_finding(row: pd.Series) -> str:
    attention, ratio, patched = (
        with_interval(row[name], row[f"{name}_low"], row[f"{name}_high"])
        for name in ("attention", "edge_over_full", "edge_patch_drop")
    )
    return (
        f"{row['name']} gives the source verb {attention} of its attention, with Edge/Full {ratio} and frac_norm "
        f"{row['frac_norm']:.2f}. Patching that edge alone drops {patched}, of the whole head's "
        f"{row['patch_drop']:.2f}."
    )


def dissociation(table: EdgeTable, among_layers: str = "") -> tuple[str, pd.DataFrame]:
    """Choose the top-attention and top-patching heads on half of the verbs, and compare them on the other half."""
    examples, patch = table.effects.examples, table.drops("patch")
    choosing = folds_by_group(examples["verb"], 2) == 0
    reader, writer = (int(np.argmax(values[choosing].mean(0))) for values in (table.attention, patch))
    groups = examples["group"][~choosing]
    attention = estimate(table.attention[~choosing, reader] - table.attention[~choosing, writer], groups)
    effect = estimate(patch[~choosing, writer] - patch[~choosing, reader], groups)
    holds, names = bool(attention[1] > 0 and effect[1] > 0), [head_name(table.heads[k]) for k in (reader, writer)]
    rows = [(*names, holds, "attention", *attention), (*names, holds, "patch drop", *effect)]
    test = pd.DataFrame(rows, columns=["reader", "writer", "holds", "quantity", "difference", "low", "high"])
    if reader == writer:
        leads = f"{names[0]} leads in both attention and patching on half of the verbs"
        return f"The dissociation does not hold{among_layers}: {leads}.", test
    is_refuted = attention[2] < 0 or effect[2] < 0
    verdict = "holds" if holds else "does not hold" if is_refuted else "can't be settled on these examples"
    return (
        f"The dissociation {verdict}{among_layers}: on held-out verbs, the top-attention head "
        f"{names[0]} attends {with_interval(*attention)} more to the source verb than the top-patching head "
        f"{names[1]}, whose patch drop is {with_interval(*effect)} larger."
    ), test
