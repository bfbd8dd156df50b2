"""Wraps a Hugging Face model that the user has loaded, and leaves that object as it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module

from lnf_lens.errors import LensError
from lnf_lens.models.checkpoint import check_causal
from lnf_lens.models.fingerprint import has_pytorch_hooks
from lnf_lens.models.linear import is_lora, is_plain, is_plain_tensor, plain_layer
from lnf_lens.models.shared_weights import note_shared_weights
from lnf_lens.models.sharing import sharing_copy
from lnf_lens.models.storage import check_no_needless_rounding, check_storage, name_of, needs_eager_experts, set_dtypes
from lnf_lens.models.wrap import wrap

# The bridge splits these by their `.weight`, and never calls them.
_FUSED = ("c_attn", "query_key_value", "qkv_proj", "gate_up_proj", "Wqkv")
_MERGE = "pass the result of PEFT's merge_and_unload()"


def wrap_own(users: Any, tokenizer: Any, dtype: torch.dtype | None, storage: torch.dtype | None) -> Any:
    """A bridge over a copy of the model's modules, on the same weights."""
    model = sharing_copy(_language_model(users)).eval()
    model.set_attn_implementation("eager")
    _choose_dtypes(model, dtype, storage)
    _simplify_adapters(model)

    in_use = _unusual_layers_run_by(model, model)
    bridge = wrap(model, tokenizer, model.config.name_or_path or type(model).__name__)
    # The check of the logits would miss a skipped layer whose effect on its one text is small.
    if skipped := in_use - _unusual_layers_run_by(bridge, model):
        kind = type(skipped.pop()).__name__
        raise LensError(f"TransformerLens would skip a {kind} layer of it; load it unquantised, or {_MERGE}")
    _check_layers(bridge)
    note_shared_weights(bridge, users)
    return bridge


def _check_layers(bridge: Any) -> None:
    """An edit of a module that serves as two layers would act in both."""
    expected = bridge.cfg.n_layers
    found = len({block.original_component for block in list(bridge.blocks)[:expected]})
    if found < expected:
        raise LensError(
            f"its configuration has {expected} layers, and it has {found} different ones; "
            "correct num_hidden_layers, and give each repeated layer a copy.deepcopy of its own"
        )


def _language_model(users: Any) -> Any:
    """The model itself, or the one inside PEFT's wrapper, which holds the LoRA layers."""
    from transformers import PreTrainedModel

    for config in getattr(users, "peft_config", {}).values():
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            raise LensError(f"of PEFT's adapters, only LoRA that acts on every token runs unmerged; {_MERGE}")
    model = users.get_base_model() if hasattr(users, "get_base_model") else users
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise LensError("it is not a causal language model; pass what AutoModelForCausalLM gives, uncompiled")
    check_causal(model.config, [type(model).__name__])
    if any(getattr(module, "disable_adapters", False) is True for module in model.modules()):
        raise LensError("its adapters are switched off; switch them on, or pass the model without them")
    if has_pytorch_hooks(users.modules()):
        raise LensError("it has hooks, which you could not remove from our copy; attach them after load_model")
    return model


def _choose_dtypes(model: Any, dtype: torch.dtype | None, storage: torch.dtype | None) -> None:
    own = model.get_input_embeddings().weight.dtype
    # torchao's `quantize_` sets no flag on the model, and its weights report a floating dtype.
    if getattr(model, "is_quantized", False) or not all(map(is_plain_tensor, model.parameters())):
        if {dtype, storage} - {None, own}:
            raise LensError(f"a quantised model computes in its own dtype, {name_of(own)}; leave out dtype and storage")
        return
    dtype = dtype or torch.promote_types(own, torch.float32)
    storage = storage or (own if own.itemsize < dtype.itemsize else dtype)
    check_storage(storage, dtype)
    check_no_needless_rounding({own}, storage, dtype)
    if not own == dtype == storage:
        set_dtypes(model, storage, dtype, keep_wider=storage == own)
    if needs_eager_experts(storage, dtype):
        model.set_experts_implementation("eager")


def _simplify_adapters(model: Any) -> None:
    """Put plain layers where weights are read directly. LoRA stays unmerged everywhere else."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "ModulesToSaveWrapper":
            trained = [module.modules_to_save[key] for key in module.active_adapters if key in module.modules_to_save]
            model.set_submodule(name, trained[0] if trained else module.original_module)
        elif is_lora(module) and (name.endswith(_FUSED) or module in ends):
            model.set_submodule(name, plain_layer(module))
    if not is_plain(model.get_output_embeddings()):
        raise LensError(f"its unembedding is not a plain matrix; leave that layer unquantised, or {_MERGE}")


@torch.no_grad()
def _unusual_layers_run_by(runner: Any, model: Any) -> set[Module]:
    """Those of the model's LoRA, quantised and other special layers that a forward pass of `runner` calls."""
    tokens = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
    with _noting_calls(model) as called:
        runner(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    return called


@contextmanager
def _noting_calls(model: Module) -> Iterator[set[Module]]:
    called: set[Module] = set()
    with ExitStack() as hooks:
        for module in model.modules():
            if hasattr(module, "in_features") and not is_plain(module):
                hooks.enter_context(module.register_forward_pre_hook(lambda layer, args: called.add(layer)))
        yield called
