"""Which examples run together: those that share a header, of like length, as many as a memory budget holds."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from lnf_lens.engine.packed import PACK_TOKENS
from lnf_lens.engine.targets import Targets
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.prompts import Prompts

# Starting a batch costs about as much as this many tokens or, in a tiny model, as reading this many bytes of weights.
_BATCH_TOKENS = 128
_BATCH_WEIGHT_BYTES = 2**26
_CPU_BUDGET = 2**28
_GPU_BUDGET = 2**31
_LEAST_HEADER = 4
_SHORT, _LONG = -1, -2


class Batch(NamedTuple):
    """`example_bytes` is about how much memory each of its examples takes, or 0 where that is unknown."""

    rows: Int[np.ndarray, " row"]
    header_length: int
    example_bytes: int = 0


def plan_batches(adapter: Adapter, prompts: Prompts, packed: bool, pack_tokens: int = PACK_TOKENS) -> list[Batch]:
    """The plan depends on the model's shape and the prompts alone, so a resumed run has the same shards.

    `pack_tokens` is the most tokens that an example's variants run at once.
    """
    threshold = adapter.rope_threshold
    if threshold is not None:
        for side in _sides(prompts):
            _check_no_crossing(side, threshold)
    lengths = prompts.lengths.numpy()
    tails = 1 + _fed_tokens(prompts)[0]
    pairs = np.arange(len(prompts))
    if prompts.counterfactual is not None:
        # The halves of a minimal pair are each other's counterfactuals. In one batch, one clean pass serves both.
        lengths = np.maximum(lengths, prompts.counterfactual.lengths.numpy())
        pairs = _pair_labels(prompts)
    budget = _budget(adapter)

    batches = []
    groups = _packed_groups(adapter, prompts) if packed else [(np.arange(len(prompts)), 0)]
    for rows, header_length in groups:
        rows = rows[np.lexsort((pairs[rows], lengths[rows], tails[rows]))]
        # Longer answers make every variant longer, so they are not mixed with short ones.
        size_class = np.log2(tails[rows]).round()
        for alike in np.split(rows, np.flatnonzero(np.diff(size_class)) + 1):
            longest = np.maximum.accumulate(lengths[alike] + tails[alike])
            cost = _example_bytes(adapter, longest, header_length, tails[alike], pack_tokens if packed else None)
            for span in _within_budget(cost, pairs[alike], budget):
                batches.append(Batch(alike[span], header_length, int(cost[span].max())))
    return batches


def _budget(adapter: Adapter) -> int:
    """The most that a batch takes, however much is free."""
    if adapter.device.type != "cpu":
        return max(_GPU_BUDGET, adapter.weight_bytes // 4)
    # In a sweep of 1B or 8B weights, this gives each matrix about 1,000 rows. More would make a CPU little faster.
    return _CPU_BUDGET + adapter.weight_bytes // 20


def _packed_groups(adapter: Adapter, prompts: Prompts) -> list[tuple[np.ndarray, int]]:
    """Rows that may be packed together, and the length of their header."""
    groups, threshold = header_groups(adapter, prompts), adapter.rope_threshold
    if threshold is None:
        return groups
    regimes = np.stack([_rope_regimes(side, threshold) for side in _sides(prompts)], axis=1)
    parts = []
    for rows, header_length in groups:
        for regime in np.unique(regimes[rows], axis=0):
            alike = rows[(regimes[rows] == regime).all(1)]
            # A header runs by itself, so it would be rotated as a short text is.
            parts.append((alike, 0 if _LONG in regime else header_length))
    return parts


def _rope_regimes(prompts: Prompts, threshold: int) -> Int[np.ndarray, " example"]:
    """Numbers that are equal where, packed together, prompts stay on their own side of the model's RoPE threshold."""
    lengths = prompts.lengths.numpy()
    # A batch is padded to its widest prompt, answer and foil together. A row that would pad others too far runs alone.
    is_short = lengths + _fed_tokens(prompts)[0] <= threshold
    return np.select([lengths > threshold, is_short], [_LONG, _SHORT], default=np.arange(len(prompts)))


def _check_no_crossing(prompts: Prompts, threshold: int) -> None:
    """Such a prompt has one set of activations by itself and another under its answer, so no edit has one meaning."""
    lengths = prompts.lengths.numpy()
    crossing = (lengths <= threshold) & (lengths + _fed_tokens(prompts)[1] > threshold)
    if crossing.any():
        raise LensError(
            f"this model encodes a whole text differently once it passes {threshold} tokens, and a prompt of "
            f"{lengths[crossing][0]} tokens passes that within its answer or foil; shorten the prompt or the answer"
        )


