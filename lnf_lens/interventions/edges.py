"""Where a head reads: its attention to the source beside the effect of cutting that edge, or every edge."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.choices import EDGE_MODES, SET_MODES
from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.edits import CutAttention, edge_taps, source_attention, source_term
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.logits import at_least_float32
from lnf_lens.engine.metrics import MetricLike, Metrics, choose_metric, choose_metrics
from lnf_lens.engine.parts import Head, check_heads
from lnf_lens.engine.sites import HEAD, PATTERN, Tap
from lnf_lens.errors import LensError, check_range
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.measure import as_effects
from lnf_lens.interventions.modes import Layers, Modes, chosen_units
from lnf_lens.interventions.reading import check_one_token
from lnf_lens.jobs.job import Job
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown, head_name


@dataclass(frozen=True, eq=False, repr=False)
class EdgeTable(Shown):
    """Each head's attention to the source, beside the effects of cutting that edge and of zeroing the head.

    `effects` has the modes zero and edge, and edge_patch where there is a counterfactual.

    >>> ll.edge_table(lm, prompts, layers=[8]).to_frame()
    """

    heads: list[Head]
    attention: Float[np.ndarray, "example head"]
    frac_norm: Float[np.ndarray, "example head"]
    effects: Effects

    def drops(self, mode: str) -> Float[np.ndarray, "example head"]:
        """One mode's drops, in the first metric."""
        return self.effects.select(mode=mode, metric=self.effects.variants["metric"][0]).drop

    def _modes(self) -> dict[str, str]:
        modes = self.effects.variants["mode"].unique()
        return {f"{'full' if mode == 'zero' else mode}_drop": mode for mode in modes}

    def to_frame(self) -> pd.DataFrame:
        """A row per head. `edge_over_full` is NaN where the full drop can't be told from zero."""
        sample = self.effects.sample
        estimates = {"attention": sample.interval(self.attention)}
        estimates |= {name: sample.interval(self.drops(mode)) for name, mode in self._modes().items()}
        estimates["edge_over_full"] = sample.ratio(
            self.drops("edge"), self.drops("zero"), max(self.effects.noise, 1e-9)
        )
        suffixes = [""] if sample.population else ["", "_low", "_high"]
        columns = {name + suffix: parts[k] for name, parts in estimates.items() for k, suffix in enumerate(suffixes)}
        return pd.DataFrame(self.heads, columns=["layer", "head"]).assign(**columns, frac_norm=self.frac_norm.mean(0))

    def per_example(self) -> pd.DataFrame:
        """A row for each example and head."""
        values = {"attention": self.attention, "frac_norm": self.frac_norm}
        values |= {name: self.drops(mode) for name, mode in self._modes().items()}
        heads = pd.DataFrame(self.heads, columns=["layer", "head"])
        frame = pd.DataFrame({"example": self.effects.examples.index}).merge(heads, how="cross")
        frame = frame.assign(**{name: value.ravel() for name, value in values.items()})
        return frame.merge(self.effects.examples, left_on="example", right_index=True, suffixes=("", "_data"))

    def plot(self, effect: str = "full_drop") -> figures.Figure:
        """Attention to the source against one of the drops."""
        frame = self.to_frame().assign(name=[head_name(head) for head in self.heads])
        label = f"{effect.replace('_', ' ')} in {self.effects.variants['metric'][0]}"
        return figures.scatter(frame, "attention", effect, "attention to the source", label, names="name")

    def _preview(self) -> tuple[str, pd.DataFrame]:
        frame = self.to_frame().filter(regex="(?<!_low)(?<!_high)$")
        return "Heads with the largest edge drops", frame.sort_values("edge_drop", key=np.abs, ascending=False).head(10)


def edge_table(
    model: Model,
    prompts: Prompts,
    metric: Metrics = None,
    *,
    layers: Layers = None,
    heads: Iterable[Head] | None = None,
    position: Position = "last",
    source: Position = "source",
    also: Iterable[str] = (),
    job: Job | None = None,
) -> EdgeTable:
    """For each head: its attention to `source`, the drop from zeroing it, and the drop from cutting that edge alone.

    `frac_norm` is the norm of what the edge writes over the norm of all that the head writes. `also` adds modes
    ("mean", "patch") to the same pass.

    >>> ll.edge_table(lm, prompts, layers=[8, 9], also=["patch"]).plot("patch_drop")
    """
    engine, metrics = Engine(model, prompts, job=job), choose_metrics(prompts, metric)
    check_one_token(prompts, position, "attention")
    prompts.counts(source)
    chosen = chosen_units(engine.adapter, HEAD, layers, heads)
    patchable = prompts.counterfactual is not None and {position, source}.isdisjoint(prompts.paired().unusable)
    modes = list(dict.fromkeys(["zero", *(EDGE_MODES if patchable else ["edge"]), *also]))
    if unknown := set(modes) - set(SET_MODES):
        raise LensError(f"an edge table can add the modes mean and patch, not {unknown.pop()!r}")
    edits = [Modes(source).edit(mode, Tap(HEAD, layer, position), (head,)) for mode in modes for layer, head in chosen]
    with engine.running("edges", (edits, metrics), heads=chosen, position=position, source=source, modes=modes):
        measured = engine.measure([[edit] for edit in edits], metrics, partial(_reading, chosen, position, source))
    effects = as_effects(engine, measured, [edit.label() for edit in edits])
    return EdgeTable(chosen, measured.observed["attention"], measured.observed["frac_norm"], effects)


