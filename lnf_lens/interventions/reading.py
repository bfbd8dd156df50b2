"""Looking without editing: activations, each part's direct effect on the logits, and the logit lens."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.engine.additive import check_additive
from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.edits import WHOLE_LAYER, position_label
from lnf_lens.engine.engine import Engine, Measured
from lnf_lens.engine.layout import span_weights
from lnf_lens.engine.logits import at_least_float32
from lnf_lens.engine.metrics import NAMED
from lnf_lens.engine.parts import all_senders, check_layers
from lnf_lens.engine.sites import ATTENTION, HEAD, MLP, PATTERN, RESID, RESID_POST, SITES, Tap
from lnf_lens.engine.writes import Write
from lnf_lens.errors import LensError, check_choice
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.measure import as_effects
from lnf_lens.interventions.modes import recipe_writes
from lnf_lens.models.adapter import Adapter, Hook, Model
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts


def activations(
    model: Model,
    prompts: Prompts,
    component: str,
    layer: int,
    position: Position = "last",
    *,
    given: Sequence[Hook] | None = None,
    fast: bool = True,
) -> Float[Tensor, "example token *rest"]:
    """One layer's activation at a position, as [example, token, ...], on the CPU and in float32 or wider.

    >>> stream = ll.activations(lm, prompts, "resid", layer=7, position="last")[:, 0]

    "resid" (the block's input), "resid_post", "attn" and "mlp" end in d_model; "head", "q", "k" and "v" in
    [head, d_head]; "neuron" in d_mlp; and "pattern" in [head, column of `prompts.tokens`]. Spans line up at their ends,
    and a shorter one starts with NaN. So the position "all" lines up with `prompts.tokens`.
    """
    sites = SITES | {PATTERN.component: PATTERN}
    check_choice("component", component, sites)
    engine = Engine(model, prompts, fast, given=recipe_writes(given, prompts))
    tap = Tap(sites[component], check_layers(engine.adapter, [layer])[0], position)
    values = engine.read([tap])[tap]
    if tap.site == PATTERN:
        own_index = torch.arange(prompts.tokens.shape[1]) - prompts.padding[:, None]
        values = values.take_along_dim(own_index.clamp(min=0)[:, None, None], dim=3) * prompts.mask[:, None, None]
    values[~span_weights(prompts, position)] = torch.nan
    return values


def direct_effects(
    model: Model,
    prompts: Prompts,
    position: Position = "last",
    *,
    given: Sequence[Hook] | None = None,
    fast: bool = True,
) -> Effects:
    """What each head and MLP writes straight onto the answer's logit less the foil's (or the answer's, with no foil).

    >>> ll.direct_effects(lm, prompts).plot()

    A row's `drop` is that part's write, through the final norm at the clean run's scale. With the rows "embed" and
    "bias", which is every bias that belongs to no head, the drops sum to `clean`. All are before any cap on the logits.
    """
    engine = Engine(model, prompts, fast, given=recipe_writes(given, prompts))
    adapter, metric = engine.adapter, NAMED["logit" if prompts.foils is None else "logit_diff"]
    if not prompts.has_answers or any(ids is not None and ids.shape[1] > 1 for ids in (prompts.answers, prompts.foils)):
        raise LensError('direct effects need one-token answers and foils; for others, use sweep_paths(…, "logits")')
    check_one_token(prompts, position, "a direct effect")
    check_additive(adapter, "a direct effect")
    if any(map(_goes_around_the_parts, engine.given)):
        raise LensError("the given recipe edits the stream or a whole attention layer, so the parts don't sum to it")
    arrays = engine.per_example("direct effects", partial(_direct_effects, position))
    parts, total = arrays["parts"], arrays["total"]
    parts = np.column_stack([parts, total - parts.sum(1)])

    common = {"mode": "direct", "position": position_label(position)}
    labels = [common | sender._asdict() for sender in all_senders(adapter)]
    labels.append(common | {"component": "bias", "layer": -1, "head": WHOLE_LAYER})
    rounding = np.abs(parts).sum(1) * torch.finfo(adapter.dtype).eps
    measured = Measured(
        [metric],
        clean={metric.name: total},
        values={metric.name: total[:, None] - parts},
        rounding={metric.name: rounding},
        plain_because=engine.plain_because,
    )
    return as_effects(engine, measured, labels)


def _goes_around_the_parts(write: Write) -> bool:
    """An edit of the first block's input is part of the embedding."""
    site, layer, _ = write.tap
    return site in (ATTENTION, RESID_POST) or (site == RESID and layer > 0)


def _direct_effects(position: Position, batch: BatchRun) -> dict[str, Tensor]:
    adapter, prompts, top = batch.adapter, batch.prompts, batch.adapter.n_layers - 1
    sites = [HEAD, MLP] if adapter.has_mlps else [HEAD]
    embedding, end = Tap(RESID, 0, position), Tap(RESID_POST, top, position)
    taps = [Tap(site, layer, position) for layer in range(adapter.n_layers) for site in sites]
    readings = {tap: values[:, 0] for tap, values in batch.read([embedding, *taps, end]).items()}

    weight, bias = adapter.unembedding()
    direction, offset = at_least_float32(weight[prompts.answers[:, 0]]), at_least_float32(bias[prompts.answers[:, 0]])
    if prompts.foils is not None:
        direction, offset = direction - weight[prompts.foils[:, 0]], offset - bias[prompts.foils[:, 0]]
    direction = direction * adapter.logit_scale
    final = at_least_float32(readings[end])
    norm = adapter.linear_norm(adapter.final_norm_module, top)
    direction, scale = direction.to(final.device), norm.scale(final)

    def on_logits(writes: Float[Tensor, "example part d_model"]) -> Float[Tensor, "example part"]:
        return torch.einsum(
            "epd,ed->ep", norm.share(at_least_float32(writes).to(final.device), scale[:, None]), direction
        )

    parts = [on_logits(readings[embedding][:, None])]
    for tap in taps:
        is_heads = tap.site == HEAD
        parts.append(on_logits(_head_writes(adapter, tap.layer, readings[tap]) if is_heads else readings[tap][:, None]))
    total = ((norm.share(final, scale) + norm.bias) * direction).sum(1) + offset.to(final.device)
    return {"parts": torch.cat(parts, dim=1), "total": total}


def _head_writes(
    adapter: Adapter, layer: int, z: Float[Tensor, "example head d_head"]
) -> Float[Tensor, "example head d_model"]:
    """Without the layer's bias. Where a norm follows attention, each head's share of its output."""
    writes = torch.einsum("ehd,hdm->ehm", at_least_float32(z), at_least_float32(adapter.output_weights(layer)))
    bias = adapter.output_bias(layer)
    norm = adapter.linear_norm(adapter.norms(layer).after_attention, layer)
    return norm.share(writes, norm.scale(writes.sum(1, keepdim=True) + (0 if bias is None else bias)))


def check_one_token(prompts: Prompts, position: Position, what: str) -> None:
    if (prompts.counts(position) > 1).any():
        raise LensError(f"{what} is read from one token, and {position!r} covers several; use '{position}[-1]'")
