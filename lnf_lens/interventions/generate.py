"""Greedy continuations of prompts, with or without hook recipes."""

from collections.abc import Sequence

from lnf_lens.engine.write_hooks import hooks_for_rows
from lnf_lens.errors import check_range
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Hook, Model
from lnf_lens.progress import progress_bar
from lnf_lens.prompts.prompts import Prompts

_BATCH_TOKENS = 4096


def continuations(model: Model, prompts: Prompts, tokens: int, recipes: Sequence[Hook] = ()) -> list[str]:
    """Each prompt's next `tokens` as text. A batch has one length, since `HookedTransformer.generate` takes no mask."""
    adapter, texts = adapt(model), [""] * len(prompts)
    check_range("the count of new tokens", tokens, 1, adapter.n_ctx - int(prompts.lengths.max()))
    # `generate` would unembed every token of the prompt, and read only the last.
    last_only = adapter.hooked([("unembed.hook_in", lambda resid, hook: resid[:, -1:])])
    with adapter.inference(), last_only, progress_bar("generating", len(prompts)) as bar:
        for length in prompts.lengths.unique().tolist():
            for rows in (prompts.lengths == length).nonzero()[:, 0].split(max(1, _BATCH_TOKENS // length)):
                given = prompts.take(rows).tokens.to(adapter.device)
                with adapter.hooked(hooks_for_rows(recipes, rows)):
                    ids = model.generate(given, max_new_tokens=tokens, do_sample=False, verbose=False)
                for row, new in zip(rows.tolist(), ids[:, given.shape[1] :], strict=True):
                    texts[row] = model.tokenizer.decode(new, skip_special_tokens=True)
                bar.update(len(rows))
    return texts
