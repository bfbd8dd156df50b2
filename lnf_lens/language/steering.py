"""Moving the residual stream along a tense direction."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lnf_lens.errors import check_choice

OPERATIONS = ("erase", "flip", "add")


@dataclass(frozen=True)
class Direction:
    """From the present's mean to the past's. `middle` is where along `unit` the edited tokens lie on average."""

    unit: Float[np.ndarray, " d_model"]
    gap: float
    middle: float

    @classmethod
    def between(
        cls,
        at_verb: Float[np.ndarray, "example d_model"],
        is_past: Bool[np.ndarray, " example"],
        edited: Float[np.ndarray, "example d_model"],
    ) -> "Direction":
        difference = at_verb[is_past].mean(0) - at_verb[~is_past].mean(0)
        gap = float(np.linalg.norm(difference))
        unit = difference / max(gap, 1e-30)
        return cls(unit, gap, float(edited.mean(0) @ unit))


@dataclass(frozen=True, eq=False)
class Steer:
    """A `change` for `hooks.transform` on the residual stream.

    At strength 1, erase moves a token to the middle, flip reflects it in the middle, and add moves it one gap towards
    the tense that its example doesn't have. With `control`, it moves as far along that seed's random direction.
    """

    direction: Direction
    operation: str
    strength: float
    is_past: Bool[np.ndarray, " example"]
    control: int | None = None

    def __post_init__(self) -> None:
        check_choice("operation", self.operation, OPERATIONS)

    def __call__(self, old: Float[Tensor, "token d_model"], example: Tensor) -> Float[Tensor, "token d_model"]:
        along = torch.from_numpy(self.direction.unit).to(old)
        if self.operation == "add":
            distance = torch.where(
                torch.tensor(self.is_past, device=example.device)[example], -self.direction.gap, self.direction.gap
            ).to(old)
        else:
            distance = (self.direction.middle - old @ along) * (2 if self.operation == "flip" else 1)
        if self.control is not None:
            random = np.random.default_rng(self.control).standard_normal(len(along))
            along = torch.from_numpy(random / np.linalg.norm(random)).to(old)
        return old + self.strength * distance[:, None] * along
