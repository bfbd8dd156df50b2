"""The places in a block that can be read or edited."""

from collections.abc import Sequence
from typing import NamedTuple

from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.positions import Position


class Site(NamedTuple):
    """A hook point that every block has. Its activation is [example, pos, ...], and `unit` names the third axis."""

    component: str
    hook: str
    unit: str | None = None
    # Under grouped-query attention, several heads share one key and one value.
    grouped: bool = False

    def hook_name(self, adapter: Adapter, layer: int) -> str:
        if self.unit == "neuron" and adapter.has_experts:
            raise LensError('a mixture of experts has no one set of neurons; use component="mlp" instead')
        name = f"blocks.{layer}.{self.hook}"
        adapter.hook_point(name)
        return name

    def unit_count(self, adapter: Adapter) -> int:
        return adapter.d_mlp if self.unit == "neuron" else adapter.n_heads

    def sharing(self, adapter: Adapter, unit: int) -> tuple[int, ...]:
        """The units that have one activation with this one."""
        size = adapter.group_size if self.grouped else 1
        first = unit - unit % size
        return tuple(range(first, first + size))

    def indices(self, adapter: Adapter, units: Sequence[int]) -> tuple[int, ...]:
        """Where these heads or neurons lie along the activation's third axis."""
        if not self.grouped:
            return tuple(units)
        for head in units:
            group = self.sharing(adapter, head)
            if not set(group) <= set(units):
                raise LensError(
                    f"heads {group[0]} to {group[-1]} share one {self.component!r} in this model; "
                    "name them all, or use sweep_paths to reach one alone"
                )
        return tuple(dict.fromkeys(head // adapter.group_size for head in units))


HEAD = Site("head", "attn.hook_z", "head")
QUERY = Site("q", "attn.hook_q", "head")
KEY = Site("k", "attn.hook_k", "head", grouped=True)
VALUE = Site("v", "attn.hook_v", "head", grouped=True)
NEURON = Site("neuron", "mlp.hook_post", "neuron")
ATTENTION = Site("attn", "hook_attn_out")
MLP = Site("mlp", "hook_mlp_out")
RESID = Site("resid", "hook_resid_pre")
RESID_POST = Site("resid_post", "hook_resid_post")
# The one site whose axes are otherwise: [example, head, pos, key]. Only `CutAttention` edits it.
PATTERN = Site("pattern", "attn.hook_pattern", "head")

# The sites that users edit, by the name that they give as `component`.
SITES = {site.component: site for site in (HEAD, QUERY, KEY, VALUE, NEURON, ATTENTION, MLP, RESID, RESID_POST)}


class Tap(NamedTuple):
    """One activation: a site, in a layer, at a position."""

    site: Site
    layer: int
    position: Position = "last"

    @property
    def blocks_below(self) -> int | None:
        """For the residual stream, how many blocks have written to it. None at any other site."""
        return {RESID: self.layer, RESID_POST: self.layer + 1}.get(self.site)
