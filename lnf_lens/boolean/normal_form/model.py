"""The Boolean model as a `HookedTransformer`: built from weights, and read back into its terms."""

from typing import Any

import torch

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.normal_form.terms import Terms, Weights, token_terms
from lnf_lens.errors import LensError, check_range

_HOMES = {"W_E": "embed", "W_pos": "pos_embed", "W_U": "unembed", "b_U": "unembed"}


def build_model(weights: Weights) -> Any:
    """The model with the first run's weights, in float64. Its score is logit 1 minus logit 0 at the last token."""
    from lnf_lens.models.hooked import build_hooked

    _, heads, d_model, d_head = weights.W_Q.shape
    config = {
        "model_name": "boolean",
        "n_layers": 1,
        "n_heads": heads,
        "d_model": d_model,
        "d_head": d_head,
        "n_ctx": weights.W_pos.shape[1],
        "d_vocab": 3,
        "d_vocab_out": 2,
        "attn_only": True,
        "normalization_type": None,
        "use_attn_scale": False,
        "default_prepend_bos": False,
        "dtype": torch.float64,
    }
    state = {f"{_HOMES.get(name, 'blocks.0.attn')}.{name}": weight[0] for name, weight in weights._asdict().items()}
    model = build_hooked(config, state)
    for name in ("b_Q", "b_K", "b_V", "b_O"):
        getattr(model.blocks[0].attn, name).requires_grad_(False)
    return model


def checked_model(model: Any, function: BooleanFunction) -> Any:
    """`model`, once its own forward pass has given the whole truth table."""
    tokens = torch.nn.functional.pad(torch.from_numpy(function.inputs).long(), (0, 1), value=2)
    with torch.no_grad():
        logits = torch.cat([model(part)[:, -1] for part in tokens.split(1 + 2**12 // model.cfg.n_heads)])
    if wrong := ((logits[:, 1] > logits[:, 0]) != torch.tensor(function.table)).nonzero()[:1].tolist():
        raise LensError(f"float64 cannot carry this model: it is wrong on {input_label(wrong[0][0], function.bits)}")
    return model


def read_model(model: Any, bits: int | None = None) -> tuple[Terms, Weights]:
    """The terms of any one-layer attention-only model, and its weights in float64."""
    if reasons := _obstacles(model):
        raise LensError(f"this model has no linear-fractional normal form: {'; '.join(reasons)}")
    bits = model.cfg.n_ctx - 1 if bits is None else bits
    check_range("bits (by default, one less than the model's n_ctx)", bits, 1, min(limits.BITS, model.cfg.n_ctx - 1))

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", torch.float64, copy=True)[None]

    attention = model.blocks[0].attn
    W_Q, W_K, W_V, W_O = (own(getattr(attention, f"W_{name}")) for name in "QKVO")
    b_Q, b_K, b_V, b_O = (own(getattr(attention, f"b_{name}")) for name in "QKVO")
    # A single logit is the second of two, the first being zero.
    W_U, b_U = (torch.nn.functional.pad(own(t), (2 - t.shape[-1], 0)) for t in (model.unembed.W_U, model.unembed.b_U))
    scale = float(attention.attn_scale)
    weights = Weights(own(model.W_E[:3]), own(model.W_pos[: bits + 1]), W_Q / scale, W_K, W_V, W_O, W_U, b_U)

    # The biases are the weights of one more residual dimension, which is 1 for every token.
    pad = torch.nn.functional.pad
    with_biases = Weights(
        pad(weights.W_E, (0, 1), value=1.0),
        pad(weights.W_pos, (0, 1)),
        torch.cat([weights.W_Q, b_Q[:, :, None] / scale], dim=2),
        torch.cat([W_K, b_K[:, :, None]], dim=2),
        torch.cat([W_V, b_V[:, :, None]], dim=2),
        pad(W_O, (0, 1)),
        pad(W_U, (0, 0, 0, 1)),
        b_U + b_O @ W_U[0],
    )
    return token_terms(with_biases), weights


def _obstacles(model: Any) -> list[str]:
    from lnf_lens.models.hooked import HookedTransformer

    if not isinstance(model, HookedTransformer):
        return [f"it is a {type(model).__name__}, not a one-layer HookedTransformer"]
    cfg = model.cfg
    found = {
        f"it has {cfg.n_layers} layers, not 1": cfg.n_layers != 1,
        "it has an MLP": not cfg.attn_only,
        "it has layer norm": cfg.normalization_type is not None or cfg.post_embedding_ln or cfg.use_qk_norm,
        f"its positions are {cfg.positional_embedding_type}, not added": cfg.positional_embedding_type != "standard",
        f"it has {cfg.d_vocab} tokens, too few for 0, 1 and the query": cfg.d_vocab < 3,
        f"it has {cfg.d_vocab_out} output logits, not 1 or 2": cfg.d_vocab_out > 2,
        "its attention is local": cfg.use_local_attn,
        "it caps its scores or logits": max(cfg.attn_scores_soft_cap, cfg.output_logits_soft_cap) > 0,
        "it clips, rescales or sinks its attention": cfg.clip_qkv or cfg.use_logn_attn or cfg.use_attention_sinks,
        "its weights are not finite": not all(weight.isfinite().all() for weight in model.parameters()),
    }
    return [reason for reason, holds in found.items() if holds]
