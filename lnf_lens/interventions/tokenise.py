"""From a table of text to `Prompts`: joint tokenisation, special tokens, chat templates and named words."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens import limits
from lnf_lens.errors import LensError, check_range
from lnf_lens.interventions.prompts import NO_TOKEN, Prompts
from lnf_lens.models.adapter import Model, adapt
from lnf_lens.models.load import opening_ids
from lnf_lens.tables.read import Table

REQUIRED = ("prompt", "answer")
_OURS = re.compile(r"answer|foil|counterfactual|(counterfactual_)?(prompt|reply_start|source|source_start|position_.+)")
_CHUNK = 256


@dataclass(frozen=True)
class _Text:
    """One prompt as the model gets it. `parts` places what the user typed: (its offset in `full`, the text)."""

    full: str
    parts: list[tuple[int, str]]


@dataclass(frozen=True)
class _Encoded:
    ids: list[int]
    # Each prompt token's first and last character.
    offsets: np.ndarray
    continuations: list[list[int]]


class Tokeniser:
    def __init__(self, model: Model, prepend_bos: bool | None, chat: bool, verbatim: bool) -> None:
        self._n_ctx, self._chat, self._verbatim = adapt(model).n_ctx, chat, verbatim
        self._tokenizer = tokenizer = model.tokenizer
        if tokenizer is None or not tokenizer.is_fast:
            raise LensError("text prompts need a model with a fast tokenizer, which gives character offsets")
        if chat and not tokenizer.chat_template:
            raise LensError(f"{model.cfg.model_name} has no chat template; leave chat off")
        if prepend_bos is None:
            self._opening = [] if chat else list(opening_ids(model))
        else:
            self._opening = [tokenizer.bos_token_id] if prepend_bos else []

    def prompts(self, table: Table) -> Prompts:
        check_range(f"the count of rows in {table.origin}", len(table.frame), 1, limits.EXAMPLES)
        prompts = self._side(table, "prompt", "")
        carried = table.frame[[name for name in table.frame.columns if not _OURS.fullmatch(name)]]
        if "group" in carried:
            _filled(table, "group")
        counterfactual = None
        if _used(table, "counterfactual"):
            counterfactual = self._side(table, "counterfactual", "counterfactual_")
        return replace(
            prompts,
            counterfactual=counterfactual,
            texts=table.frame.reset_index(drop=True),
            columns=carried.reset_index(drop=True),
        )

    def _side(self, table: Table, column: str, prefix: str) -> Prompts:
        replies = [own or shared for own, shared in _with_fallback(table, prefix, "reply_start")]
        texts = [self._render(*pair) for pair in zip(_filled(table, column), replies, strict=True)]
        endings = [_filled(table, name) for name in ("answer", "foil") if name == "answer" or _used(table, name)]
        rows: list[_Encoded] = []
        for start in range(0, len(texts), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            for row in self._encode(texts[chunk], [ending[chunk] for ending in endings]):
                self._check(table, len(rows), column, row)
                rows.append(row)

        pad_id = self._tokenizer.pad_token_id or 0
        ids = _padded([row.ids for row in rows], pad_id)
        answers, *foils = (_padded([row.continuations[k] for row in rows], NO_TOKEN) for k in range(len(endings)))
        spans, unusable = {}, {}
        for name, words_column in _position_columns(table).items():
            try:
                spans[name] = _span(table, prefix, words_column, texts, rows, ids.shape[1])
            except LensError as error:
                if not prefix and all(words.strip() for words in table.texts(words_column)):
                    raise
                unusable[name] = str(error)
        used = ids.unique().tolist()
        return Prompts(
            right_padded_ids=ids,
            lengths=torch.tensor([len(row.ids) for row in rows]),
            answers=answers,
            foils=foils[0] if foils else None,
            right_padded_spans=spans,
            unusable=unusable,
            vocabulary=dict(zip(used, self._tokenizer.batch_decode([[token] for token in used]), strict=True)),
            pad_id=pad_id,
        )

    def _render(self, prompt: str, reply: str) -> _Text:
        full, start = prompt, 0
        if self._chat:
            turn = [{"role": "user", "content": prompt}]
            full = self._tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            # A template may trim the turn, so find it by where a stand-in for it lands.
            marked = self._tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
            start = full.index(prompt.strip(), marked.index("\0")) - (len(prompt) - len(prompt.lstrip()))
        parts = [(start, prompt), (len(full), reply)]
        return _Text(full + reply if self._verbatim else (full + reply).rstrip(" "), parts)

    def _join(self, prompt: str, ending: str) -> str:
        if self._verbatim:
            return prompt + ending
        return prompt + ("" if prompt[-1].isspace() else " ") + ending.strip()

    def _encode(self, texts: list[_Text], endings: list[list[str]]) -> list[_Encoded]:
        """Tokenise each prompt with each ending. The prompt is the tokens that end inside it and that all share."""
        encodings = [
            self._tokenizer(
                [self._join(text.full, ending) for text, ending in zip(texts, column, strict=True)],
                add_special_tokens=False,
                return_offsets_mapping=True,
                verbose=False,
            )
            for column in endings
        ]
        rows = []
        for row, text in enumerate(texts):
            joined = [encoding["input_ids"][row] for encoding in encodings]
            offsets = np.array(encodings[0]["offset_mapping"][row]).reshape(-1, 2)
            count = int((offsets[:, 1] <= len(text.full)).sum())
            while joined[0][:count] != joined[-1][:count]:
                count -= 1
            opening = [] if joined[0][: len(self._opening)] == self._opening else self._opening
            offsets = np.concatenate([np.zeros((len(opening), 2), int), offsets[:count]])
            rows.append(_Encoded(opening + joined[0][:count], offsets, [ids[count:] for ids in joined]))
        return rows

    def _check(self, table: Table, number: int, column: str, row: _Encoded) -> None:
        length = len(row.ids) + max(map(len, row.continuations)) - 1
        if length > self._n_ctx:
            problem = f"{length:,} tokens with its answer, and the model's context holds {self._n_ctx:,}"
            raise table.error(number, column, problem)
        if not row.ids or not all(row.continuations):
            raise table.error(number, column, "it and its answer don't each have a token of their own")
        if row.continuations[1:] == row.continuations[:1]:
            raise table.error(number, "foil", "it is the same as the answer")


def _used(table: Table, column: str) -> bool:
    return any(cell.strip() for cell in table.texts(column))


def _filled(table: Table, column: str) -> list[str]:
    cells = table.texts(column)
    for row, cell in enumerate(cells):
        if not cell.strip(" "):
            raise table.error(row, column, "the cell is empty")
    return cells


def _with_fallback(table: Table, prefix: str, column: str) -> list[tuple[str, str]]:
    return list(zip(table.texts(prefix + column), table.texts(column), strict=True))


def _position_columns(table: Table) -> dict[str, str]:
    names = list(table.frame.columns)
    columns = {
        name.removeprefix("position_"): name
        for name in names
        if (name == "source" or name.startswith("position_"))
        and not (name.endswith("_start") and name.removesuffix("_start") in names)
        and _used(table, name)
    }
    for reserved in {"last", "all", "each"} & columns.keys():
        raise LensError(f"{table.origin}: the position {reserved!r} is built in; rename column {columns[reserved]!r}")
    return columns


def _span(
    table: Table, prefix: str, column: str, texts: list[_Text], rows: list[_Encoded], width: int
) -> Bool[Tensor, "example pos"]:
    span = np.zeros((len(rows), width), bool)
    cells = zip(_with_fallback(table, prefix, column), table.texts(f"{prefix}{column}_start"), strict=True)
    for number, ((own, shared), start) in enumerate(cells):
        try:
            first, last = _characters(texts[number], own or shared, start.strip(), f"{prefix}{column}_start")
        except LensError as error:
            raise table.error(number, prefix + column, str(error)) from None
        offsets = rows[number].offsets
        span[number, : len(offsets)] = (offsets[:, 0] < last) & (offsets[:, 1] > first)
        if not span[number].any():
            raise table.error(number, prefix + column, "these words have no token in the prompt")
    return torch.from_numpy(span)


def _characters(text: _Text, typed: str, start: str, start_column: str) -> tuple[int, int]:
    """Where the words lie in the full text. `start` counts through the prompt and then the reply's start."""
    words = typed.strip()
    if not words:
        raise LensError("the cell is empty")
    (prompt_at, prompt), (reply_at, reply) = text.parts
    if start:
        at = int(start) + typed.index(words) if start.isdecimal() else -1
        if at < 0 or not (prompt + reply).startswith(words, at):
            raise LensError(f"{words!r} is not at character {start} of the prompt, as {start_column!r} says")
        found = [at]
    else:
        found = _occurrences(words, prompt) + [len(prompt) + at for at in _occurrences(words, reply)]
    if not found:
        raise LensError(f"the words {words!r} are not in the prompt")
    if len(found) > 1:
        raise LensError(f"{words!r} occurs at characters {found[:8]}; say which in a column {start_column!r}")
    first = prompt_at + found[0] if found[0] < len(prompt) else reply_at + found[0] - len(prompt)
    return first, first + len(words)


def _occurrences(words: str, text: str) -> list[int]:
    """Whole words only, except in scripts that are written without spaces."""
    letter = r"[^\W_\u0e00-\u0eff\u3040-\u9fff]"
    before = f"(?<!{letter})" if re.match(letter, words[0]) else ""
    after = f"(?!{letter})" if re.match(letter, words[-1]) else ""
    return [match.start() for match in re.finditer(f"{before}(?={re.escape(words)}{after})", text)]


def _padded(rows: list[Any], value: int) -> Int[Tensor, "example pos"]:
    table = np.full((len(rows), max(map(len, rows))), value)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)
