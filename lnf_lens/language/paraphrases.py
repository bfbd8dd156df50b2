"""Is what a model wrote a paraphrase of the source, and in which tense?"""

import re

from lnf_lens.language.grammar import (
    OTHER_TENSE,
    TENSES,
    WORD,
    TensedVerb,
    content_words,
    find_tensed_verb,
    plain_words,
)
from lnf_lens.language.sentences import Pair

KEPT, CHANGED = "kept", "changed"
# Only these outcomes are paraphrases.
PARAPHRASES = (KEPT, CHANGED)
COPY, CHANGED_COPY = "copy", "copy in the other tense"


def outcome(text: str, pair: Pair, tense: str) -> str:
    """What a line is, given the source in that tense: one of `PARAPHRASES`, a copy, or why it is neither."""
    if not text:
        return "nothing generated"
    for name, copied in ((COPY, tense), (CHANGED_COPY, OTHER_TENSE[tense])):
        source, paraphrase = pair.source.text(copied), pair.paraphrase.text(copied)
        # The user's own paraphrase may be the source and some more words.
        is_as_given = _begins_with(text, paraphrase) and len(_words(paraphrase)) > len(_words(source))
        if _begins_with(text, source) and not is_as_given:
            return name
    sentence = _as_many_sentences(text, pair.paraphrase.text(tense))
    if not (_has_the_verb_and_nouns if pair.is_english else _has_the_same_words)(sentence, pair):
        return "other text"
    verb = tensed_verb(sentence, pair)
    if verb is None:
        return "no tensed verb found"
    return KEPT if verb.tense == tense else CHANGED


def tensed_verb(text: str, pair: Pair) -> TensedVerb | None:
    """The first of the pair's own tensed forms or, in English, of any that its verb or an auxiliary can have."""
    # A text that starts as the given paraphrase does needs no guess at which word is the verb.
    given = pair.paraphrase
    for tense in TENSES:
        if re.match(rf"{re.escape(given.before + given.form(tense))}(?![\w'’])", text):
            return TensedVerb(len(given.before), given.form(tense), tense, given.form(OTHER_TENSE[tense]))
    found = []
    for clause in (pair.paraphrase, pair.source):
        if pair.is_english and plain_words(clause.forms[1])[0] not in ("can", "will", "may", "shall"):
            # English grammar finds it too, and tells "the design" from "they design".
            found.append(find_tensed_verb(text, clause.phrase.lemma))
            continue
        for tense in TENSES:
            if match := re.search(rf"(?i)(?<![\w'’]){re.escape(clause.form(tense))}(?![\w'’])", text):
                found.append(TensedVerb(match.start(), match[0], tense, clause.form(OTHER_TENSE[tense])))
    return min(filter(None, found), default=None)


def _words(text: str) -> list[str]:
    return WORD.findall(text.casefold().replace("’", "'"))


def _begins_with(text: str, opening: str) -> bool:
    words = _words(opening)
    return _words(text)[: len(words)] == words


def _as_many_sentences(text: str, like: str) -> str:
    """A model may go on after its paraphrase."""
    stops = re.compile(r"(?<=[.!?])\s")
    return " ".join(stops.split(text)[: len(stops.split(like))])


def _has_the_verb_and_nouns(text: str, pair: Pair) -> bool:
    """It may add words if it has all the nouns, and leave some out ("The box was carried") if it adds none."""
    verbs = {pair.source.phrase.lemma, pair.paraphrase.phrase.lemma}
    source, paraphrase = (content_words(clause.text("past")) for clause in (pair.source, pair.paraphrase))
    written = content_words(text)
    in_text, in_paraphrase = set(plain_words(text)).union(*written), set().union(*paraphrase)
    # "be", "have" and "do" are no content words, but can be the main verb.
    has_verb = bool(verbs & in_text) or (bool(verbs & {"be", "have", "do"}) and tensed_verb(text, pair) is not None)
    nouns = [word for word in source if word & in_paraphrase and not word & verbs]
    nouns_written = [noun for noun in nouns if noun & in_text]
    adds_words = any(not word & in_paraphrase.union(*source) for word in written)
    has_all_nouns = bool(nouns) and nouns_written == nouns
    return has_verb and (has_all_nouns or (not adds_words and (bool(nouns_written) or not nouns)))


def _has_the_same_words(text: str, pair: Pair) -> bool:
    """With no grammar to go by, it needs every word of the user's paraphrase, in one tense or the other."""
    return any(set(_words(pair.paraphrase.text(tense))) <= set(_words(text)) for tense in TENSES)
