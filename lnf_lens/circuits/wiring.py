"""Some paths, arranged for running: at each stage, a small matrix from the senders in use to the receivers in use."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.circuits.graph import Graph, Paths, Stage
from lnf_lens.circuits.parts import Streams
from lnf_lens.engine.parts import HEAD_INPUTS

# Past this share of a layer's heads, running them all costs less than copying their weights out.
_MOST_HEADS = 2 / 3


@dataclass(frozen=True)
class StageWiring:
    """`heads` are those in use for each of "q", "k" and "v". `writers` are those of its own that a path leaves."""

    stage: Stage
    heads: dict[str, list[int]]
    writers: list[int]
    shape: tuple[int, int, int]
    # Which of the wiring's paths end here, and their cells [place, receiver, sender] in the matrix.
    paths: Int[Tensor, " path"]
    cells: Int[Tensor, "3 path"]

    def received(
        self, weights: Float[Tensor, "run path"], changes: Streams, places: Int[Tensor, " token"]
    ) -> Float[Tensor, "receiver row d_model"]:
        """For each receiver, the weighted sum of its senders' changes."""
        own = weights[:, self.paths.to(weights.device)].to(changes)
        by_place = own.new_zeros(*self.shape, len(own)).index_put(tuple(self.cells.to(own.device)), own.T)
        changes = changes[: self.shape[2]]
        if len(own) == 1 and len(by_place) == 1:
            return (by_place[0, :, :, 0] @ changes.flatten(1)).unflatten(1, changes.shape[1:])
        by_row = by_place.permute(3, 0, 1, 2)[:, places.to(own.device)].flatten(0, 1)
        return torch.bmm(by_row, changes.transpose(0, 1)).transpose(0, 1)


def wire(graph: Graph, paths: Paths) -> list[StageWiring]:
    """For every stage, even one that no path enters."""
    ends = graph.ends(paths)
    senders = np.unique(ends.sender)
    # By position, there is one place more, for the tokens that have no paths.
    place_count = 1 if graph.places is None else graph.place_count + 1
    wirings = []
    for number, stage in enumerate(graph.stages):
        own = np.flatnonzero(ends.stage == number)
        receivers, heads = np.unique(ends.receiver[own]), {}
        if stage.kind == "heads":
            heads = _heads_in_use(receivers, graph.n_heads)
            receivers = np.array(
                [k * graph.n_heads + head for k, name in enumerate(HEAD_INPUTS) for head in heads[name]]
            )
        columns = np.searchsorted(senders, ends.sender[own])
        cells = np.stack([ends.place[own], np.searchsorted(receivers, ends.receiver[own]), columns])
        writers = [sender - stage.writes.start for sender in senders.tolist() if sender in stage.writes]
        shape = (place_count, len(receivers), int(columns.max(initial=-1)) + 1)
        wirings.append(StageWiring(stage, heads, writers, shape, torch.from_numpy(own), torch.from_numpy(cells)))
    return wirings


def uses_the_embedding(graph: Graph, paths: Paths) -> bool:
    return bool((graph.ends(paths).sender == 0).any())


def _heads_in_use(receivers: np.ndarray, head_count: int) -> dict[str, list[int]]:
    inputs, heads = np.divmod(receivers, head_count)
    in_use = {name: heads[inputs == number].tolist() for number, name in enumerate(HEAD_INPUTS)}
    return {
        name: list(range(head_count)) if len(own) > _MOST_HEADS * head_count else own for name, own in in_use.items()
    }
