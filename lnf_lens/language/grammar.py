"""English verbs and nouns, with inflections from LemmInflect. Nothing here may run on another language."""

import re
import unicodedata
from functools import cache
from typing import NamedTuple

import lemminflect

TENSES = ("past", "present")
OTHER_TENSE = {"past": "present", "present": "past"}
BE = ("was", "were", "is", "are")
# `re` takes no combining mark, such as a vowel sign of Bengali, for part of a word.
_MARKS = "".join(each for each in map(chr, range(0x10000)) if unicodedata.category(each).startswith("M"))
_LETTERS = rf"(?:[^\W\d_][{_MARKS}]*)+"
# A word of any language. "didn't" is one.
WORD = re.compile(rf"{_LETTERS}(?:['’]{_LETTERS})*")

# Each finite auxiliary, with its tense and its form in the other tense (for "had" and "did", by number).
_AUXILIARIES = {
    "was": ("past", "is"),
    "were": ("past", "are"),
    "am": ("present", "was"),
    "is": ("present", "was"),
    "are": ("present", "were"),
    "has": ("present", "had"),
    "have": ("present", "had"),
    "does": ("present", "did"),
    "do": ("present", "did"),
}
_PAST_AUXILIARIES = {"had": "have", "did": "do"}
_PAST_OF_MODAL = {"can": "could", "will": "would", "may": "might", "shall": "should"}
_MODALS = {*_PAST_OF_MODAL, *_PAST_OF_MODAL.values(), "must"}
_ODD_NEGATIVES = {"cannot": "can", "can't": "can", "won't": "will", "shan't": "shall"}
_BEFORE_NON_FINITE = {"the", "a", "an", "to", "be", "been", "being", *_MODALS}
# The forms of a verb that can follow each auxiliary, by Penn Treebank tag.
_FOLLOWING = {
    "be": ("VBN", "VBG"),
    "get": ("VBN",),
    "have": ("VBN",),
    "do": ("VB",),
    **dict.fromkeys(_MODALS, ("VB",)),
}
_ADVERBS = {"not", "never", "always", "often", "already", "just", "also", "still", "even", "all", "both", "then"}
_FUNCTION_WORDS = """
    the a an this that these those some any no every each my your his her its our their
    i you he she it we they me him us them someone somebody something everyone who which what
    by of to in on at for from with without as into over under near behind about after before
    and or but because if when while so than there be been being
"""
_WITHOUT_CONTENT = {*_FUNCTION_WORDS.split(), *_ADVERBS, *_AUXILIARIES, *_PAST_AUXILIARIES, *_MODALS}


@cache
def inflections(lemma: str, tag: str) -> tuple[str, ...]:
    """By Penn Treebank tag, such as VBD, VBN, VBZ or NNS. The usual spelling comes first."""
    return lemminflect.getInflection(lemma, tag)


def inflect(lemma: str, tag: str) -> str:
    return inflections(lemma, tag)[0]


@cache
def verb_lemmas(word: str) -> tuple[str, ...]:
    """Every verb that this could be a form of: "found" is of "find" and of "found"."""
    return lemminflect.getLemma(word.lower(), upos="VERB")


def lemma_of(verb: str) -> str:
    return verb_lemmas(verb)[0]


@cache
def _dictionary_lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """By part of speech. A word that the dictionary lacks has none."""
    return lemminflect.getAllLemmas(word)


def is_plural(noun: str) -> bool:
    return noun.lower() in ("people", "police") or noun.lower() not in lemminflect.getLemma(noun.lower(), upos="NOUN")


def is_regular(lemma: str) -> bool:
    return inflect(lemma, "VBD").endswith("ed") and len(inflect(lemma, "VBD")) > len(lemma)


def finite(lemma: str, tense: str, plural: bool) -> str:
    if lemma == "be":
        return BE[2 * (tense == "present") + plural]
    return lemma if tense == "present" and plural else inflect(lemma, "VBD" if tense == "past" else "VBZ")


def plain_words(text: str) -> list[str]:
    """In lower case, with "didn't" as "did" and "not", and without the "'s" of a possessive."""
    words = []
    for word in WORD.findall(text.lower().replace("’", "'")):
        if word in _ODD_NEGATIVES or word.endswith("n't"):
            words += [_ODD_NEGATIVES.get(word, word.removesuffix("n't")), "not"]
        else:
            words.append(word.removesuffix("'s"))
    return words


def content_words(text: str) -> list[set[str]]:
    """Each noun, verb and adjective, as itself and the words that it could be a form of."""
    words = [word for word in plain_words(text) if word not in _WITHOUT_CONTENT]
    return [{word, *verb_lemmas(word)}.union(*_dictionary_lemmas(word).values()) for word in words]


def english_share(text: str) -> float:
    """The share of its words that the dictionary has."""
    words = plain_words(text)
    known = [word for word in words if word in _WITHOUT_CONTENT or _dictionary_lemmas(word)]
    return len(known) / max(len(words), 1)


