"""How often a sweep copies from the host to a GPU. Each copy makes a real GPU wait."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from lnf_lens.benchmarks.pretend_gpus import PretendGpus, move, pretend_gpus
from lnf_lens.benchmarks.timing import Rows, python
from lnf_lens.interventions.sweep import sweep_heads
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays
from lnf_lens.models.adapter import Model
from lnf_lens.models.wrap import wrap
from lnf_lens.prompts.prompts import Prompts

_LAYERS = _HEADS = 32
_WORDS = ("<s>", "the", "nurse", "pilot", "took", "takes", "it", "was", "is")


def copies() -> Rows:
    """Copies from the host in a sweep of 32 × 32 narrow heads on a pretend GPU: in its one batch, and in all."""
    yield from json.loads(python("-c", f"from {__name__} import _print_counts; _print_counts()"))


def _print_counts() -> None:
    with pretend_gpus() as gpus:
        print(json.dumps(count_copies(gpus, ["zero", "mean", "patch"])))


def count_copies(gpus: PretendGpus, modes: list[str]) -> list[dict[str, object]]:
    """The whole call also compares the two paths, and takes any means."""
    model = _narrow_model()
    table = {"prompt": ["the nurse took it", "the pilot took it"], "answer": "was", "foil": "is"}
    table["counterfactual"] = ["the nurse takes it", "the pilot takes it"]
    prompts, rows = Prompts.from_frame(model, pd.DataFrame(table)), []
    for mode in modes:
        job, before = _CountingJob(gpus), gpus.copies
        effects = sweep_heads(model, prompts, mode, "logit_diff", job=job)
        row = {"mode": mode, "heads": effects.drop.shape[-1], "path": effects.path}
        rows.append(row | {"copies in a batch": job.copies_a_batch, "in the whole call": gpus.copies - before})
    return rows


class _CountingJob(Job):
    """Notes the copies of its last stage, which is the sweep itself."""

    def __init__(self, gpus: PretendGpus) -> None:
        super().__init__()
        self._gpus, self.copies_a_batch = gpus, 0

    def map(self, label: str, work: Any, shards: Sequence[Any], *rest: Any, **options: Any) -> list[Arrays]:
        before = self._gpus.copies
        results = super().map(label, work, shards, *rest, **options)
        self.copies_a_batch = (self._gpus.copies - before) // len(shards)
        return results


def _narrow_model() -> Model:
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(_WORDS)}, unk_token="<s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>", pad_token="<s>")
    widths = {"hidden_size": 2 * _HEADS, "intermediate_size": 16, "vocab_size": len(_WORDS)}
    config = LlamaConfig.from_dict({"num_hidden_layers": _LAYERS, "num_attention_heads": _HEADS, **widths})
    torch.manual_seed(0)
    original = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    move(original, lambda name: "gpu:0")
    return wrap(original, tokenizer, "narrow")
