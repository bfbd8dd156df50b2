"""The one place where activations are changed, on either path and in users' recipes.

The model's own tensors are never changed in place, nor any that a gradient needs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.engine.changes import Cells, Change
from lnf_lens.engine.layout import Layout
from lnf_lens.engine.sites import PATTERN, Tap
from lnf_lens.errors import LensError
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts


class Write(NamedTuple):
    """A change to one activation, for some `units` (indices of heads or neurons) or for all of it.

    With `onward`, the tokens that follow the prompt are changed too.
    """

    tap: Tap
    change: Change
    units: tuple[int, ...] | None = None
    onward: bool = False

    def take(self, rows: Int[Tensor, " row"]) -> "Write":
        return self._replace(change=self.change.take(rows))

    def first_token(self, prompts: Prompts) -> Int[Tensor, " example"]:
        """The first token that this changes in each prompt, or the last token where it changes none."""
        marks = prompts.marks(self.tap.position)
        return torch.where(marks.any(1), marks.byte().argmax(1), prompts.lengths - 1)

    def meets(self, prompts: Prompts, position: Position) -> bool:
        """Whether this changes a token at that position, in any prompt."""
        return bool((prompts.marks(self.tap.position) & prompts.marks(position)).any())

    def alike_until(self, prompts: Prompts) -> int:
        """How many leading tokens this treats alike in all the prompts."""
        treatment = (1 + self.change.kinds(prompts)) * prompts.marks(self.tap.position)
        alike = (treatment == treatment[0]).all(0)
        return int(alike.cumprod(0).sum())


# The writes of one forward pass, in order.
Variant = list[Write]
EVERY_SLOT = slice(None)


class Owned(NamedTuple):
    """One variant's writes at one hook point, and the slots that are that variant's."""

    slots: slice
    writes: Variant


def apply_writes(activation: Tensor, layout: Layout, variants: Sequence[Owned]) -> Tensor:
    """The activation after every variant's writes. Those that differ only in their units and slots go in one step."""
    given = activation
    for turn in zip_longest(*(variant.writes for variant in variants)):
        alike = defaultdict(list)
        for variant, write in zip(variants, turn, strict=True):
            if write is not None:
                alike[write.tap, write.change, write.onward].append((variant.slots, write))
        for group in alike.values():
            activation = _apply_together(activation, layout, group, is_our_copy=activation is not given)
    return activation


def _apply_together(activation: Tensor, layout: Layout, group: list[tuple[slice, Write]], is_our_copy: bool) -> Tensor:
    tap, change, _, onward = group[0][1]
    if tap.site.unit == "head" and activation.ndim != 4:
        raise LensError(f"this model does not split layer {tap.layer}'s {tap.site.hook} into heads")
    by_slot = activation.transpose(1, 2) if tap.site == PATTERN else activation

    chosen = np.zeros((by_slot.shape[1], by_slot.shape[2] if tap.site.unit else 1), bool)
    for slots, write in group:
        chosen[slots, slice(None) if write.units is None else list(write.units)] = True
    hit = layout.marked(tap.position, layout.tokens)
    if onward:
        hit = hit | (layout.tokens >= layout.prompts.lengths[:, None])
    cells = (hit & torch.from_numpy(chosen.any(1))).nonzero().T
    if not cells.numel():
        return activation

    example, slot = cells
    index = tuple(cells.to(activation.device))
    old = by_slot[index]
    new = change(old, Cells(layout, example, layout.tokens[example, slot]))
    if tap.site.unit:
        is_chosen = torch.from_numpy(chosen).to(activation.device)[index[1]]
        new = torch.where(is_chosen if old.ndim == 2 else is_chosen[..., None], new, old)
    # A new copy for each of a pack's variants would take time in the square of their count.
    in_place = is_our_copy and not by_slot.requires_grad and not new.requires_grad
    changed = by_slot.index_put_(index, new) if in_place else by_slot.index_put(index, new)
    return changed.transpose(1, 2) if tap.site == PATTERN else changed


def check_fired(expected: Iterable[str], fired: Iterable[str]) -> None:
    """`fired` is in order of firing. An edit that never acted must not pass for a drop of zero."""
    order = {name: number for number, name in enumerate(dict.fromkeys(fired))}
    for name in expected:
        if name not in order:
            raise LensError(f"the hook {name} never fired in this model, so it had no effect")
        attention, _, point = name.rpartition(".")
        after_use = order[name] > order.get(f"{attention}.hook_z", len(order))
        if point in ("hook_pattern", "hook_attn_scores") and after_use:
            raise LensError(
                f"this model fires {name} only after using the pattern, so edges can't be edited in it; if you built "
                "its bridge yourself, use load_model, which mends that in OPT, GPT-J and GPT-Neo"
            )
