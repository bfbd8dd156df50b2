"""Greedy continuations of prompts, with or without hook recipes."""

from collections.abc import Sequence
from functools import partial

import torch

from lnf_lens.engine.batches import Batch, plan_batches
from lnf_lens.engine.decoding import decode
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.pieces import in_pieces
from lnf_lens.engine.write_hooks import hooks_for_rows
from lnf_lens.errors import check_range
from lnf_lens.interventions.modes import recipe_writes
from lnf_lens.models.adapter import Adapter, Hook, Model
from lnf_lens.progress import progress_bar
from lnf_lens.prompts.prompts import Prompts

_BATCH_TOKENS = 4096


def continuations(
    model: Model, prompts: Prompts, tokens: int, recipes: Sequence[Hook] = (), fast: bool = True
) -> list[str]:
    """Each prompt's next `tokens` as text, up to the end-of-text token."""
    engine = Engine(model, prompts, fast, given=recipe_writes(recipes, prompts))
    adapter = engine.adapter
    check_range("the count of new tokens", tokens, 1, adapter.n_ctx - prompts.width)
    crosses_threshold = adapter.rope_threshold is not None and prompts.width + tokens > adapter.rope_threshold
    if engine.plain_because or crosses_threshold:
        ids = _by_the_models_own_generate(adapter, prompts, tokens, recipes)
    else:
        # Decoding runs one token an example at a time, so far more examples fit than in a sweep.
        engine.plan = plan_batches(adapter, prompts, packed=True, pack_tokens=1)
        task = partial(decode, tokens, model.tokenizer.eos_token_id)
        ids = engine.per_example("generating", task)["tokens"].astype(int).tolist()
    return [model.tokenizer.decode(row, skip_special_tokens=True) for row in ids]


def _by_the_models_own_generate(
    adapter: Adapter, prompts: Prompts, tokens: int, recipes: Sequence[Hook]
) -> list[list[int]]:
    """A batch has one length, since `HookedTransformer.generate` takes no mask."""

    def new_ids_by_row(batch: Batch) -> dict[int, list[int]]:
        rows = torch.from_numpy(batch.rows)
        given = prompts.take(rows).tokens.to(adapter.device)
        with adapter.hooked(hooks_for_rows(recipes, rows)):
            ids = adapter.model.generate(given, max_new_tokens=tokens, do_sample=False, verbose=False)
        return dict(zip(rows.tolist(), ids[:, given.shape[1] :].tolist(), strict=True))

    new_ids: dict[int, list[int]] = {}
    # `generate` would unembed every token of the prompt, and read only the last.
    last_only = adapter.hooked([("unembed.hook_in", lambda resid, hook: resid[:, -1:])])
    with adapter.inference(), last_only, progress_bar("generating", len(prompts)) as bar:
        for length in prompts.lengths.unique().tolist():
            for rows in (prompts.lengths == length).nonzero()[:, 0].split(max(1, _BATCH_TOKENS // length)):
                for piece in in_pieces(new_ids_by_row, Batch(rows.numpy(), 0), adapter):
                    new_ids |= piece
                bar.update(len(rows))
    return [new_ids[row] for row in range(len(prompts))]
