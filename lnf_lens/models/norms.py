"""A layer norm or an RMS norm as the linear map that it is once its scale is known."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import Module

Vectors = Float[Tensor, "*row d_model"]


class BlockNorms(NamedTuple):
    """None where the block has no such norm."""

    before_attention: Module | None
    after_attention: Module | None
    before_mlp: Module | None
    after_mlp: Module | None


def through(norm: Module | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


@dataclass(frozen=True)
class LinearNorm:
    """norm(x) = gain · centred(x) / scale(x) + bias. `eps` is None where there is no norm."""

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    centres: bool
    eps: float | None

    @classmethod
    @torch.no_grad()
    def of(cls, norm: Module | None, like: Float[Tensor, " d_model"], default_eps: float) -> "LinearNorm":
        """Found by what the module does, since models store their gains in many ways. `like` gives dtype and device."""
        if norm is None or isinstance(norm, torch.nn.Identity):
            return cls(torch.ones_like(like), torch.zeros_like(like), False, None)
        signs = torch.ones_like(like)
        signs[::2] = -1
        bias, of_constant, of_signs = norm(torch.stack([0 * signs, signs.abs(), signs])[None])[0]
        centres = bool((of_constant - bias).abs().max() < 0.01 * (of_signs - bias).abs().max())
        eps = float(getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or default_eps)
        without_gain = cls(torch.ones_like(bias), bias, centres, eps)
        signs = signs.to(bias.device)
        return cls((of_signs - bias) / without_gain.share(signs, without_gain.scale(signs)), bias, centres, eps)

    def __call__(self, x: Vectors) -> Vectors:
        if self.eps is None:
            return x
        gain, bias = self.gain.to(x.dtype), self.bias.to(x.dtype)
        if self.centres:
            return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, self.eps)
        return torch.nn.functional.rms_norm(x, gain.shape, gain, self.eps) + bias

    def centred(self, x: Vectors) -> Vectors:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def scale(self, x: Vectors) -> Float[Tensor, "*row 1"]:
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        return (self.centred(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def share(self, part: Vectors, scale: Tensor) -> Vectors:
        """What one part of a sum adds to the norm's output, at the scale of the whole sum."""
        return self.gain * self.centred(part) / scale
