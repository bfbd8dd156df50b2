"""Tokenised prompts with their answers and named positions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.models.adapter import Model
from lnf_lens.report.display import TokenView, captioned
from lnf_lens.tables.read import Table, read_table

Position = str | int
NO_TOKEN = -1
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

    @classmethod
    def from_frame(
        cls,
        model: Model,
        frame: pd.DataFrame | Table,
        *,
        prepend_bos: bool | None = None,
        chat: bool = False,
        verbatim: bool = False,
    ) -> "Prompts":
        """From a table with the columns `prompt` and `answer`, and others as in `docs/formats.md`.

        `prepend_bos` defaults to the habit of the model's own tokenizer. `chat` makes each prompt a user's turn.
        `verbatim` joins prompt and answer exactly as typed, where by default the answer is the next word.
        """
        from lnf_lens.interventions.tokenise import REQUIRED, Tokeniser

        table = frame if isinstance(frame, Table) else Table.of_frame(frame, REQUIRED)
        return Tokeniser(model, prepend_bos, chat, verbatim).prompts(table)

    @classmethod
    def from_file(cls, model: Model, path: str | Path, **options: Any) -> "Prompts":
        """From a CSV, TSV, JSON Lines, JSON or xlsx file, with the options of `from_frame`."""
        from lnf_lens.interventions.tokenise import REQUIRED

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

    def paired(self) -> "Prompts":
        """The counterfactual prompts, with this table's answers."""
        if self.counterfactual is None:
            raise LensError("patching needs a second prompt for each example; add a column 'counterfactual'")
        return self.counterfactual

    def swapped(self) -> "Prompts":
        """These prompts and their counterfactuals in each other's place, with the answers unchanged."""
        return replace(self.paired(), counterfactual=replace(self, counterfactual=None), columns=self.columns)

    def take(self, rows: Sequence[int] | np.ndarray | Tensor | pd.Series) -> "Prompts":
        """Some of the examples, by number or by a Boolean mask."""
        chosen = np.array(rows.numpy() if isinstance(rows, Tensor) else rows)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        if not len(chosen):
            raise LensError("no example was chosen")
        index = torch.from_numpy(chosen)
        width = int(self.lengths[index].max())
        return replace(
            self,
            right_padded_ids=self.right_padded_ids[index, :width],
            lengths=self.lengths[index],
            answers=_trimmed(self.answers[index]),
            foils=None if self.foils is None else _trimmed(self.foils[index]),
            right_padded_spans={name: span[index, :width] for name, span in self.right_padded_spans.items()},
            counterfactual=None if self.counterfactual is None else self.counterfactual.take(chosen),
            texts=None if self.texts is None else self.texts.iloc[chosen].reset_index(drop=True),
            columns=None if self.columns is None else self.columns.iloc[chosen].reset_index(drop=True),
        )

    def words(self, example: int) -> list[str]:
        """One row of `tokens` as text, with "" for each column of padding."""
        check_range("example", example, 0, len(self) - 1)
        ids = self.right_padded_ids[example, : self.lengths[example]].tolist()
        padding = [""] * int(self.padding[example])
        return padding + [self.vocabulary.get(token, f"<{token}>") for token in ids]

    def own_words(self, example: int) -> list[str]:
        """`words` without the padding, so that the token at the position 3 is item 3."""
        return self.words(example)[int(self.padding[example]) :]

    def show(self, examples: int | Sequence[int] = 5) -> TokenView:
        """The tokens of the first few examples, or of those listed, with the named positions marked."""
        rows = range(min(examples, len(self))) if isinstance(examples, int) else examples
        names = [*self.right_padded_spans, "last"]
        return TokenView(
            {
                row: [
                    (word, [name for name in names if self.marks(name)[row, index]])
                    for index, word in enumerate(self.own_words(row))
                ]
                for row in rows
            }
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per example: the table that these prompts came from."""
        if self.texts is not None:
            return self.texts.copy()
        prompts = [
            "".join(self.vocabulary.get(token, f"<{token}>") for token in row) for row in self.right_padded_ids.tolist()
        ]
        return pd.DataFrame({"prompt": prompts, "answer": self.answers[:, 0].numpy()})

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


def _trimmed(tokens: Int[Tensor, "example token"]) -> Int[Tensor, "example token"]:
    return tokens[:, : int((tokens != NO_TOKEN).sum(1).max())]
