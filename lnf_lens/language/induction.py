"""Induction, previous-token and duplicate-token scores (Olsson et al. 2022)."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens.engine.batch_run import BatchRun
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.layout import span_tokens, span_weights
from lnf_lens.engine.parts import Head
from lnf_lens.engine.sites import PATTERN, Tap
from lnf_lens.errors import check_range
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Position, Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown

PATTERNS = ("induction", "previous_token", "duplicate_token")


@dataclass(frozen=True, eq=False, repr=False)
class PatternScores(Shown):
    """Attention to the tokens after earlier copies of the query's, to the one before it, and to those copies."""

    scores: dict[str, Float[np.ndarray, "example layer head"]]

    def to_frame(self) -> pd.DataFrame:
        """A row for each head, with its mean score for each pattern."""
        layer, head = np.indices(self.scores["induction"].shape[1:]).reshape(2, -1)
        return pd.DataFrame(
            {"layer": layer, "head": head} | {name: self.scores[name].mean(0).ravel() for name in PATTERNS}
        )

    def top(self, pattern: str = "induction", count: int = 5) -> list[Head]:
        """The (layer, head) pairs with the highest scores, as in `scores.top("previous_token", 1)`."""
        best = self.to_frame().nlargest(count, pattern)
        return list(zip(best["layer"].tolist(), best["head"].tolist(), strict=True))

    def plot(self) -> figures.Figure:
        """A heatmap of the heads for each pattern, on one scale."""
        frame = self.to_frame().melt(["layer", "head"], var_name="pattern")
        return figures.heatmaps(frame, "head", "layer", "value", "attention", ["pattern"], shared=True)

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return "The heads with the highest induction scores", self.to_frame().nlargest(10, "induction")


def induction_scores(model: Model, length: int = 50, sequences: int = 16, seed: int = 0) -> PatternScores:
    """Every head's scores on the second half of BOS, `length` distinct random tokens, and the same tokens again."""
    adapter, tokenizer = adapt(model), model.tokenizer
    special = tokenizer.all_special_ids if tokenizer else []
    vocabulary = np.setdiff1d(np.arange(min(adapter.d_vocab, len(tokenizer or range(adapter.d_vocab)))), special)
    check_range("length", length, 2, min(len(vocabulary), (adapter.n_ctx - 1) // 2))
    check_range("sequences", sequences, 1, 10_000)
    random = np.random.default_rng(seed)
    half = np.stack([random.choice(vocabulary, length, replace=False) for _ in range(sequences)])
    opening = np.full((sequences, 1 if tokenizer else 0), tokenizer.bos_token_id if tokenizer else 0)
    ids = torch.from_numpy(np.hstack([opening, half, half]))
    repeat = (torch.arange(ids.shape[1]) >= ids.shape[1] - length).expand_as(ids)
    prompts = Prompts.of_ids(ids, answers=0 * ids[:, :1], spans={"repeat": repeat})
    return pattern_scores(model, prompts, "repeat")


def pattern_scores(model: Model, prompts: Prompts, position: Position = "last") -> PatternScores:
    """The same scores on any prompts, averaged over the tokens at `position`."""
    return PatternScores(Engine(model, prompts).per_example("attention patterns", partial(_scores, position)))


def _scores(position: Position, run: BatchRun) -> dict[str, Tensor]:
    ids, where = run.prompts.right_padded_ids, run.prompts.marks(position)
    queries, keys = span_tokens(where)[..., None], torch.arange(ids.shape[1])
    duplicate = (ids[:, None] == ids.gather(1, queries[..., 0])[..., None]) & (keys < queries)
    masks = torch.stack([duplicate.roll(1, 2), keys == queries - 1, duplicate])
    weights = masks * (span_weights(run.prompts, position) / where.sum(1, keepdim=True))[..., None]
    patterns = run.read([Tap(PATTERN, layer, position) for layer in range(run.adapter.n_layers)]).values()
    scores = torch.stack([torch.einsum("eqhk,peqk->peh", each.cpu().float(), weights) for each in patterns], dim=2)
    return dict(zip(PATTERNS, scores, strict=True))
