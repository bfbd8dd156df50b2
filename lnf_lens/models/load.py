"""Language models from the Hugging Face hub or a local folder."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lnf_lens.choices import DTYPES
from lnf_lens.errors import LensError, check_choice
from lnf_lens.models.devices import pick_device


@dataclass(frozen=True)
class Source:
    """Enough for a worker to load the same model."""

    name: str
    dtype: str
    device: str | None
    revision: str | None


SOURCES: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()


def load_model(
    name: str | Path, *, dtype: str | torch.dtype = "float32", device: str | None = None, revision: str | None = None
) -> Any:
    """A `TransformerBridge` with unprocessed weights, read from safetensors, with no remote code.

    `device` defaults to CUDA where there is one; "auto" spreads the model over all GPUs by Accelerate's device map.
    """
    dtype = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype, DTYPES)
    folder = Path(name).expanduser()
    return load_source(Source(str(folder.resolve()) if folder.is_dir() else str(name), dtype, device, revision))


def load_source(source: Source) -> Any:
    device_map = "auto" if source.device == "auto" else {"": pick_device(source.device)}
    dtype = getattr(torch, source.dtype)
    with _quietly():
        from transformer_lens.model_bridge import TransformerBridge
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        options = {"revision": source.revision, "trust_remote_code": False}
        try:
            config = AutoConfig.from_pretrained(source.name, **options)
            if getattr(config, "activation_function", None) == "gelu_new":
                # The same function, in one kernel instead of eight.
                config.activation_function = "gelu_pytorch_tanh"
            if any(kind.endswith("ForMaskedLM") for kind in config.architectures or []) or config.is_encoder_decoder:
                raise ValueError("it is not a causal language model")
            tokenizer = AutoTokenizer.from_pretrained(source.name, **options)
            original = AutoModelForCausalLM.from_pretrained(
                source.name,
                config=config,
                dtype=dtype,
                device_map=device_map,
                attn_implementation="eager",
                use_safetensors=True,
                **options,
            )
            model = TransformerBridge.boot_transformers(
                source.name, hf_model=original, tokenizer=tokenizer, dtype=dtype, device=original.device
            )
        except (OSError, ValueError, KeyError, NotImplementedError) as error:
            raise LensError(f"cannot load model {source.name!r}: {str(error).splitlines()[0]}") from error
    SOURCES[model] = replace(source, revision=getattr(config, "_commit_hash", None) or source.revision)
    return model.eval()


def opening_ids(model: Any) -> tuple[int, ...]:
    """The special tokens that the model's own tokenizer puts before a text. TransformerLens's copy always adds BOS."""
    if not model.tokenizer.name_or_path:
        return _opening_ids(model.tokenizer)
    return _published_opening_ids(model.tokenizer.name_or_path, SOURCES[model].revision if model in SOURCES else None)


@lru_cache(maxsize=16)
def _published_opening_ids(name: str, revision: str | None) -> tuple[int, ...]:
    from transformers import AutoTokenizer

    with _quietly():
        return _opening_ids(AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False))


def _opening_ids(tokenizer: Any) -> tuple[int, ...]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return tuple(encoded["input_ids"][: encoded["special_tokens_mask"].index(0)])


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the loaders' chatter. The hub's download bars stay, since it shows them only to a watching user."""
    from transformers.utils import logging as hub_logging

    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    hook = hub_logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub_logging.set_tqdm_hook(hook)
        logging.disable(disabled)
