"""How much of the model's behaviour a circuit keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from torch import Tensor

from lnf_lens.circuits.graph import Paths
from lnf_lens.circuits.running import PairedRuns
from lnf_lens.circuits.task import Rows, Task, Worker
from lnf_lens.circuits.wiring import wire
from lnf_lens.engine.batches import Batch
from lnf_lens.engine.logits import Logits
from lnf_lens.engine.metrics import NAMED
from lnf_lens.jobs.store import Arrays
from lnf_lens.report.display import Shown
from lnf_lens.statistics import Sample

# A smaller mean gap, as a share of the scores themselves, is rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Shown):
    """How close a circuit's run is to the whole model's, with the counterfactual's run as zero.

    >>> circuit.evaluate(lm, other_prompts).kl_explained

    `values` has each example's metric ("clean", "counterfactual" and "circuit"), and the KL from the clean run to the
    circuit's ("kl") and to the counterfactual's ("kl_counterfactual").
    """

    paths: int
    metric: str
    values: Arrays
    sample: Sample
    # True where the run was of the model less the circuit's paths.
    without: bool = False

    def _share(self, above: np.ndarray, below: np.ndarray, least: float) -> tuple[float, float, float]:
        """A ratio of means. It has no interval where the mean below can't be told from zero."""
        _, low, high = np.concatenate(self.sample.ratio(above[:, None], below[:, None]))
        whole = below.mean(dtype=float)
        if abs(whole) <= least:
            return np.nan, np.nan, np.nan
        return float(above.mean(dtype=float) / whole), float(low), float(high)

    def _recovered(self) -> tuple[float, float, float]:
        clean, none, circuit = (self.values[name] for name in ("clean", "counterfactual", "circuit"))
        return self._share(circuit - none, clean - none, _ROUNDING * np.abs(clean).mean())

    def _kl_explained(self) -> tuple[float, float, float]:
        left, least, most = self._share(self.values["kl"], self.values["kl_counterfactual"], _ROUNDING)
        return 1 - left, 1 - most, float(np.minimum(1 - least, 1))

    @property
    def recovered(self) -> float:
        """(circuit − counterfactual) / (clean − counterfactual) in the metric, or NaN if that gap is zero.

        It can pass 1, since leaving out the parts that work against the answer raises it.
        """
        return self._recovered()[0]

    @property
    def kl_explained(self) -> float:
        """1 − KL(clean ‖ circuit) / KL(clean ‖ counterfactual), as a ratio of means."""
        return self._kl_explained()[0]

    def to_frame(self) -> pd.DataFrame:
        """One row, with both kinds of faithfulness and their 95% intervals, and the metric's three means."""
        row: dict[str, float] = {"paths": self.paths}
        for name, estimate in (("kl_explained", self._kl_explained()), ("recovered", self._recovered())):
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
        means = {name: self.values[name].mean(dtype=float) for name in ("clean", "circuit", "counterfactual")}
        return pd.DataFrame([row | means])

    def _preview(self) -> tuple[str, pd.DataFrame]:
        subject = "Faithfulness of the model without the circuit," if self.without else "Faithfulness"
        return f"{subject} on {len(self.values['kl']):,} prompts, by KL and by {self.metric}", self.to_frame()


def evaluate(
    task: Task, worker: Worker, circuits: Sequence[Paths], rows: Rows, without: bool = False
) -> list[Faithfulness]:
    """Each circuit on these prompts or, with `without`, the model less each circuit's paths."""
    arrays = task.per_example("running circuits", worker, partial(_scores, list(circuits), without), rows, runs=2)
    metric, kl, sample = arrays["metric"], arrays["kl"], Sample(task.units[rows], task.prompts.population)
    ends = {"clean": metric[:, 0], "counterfactual": metric[:, 1], "kl_counterfactual": kl[:, 1]}
    return [
        Faithfulness(len(paths), worker.metric.name, ends | {"circuit": metric[:, k], "kl": kl[:, k]}, sample, without)
        for k, paths in enumerate(circuits, 2)
    ]


def circuit_logits(runs: PairedRuns, worker: Worker, paths: Paths, without: bool) -> Logits:
    if without:
        return runs.without_paths([paths])
    return runs.as_circuit(wire(worker.graph, worker.graph.without_dead_ends(paths)))


def _scores(circuits: list[Paths], without: bool, worker: Worker, batch: Batch) -> dict[str, Tensor]:
    """The prompts' run, the counterfactuals', and then each circuit's."""
    runs = PairedRuns(worker, batch)
    logits = Logits.joined([runs.ends, *(circuit_logits(runs, worker, paths, without) for paths in circuits)])
    metrics = {"metric": worker.metric, "kl": NAMED["kl"]}
    return {name: runs.suffix.score(metric, logits, runs.clean_logits) for name, metric in metrics.items()}


def next_token_logits(paths: Paths, without: bool, worker: Worker, batch: Batch) -> dict[str, Tensor]:
    logits = circuit_logits(PairedRuns(worker, batch), worker, paths, without)
    return {"logits": logits.whole(logits.vectors[:, 0, 0])}
