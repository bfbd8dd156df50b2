"""A user's sentences: a table with both tenses, in any language, or a file of Prime-LM."""

import re
from collections import Counter
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path

import pandas as pd

from lnf_lens.language.grammar import WORD, are_past_and_present, english_share
from lnf_lens.language.prime_lm import prime_lm_pairs
from lnf_lens.language.sentences import Clause, Pair
from lnf_lens.tables.read import Table, read_table

COLUMNS = ("past", "present", "past_paraphrase", "present_paraphrase")
_WORD_OR_MARK = re.compile(rf"{WORD.pattern}|\S")
_MOST_WORDS_IN_A_VERB = 3
_JUST_THE_VERBS = "it must differ from its past version in just the tensed verbs, which come inside the sentence"


@dataclass(frozen=True)
class Corpus:
    """The distinct pairs, and how many others were left out for each reason."""

    pairs: list[Pair]
    left_out: Counter[str] = field(default_factory=Counter)

    def counts_sentence(self) -> str:
        total = len(self.pairs) + self.left_out.total()
        reasons = "; ".join(f"{count:,} because {reason}" for reason, count in self.left_out.most_common())
        kept = f"Of the {total:,} distinct pairs in your sentences, {len(self.pairs):,} are usable."
        return f"{kept} Left out: {reasons}." if reasons else kept


def read_corpus(sentences: str | Path | pd.DataFrame, task: str) -> Corpus:
    if isinstance(sentences, pd.DataFrame):
        table = Table.of_frame(sentences)
    else:
        table = read_table(sentences, is_header=lambda names: "pa" in names or bool(set(COLUMNS[2:]) & set(names)))
    if "pa" in table.frame:
        return Corpus(*prime_lm_pairs(table, task))
    table = table.with_columns(COLUMNS)
    columns = [[" ".join(text.split()) for text in table.texts(name)] for name in COLUMNS]
    rows = [_read_row(table, row, cells) for row, cells in enumerate(zip(*columns, strict=True))]
    return Corpus(list(dict.fromkeys(_with_verbs(rows))))


@dataclass(frozen=True)
class _Difference:
    """A sentence's two versions, and each stretch in which they differ, as (past, present)."""

    clause: Clause
    stretches: list[tuple[str, str]]

    @classmethod
    def between(cls, past: str, present: str) -> "_Difference | None":
        """None unless words stand for other words, and the first of them are neither at the start nor at the end."""
        past_words, present_words = (list(_WORD_OR_MARK.finditer(text)) for text in (past, present))
        matcher = SequenceMatcher(None, [w[0] for w in past_words], [w[0] for w in present_words], autojunk=False)
        changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
        if not changes or any(kind != "replace" for kind, *_ in changes):
            return None
        in_past = [slice(past_words[start].start(), past_words[stop - 1].end()) for _, start, stop, _, _ in changes]
        in_present = [slice(present_words[start].start(), present_words[stop - 1].end()) for *_, start, stop in changes]
        stretches = [(past[one], present[other]) for one, other in zip(in_past, in_present, strict=True)]
        before, endings = past[: in_past[0].start], (past[in_past[0].stop :], present[in_present[0].stop :])
        clause = Clause(before, stretches[0], endings)
        is_inside = bool(before) and all(endings) and clause.text("present") == present
        are_words = all(WORD.match(text) for stretch in stretches for text in stretch)
        return cls(clause, stretches) if is_inside and are_words else None

    def could_be_verbs(self, is_english: bool) -> bool:
        """Outside English, only the counts of words can be checked."""
        if is_english:
            return all(are_past_and_present(*stretch) for stretch in self.stretches)
        lengths = [sorted(len(text.split()) for text in stretch) for stretch in self.stretches]
        return all(shorter == 1 and longer <= _MOST_WORDS_IN_A_VERB for shorter, longer in lengths)

    @property
    def changes_english_words(self) -> bool:
        """The rules also inflect verbs that the dictionary lacks."""
        past, present = self.clause.forms
        is_one_verb = are_past_and_present(past, present) or are_past_and_present(present, past)
        return is_one_verb or english_share(f"{past} {present}") == 1


_Row = tuple[Clause, Clause, bool]


def _read_row(table: Table, row: int, cells: tuple[str, ...]) -> _Row:
    """The source, its paraphrase, and whether they are English."""
    differences = {}
    for column, (past, present) in {"present": cells[:2], "present_paraphrase": cells[2:]}.items():
        if (difference := _Difference.between(past, present)) is None:
            raise table.error(row, column, _JUST_THE_VERBS)
        differences[column] = difference
    # Dutch has "was" and "is" too, so the verbs alone don't tell.
    is_mostly_english = english_share(f"{cells[0]} {cells[2]}") >= 0.5
    is_english = is_mostly_english and all(difference.changes_english_words for difference in differences.values())
    for column, difference in differences.items():
        past, present = difference.clause.forms
        if is_english and are_past_and_present(present, past) and not are_past_and_present(past, present):
            raise table.error(row, column, f"{present!r} is the past of {past!r}; are the columns swapped?")
        if not difference.could_be_verbs(is_english):
            changes = ", ".join(f"{old!r} to {new!r}" for old, new in difference.stretches)
            raise table.error(row, column, f"{_JUST_THE_VERBS}; it changes {changes}")
    source, paraphrase = (difference.clause for difference in differences.values())
    return source, paraphrase, is_english


def _with_verbs(rows: list[_Row]) -> list[Pair]:
    """Outside English, a verb is known by its spelling, on the side that has more than a few auxiliaries."""
    in_sources = {source.forms for source, _, is_english in rows if not is_english}
    in_paraphrases = {paraphrase.forms for _, paraphrase, is_english in rows if not is_english}
    pairs = []
    for source, paraphrase, is_english in rows:
        varied = source if len(in_sources) >= len(in_paraphrases) else paraphrase
        verb = source.phrase.lemma if is_english else "/".join(varied.forms).lower()
        pairs.append(Pair(source, paraphrase, verb, is_english))
    return pairs
