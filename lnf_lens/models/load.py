"""Language models from the Hugging Face hub, a local folder or the user's own program."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformer_lens.model_bridge import TransformerBridge

from lnf_lens.choices import DTYPES
from lnf_lens.errors import LensError, check_choice
from lnf_lens.models.bos import opening_ids
from lnf_lens.models.checkpoint import read_checkpoint
from lnf_lens.models.devices import pick_device
from lnf_lens.models.failures import refusing
from lnf_lens.models.own import wrap_own
from lnf_lens.models.quiet import quietly
from lnf_lens.models.storage import check_storage, name_of
from lnf_lens.models.wrap import wrap

__all__ = ["SOURCES", "Source", "load_model", "load_source", "opening_ids"]


@dataclass(frozen=True)
class Source:
    """Enough for a worker to load the same model."""

    name: str
    dtype: str
    device: str | None
    revision: str | None
    storage: str | None = None


SOURCES: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()


def load_model(
    name: str | Path | torch.nn.Module,
    *,
    dtype: str | torch.dtype | None = None,
    storage: str | torch.dtype | None = None,
    device: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
) -> TransformerBridge:
    """A `TransformerBridge` with unprocessed weights, read from safetensors, with no remote code.

    `dtype` is the arithmetic's, float32 by default. `storage` is the weights': if it is narrower, each matrix is
    widened as it is used. By default it is the checkpoint's own where a copy in `dtype` would not fit, else `dtype`.
    `device` defaults to CUDA where there is one; "auto" spreads the model over all GPUs by Accelerate's device map.
    `revision` is a branch, tag or commit on the hub. All files come from its commit, which `run.json` records.

    In place of a name, pass a Hugging Face or LoRA model that you have loaded, with its `tokenizer`. The result shares
    its weights, and your object stays as it is. Load it again after you change them.

    The model is refused if a weight is missing, or if the bridge's logits are not Hugging Face's.

        model = load_model("EleutherAI/pythia-70m", revision="step1000")
        model = load_model("meta-llama/Llama-3.1-8B", storage="bfloat16")
        model = load_model(peft_model, tokenizer=tokenizer)
    """
    dtype, storage = _checked("dtype", dtype), _checked("storage", storage)
    if isinstance(name, torch.nn.Module):
        if device is not None or revision is not None:
            raise LensError("a model that is already loaded stays where and what it is; leave out device and revision")
        return _load_own(name, tokenizer, dtype, storage)
    if not isinstance(name, str | PathLike):
        raise LensError(f"expected a model's name, its folder or a Hugging Face model, not a {type(name).__name__}")
    if tokenizer is not None:
        raise LensError("tokenizer= goes with a model that is already loaded; a name or a folder brings its own")
    folder = Path(name).expanduser()
    place = str(folder.resolve()) if folder.is_dir() else str(name)
    return load_source(Source(place, dtype or "float32", device, revision, storage))


def load_source(source: Source) -> TransformerBridge:
    device_map = "auto" if source.device == "auto" else {"": pick_device(source.device)}
    dtype, storage = getattr(torch, source.dtype), _torch_dtype(source.storage)
    check_storage(storage or dtype, dtype)
    try:
        with quietly(), refusing("it cannot be read", "check its name and its files"):
            checkpoint = read_checkpoint(source.name, source.revision, dtype, device_map, storage)
            model = wrap(checkpoint.model, checkpoint.tokenizer, source.name)
    except LensError as error:
        raise LensError(f"cannot load model {source.name!r}: {error}") from error
    SOURCES[model] = replace(source, revision=checkpoint.commit, storage=name_of(checkpoint.storage))
    return model


def _load_own(model: torch.nn.Module, tokenizer: Any, dtype: str | None, storage: str | None) -> TransformerBridge:
    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise LensError("a model that is already loaded needs its tokenizer: load_model(model, tokenizer=tokenizer)")
    try:
        with quietly(), refusing("it cannot be wrapped", "check that it runs by itself"):
            return wrap_own(model, tokenizer, _torch_dtype(dtype), _torch_dtype(storage))
    except LensError as error:
        raise LensError(f"cannot load this {type(model).__name__}: {error}") from error


def _checked(what: str, dtype: str | torch.dtype | None) -> str | None:
    if dtype is None:
        return None
    check_choice(what, name_of(dtype), DTYPES)
    return name_of(dtype)


def _torch_dtype(name: str | None) -> torch.dtype | None:
    return None if name is None else getattr(torch, name)
