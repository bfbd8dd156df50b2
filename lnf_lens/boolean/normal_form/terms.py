"""The normal form's arithmetic, shared by the trainer and by `LNF`.

A model on n bits meets only 2n+1 embedded tokens: a 0 at each position, a 1 at each position, and the query. The
`token` axis is in that order. A head is its attention logit `log_s` and its readout value `v` for each of them.
"""

from typing import Any, NamedTuple

import torch
from einops import repeat
from jaxtyping import Float, Shaped
from torch import Tensor

# Up to this many nats, weights relative to a head's largest stay far from float64's underflow, in gradients too.
_SAFE_SPREAD = 500.0


class Weights(NamedTuple):
    """The trained tensors under TransformerLens's names, for a stack of runs."""

    W_E: Float[Tensor, "run 3 d_model"]
    W_pos: Float[Tensor, "run pos d_model"]
    W_Q: Float[Tensor, "run head d_model d_head"]
    W_K: Float[Tensor, "run head d_model d_head"]
    W_V: Float[Tensor, "run head d_model d_head"]
    W_O: Float[Tensor, "run head d_head d_model"]
    W_U: Float[Tensor, "run d_model 2"]
    b_U: Float[Tensor, "run 2"]


class Terms(NamedTuple):
    """Each head's attention logit and readout value for each token, and the score's constant."""

    log_s: Float[Tensor, "run head token"]
    v: Float[Tensor, "run head token"]
    c: Float[Tensor, " run"]


def token_terms(weights: Weights) -> Terms:
    """The terms that these weights give, differentiably.

    It takes matrix-vector products only: the QK and OV circuits are never formed.
    """
    W_E, W_pos, W_Q, W_K, W_V, W_O, W_U, b_U = weights
    zero_tokens = W_E[:, :1] + W_pos[:, :-1]
    one_tokens = W_E[:, 1:2] + W_pos[:, :-1]
    query_token = W_E[:, 2:] + W_pos[:, -1:]
    tokens = torch.cat([zero_tokens, one_tokens, query_token], dim=1)

    query = tokens[:, -1]
    readout = W_U[..., 1] - W_U[..., 0]
    query_row = repeat(query, "run d_model -> run head 1 d_model", head=W_Q.shape[1])
    readout_row = repeat(readout, "run d_model -> run head 1 d_model", head=W_Q.shape[1])

    # A token's logit and its value are its dot products with these two directions of the residual stream.
    key_direction = _times_transpose(_times(query_row, W_Q), W_K)[:, :, 0]
    value_direction = _times_transpose(_times_transpose(readout_row, W_O), W_V)[:, :, 0]
    directions = torch.cat([key_direction, value_direction], dim=1)
    log_s, v = (directions @ tokens.mT).chunk(2, dim=1)

    # The query token also reaches the logits directly, past the heads.
    c = (query * readout).sum(-1) + b_U[:, 1] - b_U[:, 0]
    return Terms(log_s, v, c)


def _times(row: Tensor, matrix: Tensor) -> Tensor:
    return _RowProduct.apply(row, matrix, False)


def _times_transpose(row: Tensor, matrix: Tensor) -> Tensor:
    return _RowProduct.apply(row, matrix, True)


class _RowProduct(torch.autograd.Function):
    """`row @ matrix`, or `row @ matrix.mT`, with the usual gradients.

    The matrix's gradient is an outer product. Broadcasting gives it in one pass and in the matrix's own layout, where
    autograd would take a batch of matrix products and transpose it.
    """

    @staticmethod
    def forward(ctx: Any, row: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(row, matrix)
        ctx.transposed = transposed
        return row @ (matrix.mT if transposed else matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        row, matrix = ctx.saved_tensors
        if ctx.transposed:
            return gradient @ matrix, gradient.mT * row, None
        return gradient @ matrix.mT, row.mT * gradient, None


def token_positions(bits: int) -> list[int]:
    """Where each token stands in the input, counted from 0."""
    return [*range(bits), *range(bits), bits]


def presence(x: Shaped[Tensor, "input bit"]) -> Float[Tensor, "input token"]:
    """1 for the n+1 tokens that each input consists of."""
    return torch.cat([1 - x, x, torch.ones_like(x[:, :1])], dim=1).double()


def attention(
    log_s: Float[Tensor, "*heads token"], present: Float[Tensor, "input token"]
) -> Float[Tensor, "*heads input token"]:
    """Each input's own softmax, which is exact however far the logits spread."""
    return (log_s[..., None, :] + present.log()).softmax(-1)


def head_outputs(
    log_s: Float[Tensor, "*heads token"], v: Float[Tensor, "*heads token"], present: Float[Tensor, "input token"]
) -> Float[Tensor, "*heads input"]:
    """φ = Σ s·v / Σ s over the tokens present. Each head takes the route that its own spread allows."""
    relative = log_s - log_s.detach().amax(-1, keepdim=True)
    saturated = relative.detach().amin(-1) < -_SAFE_SPREAD
    any_saturated = bool(saturated.any())
    # Saturated heads get harmless logits here, and their true outputs below.
    safe = relative.masked_fill(saturated[..., None], 0) if any_saturated else relative
    s = safe.exp()
    # A product for each run: in one large product, a row's rounding depends on its place among the others.
    present_by_run = present.T.expand(*s.shape[:-2], -1, -1)
    sums = torch.cat([s * v, s], dim=-2) @ present_by_run
    numerators, denominators = sums.chunk(2, dim=-2)
    outputs = numerators / denominators
    if any_saturated:
        exact = (attention(relative[saturated], present) * v[saturated][:, None]).sum(-1)
        outputs = outputs.index_put((saturated,), exact)
    return outputs
