"""Each head's own share of a block: what it writes to the stream, and what it reads from a stream of its own."""

from collections.abc import Sequence
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.circuits.suffix import PerHead
from lnf_lens.engine.logits import at_least_float32
from lnf_lens.models.adapter import Adapter
from lnf_lens.models.norms import LinearNorm

Streams = Float[Tensor, "_part row d_model"]


class HeadParts:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.norm_before = cache(lambda layer: adapter.linear_norm(adapter.norms(layer).before_attention, layer))
        self._norm_after = cache(lambda layer: adapter.linear_norm(adapter.norms(layer).after_attention, layer))

    def changes(self, layer: int, z: PerHead, other_z: PerHead, heads: Sequence[int]) -> Streams:
        """How these heads' writes for `z` differ from those for `other_z`."""
        norm = self._norm_after(layer)
        if norm.eps is None:
            return self._written(layer, at_least_float32(z) - at_least_float32(other_z), heads)
        return self._normed_writes(layer, z, heads, norm) - self._normed_writes(layer, other_z, heads, norm)

    def _written(self, layer: int, z: PerHead, heads: Sequence[int]) -> Streams:
        weights = _of_heads(self._adapter.output_weights(layer), heads)
        return torch.bmm(_of_heads(z.transpose(0, 1), heads), weights.to(z.dtype))

    def _normed_writes(self, layer: int, z: PerHead, heads: Sequence[int], norm: LinearNorm) -> Streams:
        """Each head's share of the normed output, at this run's own scale. The heads share the bias equally."""
        every_head, bias = range(self._adapter.n_heads), self._adapter.output_bias(layer)
        writes = self._written(layer, at_least_float32(z), every_head)
        if bias is not None:
            writes = writes + bias / len(every_head)
        return norm.share(_of_heads(writes, heads), norm.scale(writes.sum(0)))

    def weights(self, layer: int, name: str, heads: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """The slices of "q", "k" or "v" that these query heads use: [head, d_head, d_model], and [head, d_head]."""
        weight, bias = self._adapter.input_weights(layer, name)
        group_size = self._adapter.n_heads // len(weight)
        groups = [head // group_size for head in heads]
        return at_least_float32(_of_heads(weight, groups)), None if bias is None else _of_heads(bias, groups)

    def project(self, layer: int, name: str, heads: Sequence[int], streams: Streams) -> PerHead:
        """The query, key or value of each of these heads, from its own stream."""
        weight, bias = self.weights(layer, name, heads)
        projected = torch.bmm(self.norm_before(layer)(streams), weight.mT)
        return (projected if bias is None else projected + bias[:, None]).transpose(0, 1)


def _of_heads(by_head: Tensor, heads: Sequence[int]) -> Tensor:
    """With no copy where all are wanted."""
    return by_head if list(heads) == list(range(len(by_head))) else by_head[list(heads)]
