"""What the intervention code needs from a model, whichever TransformerLens class it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lnf_lens.errors import LensError
from lnf_lens.models import fingerprint
from lnf_lens.models.kernels import FastLinear
from lnf_lens.models.narrow import as_stored
from lnf_lens.models.norms import BlockNorms, LinearNorm, through

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer
    from transformer_lens.model_bridge import TransformerBridge

    type Model = HookedTransformer | TransformerBridge
else:
    # Importing TransformerLens takes seconds, which those who only read a saved result shouldn't wait.
    Model = Any

Hook = tuple[str, Callable[..., Any]]
# Takes a block's new keys and values, [batch, head, pos, d_head], and returns all that its queries may attend to.
Extend = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


_TOKENS_AT_ONCE = 4096


class Adapter(ABC):
    token_hook: str
    # The length past which the model encodes a whole text differently, if there is one.
    rope_threshold: int | None = None
    # Whether blocks that can be packed are known to add their heads' and MLP's outputs to the stream.
    packed_means_additive = True

    def __init__(self, model: Model) -> None:
        self.model = model
        cfg = model.cfg
        self.n_layers: int = cfg.n_layers
        self.n_heads: int = cfg.n_heads
        self.d_model: int = cfg.d_model
        self.d_mlp: int = cfg.d_mlp or 0
        self.n_ctx: int = cfg.n_ctx
        self.d_head: int = cfg.d_head
        self.has_mlps: bool = not cfg.attn_only
        # How many query heads share a key and a value.
        self.group_size: int = cfg.n_heads // (cfg.n_key_value_heads or cfg.n_heads)
        self.key_width: int = (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        self.soft_cap: float = max(cfg.output_logits_soft_cap or 0.0, 0.0)
        embedding = next(model.embed.parameters())
        self.device, self.dtype = embedding.device, embedding.dtype
        # The matrices' dtype in memory. `dtype` is the arithmetic's, which they report as theirs.
        self.storage: torch.dtype = as_stored(embedding).dtype
        self.d_vocab: int = len(embedding)

    @cached_property
    def _hook_points(self) -> dict[str, Any]:
        return dict(self.model.hook_dict)

    @property
    def logit_scale(self) -> float:
        """What the model multiplies its logits by. `final_norm` includes it, and `unembedding` does not."""
        return 1.0

    @cached_property
    def has_experts(self) -> bool:
        return bool(getattr(self.model.cfg, "num_experts", None))

    def examined[Found](self, examine: Callable[["Adapter"], Found]) -> Found | None:
        """What `examine` finds out about the model's form. None if the user's hooks are in the way."""
        return None if self.has_own_hooks else examine(self)

    def has_hook(self, name: str) -> bool:
        return name in self._hook_points

    def hook_point(self, name: str) -> Any:
        if name not in self._hook_points:
            raise LensError(f"this model has no hook named {name!r}")
        return self._hook_points[name]

    def hook_names(self, wanted: Callable[[str], bool]) -> list[str]:
        """The names that a filter accepts, one for each hook point however many aliases it has."""
        return list({id(point): name for name, point in self._hook_points.items() if wanted(name)}.values())

    @property
    def has_own_hooks(self) -> bool:
        """Whether the user has attached any hook, by TransformerLens or by PyTorch."""
        by_lens = any(point.fwd_hooks for point in self._hook_points.values())
        return by_lens or fingerprint.has_pytorch_hooks(self._modules)

    def only_hooked_at(self, suffix: str) -> bool:
        """Whether all of the user's hooks are TransformerLens's, at points that have a name with this ending."""
        allowed = {id(point) for name, point in self._hook_points.items() if name.endswith(suffix)}
        elsewhere = any(point.fwd_hooks and id(point) not in allowed for point in self._hook_points.values())
        return not elsewhere and not fingerprint.has_pytorch_hooks(self._modules)

    @contextmanager
    def hooked(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Attach `hooks`, then remove these and no others, however the block ends."""
        level, points = object(), []
        try:
            for name, hook in hooks:
                points.append(self.hook_point(name))
                points[-1].add_hook(hook, level=level)
            yield
        finally:
            for point in points:
                point.remove_hooks(level=level)

    @contextmanager
    def inference(self, gradients: bool = False, kernels: bool = True) -> Iterator[None]:
        """No dropout, no autocast, and our matrix products. With `gradients`, they reach activations, never weights."""
        training = [module for module in self._modules if module.training]
        learning = [weight for weight in self.model.parameters() if weight.requires_grad] if gradients else []
        try:
            for module in training:
                module.training = False
            for weight in learning:
                weight.requires_grad_(False)
            with (
                torch.set_grad_enabled(gradients),
                torch.autocast(self.device.type, enabled=False),
                FastLinear() if kernels else nullcontext(),
            ):
                yield
        finally:
            for module in training:
                module.training = True
            for weight in learning:
                weight.requires_grad_(True)

    @cached_property
    def _modules(self) -> list[torch.nn.Module]:
        # A bridge holds its Hugging Face model outside its own tree of modules.
        original: Any = getattr(self.model, "original_model", self.model)
        return list(dict.fromkeys([*self.model.modules(), *original.modules()]))

    @cached_property
    def weight_bytes(self) -> int:
        return sum(as_stored(weight).nbytes for weight in self.model.parameters())

    @cached_property
    def _block_devices(self) -> list[torch.device]:
        return [next(block.parameters()).device for block in self.model.blocks]

    def block_device(self, layer: int) -> torch.device:
        return self._block_devices[layer]

    @cached_property
    def embedding_std(self) -> float:
        """Of all the token embeddings' entries, as they enter the stream."""
        count, total, squares = 0, 0.0, 0.0
        for tokens in torch.arange(self.d_vocab, device=self.device).split(_TOKENS_AT_ONCE):
            entries = self.model.embed(tokens[None]).detach().float()
            count += entries.numel()
            total += float(entries.sum())
            squares += float(entries.square().sum())
        return (squares / count - (total / count) ** 2) ** 0.5

    def describe(self) -> dict[str, Any]:
        """What `run.json` records, with hashes of all the weights and settings."""
        return {
            "class": type(self.model).__name__,
            "name": self.model.cfg.model_name,
            "dtype": str(self.dtype).removeprefix("torch."),
            **({} if self.storage == self.dtype else {"storage": str(self.storage).removeprefix("torch.")}),
            **self.fingerprints,
            **self.provenance(),
        }

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """An adapter serves one call, during which the model stays as it is."""
        configurations = [vars(self.model.cfg)]
        if hasattr(self.model, "original_model"):
            configurations.append(self.model.original_model.config.to_dict())
        return {
            "weights_fingerprint": fingerprint.weights_fingerprint(self._modules),
            "settings_fingerprint": fingerprint.settings_fingerprint(self._modules, configurations),
        }

    def why_unrepeatable(self) -> str | None:
        """Why the fingerprints don't say all that this model computes, if they don't."""
        if self.has_own_hooks:
            return "the model has hooks attached, which cannot be fingerprinted"
        if name := fingerprint.foreign_class(self._modules):
            return f"the model has a module of your own ({name}), which cannot be fingerprinted"
        return None

    def identity(self) -> dict[str, Any]:
        """The model's part of a run's settings."""
        reason = self.why_unrepeatable()
        return {"model": self.describe()} | ({"unrepeatable": reason} if reason else {})

    def check_portable(self) -> None:
        """Raise unless a worker can build the same model."""
        if reason := self.why_unrepeatable():
            raise LensError(f"{reason}, and such things don't travel to workers; use one process")

    @abstractmethod
    def provenance(self) -> dict[str, Any]: ...

    @abstractmethod
    def last_logits(
        self, tokens: Int[Tensor, "batch pos"], mask: Int[Tensor, "batch pos"], count: int
    ) -> Float[Tensor, "batch count vocab"]:
        """The model's ordinary forward pass."""

    @abstractmethod
    def saw_tokens(self, activation: Tensor, tokens: Int[Tensor, "batch pos"]) -> bool:
        """Whether the activation at `token_hook` comes from `tokens`."""

    @abstractmethod
    def why_not_packed(self) -> str | None:
        """Why this model's blocks can't be called one by one on packed variants, if they can't."""

    @abstractmethod
    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos d_model"]: ...

    @abstractmethod
    def window(self, layer: int) -> int | None:
        """How many tokens a query in this layer can see, itself included, if that is limited."""

    @abstractmethod
    def run_block(
        self,
        layer: int,
        resid: Float[Tensor, "batch query d_model"],
        key_positions: Int[Tensor, "batch key"],
        visible: Bool[Tensor, "batch query key"],
        extend: Extend,
    ) -> Float[Tensor, "batch query d_model"]:
        """The model's own block, under any mask. The queries are the last of the keys."""

    def final_norm(self, resid: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        norm = self.final_norm_module
        weight = None if norm is None else next(norm.parameters(), None)
        normed = through(norm, resid if weight is None else resid.to(weight.device))
        return normed if self.logit_scale == 1 else normed * self.logit_scale

    @property
    def final_norm_module(self) -> torch.nn.Module | None:
        return getattr(self.model, "ln_final", None)

    @abstractmethod
    def unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"]]: ...

    @abstractmethod
    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """A view of one layer's W_O."""

    @abstractmethod
    def input_weights(
        self, layer: int, name: str
    ) -> tuple[Float[Tensor, "head d_head d_model"], Float[Tensor, "head d_head"] | None]:
        """Views of the weights and bias of "q", "k" or "v", for as many heads as have their own."""

    @abstractmethod
    def output_bias(self, layer: int) -> Float[Tensor, " d_model"] | None: ...

    @abstractmethod
    def norms_follow(self, layer: int) -> bool:
        """Whether attention and the MLP read the raw stream, so that `ln1` and `ln2` are the norms of their outputs."""

    @abstractmethod
    def is_parallel(self, layer: int) -> bool:
        """Whether the MLP reads the block's input, and so not its own layer's heads."""

    @abstractmethod
    def _projected(self, layer: int, name: str, normed: Float[Tensor, "batch pos d_model"]) -> Tensor: ...

    @abstractmethod
    def _combined(
        self, layer: int, z: Float[Tensor, "batch pos head d_head"]
    ) -> Float[Tensor, "batch pos d_model"]: ...

    def norms(self, layer: int) -> BlockNorms:
        block = self.model.blocks[layer]
        first, second = block.ln1, getattr(block, "ln2", block.ln1)
        if self.norms_follow(layer):
            return BlockNorms(None, first, None, second)
        return BlockNorms(first, getattr(block, "ln1_post", None), second, getattr(block, "ln2_post", None))

    def linear_norm(self, norm: torch.nn.Module | None, layer: int) -> LinearNorm:
        like = torch.empty(self.d_model, dtype=self.dtype, device=self.block_device(layer))
        return LinearNorm.of(norm, like, self.model.cfg.eps)

    def project(self, layer: int, name: str, resid: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """What `hook_q`, `hook_k` or `hook_v` would hold if the block's input were `resid`."""
        normed = through(self.norms(layer).before_attention, resid.to(self.block_device(layer)))
        return self._projected(layer, name, normed)

    def project_all(self, layer: int, resid: Float[Tensor, "batch pos d_model"]) -> dict[str, Tensor]:
        """`project` for "q", "k" and "v"."""
        normed = through(self.norms(layer).before_attention, resid.to(self.block_device(layer), self.dtype))
        return {name: self._projected(layer, name, normed) for name in "qkv"}

    def supplying(self, layer: int, inputs: dict[str, Tensor]) -> AbstractContextManager[None]:
        """Inside, the layer's "q", "k" and "v" are these, whatever its input."""
        names = {f"blocks.{layer}.attn.hook_{name}": values for name, values in inputs.items()}
        return self.hooked((name, lambda activation, hook, values=values: values) for name, values in names.items())

    def attention_output(
        self, layer: int, z: Float[Tensor, "batch pos head d_head"]
    ) -> Float[Tensor, "batch pos d_model"]:
        """What the layer adds to the residual stream for this `z`, after any norm that follows attention."""
        return through(self.norms(layer).after_attention, self._combined(layer, z))

    def mlp_output(self, layer: int, resid: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        """What the layer's MLP adds to the residual stream if it reads `resid`."""
        norms = self.norms(layer)
        output = self.model.blocks[layer].mlp(through(norms.before_mlp, resid.to(self.block_device(layer))))
        return through(norms.after_mlp, output[0] if isinstance(output, tuple) else output)


def additive_mask(visible: Bool[Tensor, "batch query key"], dtype: torch.dtype) -> Float[Tensor, "batch 1 query key"]:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)[:, None]
