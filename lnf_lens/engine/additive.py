"""Paths, direct effects and circuits take the stream for a sum of parts. This checks that on the model at hand."""

import torch
from torch import Tensor

from lnf_lens.engine.plain import PlainRun
from lnf_lens.engine.sites import ATTENTION, HEAD, MLP, RESID, RESID_POST, SITES, Tap
from lnf_lens.engine.targets import Targets
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.prompts import Prompts

_TOKENS = 3
# As a share of an activation's norm, by bytes per number.
_TOLERANCE = {8: 1e-5, 4: 1e-3, 2: 0.05}


def check_additive(adapter: Adapter, use: str) -> None:
    """Raise unless a block adds its heads' and its MLP's outputs to the stream, just as the adapter computes them."""
    if adapter.has_own_hooks:
        raise LensError(f"{use} would go around the model's hooks; remove them, or pass a recipe as given=")
    if adapter.why_not_packed() is None:
        return
    ids = torch.arange(min(_TOKENS, adapter.n_ctx))[None] % adapter.d_vocab
    prompts = Prompts.of_ids(ids, ids[:, :1])
    sites = [RESID, HEAD, ATTENTION, RESID_POST, *(SITES[name] for name in "qkv"), *([MLP] if adapter.has_mlps else [])]
    with adapter.inference():
        readings = PlainRun(adapter, prompts, Targets.of(prompts), []).read([Tap(site, 0) for site in sites], [[]])
        seen = {tap.site.component: values[:, 0] for tap, values in readings.items()}
        try:
            pairs = _expected_and_found(adapter, seen)
        except (AttributeError, TypeError, RuntimeError):
            pairs = []
    tolerance = _TOLERANCE[adapter.dtype.itemsize]
    if not pairs or any((found - expected).norm() > tolerance * found.norm() for expected, found in pairs):
        raise LensError(
            f"{use} needs blocks that add their heads' and MLP's outputs to the stream, and this model's don't"
        )


def _expected_and_found(adapter: Adapter, seen: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    pairs = [(adapter.project(0, name, seen["resid"]), seen[name]) for name in "qkv"]
    pairs.append((adapter.attention_output(0, seen["head"]), seen["attn"]))
    middle = seen["resid"] + seen["attn"]
    if adapter.has_mlps:
        pairs.append((adapter.mlp_output(0, seen["resid"] if adapter.is_parallel(0) else middle), seen["mlp"]))
    return [*pairs, (middle + seen.get("mlp", 0), seen["resid_post"])]
