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
    """Positions that don't overlap, and that cover the last token. Of the prompts' own, the narrowest are taken.

    They come in the order in which the prompts tend to have them.
    """
    if by_position is False:
        return None
    if by_position is True:
        wanted = sorted(prompts.span_names, key=lambda name: int(prompts.counts(name).sum()))
    else:
        wanted = listed_positions("by_position", by_position)
    chosen: list[str] = []
    for name in wanted:
        if not can_name_a_place(name):
            raise LensError(f"{name!r} can't name a position in a circuit; give it another name in the prompt table")
        if not overlaps(prompts, chosen, name):
            chosen.append(name)
        elif by_position is not True:
            raise LensError(f"the position {name!r} overlaps {' or '.join(chosen)}, and a token has only one place")
    chosen.sort(key=lambda name: int(prompts.index_of(name).sum()))
    ends_named = prompts.counts(Outside(tuple(chosen))) == prompts.counts(Outside((*chosen, "last")))
    return tuple(chosen if ends_named.all() else [*chosen, "last"])


def listed_positions(argument: str, names: object) -> list[str]:
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable):
        raise LensError(f"{argument} names positions, as in ['source', 'last'], so it can't be {names!r}")
    return list(names)


def can_name_a_place(name: object) -> bool:
    return isinstance(name, str) and GAP not in name and name not in (START, ANSWER)


def overlaps(prompts: Prompts, names: Sequence[str], other: str) -> bool:
    """Whether, in any prompt, a token at `other` is also at one of `names`."""
    only_at_other = prompts.counts(Outside(tuple(names))) - prompts.counts(Outside((*names, other)))
    return bool((only_at_other != prompts.counts(other)).any())


def without_last(positions: Iterable[str]) -> list[str]:
    """The positions that take their tokens first. The last token is at "last" only where none of these has it."""
    return [name for name in positions if name != "last"]


def in_reading_order(places: Iterable[str], positions: Sequence[str]) -> list[str]:
    """Each of the `positions` in turn, followed by the gaps that begin there."""
    order = [START, *without_last(positions), "last", ANSWER]
    return sorted(set(places), key=lambda place: [order.index(name) for name in _ends_of(place)])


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
    shape = (len(prompts), prompts.width)
    own_name = np.full(shape, START, object)
    is_named = torch.zeros(shape, dtype=torch.bool)
    for name in ["last", *without_last(positions)]:
        own_name[prompts.marks(name).numpy()] = name
        is_named |= prompts.marks(name)

    # With no named token before it, a token looks to the first of the prompt, which still holds START.
    column, last_column = torch.arange(prompts.width).expand(shape), prompts.width - 1
    previous_named = column.where(is_named, 0).cummax(1).values
    next_named = column.where(is_named, last_column).flip(1).cummin(1).values.flip(1)
    gap_name = _at(own_name, previous_named) + GAP + _at(own_name, next_named)
    place = np.where(is_named.numpy(), own_name, gap_name)

    is_in_prompt = tokens < prompts.lengths[:, None]
    return np.where(is_in_prompt.numpy(), _at(place, tokens.clamp(max=last_column)), ANSWER)


def _at(names: Shaped[np.ndarray, "example pos"], columns: Int[Tensor, "example token"]) -> np.ndarray:
    return np.take_along_axis(names, columns.numpy(), axis=1)
