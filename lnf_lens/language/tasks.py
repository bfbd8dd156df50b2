"""Tense-transfer prompts: a sentence, then its paraphrase up to the tensed verb."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from lnf_lens import limits
from lnf_lens.choices import STYLES, TASKS
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.language.grammar import OTHER_TENSE, TENSES, is_regular
from lnf_lens.language.sentences import Pair, generate_pairs, read_pairs, worked_examples
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts

_REQUESTS = {
    "active_to_passive": "Rewrite this sentence in the passive voice",
    "passive_to_active": "Rewrite this sentence in the active voice",
    "same_verb": "Rewrite this sentence with the same verb",
}
# For pairs of one length, so many more are drawn.
_DRAWS_PER_EXAMPLE, _EXTRA_DRAWS = 8, 64
Sentences: TypeAlias = str | Path | pd.DataFrame | None
Example = tuple[Pair, str]


@dataclass(frozen=True)
class Task:
    name: str = TASKS[0]
    style: str = STYLES[0]

    def __post_init__(self) -> None:
        check_choice("task", self.name, TASKS)
        check_choice("style", self.style, STYLES)

    def examples(self, count: int, seed: int = 0, sentences: Sentences = None) -> tuple[list[Example], int]:
        """Up to `count` (pair, tense) examples, the halves of a pair side by side, and the count of unusable pairs."""
        check_range("examples", count, 1, limits.EXAMPLES)
        wanted = math.ceil(count / 2)
        if sentences is None:
            pairs, unusable = generate_pairs(self.name, wanted, seed), 0
        else:
            pairs, unusable = read_pairs(sentences, self.name)
            pairs = [pairs[k] for k in np.sort(np.random.default_rng(seed).permutation(len(pairs))[:wanted])]
        return [(pair, tense) for pair in pairs for tense in TENSES][:count], unusable

    def _opening(self) -> str:
        if self.style == "chat":
            return f"{_REQUESTS[self.name]}, and keep its meaning: "
        shown = worked_examples(self.name) if self.style == "few_shot" else []
        lines = [f"Sentence: {pair.source.text(t)}\nParaphrase: {pair.paraphrase.text(t)}\n\n" for pair, t in shown]
        return "".join([*lines, "Sentence: "])

    def table(self, examples: Sequence[Example], until: str = "verb") -> pd.DataFrame:
        """A prompt table. The paraphrase stops at its "start", before its "verb", or "after" that verb."""
        opening, groups, rows = self._opening(), dict[Pair, int](), []
        for pair, tense in examples:
            other, source = OTHER_TENSE[tense], pair.source
            cells = self._cells(pair, tense, opening, until)
            counterfactual = {f"counterfactual_{k}": v for k, v in self._cells(pair, other, opening, until).items()}
            counterfactual["counterfactual"] = counterfactual.pop("counterfactual_prompt")
            answers = {"answer": pair.paraphrase.form(tense), "foil": pair.paraphrase.form(other)}
            labels = {
                "group": groups.setdefault(pair, len(groups)),
                "tense": tense,
                "verb": source.lemma,
                "regular": is_regular(source.lemma),
                "number": "plural" if source.plural else "singular",
                "voice": "passive" if source.passive else "active",
                "sentence": source.text(tense),
            }
            rows.append(cells | (answers if until == "verb" else {"answer": "the"}) | counterfactual | labels)
        return pd.DataFrame(rows)

    def _cells(self, pair: Pair, tense: str, opening: str, until: str) -> dict[str, Any]:
        source, paraphrase = pair.source, pair.paraphrase
        request = opening + source.text(tense) + ("" if self.style == "chat" else "\nParaphrase: ")
        reply = {"start": "", "verb": paraphrase.before, "after": paraphrase.before + paraphrase.form(tense)}[until]
        cells: dict[str, Any] = {"prompt": (request + reply).rstrip(" ")}
        if self.style == "chat":
            cells = {"prompt": request, "reply_start": reply}
        cells |= {"source": source.form(tense), "source_start": len(opening + source.before)}
        cells |= {"position_src_sentence": source.text(tense), "position_src_sentence_start": len(opening)}
        if until == "after":
            at = len(request + paraphrase.before)
            cells |= {"position_gen_verb": paraphrase.form(tense), "position_gen_verb_start": at}
        return cells

    def prompts(self, model: Model, examples: Sequence[Example], until: str = "verb", **options: Any) -> Prompts:
        table = self.table(examples, until)
        exact = self._spaced_exactly(table, examples, until)
        prompts = Prompts.from_frame(model, exact, chat=self.style == "chat", verbatim=True, **options)
        return replace(_with_positions(prompts), counterfactual=_with_positions(prompts.paired()), texts=table)

    def _spaced_exactly(self, table: pd.DataFrame, examples: Sequence[Example], until: str) -> pd.DataFrame:
        """The sentences say whether a space stands before each answer, even after a quote or a number."""
        exact = table.copy()
        for name in table.filter(like="reply_start"):
            exact[name] = table[name].str.rstrip(" ")
        if until == "verb":
            gaps = [" " if pair.paraphrase.before.endswith(" ") else "" for pair, _ in examples]
        else:
            gaps = ["" if (until, self.style) == ("start", "chat") else " "] * len(examples)
        for name in table.filter(["answer", "foil"]):
            exact[name] = [gap + word for gap, word in zip(gaps, table[name], strict=True)]
        return exact


def _with_positions(prompts: Prompts) -> Prompts:
    verb_start = prompts.index_of("source[0]")
    verb_stop = prompts.index_of("source[-1]") + 1
    reaches_new_verb = "gen_verb" in prompts.span_names
    new_verb_start = prompts.index_of("gen_verb") if reaches_new_verb else prompts.lengths
    return (
        prompts.with_span("src_verb_tok", verb_start, verb_stop)
        .with_span("pre_verb_src", verb_start - 1, verb_start)
        .with_span("after_src_verb", verb_stop, new_verb_start - 1)
        .with_span("pre_verb_gen", new_verb_start - 1, new_verb_start)
    )


def tense_prompts(
    model: Model,
    task: str = TASKS[0],
    examples: int = 100,
    *,
    style: str = STYLES[0],
    seed: int = 0,
    sentences: Sentences = None,
    same_length: bool = False,
    prepend_bos: bool | None = None,
    system: str | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> Prompts:
    """Past and present minimal pairs, each half the other's counterfactual, with the other tense as the foil.

    The positions are `src_verb_tok` (also the `source`), `pre_verb_src`, `src_sentence`, `after_src_verb` (up to the
    last token) and `pre_verb_gen` (the last). `sentences` is your own table, or a Prime-LM file. `system` and
    `template_options` are for the chat style, as in `Prompts.from_frame`. `same_length` draws only pairs whose
    halves have as many tokens, as circuits need.
    """
    chosen = Task(task, style)
    options: dict[str, Any] = {"prepend_bos": prepend_bos, "system": system, "template_options": template_options}
    check_range("examples", examples, 1, limits.EXAMPLES)
    count = min(_DRAWS_PER_EXAMPLE * examples + _EXTRA_DRAWS, limits.EXAMPLES) if same_length else examples
    prompts = chosen.prompts(model, chosen.examples(count, seed, sentences)[0], **options)
    if not same_length:
        return prompts
    alike = np.flatnonzero(prompts.lengths == prompts.paired().lengths)[:examples]
    if len(alike) < (1 if sentences is not None else examples):
        raise LensError(f"only {len(alike)} of {len(prompts)} tense prompts have as many tokens in the other tense")
    return prompts.take(alike)
