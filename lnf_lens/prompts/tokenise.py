"""From a table of text to tokens. A prompt is tokenised together with its answer, as the model would meet them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.errors import LensError
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.models.load import opening_ids
from lnf_lens.prompts.chat import Chat
from lnf_lens.prompts.columns import ENDINGS
from lnf_lens.prompts.endings import as_rows
from lnf_lens.prompts.joining import join
from lnf_lens.prompts.named_words import Text, mark_words, position_columns, side_texts
from lnf_lens.prompts.sets import Ids, SetTokeniser, check_counted_once
from lnf_lens.tables.read import Table

_CHUNK = 256


class Tokens(TypedDict):
    """The fields of `Prompts` that come from the tokenizer."""

    ids: Int[Tensor, " token"]
    lengths: Int[Tensor, " example"]
    answers: Int[Tensor, "example answer_token"]
    foils: Int[Tensor, "example foil_token"] | None
    spans: dict[str, Bool[Tensor, " token"]]
    unusable: dict[str, str]
    cut_back: Bool[Tensor, " example"]
    vocabulary: dict[int, str]
    pad_id: int


@dataclass(frozen=True)
class _Row:
    """A prompt, and the texts that may follow it directly: the members of its answer, and then those of its foil."""

    prompt: str
    endings: list[list[str]]

    @property
    def is_plain(self) -> bool:
        return bool(self.endings) and all(len(members) == 1 for members in self.endings)


@dataclass(frozen=True)
class _Encoded:
    ids: list[int]
    # The characters at which each of the prompt's tokens starts and ends.
    offsets: Int[np.ndarray, "pos 2"]
    # For the answer and then the foil, each member's tokens, with its text.
    endings: list[dict[Ids, str]]
    cut_back: bool = False


class Tokeniser:
    def __init__(
        self,
        model: Model,
        prepend_bos: bool | None,
        verbatim: bool,
        chat: bool,
        system: str | None,
        template_options: Mapping[str, Any] | None,
    ) -> None:
        self._n_ctx, self._verbatim = adapt(model).n_ctx, verbatim
        self._tokenizer = tokenizer = model.tokenizer
        if tokenizer is None or not tokenizer.is_fast:
            raise LensError("text prompts need a model with a fast tokenizer, which gives character offsets")
        if chat and not tokenizer.chat_template:
            raise LensError(f"{model.cfg.model_name} has no chat template; leave chat off")
        if not chat and (system is not None or template_options):
            raise LensError("a system prompt and template options are for chat prompts; pass chat=True (--chat)")
        self._chat = Chat(tokenizer, system, template_options or {}) if chat else None
        if prepend_bos is None:
            self._opening = [] if chat else list(opening_ids(model))
        else:
            self._opening = [tokenizer.bos_token_id] if prepend_bos else []
        added = tokenizer.added_tokens_decoder.values()
        self._sets = SetTokeniser(tokenizer)
        self._special = tuple(token.content for token in added if token.special or token.content.startswith("<"))

    def tokens(self, table: Table, column: str, ending_columns: list[str], prefix: str = "") -> Tokens:
        """The prompts in `column`. The other columns that describe them have `prefix` before their names."""
        texts = self._texts(table, column, prefix)
        joined = self._joined(table, ending_columns, texts)
        rows = []
        for number, row in enumerate(self._encoded(table, column, joined)):
            self._check(table, number, column, row)
            rows.append(row)

        spans, unusable = {}, {}
        for name, words_column in position_columns(table).items():
            try:
                spans[name] = mark_words(table, prefix, words_column, texts, [row.offsets for row in rows])
            except LensError as error:
                if not prefix and all(words.strip() for words in table.texts(words_column)):
                    raise
                unusable[name] = str(error)

        ids = [token for row in rows for token in row.ids]
        endings = {
            name: as_rows([list(row.endings[place]) for row in rows]) for place, name in enumerate(ending_columns)
        }
        used = set(ids)
        for tokens in endings.values():
            used.update(tokens[tokens >= 0].unique().tolist())
        return Tokens(
            ids=torch.tensor(ids),
            lengths=torch.tensor([len(row.ids) for row in rows]),
            answers=endings.get("answer", torch.zeros((len(rows), 0), dtype=torch.long)),
            foils=endings.get("foil"),
            spans=spans,
            unusable=unusable,
            cut_back=torch.tensor([row.cut_back for row in rows]),
            vocabulary=self._spellings(used),
            pad_id=self._tokenizer.pad_token_id or 0,
        )

    def _texts(self, table: Table, column: str, prefix: str) -> list[Text]:
        texts = []
        cells = zip(table.filled(column), side_texts(table, prefix, "reply_start"), strict=True)
        for row, (prompt, reply) in enumerate(cells):
            try:
                texts.append(self._chat.render(prompt, reply) if self._chat else self._plain_text(prompt, reply))
            except LensError as error:
                raise table.error(row, column if self._chat else "reply_start", str(error)) from None
        return texts

    def _plain_text(self, prompt: str, reply: str) -> Text:
        as_typed = self._verbatim or not reply
        full = prompt + reply if as_typed else "".join(join(prompt, reply, self._special))
        return Text(full, prompt, 0, reply, len(full) - len(reply))

    def _joined(self, table: Table, ending_columns: list[str], texts: list[Text]) -> list[_Row]:
        sets = {name: table.sets(name, spaces_count=self._verbatim) for name in ending_columns}
        rows = []
        for number, text in enumerate(texts):
            joins = []
            for name in ending_columns:
                try:
                    joins.append([self._join(text, member) for member in sets[name][number]])
                except LensError as error:
                    raise table.error(number, name, str(error)) from None
            rows.append(self._row(text, joins))
        return rows

    def _join(self, text: Text, ending: str) -> tuple[str, str]:
        if self._verbatim:
            return text.full, ending
        ending = ending.rstrip(" ")
        if self._chat and not text.reply.strip(" "):
            # The template alone says whether a reply starts with a space.
            prompt = text.full.rstrip(" ")
            return prompt, text.full[len(prompt) :] + ending.lstrip(" ")
        return join(text.full, ending, self._special)

    def _row(self, text: Text, joins: list[list[tuple[str, str]]]) -> _Row:
        """Joins differ in how many spaces they take from the prompt's end. The shortest prompt serves them all."""
        if not joins:
            # An answer would take these spaces, and reference prompts must end as the others do.
            return _Row(text.full if self._verbatim else text.full.rstrip(" "), [])
        prompt = min((before for members in joins for before, _ in members), key=len)
        endings = []
        for members in joins:
            texts = [before[len(prompt) :] + after for before, after in members]
            endings.append(list(dict.fromkeys(texts)))
        return _Row(prompt, endings)

    def _encoded(self, table: Table, column: str, rows: list[_Row]) -> Iterator[_Encoded]:
        """A chunk at a time, so that a bad row is refused before the rest are tokenised."""
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            plain = self._encode_plain([row for row in chunk if row.is_plain])
            for number, row in enumerate(chunk, start):
                try:
                    encoded = next(plain) if row.is_plain else self._encode_sets(row)
                except LensError as error:
                    raise table.error(number, column, str(error)) from None
                yield self._opened(encoded)

    def _encode_plain(self, rows: list[_Row]) -> Iterator[_Encoded]:
        """Tokenise each prompt with each ending. The prompt is the tokens that end inside it and that all share."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        texts = [row.prompt + ending for row in rows for [ending] in row.endings]
        encodings = self._tokenizer(texts, **options)
        all_ids, all_offsets = encodings["input_ids"], encodings["offset_mapping"]
        per_row = len(rows[0].endings)
        for number, row in enumerate(rows):
            first = number * per_row
            sequences = all_ids[first : first + per_row]
            offsets = np.array(all_offsets[first], int).reshape(-1, 2)
            count = int((offsets[:, 1] <= len(row.prompt)).sum())
            while sequences[0][:count] != sequences[-1][:count]:
                count -= 1
            kept_characters = offsets[count - 1, 1] if count else 0
            cut_back = bool(row.prompt[kept_characters:].strip(" "))
            endings = [{tuple(ids[count:]): text} for ids, [text] in zip(sequences, row.endings, strict=True)]
            yield _Encoded(sequences[0][:count], offsets[:count], endings, cut_back)

    def _encode_sets(self, row: _Row) -> _Encoded:
        """For a row with several answers or foils, or with none. Members with the same tokens count once."""
        continued = self._sets.continued(row.prompt, [text for members in row.endings for text in members])
        endings = [{continued.endings[text]: text for text in members} for members in row.endings]
        return _Encoded(continued.ids, continued.offsets, endings)

    def _opened(self, row: _Encoded) -> _Encoded:
        """With the tokenizer's opening tokens, unless the user typed them."""
        if row.ids[: len(self._opening)] == self._opening:
            return row
        no_characters = np.zeros((len(self._opening), 2), int)
        offsets = np.concatenate([no_characters, row.offsets])
        return _Encoded(self._opening + row.ids, offsets, row.endings, row.cut_back)

    def _check(self, table: Table, number: int, column: str, row: _Encoded) -> None:
        sizes = [len(ids) for members in row.endings for ids in members]
        length = len(row.ids) + max(sizes, default=1) - 1
        if length > self._n_ctx:
            problem = f"{length:,} tokens with its answer, and the model's context holds {self._n_ctx:,}"
            raise table.error(number, column, problem)
        if not row.ids or 0 in sizes:
            raise table.error(number, column, "it and its answer don't each have a token of their own")
        for name, members in zip(ENDINGS, row.endings, strict=False):
            try:
                check_counted_once(members)
            except LensError as error:
                raise table.error(number, name, str(error)) from None
        if len(row.endings) < len(ENDINGS):
            return
        answers, foils = row.endings
        if in_both := [text for ids, text in foils.items() if ids in answers]:
            among = f"{in_both[0]!r} is both an answer and a foil; leave it out of one"
            raise table.error(number, "foil", "it is the same as the answer" if len(sizes) == 2 else among)

    def _spellings(self, tokens: set[int]) -> dict[int, str]:
        """Each token's text. It is decoded after another, since SentencePiece drops the space that opens a text."""
        lead = self._tokenizer.encode("a", add_special_tokens=False)
        sequences = [lead, *([*lead, token] for token in tokens)]
        alone, *texts = self._tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
        # Pieces of a character all decode alike, so they are left to show as their numbers.
        whole = ((token, text) for token, text in zip(tokens, texts, strict=True) if "\ufffd" not in text)
        return {token: text.removeprefix(alone) for token, text in whole}
