"""Wraps a loaded Hugging Face model in a `TransformerBridge`, and checks that it is still the same model."""

import copy
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.errors import LensError
from lnf_lens.models.bos import adding_bos
from lnf_lens.models.failures import refusing
from lnf_lens.models.mends import mend_attention, mend_batching, mend_generation
from lnf_lens.models.storage import freeze_narrow_weights

_TRIAL_TEXT = "When Mary and John went to the store, John gave a drink to Mary, and Mary gave"
_TRIAL_TOKENS = 16
# Wrapping may move the log-probabilities this much on average, or this many times as far as rounding moves them.
_TOLERANCE = 1e-4
_NOISE_MULTIPLE = 4


def wrap(original: Any, tokenizer: Any, name: str) -> Any:
    """A bridge that gives the logits that `original` gave. It takes over `original`'s modules, and copies no weight."""
    _check_placement(original)
    embedding = original.eval().get_input_embeddings().weight
    ids = tokenizer.encode(_TRIAL_TEXT)[:_TRIAL_TOKENS]
    tokens = torch.tensor([ids], device=embedding.device) % len(embedding)
    expected = _logprobs(original, tokens)
    noise = _rounding_noise(original, tokens, expected)

    kind = type(original).__name__
    with refusing(f"TransformerLens can't run this {kind}", "use another architecture"):
        bridge = _build_bridge(original, tokenizer, name)
        mend_attention(bridge)
        mend_batching(bridge)
        mend_generation(bridge)
        freeze_narrow_weights(bridge)
        found = _logprobs(bridge, tokens)

    gap = float((found - expected).abs().mean())
    if not gap <= max(_TOLERANCE, _NOISE_MULTIPLE * noise):
        raise LensError(
            f"TransformerLens computes another model than this {kind}: log-probabilities differ from Hugging Face's "
            f"by {gap:.2g} on average, where rounding explains {noise:.1g}; use another architecture"
        )
    return bridge


def _build_bridge(original: Any, tokenizer: Any, name: str) -> Any:
    """Not by `boot_transformers`, which pip-installs torchvision for multimodal models.

    For some names in `config.architectures` it also imports the checkpoint's code, whatever `trust_remote_code` says.
    """
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module
    from transformer_lens.utilities.multi_gpu import count_unique_devices

    # TransformerLens spells a few classes in other capitals.
    architectures = {known.lower(): known for known in SUPPORTED_ARCHITECTURES}
    kind = type(original).__name__
    if kind.lower() not in architectures:
        raise LensError(f"TransformerLens does not support {kind}")
    embedding = original.get_input_embeddings().weight
    bridge = build_bridge_from_module(
        original,
        architectures[kind.lower()],
        hf_config=copy.deepcopy(original.config),
        tokenizer=adding_bos(tokenizer),
        dtype=embedding.dtype,
        device=embedding.device,
        model_name=name,
    )
    if not hasattr(bridge, "blocks"):
        raise LensError(f"{kind} is not one stack of transformer blocks")
    bridge.cfg.n_devices = count_unique_devices(original)
    return bridge.eval()


def _check_placement(original: Any) -> None:
    """Accelerate fetches offloaded weights in hooks that the bridge goes around."""
    if any(weight.is_meta for weight in original.parameters()):
        raise LensError("it does not fit, and some weights were offloaded; use bfloat16, more GPUs or device='cpu'")


@torch.no_grad()
def _logprobs(model: Any, tokens: Int[Tensor, "1 pos"]) -> Float[Tensor, "1 pos vocab"]:
    # As a sweep calls it: some of the bridge's layers run their own code only when there is no cache.
    output = model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    logits = output if isinstance(output, Tensor) else output.logits
    return logits.float().log_softmax(-1)


def _rounding_noise(original: Any, tokens: Int[Tensor, "1 pos"], expected: Float[Tensor, "1 pos vocab"]) -> float:
    """How far the log-probabilities move when the embeddings change in their last bit, so that all rounds anew."""
    embed = original.get_input_embeddings()
    nudge = 1 + torch.finfo(embed.weight.dtype).eps
    with embed.register_forward_hook(lambda module, args, output: output * nudge):
        nudged = _logprobs(original, tokens)
    noise = (nudged - expected).abs().mean()
    if not noise.isfinite():
        raise LensError(f"its logits are not finite in {embed.weight.dtype}; try a wider dtype, or check its weights")
    return float(noise)
