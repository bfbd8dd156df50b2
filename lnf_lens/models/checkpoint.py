"""Reads a Hugging Face model and its tokenizer: whole, from one commit, or not at all."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from lnf_lens.errors import LensError
from lnf_lens.models.failures import refusing
from lnf_lens.models.storage import choose_storage, needs_eager_experts, reading_matrices_as, set_dtypes

# Such a model's unembedding, if it has one, is not what it was trained to use.
_OTHER_TASKS = ("MaskedLM", "Classification", "QuestionAnswering", "MultipleChoice", "RewardModel")
_NAMES_SHOWN = 3
_LOAD_IT_YOURSELF = "load it yourself and call lnf_lens.load_model(model, tokenizer=tokenizer)"


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    # None for a local folder.
    commit: str | None
    storage: torch.dtype


def read_checkpoint(
    name: str, revision: str | None, dtype: torch.dtype, device_map: Any, storage: torch.dtype | None = None
) -> Checkpoint:
    """The causal language model in a folder or on the hub, from safetensors and with no remote code."""
    from transformers import AutoConfig, AutoModelForCausalLM

    _refuse_lora(name, revision)
    commit = _commit(name, revision)
    options = {"revision": commit, "trust_remote_code": False}
    with refusing("its config.json is missing or invalid", "correct it, or download it again"):
        config = AutoConfig.from_pretrained(name, **options)
    _check_config(config)
    if getattr(config, "activation_function", None) == "gelu_new":
        # The same function, in one kernel instead of eight.
        config.activation_function = "gelu_pytorch_tanh"
    tokenizer = _read_tokenizer(name, options)
    files = _weights_files(name, commit, config)
    try:
        storage = choose_storage(files, dtype, device_map, storage)
        experts = {"experts_implementation": "eager"} if needs_eager_experts(storage, dtype) else {}
        with reading_matrices_as(storage, dtype):
            model, findings = AutoModelForCausalLM.from_pretrained(
                name,
                config=config,
                dtype=dtype,
                device_map=device_map,
                attn_implementation="eager",
                use_safetensors=True,
                output_loading_info=True,
                # They are then listed in the findings, where we can name them.
                ignore_mismatched_sizes=True,
                **experts,
                **options,
            )
    except SafetensorError as error:
        raise LensError(f"a weights file is cut short or damaged ({error}); download or copy it again") from error
    _check_weights(model, findings)
    if storage != dtype:
        set_dtypes(model, storage, dtype)
    return Checkpoint(model, tokenizer, commit, storage)


def _weights_files(name: str, commit: str | None, config: Any) -> list[str]:
    """The checkpoint's safetensors files, downloaded if need be."""
    from transformers.utils import cached_file
    from transformers.utils.hub import get_checkpoint_shard_files

    named = getattr(config, "transformers_weights", None)
    for candidate in [named] if named else ["model.safetensors", "model.safetensors.index.json"]:
        if file := cached_file(name, candidate, revision=commit, _raise_exceptions_for_missing_entries=False):
            return get_checkpoint_shard_files(name, file, revision=commit)[0] if file.endswith(".json") else [file]
    raise LensError(f"it has no model.safetensors, and .bin files can run code; if you trust them, {_LOAD_IT_YOURSELF}")


def _commit(name: str, revision: str | None) -> str | None:
    """The commit that `revision` names. Offline, it is the one that it named when it was downloaded."""
    from transformers.utils import cached_file

    if not Path(name).is_dir():
        # The hub's cache keeps each file in a folder named for its commit.
        return Path(cached_file(name, "config.json", revision=revision)).parent.name
    if revision is not None:
        raise LensError(f"a local folder has no revision {revision!r}; leave it out, or give the name on the hub")
    return None


def _refuse_lora(name: str, revision: str | None) -> None:
    from transformers.utils import find_adapter_config_file

    if find_adapter_config_file(name, revision=revision):
        raise LensError(
            f"it holds a LoRA or other adapter; {_LOAD_IT_YOURSELF}, or save what PEFT's merge_and_unload() gives"
        )


def check_causal(config: Any, architectures: list[str]) -> None:
    for architecture in architectures:
        if architecture.endswith(_OTHER_TASKS):
            raise LensError(f"it is a {architecture}, not a causal language model")
    if config.is_encoder_decoder:
        raise LensError("it is an encoder-decoder, not a causal language model")


def _check_config(config: Any) -> None:
    check_causal(config, config.architectures or [])
    if getattr(config, "quantization_config", None):
        raise LensError(f"its weights are quantised; {_LOAD_IT_YOURSELF}, or name the unquantised model")


def _read_tokenizer(name: str, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    problem = "its tokenizer files are missing or unreadable"
    advice = "put them beside the weights with tokenizer.save_pretrained(folder)"
    with refusing(problem, advice):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without its files, a tokenizer of most classes is built all the same, and knows only its special tokens.
    if len(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids)) < 2:
        raise LensError(f"{problem}; {advice}")
    return tokenizer


def _check_weights(model: Any, findings: dict[str, Any]) -> None:
    """Transformers fills a missing or misshapen weight at random, and drops one that it has no place for."""
    missing, unexpected = findings["missing_keys"], findings["unexpected_keys"]
    problems = []
    if missing:
        instead = f", and has {_some(unexpected)} instead" if unexpected else ""
        problems.append(f"its checkpoint lacks {_some(missing)}{instead}")
    if misshapen := [name for name, *_ in findings["mismatched_keys"]]:
        problems.append(f"config.json gives another shape for {_some(misshapen)}")
    if dropped := _dropped_weights(model, unexpected):
        problems.append(f"config.json has no place for {_some(dropped)}")
    if problems:
        advice = "save the whole language model, uncompiled, with save_pretrained(folder)"
        raise LensError(f"{'; '.join(problems)}; {advice}")


def _dropped_weights(model: Any, unexpected: Collection[str]) -> list[str]:
    """Further layers, and biases that are switched off. Stored masks and separate heads don't change the logits."""

    def kind_of_module(parameter: str) -> str:
        module = parameter.removeprefix(f"{model.base_model_prefix}.").rpartition(".")[0]
        return re.sub(r"\.\d+\b", ".N", module)

    own_kinds = {kind_of_module(name) for name, _ in model.named_parameters()}
    return [name for name in unexpected if name.endswith((".weight", ".bias")) and kind_of_module(name) in own_kinds]


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
