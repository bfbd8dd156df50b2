"""What does each attention head do, and does it matter? Names load on first use, so that importing is instant."""

lazy from lnf_lens.boolean.analysis.descriptions import describe_heads
lazy from lnf_lens.boolean.analysis.explanation import explain
lazy from lnf_lens.boolean.analysis.redundancy import prune, redundancy
lazy from lnf_lens.boolean.analysis.usefulness import predict_usefulness
lazy from lnf_lens.boolean.complexity.bounds import head_complexity
lazy from lnf_lens.boolean.complexity.certificate import Certificate
lazy from lnf_lens.boolean.functions.function import BooleanFunction
lazy from lnf_lens.boolean.normal_form.lnf import LNF
lazy from lnf_lens.boolean.training.runs import train
lazy from lnf_lens.circuits.attribution import attribute
lazy from lnf_lens.circuits.circuit import Circuit
lazy from lnf_lens.circuits.search import find_circuit
lazy from lnf_lens.errors import LensError
lazy from lnf_lens.interventions import hooks
lazy from lnf_lens.interventions.curve import ablation_curve
lazy from lnf_lens.interventions.edges import attention_row, edge_table
lazy from lnf_lens.interventions.joint import ablate_sets, intervene, score
lazy from lnf_lens.interventions.lens import logit_lens
lazy from lnf_lens.interventions.paths import sweep_paths
lazy from lnf_lens.interventions.reading import activations, direct_effects
lazy from lnf_lens.interventions.subspace import Subspace, fit_subspace
lazy from lnf_lens.interventions.sweep import sweep_heads, sweep_layers, sweep_neurons
lazy from lnf_lens.jobs.job import Job
lazy from lnf_lens.language.classics import greater_than_table, indirect_object_table, three_name_table
lazy from lnf_lens.language.induction import induction_scores
lazy from lnf_lens.language.tasks import tense_prompts
lazy from lnf_lens.models.load import load_model
lazy from lnf_lens.prompts.prompts import Prompts
lazy from lnf_lens.studies.atlas import atlas
lazy from lnf_lens.studies.circuit import circuit_study
lazy from lnf_lens.studies.function_ablation import ablate_function
lazy from lnf_lens.studies.model_ablation import ablate_model
lazy from lnf_lens.studies.probe.study import probe_study
lazy from lnf_lens.studies.saved import load
lazy from lnf_lens.studies.tense.study import TenseStudy, tense_study

__all__ = [
    "LNF",
    "BooleanFunction",
    "Certificate",
    "Circuit",
    "Job",
    "LensError",
    "Prompts",
    "Subspace",
    "TenseStudy",
    "ablate_function",
    "ablate_model",
    "ablate_sets",
    "ablation_curve",
    "activations",
    "atlas",
    "attention_row",
    "attribute",
    "circuit_study",
    "describe_heads",
    "direct_effects",
    "edge_table",
    "explain",
    "find_circuit",
    "fit_subspace",
    "greater_than_table",
    "head_complexity",
    "hooks",
    "indirect_object_table",
    "induction_scores",
    "intervene",
    "load",
    "load_model",
    "logit_lens",
    "predict_usefulness",
    "probe_study",
    "prune",
    "redundancy",
    "score",
    "sweep_heads",
    "sweep_layers",
    "sweep_neurons",
    "sweep_paths",
    "tense_prompts",
    "tense_study",
    "three_name_table",
    "train",
]
