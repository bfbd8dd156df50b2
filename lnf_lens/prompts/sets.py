"""Tokens for a set of answers or foils, whose members all follow the prompt's own tokens.

A set's probability is the sum of its members', so they must all continue one run of the model. GPT-2 has a token for
" 1700" but none for " 1733". Tokenised with the prompt "… the year 17", the member "00" would take the prompt's last
token away, and "33" would not. So a member that would merge with the prompt's end is tokenised by itself.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Int

from lnf_lens.errors import LensError

Ids = tuple[int, ...]
# The greedy start leaves only the last word, with the space before it and any white space after it.
_LAST_WORD = re.compile(r".*\S( \S.*)", re.DOTALL)


@dataclass(frozen=True)
class Continued:
    """A prompt's tokens, the characters at which each starts and ends, and the tokens of each ending after them."""

    ids: list[int]
    offsets: Int[np.ndarray, "pos 2"]
    endings: dict[str, Ids]


class SetTokeniser:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Rows mostly share their members and their last word.
        self._known: dict[tuple[str, Ids], dict[str, Ids | None]] = {}
        self._by_itself = cache(self._tokenise_by_itself)

    def continued(self, prompt: str, endings: Sequence[str]) -> Continued:
        """`prompt`, followed by each of the `endings` exactly as given."""
        ids, offsets, followers = self._jointly(prompt, endings)
        spelt = list(endings)
        if prompt.endswith(" ") and None in followers:
            # A space is part of the next word's token, so it passes to the members.
            spelt = [" " + ending for ending in endings]
            ids, offsets, followers = self._jointly(prompt[:-1], spelt)
        tokens = [joint or self._by_itself(text) for joint, text in zip(followers, spelt, strict=True)]
        return Continued(ids, offsets, dict(zip(endings, tokens, strict=True)))

    def _jointly(
        self, prompt: str, endings: Sequence[str]
    ) -> tuple[list[int], Int[np.ndarray, "pos 2"], list[Ids | None]]:
        """The prompt's ids and offsets, and each ending's tokens after them, or None for one that would merge."""
        # White space at a prompt's end splits differently when something follows, so we let one member follow.
        follower = max(endings, default="")
        ids, offsets = self._with_offsets(prompt + follower)
        count = int((offsets[:, 0] < len(prompt)).sum())
        splits_at_the_join = 0 < count < len(ids) and offsets[count - 1, 1] == len(prompt)
        if not splits_at_the_join:
            follower = ""
            ids, offsets = self._with_offsets(prompt)
            count = len(ids)

        tail, tail_ids = self._tail(prompt, follower, ids, count)
        known = self._known.setdefault((tail, tail_ids), {})
        new = [ending for ending in endings if ending not in known]
        for ending, joint in zip(new, self._ids([tail + ending for ending in new]), strict=True):
            keeps_prompt = joint[: len(tail_ids)] == tail_ids
            known[ending] = joint[len(tail_ids) :] if keeps_prompt else None
        return ids[:count], offsets[:count], [known[ending] for ending in endings]

    def _tail(self, prompt: str, follower: str, ids: list[int], count: int) -> tuple[str, Ids]:
        """The prompt's last word and its tokens, so that a member costs the same after a prompt of any length.

        `ids` are those of the prompt and the follower, and the first `count` of them are the prompt's.
        """
        last_word = _LAST_WORD.fullmatch(prompt)
        # SentencePiece puts a space before any text, so for it we try the word without one.
        tails = [last_word[1], last_word[1][1:]] if last_word else []
        for tail, tail_ids in zip(tails, self._ids([tail + follower for tail in tails]), strict=True):
            start = len(ids) - len(tail_ids)
            if 0 <= start < count and tuple(ids[start:]) == tail_ids:
                return tail, tuple(ids[start:count])
        return prompt, tuple(ids[:count])

    def _tokenise_by_itself(self, ending: str) -> Ids:
        """The ending's own tokens. A newline before it keeps SentencePiece from adding its opening space."""
        newline, after_newline, alone, letter = self._ids(["\n", "\n" + ending, ending, "a"])
        for ids in (alone, after_newline[len(newline) :]):
            if self._text(letter + ids) == self._text(letter) + ending:
                return ids
        raise LensError(
            f"the member {ending!r} merges with the prompt's end, and has no tokens of its own; "
            "end the prompt a word earlier, and start every member with that word"
        )

    def _with_offsets(self, text: str) -> tuple[list[int], Int[np.ndarray, "pos 2"]]:
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoding["input_ids"], np.array(encoding["offset_mapping"], int).reshape(-1, 2)

    def _ids(self, texts: list[str]) -> list[Ids]:
        if not texts:
            return []
        encodings = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [tuple(ids) for ids in encodings["input_ids"]]

    def _text(self, ids: Ids) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def check_counted_once(typed: dict[Ids, str]) -> None:
    """`typed` has each member's tokens and its text. In sorted order, a member stands right before those it begins."""
    for shorter, longer in pairwise(sorted(typed)):
        if longer[: len(shorter)] == shorter:
            raise LensError(
                f"the tokens of {typed[shorter]!r} begin those of {typed[longer]!r}, whose probability would count "
                "twice; leave one of them out"
            )
