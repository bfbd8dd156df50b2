"""Gradient descent on the transformer's own weights, for a whole stack of runs at once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.optim.adam import adam

from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.normal_form.terms import Terms, Weights, head_outputs, presence, token_terms
from lnf_lens.boolean.training.head_penalty import HeadTurns
from lnf_lens.boolean.training.recipe import Recipe
from lnf_lens.progress import progress_bar

# Vectorised kernels round differently in a tail, and training amplifies that until a run depends on its neighbours.
# So the runs fill whole vectors, at most two threads split the weights (between runs), and one scores the cube.
RUN_MULTIPLE = 16
INPUT_BLOCK = 4096
_BLOCKS_FOR_ONE_RUN = 4
# W_E, W_pos, W_Q and W_K decide the attention, and come first in `Weights`.
_ATTENTION_WEIGHTS = slice(0, 4)
_OTHER_WEIGHTS = slice(4, None)
# On a ladder: how much of W_K's random start is left, and the most that a head favours a 1 or a 0.
_KEY_SHRINKING = 0.05
_HIGHEST_RUNG = 6.0


class Descent(NamedTuple):
    """Where each run ended, and at which step. `history` has a row a run, and then an axis for the kept steps."""

    weights: Weights
    margins: Float[Tensor, " run"]
    steps: Int[Tensor, " run"]
    history: dict[str, Tensor]


def weight_shapes(bits: int, heads: int, width: int, d_head: int) -> dict[str, tuple[int, ...]]:
    """One run's shape for each field of `Weights`, in their order."""
    return {
        "W_E": (3, width),
        "W_pos": (bits + 1, width),
        "W_Q": (heads, width, d_head),
        "W_K": (heads, width, d_head),
        "W_V": (heads, width, d_head),
        "W_O": (heads, d_head, width),
        "W_U": (width, 2),
        "b_U": (2,),
    }


def initial_weights(bits: int, heads: int, recipe: Recipe, seeds: Sequence[int]) -> Weights:
    """Normal weights and zero biases. Each run draws from its own seed's generator."""
    shapes = weight_shapes(bits, heads, recipe.width, recipe.head_width).values()
    sizes = [math.prod(shape) for shape in shapes]
    draws = np.stack([np.random.default_rng(seed).standard_normal(sum(sizes)) for seed in seeds])
    parts = (recipe.init_scale * torch.from_numpy(draws)).split(sizes, dim=1)
    weights = Weights(*(part.reshape(-1, *shape).contiguous() for part, shape in zip(parts, shapes, strict=True)))
    weights.b_U.zero_()
    return _on_a_ladder(weights, recipe.ladder) if recipe.ladder else weights


def _on_a_ladder(weights: Weights, rung: float) -> Weights:
    """Shrinks W_K, and adds the least to it that gives each head its own gap between the logits of a 1 and a 0."""
    heads = weights.W_Q.shape[1]
    highest = min(rung * (heads - 1) / 2, _HIGHEST_RUNG)
    wanted_gaps = torch.linspace(-highest, highest, heads, dtype=torch.float64)
    W_K = _KEY_SHRINKING * weights.W_K
    query_token = weights.W_E[:, 2] + weights.W_pos[:, -1]
    queries = (query_token[:, None, :, None] * weights.W_Q).sum(2, keepdim=True)
    one_less_zero = (weights.W_E[:, 1] - weights.W_E[:, 0])[:, None, :, None]

    # A head's gap is its W_K's dot product with this matrix.
    direction = one_less_zero * queries
    missing = wanted_gaps - (W_K * direction).sum((2, 3))
    lengths = direction.square().sum((2, 3)).clamp(min=torch.finfo(torch.float64).tiny ** 0.5)
    return weights._replace(W_K=W_K + (missing / lengths)[..., None, None] * direction)


