"""What each part of a tense circuit by position does: read the verb, relay the tense, or write it."""

import pandas as pd

from lnf_lens.circuits.places import ANSWER, GAP

VERB, LAST = "src_verb_tok", "pre_verb_gen"
# In reading order.
PLACES = (VERB, "rest_of_source", "paraphrase", LAST)
# Where prompts lack the middle two, a circuit has one gap instead. A verb of several tokens is decided on its own too.
_IN_ORDER = (*PLACES[:-1], f"{VERB}{GAP}{LAST}", LAST, ANSWER)
READS, RELAYS, WRITES = "reads the verb", "relays", "writes"


def roles(paths: pd.DataFrame) -> pd.DataFrame:
    """A row for each part, role and place that it reads at, the strongest first. `effect` sums its paths' exact drops.

    A head reads at the places where its key or value has a path. It carries that on only if it sends at a later place.
    """
    rows = []
    into_heads = paths[paths["receiver"].str.endswith((".k", ".v"))]
    for (head, place), inputs in into_heads.groupby([into_heads["receiver"].str[:-2], "position"]):
        if place not in _IN_ORDER[: _IN_ORDER.index(LAST)]:
            continue
        later = _IN_ORDER[_IN_ORDER.index(place) + 1 :]
        sends_at = set(paths["position"][paths["sender"] == head])
        if targets := [each for each in later if each in sends_at]:
            rows.append((head, READS if place == VERB else RELAYS, place, " ".join(targets), inputs["exact"].sum()))
    for sender, outputs in paths[paths["receiver"] == "logits"].groupby("sender"):
        rows.append((sender, WRITES, LAST, "logits", outputs["exact"].sum()))
    table = pd.DataFrame(rows, columns=["part", "role", "reads_at", "sends_at", "effect"])
    return table.sort_values("effect", ascending=False, ignore_index=True)


def roles_sentence(table: pd.DataFrame, least_effect: float, most_named: int = 4) -> str:
    """Names the strongest parts in each role, among those with at least that effect."""

    def named(role: str) -> str:
        effects = table[table["role"] == role].groupby("part")["effect"].sum()
        strong = effects[effects >= least_effect].nlargest(most_named)
        return ", ".join(f"{part} ({effect:.2f})" for part, effect in strong.items()) or "no part"

    return (
        f"The verb is read by {named(READS)}; the tense is relayed from the tokens after it by {named(RELAYS)}; and it "
        f"is written onto the logits by {named(WRITES)}."
    )
