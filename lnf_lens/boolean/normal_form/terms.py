"""The normal form's arithmetic, shared by the trainer and by `LNF`.

A model on n bits meets only 2n+1 embedded tokens: a 0 at each position, a 1 at each position, and the query. The
`token` axis is in that order. A head is its attention logit `log_s` and its readout value `v` for each of them.
"""

from typing import Any, NamedTuple

import torch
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
    log_s: Float[Tensor, "run head token"]
    v: Float[Tensor, "run head token"]
    c: Float[Tensor, " run"]


def token_terms(weights: Weights) -> Terms:
    """Matrix-vector products only: the QK and OV circuits are never formed."""
    W_E, W_pos, W_Q, W_K, W_V, W_O, W_U, b_U = weights
    tokens = torch.cat([W_E[:, :1] + W_pos[:, :-1], W_E[:, 1:2] + W_pos[:, :-1], W_E[:, 2:] + W_pos[:, -1:]], dim=1)
    query, readout = tokens[:, -1], W_U[..., 1] - W_U[..., 0]
    query_row, readout_row = (vector[:, None, None].expand(-1, W_Q.shape[1], -1, -1) for vector in (query, readout))
    key_direction = _Product.apply(_Product.apply(query_row, W_Q, False), W_K, True)[:, :, 0]
    value_direction = _Product.apply(_Product.apply(readout_row, W_O, True), W_V, True)[:, :, 0]
    log_s, v = (torch.cat([key_direction, value_direction], dim=1) @ tokens.mT).chunk(2, dim=1)
    return Terms(log_s, v, (query * readout).sum(-1) + b_U[:, 1] - b_U[:, 0])


class _Product(torch.autograd.Function):
    """`row @ matrix`, or `row @ matrix.mT`, for a matrix that is a leaf.

    Its gradient is added straight into `matrix.grad`. A fresh tensor each step would cost more in page faults than
    all the arithmetic.
    """

    @staticmethod
    def forward(ctx: Any, row: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(row, matrix)
        ctx.transposed = transposed
        return row @ (matrix.mT if transposed else matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        row, matrix = ctx.saved_tensors
        outer = (gradient.mT, row) if ctx.transposed else (row.mT, gradient)
        if matrix.grad is None:
            matrix.grad = torch.zeros_like(matrix)
        matrix.grad.addcmul_(*outer)
        return gradient @ (matrix if ctx.transposed else matrix.mT), None, None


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
    s = (relative.masked_fill(saturated[..., None], 0) if any_saturated else relative).exp()
    # A product for each run: in one large product, a row's rounding depends on its place among the others.
    sums = torch.cat([s * v, s], dim=-2) @ present.T.expand(*s.shape[:-2], -1, -1)
    outputs = torch.div(*sums.chunk(2, dim=-2))
    if any_saturated:
        exact = (attention(relative[saturated], present) * v[saturated][:, None]).sum(-1)
        outputs = outputs.index_put((saturated,), exact)
    return outputs
