"""The findings of the part `feature`, from its table of patches."""

import pandas as pd

from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section

POSITIONS = {
    "src_verb_tok": "the word that changes",
    "after_src_verb": "the tokens after it",
    "pre_verb_gen": "the last token",
}
WHOLE, LEARNED, CONTROL, RANDOM = "whole stream", "learned", "shuffled control", "random subspace"
MEANS, PROBE = "difference of means", "probe"
# Subspaces are fitted only where the whole stream carries this share of the effect. Where it carries little, a fit
# would find a way to steer that the model doesn't use.
LEAST_SHARE = 0.25
# A subspace is enough if it has this share of the whole stream's effect.
ENOUGH = 0.9
_METHOD = (
    "A patch gives a prompt its counterfactual's stream, whole or within a subspace, as it enters a layer. Its share "
    "is of the gap in logit_diff, on held-out verbs (for number, nouns). A subspace is fitted to act as the whole "
    f"stream does there, and ranks double until one has {ENOUGH:.0%} of that share. So a rank says what is enough, and "
    "not that the model uses no more. The control is fitted in the same way, but a random half of its prompts are to "
    "keep their answer, so by chance it gets up to half of the effect. Cosines are with the learned subspace of "
    "rank 1."
)


def title_of(feature: str) -> str:
    return f"How many dimensions cause the {feature}?"


def dimension_section(feature: str, table: pd.DataFrame, gap: tuple[float, float, float], examples: int) -> Section:
    findings = [f"On {examples} held-out examples, changing the {feature} lowers logit_diff by {with_interval(*gap)}."]
    for position, words in POSITIONS.items():
        findings += _position_findings(words, table[table["position"] == position])
    curves = table.rename(columns={"share_low": "low", "share_high": "high"})
    curves = curves[(curves["patched"] != LEARNED) | (curves["rank"] == 1)].replace({LEARNED: "learned, rank 1"})
    plots = [
        figures.lines(part, "layer", "share", "share of the gap", "patched").update_layout(
            title=f"At {POSITIONS[name]}"
        )
        for name, part in curves.groupby("position", sort=False)
    ]
    return Section(title_of(feature), findings, [_METHOD, *plots])


def _share(row: pd.Series) -> str:
    return with_interval(row["share"], row["share_low"], row["share_high"], ".0%")


def _position_findings(words: str, table: pd.DataFrame) -> list[str]:
    whole, learned = (table[table["patched"] == name] for name in (WHOLE, LEARNED))
    whole = whole.set_index("layer", drop=False)
    if learned.empty:
        layers, best = ", ".join(map(str, whole.index)), whole.loc[whole["share"].fillna(0).idxmax()]
        return [
            f"At {words}, the whole stream carries at most {_share(best)} in layers {layers}, so nothing was fitted."
        ]
    largest = learned.drop_duplicates("layer", keep="last").set_index("layer")
    is_enough = largest["share"] >= ENOUGH * whole["share"][largest.index]
    ranks = [f"{'' if is_enough[layer] else 'over '}{rank} in layer {layer}" for layer, rank in largest["rank"].items()]

    # At the embedding and just above it, the stream is little more than the word itself.
    layer = largest.index[len(largest) // 2]
    rows = table[table["layer"] == layer].drop_duplicates("patched").set_index("patched")
    means, probe, control = rows.loc[MEANS], rows.loc[PROBE], rows.loc[CONTROL]
    return [
        f"At {words}, the dimensions that are enough number {', '.join(ranks)}.",
        f"There, in layer {layer}, the whole stream carries {_share(rows.loc[WHOLE])}, and one learned direction "
        f"{_share(rows.loc[LEARNED])}. The difference of means carries {_share(means)}, at a cosine of "
        f"{means['cosine']:.2f} to it, and the probe's direction {_share(probe)}, at {probe['cosine']:.2f}. At rank "
        f"{control['rank']}, the shuffled control carries {_share(control)}, and a random subspace "
        f"{_share(rows.loc[RANDOM])}.",
    ]
