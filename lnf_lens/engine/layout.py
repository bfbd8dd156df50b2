"""Where each token lies in an activation, and reading tokens out of one.

The plain path pads on the left, the fast path packs many variants side by side, and `generate` passes one token at a
time. A `Layout` hides that from the code that edits and reads.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.engine.sites import PATTERN, Tap
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts

# Each is [example, token, ...], with the tokens of a span lined up at its end.
Readings = dict[Tap, Tensor]


class Layout(NamedTuple):
    """Which token each slot of an activation holds, and each key of an attention pattern.

    A token is named by its index in its prompt. Padding is negative, and what follows the prompt counts on from it.
    """

    prompts: Prompts
    tokens: Int[Tensor, "example slot"]
    keys: Int[Tensor, "example key"]

    def marked(self, position: Position, tokens: Int[Tensor, "example column"]) -> Bool[Tensor, "example column"]:
        """Which of `tokens` are at this position."""
        marks = self.prompts.marks(position)
        inside = (tokens >= 0) & (tokens < marks.shape[1])
        return marks.gather(1, tokens * inside) & inside


def span_tokens(marks: Bool[Tensor, "example pos"]) -> Int[Tensor, "example token"]:
    """The marked columns in order, lined up at the end. A short span repeats its first column."""
    counts = marks.sum(1, keepdim=True)
    place_in_span = (torch.arange(-int(counts.max()), 0) + counts).clamp(min=0)
    marked_in_earlier_rows = counts.cumsum(0) - counts
    columns = marks.nonzero()[:, 1]
    return columns[marked_in_earlier_rows + place_in_span]


def span_weights(prompts: Prompts, position: Position) -> Bool[Tensor, "example token"]:
    """Which tokens of a reading at this position are real, and no repeats."""
    counts = (prompts.counts(position) * prompts.has(position))[:, None]
    longest = int(prompts.counts(position).max())
    return torch.arange(-longest, 0) + counts >= 0


def aligned(values: Tensor, count: int) -> Tensor:
    """A reading, cut or lengthened at its start to `count` tokens as `span_tokens` does."""
    if values.shape[1] == count:
        return values
    return values[:, torch.arange(-count, 0).clamp(min=-values.shape[1])]


def read(activation: Tensor, tap: Tap, layout: Layout, slots: slice = slice(None)) -> Tensor:
    """The tap's tokens among these slots, as [example, token, ...]. A pattern is [example, token, head, key token]."""
    chosen = span_tokens(layout.marked(tap.position, layout.tokens[:, slots])).to(activation.device)
    examples = torch.arange(len(chosen), device=activation.device)[:, None]
    if tap.site != PATTERN:
        return activation[:, slots][examples, chosen]
    by_key = activation.transpose(1, 2)[:, slots][examples, chosen]
    # A query sees at most one copy of each token, and gives the other copies no attention.
    width = layout.prompts.width
    key_tokens = layout.keys.clamp(0, width - 1).to(activation.device)
    by_token = by_key.new_zeros(*by_key.shape[:3], width)
    return by_token.scatter_add(3, key_tokens[:, None, None].expand_as(by_key), by_key)
