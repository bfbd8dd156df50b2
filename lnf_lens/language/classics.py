"""Seeded prompt tables for two classic tasks on GPT-2. The word lists and the templates are model-written.

Indirect objects follow Wang et al. 2022, "Interpretability in the Wild" (arXiv:2211.00593). Greater-than follows
Hanna et al. 2023, "How does GPT-2 compute greater-than?" (arXiv:2305.00586), and uses their one sentence frame.
"""

import math
import random
from dataclasses import dataclass

import pandas as pd

from lnf_lens import limits
from lnf_lens.errors import check_range

# After a space, every word of these four lists is one token of GPT-2.
NAMES = """
    Aaron Adam Alice Amy Andrew Anna Anthony Ben Brian Carl Charles Chris Claire Daniel David Edward Emily Emma Eric
    Frank George Hannah Helen Henry Jack James Jane Jason Jennifer Jessica John Joseph Julia Kate Kevin Laura Linda Lisa
    Lucy Maria Martin Mary Michael Nancy Paul Peter Rachel Richard Robert Ryan Sarah Scott Simon Steven Susan Thomas Tom
""".split()  # noqa: SIM905
PLACES = ["store", "garden", "restaurant", "school", "hospital", "office", "station", "library", "market", "beach"]
THINGS = ["drink", "book", "ring", "ball", "letter", "key", "snack", "ticket", "basket", "computer"]
EVENTS = """
    war siege reign dynasty feud conflict expedition voyage journey treaty alliance rebellion famine plague occupation
    campaign pilgrimage truce rivalry migration construction dispute blockade friendship
""".split()  # noqa: SIM905

# The three pieces of a sentence: before the first two names, between them and the third name, and after that.
_TEMPLATES = [
    ("When", "went to the {place},", "gave a {thing} to"),
    ("Then,", "went to the {place}.", "gave a {thing} to"),
    ("After", "arrived at the {place},", "handed a {thing} to"),
    ("While", "were working at the {place},", "gave a {thing} to"),
    ("When", "got a {thing} at the {place},", "decided to give it to"),
    ("Later that day,", "met at the {place}.", "passed the {thing} to"),
]

# GPT-2 splits these start years into the century and two digits, as it does the year 01 of each century.
_SPLIT_OTHERWISE = {1280, 1440, *range(1302, 1310), *range(1502, 1510)}
START_YEARS = [year for year in range(1200, 1800) if 2 <= year % 100 <= 98 and year not in _SPLIT_OTHERWISE]


@dataclass(frozen=True)
class _Story:
    """One filled template, and three different names for it."""

    template: int
    opening: str
    middle: str
    ending: str
    indirect_object: str
    subject: str
    stranger: str

    @classmethod
    def draw(cls, generator: random.Random) -> "_Story":
        words = {"place": generator.choice(PLACES), "thing": generator.choice(THINGS)}
        template = generator.randrange(len(_TEMPLATES))
        opening, middle, ending = (piece.format(**words) for piece in _TEMPLATES[template])
        return cls(template, opening, middle, ending, *generator.sample(NAMES, 3))

    def row(self, subject_first: bool, giver: str) -> dict[str, object]:
        """The sentence in which `giver` does the giving, with its answers and named positions."""
        first, second = self.indirect_object, self.subject
        if subject_first:
            first, second = second, first
        before_first = f"{self.opening} "
        before_second = f"{before_first}{first} and "
        before_giver = f"{before_second}{second} {self.middle} "
        starts = {first: len(before_first), second: len(before_second)}
        return {
            "prompt": f"{before_giver}{giver} {self.ending}",
            "answer": self.indirect_object,
            "foil": self.subject,
            "template": self.template,
            "order": "subject first" if subject_first else "subject second",
            "position_io": self.indirect_object,
            "position_io_start": starts[self.indirect_object],
            "position_s1": self.subject,
            "position_s1_start": starts[self.subject],
            "position_after_s1": "and" if subject_first else self.middle.split()[0],
            "position_after_s1_start": starts[self.subject] + len(self.subject) + 1,
            "position_s2": giver,
            "position_s2_start": len(before_giver),
        }


def _generator(count: int, seed: int) -> random.Random:
    check_range("count", count, 1, limits.EXAMPLES)
    check_range("seed", seed, 0, 2**63 - 1)
    return random.Random(int(seed))


def _stories(count: int, seed: int) -> list[tuple[int, _Story, bool]]:
    """For each row: its group, its story, and whether the subject is named first. A story comes in both orders."""
    generator = _generator(count, seed)
    stories = [_Story.draw(generator) for _ in range(math.ceil(count / 2))]
    rows = [(group, story, subject_first) for group, story in enumerate(stories) for subject_first in (False, True)]
    return rows[:count]


def indirect_object_table(count: int, seed: int = 0) -> pd.DataFrame:
    """Prompts such as "When Mary and John went to the store, John gave a drink to" (Wang et al. 2022).

    The answer is the indirect object, Mary, and the foil is the subject, John. The counterfactual has Mary in place of
    the second John, so it has the same length and the opposite answer. The named positions are `io`, `s1` and `s2` for
    the three names, and `after_s1` for the word after the first John. A `group` is one sentence in both orders.

    >>> prompts = Prompts.from_frame(model, indirect_object_table(100))
    """
    rows = []
    for group, story, subject_first in _stories(count, seed):
        row = story.row(subject_first, giver=story.subject)
        other = story.row(subject_first, giver=story.indirect_object)
        row["counterfactual"] = other["prompt"]
        row["counterfactual_position_s2"] = other["position_s2"]
        row |= {f"counterfactual_{name}": start for name, start in other.items() if name.endswith("_start")}
        rows.append(row | {"group": group})
    return pd.DataFrame(rows)


def three_name_table(count: int, seed: int = 0) -> pd.DataFrame:
    """The sentences of `indirect_object_table` with a third person as the giver, so that no name repeats.

    They keep the grammar and lose what picks the answer, which makes them the reference for means (Wang et al. 2022).
    The answer and the foil are the first two names, and neither is right. Choose a seed other than the prompts' own.
    Tokens line up only among rows of one `template`, so take means by position within one, as the paper does.

    >>> reference = Prompts.from_frame(model, three_name_table(100, seed=1))
    """
    rows = [
        story.row(subject_first, giver=story.stranger) | {"group": group}
        for group, story, subject_first in _stories(count, seed)
    ]
    return pd.DataFrame(rows)


def greater_than_table(count: int, seed: int = 0) -> pd.DataFrame:
    """Prompts such as "The war lasted from the year 1732 to the year 17" (Hanna et al. 2023).

    The answer is the set of later years, "33" to "99", and the foil is the set of the rest. The counterfactual starts
    in 1701, after which nearly any year will do. The position `year` is the start year's last two digits. Read the
    table with `verbatim=True`, since no space comes before the answer.

    >>> prompts = Prompts.from_frame(model, greater_than_table(100), verbatim=True)
    """
    generator = _generator(count, seed)
    endings = [f"{year:02}" for year in range(100)]
    rows = []
    for _ in range(count):
        century, year = divmod(generator.choice(START_YEARS), 100)
        opening = f"The {generator.choice(EVENTS)} lasted from the year {century}"
        closing = f" to the year {century}"
        rows.append(
            {
                "prompt": opening + endings[year] + closing,
                "answer": endings[year + 1 :],
                "foil": endings[: year + 1],
                "counterfactual": opening + "01" + closing,
                "position_year": endings[year],
                "position_year_start": len(opening),
                "counterfactual_position_year": "01",
                "counterfactual_position_year_start": len(opening),
            }
        )
    return pd.DataFrame(rows)
