"""How a Boolean model is initialised and trained."""

import math
from dataclasses import dataclass

from lnf_lens import limits
from lnf_lens.errors import LensError, check_range


@dataclass(frozen=True)
class Recipe:
    """How a Boolean model is initialised and trained: by full-batch Adam on the two logits' cross-entropy, in float64.

    `width` is d_model, and `d_head` is the same unless given. Weights start normal, with deviation `init_scale`, and
    learn at `rate`. A run finishes when its least margin reaches `margin`, or after `steps`.

    Runs fail when attention saturates. Against that, the embeddings, W_Q and W_K can learn at their own
    `attention_rate`, and `penalty` weighs the mean squared excess of a head's centred attention logits over
    ±`logit_bound`. They also fail when two heads end alike. Against that, `ladder` starts the heads with nearly even
    attention, except that each favours a 1 over a 0 by so many nats more than the last, within ±6. 0 turns that off.

    With a `head_penalty`, such as 0.1, a solved run goes on for all its steps, and gives up heads one at a time. It
    ends as it was when last solved. A head that was given up writes exactly nothing.

    >>> import lnf_lens as ll
    >>> ll.train("x1 & x2", heads=1, seeds=1, recipe=Recipe(width=4)).weights.W_Q.shape
    torch.Size([1, 1, 4, 4])
    """

    width: int = 8
    d_head: int | None = None
    steps: int = 10_000
    margin: float = 2.0
    init_scale: float = 0.6
    rate: float = 0.06
    attention_rate: float = 0.001
    beta1: float = 0.98
    beta2: float = 0.99
    penalty: float = 0.01
    logit_bound: float = 5.0
    ladder: float = 3.0
    head_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_range("width", self.width, 1, limits.WIDTH)
        check_range("d_head", self.head_width, 1, limits.WIDTH)
        check_range("steps", self.steps, 0, limits.STEPS)
        if not self.margin > 0:
            raise LensError(f"margin must be above 0, not {self.margin}")
        for name in ("ladder", "head_penalty"):
            if not 0 <= getattr(self, name) < math.inf:
                raise LensError(f"{name} must be a number from 0 up, not {getattr(self, name)}")

    @property
    def head_width(self) -> int:
        """`d_head`, or `width` where that is not given."""
        return self.width if self.d_head is None else self.d_head


RECIPES = {
    "default": Recipe(),
    # The settings of the xorformer project's training search.
    "published": Recipe(
        width=32,
        steps=1500,
        init_scale=0.2,
        rate=0.03,
        attention_rate=0.03,
        beta1=0.9,
        beta2=0.999,
        penalty=0.0,
        ladder=0.0,
    ),
}
