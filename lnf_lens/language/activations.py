"""Residual streams and head outputs at named positions, as arrays for probes and steering."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from lnf_lens.engine.engine import Engine
from lnf_lens.engine.layout import span_weights
from lnf_lens.engine.sites import HEAD, RESID, RESID_POST, Tap
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts


def residuals(
    model: Model, prompts: Prompts, positions: Iterable[str], layers: Iterable[int] | None = None
) -> dict[str, Float[np.ndarray, "layer example d_model"]]:
    """The mean over each position's tokens. Layer 0 is the embedding, and layer k the stream after k blocks."""
    engine = Engine(model, prompts)
    depths = list(range(engine.adapter.n_layers + 1) if layers is None else layers)
    taps = {
        position: [Tap(RESID_POST, depth - 1, position) if depth else Tap(RESID, 0, position) for depth in depths]
        for position in positions
    }
    readings = engine.read(tap for of_position in taps.values() for tap in of_position)
    pooled = {}
    for position, of_position in taps.items():
        real = span_weights(prompts, position)[..., None]
        pooled[position] = np.stack([((readings.pop(tap) * real).sum(1) / real.sum(1)).numpy() for tap in of_position])
    return pooled


def stream_and_heads(
    model: Model, prompts: Prompts, position: str, layer: int
) -> tuple[Float[np.ndarray, "example d_model"], Float[np.ndarray, "example head d_head"]]:
    """At a position's last token: the stream after `layer` blocks, and the z of every head in those blocks."""
    taps = [Tap(RESID_POST, layer - 1, position), *(Tap(HEAD, below, position) for below in range(layer))]
    stream, *heads = (values[:, -1].numpy() for values in Engine(model, prompts).read(taps).values())
    return stream, np.concatenate(heads, axis=1)