def are_past_and_present(past: str, present: str) -> bool:
    """Whether these are one verb in the two tenses, as "could not" and "cannot" are."""
    (past_verb, *past_rest), (present_verb, *present_rest) = plain_words(past) or [""], plain_words(present) or [""]
    if past_rest != present_rest or not past_verb:
        return False
    if present_verb in _PAST_OF_MODAL and past_verb == _PAST_OF_MODAL[present_verb]:
        return True
    lemmas = [lemma for lemma in verb_lemmas(present_verb) if present_verb in _present_forms(lemma)]
    return any(_is_past_of(lemma, past_verb) for lemma in lemmas)


def _is_past_of(lemma: str, word: str) -> bool:
    if word in inflections(lemma, "VBD"):
        return True
    # The dictionary lacks some spellings, such as "travelled".
    return word.endswith(("ed", "t")) and word != lemma and lemma in verb_lemmas(word)


def _present_forms(lemma: str) -> set[str]:
    return {lemma, *inflections(lemma, "VBZ"), *inflections(lemma, "VBP")}


class VerbPhrase(NamedTuple):
    """`lemma` is the main verb's: "fix" in "has not been fixed". The number is "unknown" where the verb hides it."""

    lemma: str
    number: str
    voice: str


def verb_phrase(subject: str, present: str) -> VerbPhrase:
    """`present` is a sentence in the present, from its tensed verb on."""
    tensed, *later = plain_words(present)
    lemma, is_passive = tensed if tensed in _MODALS else lemma_of(tensed), False
    for word in later:
        if _is_adverb(word):
            continue
        following = _verb_after(lemma, word)
        if following is None:
            break
        is_passive = lemma in ("be", "get") and word in inflections(following, "VBN")
        lemma = following
    if tensed in _MODALS or plain_words(subject)[-1:] in (["i"], ["you"]):
        number = "unknown"
    else:
        number = "singular" if tensed in inflections(lemma_of(tensed), "VBZ") else "plural"
    return VerbPhrase(lemma, number, "passive" if is_passive else "active")


def _is_adverb(word: str) -> bool:
    parts_of_speech = _dictionary_lemmas(word)
    return word in _ADVERBS or (word.endswith("ly") and "ADV" in parts_of_speech and "NOUN" not in parts_of_speech)


def _verb_after(auxiliary: str, word: str) -> str | None:
    """The lemma of `word`, if it is a form that can follow this auxiliary."""
    if word in _WITHOUT_CONTENT and word not in ("be", "been", "being", "have", "had", "do"):
        return None
    for tag in _FOLLOWING.get(auxiliary, ()):
        # Any word can pass for the bare form of a verb that the dictionary lacks.
        lemmas = _dictionary_lemmas(word).get("VERB", ()) if tag == "VB" else verb_lemmas(word)
        for lemma in lemmas:
            if word in inflections(lemma, tag):
                return lemma
    return None


class TensedVerb(NamedTuple):
    start: int
    word: str
    tense: str
    in_other_tense: str


def find_tensed_verb(text: str, lemma: str) -> TensedVerb | None:
    """The first finite auxiliary or finite form of `lemma`. Other verbs can't be told from nouns without a parser."""
    matches = list(WORD.finditer(text))
    words = [plain_words(match[0])[0] for match in matches]
    for at, (match, word) in enumerate(zip(matches, words, strict=True)):
        previous = next((each for each in reversed(words[:at]) if not _is_adverb(each)), "")
        following = words[at + 1] if at + 1 < len(words) else ""
        # "The box carried by the nurse" has no tense.
        if previous in _BEFORE_NON_FINITE or (following == "by" and word in inflections(lemma, "VBN")):
            continue
        # In "A new design was drawn", it is a noun.
        if following in BE and word not in _WITHOUT_CONTENT:
            continue
        if found := _tense_of(word, previous, lemma):
            tense, other_form = found
            negation = match[0][len(word) :] if match[0].lower().startswith(f"{word}n") else ""
            return TensedVerb(match.start(), match[0], tense, other_form + negation)
        if word in _MODALS:
            return None
    return None


def _tense_of(word: str, previous: str, lemma: str) -> tuple[str, str] | None:
    """A finite word's tense, and its form in the other."""
    if (previous, word) == ("i", "was"):
        return "past", "am"
    if word in _AUXILIARIES:
        return _AUXILIARIES[word]
    own = _PAST_AUXILIARIES.get(word, lemma)
    is_past, is_present = word in inflections(own, "VBD"), word in (inflect(own, "VBZ"), own)
    if is_past and not is_present:
        plural = previous in ("they", "we", "you", "i") or (bool(previous) and is_plural(previous))
        return "past", finite(own, "present", plural)
    return ("present", inflect(own, "VBD")) if is_present and not is_past else None
