"""English tense, with inflections from LemmInflect."""

import re
from functools import cache
from typing import NamedTuple

import lemminflect

TENSES = ("past", "present")
OTHER_TENSE = {"past": "present", "present": "past"}
# Each finite auxiliary, with its tense and its form in the other tense (for "had" and "did", by number).
_AUXILIARIES = {
    "was": ("past", "is"),
    "were": ("past", "are"),
    "is": ("present", "was"),
    "are": ("present", "were"),
    "has": ("present", "had"),
    "have": ("present", "had"),
    "does": ("present", "did"),
    "do": ("present", "did"),
}
_PAST_AUXILIARIES = {"had": "have", "did": "do"}
BE = ("was", "were", "is", "are")
_BEFORE_NON_FINITE = ("the", "a", "an", "to", "be", "been", "being", "will", "would", "can", "could", "should", "must")
WORD = re.compile(r"[^\W\d_]+")


@cache
def inflect(lemma: str, tag: str) -> str:
    """By Penn Treebank tag: VBD, VBN, VBZ or NNS."""
    return lemminflect.getInflection(lemma, tag)[0]


@cache
def lemma_of(verb: str) -> str:
    return lemminflect.getLemma(verb.lower(), upos="VERB")[0]


def is_plural(noun: str) -> bool:
    return noun.lower() not in lemminflect.getLemma(noun.lower(), upos="NOUN")


def is_regular(lemma: str) -> bool:
    return inflect(lemma, "VBD").endswith("ed") and len(inflect(lemma, "VBD")) > len(lemma)


def finite(lemma: str, tense: str, plural: bool) -> str:
    if lemma == "be":
        return BE[2 * (tense == "present") + plural]
    return lemma if tense == "present" and plural else inflect(lemma, "VBD" if tense == "past" else "VBZ")


class TensedVerb(NamedTuple):
    start: int
    word: str
    tense: str
    in_other_tense: str


def find_tensed_verb(text: str, lemma: str) -> TensedVerb | None:
    """The first finite auxiliary or finite form of `lemma`. Other verbs can't be told from nouns without a parser."""
    previous = ""
    for match in WORD.finditer(text):
        word = match[0].lower()
        if previous not in _BEFORE_NON_FINITE:
            if word in _AUXILIARIES:
                return TensedVerb(match.start(), match[0], *_AUXILIARIES[word])
            own = _PAST_AUXILIARIES.get(word, lemma)
            if word == inflect(own, "VBD") != own:
                plural = previous in ("they", "we", "you", "i") or (bool(previous) and is_plural(previous))
                return TensedVerb(match.start(), match[0], "past", finite(own, "present", plural))
            if word in (inflect(own, "VBZ"), own) and word != inflect(own, "VBD"):
                return TensedVerb(match.start(), match[0], "present", inflect(own, "VBD"))
        previous = word
    return None
