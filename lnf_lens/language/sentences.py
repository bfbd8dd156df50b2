"""Minimal pairs: a sentence and its paraphrase, each in the past and in the present."""

from dataclasses import dataclass

import numpy as np

from lnf_lens.choices import TASKS
from lnf_lens.errors import check_choice, check_range
from lnf_lens.language import lexicon
from lnf_lens.language.grammar import TENSES, VerbPhrase, finite, inflect, verb_phrase

# The kinds of pair, in an order that balances each of their bits early.
_KINDS = (0, 7, 1, 6, 2, 5, 3, 4)


@dataclass(frozen=True)
class Clause:
    """A sentence around its first tensed verb. `forms` and `endings` have an entry for each of `TENSES`.

    The endings differ where a later verb changes with the first.
    """

    before: str
    forms: tuple[str, str]
    endings: tuple[str, str]

    def form(self, tense: str) -> str:
        return self.forms[TENSES.index(tense)]

    def text(self, tense: str) -> str:
        return self.before + self.form(tense) + self.endings[TENSES.index(tense)]

    @property
    def phrase(self) -> VerbPhrase:
        """For English alone."""
        return verb_phrase(self.before, self.forms[1] + self.endings[1])


@dataclass(frozen=True)
class Pair:
    """A sentence and its paraphrase, each of which can be put in either tense.

    Examples are held out by `verb`. That is a lemma in English, and in any other language the two forms as spelt.
    """

    source: Clause
    paraphrase: Clause
    verb: str
    is_english: bool = True


def english_clause(subject: str, forms: tuple[str, str], rest: str) -> Clause:
    return Clause(f"{subject[0].upper()}{subject[1:]} ", forms, (f" {rest}.", f" {rest}."))


def tensed_forms(lemma: str, plural: bool) -> tuple[str, str]:
    return finite(lemma, "past", plural), finite(lemma, "present", plural)


def _pair(task: str, lemma: str, agent: str, patient: str, kind: int) -> Pair:
    """The bits of `kind` choose the agent's number, the patient's, and the same-verb task's frame."""
    many_agents, many_patients, repeats_subject = bool(kind & 1), bool(kind & 2), bool(kind & 4)
    agent = f"the {inflect(agent, 'NNS') if many_agents else agent}"
    patient = f"the {inflect(patient, 'NNS') if many_patients else patient}"
    forms = tensed_forms(lemma, many_agents)
    active = english_clause(agent, forms, patient)
    if task == "same_verb":
        pronoun = "they" if many_agents else "someone"
        subject = f"as for {patient}, {agent if repeats_subject else pronoun}"
        return Pair(active, english_clause(subject, forms, "them" if many_patients else "it"), lemma)
    passive = english_clause(patient, tensed_forms("be", many_patients), f"{inflect(lemma, 'VBN')} by {agent}")
    return Pair(active, passive, lemma) if task == "active_to_passive" else Pair(passive, active, lemma)


def generate_pairs(task: str, count: int, seed: int = 0) -> list[Pair]:
    """Every verb is used once before any is used again, and singular and plural take turns."""
    check_choice("task", task, TASKS)
    check_range("seed", seed, 0, 2**63 - 1)
    random, pairs = np.random.default_rng(seed), list[Pair]()
    while len(pairs) < count:
        for index in random.permutation(len(lexicon.VERBS))[: count - len(pairs)]:
            lemma, patient = lexicon.VERBS[index]
            agent = str(random.choice(lexicon.SUBJECTS))
            pairs.append(_pair(task, lemma, agent, patient, _KINDS[len(pairs) % len(_KINDS)]))
    return pairs


def worked_pairs(task: str) -> list[Pair]:
    """Four pairs, whose verbs no other has. Shown in alternating tenses, they are balanced in tense and number."""
    choices = zip(lexicon.EXAMPLE_VERBS, lexicon.EXAMPLE_SUBJECTS, (4, 3, 7, 0), strict=True)
    return [_pair(task, lemma, agent, patient, kind) for (lemma, patient), agent, kind in choices]