def descend(
    start: Weights,
    tables: Bool[Tensor, "run input"],
    step_limits: Int[Tensor, " run"],
    recipe: Recipe,
    kept_steps: Sequence[int] = (),
) -> Descent:
    """Train each run until it finishes, and keep its terms at those of `kept_steps` that it reaches."""
    device = start.W_E.device
    bits = start.W_pos.shape[1] - 1
    inputs = torch.from_numpy(cube(bits)).to(device)
    present = presence(inputs)
    most_steps = int(step_limits.max())

    final = Weights(*(weight.clone() for weight in start))
    margins = torch.full((len(tables),), -torch.inf, dtype=torch.float64, device=device)
    steps = torch.zeros_like(step_limits)
    history = [term.new_zeros(len(term), len(kept_steps), *term.shape[1:]) for term in token_terms(start)]

    stack = _Stack(_with_even_widths(start), tables, step_limits, recipe)
    with _threads(2), torch.enable_grad(), progress_bar("training steps", most_steps) as bar:
        for step in range(most_steps + 1):
            least_margins, gradients = stack.margins_and_gradients(present)
            if step in kept_steps:
                for kept, term in zip(history, token_terms(stack.current_weights()), strict=True):
                    kept[stack.runs[stack.running], kept_steps.index(step)] = term.detach()[stack.running]
            solved, finished = stack.solved_and_finished(least_margins, step)
            if (solved | finished).any():
                was_never_solved = margins[stack.runs] < recipe.margin
                best_so_far = solved | (finished & was_never_solved)
                runs = stack.runs[best_so_far]
                margins[runs] = least_margins[best_so_far]
                steps[runs] = step
                for kept, weight in zip(final, stack.current_weights(), strict=True):
                    without_padding = tuple(slice(size) for size in kept.shape)
                    kept[runs] = weight.detach()[best_so_far][without_padding]
                stack.running &= ~finished
                if not stack.running.any():
                    break
            if stack.turns:
                stack.turns.advance(solved, stack.variances)
            stack.step(gradients)
            bar.update()
    return Descent(final, margins, steps, dict(zip(Terms._fields, history, strict=True)) if kept_steps else {})


def _with_even_widths(weights: Weights) -> Weights:
    """MKL rounds by a matrix's alignment, which an odd size varies from run to run. The added zeros get no gradient."""
    runs, heads, width, d_head = weights.W_Q.shape
    bits = weights.W_pos.shape[1] - 1
    even_shapes = weight_shapes(bits, heads, width + width % 2, d_head + d_head % 2)
    padded = {}
    for name, weight in weights._asdict().items():
        own_part = tuple(slice(size) for size in weight.shape)
        padded[name] = weight.new_zeros(runs, *even_shapes[name])
        padded[name][own_part] = weight
    return Weights(**padded)


