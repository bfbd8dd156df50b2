"""The Boolean model as a `HookedTransformer`: built from weights, and read back into its terms."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.normal_form.terms import Terms, Weights, token_terms
from lnf_lens.errors import LensError, check_range

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

_QUERY_TOKEN = 2
# The module that holds each weight outside the attention layer.
_HOMES = {"W_E": "embed", "W_pos": "pos_embed", "W_U": "unembed", "b_U": "unembed"}


def build_model(weights: Weights) -> "HookedTransformer":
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
    state = {}
    for name, weight in weights._asdict().items():
        home = _HOMES.get(name, "blocks.0.attn")
        state[f"{home}.{name}"] = weight[0]
    model = build_hooked(config, state)
    for name in ("b_Q", "b_K", "b_V", "b_O"):
        getattr(model.blocks[0].attn, name).requires_grad_(False)
    return model


def checked_model(model: "HookedTransformer", function: BooleanFunction) -> "HookedTransformer":
    """`model`, once its own forward pass has given the whole truth table."""
    bits = torch.from_numpy(function.inputs).long()
    tokens = pad(bits, (0, 1), value=_QUERY_TOKEN)
    batch_size = 1 + 2**12 // model.cfg.n_heads
    with torch.no_grad():
        logits = torch.cat([model(batch)[:, -1] for batch in tokens.split(batch_size)])
    is_wrong = (logits[:, 1] > logits[:, 0]) != torch.tensor(function.table)
    if is_wrong.any():
        first = int(is_wrong.nonzero()[0])
        raise LensError(f"float64 cannot carry this model: it is wrong on {input_label(first, function.bits)}")
    return model


def read_model(model: "HookedTransformer", bits: int | None = None) -> tuple[Terms, Weights]:
    """The terms of any one-layer attention-only model, and its weights in float64."""
    from lnf_lens.models.hooked import HookedTransformer

    if not isinstance(model, HookedTransformer):
        raise LensError(
            f"this reads a one-layer HookedTransformer, not a {type(model).__name__}; for any other model with one "
            "attention layer, give its tensors to LNF.from_weights"
        )
    if reasons := _obstacles(model):
        raise LensError(f"this model has no linear-fractional normal form: {'; '.join(reasons)}")
    bits = model.cfg.n_ctx - 1 if bits is None else bits
    check_range("bits (by default, one less than the model's n_ctx)", bits, 1, min(limits.BITS, model.cfg.n_ctx - 1))

    attention = model.blocks[0].attn
    scale = float(attention.attn_scale)
    weights = Weights(
        W_E=_as_one_run(model.W_E[:3]),
        W_pos=_as_one_run(model.W_pos[: bits + 1]),
        W_Q=_as_one_run(attention.W_Q) / scale,
        W_K=_as_one_run(attention.W_K),
        W_V=_as_one_run(attention.W_V),
        W_O=_as_one_run(attention.W_O),
        W_U=_with_two_logits(_as_one_run(model.unembed.W_U)),
        b_U=_with_two_logits(_as_one_run(model.unembed.b_U)),
    )
    b_Q = _as_one_run(attention.b_Q) / scale
    b_K = _as_one_run(attention.b_K)
    b_V = _as_one_run(attention.b_V)
    b_O = _as_one_run(attention.b_O)

    # The biases are the weights of one more residual dimension, which is 1 for every token.
    with_biases = Weights(
        W_E=pad(weights.W_E, (0, 1), value=1.0),
        W_pos=pad(weights.W_pos, (0, 1)),
        W_Q=torch.cat([weights.W_Q, b_Q[:, :, None]], dim=2),
        W_K=torch.cat([weights.W_K, b_K[:, :, None]], dim=2),
        W_V=torch.cat([weights.W_V, b_V[:, :, None]], dim=2),
        W_O=pad(weights.W_O, (0, 1)),
        W_U=pad(weights.W_U, (0, 0, 0, 1)),
        b_U=weights.b_U + b_O @ weights.W_U[0],
    )
    return token_terms(with_biases), weights


def _as_one_run(tensor: Tensor) -> Tensor:
    """A float64 copy on the CPU, with a `run` axis in front."""
    return tensor.detach().to("cpu", torch.float64, copy=True)[None]


def _with_two_logits(unembedding: Tensor) -> Tensor:
    """A single logit is the second of two, the first being zero."""
    return pad(unembedding, (2 - unembedding.shape[-1], 0))


def _obstacles(model: "HookedTransformer") -> list[str]:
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
