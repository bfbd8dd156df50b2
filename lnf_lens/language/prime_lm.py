"""Pairs from the corpus of Sinclair et al. 2022 (dmg-illc/prime-lm). It has one tense, so we inflect the other."""

from collections import Counter

from lnf_lens.errors import LensError
from lnf_lens.language.grammar import BE, finite, inflect, inflections, is_plural, verb_lemmas
from lnf_lens.language.sentences import Pair, english_clause, tensed_forms
from lnf_lens.tables.read import Table

# A prime in the active and the passive, and then a target in both.
_COLUMNS = ("pa", "pp", "ta", "tp")
_PREPOSITIONS = ("with", "from", "in", "on", "at", "of", "near", "without", "under", "behind")
_NO_PASSIVE = "they are not a sentence and its passive with 'by'"
_UNKNOWN_VERB = "we can't inflect their verb"
_HIDDEN_TENSE = "their verb is spelt alike in both tenses, as in 'the girls cut'"


class _Unusable(Exception):
    """Holds the reason."""


def prime_lm_pairs(table: Table, task: str) -> tuple[list[Pair], Counter[str]]:
    """The distinct pairs, and how many others were left out for each reason."""
    if task == "same_verb":
        raise LensError("Prime-LM has voice flips only; use the task active_to_passive or passive_to_active")
    table = table.with_columns(_COLUMNS)
    cells = [[_first_sentence(text) for text in table.texts(name)] for name in _COLUMNS]
    primes, targets = zip(*cells[:2], strict=True), zip(*cells[2:], strict=True)
    pairs, left_out = [], Counter[str]()
    for active, passive in dict.fromkeys([*primes, *targets]):
        try:
            pairs.append(_voice_flip(active.split(), passive.split()))
        except _Unusable as reason:
            left_out[str(reason)] += 1
    if not pairs:
        commonest = left_out.most_common(1)[0][0] if left_out else "there are none"
        raise table.error(0, "pp", f"no pair is usable, mostly because {commonest}; is this a transitive file?")
    if task == "passive_to_active":
        pairs = [Pair(pair.paraphrase, pair.source, pair.verb) for pair in pairs]
    return list(dict.fromkeys(pairs)), left_out


def _first_sentence(text: str) -> str:
    """In some files, filler sentences follow the prime."""
    return " ".join(text.lower().partition(".")[0].split())


def _voice_flip(active: list[str], passive: list[str]) -> Pair:
    """From "agent verb patient" and "patient be participle by agent"."""
    places_of_be = [k for k in range(1, len(passive) - 3) if passive[k] in BE and passive[k + 2] == "by"]
    if not places_of_be:
        raise _Unusable(_NO_PASSIVE)
    at = places_of_be[0]
    patient, (be, participle, _, *agent) = passive[:at], passive[at:]
    if active[: len(agent)] != agent or active[len(agent) + 1 :] != patient:
        raise _Unusable(_NO_PASSIVE)
    lemma, forms = _active_forms(active[len(agent)], participle, _has_plural_head(agent))
    if forms[0] == forms[1]:
        raise _Unusable(_HIDDEN_TENSE)
    in_active = english_clause(" ".join(agent), forms, " ".join(patient))
    forms_of_be = tensed_forms("be", plural=be in ("were", "are"))
    return Pair(in_active, english_clause(" ".join(patient), forms_of_be, " ".join(passive[at + 1 :])), lemma)


def _has_plural_head(phrase: list[str]) -> bool:
    """The head is the noun before any preposition: "boy" in "a boy with two dogs"."""
    end = next((k for k, word in enumerate(phrase) if k and word in _PREPOSITIONS), len(phrase))
    return is_plural(phrase[end - 1])


def _active_forms(verb: str, participle: str, plural: bool) -> tuple[str, tuple[str, str]]:
    """The lemma, and the past and present, one of which is `verb` itself."""
    for lemma in verb_lemmas(participle):
        if verb in inflections(lemma, "VBD"):
            return lemma, (verb, finite(lemma, "present", plural))
        if verb in (lemma, *inflections(lemma, "VBZ")):
            return lemma, (inflect(lemma, "VBD"), verb)
    raise _Unusable(_UNKNOWN_VERB)
