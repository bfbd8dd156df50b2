"""Tokenised prompts with their answers and named positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens import limits
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_range
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.choosing import Rows, row_numbers
from lnf_lens.prompts.columns import as_given, carried, prompt_table, without_counterfactual
from lnf_lens.prompts.cube import VOCABULARY, Cube, FiniteFunction
from lnf_lens.prompts.endings import members, trimmed
from lnf_lens.prompts.noise import Noise
from lnf_lens.prompts.positions import BUILT_IN, FromEnd, Marker, Position, check_position
from lnf_lens.prompts.ragged import Ragged
from lnf_lens.prompts.spelling import Spelt, spell, text_table, token_table
from lnf_lens.prompts.tokenise import Tokeniser
from lnf_lens.report.display import TokenRow, TokenView, captioned
from lnf_lens.tables.read import Table


@dataclass(frozen=True, eq=False, repr=False)
class Prompts:
    """Tokenised prompts, with their answers, named positions and counterfactuals.

    Build them with `from_frame`, `from_file` or `from_function`. Give a model `tokens` and `mask`, which are padded on
    the left. `locate` and `words` line up with them.

    >>> prompts = Prompts.from_file(model, "examples/tense_prompts.csv")
    >>> logits = model(prompts.tokens, attention_mask=prompts.mask)[:, -1]

    The engine pads each batch on the right instead, so that a column is a token's own index in its prompt.
    `right_padded_ids` and `marks` are in its layout, and don't line up with `tokens`.
    """

    # Every prompt's tokens, end to end (see ragged.py).
    ids: Int[Tensor, " token"]
    lengths: Int[Tensor, " example"]
    # A row holds one ending or a set of them (see endings.py). Prompts without answers have no columns here.
    answers: Int[Tensor, "example answer_token"]
    foils: Int[Tensor, "example foil_token"] | None = None
    # Each named position, as a mask over `ids`. Where all the prompts share one mask, it may stand only once.
    spans: dict[str, Bool[Tensor, " _token"]] = field(default_factory=dict)
    # Why a named position can't be used. It is an error only for those who ask for that position.
    unusable: dict[str, str] = field(default_factory=dict)
    counterfactual: "Prompts | None" = None
    noise: Noise | None = None
    texts: pd.DataFrame | None = None
    columns: pd.DataFrame | None = None
    vocabulary: dict[int, str] = field(default_factory=dict)
    pad_id: int = 0
    # True where these are all the prompts there are, so that means are exact.
    population: bool = False
    # True where a token straddles the prompt's end, so that the last of the prompt is scored with the answer.
    cut_back: Bool[Tensor, " example"] | None = None
    # Where they came from, in words for a report.
    origin: str = "token ids"

    # Building

    @classmethod
    def from_frame(
        cls,
        model: Model,
        frame: pd.DataFrame | Table,
        *,
        columns: Mapping[str, str] | None = None,
        answers: bool = True,
        prepend_bos: bool | None = None,
        chat: bool = False,
        verbatim: bool = False,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> "Prompts":
        """From a table with the columns `prompt` and `answer`, and others as in `docs/formats.md`.

        A list in `answer` or `foil` is a set, whose probability is the sum of its members'. `columns` says which of
        your columns are ours, as in `{"prompt": "text"}`. `answers=False` reads no answers or foils, for prompts that
        only serve as a reference.

        An answer that is the next word gets a space before it, and punctuation gets none. Where either is plausible
        the row is refused: start the answer with a space, or pass `verbatim=True` to join every row exactly as typed.
        `prepend_bos` defaults to the habit of the model's own tokenizer. `chat` makes each prompt a user's turn,
        after the `system` prompt if there is one. `template_options` are the chat template's own variables.

        >>> frame = pd.DataFrame({"prompt": ["The capital of France is"], "answer": ["Paris"]})
        >>> Prompts.from_frame(model, frame, chat=True, system="Be brief.").show()
        >>> Prompts.from_frame(model, pd.DataFrame({"text": ["A cat is"]}), columns={"prompt": "text"}, answers=False)
        """
        table = prompt_table(frame, columns, answers)
        check_range(f"the count of rows in {table.origin}", len(table.frame), 1, limits.EXAMPLES)
        tokeniser = Tokeniser(model, prepend_bos, verbatim, chat, system, template_options)
        endings = ["answer"] if answers else []
        if answers and table.uses("foil"):
            endings.append("foil")
        tokens = tokeniser.tokens(table, "prompt", endings)
        counterfactual = None
        if table.uses("counterfactual"):
            counterfactual = cls(**tokeniser.tokens(table, "counterfactual", endings, "counterfactual_"))
        return cls(
            **tokens, counterfactual=counterfactual, texts=as_given(table), columns=carried(table), origin=table.origin
        )

    @classmethod
    def from_file(
        cls,
        model: Model,
        path: str | Path,
        *,
        columns: Mapping[str, str] | None = None,
        answers: bool = True,
        **options: Any,
    ) -> "Prompts":
        """From a CSV, TSV, JSON Lines, JSON or xlsx file, with the options of `from_frame`.

        >>> Prompts.from_file(model, "examples/tense_prompts.csv", prepend_bos=True)
        """
        table = prompt_table(Path(path), columns, answers)
        return cls.from_frame(model, table, answers=answers, **options)

    @classmethod
    def from_function(
        cls, function: FiniteFunction, flip: str | Sequence[str] = "x1", source: str | Sequence[str] = "x1"
    ) -> "Prompts":
        """The whole cube, with positions x1 … xn and `query`. The counterfactual of an input negates `flip`.

        >>> Prompts.from_function(BooleanFunction.parse("x1 ^ x2"), flip="x2")
        4 prompts of 3 to 3 tokens, with positions last, all, x1, x2, query, source
        """
        cube = Cube(function)
        prompts = cls.of_ids(cube.ids, cube.answers, foils=1 - cube.answers)
        prompts = replace(
            prompts,
            spans=cube.spans(source),
            vocabulary=dict(VOCABULARY),
            population=True,
            origin="the function's whole truth table",
        )
        flipped = replace(prompts, ids=cube.flipped(flip).flatten())
        return replace(prompts, counterfactual=flipped)

    @classmethod
    def of_ids(
        cls,
        ids: Int[Tensor, "example pos"],
        answers: Int[Tensor, "example answer_token"],
        foils: Int[Tensor, "example foil_token"] | None = None,
        spans: Mapping[str, Bool[Tensor, "example pos"]] | None = None,
    ) -> "Prompts":
        """From rows of token ids that have one length. Each of the `spans` names some tokens of every row.

        >>> ids = torch.tensor([[5, 9, 5], [7, 2, 7]])
        >>> Prompts.of_ids(ids, answers=ids[:, 1:2], spans={"copies": ids == ids[:, :1]})
        2 prompts of 3 to 3 tokens, with positions last, all, copies
        """
        flat_spans = {}
        for name, span in (spans or {}).items():
            if span.shape != ids.shape or not span.any(1).all():
                raise LensError(f"the span {name!r} must have the shape of the ids, and mark a token in every row")
            flat_spans[name] = span.flatten()
        examples, length = ids.shape
        return cls(ids.flatten(), torch.full((examples,), length), answers, foils, flat_spans)

    # Sizes

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def _ragged(self) -> Ragged:
        return Ragged(self.lengths)

    @property
    def width(self) -> int:
        """The length of the longest prompt, as in `prompts.right_padded_ids.shape[1]`."""
        return self._ragged.width

    @cached_property
    def largest_token(self) -> int:
        """The largest id in the prompts, answers aside: `prompts.largest_token < model.cfg.d_vocab` must hold."""
        return int(self.ids.max())

    @property
    def has_answers(self) -> bool:
        """False for prompts that only serve as a reference, as from `from_frame(model, frame, answers=False)`."""
        return self.answers.shape[1] > 0

    @cached_property
    def keys(self) -> list[bytes]:
        """Each prompt's ids as bytes that compare and sort as its tokens do.

        >>> distinct = len(set(prompts.keys))
        """
        big_endian = self.ids.numpy().astype(">u4")
        content = big_endian.tobytes()
        ends = (self.lengths.cumsum(0) * big_endian.itemsize).tolist()
        return [content[start:end] for start, end in pairwise([0, *ends])]

    # Padded on the left, for a model's own forward pass

    @property
    def padding(self) -> Int[Tensor, " example"]:
        """The columns before each prompt in `tokens`: `prompts.tokens[0, prompts.padding[0]:]` is the first."""
        return self._columns - self.lengths

    @property
    def _columns(self) -> int:
        # At least two, so that a hook can tell the prompt from one generated token.
        return max(self.width, 2)

    @cached_property
    def mask(self) -> Int[Tensor, "example column"]:
        """1 for a token and 0 for padding: `model(prompts.tokens, attention_mask=prompts.mask)`."""
        return (torch.arange(self._columns) >= self.padding[:, None]).long()

    @cached_property
    def tokens(self) -> Int[Tensor, "example column"]:
        """The token ids, padded on the left: `model(prompts.tokens, attention_mask=prompts.mask)`."""
        return torch.full_like(self.mask, self.pad_id).masked_scatter(self.mask.bool(), self.ids.long())

    def locate(self, position: Position) -> Bool[Tensor, "example column"]:
        """Where a position lies in `tokens`: a name, `name[0]` or `name[-1]` for one end of a span, or a token's index.

        >>> _, cache = model.run_with_cache(prompts.tokens, attention_mask=prompts.mask)
        >>> at_source = cache["blocks.0.hook_resid_post"][prompts.locate("source[-1]")]  # a row an example
        """
        in_prompt = self.mask.bool()
        return torch.zeros_like(in_prompt).masked_scatter(in_prompt, self._mark(position))

    # Padded on the right, for the engine's batches

    @cached_property
    def right_padded_ids(self) -> Int[Tensor, "example pos"]:
        """The token ids, with a prompt's token at index 3 in `prompts.right_padded_ids[:, 3]`."""
        return self._ragged.padded(self.ids, self.pad_id)

    @cached_property
    def _marks(self) -> dict[Position, Bool[Tensor, "example pos"]]:
        return {}

    def marks(self, position: Position) -> Bool[Tensor, "example pos"]:
        """`locate`, lined up with `right_padded_ids`.

        >>> last_tokens = prompts.right_padded_ids[prompts.marks("last")]
        """
        check_position(position)
        if position not in self._marks:
            self._marks[position] = self._ragged.padded(self._mark(position), False)
        return self._marks[position]

    # Positions

    def _mark(self, position: Position) -> Bool[Tensor, " token"]:
        return Marker(self._ragged, self.spans, self.unusable).mark(position)

    @property
    def span_names(self) -> list[str]:
        """The positions that these prompts name themselves, such as `["source"]`."""
        return list(self.spans)

    @property
    def positions(self) -> list[str]:
        """Every name that a position can have here, such as `["last", "all", "source"]`."""
        return [*BUILT_IN, *self.spans]

    @cached_property
    def _counts(self) -> dict[Position, Int[Tensor, " example"]]:
        return {}

    def counts(self, position: Position) -> Int[Tensor, " example"]:
        """How many tokens each prompt has at a position.

        >>> one_token_sources = prompts.take(prompts.counts("source") == 1)
        """
        check_position(position)
        if position not in self._counts:
            self._counts[position] = self._ragged.count(self._mark(position))
        return self._counts[position]

    def has(self, position: Position) -> Bool[Tensor, " example"]:
        """Which prompts are long enough for a position. Only one that counts from the end can be too far.

        >>> long_ones = prompts.take(prompts.has(FromEnd(10)))
        """
        return self.lengths >= (position.tokens if isinstance(position, FromEnd) else 1)

    def index_of(self, position: str) -> Int[Tensor, " example"]:
        """The index, in each prompt, of the first token at a named position.

        >>> distance = prompts.index_of("last") - prompts.index_of("source[-1]")
        """
        first, _ = self._ragged.ends(self._mark(position))
        return first

    def with_span(self, name: str, start: Int[Tensor, " example"], stop: Int[Tensor, " example"]) -> "Prompts":
        """With one more named position: in each prompt, the tokens `start:stop`. The counterfactual is unchanged.

        >>> prompts.with_span("rest", prompts.index_of("source"), prompts.lengths)
        """
        span = self._ragged.mark_range(start, stop)
        empty = self._ragged.count(span) == 0
        if empty.any():
            raise LensError(f"the position {name!r} has no token in example {int(empty.nonzero()[0])}")
        return replace(self, spans=self.spans | {name: span})

    # Other prompts from these

    def paired(self) -> "Prompts":
        """The counterfactual prompts, with this table's answers.

        >>> prompts.paired().show()
        """
        if self.counterfactual is None:
            raise LensError("patching needs a second prompt for each example; add a column 'counterfactual'")
        return self.counterfactual

    def swapped(self) -> "Prompts":
        """These prompts and their counterfactuals in each other's place, with the answers unchanged.

        >>> sweep_heads(model, prompts.swapped(), "patch")  # runs the counterfactual, and patches the prompt in
        """
        return replace(self.paired(), counterfactual=replace(self, counterfactual=None), columns=self.columns)

    def with_noise(self, position: Position, scale: float = 3, seed: int = 0) -> "Prompts":
        """These prompts, each with itself as its counterfactual, but for noise on the embeddings at `position`.

        The noise is Gaussian, `scale` times the embeddings' standard deviation. An example keeps its own noise through
        `take` and `swapped`.

        >>> sweep_heads(model, prompts.with_noise("source", scale=3), "patch")
        """
        if not self.counts(position).any():
            raise LensError(f"no prompt has a token at {position!r}, so there is nowhere to put the noise")
        noise = Noise.seeded(position, scale, seed, len(self))
        noisy = replace(self, noise=noise, counterfactual=None, texts=None, columns=None)
        texts = None if self.texts is None else without_counterfactual(self.texts)
        return replace(self, counterfactual=noisy, texts=texts)

    def take(self, rows: Rows) -> "Prompts":
        """Some of the examples, by number or by a Boolean mask with an entry for each example.

        >>> first_two, short = prompts.take([0, 1]), prompts.take(prompts.lengths < 20)
        """
        examples = row_numbers(rows, len(self))
        tokens = self._ragged.of_examples(examples)

        def of_span(span: Bool[Tensor, " _token"]) -> Bool[Tensor, " _chosen"]:
            is_shared = len(span) < len(self.ids)
            return span if is_shared else span[tokens]

        def of_frame(frame: pd.DataFrame | None) -> pd.DataFrame | None:
            return None if frame is None else frame.iloc[examples.numpy()].reset_index(drop=True)

        return replace(
            self,
            ids=self.ids[tokens],
            lengths=self.lengths[examples],
            answers=trimmed(self.answers[examples]),
            foils=None if self.foils is None else trimmed(self.foils[examples]),
            spans={name: of_span(span) for name, span in self.spans.items()},
            counterfactual=None if self.counterfactual is None else self.counterfactual.take(examples),
            noise=None if self.noise is None else self.noise.take(examples),
            texts=of_frame(self.texts),
            columns=of_frame(self.columns),
            cut_back=None if self.cut_back is None else self.cut_back[examples],
        )

    # Reading them

    def words(self, example: int) -> list[str]:
        """One row of `tokens` as text, with "" for each column of padding.

        >>> prompts.words(0)
        ['', '', 'The', ' box']
        """
        words = self.own_words(example)
        return [""] * (self._columns - len(words)) + words

    def own_words(self, example: int) -> list[str]:
        """`words` without the padding, so that the token at the position 3 is item 3.

        >>> prompts.own_words(0)
        ['The', ' box']
        """
        check_range("example", example, 0, len(self) - 1)
        tokens = self.ids[self._ragged.of_example(example)]
        return spell(tokens.tolist(), self.vocabulary)

    def _spelt(self, example: int) -> Spelt:
        words, endings = self.own_words(example), {}
        for name, rows in {"answer": self.answers, "foil": self.foils}.items():
            if rows is not None and self.has_answers:
                endings[name] = [spell(member, self.vocabulary) for member in members(rows[example].tolist())]
        return Spelt(words, endings)

    def show(self, examples: int | Sequence[int] = 5) -> TokenView:
        """The tokens of the first few examples, or of those listed: the prompt with its positions, answer and foil.

        >>> prompts.show([0])
        0: The| box⟨last⟩  answer [ was]  foil [ is]
        """
        numbers = range(min(examples, len(self))) if isinstance(examples, int) else examples
        return TokenView({example: self._shown(example) for example in numbers})

    def _shown(self, example: int) -> TokenRow:
        spelt = self._spelt(example)
        alone = self.take([example])
        positions: list[list[str]] = [[] for _ in spelt.words]
        for name in [*self.spans, "last"]:
            for index in alone._mark(name).nonzero()[:, 0].tolist():
                positions[index].append(name)
        return TokenRow(spelt.words, positions, self._columns - len(spelt.words), spelt.endings)

    def to_frame(self, tokens: bool = False) -> pd.DataFrame:
        """A row per example: the table that these prompts came from.

        `tokens=True` adds the tokens that are scored, as lists in `scored_prompt`, `scored_answer` and so on. A set
        has a list for each of its members.

        >>> prompts.to_frame(tokens=True)["scored_answer"][0]
        [' was']
        """
        frame = self._table()
        if tokens:
            frame = frame.join(self._scored().add_prefix("scored_"))
        if tokens and self.counterfactual is not None:
            frame = frame.join(self.counterfactual._scored().add_prefix("scored_counterfactual_"))
        return frame

    def _table(self) -> pd.DataFrame:
        if self.texts is not None:
            return self.texts.copy()
        if self.population:
            # A Boolean function's answers stay numbers.
            inputs = ["".join(self.own_words(example)) for example in range(len(self))]
            return pd.DataFrame({"prompt": inputs, "answer": self.answers[:, 0].numpy()})
        return text_table(map(self._spelt, range(len(self))))

    def _scored(self) -> pd.DataFrame:
        return token_table(map(self._spelt, range(len(self))))

    def __repr__(self) -> str:
        lengths = f"{int(self.lengths.min())} to {self.width} tokens"
        return f"{len(self):,} prompts of {lengths}, with positions {', '.join(self.positions)}"

    def _repr_html_(self) -> str:
        return captioned(repr(self), self.take(range(min(len(self), 10))).to_frame())

    # Saving and sending them

    def fingerprint(self) -> str:
        """A short hash of all that a result can depend on: tokens, answers, positions, noise and labels.

        >>> prompts.fingerprint() == prompts.take(range(len(prompts))).fingerprint()
        True
        """
        tensors = [self.ids, self.lengths, self.answers, self.foils, self.cut_back]
        spans = [(name, digest(self._mark(name).numpy())) for name in self.spans]
        return digest(
            *(None if tensor is None else tensor.numpy() for tensor in tensors),
            spans,
            sorted(self.unusable),
            self.noise,
            self.population,
            None if self.counterfactual is None else self.counterfactual.fingerprint(),
            None if self.columns is None else self.columns.to_dict("list"),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Workers get the fields alone, since a cached padded view can be far larger."""
        return {each.name: getattr(self, each.name) for each in fields(self)}
