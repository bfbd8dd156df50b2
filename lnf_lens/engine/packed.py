"""The fast path: many variants of an example side by side along the sequence axis.

An edit at layer L and token p changes nothing before p or below L. So a variant is only the tokens from p on, and it
joins its pack at layer L as a copy of the clean run. A mask lets it see the clean tokens before p and itself.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lnf_lens.engine.clean import CleanPass, CleanPasses, EnoughSeen, Nodes, run_block, token_tree
from lnf_lens.engine.metrics import Readout, Targets
from lnf_lens.engine.readout import read_out
from lnf_lens.engine.writes import Layout, Tap, Variant, check_fired, read
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts

# Attention within a pack is quadratic in this.
PACK_TOKENS = 160


@dataclass(frozen=True)
class _Member:
    number: int
    writes: Variant
    layer: int
    start: Int[Tensor, " example"]
    size: int


class PackedRun:
    def __init__(self, adapter: Adapter, prompts: Prompts, passes: CleanPasses, header_length: int) -> None:
        self.adapter, self.prompts = adapter, prompts
        self._ids, self._nodes = token_tree(prompts)
        self._passes, self._header_length = passes, header_length

    @cached_property
    def _clean(self) -> CleanPass:
        return self._passes.run(self._ids, self._nodes, self._header_length)

    def score(self, variants: Sequence[Variant], targets: Targets) -> dict[str, Float[Tensor, "example variant"]]:
        last, top = self.prompts.lengths - 1, self.adapter.n_layers - 1
        end = last + 1 + (targets.fed != NO_TOKEN).sum(1)
        slots = last[:, None] + torch.arange(targets.fed.shape[1])
        rows = torch.arange(len(last))[:, None, None]
        numbers, readouts = [], []
        for pack in self._packs(variants, top, last, end):
            resid, layouts, _ = self._forward(pack, top, ())
            scored = torch.stack([slots + layout.shift[:, None] for layout in layouts], dim=1)
            readouts.append(read_out(self.adapter, resid[rows, scored.clamp(max=resid.shape[1] - 1)], targets))
            numbers += [member.number for member in pack]
        order = torch.tensor(numbers).argsort()
        return targets.score(Readout(*(torch.cat(parts, dim=1)[:, order] for parts in zip(*readouts, strict=True))))

    def read(self, taps: Sequence[Tap], variants: Sequence[Variant] = ([],)) -> dict[Tap, Tensor]:
        """Each tap as [example, variant, token, ...]."""
        marked = torch.stack([self.prompts.marks(position) for position in {tap.position for tap in taps}]).any(0)
        layers = [tap.layer for tap in taps]
        seen: dict[tuple[Tap, int], Tensor] = {}
        for pack in self._packs(variants, min(layers), marked.byte().argmax(1), self.prompts.lengths):
            seen |= self._forward(pack, max(layers), taps)[2]
        return {tap: torch.stack([seen[tap, number] for number in range(len(variants))], dim=1) for tap in taps}

    def _packs(
        self, variants: Sequence[Variant], layer: int, first: Int[Tensor, " example"], end: Int[Tensor, " example"]
    ) -> Iterator[list[_Member]]:
        """Every variant runs from `layer` or below, and covers at least the tokens from `first` to `end`."""
        members, extents = [], {}
        for number, writes in enumerate(variants):
            key = frozenset(id(write.where) for write in writes)
            if key not in extents:
                start = torch.stack([first, *(write.where.byte().argmax(1) for write in writes)]).amin(0)
                extents[key] = (start, int((end - start).max()))
            members.append(_Member(number, writes, min([layer, *(write.layer for write in writes)]), *extents[key]))
        pack: list[_Member] = []
        for member in sorted(members, key=lambda member: member.layer):
            if pack and sum(other.size for other in pack) + member.size > PACK_TOKENS:
                yield pack
                pack = []
            pack.append(member)
        yield pack

    def _forward(
        self, pack: list[_Member], top: int, taps: Sequence[Tap]
    ) -> tuple[Float[Tensor, "example slot d_model"], list[Layout], dict[tuple[Tap, int], Tensor]]:
        """Run a pack up to layer `top`, or until its `taps` are read. Its members are sorted by joining layer."""
        adapter, clean = self.adapter, self._clean
        sizes = torch.tensor([member.size for member in pack])
        ends = [0, *accumulate(member.size for member in pack)]
        starts = torch.stack([member.start for member in pack], dim=1)
        owner = torch.repeat_interleave(sizes)
        shifts = torch.tensor(ends[:-1]) - starts
        queries = self._nodes.at(torch.arange(ends[-1]) - shifts[:, owner])
        reach = int(starts.max())
        past: Nodes = self._nodes.columns(slice(reach))
        sees_clean = queries.sees(past) & (past.number[:, None] < starts[:, owner, None])
        visible = torch.cat([sees_clean, queries.sees(queries) & (owner[:, None] == owner)], dim=2)
        key_positions = torch.cat([past.position, queries.position], dim=1)
        layouts = [Layout(shift, shift + reach, start) for shift, start in zip(shifts.T, starts.T, strict=True)]

        edits = defaultdict(list)
        for member, layout in zip(pack, layouts, strict=True):
            for write in member.writes:
                edits[adapter.hook_name(write.site, write.layer)].append((write, layout))
        readers = defaultdict(list)
        for tap in taps:
            readers[adapter.hook_name(tap.site, tap.layer)].append(tap)
        fired: list[str] = []
        seen: dict[tuple[Tap, int], Tensor] = {}

        def visit(name: str, activation: Tensor, hook: Any) -> Tensor:
            fired.append(name)
            for write, layout in edits[name]:
                write.apply(activation, layout)
            for tap in readers[name]:
                for member, layout in zip(pack, layouts, strict=True):
                    seen[tap, member.number] = read(activation, tap.site, self.prompts.marks(tap.position), layout)
            if taps and len(seen) == len(taps) * len(pack):
                raise EnoughSeen
            return activation

        names = [*{*edits, *readers}]
        resid = clean.resid_at(pack[0].layer, queries.number[:, :0])
        with adapter.hooked((name, partial(visit, name)) for name in names), suppress(EnoughSeen):
            for layer in range(pack[0].layer, top + 1):
                size = ends[sum(member.layer <= layer for member in pack)]
                if size > resid.shape[1]:
                    joining = clean.resid_at(layer, queries.number[:, resid.shape[1] : size])
                    resid = torch.cat([resid, joining.to(resid.device)], dim=1)
                keys = slice(reach + size)
                extend = clean.extender(layer, reach)
                resid = run_block(adapter, layer, resid, key_positions[:, keys], visible[:, :size, keys], extend)
        check_fired(names, fired)
        return resid, layouts, seen
