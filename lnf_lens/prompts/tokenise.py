"""From a table of text to tokens. A prompt is tokenised together with its answer, as the model would meet them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Model, adapt
from lnf_lens.models.load import opening_ids
from lnf_lens.prompts.chat import Chat
from lnf_lens.prompts.endings import as_rows
from lnf_lens.prompts.joining import join
from lnf_lens.prompts.named_words import Text, mark_words, position_columns, side_texts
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
class _Joined:
    """A prompt followed by its answer or its foil."""

    prompt: str
    ending: str


@dataclass(frozen=True)
class _Encoded:
    ids: list[int]
    # The characters at which each of the prompt's tokens starts and ends.
    offsets: Int[np.ndarray, "pos 2"]
    # The answer's tokens, and then the foil's.
    endings: list[list[int]]
    cut_back: bool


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
        self._special = tuple(token.content for token in added if token.special or token.content.startswith("<"))

    def tokens(self, table: Table, column: str, prefix: str = "") -> Tokens:
        """The prompts in `column`. The other columns that describe them have `prefix` before their names."""
        texts = self._texts(table, column, prefix)
        ending_columns = ["answer", "foil"] if table.uses("foil") else ["answer"]
        joined = [self._joined(table, name, texts) for name in ending_columns]
        rows: list[_Encoded] = []
        for start in range(0, len(texts), _CHUNK):
            for row in self._encode([pairs[start : start + _CHUNK] for pairs in joined]):
                self._check(table, len(rows), column, row)
                rows.append(row)

        spans, unusable = {}, {}
        for name, words_column in position_columns(table).items():
            try:
                spans[name] = mark_words(table, prefix, words_column, texts, [row.offsets for row in rows])
            except LensError as error:
                if not prefix and all(words.strip() for words in table.texts(words_column)):
                    raise
                unusable[name] = str(error)
        pad_id = self._tokenizer.pad_token_id or 0
        used = {token for row in rows for part in (row.ids, *row.endings) for token in part}
        return Tokens(
            ids=torch.tensor([token for row in rows for token in row.ids]),
            lengths=torch.tensor([len(row.ids) for row in rows]),
            answers=as_rows([[row.endings[0]] for row in rows]),
            foils=as_rows([[row.endings[1]] for row in rows]) if "foil" in ending_columns else None,
            spans=spans,
            unusable=unusable,
            cut_back=torch.tensor([row.cut_back for row in rows]),
            vocabulary=self._spellings(used),
            pad_id=pad_id,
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

    def _joined(self, table: Table, column: str, texts: list[Text]) -> list[_Joined]:
        joined = []
        for row, ending in enumerate(table.filled(column, spaces_count=self._verbatim)):
            try:
                joined.append(self._join(texts[row], ending))
            except LensError as error:
                raise table.error(row, column, str(error)) from None
        return joined

    def _join(self, text: Text, ending: str) -> _Joined:
        if self._verbatim:
            return _Joined(text.full, ending)
        ending = ending.rstrip(" ")
        if self._chat and not text.reply.strip(" "):
            # The template alone says whether a reply starts with a space.
            prompt = text.full.rstrip(" ")
            return _Joined(prompt, text.full[len(prompt) :] + ending.lstrip(" "))
        return _Joined(*join(text.full, ending, self._special))

    def _encode(self, columns: list[list[_Joined]]) -> list[_Encoded]:
        """Tokenise each prompt with each ending. The prompt is the tokens that end inside it and that all share."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encodings = [self._tokenizer([pair.prompt + pair.ending for pair in pairs], **options) for pairs in columns]
        rows = []
        for row, pairs in enumerate(zip(*columns, strict=True)):
            prompt = min((pair.prompt for pair in pairs), key=len)
            sequences = [encoding["input_ids"][row] for encoding in encodings]
            offsets = np.array(encodings[0]["offset_mapping"][row]).reshape(-1, 2)
            count = int((offsets[:, 1] <= len(prompt)).sum())
            while sequences[0][:count] != sequences[-1][:count]:
                count -= 1
            kept_characters = offsets[count - 1, 1] if count else 0
            opening = [] if sequences[0][: len(self._opening)] == self._opening else self._opening
            rows.append(
                _Encoded(
                    ids=opening + sequences[0][:count],
                    offsets=np.concatenate([np.zeros((len(opening), 2), int), offsets[:count]]),
                    endings=[ids[count:] for ids in sequences],
                    cut_back=bool(prompt[kept_characters:].strip(" ")),
                )
            )
        return rows

    def _check(self, table: Table, number: int, column: str, row: _Encoded) -> None:
        length = len(row.ids) + max(map(len, row.endings)) - 1
        if length > self._n_ctx:
            problem = f"{length:,} tokens with its answer, and the model's context holds {self._n_ctx:,}"
            raise table.error(number, column, problem)
        if not row.ids or not all(row.endings):
            raise table.error(number, column, "it and its answer don't each have a token of their own")
        if row.endings[1:] == row.endings[:1]:
            raise table.error(number, "foil", "it is the same as the answer")

    def _spellings(self, tokens: set[int]) -> dict[int, str]:
        """Each token's text. It is decoded after another, since SentencePiece drops the space that opens a text."""
        lead = self._tokenizer.encode("a", add_special_tokens=False)
        sequences = [lead, *([*lead, token] for token in tokens)]
        alone, *texts = self._tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
        # Pieces of a character all decode alike, so they are left to show as their numbers.
        whole = ((token, text) for token, text in zip(tokens, texts, strict=True) if "\ufffd" not in text)
        return {token: text.removeprefix(alone) for token, text in whole}
