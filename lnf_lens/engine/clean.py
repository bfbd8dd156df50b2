"""The clean pass of the fast sweep: each layer's input, keys and values, with a shared header computed once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lnf_lens.digest import digest
from lnf_lens.engine.metrics import Targets
from lnf_lens.models.adapter import Adapter, Extend
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts

_SHARED_BYTES = 2**31


class Nodes(NamedTuple):
    """Tokens as a tree: the prompt, then the answer's branch, then the foil's, then padding."""

    number: Int[Tensor, "example node"]
    position: Int[Tensor, "example node"]
    # 0 in the prompt, 1 in the answer, 2 in the foil.
    branch: Int[Tensor, "example node"]

    def at(self, index: Int[Tensor, "example slot"]) -> "Nodes":
        """Indices past the end give padding that no real token can see."""
        clamped = index.clamp(max=self.number.shape[1] - 1)
        return Nodes(index, self.position.gather(1, clamped), self.branch.gather(1, clamped))

    def columns(self, span: slice) -> "Nodes":
        return Nodes(*(part[:, span] for part in self))

    def sees(self, keys: "Nodes") -> Bool[Tensor, "example query key"]:
        same_branch = (keys.branch[:, None] == 0) | (keys.branch[:, None] == self.branch[..., None])
        return (keys.number[:, None] <= self.number[..., None]) & same_branch


def token_tree(prompts: Prompts) -> tuple[Int[Tensor, "example node"], Nodes]:
    targets = Targets.of(prompts, ("accuracy",))
    lengths = prompts.lengths[:, None]
    index = torch.arange(int((lengths[:, 0] + (targets.fed != NO_TOKEN).sum(1)).max())).expand(len(prompts), -1)
    slot = (index - lengths + 1).clamp(0, targets.fed.shape[1] - 1)
    in_prompt, in_answer = index < lengths, targets.answer.gather(1, slot) != NO_TOKEN
    fed = targets.fed.gather(1, slot).clamp(min=0)
    ids = torch.where(
        in_prompt, prompts.right_padded_ids.gather(1, index.clamp(max=prompts.right_padded_ids.shape[1] - 1)), fed
    )
    answer_nodes = (targets.answer[:, 1:] != NO_TOKEN).sum(1, keepdim=True)
    position = torch.where(in_prompt | in_answer, index, index - answer_nodes)
    return ids, Nodes(index, position, torch.where(in_prompt, 0, 2 - in_answer.long()))


def run_block(
    adapter: Adapter,
    layer: int,
    resid: Float[Tensor, "example query d_model"],
    key_positions: Int[Tensor, "example key"],
    visible: Bool[Tensor, "example query key"],
    extend: Extend,
) -> Float[Tensor, "example query d_model"]:
    """One block, on its own device and within its own window."""
    if window := adapter.window(layer):
        visible = visible & (key_positions[:, -resid.shape[1] :, None] - key_positions[:, None] < window)
    device = adapter.block_device(layer)
    return adapter.run_block(layer, resid.to(device), key_positions.to(device), visible.to(device), extend)


class EnoughSeen(Exception):
    """Ends a pass inside its last block, whose output no one needs."""


@dataclass
class CleanPass:
    """By layer, for the tokens after `header`."""

    header: "CleanPass | None"
    resid: list[Float[Tensor, "example pos d_model"]] = field(default_factory=list)
    keys: list[Float[Tensor, "example head pos d_head"]] = field(default_factory=list)
    values: list[Float[Tensor, "example head pos d_head"]] = field(default_factory=list)

    @property
    def start(self) -> int:
        return self.header.resid[0].shape[1] if self.header else 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.resid, *self.keys, *self.values))

    def resid_at(self, layer: int, index: Int[Tensor, "example slot"]) -> Float[Tensor, "example slot d_model"]:
        own = self.resid[layer]
        resid = own[torch.arange(len(own))[:, None], (index - self.start).clamp(0, own.shape[1] - 1)]
        if self.header and (early := index < self.start).any():
            resid[early] = self.header.resid[layer][0, index[early]]
        return resid

    def extender(self, layer: int, reach: int) -> Extend:
        """Puts the first `reach` clean keys and values before a block's new ones."""
        passes = [(self.header, reach), (self, reach - self.start)]
        past = [(run.keys[layer][:, :, :n], run.values[layer][:, :, :n]) for run, n in passes if run and n > 0]

        def extend(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = (
                torch.cat([*(part[k].expand(len(new), -1, -1, -1) for part in past), new], dim=2)
                for k, new in enumerate((keys, values))
            )
            return keys, values

        return extend


def _run_clean(adapter: Adapter, ids: Tensor, nodes: Nodes, header: CleanPass | None) -> CleanPass:
    run = CleanPass(header)
    queries = nodes.columns(slice(run.start, None))
    visible = queries.sees(nodes)
    resid = adapter.embed(ids[:, run.start :], queries.position)

    def keep(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        run.keys.append(keys)
        run.values.append(values)
        if len(run.keys) == adapter.n_layers:
            raise EnoughSeen
        return run.extender(len(run.keys) - 1, run.start)(keys, values)

    with suppress(EnoughSeen):
        for layer in range(adapter.n_layers):
            run.resid.append(resid)
            resid = run_block(adapter, layer, resid, nodes.position, visible, keep)
    return run


SharedPasses = dict[tuple[object, str], CleanPass]
_shared: ContextVar[SharedPasses | None] = ContextVar("shared clean passes", default=None)


@contextmanager
def sharing_clean_passes(store: SharedPasses) -> Iterator[None]:
    """Inside, sweeps of the same prompts share one clean pass through `store`, within 2 GiB. The weights must stay."""
    token = _shared.set(store)
    try:
        yield
    finally:
        _shared.reset(token)


class CleanPasses:
    """Runs one sweep's clean passes, and remembers its last two headers: a batch's and its counterfactuals'."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._headers: dict[bytes, CleanPass] = {}

    def __reduce__(self) -> tuple[type, tuple[Adapter]]:
        return CleanPasses, (self._adapter,)

    def run(self, ids: Int[Tensor, "example node"], nodes: Nodes, header_length: int) -> CleanPass:
        shared = _shared.get()
        if shared is None:
            return self._run(ids, nodes, header_length)
        key = (self._adapter.model, digest(ids.numpy(), nodes.position.numpy(), nodes.branch.numpy(), header_length))
        run = shared.get(key) or self._run(ids, nodes, header_length)
        if sum(kept.nbytes for kept in (run, *shared.values())) <= _SHARED_BYTES:
            shared[key] = run
        return run

    def _run(self, ids: Int[Tensor, "example node"], nodes: Nodes, header_length: int) -> CleanPass:
        if not header_length:
            return _run_clean(self._adapter, ids, nodes, None)
        key = ids[0, :header_length].numpy().tobytes()
        header = self._headers.pop(key, None) or _run_clean(
            self._adapter, ids[:1, :header_length], Nodes(*(part[:1, :header_length] for part in nodes)), None
        )
        self._headers = dict([*self._headers.items(), (key, header)][-2:])
        return _run_clean(self._adapter, ids, nodes, header)
