"""Writes as TransformerLens hooks, for a model that is given `prompts.tokens` and perhaps goes on from them."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens.engine.writes import Layout, Variant, check_fired
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter, Hook
from lnf_lens.prompts.prompts import Prompts

_ADVICE = "give the model prompts.tokens, with attention_mask=prompts.mask"


class Recipe:
    def __init__(self, adapter: Adapter, prompts: Prompts, writes: Variant, every_step: bool = False) -> None:
        self.adapter, self.prompts, self.writes, self.every_step = adapter, prompts, writes, every_step
        self.fired: list[str] = []
        self.edited = {adapter.hook_name(write.site, write.layer): (write.site, write.layer) for write in writes}

    def hooks(self) -> list[Hook]:
        """A hook for each edited point, and guards that raise where an edit would silently miss."""
        adapter = self.adapter
        edits: list[Hook] = [(name, _EditHook(self, name)) for name in self.edited]
        watched = [adapter.hook_name("z", layer) for site, layer in self.edited.values() if site == "pattern"]
        patterns = adapter.hook_names(lambda name: name.endswith("attn.hook_pattern"))
        mask_guards = [(name, _MaskGuard(self, name)) for name in patterns[:1]]
        return [
            (adapter.token_hook, _TokenGuard(self, adapter.token_hook)),
            *mask_guards,
            *edits,
            *((name, RecipeHook(self, name)) for name in watched),
            (end := adapter.hook_name("resid_post", adapter.n_layers - 1), _FiredGuard(self, end)),
        ]

    def take(self, rows: Int[Tensor, " row"]) -> "Recipe":
        writes = [write.take(rows) for write in self.writes]
        return Recipe(self.adapter, self.prompts.take(rows), writes, self.every_step)


def hooks_for_rows(hooks: Sequence[Hook], rows: Int[Tensor, " row"]) -> list[Hook]:
    """The same recipes, for only some of their prompts."""
    return [hook for recipe in recipes_in(hooks) for hook in recipe.take(rows).hooks()]


def recipes_in(hooks: Sequence[Hook]) -> list[Recipe]:
    return list(dict.fromkeys(hook.recipe for _, hook in hooks if isinstance(hook, RecipeHook)))


class RecipeHook:
    """Notes that its hook point fired."""

    def __init__(self, recipe: Recipe, name: str) -> None:
        self.recipe, self.name = recipe, name

    def __call__(self, activation: Tensor, hook: Any) -> Tensor | None:
        self.recipe.fired.append(self.name)
        return None


class _EditHook(RecipeHook):
    _columns_seen = 0

    def __call__(self, activation: Tensor, hook: Any) -> Tensor:
        super().__call__(activation, hook)
        recipe, prompts = self.recipe, self.recipe.prompts
        site, layer = recipe.edited[self.name]
        size = activation.shape[2 if site == "pattern" else 1]
        examples, width = prompts.tokens.shape
        # With a key/value cache, `generate` passes the prompt once and then one new token at a time.
        new_token = size == 1 and self._columns_seen >= width
        if len(activation) != examples or (size < width and not new_token):
            raise LensError(
                f"these hooks are for {examples} × {width} tokens and met {len(activation)} × {size}; {_ADVICE}"
            )
        first = self._columns_seen if new_token else 0
        self._columns_seen = first + size
        # A sliding window's cache has dropped its oldest keys.
        dropped = self._columns_seen - activation.shape[3] if site == "pattern" else 0
        layout = Layout.shifted(prompts.padding - first, prompts.padding - dropped)
        edited = activation.clone()
        for write in recipe.writes:
            if (write.site, write.layer) == (site, layer):
                write.apply(edited, layout, prompts.lengths if recipe.every_step else None)
        return edited


class _TokenGuard(RecipeHook):
    def __call__(self, activation: Tensor, hook: Any) -> None:
        self.recipe.fired.clear()
        tokens = self.recipe.prompts.tokens
        whole = activation.shape[1] >= tokens.shape[1] and len(activation) == len(tokens)
        if whole and not self.recipe.adapter.saw_tokens(activation[:, : tokens.shape[1]], tokens):
            raise LensError(f"these hooks were made for other tokens; {_ADVICE}")


class _MaskGuard(RecipeHook):
    """No hook sees the mask itself. Without it, a short prompt's first token attends to the padding."""

    def __call__(self, activation: Tensor, hook: Any) -> None:
        prompts = self.recipe.prompts
        examples, width = prompts.tokens.shape
        if not prompts.padding.any() or len(activation) != examples or activation.shape[2] < width:
            return
        of_first_token = activation[torch.arange(examples), :, prompts.padding, :width].sum(1).cpu()
        if (of_first_token[prompts.mask == 0] > 0).any():
            raise LensError(f"these prompts differ in length, and the model read their padding; {_ADVICE}")


class _FiredGuard(RecipeHook):
    def __call__(self, activation: Tensor, hook: Any) -> None:
        fired, self.recipe.fired = self.recipe.fired, []
        check_fired(self.recipe.edited, fired)
