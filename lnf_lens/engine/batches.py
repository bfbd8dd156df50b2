"""Which examples run together: those that share a header, of like length, as many as a memory budget holds."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from lnf_lens.engine.packed import PACK_TOKENS
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter
from lnf_lens.prompts.endings import NO_TOKEN
from lnf_lens.prompts.prompts import Prompts

# Starting a batch costs about as much as this many tokens or, in a tiny model, as reading this many bytes of weights.
_BATCH_TOKENS = 128
_BATCH_WEIGHT_BYTES = 2**26
_CPU_BUDGET = 2**28
_GPU_BUDGET = 2**31
_SHORT, _LONG = -1, -2


class Batch(NamedTuple):
    rows: Int[np.ndarray, " row"]
    header_length: int


def plan_batches(adapter: Adapter, prompts: Prompts, packed: bool) -> list[Batch]:
    """The plan depends on the model's shape and the prompts alone, so a resumed run has the same shards."""
    threshold = adapter.rope_threshold
    if threshold is not None:
        for side in _sides(prompts):
            _check_no_crossing(side, threshold)
    lengths = prompts.lengths.numpy()
    tails = 1 + _fed_tokens(prompts).sum(0)
    pairs = np.arange(len(prompts))
    if prompts.counterfactual is not None:
        # The halves of a minimal pair are each other's counterfactuals. In one batch, one clean pass serves both.
        lengths = np.maximum(lengths, prompts.counterfactual.lengths.numpy())
        pairs = np.minimum(*prompt_codes(prompts))
    budget = max(_CPU_BUDGET if adapter.device.type == "cpu" else _GPU_BUDGET, adapter.weight_bytes // 4)

    batches = []
    batch_cost = max(_BATCH_TOKENS, _BATCH_WEIGHT_BYTES // adapter.weight_bytes)
    for rows, header_length in (
        _packed_groups(prompts, batch_cost, threshold) if packed else [(np.arange(len(prompts)), 0)]
    ):
        rows = rows[np.lexsort((pairs[rows], lengths[rows], tails[rows]))]
        # Longer answers make every variant longer, so they are not mixed with short ones.
        for alike in np.split(rows, np.flatnonzero(np.diff(np.log2(tails[rows]).round())) + 1):
            longest = np.maximum.accumulate(lengths[alike] + tails[alike])
            cost = _example_bytes(adapter, longest, header_length, tails[alike], packed)
            for span in _within_budget(cost, pairs[alike], budget):
                batches.append(Batch(alike[span], header_length))
    return batches


def _packed_groups(prompts: Prompts, batch_cost: int, threshold: int | None) -> list[tuple[np.ndarray, int]]:
    """Rows that may be packed together, and the length of their header."""
    groups = _header_groups(prompts, batch_cost)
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
    is_short = lengths + _fed_tokens(prompts).sum(0) <= threshold
    return np.select([lengths > threshold, is_short], [_LONG, _SHORT], default=np.arange(len(prompts)))


def _check_no_crossing(prompts: Prompts, threshold: int) -> None:
    """Such a prompt has one set of activations by itself and another under its answer, so no edit has one meaning."""
    lengths = prompts.lengths.numpy()
    crossing = (lengths <= threshold) & (lengths + _fed_tokens(prompts).max(0) > threshold)
    if crossing.any():
        raise LensError(
            f"this model encodes a whole text differently once it passes {threshold} tokens, and a prompt of "
            f"{lengths[crossing][0]} tokens passes that within its answer or foil; shorten the prompt or the answer"
        )


def _sides(prompts: Prompts) -> list[Prompts]:
    return [prompts] if prompts.counterfactual is None else [prompts, prompts.counterfactual]


def _fed_tokens(prompts: Prompts) -> Int[np.ndarray, "ending example"]:
    """How many tokens of the answer, and of any foil, the model reads: all but the last."""
    endings = [prompts.answers] if prompts.foils is None else [prompts.answers, prompts.foils]
    return np.array([(ending[:, 1:] != NO_TOKEN).sum(1).numpy() for ending in endings])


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


def _example_bytes(adapter: Adapter, length: np.ndarray, header: int, tails: np.ndarray, packed: bool) -> np.ndarray:
    """What one example keeps from its clean pass, and what one block needs for it at a time."""
    own = length - header
    kept = own * adapter.n_layers * (adapter.d_model + 2 * adapter.key_width) if packed else 0
    queries = np.maximum(own, min(PACK_TOKENS, adapter.n_layers * adapter.n_heads + 1)) if packed else length
    keys = length + queries if packed else length
    working = queries * (3 * adapter.d_mlp + 8 * adapter.d_model + 3 * adapter.n_heads * keys)
    logits = 0 if packed else (length + tails) * len(adapter.unembedding()[1])
    return (kept + working + keys * 4 * adapter.d_model + logits) * adapter.dtype.itemsize


def prompt_codes(prompts: Prompts) -> tuple[np.ndarray, np.ndarray]:
    """Numbers for the prompts and for their counterfactuals, equal where the tokens are."""
    sides = [prompts, prompts.paired()]
    width = max(side.right_padded_ids.shape[1] for side in sides)
    codes = np.unique(np.concatenate([_as_strings(side, width) for side in sides]), return_inverse=True)[1]
    return codes[: len(prompts)], codes[len(prompts) :]


def _as_strings(prompts: Prompts, width: int) -> np.ndarray:
    """Each prompt as bytes that sort as its tokens do."""
    table = np.zeros((len(prompts), width), ">u4")
    table[:, : prompts.right_padded_ids.shape[1]] = ((prompts.right_padded_ids + 1) * prompts.marks("all")).numpy()
    return table.view(f"V{4 * width}")[:, 0]


def _header_groups(prompts: Prompts, batch_cost: int) -> list[tuple[np.ndarray, int]]:
    """Sort the prompts, and cut the list where neighbours share fewer tokens than the threshold that saves most."""
    order = np.argsort(_as_strings(prompts, prompts.right_padded_ids.shape[1]), kind="stable")
    ids, lengths = prompts.right_padded_ids.numpy()[order], prompts.lengths.numpy()[order]
    shared = np.minimum((ids[1:] == ids[:-1]).cumprod(1).sum(1), np.minimum(lengths[1:], lengths[:-1]) - 1)
    best_saving, best = 0, []
    for threshold in np.unique(shared[shared >= 4]):
        joined = shared >= threshold
        starts = np.flatnonzero(np.r_[True, ~joined])
        sizes = np.diff(np.r_[starts, len(order)])
        headers = np.minimum.reduceat(np.r_[np.where(joined, shared, ids.shape[1]), ids.shape[1]], starts)
        savings = (sizes - 1) * headers - batch_cost
        if savings[savings > 0].sum() > best_saving:
            best_saving = savings[savings > 0].sum()
            best = [(starts[k], sizes[k], headers[k]) for k in np.flatnonzero(savings > 0)]
    groups = [(order[start : start + size], int(header)) for start, size, header in best]
    rest = np.setdiff1d(order, np.concatenate([rows for rows, _ in groups])) if groups else order
    return [*groups, (rest, 0)] if len(rest) else groups
