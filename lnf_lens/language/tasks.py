"""Tense-transfer prompts: a sentence, then its paraphrase up to the tensed verb."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from lnf_lens import limits
from lnf_lens.choices import STYLES, TASKS
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.language.corpus import Corpus, read_corpus
from lnf_lens.language.grammar import OTHER_TENSE, TENSES, WORD, is_regular
from lnf_lens.language.sentences import Clause, Pair, generate_pairs, worked_pairs
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts

_REQUESTS = {
    "active_to_passive": "Rewrite this sentence in the passive voice",
    "passive_to_active": "Rewrite this sentence in the active voice",
    "same_verb": "Rewrite this sentence with the same verb",
}
# For pairs of one length, so many more are drawn.
_DRAWS_PER_EXAMPLE, _EXTRA_DRAWS = 8, 64
_WORKED_EXAMPLES = 4
_NEXT_WORD_OR_MARK = re.compile(rf"\s*(?:{WORD.pattern}|\d+|\S)")
type Sentences = str | Path | pd.DataFrame | None
Example = tuple[Pair, str]


class PairsLeftOut(Warning):
    """Some of a file's pairs can't be put in both tenses."""


@dataclass(frozen=True)
class Task:
    """A kind of prompt, of our sentences or of a user's `corpus`. A few-shot prompt shows some `worked` pairs."""

    name: str = TASKS[0]
    style: str = STYLES[0]
    worked: tuple[Pair, ...] = ()
    corpus: Corpus | None = None
    seed: int = 0

    @classmethod
    def of(cls, name: str, style: str, seed: int = 0, sentences: Sentences = None) -> "Task":
        check_choice("task", name, TASKS)
        check_choice("style", style, STYLES)
        check_range("seed", seed, 0, 2**63 - 1)
        if sentences is None:
            return cls(name, style, tuple(worked_pairs(name)), None, seed)
        corpus = read_corpus(sentences, name)
        # Examples are drawn from the start of this order, so those at its end are the least likely to be studied.
        by_verb = {corpus.pairs[k].verb: corpus.pairs[k] for k in _shuffled(corpus, seed)}
        if style == "few_shot" and len(by_verb) < 2:
            raise LensError(
                "a few-shot prompt takes its worked examples from your rows with other verbs, and these have one verb; "
                "add rows, or choose the style zero_shot"
            )
        # With one to spare, for the examples that have a worked pair's own verb.
        return cls(name, style, tuple(by_verb.values())[-_WORKED_EXAMPLES - 1 :], corpus, seed)

    def examples(self, count: int, shuffled: bool = False) -> list[Example]:
        """Up to `count` (pair, tense) examples, with the halves of a pair side by side.

        A user's are a random draw in the order of their table, or `shuffled`, so that the first few are one too.
        """
        check_range("examples", count, 1, limits.EXAMPLES)
        wanted = math.ceil(count / 2)
        if self.corpus is None:
            pairs = generate_pairs(self.name, wanted, self.seed)
        else:
            drawn = _shuffled(self.corpus, self.seed)[:wanted]
            pairs = [self.corpus.pairs[k] for k in (drawn if shuffled else np.sort(drawn))]
        return [(pair, tense) for pair in pairs for tense in TENSES][:count]

    def _opening(self, verb: str) -> str:
        if self.style == "chat":
            return f"{_REQUESTS[self.name]}, and keep its meaning: "
        shown = [pair for pair in self.worked if pair.verb != verb and self.style == "few_shot"][-_WORKED_EXAMPLES:]
        # Each tense is shown as often as the other.
        shown += shown[-1:] * (len(shown) % 2)
        lines = [
            f"Sentence: {pair.source.text(tense)}\nParaphrase: {pair.paraphrase.text(tense)}\n\n"
            for pair, tense in zip(shown, cycle(TENSES))
        ]
        return "".join([*lines, "Sentence: "])

    def table(self, examples: Sequence[Example], until: str = "verb") -> pd.DataFrame:
        """A prompt table. The paraphrase stops at its "start", before its "verb", or "after" that verb."""
        groups, rows = dict[Pair, int](), []
        for pair, tense in examples:
            other, opening = OTHER_TENSE[tense], self._opening(pair.verb)
            cells = self._cells(pair, tense, opening, until)
            counterfactual = {f"counterfactual_{k}": v for k, v in self._cells(pair, other, opening, until).items()}
            counterfactual["counterfactual"] = counterfactual.pop("counterfactual_prompt")
            answers = {"answer": pair.paraphrase.form(tense), "foil": pair.paraphrase.form(other)}
            own_labels = {"group": groups.setdefault(pair, len(groups)), "tense": tense, "verb": pair.verb}
            own_labels |= _grammar_labels(pair) | {"sentence": pair.source.text(tense)}
            rows.append(cells | (answers if until == "verb" else {"answer": "the"}) | counterfactual | own_labels)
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
        def tokenised(table: pd.DataFrame) -> Prompts:
            exact = self._spaced_exactly(table, examples, until)
            return Prompts.from_frame(model, exact, chat=self.style == "chat", verbatim=True, **options)

        table = self.table(examples, until)
        prompts = tokenised(table)
        if until == "verb" and (nested := _one_form_begins_the_other(prompts)):
            # " mend" is likelier than " mend" + "ed" whatever the model means, so both run on to the next word.
            for row in nested:
                pair, tense = examples[row]
                table.loc[row, "answer"] = _through_next_word(pair.paraphrase, tense)
                table.loc[row, "foil"] = _through_next_word(pair.paraphrase, OTHER_TENSE[tense])
            prompts = tokenised(table)
        own, other = (_with_positions(side, until) for side in (prompts, prompts.paired()))
        sentences = "your sentences" if self.corpus else f"the built-in {self.name} sentences"
        return replace(own, counterfactual=other, texts=table, origin=f"{sentences}, in the {self.style} style")

    def _spaced_exactly(self, table: pd.DataFrame, examples: Sequence[Example], until: str) -> pd.DataFrame:
        """The sentences say whether a space stands before each answer, even after a quote or a number."""
        exact = table.copy()
        for name in table.filter(like="reply_start"):
            exact[name] = table[name].str.rstrip(" ")
        label = "" if self.style == "chat" else "Paraphrase: "
        before = [label + (pair.paraphrase.before if until == "verb" else "") for pair, _ in examples]
        gaps = [" " if until == "after" or text.endswith(" ") else "" for text in before]
        for name in table.filter(["answer", "foil"]):
            exact[name] = [gap + word for gap, word in zip(gaps, table[name], strict=True)]
        return exact


