"""Paths, direct effects and circuits take the stream for a sum of parts. This checks that on the model at hand."""

import torch
from torch import Tensor

from lnf_lens.engine.logits import Unembedded
from lnf_lens.engine.plain import PlainRun
from lnf_lens.engine.sites import ATTENTION, HEAD, MLP, RESID, RESID_POST, SITES, Tap
from lnf_lens.engine.targets import Targets
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter
from lnf_lens.models.devices import is_out_of_memory
from lnf_lens.prompts.prompts import Prompts

_TOKENS = 3
# As a share of an activation's norm, by bytes per number.
_TOLERANCE = {8: 1e-5, 4: 1e-3, 2: 0.05}


def check_additive(adapter: Adapter, use: str) -> None:
    """Raise unless a block adds its heads' and its MLP's outputs to the stream, just as the adapter computes them."""
    if adapter.has_own_hooks:
        raise LensError(f"{use} would go around the model's hooks; remove them, or pass a recipe as given=")
    if not is_additive(adapter):
        raise LensError(
            f"{use} needs blocks that add their heads' and MLP's outputs to the stream, and this model's don't"
        )


def is_additive(adapter: Adapter) -> bool:
    is_packed = adapter.why_not_packed() is None
    return (is_packed and adapter.packed_means_additive) or bool(adapter.examined(_adds_up))


def _adds_up(adapter: Adapter) -> bool:
    ids = torch.arange(min(_TOKENS, adapter.n_ctx))[None] % adapter.d_vocab
    prompts = Prompts.of_ids(ids, ids[:, :1])
    sites = [RESID, HEAD, ATTENTION, RESID_POST, *(SITES[name] for name in "qkv"), *([MLP] if adapter.has_mlps else [])]
    layers, pairs = range(adapter.n_layers), []
    run = PlainRun(adapter, prompts, Targets.of(prompts), [])
    with adapter.inference(kernels=False):
        readings = run.read([Tap(site, layer) for layer in layers for site in sites], [[]])
        try:
            for layer in layers:
                seen = {site.component: readings[Tap(site, layer)][:, 0] for site in sites}
                pairs += _expected_and_found(adapter, layer, seen)
            top = Unembedded.of(adapter, readings[Tap(RESID_POST, layers[-1])])
            pairs.append((top.whole(top.vectors), run.logits([[]]).vectors))
        except (AttributeError, TypeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return False
    tolerance = _TOLERANCE[adapter.dtype.itemsize]
    on_host = [(expected.cpu().double(), found.cpu().double()) for expected, found in pairs]
    return not any((found - expected).norm() > tolerance * found.norm() for expected, found in on_host)


def _expected_and_found(adapter: Adapter, layer: int, seen: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    seen = {name: values.to(adapter.block_device(layer)) for name, values in seen.items()}
    pairs = [(adapter.project(layer, name, seen["resid"]), seen[name]) for name in "qkv"]
    pairs.append((adapter.attention_output(layer, seen["head"]), seen["attn"]))
    middle = seen["resid"] + seen["attn"]
    if adapter.has_mlps:
        pairs.append((adapter.mlp_output(layer, seen["resid"] if adapter.is_parallel(layer) else middle), seen["mlp"]))
    return [*pairs, (middle + seen.get("mlp", 0), seen["resid_post"])]
