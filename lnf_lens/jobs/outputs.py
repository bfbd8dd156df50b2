"""The files that each kind of run writes, so that one in the way shows before the work and not after it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from lnf_lens.errors import LensError
from lnf_lens.jobs.record import Record, owns


def _study(tables: str, *others: str) -> list[str]:
    return [*(f"{table}.csv" for table in tables.split()), *others, "report.html", "study.safetensors"]


_OUTPUTS = {
    "sweep": ["effects.safetensors"],
    "circuit": _study("circuit curve prompts", "circuit.safetensors", "circuit.json"),
    "training": ["runs.safetensors"],
    "atlas": _study("atlas open counts", "atlas.safetensors", "certificates.jsonl", "hardest.jsonl"),
    "ablate": _study("effects heads coefficients runs", "effects.safetensors", "runs.safetensors"),
    "probe": _study(
        "solve_rates explanations xor_condition solution_types signature head_patterns pattern_rates picks predictions "
        "predictor_scores smallest_sets shapley flips roles described_heads",
        "runs-*-heads.safetensors",
    ),
    "tense": _study(
        "behaviour fixed_prefix generated heads heads_by_tense edges edges_by_example dissociation attention_rows "
        "concentration layers paths induction induction_on_tense induction_ablation probes probe_cosines "
        "probe_transfer probe_pieces representation_cosines steering steered_sentences steering_choice directions "
        "prompts lens "
        "direct_effects route route_roles route_curve route_transfer route_prompts subspaces subspace_vectors",
        "route.safetensors",
    ),
}
_LANGUAGE_ABLATION = _study("effects heads prompts", "effects.safetensors")
ALL_OUTPUTS = sorted(set(_LANGUAGE_ABLATION).union(*_OUTPUTS.values()))


def usual_outputs(kind: str, language: bool) -> list[str]:
    """Names and glob patterns. `language` tells the ablation of a given model from that of a Boolean function."""
    return _LANGUAGE_ABLATION if kind == "ablate" and language else _OUTPUTS.get(kind, [])


def present(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The names in `folder` that match, broken links too."""
    patterns = list(patterns)
    exact = {name for name in patterns if os.path.lexists(folder / name)}
    return sorted(exact | {path.name for pattern in patterns for path in folder.glob(pattern)})


def refuse_inputs(folder: Path, patterns: Iterable[str], inputs: Sequence[Path]) -> None:
    """Refuse to replace or remove what the run reads, under whichever name or link it was given."""
    places = [folder, *(folder / name for name in present(folder, patterns))]
    for place in filter(Path.exists, places):
        if any(map(place.samefile, inputs)):
            raise LensError(f"{place} is an input of this run, so it is never written over; choose another folder")


def refuse_clashes(folder: Path, record: Record | None, patterns: Iterable[str]) -> None:
    """Refuse to write where there is a file that the run in `record` does not own."""
    for name in present(folder, patterns):
        if record is None or name not in record["outputs"]:
            raise LensError(f"{folder / name} is not from this run; move it, or choose another folder")
        if not owns(folder, record, name):
            raise LensError(f"{folder / name} has changed since its run wrote it; move it, or choose another folder")
