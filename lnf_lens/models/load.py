"""Language models from the Hugging Face hub or a local folder."""

from dataclasses import dataclass, replace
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
from lnf_lens.models.quiet import quietly
from lnf_lens.models.wrap import wrap

__all__ = ["SOURCES", "Source", "load_model", "load_source", "opening_ids"]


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
) -> TransformerBridge:
    """A `TransformerBridge` with unprocessed weights, read from safetensors, with no remote code.

    `device` defaults to CUDA where there is one; "auto" spreads the model over all GPUs by Accelerate's device map.
    `revision` is a branch, tag or commit on the hub. All files come from its commit, which `run.json` records.

    The model is refused if a weight is missing, or if the bridge's logits are not Hugging Face's.

        model = load_model("EleutherAI/pythia-70m", revision="step1000")
    """
    dtype = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype, DTYPES)
    folder = Path(name).expanduser()
    return load_source(Source(str(folder.resolve()) if folder.is_dir() else str(name), dtype, device, revision))


def load_source(source: Source) -> TransformerBridge:
    device_map = "auto" if source.device == "auto" else {"": pick_device(source.device)}
    try:
        with quietly(), refusing("it cannot be read", "check its name and its files"):
            checkpoint = read_checkpoint(source.name, source.revision, getattr(torch, source.dtype), device_map)
            model = wrap(checkpoint.model, checkpoint.tokenizer, source.name)
    except LensError as error:
        raise LensError(f"cannot load model {source.name!r}: {error}") from error
    SOURCES[model] = replace(source, revision=checkpoint.commit)
    return model
