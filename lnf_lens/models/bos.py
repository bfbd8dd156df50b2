"""TransformerLens wants a tokenizer that always adds BOS, and prompts want what the model's own tokenizer adds."""

import copy
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from lnf_lens.models.quiet import quietly

# For each tokenizer of TransformerLens's kind, what its original puts before a text.
_OPENING_IDS: WeakKeyDictionary[Any, tuple[int, ...]] = WeakKeyDictionary()


def adding_bos(tokenizer: Any) -> Any:
    """A copy that adds BOS. Given any other, TransformerLens downloads one by name, from the main branch."""
    adding = copy.deepcopy(tokenizer)
    adding.init_kwargs.update(name_or_path=tokenizer.name_or_path)
    if adding.bos_token is not None:
        adding.init_kwargs.update(add_bos_token=True)
        # The tokenizers library can't add a token that has a colon in it. TransformerLens then does so itself.
        with suppress(ValueError):
            adding.add_bos_token = True
    _OPENING_IDS[adding] = _opening_ids(tokenizer)
    return adding


def opening_ids(model: Any) -> tuple[int, ...]:
    """The special tokens that the model's own tokenizer puts before a text."""
    from transformers import AutoTokenizer

    tokenizer = model.tokenizer
    if tokenizer not in _OPENING_IDS:
        original = tokenizer
        if tokenizer.name_or_path:
            with quietly():
                original = AutoTokenizer.from_pretrained(tokenizer.name_or_path, trust_remote_code=False)
        _OPENING_IDS[tokenizer] = _opening_ids(original)
    return _OPENING_IDS[tokenizer]


def _opening_ids(tokenizer: Any) -> tuple[int, ...]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return tuple(encoded["input_ids"][: encoded["special_tokens_mask"].index(0)])
