"""The trainer and the normal form."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from lnf_lens.benchmarks.timing import Rows, python, seconds
from lnf_lens.boolean.complexity.classes import tables_of
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.training.runs import train
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.studies.atlas import atlas

_STEPS = 200
_CUBE_BITS = 14


def _plain_step_seconds(function: BooleanFunction, heads: int, width: int) -> float:
    model, prompts = train(function, heads, 1, width=width, steps=0).model(0), Prompts.from_function(function)
    optimiser = torch.optim.Adam(model.parameters(), 0.003)

    def steps() -> None:
        for _ in range(_STEPS // 4):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(prompts.tokens)[:, -1], prompts.answers[:, 0]).backward()
            optimiser.step()

    return seconds(steps, 4) / (_STEPS // 4)


def trainer() -> Rows:
    """Per seed and step, with 256 seeds and 4 heads, against a HookedTransformer + Adam loop."""
    for bits, width in ((4, 8), (4, 32), (2, 8), (8, 8)):
        function = BooleanFunction.parse(f"parity:{bits}")
        plain = _plain_step_seconds(function, 4, width)
        ours = seconds(partial(train, function, 4, 256, width=width, steps=_STEPS, margin=math.inf), 2) / _STEPS / 256
        yield {"bits": bits, "width": width, "µs": 1e6 * ours, "loop µs": 1e6 * plain, "speed-up": plain / ours}


def solving(seeds: int) -> Rows:
    """At H = H*: the share solved, and the seconds per solved run."""
    three_bit = atlas(3).arrays
    tables = tables_of(three_bit["code"], 3)
    cases: dict[str, list[Any]] = {f"parity:{bits}": [(f"parity:{bits}", bits)] for bits in range(2, 6)}
    cases["24 three-bit classes"] = [(list(map(BooleanFunction, tables[three_bit["upper"] == h])), h) for h in (1, 2)]
    for name, groups in cases.items():
        row: dict[str, Any] = {"function": name}
        for recipe in ("default", "published"):
            margins: list[np.ndarray] = []
            taken = seconds(lambda: margins.extend(train(f, h, seeds, recipe=recipe).margins for f, h in groups))  # noqa: B023
            solved = np.concatenate(margins) > 0
            row |= {
                f"{recipe} solved": solved.mean(),
                f"{recipe}, worst function": solved.reshape(-1, seeds).mean(1).min(),
                f"{recipe} s/run": taken / solved.sum() if solved.any() else math.nan,
            }
        yield row


def normal_form() -> Rows:
    """The whole cube's scores with every single-head ablation, at 8 heads, against hooks."""
    function = BooleanFunction.parse(f"parity:{_CUBE_BITS}")
    runs, tokens = train(function, 8, 1, steps=0), Prompts.from_function(function).tokens
    model, lnf = runs.model(0), runs.lnf(0)

    @torch.no_grad()
    def hooks() -> None:
        for head in range(-1, 8):
            silence = ("blocks.0.attn.hook_z", lambda z, hook, head=head: z * (torch.arange(8) != head)[:, None])
            for part in tokens.split(256):
                model.run_with_hooks(part, fwd_hooks=[silence])

    def closed_form() -> torch.Tensor:
        contributions = lnf.contributions()
        return contributions.sum(1, keepdim=True) + lnf.c - contributions

    ours, plain = seconds(closed_form, 5), seconds(hooks)
    code = (
        "import lnf_lens as ll; from lnf_lens.benchmarks.timing import peak_bytes; "
        "lnf = ll.train('parity:20', 8, 1, steps=0).lnf(0); "
        "lnf.score()[:, None] - lnf.score_drops(); print(peak_bytes())"
    )
    yield {
        f"ms at {_CUBE_BITS} bits": 1e3 * ours,
        "speed-up": plain / ours,
        "peak MiB at 20 bits": int(python("-c", code)) / 2**20,
    }
