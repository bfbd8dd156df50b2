"""The clean pass of the fast path: each layer's input, keys and values, with a shared header computed once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lnf_lens.digest import digest
from lnf_lens.engine.layout import Layout
from lnf_lens.engine.tree import TokenTree
from lnf_lens.engine.write_hooks import by_hook_name
from lnf_lens.engine.writes import EVERY_SLOT, Owned, Variant, apply_writes
from lnf_lens.models.adapter import Adapter, Extend

_SHARED_BYTES = 2**31
_REMEMBERED_HEADERS = 2


class EnoughSeen(Exception):
    """Ends a pass inside its last block, whose output no one needs."""


def within_window(
    adapter: Adapter, layer: int, key_positions: Int[Tensor, "example key"], visible: Bool[Tensor, "example query key"]
) -> Bool[Tensor, "example query key"]:
    window = adapter.window(layer)
    if not window:
        return visible
    query_positions = key_positions[:, -visible.shape[1] :]
    return visible & (query_positions[..., None] - key_positions[:, None] < window)


def run_block(
    adapter: Adapter,
    layer: int,
    resid: Float[Tensor, "example query d_model"],
    key_positions: Int[Tensor, "example key"],
    visible: Bool[Tensor, "example query key"],
    extend: Extend,
) -> Float[Tensor, "example query d_model"]:
    """One block, on its own device and within its own window. The queries are the last of the keys."""
    visible = within_window(adapter, layer, key_positions, visible)
    device = adapter.block_device(layer)
    return adapter.run_block(layer, resid.to(device), key_positions.to(device), visible.to(device), extend)


class CleanPass:
    """The tokens of `tree` that follow `header`, under the `standing` writes. It runs only as deep as is needed."""

    def __init__(self, adapter: Adapter, tree: TokenTree, header: "CleanPass | None", standing: Variant) -> None:
        self._adapter, self._tree, self._header, self._standing = adapter, tree, header, standing
        self.start: int = header._tree.size if header else 0
        # Each layer's input before any write to it, as [example, pos, d_model].
        self._resid: dict[int, Tensor] = {}
        # Each layer's keys and values, as [example, head, pos, d_head].
        self._keys: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        """Once it has run to the top."""
        adapter, tokens = self._adapter, self._tree.ids[:, self.start :].numel()
        return tokens * adapter.n_layers * (adapter.d_model + 2 * adapter.key_width) * adapter.dtype.itemsize

    @torch.no_grad()
    def run_to(self, top: int) -> None:
        """Run as far as the keys and values of layer `top`."""
        if top in self._keys:
            return
        if self._header:
            self._header.run_to(top)
        adapter, nodes = self._adapter, self._tree.nodes
        queries = nodes.columns(slice(self.start, None))
        positions, visible = nodes.position.to(adapter.device), queries.sees(nodes).to(adapter.device)
        layout = Layout(self._tree.prompts, queries.number, nodes.number)
        if not self._resid:
            self._resid[0] = adapter.embed(self._tree.ids[:, self.start :], positions[:, self.start :])

        def edit(writes: Variant, activation: Tensor, hook: Any) -> Tensor:
            return apply_writes(activation, layout, [Owned(EVERY_SLOT, writes)])

        def keep(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            self._keys[layer], self._values[layer] = keys, values
            if layer == top:
                raise EnoughSeen
            return self.extender(layer, self.start)(keys, values)

        hooks = [(name, partial(edit, writes)) for name, writes in by_hook_name(adapter, self._standing).items()]
        with adapter.hooked(hooks), suppress(EnoughSeen):
            for layer in range(max(self._resid), top + 1):
                resid = self._resid[layer]
                self._resid[layer + 1] = run_block(adapter, layer, resid, positions, visible, partial(keep, layer))

    def resid_at(self, layer: int, tokens: Int[Tensor, "example slot"]) -> Float[Tensor, "example slot d_model"]:
        own = self._resid[layer]
        tokens = tokens.to(own.device)
        examples = torch.arange(len(own), device=own.device)[:, None]
        resid = own[examples, (tokens - self.start).clamp(0, own.shape[1] - 1)]
        if self._header is None:
            return resid
        in_header = self._header._resid[layer][0, tokens.clamp(max=self.start - 1)]
        return torch.where((tokens < self.start)[..., None], in_header, resid)

    def extender(self, layer: int, count: int) -> Extend:
        """Puts the first `count` clean keys and values before a block's new ones."""
        parts = [(self._header, count), (self, count - self.start)]
        used = [(part, tokens) for part, tokens in parts if part and tokens > 0]
        past_keys = [part._keys[layer][:, :, :tokens] for part, tokens in used]
        past_values = [part._values[layer][:, :, :tokens] for part, tokens in used]
        return lambda keys, values: (_after(past_keys, keys), _after(past_values, values))


def _after(past: list[Tensor], new: Tensor) -> Tensor:
    if not past:
        return new
    # `new` may hold several runs of the batch, one after another. A header has one row for all.
    by_run = new.unflatten(0, (-1, len(past[-1])))
    return torch.cat([*(part.expand(*by_run.shape[:2], -1, -1, -1) for part in past), by_run], dim=3).flatten(0, 1)


SharedPasses = dict[tuple[object, str], CleanPass]
_shared: ContextVar[SharedPasses | None] = ContextVar("shared clean passes", default=None)


@contextmanager
def sharing_clean_passes(store: SharedPasses) -> Iterator[None]:
    """Inside, sweeps of the same prompts share one clean pass through `store`, within 2 GiB. The weights must stay.

    Where passes are being shared already, that store goes on serving.
    """
    outer = _shared.get()
    token = _shared.set(store if outer is None else outer)
    try:
        yield
    finally:
        _shared.reset(token)


def stop_sharing_passes() -> bool:
    """Give up the shared passes' memory, until `sharing_clean_passes` ends. Says whether there were any."""
    store = _shared.get()
    if not store:
        return False
    store.clear()
    _shared.set(None)
    return True


class CleanPasses:
    """Makes one sweep's clean passes, and remembers its last two headers: a batch's and its counterfactuals'."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._headers: dict[bytes, CleanPass] = {}

    def __reduce__(self) -> tuple[type, tuple[Adapter]]:
        return CleanPasses, (self._adapter,)

    def of(self, tree: TokenTree, header_length: int, standing: Variant) -> CleanPass:
        header_length = min([header_length, *(write.alike_until(tree.prompts) for write in standing)])
        header = self._header(tree, header_length, standing) if header_length else None
        run = CleanPass(self._adapter, tree, header, standing)
        shared = _shared.get()
        if shared is None or standing:
            return run
        key = (self._adapter.model, digest(tree.ids.numpy(), *(part.numpy() for part in tree.nodes), header_length))
        if key not in shared and sum(each.nbytes for each in (run, *shared.values())) <= _SHARED_BYTES:
            shared[key] = run
        return shared.get(key, run)

    def _header(self, tree: TokenTree, length: int, standing: Variant) -> CleanPass:
        first_row = torch.tensor([0])
        touching = [write.take(first_row) for write in standing if write.first_token(tree.prompts)[0] < length]
        header = CleanPass(self._adapter, tree.header(length), None, touching)
        if touching:
            return header
        key = tree.ids[0, :length].numpy().tobytes()
        self._headers[key] = self._headers.pop(key, header)
        self._headers = dict(list(self._headers.items())[-_REMEMBERED_HEADERS:])
        return self._headers[key]
