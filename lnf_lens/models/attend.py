"""One layer's attention alone, on queries, keys and values that we supply. The model's own module computes it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lnf_lens.models.adapter import Adapter, Extend

PerHead = Float[Tensor, "batch query head d_head"]


class _Attended(Exception):
    """Ends the block at z."""


def attend(
    adapter: Adapter,
    layer: int,
    q: PerHead,
    k: Float[Tensor, "batch query key_head d_head"],
    v: Float[Tensor, "batch query key_head d_head"],
    key_positions: Int[Tensor, "batch key"],
    visible: Bool[Tensor, "batch query key"],
    extend: Extend,
) -> PerHead:
    """z, where `hook_q`, `hook_k` and `hook_v` hold these. There is a key and a value for each group, or for each head.

    Attention has room for only one key a group. For more, it runs on copies of the batch: copy c holds each group's
    c-th key and value, and gives the z of each group's c-th head.
    """
    copies = adapter.group_size
    if copies == 1 or k.shape[2] < adapter.n_heads:
        return _z(adapter, layer, {"q": q, "k": k, "v": v}, key_positions, visible, extend)
    k, v = (rearrange(each, "b p (group c) d -> (c b) p group d", c=copies) for each in (k, v))
    q, key_positions, visible = (repeat(each, "b ... -> (c b) ...", c=copies) for each in (q, key_positions, visible))
    with _keys_normed_together(adapter, layer, copies):
        z = _z(adapter, layer, {"q": q, "k": k, "v": v}, key_positions, visible, extend)
    by_copy = rearrange(z, "(c b) p (group member) d -> b p group d c member", c=copies, member=copies)
    return rearrange(by_copy.diagonal(dim1=-2, dim2=-1), "b p group d member -> b p (group member) d")


def _z(
    adapter: Adapter, layer: int, inputs: dict[str, Tensor], key_positions: Tensor, visible: Tensor, extend: Extend
) -> Tensor:
    found = []

    def stop(z: Tensor, hook: Any) -> None:
        found.append(z)
        raise _Attended

    unread = inputs["q"].new_zeros(*inputs["q"].shape[:2], adapter.d_model)
    stopping = adapter.hooked([(f"blocks.{layer}.attn.hook_z", stop)])
    with adapter.supplying(layer, inputs), stopping, suppress(_Attended):
        adapter.run_block(layer, unread, key_positions, visible, extend)
    return found[0]


@contextmanager
def _keys_normed_together(adapter: Adapter, layer: int, copies: int) -> Iterator[None]:
    """OLMo norms all of a token's keys as one vector, so the copies must share one scale."""
    attention = adapter.model.blocks[layer].attn
    norm, phase = getattr(attention, "k_norm", None), getattr(attention, "_qk_norm_phase", None)
    # The bridge tells the two kinds of norm apart by their width, which it can't where there is one key.
    is_told = phase is not None and adapter.key_width > adapter.d_head
    is_joint = phase == "pre_reshape" if is_told else adapter.norms_follow(layer)
    if norm is None or not is_joint:
        yield
        return
    eps = getattr(norm, "variance_epsilon", adapter.model.cfg.eps)

    def rescale(module: Any, arguments: tuple[Tensor, ...], normed: Tensor) -> Tensor:
        own = arguments[0].square().mean(-1, keepdim=True).unflatten(0, (copies, -1))
        return normed * torch.sqrt((own + eps) / (own.mean(0) + eps)).flatten(0, 1)

    with norm.register_forward_hook(rescale):
        yield
