"""How many dimensions of the stream cause the tense, at each layer and position? And number, and voice?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import normalize

from lnf_lens.engine.alignment import Aligner, Basis, random_basis
from lnf_lens.engine.baselines import COUNTERFACTUAL
from lnf_lens.engine.edits import PatchSubspace, Replace
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.sites import RESID, Tap
from lnf_lens.interventions.subspace import Subspace, fitted, interchange_table
from lnf_lens.language.activations import residuals
from lnf_lens.language.features import VALUES, feature_prompts
from lnf_lens.language.probes import Probe, folds_by_group
from lnf_lens.language.tasks import labels
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.dimensions import (
    CONTROL,
    LEARNED,
    LEAST_SHARE,
    MEANS,
    POSITIONS,
    PROBE,
    RANDOM,
    WHOLE,
    dimension_answer,
    dimension_section,
    is_enough,
    title_of,
)
from lnf_lens.studies.tense.setting import Setting, TooFewVerbs, shared_word_findings
from lnf_lens.studies.tense.writer import no_effect_sentence

_RANKS = (1, 2, 4, 8, 16)
_STEPS = 12
# The subspaces of one feature, by position and layer.
Found = dict[tuple[str, int], Subspace]


@dataclass(frozen=True)
class Feature:
    """One feature's part of the report, and the smallest subspace that was enough at each place."""

    study: Study
    subspaces: Found


def measure_feature(setting: Setting, feature: str) -> Feature:
    def left_out(finding: str) -> Feature:
        return Feature(Study("", [Section(title_of(feature), [finding])]), {})

    if feature != "tense" and setting.has_own_sentences:
        return left_out(f"Left out: it needs pairs that differ in {feature}, and yours differ in tense.")
    try:
        prompts = _prompts_of(setting, feature)
    except TooFewVerbs as reason:
        return left_out(f"Left out: {reason}.")
    is_tested = folds_by_group(labels(prompts)["verb"], 3, setting.seed) == 0
    training, testing = prompts.take(~is_tested), prompts.take(is_tested)
    gap = setting.gap(testing)
    if not gap[1] > 0:
        return left_out(no_effect_sentence(feature, gap, "so there is no cause to look for"))
    with setting.sharing():
        search = _Search(setting, feature, training, testing)
    table = search.table.assign(feature=feature)
    tables = {"subspaces": table, "subspace_vectors": _vectors(feature, search.subspaces)}
    section = dimension_section(feature, table, gap, len(testing))
    if feature == "tense":
        frame = prompts.to_frame()
        section.findings.extend(shared_word_findings("the source verb", frame["source"], frame["verb"]))
    answer = dimension_answer(feature, [subspace.rank for subspace in search.subspaces.values()], table)
    return Feature(Study("", [section], tables, [answer]), search.subspaces)


def _prompts_of(setting: Setting, feature: str) -> Prompts:
    if feature == "tense":
        return setting.even_prompts
    return setting.even(feature_prompts(setting.model, feature, setting.seed))


class _Search:
    """Patches the whole stream at every place. Where that does much, fits ever larger subspaces until one is enough."""

    def __init__(self, setting: Setting, feature: str, training: Prompts, testing: Prompts) -> None:
        self._setting, self._training = setting, training
        self._is_first = (labels(training)[feature] == VALUES[feature][0]).to_numpy()
        self._tests = Engine(setting.model, testing)
        self.subspaces: Found = {}
        taps = [Tap(RESID, layer, position) for position, layer in product(POSITIONS, setting.spread_layers)]
        whole = interchange_table(self._tests, {str(tap): [Replace(tap, None, COUNTERFACTUAL)] for tap in taps})
        whole = whole.assign(patched=WHOLE, rank=setting.adapter.d_model, cosine=np.nan)
        whole = whole.assign(position=[tap.position for tap in taps], layer=[tap.layer for tap in taps])
        self._aligner = Aligner(Engine(setting.model, training), taps[-1], setting.seed)
        tables = [whole]
        for tap, share, low in zip(taps, whole["share"], whole["share_low"], strict=True):
            if share >= LEAST_SHARE and low > 0:
                tables += [part.assign(position=tap.position, layer=tap.layer) for part in self._at(tap, share)]
        self.table = pd.concat(tables, ignore_index=True)

    def _at(self, tap: Tap, whole_share: float) -> Iterator[pd.DataFrame]:
        width, line = self._setting.adapter.d_model, None
        for rank in (rank for rank in _RANKS if rank <= width):
            subspace = fitted(self._aligner, tap, rank, _STEPS, WHOLE)
            line = subspace.basis if line is None else line
            # One direction is enough if any is, however it was found.
            bases = {LEARNED: subspace.basis} | (self._lines(tap) if rank == 1 else {})
            table = self._tested(tap, bases, line)
            yield table
            enough = table["patched"][is_enough(table, whole_share)]
            if len(enough):
                self.subspaces[str(tap.position), tap.layer] = replace(subspace, basis=bases[enough.iloc[0]])
                break
        assert line is not None
        controls = {
            CONTROL: self._aligner.fit(tap, rank, _STEPS, WHOLE, shuffled=True),
            RANDOM: random_basis(width, rank, seed=self._setting.seed + 1),
        }
        yield self._tested(tap, controls, line)

    def _lines(self, tap: Tap) -> dict[str, Basis]:
        """The directions that need no intervention to find."""
        model, position = self._setting.model, str(tap.position)
        (stream,) = residuals(model, self._training, [position], [tap.layer])[position]
        vectors = {
            MEANS: stream[self._is_first].mean(0) - stream[~self._is_first].mean(0),
            PROBE: Probe.fit(stream, self._is_first).weights,
        }
        return {name: normalize(torch.from_numpy(vector).float(), dim=0)[:, None] for name, vector in vectors.items()}

    def _tested(self, tap: Tap, bases: dict[str, Basis], line: Basis) -> pd.DataFrame:
        variants = {name: [PatchSubspace(tap, None, basis)] for name, basis in bases.items()}
        ranks = [basis.shape[1] for basis in bases.values()]
        cosines = [float((line.T @ basis).norm()) for basis in bases.values()]
        return interchange_table(self._tests, variants).assign(rank=ranks, cosine=cosines)


def _vectors(feature: str, subspaces: Found) -> pd.DataFrame:
    """A row for each vector of each basis."""
    places = [(feature, *place) for place, subspace in subspaces.items() for _ in range(subspace.rank)]
    vectors = [vector.numpy() for subspace in subspaces.values() for vector in subspace.basis.T]
    return pd.DataFrame(places, columns=["feature", "position", "layer"]).join(pd.DataFrame(vectors).add_prefix("d"))
