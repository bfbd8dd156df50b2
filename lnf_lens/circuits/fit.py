"""Whether a circuit's places mean, in some prompts, what they meant where it was made."""

from collections.abc import Sequence

from lnf_lens.circuits.places import ANSWER, can_name_a_place, chosen_positions, overlaps, without_last
from lnf_lens.circuits.task import Task
from lnf_lens.errors import LensError


def check_places(task: Task, places: Sequence[str], positions: Sequence[str], guessed: bool) -> None:
    """Each of the `places` must have a token. `guessed` positions are only those that the places mention."""
    named = without_last(positions)
    # This refuses a position that the prompts lack, or that overlaps another.
    chosen_positions(task.prompts, named)
    tokens = task.tokens_by_place(named)
    # Only an answer of several tokens is fed, so paths there rightly do nothing for any other.
    in_prompt = [place for place in places if place != ANSWER]
    for place in in_prompt:
        if not tokens[place]:
            raise LensError(
                f"none of these prompts has a token at {place!r}, so the circuit's paths there would do nothing; "
                f"drop them from its frame, or use one of the places {', '.join(sorted(tokens))}"
            )
    if not guessed:
        return

    for other in task.prompts.span_names:
        if not can_name_a_place(other) or overlaps(task.prompts, named, other):
            continue
        tokens_beside_other = task.tokens_by_place([*named, other])
        # Where `other` leaves a place no token at all, the circuit can't have been made with it.
        could_be_meant = all(tokens_beside_other[place] for place in in_prompt)
        changed = [place for place in in_prompt if tokens_beside_other[place] != tokens[place]]
        if could_be_meant and changed:
            raise LensError(
                f"which tokens are at {changed[0]!r} depends on whether {other!r} is one of the circuit's positions, "
                "and its frame doesn't say; list them all, as in Circuit.from_frame(frame, positions=found.positions)"
            )