def _reading(heads: list[Head], position: Position, source: Position, run: BatchRun) -> dict[str, Tensor]:
    layers = sorted({layer for layer, _ in heads})
    taps = {layer: (Tap(HEAD, layer, position), *edge_taps(layer, position, source)) for layer in layers}
    readings = run.read([tap for of_layer in taps.values() for tap in of_layer])
    attention, frac_norm = {}, {}
    for layer, (z, pattern, _) in taps.items():
        attention[layer] = source_attention(readings[pattern], run.prompts, source)[:, 0].sum(-1).cpu()
        outputs = torch.stack([source_term(readings, run.prompts, layer, position, source), readings[z]])[:, :, 0]
        written = torch.einsum("kehd,hdm->kehm", outputs, run.adapter.output_weights(layer))
        edge, full = at_least_float32(written).norm(dim=-1).cpu()
        frac_norm[layer] = edge / full.clamp(min=torch.finfo(full.dtype).tiny)
    return {
        name: torch.stack([by_layer[layer][:, head] for layer, head in heads], dim=1)
        for name, by_layer in (("attention", attention), ("frac_norm", frac_norm))
    }


@dataclass(frozen=True, eq=False, repr=False)
class AttentionRow(Shown):
    """Where one head reads, token by token, and what cutting each of those edges does.

    >>> ll.attention_row(lm, prompts, (8, 6)).to_frame().query("example == 0")
    """

    head: Head
    prompts: Prompts
    metric: str
    attention: Float[np.ndarray, "example pos"]
    drop: Float[np.ndarray, "example pos"]

    def to_frame(self) -> pd.DataFrame:
        """A row for each token of each example, with the names of the positions that it belongs to."""
        real = self.prompts.marks("all").numpy()
        example, index = real.nonzero()
        names = np.full(len(index), "", dtype=object)
        for name in [*self.prompts.span_names, "last"]:
            names[self.prompts.marks(name).numpy()[real]] += f" {name}"
        return pd.DataFrame(
            {
                "example": example,
                "index": index,
                "token": [word for row in range(len(self.prompts)) for word in self.prompts.own_words(row)],
                "position": [name.strip() for name in names],
                "attention": self.attention[real],
                "drop": self.drop[real],
            }
        )

    def plot(self, example: int = 0, last: int = 40) -> figures.Figure:
        """One example's tokens: the `last` few, and any earlier one that draws 2% of the attention."""
        check_range("example", example, 0, len(self.prompts) - 1)
        frame = self.to_frame().query("example == @example")
        frame = frame[(frame["index"] >= len(frame) - last) | (frame["attention"] >= 0.02)]
        rows = {"attention": "attention", "drop": f"knockout drop<br>in {self.metric}"}
        return figures.token_bars(frame, rows, f"{head_name(self.head)}, example {example}")

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return f"Where {head_name(self.head)} reads in example 0", self.to_frame().query("example == 0")


def attention_row(
    model: Model,
    prompts: Prompts,
    head: Head,
    metric: MetricLike | None = None,
    *,
    position: Position = "last",
    job: Job | None = None,
) -> AttentionRow:
    """One head's attention to every token, beside the drop from knocking out each of those edges.

    >>> ll.attention_row(lm, prompts, (8, 6)).plot(example=0)
    """
    engine, chosen = Engine(model, prompts, job=job), choose_metric(prompts, metric)
    check_one_token(prompts, position, "attention")
    ((layer, number),) = check_heads(engine.adapter, [head])
    variants = [[CutAttention(Tap(HEAD, layer, position), (number,), source)] for source in range(prompts.width)]
    with engine.running("attention row", (variants, chosen), head=(layer, number), position=position):
        reading = partial(_row, Tap(PATTERN, layer, position), number, prompts.width)
        measured = engine.measure(variants, [chosen], reading)
    drop = chosen.sign * (measured.clean[chosen.name][:, None] - measured.values[chosen.name])
    return AttentionRow((layer, number), prompts, chosen.name, measured.observed["attention"], drop)


def _row(tap: Tap, head: int, width: int, run: BatchRun) -> dict[str, Tensor]:
    row = run.read([tap])[tap][:, 0, head]
    return {"attention": torch.nn.functional.pad(row, (0, width - row.shape[1]))}
