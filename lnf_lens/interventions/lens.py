"""The logit lens (nostalgebraist 2020): what the model would say if it stopped after each layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from lnf_lens.engine.baselines import Baseline, Reader
from lnf_lens.engine.changes import Set
from lnf_lens.engine.edits import Edit, Need, Supplies
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.layout import Readings
from lnf_lens.engine.metrics import Metric, Metrics, choose_metrics
from lnf_lens.engine.readout import Readout, Scores
from lnf_lens.engine.sites import ATTENTION, MLP, RESID, RESID_POST, Tap
from lnf_lens.engine.writes import Variant, Write
from lnf_lens.errors import LensError
from lnf_lens.interventions.effects import Effects
from lnf_lens.interventions.measure import as_effects
from lnf_lens.interventions.modes import recipe_writes
from lnf_lens.interventions.reading import check_one_token
from lnf_lens.models.adapter import Hook, Model
from lnf_lens.prompts.positions import Position
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown


@dataclass(frozen=True, eq=False, repr=False)
class LogitLens(Shown):
    """The metric, read from the stream after each layer. Layer 0 is the embedding, and layer k is after k blocks.

    >>> ll.logit_lens(lm, prompts, metric="prob").plot()
    """

    effects: Effects
    top_ids: Int[np.ndarray, "example layer"]
    spellings: dict[int, str]

    @property
    def values(self) -> np.ndarray:
        """[example, layer], and a further block of layers for each further metric."""
        return self.effects.intervened

    def to_frame(self) -> pd.DataFrame:
        """A row for each example, metric and layer, with the `value` and the most likely next token.

        >>> lens.to_frame().query("example == 0")[["layer", "top_token"]]
        """
        frame = self.effects.to_frame().drop(columns=["clean", "drop"]).rename(columns={"intervened": "value"})
        top = self.top_ids[frame["example"], frame["layer"]]
        return frame.assign(top_token=[self.spellings[token] for token in top.tolist()])

    def summary(self) -> pd.DataFrame:
        """A row for each metric and layer, with the mean `value` and its 95% interval.

        >>> lens.summary().query("value > 0")["layer"].min()
        """
        mean, low, high = self.effects.sample.interval(self.values)
        return self.effects.variants[["metric", "layer"]].assign(value=mean, low=low, high=high)

    def plot(self) -> figures.Figure:
        """A line for each metric, over the layers.

        >>> lens.plot().show()
        """
        return figures.lines(self.summary(), "layer", "value", "value, read through the unembedding", "metric")

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return "The logit lens: the metric after each count of blocks", self.summary()


def logit_lens(
    model: Model,
    prompts: Prompts,
    metric: Metrics = None,
    *,
    position: Position = "last",
    given: Sequence[Hook] | None = None,
    fast: bool = True,
) -> LogitLens:
    """Put the stream after each layer through the final norm and the unembedding, and score it.

    >>> ll.logit_lens(lm, prompts, "logprob").summary()

    Every metric works; `kl` is the distance from the whole model's prediction at the last token. At another `position`
    than the last, answers must be one token.
    """
    engine = Engine(model, prompts, fast, given=recipe_writes(given, prompts))
    metrics, layers = choose_metrics(prompts, metric), range(engine.adapter.n_layers + 1)
    check_one_token(prompts, position, "the logit lens")
    feeds_tokens = engine.runner(metrics).feeds_tokens
    if feeds_tokens and position != "last":
        raise LensError("answers of several tokens can be read only at the last position")
    if feeds_tokens and any(_edits_the_scored_stream(write, prompts) for write in engine.given):
        raise LensError("under a recipe that edits the stream at the last token, the lens needs one-token answers")
    edits = [_StopAfter(layer) if feeds_tokens else _ReadAt(layer, position) for layer in layers]
    measured = engine.measure([[edit] for edit in edits], [*metrics, _TOP_TOKEN])

    top_ids = measured.values[_TOP_TOKEN.name].astype(int)
    tokenizer = model.tokenizer
    spellings = {
        token: tokenizer.decode([token]) if tokenizer else prompts.vocabulary.get(token, f"<{token}>")
        for token in np.unique(top_ids).tolist()
    }
    labels = [{"mode": "lens", "layer": layer} for layer in layers]
    return LogitLens(as_effects(engine, measured.only(metrics), labels), top_ids, spellings)


def _edits_the_scored_stream(write: Write, prompts: Prompts) -> bool:
    """`_StopAfter` silences the later blocks, but such an edit would still reach the earlier layers' readings."""
    return bool(write.tap.blocks_below) and (write.onward or write.meets(prompts, "last"))


class _TopToken(Metric):
    def score(self, readout: Readout) -> Scores:
        return readout.top_tokens[..., 0].float()


_TOP_TOKEN = _TopToken("top token")


@dataclass(frozen=True)
class _Own(Baseline):
    mode = "own"

    def values(self, reader: Reader, taps: Sequence[Tap]) -> Readings:
        return reader.read(taps)


@dataclass(frozen=True)
class _ReadAt(Edit):
    """The last token's final stream becomes the stream at `position` after so many blocks."""

    blocks: int
    position: Position

    def needs(self) -> Iterable[Need]:
        site, layer = (RESID_POST, self.blocks - 1) if self.blocks else (RESID, 0)
        return [Need(_Own(), Tap(site, layer, self.position))]

    def writes(self, supplies: Supplies) -> Variant:
        (need,) = self.needs()
        return [Write(Tap(RESID_POST, supplies.adapter.n_layers - 1), Set(supplies.values[need]))]


@dataclass(frozen=True)
class _StopAfter(Edit):
    """Later blocks write nothing, at the last token or at the answer's tokens that follow it."""

    blocks: int

    def writes(self, supplies: Supplies) -> Variant:
        adapter, nothing = supplies.adapter, Set(torch.zeros(1, 1))
        sites = [ATTENTION, MLP] if adapter.has_mlps else [ATTENTION]
        later = range(self.blocks, adapter.n_layers)
        return [Write(Tap(site, layer), nothing, onward=True) for layer in later for site in sites]
