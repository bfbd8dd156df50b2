"""Every public function and command, at a usual size and at ten times that."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lnf_lens as ll
from lnf_lens.benchmarks.timing import Rows, python, seconds
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.interventions.effects import Effects
from lnf_lens.models.adapter import Model

Cases = dict[str, Callable[[], object]]
_SCALES = (1, 10)
# The usual sizes.
_PROMPTS, _SEEDS, _BITS, _CLASSES = 20, 32, 13, 1000


def _language_cases(lm: Model, scale: int, folder: Path) -> Cases:
    size, head = _PROMPTS * scale, (lm.cfg.n_layers * 2 // 3, 1)
    prompts = ll.tense_prompts(lm, "passive_to_active", size, style="zero_shot", seed=7)
    ll.tense_prompts(lm, examples=50 * size, seed=7).to_frame().to_csv(folder / "prompts.csv", index=False)
    effects, ranking = ll.sweep_heads(lm, prompts), [(layer, 0) for layer in range(lm.cfg.n_layers)]
    small_study: dict[str, Any] = {"task": "passive_to_active", "style": "zero_shot", "layers": [head[0]]}
    even = ll.tense_prompts(lm, examples=size, style="zero_shot", seed=7, same_length=True)
    steered = ll.hooks.add(lm, prompts, torch.zeros(lm.cfg.d_model, requires_grad=True), layers=[head[0]])
    effects.save(folder / "effects.safetensors")
    return {
        "tense_prompts, 1,000": lambda: ll.tense_prompts(lm, examples=50 * size),
        "Prompts.from_file, 1,000": lambda: ll.Prompts.from_file(lm, folder / "prompts.csv"),
        "sweep_heads, 20 prompts": lambda: ll.sweep_heads(lm, prompts),
        "sweep_layers": lambda: ll.sweep_layers(lm, prompts, position="source"),
        "sweep_paths": lambda: ll.sweep_paths(lm, prompts, head, "v"),
        "edge_table": lambda: ll.edge_table(lm, prompts, layers=[head[0]]).to_frame(),
        "attention_row": lambda: ll.attention_row(lm, prompts, head).to_frame(),
        "hooks.patch": lambda: ll.hooks.patch(lm, prompts, [head]),
        "intervene": lambda: ll.intervene(lm, prompts, ll.hooks.zero(lm, prompts, [head])),
        "ablate_sets": lambda: ll.ablate_sets(lm, prompts, {"first": ranking}),
        "ablation_curve": lambda: ll.ablation_curve(lm, prompts, ranking, sizes=[1, len(ranking)]).to_frame(),
        "load, summary and plot": lambda: Effects.load(folder / "effects.safetensors").plot(),
        "induction_scores, 4 sequences": lambda: ll.induction_scores(lm, sequences=4 * scale),
        "sweep_neurons, 100 neurons": lambda: ll.sweep_neurons(lm, prompts, layers=[head[0]], neurons=range(100)),
        "activations": lambda: ll.activations(lm, prompts, "resid", head[0]),
        "direct_effects": lambda: ll.direct_effects(lm, even),
        "logit_lens": lambda: ll.logit_lens(lm, prompts).to_frame(),
        "score and its gradient": lambda: ll.score(lm, prompts, steered).sum().backward(),
        "fit_subspace": lambda: ll.fit_subspace(lm, even, head[0], "source").evaluate(even),
        "attribute": lambda: ll.attribute(lm, even).to_frame(),
        "find_circuit, 16 steps": lambda: ll.find_circuit(lm, even, 32, learning_steps=16).plot(),
        "ablate_model": lambda: ll.ablate_model(lm, prompts),
        "tense_study, 10 examples, one layer": lambda: ll.tense_study(lm, examples=10 * scale, **small_study),
    }


def _boolean_cases(scale: int) -> Cases:
    """Three more bits, or three more heads to try in every set, are about ten times the work."""
    more, seeds = 3 * (scale > 1), _SEEDS * scale
    name, wide = "x1 & ~x2 | x3 ^ x4", BooleanFunction.parse(f"random:{_BITS + more}:7")
    model, lnf = ll.train(name, 6 + more, 4).model(), ll.train(wide, 6, 1, steps=0).lnf(0)
    return {
        "BooleanFunction.parse, 1,000 terms": lambda: BooleanFunction.parse(
            " | ".join(["x1 & ~x9 & x16"] * 1000 * scale)
        ),
        "train, 32 seeds": lambda: ll.train(name, 3, seeds).coefficients(),
        "LNF.from_model and to_model": lambda: ll.LNF.from_model(model).to_model(),
        "LNF.score, 13 bits": lnf.score,
        "sweep_heads, 13-bit cube": lambda: ll.sweep_heads(lnf.to_model(), ll.Prompts.from_function(wide), "patch"),
        "describe_heads, 13 bits": lambda: ll.describe_heads(lnf).walsh(),
        "explain": lambda: ll.explain(model, name),
        "train with its history, 32 seeds": lambda: ll.train(name, 3, seeds, history=True).history().roles(),
        "ablate_function, one seed on 13 bits": lambda: ll.ablate_function(f"majority:{_BITS + more}", seeds=1),
        "predict_usefulness": lambda: ll.predict_usefulness(lnf),
        "redundancy, 6 heads": lambda: ll.redundancy(model, name).to_frame(),
        "prune": lambda: ll.prune(model, name, "numerators"),
        "head_complexity, 8 bits": lambda: ll.head_complexity(f"x1 & x2 | ~x3 & x4 | x5 & x{8 + more}"),
        "atlas, 1,000 classes": lambda: ll.atlas(5, sample=_CLASSES * scale, seed=7),
        "ablate_function, 32 seeds": lambda: ll.ablate_function(name, 4, seeds),
        "probe_study, 16 seeds": lambda: ll.probe_study(name, seeds=seeds // 2, recipes=["default"]),
    }


def _command_cases(name: str, scale: int, folder: Path) -> Cases:
    commands: dict[str, list[object]] = {
        "--help": [],
        "ablate": ["--seeds", 8 * scale],
        "ablate --model": [name, "--examples", 20 * scale],
        "circuit --model": [name, "--examples", 20 * scale, "--style", "zero_shot", "--learning-steps", 16],
        "probe": ["--function", "x1 ^ x2 & x3", "--seeds", 8 * scale],
        "tense": ["--model", name, "--examples", 10 * scale, "--parts", "behaviour,heads"],
        "certify": [f"equality:{8 if scale == 1 else 12}"],
        "atlas": ["--bits", 5, "--sample", 1000 * scale, "--out", "atlas"],
        "verify": ["atlas/certificates.jsonl"],
    }
    run = partial(python, "-m", "lnf_lens.cli", folder=folder)
    cases: Cases = {f"lnf-lens {words}": partial(run, *words.split(), *rest) for words, rest in commands.items()}
    return cases | {
        f"import {module}": partial(python, "-c", f"import {module}") for module in ("torch", "transformer_lens")
    }


def everything(name: str) -> Rows:
    """Seconds at the usual size (in the label) and at ten times that. The bare imports are the commands' baselines."""
    lm = ll.load_model(name)
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        usual, tenfold = (
            _language_cases(lm, scale, Path(folder)) | _boolean_cases(scale) | _command_cases(name, scale, Path(folder))
            for scale, folder in zip(_SCALES, (small, large), strict=True)
        )
        for case in usual:
            first, second = seconds(usual[case]), seconds(tenfold[case])
            yield {"call": case, "seconds": first, "at ten times": second, "growth": second / first}