def _sides(prompts: Prompts) -> list[Prompts]:
    return [prompts] if prompts.counterfactual is None else [prompts, prompts.counterfactual]


def _fed_tokens(prompts: Prompts) -> tuple[Int[np.ndarray, " example"], Int[np.ndarray, " example"]]:
    """How many tokens follow each prompt: in the whole tree of its answers and foils, and in its longest branch."""
    targets = Targets.of(prompts, ("answers", "foils"))
    return targets.is_fed.sum(1).numpy(), targets.depth.amax(1).numpy()


def _within_budget(cost: np.ndarray, pairs: np.ndarray, budget: int) -> list[slice]:
    """Consecutive spans whose size times their last, and largest, cost is within the budget."""
    spans, start = [], 0
    while start < len(cost):
        ahead = cost[start : start + budget // cost[start] + 1]
        end = start + max(1, int((np.arange(1, len(ahead) + 1) * ahead <= budget).sum()))
        if start + 1 < end < len(cost) and pairs[end] == pairs[end - 1]:
            end -= 1
        spans.append(slice(start, end))
        start = end
    return spans


def _example_bytes(
    adapter: Adapter, length: np.ndarray, header: int, tails: np.ndarray, pack_tokens: int | None
) -> np.ndarray:
    """What one example keeps from its clean pass, and what one block needs for it at a time."""
    own, packed = length - header, pack_tokens is not None
    kept = own * adapter.n_layers * (adapter.d_model + 2 * adapter.key_width) if packed else 0
    queries = np.maximum(own, min(pack_tokens or 0, adapter.n_layers * adapter.n_heads + 1)) if packed else length
    keys = length + queries if packed else length
    working = queries * (3 * adapter.d_mlp + 8 * adapter.d_model + 3 * adapter.n_heads * keys)
    logits = 0 if packed else (length + tails) * len(adapter.unembedding()[1])
    return (kept + working + keys * 4 * adapter.d_model + logits) * adapter.dtype.itemsize


def _pair_labels(prompts: Prompts) -> Int[np.ndarray, " example"]:
    """Numbers that are equal for the two halves of a minimal pair."""
    lesser = np.array(list(map(min, prompts.keys, prompts.paired().keys, strict=True)), dtype=object)
    return pd.factorize(lesser)[0]


def _shared_tokens(prompts: Prompts, order: Int[np.ndarray, " example"]) -> Int[np.ndarray, " neighbours"]:
    """How many leading tokens each prompt shares with the next in `order`. The last token is never shared."""
    ids, lengths = prompts.ids.numpy(), prompts.lengths.numpy()
    starts, lengths = (lengths.cumsum() - lengths)[order], lengths[order]
    most = np.minimum(lengths[1:], lengths[:-1]) - 1
    shared, alike = np.zeros_like(most), np.flatnonzero(most > 0)
    while len(alike):
        alike = alike[ids[starts[alike] + shared[alike]] == ids[starts[alike + 1] + shared[alike]]]
        shared[alike] += 1
        alike = alike[shared[alike] < most[alike]]
    return shared


def header_groups(adapter: Adapter, prompts: Prompts) -> list[tuple[np.ndarray, int]]:
    """Sort the prompts, and cut the list where neighbours share fewer tokens than the threshold that saves most."""
    batch_cost = max(_BATCH_TOKENS, _BATCH_WEIGHT_BYTES // adapter.weight_bytes)
    order = np.array(sorted(range(len(prompts)), key=prompts.keys.__getitem__))
    shared = _shared_tokens(prompts, order)
    best_saving, groups = 0, []
    for threshold in np.unique(shared[shared >= _LEAST_HEADER]):
        joined = shared >= threshold
        starts = np.flatnonzero(np.r_[True, ~joined])
        sizes = np.diff(np.r_[starts, len(order)])
        # A group's header is the least that any two neighbours in it share.
        within_groups = np.r_[np.where(joined, shared, prompts.width), prompts.width]
        headers = np.minimum.reduceat(within_groups, starts)
        savings = (sizes - 1) * headers - batch_cost
        worthwhile = np.flatnonzero(savings > 0)
        if savings[worthwhile].sum() > best_saving:
            best_saving = savings[worthwhile].sum()
            groups = [(order[starts[k] : starts[k] + sizes[k]], int(headers[k])) for k in worthwhile]
    rest = np.setdiff1d(order, np.concatenate([rows for rows, _ in groups])) if groups else order
    return [*groups, (rest, 0)] if len(rest) else groups
