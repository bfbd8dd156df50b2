"""Writes as TransformerLens hooks, for a model that is given `prompts.tokens` and perhaps goes on from them."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.engine.layout import Layout
from lnf_lens.engine.sites import HEAD, PATTERN, RESID_POST
from lnf_lens.engine.writes import EVERY_SLOT, Owned, Variant, apply_writes, check_fired
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter, Hook
from lnf_lens.prompts.prompts import Prompts

_ADVICE = "give the model prompts.tokens, with attention_mask=prompts.mask; to sweep under a recipe, pass it as given="


def by_hook_name(adapter: Adapter, writes: Variant) -> dict[str, Variant]:
    named: dict[str, Variant] = {}
    for write in writes:
        named.setdefault(write.tap.site.hook_name(adapter, write.tap.layer), []).append(write)
    return named


class WriteHooks:
    """What stands behind one recipe: its prompts and its writes."""

    def __init__(self, adapter: Adapter, prompts: Prompts, writes: Variant) -> None:
        self.adapter, self.prompts, self.writes = adapter, prompts, writes
        self.edited = by_hook_name(adapter, writes)
        self.fired: list[str] = []

    def hooks(self) -> list[Hook]:
        """A hook for each edited point, and guards that raise where an edit would silently miss."""
        adapter = self.adapter
        patterns = adapter.hook_names(lambda name: name.endswith(PATTERN.hook))
        cut_layers = {write.tap.layer for write in self.writes if write.tap.site == PATTERN}
        hooks = [
            _TokenGuard(self, adapter.token_hook),
            *(_MaskGuard(self, name) for name in patterns[:1]),
            *(_EditHook(self, name) for name in self.edited),
            *(OurHook(self, HEAD.hook_name(adapter, layer)) for layer in cut_layers),
            _FiredGuard(self, RESID_POST.hook_name(adapter, adapter.n_layers - 1)),
        ]
        return [(hook.name, hook) for hook in hooks]

    def take(self, rows: Int[Tensor, " row"]) -> "WriteHooks":
        return WriteHooks(self.adapter, self.prompts.take(rows), [write.take(rows) for write in self.writes])


class OurHook:
    """Notes that its hook point fired."""

    def __init__(self, owner: WriteHooks, name: str) -> None:
        self.owner, self.name = owner, name

    def __call__(self, activation: Tensor, hook: Any) -> Tensor | None:
        self.owner.fired.append(self.name)
        return None


def recipes_in(hooks: Sequence[Hook]) -> list[WriteHooks]:
    return list(dict.fromkeys(hook.owner for _, hook in hooks if isinstance(hook, OurHook)))


def hooks_for_rows(hooks: Sequence[Hook], rows: Int[Tensor, " row"]) -> list[Hook]:
    """The same recipes, for only some of their prompts."""
    return [hook for recipe in recipes_in(hooks) for hook in recipe.take(rows).hooks()]


def writes_in(hooks: Sequence[Hook], prompts: Prompts) -> Variant | None:
    """The writes of these recipes in the order in which they act, or None if any hook is the user's own."""
    if not isinstance(hooks, Sequence) or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in hooks):
        raise LensError("expected a list of (name, function) pairs; join several recipes with +")
    recipes = recipes_in(hooks)
    if any(recipe.prompts.keys != prompts.keys for recipe in recipes):
        raise LensError("these hooks were made for other prompts")
    if not all(isinstance(hook, OurHook) for _, hook in hooks):
        return None
    edits = [hook for _, hook in hooks if isinstance(hook, _EditHook)]
    for recipe in recipes:
        check_fired(recipe.edited, [hook.name for hook in edits if hook.owner is recipe])
    return [write for hook in edits for write in hook.owner.edited[hook.name]]


class _EditHook(OurHook):
    _columns_seen = 0

    def __call__(self, activation: Tensor, hook: Any) -> Tensor:
        super().__call__(activation, hook)
        prompts, writes = self.owner.prompts, self.owner.edited[self.name]
        is_pattern = writes[0].tap.site == PATTERN
        size = activation.shape[2 if is_pattern else 1]
        examples, width = prompts.tokens.shape
        # With a key/value cache, `generate` passes the prompt once and then one new token at a time.
        is_new_token = size == 1 and self._columns_seen >= width
        if len(activation) != examples or (size < width and not is_new_token):
            raise LensError(
                f"these hooks are for {examples} × {width} tokens and met {len(activation)} × {size}; {_ADVICE}"
            )
        end = self._columns_seen + 1 if is_new_token else size
        self._columns_seen = end
        # A sliding window's cache has dropped its oldest keys.
        key_count = activation.shape[3] if is_pattern else 0
        padding = prompts.padding[:, None]
        layout = Layout(prompts, torch.arange(end - size, end) - padding, torch.arange(end - key_count, end) - padding)
        return apply_writes(activation, layout, [Owned(EVERY_SLOT, writes)])


class _TokenGuard(OurHook):
    def __call__(self, activation: Tensor, hook: Any) -> None:
        self.owner.fired.clear()
        tokens = self.owner.prompts.tokens
        whole = activation.shape[1] >= tokens.shape[1] and len(activation) == len(tokens)
        if whole and not self.owner.adapter.saw_tokens(activation[:, : tokens.shape[1]], tokens):
            raise LensError(f"these hooks were made for other tokens; {_ADVICE}")


class _MaskGuard(OurHook):
    """No hook sees the mask itself. Without it, a short prompt's first token attends to the padding."""

    def __call__(self, activation: Tensor, hook: Any) -> None:
        prompts = self.owner.prompts
        examples, width = prompts.tokens.shape
        if not prompts.padding.any() or len(activation) != examples or activation.shape[2] < width:
            return
        of_first_token = activation[torch.arange(examples), :, prompts.padding, :width].sum(1).cpu()
        if (of_first_token[prompts.mask == 0] > 0).any():
            raise LensError(f"these prompts differ in length, and the model read their padding; {_ADVICE}")


class _FiredGuard(OurHook):
    def __call__(self, activation: Tensor, hook: Any) -> None:
        fired, self.owner.fired = self.owner.fired, []
        check_fired(self.owner.edited, fired)
