"""The facts about a model and its prompts with which a report opens."""

from collections.abc import Iterable
from dataclasses import replace

from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report.display import counted
from lnf_lens.report.opening import WhatWasRun, layers_fact


def what_was_run(
    model: Model, prompts: Prompts, layers: list[int], command: str, marked: Iterable[object], **others: str
) -> WhatWasRun:
    """`marked` are the positions to show in the first prompt, and `others` further facts by their labels."""
    names = {str(position).partition("[")[0] for position in marked}
    shown = replace(prompts, spans={name: span for name, span in prompts.spans.items() if name in names})
    adapter = adapt(model)
    revision = adapter.provenance().get("revision")
    name = f"{model.cfg.model_name} at commit {revision[:10]}" if revision else model.cfg.model_name
    shape = f"{counted(adapter.n_layers, 'layer')} of {counted(adapter.n_heads, 'head')}"
    shortest, longest = int(prompts.lengths.min()), int(prompts.lengths.max())
    tokens = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    facts = {
        "Model": f"{name}: {shape}, in {str(adapter.dtype).removeprefix('torch.')}",
        "Data": f"{counted(len(prompts), 'prompt')} of {tokens} tokens, from {prompts.origin}",
        "Layers searched": layers_fact(layers, adapter.n_layers),
    }
    return WhatWasRun(facts | others, command, shown.show([0]).rows[0])


def boolean_facts(function: BooleanFunction, heads: str) -> dict[str, str]:
    outputs = f", whose outputs from all 0s to all 1s are {function.truth_table}" if function.bits <= 6 else ""
    return {
        "Model": f"one attention layer with {heads}, and no MLP or layer norm. It reads the bits, then a token =",
        "Data": f"all {len(function.table):,} inputs of the {function.bits}-bit function {function.name}{outputs}",
    }
