"""Minimal pairs: a sentence and its paraphrase, each in the past and in the present."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lnf_lens.choices import TASKS
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.language import lexicon
from lnf_lens.language.grammar import BE, TENSES, WORD, finite, inflect, is_plural, lemma_of
from lnf_lens.tables.read import Table, read_table

COLUMNS = ("past", "present", "past_paraphrase", "present_paraphrase")
_PRIME_LM = ("pa", "pp", "ta", "tp")
_PREPOSITIONS = ("with", "from", "in", "on", "at", "of", "near", "without", "under", "behind")


@dataclass(frozen=True)
class Clause:
    """A sentence around its tensed verb, which has a form for each of `TENSES`."""

    before: str
    forms: tuple[str, str]
    after: str

    def form(self, tense: str) -> str:
        return self.forms[TENSES.index(tense)]

    def text(self, tense: str) -> str:
        return self.before + self.form(tense) + self.after

    @property
    def passive(self) -> bool:
        following = WORD.search(self.after)
        return self.forms[0] in BE and bool(following and following[0] == inflect(lemma_of(following[0]), "VBN"))

    @property
    def lemma(self) -> str:
        return lemma_of(WORD.findall(self.after)[0] if self.passive else self.forms[1])

    @property
    def plural(self) -> bool:
        return self.forms[1].lower() in ("are", lemma_of(self.forms[1]))


@dataclass(frozen=True)
class Pair:
    """A sentence and its paraphrase, each of which can be put in either tense."""

    source: Clause
    paraphrase: Clause


def _clause(subject: str, lemma: str, plural: bool, rest: str) -> Clause:
    forms = finite(lemma, "past", plural), finite(lemma, "present", plural)
    return Clause(f"{subject[0].upper()}{subject[1:]} ", forms, f" {rest}.")


def _pair(task: str, lemma: str, agent: str, patient: str, kind: int) -> Pair:
    """The bits of `kind` choose the agent's number, the patient's, and the same-verb task's frame."""
    many_agents, many_patients, repeats_subject = bool(kind & 1), bool(kind & 2), bool(kind & 4)
    agent = f"the {inflect(agent, 'NNS') if many_agents else agent}"
    patient = f"the {inflect(patient, 'NNS') if many_patients else patient}"
    active = _clause(agent, lemma, many_agents, patient)
    passive = _clause(patient, "be", many_patients, f"{inflect(lemma, 'VBN')} by {agent}")
    if task == "same_verb":
        subject = agent if repeats_subject else "they" if many_agents else "someone"
        return Pair(
            active, _clause(f"as for {patient}, {subject}", lemma, many_agents, "them" if many_patients else "it")
        )
    return Pair(active, passive) if task == "active_to_passive" else Pair(passive, active)


def generate_pairs(task: str, count: int, seed: int = 0) -> list[Pair]:
    """Every verb is used once before any is used again, and singular and plural take turns."""
    check_choice("task", task, TASKS)
    check_range("seed", seed, 0, 2**63 - 1)
    random, pairs = np.random.default_rng(seed), list[Pair]()
    while len(pairs) < count:
        for index in random.permutation(len(lexicon.VERBS))[: count - len(pairs)]:
            lemma, patient = lexicon.VERBS[index]
            pairs.append(
                _pair(
                    task, lemma, str(random.choice(lexicon.SUBJECTS)), patient, (0, 7, 1, 6, 2, 5, 3, 4)[len(pairs) % 8]
                )
            )
    return pairs


def worked_examples(task: str) -> list[tuple[Pair, str]]:
    """Four pairs and the tense to show each in, balanced in tense and number."""
    choices = zip(("cook", "guide", "clerk", "host"), (4, 3, 7, 0), ("past", "present", "past", "present"), strict=True)
    return [
        (_pair(task, lemma, agent, patient, kind), tense)
        for (lemma, patient), (agent, kind, tense) in zip(lexicon.EXAMPLE_VERBS, choices, strict=True)
    ]


def read_pairs(sentences: str | Path | pd.DataFrame, task: str) -> tuple[list[Pair], int]:
    """The distinct pairs in a table with `COLUMNS` or in a Prime-LM file, and how many Prime-LM pairs were unusable."""
    if isinstance(sentences, pd.DataFrame):
        table = Table.of_frame(sentences)
    else:
        table = read_table(sentences, is_header=lambda names: "pa" in names or bool(set(COLUMNS[2:]) & set(names)))
    if "pa" in table.frame:
        return _prime_lm_pairs(table.with_columns(_PRIME_LM), task)
    columns = [table.with_columns(COLUMNS).texts(name) for name in COLUMNS]
    pairs = [
        Pair(_differing(table, row, "present", *cells[:2]), _differing(table, row, "present_paraphrase", *cells[2:]))
        for row, cells in enumerate(zip(*columns, strict=True))
    ]
    return list(dict.fromkeys(pairs)), 0


def _differing(table: Table, row: int, column: str, past: str, present: str) -> Clause:
    """The tensed verb is the one word in which the two versions differ."""
    past, present = " ".join(past.split()), " ".join(present.split())
    for one, other in zip(WORD.finditer(past), WORD.finditer(present), strict=False):
        if one[0] != other[0]:
            clause = Clause(past[: one.start()], (one[0], other[0]), past[one.end() :])
            if clause.text("present") == present and clause.before and clause.after:
                return clause
            break
    raise table.error(row, column, "it must differ from its past version in just the tensed verb, inside the sentence")


def _prime_lm_pairs(table: Table, task: str) -> tuple[list[Pair], int]:
    """The corpus of Sinclair et al. 2022 (dmg-illc/prime-lm) has one tense a sentence, so we inflect the other."""
    if task == "same_verb":
        raise LensError("Prime-LM has voice flips only; use the task active_to_passive or passive_to_active")
    cells = [[" ".join(text.split()) for text in table.texts(name)] for name in _PRIME_LM]
    flips = [
        _voice_flip(*flip) for flip in dict.fromkeys([*zip(*cells[:2], strict=True), *zip(*cells[2:], strict=True)])
    ]
    pairs = [Pair(*(flip if task == "active_to_passive" else flip[::-1])) for flip in flips if flip]
    if not pairs:
        raise table.error(0, "pp", "no row has a sentence and its passive with 'by'; is this a transitive file?")
    return list(dict.fromkeys(pairs)), flips.count(None)


def _voice_flip(active: str, passive: str) -> tuple[Clause, Clause] | None:
    words, active_words = (text.lower().rstrip(". ").split() for text in (passive, active))
    at = next((k for k, word in enumerate(words[:-3]) if k and word in BE and words[k + 2] == "by"), None)
    if at is None:
        return None
    patient, agent = words[:at], words[at + 3 :]
    if active_words[: len(agent)] != agent or active_words[len(agent) + 1 :] != patient:
        return None
    head_noun = agent[next((k for k, word in enumerate(agent) if word in _PREPOSITIONS), 0) - 1]
    lemma = lemma_of(words[at + 1])
    in_active = _clause(" ".join(agent), lemma, is_plural(head_noun), " ".join(patient))
    in_passive = _clause(" ".join(patient), "be", words[at] in ("were", "are"), " ".join(words[at + 1 :]))
    usable = active_words[len(agent)] in in_active.forms and in_active.forms[0] != in_active.forms[1]
    return (in_active, in_passive) if usable else None
