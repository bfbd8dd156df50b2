"""What does each attention head do, and does it matter? Names load on first use, so that importing is instant."""

from importlib import import_module
from typing import Any

# A new name also goes in __init__.pyi, where editors and type checkers read it.
_HOMES = {
    "errors": ["LensError"],
    "jobs.job": ["Job"],
    "models.load": ["load_model"],
    "prompts.prompts": ["Prompts"],
    "interventions.hooks": ["hooks"],
    "interventions.sweep": ["sweep_heads", "sweep_layers", "sweep_neurons"],
    "interventions.paths": ["sweep_paths"],
    "interventions.reading": ["activations", "direct_effects"],
    "interventions.lens": ["logit_lens"],
    "interventions.subspace": ["fit_subspace", "Subspace"],
    "interventions.curve": ["ablation_curve"],
    "interventions.joint": ["intervene", "ablate_sets", "score"],
    "interventions.edges": ["edge_table", "attention_row"],
    "circuits.attribution": ["attribute"],
    "circuits.search": ["find_circuit"],
    "circuits.circuit": ["Circuit"],
    "boolean.functions.function": ["BooleanFunction"],
    "boolean.normal_form.lnf": ["LNF"],
    "boolean.training.runs": ["train"],
    "boolean.analysis.descriptions": ["describe_heads"],
    "boolean.analysis.explanation": ["explain"],
    "boolean.analysis.usefulness": ["predict_usefulness"],
    "boolean.analysis.redundancy": ["redundancy", "prune"],
    "boolean.complexity.bounds": ["head_complexity"],
    "boolean.complexity.certificate": ["Certificate"],
    "language.tasks": ["tense_prompts"],
    "language.induction": ["induction_scores"],
    "language.classics": ["indirect_object_table", "three_name_table", "greater_than_table"],
    "studies.function_ablation": ["ablate_function"],
    "studies.model_ablation": ["ablate_model"],
    "studies.circuit": ["circuit_study"],
    "studies.probe.study": ["probe_study"],
    "studies.tense.study": ["TenseStudy", "tense_study"],
    "studies.atlas": ["atlas"],
    "studies.saved": ["load"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'lnf_lens' has no attribute {name!r}")
    module = import_module(f"lnf_lens.{_HOME_OF[name]}")
    return module if name == "hooks" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
