"""For circuits by position: every token belongs to one place, a named position or the gap between two."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from lnf_lens.errors import LensError
from lnf_lens.prompts.positions import Outside
from lnf_lens.prompts.prompts import Prompts

GAP = ".."
# Stands before the first gap. `ANSWER` is the tokens that are fed after the prompt.
START, ANSWER = "start", "answer"


def chosen_positions(prompts: Prompts, by_position: bool | Sequence[str]) -> tuple[str, ...] | None:
    """Positions that don't overlap, and that cover the last token. Of the prompts' own, the narrowest are taken."""
    if by_position is False:
        return None
    if by_position is True:
        wanted = sorted(prompts.span_names, key=lambda name: int(prompts.counts(name).sum()))
    else:
        wanted = [by_position] if isinstance(by_position, str) else list(by_position)
    chosen: list[str] = []
    for name in wanted:
        if not isinstance(name, str) or GAP in name or name in (START, ANSWER):
            raise LensError(f"{name!r} can't name a position in a circuit; give it another name in the prompt table")
        if not _overlaps(prompts, chosen, name):
            chosen.append(name)
        elif by_position is not True:
            raise LensError(f"the position {name!r} overlaps {' or '.join(chosen)}, and a token has only one place")
    ends_named = prompts.counts(Outside(tuple(chosen))) == prompts.counts(Outside((*chosen, "last")))
    return tuple(chosen if ends_named.all() else [*chosen, "last"])


def _overlaps(prompts: Prompts, names: Sequence[str], other: str) -> bool:
    freed = prompts.counts(Outside(tuple(names))) - prompts.counts(Outside((*names, other)))
    return bool((freed != prompts.counts(other)).any())


def positions_in(places: Iterable[str]) -> tuple[str, ...]:
    """The named positions that these places mention."""
    names = dict.fromkeys(name for place in places for name in _ends_of(place))
    return tuple(name for name in names if name not in (START, ANSWER))


def _ends_of(place: str) -> list[str]:
    """A position's own name, or the two around a gap. A path at a place that no token can have would do nothing."""
    names = place.split(GAP)
    is_gap = len(names) == 2 and names[0] not in ("last", ANSWER) and names[1] not in (START, ANSWER)
    is_position = len(names) == 1 and place != START
    if not is_gap and not is_position:
        raise LensError(f"no token can be at {place!r}; name a position, or a gap such as 'source..last'")
    return names


def place_names(
    prompts: Prompts, positions: Sequence[str], tokens: Int[Tensor, "example token"]
) -> Shaped[np.ndarray, "example token"]:
    """The place of each token, such as "source", or "source..last" for one between those two."""
    names = [*positions, *([] if "last" in positions else ["last"])]
    owner = torch.full((len(prompts), prompts.width), -1)
    for number in reversed(range(len(names))):
        owner[prompts.marks(names[number])] = number
    index = torch.arange(prompts.width).expand_as(owner)
    previous_named = index.where(owner >= 0, -1).cummax(1).values
    next_named = index.where(owner >= 0, prompts.width - 1).flip(1).cummin(1).values.flip(1)
    before = owner.gather(1, previous_named.clamp(min=0)).where(previous_named >= 0, -1)

    spelt = np.array([*names, START], object)
    gaps = spelt[before.numpy()] + GAP + spelt[owner.gather(1, next_named).numpy()]
    by_token = np.where(owner.numpy() >= 0, spelt[owner.numpy()], gaps)
    at_tokens = np.take_along_axis(by_token, tokens.clamp(max=prompts.width - 1).numpy(), axis=1)
    return np.where((tokens < prompts.lengths[:, None]).numpy(), at_tokens, ANSWER)
