"""Prompts of different lengths, stored end to end, so that one long prompt costs only its own size.

prompts   [a b c] [d] [e f]
flat       a b c   d   e f       one entry a token
lengths    3       1   2
starts     0       3   4
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Ragged:
    """Where each prompt lies in a flat tensor with an entry for each token. Every prompt has at least one."""

    lengths: Int[Tensor, " example"]

    @cached_property
    def starts(self) -> Int[Tensor, " example"]:
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def total(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def width(self) -> int:
        return int(self.lengths.max())

    def of_example(self, example: int) -> slice:
        """One prompt's part of a flat tensor."""
        start = int(self.starts[example])
        return slice(start, start + int(self.lengths[example]))

    def of_examples(self, examples: Int[Tensor, " chosen"]) -> Int[Tensor, " token"]:
        """The flat places of these prompts' tokens, one prompt after another."""
        chosen = Ragged(self.lengths[examples])
        moved_by = self.starts[examples] - chosen.starts
        return torch.arange(chosen.total) + chosen.for_each_token(moved_by)

    def for_each_token(self, values: Int[Tensor, " example"]) -> Int[Tensor, " token"]:
        """Each prompt's value, once for each of its tokens."""
        return values.repeat_interleave(self.lengths, output_size=self.total)

    def padded(self, flat: Shaped[Tensor, " token"], fill: int) -> Shaped[Tensor, "example pos"]:
        """A row a prompt, filled on the right."""
        shape = (len(self.lengths), self.width)
        if self.total == shape[0] * shape[1]:
            return flat.reshape(shape)
        in_prompt = torch.arange(self.width) < self.lengths[:, None]
        return flat.new_full(shape, fill).masked_scatter(in_prompt, flat)

    def count(self, marked: Bool[Tensor, " token"]) -> Int[Tensor, " example"]:
        """How many tokens of each prompt are marked."""
        return torch.from_numpy(np.add.reduceat(marked.numpy(), self.starts.numpy(), dtype=np.int64))

    def mark_one(self, index: Int[Tensor, " example"]) -> Bool[Tensor, " token"]:
        """In each prompt, the token at its `index`."""
        marked = torch.zeros(self.total, dtype=torch.bool)
        marked[self.starts + index] = True
        return marked

    def mark_range(self, start: Int[Tensor, " example"], stop: Int[Tensor, " example"]) -> Bool[Tensor, " token"]:
        """In each prompt, the tokens from the index `start` up to, and without, the index `stop`."""
        index = torch.arange(self.total) - self.for_each_token(self.starts)
        return (index >= self.for_each_token(start)) & (index < self.for_each_token(stop))

    def ends(self, marked: Bool[Tensor, " token"]) -> tuple[Int[Tensor, " example"], Int[Tensor, " example"]]:
        """The index of each prompt's first marked token, and of its last. Every prompt must have one."""
        places = marked.nonzero()[:, 0]
        counts = self.count(marked)
        marked_so_far = counts.cumsum(0)
        first, last = places[marked_so_far - counts], places[marked_so_far - 1]
        return first - self.starts, last - self.starts
