"""Which tokens are fed after a prompt, and which logits score each answer and foil.

Answers and foils that begin alike share their first tokens, so what follows a prompt is a tree. Its slots are in
depth-first order, and slot 0 is the prompt's last token. For the answers "is seen" and "was", and the foil "is by me":

    slot     0        1       2
    fed      (last)   is      by
    scores   is, was  seen,by me
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.prompts.endings import NO_TOKEN, members
from lnf_lens.prompts.prompts import Prompts


class Ending(NamedTuple):
    """The answers or the foils: each member's tokens, padded with NO_TOKEN, and the slot that predicts each."""

    ids: Int[Tensor, "example member token"]
    slots: Int[Tensor, "example member token"]


@dataclass(frozen=True)
class Targets:
    # NO_TOKEN at slot 0 and in the padding.
    fed: Int[Tensor, "example slot"]
    depth: Int[Tensor, "example slot"]
    # The slots from s to last_below[s] are those that follow from s.
    last_below: Int[Tensor, "example slot"]
    endings: dict[str, Ending]

    @classmethod
    def of(cls, prompts: Prompts, wanted: Iterable[str] = ()) -> "Targets":
        """`wanted` names "answers", "foils", both or neither."""
        present = {"answers": prompts.answers if prompts.has_answers else None, "foils": prompts.foils}
        rows = {name: tokens for name in sorted(set(wanted)) if (tokens := present[name]) is not None}
        if all(tokens.shape[1] == 1 for tokens in rows.values()):
            root = torch.zeros(len(prompts), 1, dtype=torch.long)
            endings = {name: Ending(tokens[:, None], root[:, None]) for name, tokens in rows.items()}
            return cls(root + NO_TOKEN, root, root, endings)
        by_example = zip(*(tokens.tolist() for tokens in rows.values()), strict=True)
        trees = [_Tree([members(row) for row in example]) for example in by_example]
        endings = {
            name: Ending(_padded([t.sets[k] for t in trees], NO_TOKEN), _padded([t.slots(k) for t in trees], 0))
            for k, name in enumerate(rows)
        }
        fed, depth, last_below = _padded([tree.nodes() for tree in trees], NO_TOKEN).unbind(2)
        # A slot of padding hangs below the root, and nothing follows from it.
        last_below = torch.maximum(last_below, torch.arange(fed.shape[1]))
        return cls(fed, depth.clamp(min=0), last_below, endings)

    @property
    def is_fed(self) -> Bool[Tensor, "example slot"]:
        return self.fed != NO_TOKEN

    def branches(self) -> tuple[Int[Tensor, "example branch depth"], Int[Tensor, "example slot"]]:
        """The tree as separate sequences, padded with NO_TOKEN, and for each slot one that passes through it."""
        slot = torch.arange(self.fed.shape[1])
        is_leaf = self.is_fed & (self.last_below == slot)
        leaves_before = is_leaf.cumsum(1) - is_leaf.long()
        count = max(1, int(is_leaf.sum(1).max()))
        tokens = torch.full((len(self.fed), count, int(self.depth.max())), NO_TOKEN)
        for example, leaf in is_leaf.nonzero().tolist():
            above = self.is_fed[example] & (slot <= leaf) & (leaf <= self.last_below[example])
            tokens[example, leaves_before[example, leaf], : int(above.sum())] = self.fed[example, above]
        return tokens, leaves_before.clamp(max=count - 1)


class _Tree:
    """One example's tree. A node is the tokens that lead to it, and sorting those gives the depth-first order."""

    def __init__(self, sets: list[list[list[int]]]) -> None:
        self.sets = sets
        beginnings = {tuple(member[:k]) for one_set in sets for member in one_set for k in range(len(member))}
        self._slot_of = {path: slot for slot, path in enumerate(sorted(beginnings))}

    def slots(self, which: int) -> list[list[int]]:
        return [[self._slot_of[tuple(member[:k])] for k in range(len(member))] for member in self.sets[which]]

    def nodes(self) -> list[list[int]]:
        """For each slot: the token fed, its depth, and the last slot below it."""
        last_below = {path[:k]: slot for path, slot in self._slot_of.items() for k in range(len(path) + 1)}
        return [[path[-1] if path else NO_TOKEN, len(path), last_below[path]] for path in self._slot_of]


def _padded(tables: list[list[list[int]]], filler: int) -> Int[Tensor, "example row column"]:
    columns = max(len(row) for table in tables for row in table)
    padded = np.full((len(tables), max(map(len, tables)), columns), filler)
    for example, table in enumerate(tables):
        for number, row in enumerate(table):
            padded[example, number, : len(row)] = row
    return torch.from_numpy(padded)
