"""The findings of the part `feature`, from its table of patches."""

import pandas as pd

from lnf_lens.report import figures
from lnf_lens.report.display import counted, with_interval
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
# A subspace is enough unless it clearly has less than this share of the whole stream's effect.
_ENOUGH = 0.9
_METHOD = (
    "A patch gives a prompt its counterfactual's stream, whole or within a subspace, as it enters a layer. Its share "
    "is of the gap in logit_diff, on words that no subspace was fitted on. A subspace is fitted to act as the whole "
    f"stream does there. Ranks double for as long as they clearly fall short of {_ENOUGH:.0%} of that share. So a rank "
    "is the fewest dimensions that these examples don't rule out, and the model may use more. The control is fitted in "
    "the same way, but a random half of its prompts are to keep their answer, so by chance it gets about half of the "
    "effect. Cosines are with the learned subspace of rank 1, whose fit starts near the difference of means."
)


def is_enough(patches: pd.DataFrame, whole_share: float) -> pd.Series:
    """By the interval's upper end. Otherwise noise near the threshold would pass for a need of more dimensions."""
    return patches["share_high"] >= _ENOUGH * whole_share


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
    for plot in plots:
        figures.captioned(plot, "One direction is enough where its line meets the whole stream's, above the controls'.")
    return Section(title_of(feature), findings, [_METHOD, *plots])


def dimension_answer(feature: str, ranks: list[int], table: pd.DataFrame) -> str:
    """`ranks` are those that were enough, one for each place that has one."""
    places = len(table[table["patched"] == LEARNED].drop_duplicates(["position", "layer"]))
    if not places:
        return f"No one position and layer that was tried carries a quarter of the {feature}."
    return (
        f"As far as these examples tell, one direction of the residual stream is enough to carry the {feature} at "
        f"{ranks.count(1)} of the {counted(places, 'place')} that carry much of it."
    )


def _share(row: pd.Series) -> str:
    return with_interval(row["share"], row["share_low"], row["share_high"], ".0%")


def _rank_text(table: pd.DataFrame) -> str:
    """For one layer, as in "1 in layer 4, with 71% [66%, 76%] against the whole stream's 74%"."""
    whole = table[table["patched"] == WHOLE].iloc[0]
    tried = table[table["patched"].isin([LEARNED, MEANS, PROBE])]
    enough = tried[is_enough(tried, whole["share"])]
    row = enough.iloc[0] if len(enough) else tried.iloc[-1]
    rank = f"{row['rank']}" if len(enough) else f"over {row['rank']}"
    return f"{rank} in layer {row['layer']}, with {_share(row)} against the whole stream's {whole['share']:.0%}"


def _position_findings(words: str, table: pd.DataFrame) -> list[str]:
    whole, learned = (table[table["patched"] == name] for name in (WHOLE, LEARNED))
    whole = whole.set_index("layer", drop=False)
    if learned.empty:
        layers, best = ", ".join(map(str, whole.index)), whole.loc[whole["share"].fillna(0).idxmax()]
        return [
            f"At {words}, the whole stream carries at most {_share(best)} in layers {layers}, so nothing was fitted."
        ]
    fitted_layers = learned["layer"].unique()
    ranks = [_rank_text(table[table["layer"] == layer]) for layer in fitted_layers]

    # At the embedding and just above it, the stream is little more than the word itself.
    layer = fitted_layers[len(fitted_layers) // 2]
    rows = table[table["layer"] == layer].drop_duplicates("patched").set_index("patched")
    means, probe, control = rows.loc[MEANS], rows.loc[PROBE], rows.loc[CONTROL]
    return [
        f"At {words}, the fewest dimensions that may be enough are {'; '.join(ranks)}.",
        f"There, in layer {layer}, the whole stream carries {_share(rows.loc[WHOLE])}, and one learned direction "
        f"{_share(rows.loc[LEARNED])}. The difference of means carries {_share(means)}, at a cosine of "
        f"{means['cosine']:.2f} to it, and the probe's direction {_share(probe)}, at {probe['cosine']:.2f}. At rank "
        f"{control['rank']}, the shuffled control carries {_share(control)}, and a random subspace "
        f"{_share(rows.loc[RANDOM])}.",
    ]
