"""Chooses the adapter for a model."""

from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter, Model


def adapt(model: Model) -> Adapter:
    # TransformerLens takes seconds to import, and whoever has a model has already paid for that.
    from lnf_lens.models.bridge import BridgeAdapter, TransformerBridge
    from lnf_lens.models.hooked import HookedAdapter, HookedTransformer

    if isinstance(model, HookedTransformer):
        return HookedAdapter(model)
    if isinstance(model, TransformerBridge):
        return BridgeAdapter(model)
    raise LensError(
        f"expected a HookedTransformer or a TransformerBridge, not a {type(model).__name__}; "
        "lnf_lens.load_model(name) gives one, as does load_model(model, tokenizer=tokenizer)"
    )
