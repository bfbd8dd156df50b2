"""Tokenised prompts with their answers and named positions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from pandas.api.types import is_list_like
from torch import Tensor

from lnf_lens import limits
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.tokenise import NO_TOKEN, Tokeniser
from lnf_lens.report.display import TokenRow, TokenView, captioned
from lnf_lens.tables.read import Table, read_table


class FromEnd(NamedTuple):
    """The token so many from each prompt's end, which a short prompt lacks. There it marks the first token."""

    tokens: int


Position = str | int | FromEnd
REQUIRED = ("prompt", "answer")
_READ = re.compile(r"answer|foil|counterfactual|(counterfactual_)?(prompt|reply_start|source|source_start|position_.+)")
# What `to_frame(tokens=True)` adds. It describes one model's tokens, so it is dropped on reading.
_SCORED = re.compile(r"scored_(counterfactual_)?(prompt|answer|foil)")
_PIECE = re.compile(r"(.+)\[(0|-1)\]")


class FiniteFunction(Protocol):
    """A function given by all of its binary inputs and their outputs."""

    @property
    def inputs(self) -> np.ndarray: ...

    @property
    def table(self) -> np.ndarray: ...


@dataclass(frozen=True, eq=False, repr=False)
class Prompts:
    """Build these with `from_frame`, `from_file` or `from_function`.

    Give a model `tokens` and `mask`, which are padded on the left. `locate` and `words` line up with them.

    The engine pads on the right instead, so that a column is a token's own index in its prompt. `marks` and the
    fields named `right_padded_…` are in its layout, and don't line up with `tokens`.
    """

    right_padded_ids: Int[Tensor, "example pos"]
    lengths: Int[Tensor, " example"]
    answers: Int[Tensor, "example answer_token"]
    foils: Int[Tensor, "example foil_token"] | None = None
    right_padded_spans: dict[str, Bool[Tensor, "example pos"]] = field(default_factory=dict)
    # Why a named position can't be used. It is an error only for those who ask for that position.
    unusable: dict[str, str] = field(default_factory=dict)
    counterfactual: "Prompts | None" = None
    texts: pd.DataFrame | None = None
    columns: pd.DataFrame | None = None
    vocabulary: dict[int, str] = field(default_factory=dict)
    pad_id: int = 0
    # True where these are all the prompts there are, so that means are exact.
    population: bool = False
    # True where a token straddles the prompt's end, so that the last of the prompt is scored with the answer.
    cut_back: Bool[Tensor, " example"] | None = None

    @classmethod
    def from_frame(
        cls,
        model: Model,
        frame: pd.DataFrame | Table,
        *,
        prepend_bos: bool | None = None,
        chat: bool = False,
        verbatim: bool = False,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> "Prompts":
        """From a table with the columns `prompt` and `answer`, and others as in `docs/formats.md`.

        An answer that is the next word gets a space before it, and punctuation gets none. Where either is plausible
        the row is refused: start the answer with a space, or pass `verbatim=True` to join every row exactly as typed.
        `prepend_bos` defaults to the habit of the model's own tokenizer. `chat` makes each prompt a user's turn,
        after the `system` prompt if there is one. `template_options` are the chat template's own variables.

        >>> frame = pd.DataFrame({"prompt": ["The capital of France is"], "answer": ["Paris"]})
        >>> Prompts.from_frame(model, frame, chat=True, system="Be brief.").show()
        """
        table = frame if isinstance(frame, Table) else Table.of_frame(frame, REQUIRED)
        check_range(f"the count of rows in {table.origin}", len(table.frame), 1, limits.EXAMPLES)
        tokeniser = Tokeniser(model, prepend_bos, verbatim, chat, system, template_options)
        tokens = tokeniser.tokens(table, "prompt")
        counterfactual = None
        if table.uses("counterfactual"):
            counterfactual = cls(**tokeniser.tokens(table, "counterfactual", "counterfactual_"))
        texts = table.frame[[name for name in table.frame if not _SCORED.fullmatch(name)]].reset_index(drop=True)
        return cls(**tokens, counterfactual=counterfactual, texts=texts, columns=_carried(table))

    @classmethod
    def from_file(cls, model: Model, path: str | Path, **options: Any) -> "Prompts":
        """From a CSV, TSV, JSON Lines, JSON or xlsx file, with the options of `from_frame`."""
        return cls.from_frame(model, read_table(path, REQUIRED), **options)

    @classmethod
    def from_function(
        cls, function: FiniteFunction, flip: str | Sequence[str] = "x1", source: str | Sequence[str] = "x1"
    ) -> "Prompts":
        """The whole cube, with positions x1 … xn and `query`. The counterfactual of an input negates `flip`."""
        x = torch.from_numpy(function.inputs).long()
        ids = torch.nn.functional.pad(x, (0, 1), value=2)
        names = [*(f"x{bit + 1}" for bit in range(x.shape[1])), "query"]

        def marked(what: str, chosen: str | Sequence[str], allowed: list[str]) -> Bool[Tensor, "example pos"]:
            chosen = [chosen] if isinstance(chosen, str) else chosen
            for name in chosen:
                check_choice(what, name, allowed)
            return torch.tensor([name in chosen for name in names]).expand_as(ids)

        answers = torch.tensor(function.table).long()[:, None]
        prompts = cls(
            right_padded_ids=ids,
            lengths=torch.full((len(ids),), len(names)),
            answers=answers,
            foils=1 - answers,
            right_padded_spans={name: marked("position", name, names) for name in names}
            | {"source": marked("source", source, names)},
            vocabulary={0: "0", 1: "1", 2: "="},
            population=True,
        )
        return replace(
            prompts, counterfactual=replace(prompts, right_padded_ids=ids ^ marked("bit to flip", flip, names[:-1]))
        )

    def __len__(self) -> int:
        return len(self.right_padded_ids)

    @property
    def padding(self) -> Int[Tensor, " example"]:
        # At least two columns, so that a hook can tell the prompt from one generated token.
        return max(self.right_padded_ids.shape[1], 2) - self.lengths

    @cached_property
    def _own_index(self) -> Int[Tensor, "example column"]:
        return torch.arange(max(self.right_padded_ids.shape[1], 2)) - self.padding[:, None]

    @cached_property
    def tokens(self) -> Int[Tensor, "example column"]:
        return self.right_padded_ids.gather(1, self._own_index.clamp(min=0)).masked_fill(
            self._own_index < 0, self.pad_id
        )

    @cached_property
    def mask(self) -> Int[Tensor, "example column"]:
        return (self._own_index >= 0).long()

    @property
    def positions(self) -> list[str]:
        return ["last", "all", *self.right_padded_spans]

    def locate(self, position: Position) -> Bool[Tensor, "example column"]:
        """Where a position lies in `tokens`: a name, `name[0]` or `name[-1]` for one end of a span, or a token's index.

        >>> _, cache = model.run_with_cache(prompts.tokens, attention_mask=prompts.mask)
        >>> at_source = cache["blocks.0.hook_resid_post"][prompts.locate("source[-1]")]  # a row an example
        """
        return self.marks(position).gather(1, self._own_index.clamp(min=0)) & (self._own_index >= 0)

    @cached_property
    def _marked(self) -> dict[Position, Bool[Tensor, "example pos"]]:
        return {}

    def marks(self, position: Position) -> Bool[Tensor, "example pos"]:
        """Internal: `locate` in the engine's layout, lined up with `right_padded_ids`."""
        if position not in self._marked:
            self._marked[position] = self._mark(position)
        return self._marked[position]

    def _mark(self, position: Position) -> Bool[Tensor, "example pos"]:
        index, lengths = torch.arange(self.right_padded_ids.shape[1]), self.lengths[:, None]
        if isinstance(position, FromEnd):
            return index == (lengths - position.tokens).clamp(min=0)
        if not isinstance(position, str):
            shortest = int(lengths.min())
            check_range("a token index that every prompt has", position, -shortest, shortest - 1)
            return index == position % lengths
        if piece := _PIECE.fullmatch(position):
            span = self.marks(piece[1])
            return span & (span.cumsum(1) == (1 if piece[2] == "0" else span.sum(1, keepdim=True)))
        if position in self.unusable:
            raise LensError(self.unusable[position])
        if position == "source" and position not in self.right_padded_spans:
            raise LensError("these prompts have no source; add a column 'source' with the words to read from")
        check_choice("position", position, self.positions)
        return {"last": index == lengths - 1, "all": index < lengths, **self.right_padded_spans}[position]

    def has(self, position: Position) -> Bool[Tensor, " example"]:
        """Which prompts are long enough to have a token at this position."""
        return self.lengths >= (position.tokens if isinstance(position, FromEnd) else 1)

    def paired(self) -> "Prompts":
        """The counterfactual prompts, with this table's answers."""
        if self.counterfactual is None:
            raise LensError("patching needs a second prompt for each example; add a column 'counterfactual'")
        return self.counterfactual

    def swapped(self) -> "Prompts":
        """These prompts and their counterfactuals in each other's place, with the answers unchanged."""
        return replace(self.paired(), counterfactual=replace(self, counterfactual=None), columns=self.columns)

    def take(self, rows: Sequence[int] | np.ndarray | Tensor | pd.Series) -> "Prompts":
        """Some of the examples, by number or by a Boolean mask with an entry for each example."""
        chosen = _row_numbers(rows, len(self))
        index = torch.from_numpy(chosen)
        width = int(self.lengths[index].max())
        return replace(
            self,
            right_padded_ids=self.right_padded_ids[index, :width],
            lengths=self.lengths[index],
            cut_back=None if self.cut_back is None else self.cut_back[index],
            answers=_trimmed(self.answers[index]),
            foils=None if self.foils is None else _trimmed(self.foils[index]),
            right_padded_spans={name: span[index, :width] for name, span in self.right_padded_spans.items()},
            counterfactual=None if self.counterfactual is None else self.counterfactual.take(chosen),
            texts=None if self.texts is None else self.texts.iloc[chosen].reset_index(drop=True),
            columns=None if self.columns is None else self.columns.iloc[chosen].reset_index(drop=True),
        )

    def _spelt(self, tokens: Int[Tensor, " token"]) -> list[str]:
        return [self.vocabulary.get(token, f"<{token}>") for token in tokens.tolist() if token != NO_TOKEN]

    def words(self, example: int) -> list[str]:
        """One row of `tokens` as text, with "" for each column of padding."""
        words = self.own_words(example)
        return [""] * int(self.padding[example]) + words

    def own_words(self, example: int) -> list[str]:
        """`words` without the padding, so that the token at the position 3 is item 3."""
        check_range("example", example, 0, len(self) - 1)
        return self._spelt(self.right_padded_ids[example, : self.lengths[example]])

    def _endings(self, example: int) -> dict[str, list[str]]:
        endings = {"answer": self.answers, "foil": self.foils}
        return {name: self._spelt(tokens[example]) for name, tokens in endings.items() if tokens is not None}

    def show(self, examples: int | Sequence[int] = 5) -> TokenView:
        """The tokens of the first few examples, or of those listed: the prompt with its positions, answer and foil."""
        rows = range(min(examples, len(self))) if isinstance(examples, int) else examples
        names = [*self.right_padded_spans, "last"]
        shown = {}
        for row in rows:
            words = self.own_words(row)
            positions = [[name for name in names if self.marks(name)[row, index]] for index in range(len(words))]
            shown[row] = TokenRow(words, positions, int(self.padding[row]), self._endings(row))
        return TokenView(shown)

    def to_frame(self, tokens: bool = False) -> pd.DataFrame:
        """A row per example: the table that these prompts came from.

        `tokens=True` adds the tokens that are scored, as lists in `scored_prompt`, `scored_answer` and so on.
        """
        if self.texts is not None:
            frame = self.texts.copy()
        else:
            prompts = ["".join(self._spelt(row)) for row in self.right_padded_ids]
            frame = pd.DataFrame({"prompt": prompts, "answer": self.answers[:, 0].numpy()})
        if tokens:
            frame = frame.join(self._scored().add_prefix("scored_"))
        if tokens and self.counterfactual is not None:
            frame = frame.join(self.counterfactual._scored().add_prefix("scored_counterfactual_"))
        return frame

    def _scored(self) -> pd.DataFrame:
        return pd.DataFrame([{"prompt": self.own_words(row), **self._endings(row)} for row in range(len(self))])

    def fingerprint(self) -> str:
        tensors = [self.right_padded_ids, self.lengths, self.answers, self.foils, *self.right_padded_spans.values()]
        return digest(
            *(tensor.numpy() for tensor in tensors if tensor is not None),
            list(self.right_padded_spans),
            self.counterfactual and self.counterfactual.fingerprint(),
            None if self.columns is None else self.columns.to_dict("list"),
        )

    def __repr__(self) -> str:
        lengths = f"{int(self.lengths.min())} to {int(self.lengths.max())} tokens"
        return f"{len(self):,} prompts of {lengths}, with positions {', '.join(self.positions)}"

    def _repr_html_(self) -> str:
        return captioned(repr(self), self.take(range(min(len(self), 10))).to_frame())


def _carried(table: Table) -> pd.DataFrame:
    """The columns that only label the results. A list is a label like any other there, so it becomes text."""
    names = [name for name in table.frame if not _READ.fullmatch(name) and not _SCORED.fullmatch(name)]
    carried = table.frame[names].reset_index(drop=True)
    for name in names:
        if any(map(is_list_like, carried[name])):
            carried[name] = carried[name].map(str, na_action="ignore")
    if "group" in carried:
        empty = carried["group"].isna() | (carried["group"].astype(str).str.strip() == "")
        if empty.any():
            raise table.error(int(empty.argmax()), "group", "the cell is empty")
    return carried


def _row_numbers(rows: Sequence[int] | np.ndarray | Tensor | pd.Series, count: int) -> Int[np.ndarray, " chosen"]:
    chosen = np.array(rows.cpu().numpy() if isinstance(rows, Tensor) else rows)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "biu"):
        raise LensError("choose examples with a flat list of whole numbers, or of True and False, as in take([0, 2])")
    if chosen.dtype == bool:
        if len(chosen) != count:
            raise LensError(f"the mask has {len(chosen):,} entries, and there are {count:,} prompts")
        chosen = np.flatnonzero(chosen)
    if not len(chosen):
        raise LensError("no example was chosen")
    for extreme in (chosen.min(), chosen.max()):
        check_range("an example's number", extreme, -count, count - 1)
    return chosen.astype(np.int64)


def _trimmed(tokens: Int[Tensor, "example token"]) -> Int[Tensor, "example token"]:
    return tokens[:, : int((tokens != NO_TOKEN).sum(1).max())]
