"""From coefficients to a head's terms, and from terms to weights."""

import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.boolean.normal_form.terms import Weights

PerBit = Float[Tensor, "head bit"]
PerHead = Float[Tensor, " head"]
PerToken = Float[Tensor, "head token"]


def inadmissible(A: PerBit, C: PerBit, d: PerHead) -> list[str]:
    """Every reason why these are not the coefficients of attention heads."""

    def one_sign(rows: PerBit) -> Tensor:
        return (rows.sign() == rows[:, :1].sign()).all(1)

    conditions = {
        "the denominator is not positive on the whole cube": d + C.clamp(max=0).sum(1) > 0,
        "the entries of C are not all positive, all negative or all zero": one_sign(C),
        "C is zero, and the entries of A are not all positive, all negative or all zero": C.any(1) | one_sign(A),
    }
    return [
        f"head {head}: {problem}" for head in range(len(d)) for problem, holds in conditions.items() if not holds[head]
    ]


def terms_from_coefficients(A: PerBit, b: PerHead, C: PerBit, d: PerHead) -> tuple[PerToken, PerToken]:
    """`log s` and `v` of heads that give bit i the weight ρ_i α^x and the value m_i + δx, and the query γ and η/γ."""
    b, d = b[:, None], d[:, None]
    bits = A.shape[1]
    total_slope = C.sum(1, keepdim=True).abs()

    # The denominator rises with the bits where C > 0, and falls where C < 0.
    # γ is d − Σρ, in a form that doesn't cancel.
    rising = C[:, :1] > 0
    alpha = torch.where(rising, 2 + total_slope / d, (d - total_slope) / (2 * d))
    rho = C / (alpha - 1)
    gamma = torch.where(rising, d, d - total_slope) / (d + total_slope) * d
    m = A / C

    # With C = 0, half of the attention is the query's, and the bits share the rest in proportion to A.
    flat = C[:, :1] == 0
    share = torch.where(A == 0, 1 / bits, A / A.sum(1, keepdim=True))
    alpha = torch.where(flat, 1.0, alpha)
    rho = torch.where(flat, share * d / 2, rho)
    gamma = torch.where(flat, d / 2, gamma)
    m = torch.where(flat, 0.0, m)
    delta = torch.where(flat, 2 * A.sum(1, keepdim=True) / d, 0.0)

    eta = b - (rho * m).sum(1, keepdim=True)
    log_s = torch.cat([rho.log(), rho.log() + alpha.log(), gamma.log()], dim=1)
    v = torch.cat([m, m + delta, eta / gamma], dim=1)
    return log_s, v


def weights_from_terms(log_s: PerToken, v: PerToken, c: Float[Tensor, ""]) -> Weights:
    """The residual stream holds a constant 1 for the queries, the output, and each head's log-weight and value."""
    if not len(log_s):
        # A HookedTransformer needs a head, so a constant function gets one that writes nothing.
        log_s = v = log_s.new_zeros(1, log_s.shape[1])
    heads, bits = len(log_s), log_s.shape[1] // 2
    # Each token's embedding: two dimensions that are still empty, then every head's logit, then every head's value.
    terms_by_token = torch.cat([log_s, v]).T
    embeddings = torch.nn.functional.pad(terms_by_token, (2, 0))
    zeros, ones, query = embeddings.split([bits, bits, 1])
    basis = torch.eye(2 + 2 * heads, dtype=torch.float64)
    constant, output, keys, values = basis.split([1, 1, heads, heads])
    weights = Weights(
        W_E=torch.cat([0 * constant, (ones - zeros).mean(0, keepdim=True), constant]),
        W_pos=torch.cat([zeros, query]),
        W_Q=constant.expand(heads, -1)[..., None],
        W_K=keys[..., None],
        W_V=values[..., None],
        W_O=output.expand(heads, -1)[:, None],
        W_U=torch.cat([0 * output, output]).T,
        b_U=torch.stack([0 * c, c]),
    )
    return Weights(*(weight[None] for weight in weights))
