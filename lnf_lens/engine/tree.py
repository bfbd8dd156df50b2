"""A prompt and the tree of its answers and foils, as one sequence with a mask."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.engine.targets import Targets
from lnf_lens.prompts.prompts import Prompts

_EVERYTHING = 2**40


class Nodes(NamedTuple):
    """Tokens, by their number in the sequence. Each is seen by those from itself to `seen_until`."""

    number: Int[Tensor, "example node"]
    position: Int[Tensor, "example node"]
    seen_until: Int[Tensor, "example node"]

    def at(self, number: Int[Tensor, "example slot"]) -> "Nodes":
        """Numbers past the end give padding, which sees itself and which no real token sees."""
        last = self.number.shape[1] - 1
        seen_until = self.seen_until.gather(1, number.clamp(max=last))
        position = self.position.gather(1, number.clamp(max=last))
        return Nodes(number, position, torch.maximum(seen_until, number))

    def columns(self, span: slice) -> "Nodes":
        return Nodes(*(part[:, span] for part in self))

    def sees(self, keys: "Nodes") -> Bool[Tensor, "example query key"]:
        query = self.number[..., None]
        return (keys.number[:, None] <= query) & (query <= keys.seen_until[:, None])


class TokenTree(NamedTuple):
    """The prompt's tokens, then the slots of its `Targets`, then padding."""

    prompts: Prompts
    ids: Int[Tensor, "example node"]
    nodes: Nodes
    # Where each example's padding starts.
    ends: Int[Tensor, " example"]

    @classmethod
    def of(cls, prompts: Prompts, targets: Targets) -> "TokenTree":
        ends = prompts.lengths + targets.is_fed.sum(1)
        number = torch.arange(int(ends.max())).expand(len(prompts), -1)
        last = prompts.lengths[:, None] - 1
        in_prompt, is_padding = number <= last, number >= ends[:, None]
        slot = (number - last).clamp(0, targets.fed.shape[1] - 1)

        prompt_ids = prompts.right_padded_ids.gather(1, number.clamp(max=prompts.width - 1))
        ids = torch.where(in_prompt, prompt_ids, targets.fed.gather(1, slot).clamp(min=0))
        position = torch.where(in_prompt, number, last + targets.depth.gather(1, slot))
        seen_until = torch.where(in_prompt, _EVERYTHING, last + targets.last_below.gather(1, slot))
        seen_until = torch.where(is_padding, number, seen_until)
        return cls(prompts, ids, Nodes(number, position, seen_until), ends)

    @property
    def size(self) -> int:
        return self.ids.shape[1]

    def header(self, length: int) -> "TokenTree":
        """The first tokens of the first example."""
        nodes = Nodes(*(part[:1, :length] for part in self.nodes))
        return TokenTree(self.prompts.take([0]), self.ids[:1, :length], nodes, torch.tensor([length]))

    def slots(self, targets: Targets) -> Int[Tensor, "example slot"]:
        """The node of each slot. A slot of padding gives the last real one."""
        nodes = self.prompts.lengths[:, None] - 1 + torch.arange(targets.fed.shape[1])
        return torch.minimum(nodes, self.ends[:, None] - 1)
