"""Gradient descent on the transformer's own weights, for a whole stack of runs at once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.optim.adam import adam

from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.normal_form.terms import Terms, Weights, head_outputs, presence, token_terms
from lnf_lens.boolean.training.recipe import Recipe
from lnf_lens.progress import progress_bar

# Vectorised kernels round differently in a tail, and training amplifies that until a run depends on its neighbours.
# So the runs fill whole vectors, at most two threads split the weights (between runs), and one scores the cube.
RUN_MULTIPLE = 16
INPUT_BLOCK = 4096
_ATTENTION_WEIGHTS = ("W_E", "W_pos", "W_Q", "W_K")


def weight_shapes(bits: int, heads: int, recipe: Recipe) -> list[tuple[int, ...]]:
    width, d_head = recipe.width, recipe.head_width
    return [(3, width), (bits + 1, width), *[(heads, width, d_head)] * 3, (heads, d_head, width), (width, 2), (2,)]


def initial_weights(bits: int, heads: int, recipe: Recipe, seeds: Sequence[int]) -> Weights:
    shapes = weight_shapes(bits, heads, recipe)
    sizes = [math.prod(shape) for shape in shapes]
    draws = torch.from_numpy(np.stack([np.random.default_rng(seed).standard_normal(sum(sizes)) for seed in seeds]))
    parts = (recipe.init_scale * draws).split(sizes, dim=1)
    weights = Weights(*(part.reshape(-1, *shape).contiguous() for part, shape in zip(parts, shapes, strict=True)))
    weights.b_U.zero_()
    return weights


def descend(
    start: Weights, tables: Bool[Tensor, "run input"], step_limits: Int[Tensor, " run"], recipe: Recipe
) -> tuple[Weights, Float[Tensor, " run"], Int[Tensor, " run"]]:
    """Train each run until it finishes. Returns its weights then, its least margin, and the steps that it took."""
    device = start.W_E.device
    blocks = presence(torch.from_numpy(cube(start.W_pos.shape[1] - 1)).to(device)).split(INPUT_BLOCK)
    final = Weights(*(weight.clone() for weight in start))
    margins = torch.zeros(len(tables), dtype=torch.float64, device=device)
    steps = torch.zeros_like(step_limits)
    stack = _Stack(_with_even_widths(start), tables, step_limits, recipe)
    with _threads(2), torch.enable_grad(), progress_bar("training steps", int(step_limits.max())) as bar:
        for step in range(int(step_limits.max()) + 1):
            least = stack.backward(blocks)
            finished = stack.running & ((least >= recipe.margin) | (stack.step_limits <= step))
            if finished.any():
                runs = stack.runs[finished]
                margins[runs], steps[runs] = least[finished], step
                for kept, weight in zip(final, stack.weights, strict=True):
                    kept[runs] = weight.detach()[finished][tuple(map(slice, kept.shape))]
                stack.running &= ~finished
                if not stack.running.any():
                    break
            stack.step()
            bar.update()
    return final, margins, steps


def _with_even_widths(weights: Weights) -> Weights:
    """MKL rounds by a matrix's alignment, which an odd size varies from run to run. The added zeros get no gradient."""
    width, d_head = (size % 2 for size in weights.W_Q.shape[2:])
    padding = [*[(0, width)] * 2, *[(0, d_head, 0, width)] * 3, (0, width, 0, d_head), (0, 0, 0, width), (0, 0)]
    return Weights(*map(torch.nn.functional.pad, weights, padding))


class _Stack:
    """The unfinished runs and their Adam state, padded with runs whose results are ignored."""

    def __init__(
        self, start: Weights, tables: Bool[Tensor, "run input"], step_limits: Int[Tensor, " run"], recipe: Recipe
    ) -> None:
        self.recipe, self.weights, self.step_limits = recipe, start, step_limits
        self.signs = 2 * tables.to(torch.int8) - 1
        self.runs = torch.arange(len(tables), device=tables.device)
        self.running = torch.ones_like(self.runs, dtype=torch.bool)
        self.moments = [[torch.zeros_like(weight) for weight in start] for _ in range(2)]
        self.counts = [torch.zeros((), device=tables.device) for _ in start]
        self._drop_finished()

    def _drop_finished(self) -> None:
        kept = self.running.nonzero()[:, 0]
        rows = torch.cat([kept, kept[:1].repeat(-len(kept) % RUN_MULTIPLE)])
        self.weights = Weights(*(weight.detach()[rows].requires_grad_() for weight in self.weights))
        self.moments = [[moment[rows] for moment in moments] for moments in self.moments]
        self.runs, self.signs, self.step_limits = self.runs[rows], self.signs[rows], self.step_limits[rows]
        self.running = torch.arange(len(rows), device=rows.device) < len(kept)

    def backward(self, blocks: Sequence[Float[Tensor, "input token"]]) -> Float[Tensor, " run"]:
        """Leave each run's gradient on its weights, and return its least margin."""
        from_weights = token_terms(self.weights)
        terms, least = Terms(*(term.detach().requires_grad_() for term in from_weights)), list[Tensor]()
        with _threads(1):
            for present, signs in zip(blocks, self.signs.split(INPUT_BLOCK, dim=1), strict=True):
                margins = signs * (head_outputs(terms.log_s, terms.v, present).sum(1) + terms.c[:, None])
                loss = -torch.nn.functional.logsigmoid(margins).sum() / self.signs.shape[1]
                (loss if least or not self.recipe.penalty else loss + self._penalty(terms)).backward()
                least.append(margins.detach().amin(1))
        torch.autograd.backward(from_weights, [term.grad for term in terms])
        return torch.stack(least).amin(0)

    def _penalty(self, terms: Terms) -> Float[Tensor, ""]:
        centred = terms.log_s - terms.log_s.mean(-1, keepdim=True)
        excess = torch.nn.functional.softshrink(centred, self.recipe.logit_bound)
        return excess.square().sum() * (self.recipe.penalty / excess[0].numel())

    @torch.no_grad()
    def step(self) -> None:
        recipe = self.recipe
        gradients = cast(list[Tensor], [weight.grad for weight in self.weights])
        split = len(_ATTENTION_WEIGHTS)
        for group, rate in ((slice(split), recipe.attention_rate), (slice(split, None), recipe.rate)):
            adam(
                list(self.weights[group]),
                gradients[group],
                exp_avgs=self.moments[0][group],
                exp_avg_sqs=self.moments[1][group],
                max_exp_avg_sqs=[],
                state_steps=self.counts[group],
                fused=True,
                amsgrad=False,
                beta1=recipe.beta1,
                beta2=recipe.beta2,
                lr=rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
        for gradient in gradients:
            gradient.zero_()
        if len(self.running) - int(self.running.sum()) >= RUN_MULTIPLE:
            self._drop_finished()


@contextmanager
def _threads(most: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, most))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
