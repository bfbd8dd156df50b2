"""The logits of some variants, computed only as far as a metric asks, and always in float32 or wider.

A logit of 100 has steps of 0.5 in bfloat16, which is more than most effects.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.models.adapter import Adapter

_VOCABULARY_BLOCK = 2048


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Logits:
    """Logits that are at hand, as the plain path has them: `vectors` are the logits themselves."""

    vectors: Float[Tensor, "example variant slot width"]

    @property
    def vocabulary_size(self) -> int:
        return self.vectors.shape[-1]

    @staticmethod
    def joined(parts: Sequence["Logits"]) -> "Logits":
        """The variants of several runs of one batch."""
        return replace(parts[0], vectors=torch.cat([part.vectors for part in parts], dim=1))

    def part(self, examples: Tensor | slice, variants: slice) -> Self:
        return replace(self, vectors=self.vectors[examples, variants])

    def columns(self, ids: Int[Tensor, "example column"]) -> Float[Tensor, "example variant slot column"]:
        return self.vectors.take_along_dim(ids[:, None, None].to(self.vectors.device), dim=3)

    def blocks(self, vectors: Float[Tensor, "*row width"]) -> Iterator[Float[Tensor, "*row block"]]:
        """The whole vocabulary for some of the `vectors`, a piece at a time. The caller may write over the pieces."""
        yield vectors.clone()

    def whole(self, vectors: Float[Tensor, "*row width"]) -> Float[Tensor, "*row vocab"]:
        """The whole vocabulary for some of the `vectors`. The caller may write over it, as a user's metric might."""
        return vectors.clone()


@dataclass(frozen=True)
class Unembedded(Logits):
    """Logits yet to be computed: `vectors` are the final norm's outputs."""

    adapter: Adapter

    @classmethod
    def of(cls, adapter: Adapter, resid: Float[Tensor, "example variant slot d_model"]) -> "Unembedded":
        hidden = adapter.final_norm(resid.flatten(1, 2)).view_as(resid)
        return cls(at_least_float32(hidden).to(adapter.unembedding()[0].device), adapter)

    @property
    def vocabulary_size(self) -> int:
        return len(self.adapter.unembedding()[1])

    def columns(self, ids: Int[Tensor, "example column"]) -> Float[Tensor, "example variant slot column"]:
        weight, bias = self.adapter.unembedding()
        ids = ids.to(weight.device)
        products = torch.einsum("evsd,ecd->evsc", self.vectors, weight[ids].to(self.vectors.dtype))
        return self._capped(products + bias[ids][:, None, None])

    def blocks(self, vectors: Float[Tensor, "*row width"]) -> Iterator[Float[Tensor, "*row block"]]:
        return map(self._capped, _unembedded_blocks(self.adapter, vectors))

    def whole(self, vectors: Float[Tensor, "*row width"]) -> Float[Tensor, "*row vocab"]:
        weight, bias = self.adapter.unembedding()
        if weight.dtype == vectors.dtype:
            return self._capped(torch.nn.functional.linear(vectors, weight, bias))
        return torch.cat(list(self.blocks(vectors)), dim=-1)

    def _capped(self, logits: Tensor) -> Tensor:
        cap = self.adapter.soft_cap
        return cap * torch.tanh(logits / cap) if cap else logits


def _unembedded_blocks(
    adapter: Adapter, hidden: Float[Tensor, "*row d_model"]
) -> Iterator[Float[Tensor, "*row block"]]:
    """A block of the vocabulary at a time stays in the cache, and the weights are never widened whole."""
    weight, bias = adapter.unembedding()
    for weights, biases in zip(weight.split(_VOCABULARY_BLOCK), bias.split(_VOCABULARY_BLOCK), strict=True):
        yield torch.nn.functional.linear(hidden, weights.to(hidden.dtype), biases.to(hidden.dtype))


@contextmanager
def wide_logits(adapter: Adapter) -> Iterator[None]:
    """Inside, the model's ordinary forward pass unembeds as `Unembedded` does. Users' hooks still act."""
    if adapter.dtype.itemsize >= 4:
        yield
        return
    inputs: list[Tensor] = []

    def keep_input(module: object, arguments: object, hidden: Tensor) -> None:
        inputs.append(hidden)

    def replace_output(module: object, arguments: object, logits: Tensor) -> Tensor:
        hidden = at_least_float32(inputs.pop()).to(logits.device)
        return torch.cat(list(_unembedded_blocks(adapter, hidden)), dim=-1)

    with (
        adapter.hook_point("unembed.hook_in").register_forward_hook(keep_input),
        adapter.hook_point("unembed.hook_out").register_forward_hook(replace_output, prepend=True),
    ):
        yield