def _one_form_begins_the_other(prompts: Prompts) -> list[int]:
    """The rows in which the answer's tokens are the first of the foil's, or the reverse."""
    assert prompts.foils is not None
    width = min(prompts.answers.shape[1], prompts.foils.shape[1])
    answers, foils = prompts.answers[:, :width], prompts.foils[:, :width]
    agrees = (answers == foils) | (answers == NO_TOKEN) | (foils == NO_TOKEN)
    return np.flatnonzero(agrees.all(1)).tolist()


def _through_next_word(clause: Clause, tense: str) -> str:
    next_word = _NEXT_WORD_OR_MARK.match(clause.endings[TENSES.index(tense)])
    return clause.form(tense) + (next_word[0] if next_word else "")


def _shuffled(corpus: Corpus, seed: int) -> Int[np.ndarray, " pair"]:
    return np.random.default_rng(seed).permutation(len(corpus.pairs))


def _grammar_labels(pair: Pair) -> dict[str, Any]:
    if not pair.is_english:
        return {"regular": None, "number": "unknown", "voice": "unknown"}
    phrase = pair.source.phrase
    return {"regular": is_regular(pair.verb), "number": phrase.number, "voice": phrase.voice}


def _with_positions(prompts: Prompts, until: str) -> Prompts:
    verb_start = prompts.index_of("source[0]")
    verb_stop = prompts.index_of("source[-1]") + 1
    sentence_stop = prompts.index_of("src_sentence[-1]") + 1
    new_verb_start = prompts.index_of("gen_verb") if until == "after" else prompts.lengths
    prompts = (
        prompts.with_span("src_verb_tok", verb_start, verb_stop)
        .with_span("pre_verb_src", verb_start - 1, verb_start)
        .with_span("after_src_verb", verb_stop, new_verb_start - 1)
        .with_span("pre_verb_gen", new_verb_start - 1, new_verb_start)
    )
    has_both_halves = ((verb_stop < sentence_stop) & (sentence_stop < new_verb_start - 1)).all()
    if until != "verb" or not has_both_halves:
        return prompts
    prompts = prompts.with_span("rest_of_source", verb_stop, sentence_stop)
    return prompts.with_span("paraphrase", sentence_stop, new_verb_start - 1)


def labels(prompts: Prompts) -> pd.DataFrame:
    """Each tense prompt's group, tense, verb, regularity, number, voice and sentence."""
    assert prompts.columns is not None
    return prompts.columns


def of_one_length(prompts: Prompts) -> Int[np.ndarray, " row"]:
    """The rows that have as many tokens as their counterfactuals, in all and in the source verb."""
    other = prompts.paired()
    return np.flatnonzero((prompts.lengths == other.lengths) & (prompts.counts("source") == other.counts("source")))


def drawn_for_one_length(model: Model, task: Task, examples: int, **options: Any) -> Prompts:
    """So many prompts that, as a rule, `examples` of them are `of_one_length`."""
    check_range("examples", examples, 1, limits.EXAMPLES)
    draws = min(_DRAWS_PER_EXAMPLE * examples + _EXTRA_DRAWS, limits.EXAMPLES)
    return task.prompts(model, task.examples(draws, shuffled=True), **options)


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
    last token), its two halves `rest_of_source` and `paraphrase`, and `pre_verb_gen` (the last). `sentences` is your
    own table, or a Prime-LM file, and then supplies the worked examples too. `system` and `template_options` are for
    the chat style, as in `Prompts.from_frame`. `same_length` draws only pairs whose halves have as many tokens, as
    circuits need.

    >>> ll.tense_prompts(lm, "passive_to_active", examples=40).show(2)
    """
    chosen = Task.of(task, style, seed, sentences)
    if chosen.corpus and chosen.corpus.left_out:
        warnings.warn(chosen.corpus.counts_sentence(), PairsLeftOut, stacklevel=2)
    options: dict[str, Any] = {"prepend_bos": prepend_bos, "system": system, "template_options": template_options}
    if not same_length:
        return chosen.prompts(model, chosen.examples(examples), **options)
    prompts = drawn_for_one_length(model, chosen, examples, **options)
    alike = of_one_length(prompts)[:examples]
    if len(alike) < (examples if sentences is None else 1):
        raise LensError(f"only {len(alike)} of {len(prompts)} tense prompts have as many tokens in the other tense")
    return prompts.take(alike)
