"""How a Boolean model is initialised and trained."""

from dataclasses import dataclass

from lnf_lens import limits
from lnf_lens.errors import LensError, check_range


@dataclass(frozen=True)
class Recipe:
    """Full-batch Adam on the cross-entropy of the two logits, in float64.

    Runs fail when attention saturates. Against that, the embeddings, W_Q and W_K can learn at their own
    `attention_rate`, and `penalty` weighs the mean squared excess of a head's centred attention logits over
    ±`logit_bound`. A run finishes when its least margin reaches `margin`, or after `steps`.
    """

    width: int = 8
    d_head: int | None = None
    steps: int = 10_000
    margin: float = 2.0
    init_scale: float = 0.6
    rate: float = 0.06
    attention_rate: float = 0.003
    beta1: float = 0.98
    beta2: float = 0.99
    penalty: float = 0.01
    logit_bound: float = 5.0

    def __post_init__(self) -> None:
        check_range("width", self.width, 1, limits.WIDTH)
        check_range("d_head", self.head_width, 1, limits.WIDTH)
        check_range("steps", self.steps, 0, limits.STEPS)
        if not self.margin > 0:
            raise LensError(f"margin must be above 0, not {self.margin}")

    @property
    def head_width(self) -> int:
        return self.width if self.d_head is None else self.d_head


RECIPES = {
    "default": Recipe(),
    # The settings of the xorformer project's training search.
    "published": Recipe(
        width=32, steps=1500, init_scale=0.2, rate=0.03, attention_rate=0.03, beta1=0.9, beta2=0.999, penalty=0.0
    ),
}
