"""Hook recipes: lists for `model.run_with_hooks(prompts.tokens, attention_mask=prompts.mask, fwd_hooks=...)`.

Add lists to apply several at once. A recipe acts on `heads`, or on the `component` ("attn", "mlp" or "resid", the
block's input) of `layers`. Under `generate` it acts at its named position only, unless `every_step=True`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypedDict, Unpack

from torch import Tensor

from lnf_lens.engine.edits import Head, check_heads, check_layers, head_edits, layer_edit, resolve
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.recipe import Recipe
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Hook, Model
from lnf_lens.prompts.prompts import Position, Prompts

__all__ = ["edge", "mean", "patch", "transform", "zero"]

Heads = Iterable[Head] | None


class Options(TypedDict, total=False):
    position: Position
    component: str
    layers: int | Iterable[int]
    every_step: bool


def zero(model: Model, prompts: Prompts, heads: Heads = None, **options: Unpack[Options]) -> list[Hook]:
    """Set the output to 0. This also removes whatever is written on every prompt alike."""
    return _recipe("zero", model, prompts, heads, **options)


def mean(model: Model, prompts: Prompts, heads: Heads = None, **options: Unpack[Options]) -> list[Hook]:
    """Set the output to its mean over all the prompts, at that position."""
    return _recipe("mean", model, prompts, heads, **options)


def patch(model: Model, prompts: Prompts, heads: Heads = None, **options: Unpack[Options]) -> list[Hook]:
    """Set the output to its value on the counterfactual prompt, at the position of the same name."""
    return _recipe("patch", model, prompts, heads, **options)


def edge(
    model: Model,
    prompts: Prompts,
    heads: Iterable[Head],
    *,
    position: Position = "last",
    source: Position = "source",
    patch: bool = False,
    every_step: bool = False,
) -> list[Hook]:
    """Remove what the heads read from `source`, with no renormalising. `patch` puts the counterfactual's in."""
    prompts.marks(source)
    mode = "edge_patch" if patch else "edge"
    return _recipe(mode, model, prompts, heads, position=position, source=source, every_step=every_step)


def transform(
    model: Model, prompts: Prompts, change: Callable[..., Tensor], heads: Heads = None, **options: Unpack[Options]
) -> list[Hook]:
    """Set the output to `change(old, example)`: `old` has a row for each edited token, and `example` says whose."""
    return _recipe("transform", model, prompts, heads, change=change, **options)


def _recipe(
    mode: str,
    model: Model,
    prompts: Prompts,
    heads: Heads,
    *,
    position: Position = "last",
    component: str = "head",
    layers: int | Iterable[int] | None = None,
    source: Position = "source",
    every_step: bool = False,
    change: Callable[..., Tensor] | None = None,
) -> list[Hook]:
    engine = Engine(model, prompts)
    adapter = engine.adapter
    if (heads is None) == (layers is None) or (heads is not None and component != "head"):
        raise LensError('give either heads=[(layer, head), ...], or layers= with a component such as "mlp"')
    if component == "head":
        every = ((layer, head) for layer in check_layers(adapter, layers) for head in range(adapter.n_heads))
        edits = head_edits(mode, check_heads(adapter, every if heads is None else heads), position, source)
    else:
        edits = [layer_edit(mode, component, layer, position) for layer in check_layers(adapter, layers)]
    edits = [replace(edit, change=change) for edit in edits]
    for edit in edits:
        edit.check(adapter, prompts)
    return Recipe(adapter, prompts, resolve([edits], engine, engine.means(edits))[0], every_step).hooks()
