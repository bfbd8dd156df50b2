"""Random and planted Boolean models."""

import torch

import lnf_lens as ll
from lnf_lens.models.hooked import build_hooked


def random_model(seed, bits=3, heads=3, sharpness=1.0, **options):
    """Every weight and bias is random. `sharpness` scales the attention logits."""
    config = {"n_layers": 1, "d_model": 6, "d_head": 4, "n_heads": heads, "n_ctx": bits + 1, "d_vocab": 3}
    config |= {"d_vocab_out": 2, "attn_only": True, "normalization_type": None, "dtype": torch.float64}
    model = build_hooked(config | options, {})
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(0.5 * torch.randn(weight.shape, generator=generator) * (sharpness if "_Q" in name else 1))
    return model


@torch.no_grad()
def model_scores(model, bits):
    logits = model(ll.Prompts.from_function(ll.BooleanFunction.parse(f"parity:{bits}")).tokens)[:, -1]
    return logits[:, -1] - (logits[:, 0] if logits.shape[1] == 2 else 0)


def planted(*extra):
    """XOR as −13.25 − 29/(1 + t) + 84/(2 + t) in the Hamming weight t, with more heads (A, b, C, d)."""
    heads = [([0, 0], -29, [1, 1], 1), ([0, 0], 84, [1, 1], 2), *extra]
    constant = sum(b / d for _, b, _, d in extra)
    return ll.LNF.from_coefficients(*zip(*heads, strict=True), -13.25 - constant).to_model()
