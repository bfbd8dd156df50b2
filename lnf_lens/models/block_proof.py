"""Proves that calling a model's blocks ourselves gives what its ordinary forward pass gave.

Each block gets the watched tokens out of order, behind cached keys that it must not see. So it passes only if it
takes positions and visibility from our arguments alone, as the fast path needs.
"""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.models.adapter import Adapter
from lnf_lens.models.block_calls import NARROW_WINDOW, BlockCalls, CannotPack, Watched, learn, sees, stream_of, watch
from lnf_lens.models.devices import is_out_of_memory
from lnf_lens.models.norms import through
from lnf_lens.models.rounding import NOISE_MULTIPLE, nudge

# As a share of a token's norm, by bytes per number.
_TOLERANCE = {8: 1e-6, 4: 2e-4, 2: 0.05}
_PATTERN, _Z = "attn.hook_pattern", "attn.hook_z"
_BY_TOKEN = (_Z, "attn.hook_q", "attn.hook_k", "attn.hook_v", "mlp.hook_post", "hook_attn_out", "hook_mlp_out")


def proved_calls(adapter: Adapter) -> BlockCalls | str:
    """How to call this model's blocks, or why that can't be done."""
    try:
        with adapter.inference(kernels=False):
            watched = watch(adapter)
            calls = learn(adapter, watched)
            _prove(adapter, calls, watched)
    except CannotPack as reason:
        return str(reason)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return f"its blocks can't be called one by one ({type(error).__name__})"
    return calls


def _prove(adapter: Adapter, calls: BlockCalls, watched: Watched) -> None:
    in_order = torch.arange(watched.tokens.shape[1], device=adapter.device)
    positions = torch.stack([in_order.flip(0), in_order.roll(3)])
    embedded = calls.embed(adapter.model, watched.tokens[0, positions], positions)
    stream = watched.blocks[0].args[0]
    _compare(adapter, embedded, _at(stream, positions), "its embedding is more than tokens and positions")
    for layer, seen in enumerate(watched.blocks):
        _compare(adapter, seen.args[0], stream, "it changes the stream between blocks")
        entering, stream = _at(seen.args[0], positions), stream_of(seen.output)
        found = _shuffled_block(adapter, calls, layer, entering, positions)
        if _agree(adapter, found, _at(stream, positions)):
            continue
        # Some blocks, such as Pythia's, magnify rounding a thousandfold. A change in the last bit shows by how much.
        nudged = _shuffled_block(adapter, calls, layer, nudge(entering), positions)
        if not _agree(adapter, found, _at(stream, positions), noise=_distance(nudged, found).max().item()):
            raise CannotPack(f"block {layer} depends on how the tokens are laid out")

    unembed = adapter.model.unembed
    logits = unembed(through(adapter.final_norm_module, stream) * calls.logit_scale)
    if adapter.soft_cap:
        logits = adapter.soft_cap * torch.tanh(logits / adapter.soft_cap)
    _compare(adapter, logits, watched.logits, "its logits are more than a norm, a product and a scale or cap")


def _at(stream: Float[Tensor, "1 pos d_model"], positions: Int[Tensor, "batch pos"]) -> Tensor:
    return stream[0, positions.to(stream.device)]


def _shuffled_block(
    adapter: Adapter, calls: BlockCalls, layer: int, resid: Tensor, positions: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos d_model"]:
    device = adapter.block_device(layer)
    resid, positions = resid.to(device), positions.to(device)
    visible = sees(positions, NARROW_WINDOW if calls.blocks[layer].has_window else None)
    behind_decoys = torch.cat([torch.zeros_like(visible), visible], dim=2)
    extensions: list[Tensor] = []
    fired: list[tuple[str, torch.Size]] = []

    def extend(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        extensions.append(keys)
        return torch.cat([keys, keys], dim=2), torch.cat([-values, values], dim=2)

    def note(name: str, activation: Tensor, hook: Any) -> None:
        fired.append((name, activation.shape))

    names = [name for name in (_PATTERN, *_BY_TOKEN) if adapter.has_hook(f"blocks.{layer}.{name}")]
    with adapter.hooked((f"blocks.{layer}.{name}", partial(note, name)) for name in names):
        output = calls.run(adapter.model, layer, resid, positions, behind_decoys, extend)
    if len(extensions) != 1:
        raise CannotPack(f"block {layer} does not attend once to cached keys and values")
    _check_hooks(names, fired, behind_decoys.shape, adapter.n_heads)
    return output


def _check_hooks(names: list[str], fired: list[tuple[str, torch.Size]], mask_shape: torch.Size, heads: int) -> None:
    """The fast path edits at these hooks, and does not look again whether an edit could act."""
    batch, queries, keys = mask_shape
    order, shapes = [name for name, _ in fired], dict(fired)
    for name in names:
        axes = (batch, heads, queries, keys) if name == _PATTERN else (batch, queries)
        if order.count(name) != 1 or shapes[name][: len(axes)] != axes:
            raise CannotPack(f"its {name} does not fire once for each token")
    if _PATTERN in order and _Z in order and order.index(_PATTERN) > order.index(_Z):
        raise CannotPack(f"its {_PATTERN} fires after the pattern is used")


def _compare(adapter: Adapter, found: Tensor, expected: Tensor, otherwise: str) -> None:
    if not _agree(adapter, found, expected):
        raise CannotPack(otherwise)


def _agree(adapter: Adapter, found: Tensor, expected: Tensor, noise: float = 0) -> bool:
    distance = _distance(found, expected)
    # In half precision, rounding alone sends a few tokens to other experts, so its noise would excuse anything.
    if adapter.dtype.itemsize < 4:
        return bool(distance.median() <= _TOLERANCE[2])
    return bool(distance.max() <= max(_TOLERANCE[adapter.dtype.itemsize], NOISE_MULTIPLE * noise))


def _distance(found: Tensor, expected: Tensor) -> Float[Tensor, "batch pos"]:
    """As a share of each token's norm."""
    found, expected = found.cpu().double(), expected.cpu().double()
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=torch.finfo(torch.float64).tiny)
