"""The fast path: many variants of an example side by side along the sequence axis.

An edit at layer L and token p changes nothing before p or below L. So a variant is only the tokens from p on, and it
joins its pack at layer L as a copy of the clean run. A mask lets it see the clean tokens before p and itself.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.clean import CleanPass, CleanPasses, EnoughSeen, run_block
from lnf_lens.engine.layout import Layout, read
from lnf_lens.engine.logits import Logits, Unembedded
from lnf_lens.engine.sites import Tap
from lnf_lens.engine.targets import Targets
from lnf_lens.engine.tree import TokenTree
from lnf_lens.engine.write_hooks import by_hook_name
from lnf_lens.engine.writes import EVERY_SLOT, Owned, Variant, apply_writes, check_fired
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.prompts import Prompts

# Attention within a pack is quadratic in this.
PACK_TOKENS = 160
# The variants that are scored together leave this many numbers in the final stream.
_NUMBERS_AT_ONCE = 2**24


class _Member(NamedTuple):
    """A variant as it runs: from `layer` up, on `size` tokens from `start`."""

    number: int
    writes: Variant
    layer: int
    start: Int[Tensor, " example"]
    size: int


class _Pack:
    """The slots of some members, sorted by the layer at which they join, and who sees whom.

    For a prompt "a b c", a member that starts at b and one that starts at c:

                      keys:  clean    first   second
                             a  b     b  c    c
        first member    b    x  .     x  .    .
                        c    x  .     x  x    .
        second member   c    x  x     .  .    x
    """

    def __init__(self, tree: TokenTree, members: list[_Member]) -> None:
        self.members = members
        self._bounds = [0, *accumulate(member.size for member in members)]
        self.slots = [slice(*self._bounds[k : k + 2]) for k in range(len(members))]
        starts = torch.stack([member.start for member in members], dim=1)
        # A member's slot is its token's number plus this.
        self.shifts = torch.tensor(self._bounds[:-1]) - starts
        owner = torch.repeat_interleave(torch.tensor([member.size for member in members]))
        queries = tree.nodes.at(torch.arange(len(owner)) - self.shifts[:, owner])

        self.clean_keys = int(starts.max())
        past = tree.nodes.columns(slice(self.clean_keys))
        sees_clean = queries.sees(past) & (past.number[:, None] < starts[:, owner, None])
        sees_own = queries.sees(queries) & (owner[:, None] == owner)
        self.visible = torch.cat([sees_clean, sees_own], dim=2)
        self.key_positions = torch.cat([past.position, queries.position], dim=1)
        self._whole = Layout(tree.prompts, queries.number, torch.cat([past.number, queries.number], dim=1))

    def size_at(self, layer: int) -> int:
        return self._bounds[sum(member.layer <= layer for member in self.members)]

    def layout(self, size: int) -> Layout:
        """While only the first `size` slots have joined."""
        prompts, tokens, keys = self._whole
        return Layout(prompts, tokens[:, :size], keys[:, : self.clean_keys + size])


class PackedRun:
    """One batch on the fast path. The `standing` writes act in the clean pass and in every variant."""

    def __init__(
        self,
        adapter: Adapter,
        prompts: Prompts,
        targets: Targets,
        standing: Variant,
        passes: CleanPasses,
        header_length: int,
    ) -> None:
        self._adapter, self._prompts, self._targets, self._standing = adapter, prompts, targets, standing
        self._passes, self._header_length = passes, header_length
        self.variants_at_once = max(1, _NUMBERS_AT_ONCE // (targets.fed.numel() * adapter.d_model))

    @cached_property
    def _tree(self) -> TokenTree:
        return TokenTree.of(self._prompts, self._targets)

    @cached_property
    def _clean(self) -> CleanPass:
        return self._passes.of(self._tree, self._header_length, self._standing)

    def logits(self, variants: Sequence[Variant]) -> Logits:
        top, scored = self._adapter.n_layers - 1, self._tree.slots(self._targets)
        numbers, streams = [], []
        for pack in self._packs(variants, top, self._prompts.lengths - 1, self._tree.ends):
            resid, _ = self._forward(pack, top, ())
            slots = (scored[:, None] + pack.shifts[..., None]).to(resid.device)
            streams.append(resid[torch.arange(len(resid), device=resid.device)[:, None, None], slots])
            numbers += [member.number for member in pack.members]
        return Unembedded.of(self._adapter, torch.cat(streams, dim=1)[:, torch.tensor(numbers).argsort()])

    def read(self, taps: Sequence[Tap], variants: Sequence[Variant]) -> dict[Tap, Tensor]:
        """Each tap as [example, variant, token, ...]."""
        marked = torch.stack([self._prompts.marks(position) for position in {tap.position for tap in taps}]).any(0)
        first = marked.byte().argmax(1)
        end = marked.shape[1] - marked.flip(1).byte().argmax(1)
        layers = [tap.layer for tap in taps]
        seen: dict[tuple[Tap, int], Tensor] = {}
        for pack in self._packs(variants, min(layers), first, end):
            seen |= self._forward(pack, max(layers), taps)[1]
        return {tap: torch.stack([seen[tap, number] for number in range(len(variants))], dim=1) for tap in taps}

    def _packs(
        self, variants: Sequence[Variant], layer: int, first: Int[Tensor, " example"], end: Int[Tensor, " example"]
    ) -> Iterator[_Pack]:
        """Every variant runs from `layer` or below, and covers at least the tokens from `first` up to `end`."""
        members, extents = [], {}
        for number, writes in enumerate(variants):
            positions = frozenset(write.tap.position for write in writes)
            if positions not in extents:
                start = torch.stack([first, *(write.first_token(self._prompts) for write in writes)]).amin(0)
                extents[positions] = (start, int((end - start).max()))
            lowest = min([layer, *(write.tap.layer for write in writes)])
            members.append(_Member(number, writes, lowest, *extents[positions]))
        packed: list[_Member] = []
        tokens = 0
        for member in sorted(members, key=lambda member: member.layer):
            if packed and tokens + member.size > PACK_TOKENS:
                yield _Pack(self._tree, packed)
                packed, tokens = [], 0
            packed.append(member)
            tokens += member.size
        yield _Pack(self._tree, packed)

    def _forward(
        self, pack: _Pack, top: int, taps: Sequence[Tap]
    ) -> tuple[Float[Tensor, "example slot d_model"], dict[tuple[Tap, int], Tensor]]:
        """Run a pack through layer `top`, or until its `taps` are read for each member."""
        adapter, clean, lowest = self._adapter, self._clean, pack.members[0].layer
        clean.run_to(top)
        visitor = _Visitor(adapter, pack, self._standing, taps, range(lowest, top + 1))
        visible, key_positions = pack.visible.to(adapter.device), pack.key_positions.to(adapter.device)
        tokens = pack.layout(pack.size_at(top)).tokens.to(adapter.device)
        resid = clean.resid_at(lowest, tokens[:, :0])
        with adapter.hooked(visitor.hooks()), suppress(EnoughSeen):
            for layer in range(lowest, top + 1):
                size = pack.size_at(layer)
                if size > resid.shape[1]:
                    joining = clean.resid_at(layer, tokens[:, resid.shape[1] : size])
                    resid = torch.cat([resid, joining.to(resid.device)], dim=1)
                visitor.layout = pack.layout(size)
                keys = slice(pack.clean_keys + size)
                extend = clean.extender(layer, pack.clean_keys)
                resid = run_block(adapter, layer, resid, key_positions[:, keys], visible[:, :size, keys], extend)
        visitor.check_fired()
        return resid, visitor.seen


class _Visitor:
    """The hooks of one pack: at each point, the standing writes, then each member's own, then the readings."""

    layout: Layout

    def __init__(self, adapter: Adapter, pack: _Pack, standing: Variant, taps: Sequence[Tap], layers: range) -> None:
        self._pack, self._wanted = pack, len(taps) * len(pack.members)
        self._standing = by_hook_name(adapter, [write for write in standing if write.tap.layer in layers])
        self._writes: dict[str, list[Owned]] = defaultdict(list)
        for member, slots in zip(pack.members, pack.slots, strict=True):
            for name, writes in by_hook_name(adapter, member.writes).items():
                self._writes[name].append(Owned(slots, writes))
        self._taps: dict[str, list[Tap]] = defaultdict(list)
        for tap in taps:
            self._taps[tap.site.hook_name(adapter, tap.layer)].append(tap)
        self._fired: list[str] = []
        self.seen: dict[tuple[Tap, int], Tensor] = {}

    def hooks(self) -> list[tuple[str, Any]]:
        return [(name, partial(self._visit, name)) for name in {*self._standing, *self._writes, *self._taps}]

    def _visit(self, name: str, activation: Tensor, hook: Any) -> Tensor:
        self._fired.append(name)
        activation = apply_writes(activation, self.layout, [Owned(EVERY_SLOT, self._standing.get(name, []))])
        activation = apply_writes(activation, self.layout, self._writes.get(name, []))
        for tap in self._taps.get(name, []):
            for member, slots in zip(self._pack.members, self._pack.slots, strict=True):
                self.seen[tap, member.number] = read(activation, tap, self.layout, slots)
        if self._wanted and len(self.seen) == self._wanted:
            raise EnoughSeen
        return activation

    def check_fired(self) -> None:
        # A reading may end the pass before a later write.
        check_fired(self._taps or [*self._standing, *self._writes], self._fired)