class _Stack:
    """The unfinished runs and their Adam state, padded with runs whose results are ignored."""

    def __init__(
        self, start: Weights, tables: Bool[Tensor, "run input"], step_limits: Int[Tensor, " run"], recipe: Recipe
    ) -> None:
        self.recipe = recipe
        self.weights = start
        self.step_limits = step_limits
        self.signs = 2 * tables.to(torch.int8) - 1
        # Which of the caller's runs each row holds.
        self.runs = torch.arange(len(tables), device=tables.device)
        self.running = torch.ones_like(self.runs, dtype=torch.bool)
        self.first_moments = [torch.zeros_like(weight) for weight in start]
        self.second_moments = [torch.zeros_like(weight) for weight in start]
        self.turns = HeadTurns.before_any(start) if recipe.head_penalty else None
        self.step_counts = [torch.zeros((), device=tables.device) for _ in start]
        self._drop_finished()

    def _drop_finished(self) -> None:
        kept = self.running.nonzero()[:, 0]
        padding = kept[:1].repeat(-len(kept) % RUN_MULTIPLE)
        rows = torch.cat([kept, padding])
        self.weights = Weights(*(weight.detach()[rows].requires_grad_() for weight in self.weights))
        self.first_moments = [moment[rows] for moment in self.first_moments]
        self.second_moments = [moment[rows] for moment in self.second_moments]
        self.runs = self.runs[rows]
        self.signs = self.signs[rows]
        self.turns = self.turns and self.turns.take(rows)
        self.step_limits = self.step_limits[rows]
        self.running = torch.arange(len(rows), device=rows.device) < len(kept)

    def _tiles(self, input_count: int) -> list[tuple[slice, slice]]:
        """The runs and inputs that are scored together. On a large cube a run goes alone, so padding costs nothing."""
        if input_count <= INPUT_BLOCK or self.running.device.type != "cpu":
            groups, size = [slice(None)], INPUT_BLOCK
        else:
            groups = [slice(row, row + 1) for row in self.running.nonzero()[:, 0].tolist()]
            size = _BLOCKS_FOR_ONE_RUN * INPUT_BLOCK
        return [(rows, slice(start, start + size)) for start in range(0, input_count, size) for rows in groups]

    def margins_and_gradients(
        self, present: Float[Tensor, "input token"]
    ) -> tuple[Float[Tensor, " run"], list[Tensor]]:
        """Each run's least margin, and the loss's gradient for each of the weights.

        The chain rule is taken in two steps, so that only one tile is in memory at a time: the tiles add up their
        gradients for the terms, and the sum then goes back to the weights.
        """
        from_weights = token_terms(self.weights)
        terms = self.terms = Terms(*(term.detach().requires_grad_() for term in from_weights))
        least = torch.full_like(terms.c, torch.inf)
        self.variances = torch.zeros_like(terms.v[..., 0])
        with _threads(1):
            for tile, (rows, inputs) in enumerate(self._tiles(len(present))):
                v = self.turns.values(terms.v) if self.turns else terms.v
                outputs = head_outputs(terms.log_s[rows], v[rows], present[inputs])
                margins = self.signs[rows, inputs] * (outputs.sum(1) + terms.c[rows, None])
                loss = -torch.nn.functional.logsigmoid(margins).sum() / len(present)
                if tile == 0 and self.recipe.penalty:
                    loss = loss + self._penalty(terms)
                if tile == 0 and self.turns:
                    loss = loss + self.recipe.head_penalty * self.turns.penalty(terms.v)
                loss.backward()
                least[rows] = least[rows].minimum(margins.detach().amin(1))
                if self.turns:
                    self.variances[rows] += outputs.detach().var(2)
        gradients = torch.autograd.grad(from_weights, self.weights, [term.grad for term in terms])
        # Fused Adam reads a gradient in the order of its memory.
        return least, [gradient.contiguous() for gradient in gradients]

    @torch.no_grad()
    def solved_and_finished(self, margins: Float[Tensor, " run"], step: int) -> tuple[Bool[Tensor, " run"], ...]:
        """Which runs have reached the margin, and which end here. Under a head penalty, the two differ."""
        solved, out_of_steps = margins >= self.recipe.margin, self.step_limits <= step
        if self.turns is None:
            return self.running & solved, self.running & (solved | out_of_steps)
        solved &= ~self.turns.is_shrinking
        return self.running & solved, self.running & ((solved & self.turns.has_one_head) | out_of_steps)

    @torch.no_grad()
    def current_weights(self) -> Weights:
        return self.turns.written_into(self.weights, self.terms) if self.turns else self.weights

    def _penalty(self, terms: Terms) -> Float[Tensor, ""]:
        centred = terms.log_s - terms.log_s.mean(-1, keepdim=True)
        excess = torch.nn.functional.softshrink(centred, self.recipe.logit_bound)
        return excess.square().sum() * (self.recipe.penalty / excess[0].numel())

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        """One step of Adam. The stack shrinks once enough of its runs have finished."""
        recipe = self.recipe
        for group, rate in ((_ATTENTION_WEIGHTS, recipe.attention_rate), (_OTHER_WEIGHTS, recipe.rate)):
            adam(
                list(self.weights[group]),
                gradients[group],
                exp_avgs=self.first_moments[group],
                exp_avg_sqs=self.second_moments[group],
                max_exp_avg_sqs=[],
                state_steps=self.step_counts[group],
                fused=True,
                amsgrad=False,
                beta1=recipe.beta1,
                beta2=recipe.beta2,
                lr=rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
        idle_rows = len(self.running) - int(self.running.sum())
        if idle_rows >= RUN_MULTIPLE:
            self._drop_finished()


@contextmanager
def _threads(most: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, most))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
