"""Training many seeds and functions at once, and the trained runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int

from lnf_lens import limits
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.normal_form.coefficients import coefficient_frame, signed_logs
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.model import build_model
from lnf_lens.boolean.normal_form.terms import Terms, Weights, token_terms
from lnf_lens.boolean.training.history import History, kept_steps
from lnf_lens.boolean.training.recipe import RECIPES, Recipe
from lnf_lens.boolean.training.trainer import INPUT_BLOCK, RUN_MULTIPLE, descend, initial_weights, weight_shapes
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays, encode_arrays, load_arrays, write_atomically
from lnf_lens.models.devices import pick_device
from lnf_lens.report.display import Shown, counted

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

RUNS_FILE = "runs.safetensors"
# A shard's weights and activations number about this many: enough to hide Python, few enough to stay in cache.
_SHARD_VALUES = 2**20
_GPU_SHARD_FACTOR = 64
# In front of the names of the history's arrays.
_EARLIER = "earlier_"


@dataclass(frozen=True, eq=False, repr=False)
class Runs(Shown):
    """Trained one-layer models, as `train` gives them: one run for each function and seed, in that order.

    >>> runs = train("x1 & x2", heads=1, seeds=2)
    >>> runs.solved_seeds
    [0, 1]
    >>> runs.lnf(seed=1).heads
    1
    """

    functions: list[BooleanFunction]
    seeds: list[int]
    recipe: Recipe
    weights: Weights
    margins: Float[np.ndarray, " run"]
    steps: Int[np.ndarray, " run"]
    # With `history=True`: each of the terms, by run and then by kept step.
    earlier_terms: Arrays = field(default_factory=dict)

    @property
    def heads(self) -> int:
        """How many heads each model has."""
        return self.weights.W_Q.shape[1]

    @property
    def solved_seeds(self) -> list[int]:
        """The seeds that get every function's whole truth table right."""
        solved = rearrange(self.margins > 0, "(function seed) -> function seed", seed=len(self.seeds))
        return np.array(self.seeds)[solved.all(0)].tolist()

    @cached_property
    def terms(self) -> Terms:
        """Every run's attention logits, values and constant."""
        return token_terms(self.weights)

    def _labels(self) -> pd.DataFrame:
        labels = pd.DataFrame({"seed": np.tile(self.seeds, len(self.functions))})
        if len(self.functions) > 1:
            labels.insert(0, "function", np.repeat([f.name for f in self.functions], len(self.seeds)))
        return labels

    def to_frame(self) -> pd.DataFrame:
        """A row a run: its seed, whether it is `solved`, its `margin`, and the `steps` that it took.

        `margin` is the least signed score over the truth table, and a run is solved where it is positive. Under a
        `head_penalty`, `heads_left` counts the heads that still write.

        >>> train("x1 & x2", heads=1, seeds=2).to_frame()["solved"].tolist()
        [True, True]
        """
        frame = self._labels().assign(solved=self.margins > 0, margin=self.margins, steps=self.steps)
        if self.recipe.head_penalty:
            frame["heads_left"] = self.weights.W_O.flatten(2).any(2).sum(1).numpy()
        return frame

    def coefficients(self, normalized: bool = True) -> pd.DataFrame:
        """Every run's `LNF.to_frame()`, divided by d unless `normalized` is false.

        >>> list(train("x1 & x2", heads=1, seeds=2).coefficients().columns)
        ['seed', 'head', 'term', 'bit', 'value', 'log10_scale']
        """
        logs = signed_logs(self.terms.log_s, self.terms.v)
        frame = coefficient_frame(logs.over_d() if normalized else logs)
        labels = self._labels()
        rows_per_run = len(frame) // len(labels)
        repeated_labels = labels.loc[labels.index.repeat(rows_per_run)].reset_index(drop=True)
        return pd.concat([repeated_labels, frame], axis=1)

    def _weights_of(self, row: int) -> Weights:
        return Weights(*(weight[row : row + 1] for weight in self.weights))

    def _row(self, seed: int | None, function: FunctionLike | None) -> int:
        """The run of this seed and function; with no seed, the first that is solved."""
        if function is None and len(self.functions) > 1:
            raise LensError("these runs are of several functions; say which with function=")
        chosen = self.functions[0] if function is None else BooleanFunction.parse(function)
        if chosen not in self.functions:
            raise LensError(f"{chosen.name} is not among the trained functions")
        first = self.functions.index(chosen) * len(self.seeds)
        if seed is not None:
            if seed not in self.seeds:
                raise LensError(f"seed {seed} was not trained; the seeds begin {self.seeds[:8]}")
            return first + self.seeds.index(seed)
        solved = np.flatnonzero(self.margins[first : first + len(self.seeds)] > 0)
        if not len(solved):
            raise LensError(
                f"none of {len(self.seeds)} seeds solved {chosen.name} with {counted(self.heads, 'head')} in "
                f"{self.recipe.steps:,} steps; try more heads, seeds or steps"
            )
        return first + int(solved[0])

    def require_solved(self) -> None:
        """Raise `LensError` unless some seed solved each function.

        >>> train("x1 & x2", heads=1, seeds=2).require_solved()
        """
        for function in self.functions:
            self._row(None, function)

    def model(self, seed: int | None = None, function: FunctionLike | None = None) -> "HookedTransformer":
        """That seed's `HookedTransformer`; by default, the first that is solved.

        Name the `function` where several were trained.

        >>> train("x1 & x2", heads=1, seeds=2).model(seed=1).cfg.n_heads
        1
        """
        return build_model(self._weights_of(self._row(seed, function)))

    def lnf(self, seed: int | None = None, function: FunctionLike | None = None) -> LNF:
        """That seed's normal form: the same as `LNF.from_model(self.model(seed))`, without building the model.

        >>> (train("x1 & x2", heads=1, seeds=2).lnf().score() > 0).tolist()
        [False, False, False, True]
        """
        row = self._row(seed, function)
        log_s, v, c = (term[row] for term in self.terms)
        return LNF(log_s, v, c, self._weights_of(row))

    def history(self, seed: int | None = None, function: FunctionLike | None = None) -> History:
        """That seed's normal form along the way, for runs that were trained with `history=True`.

        >>> train("x1 & x2", heads=1, seeds=2, history=True).history(seed=1).lnfs[0].heads
        1
        """
        if not self.earlier_terms:
            raise LensError("these runs kept no history; train them with history=True")
        row, lnfs = self._row(seed, function), {}
        last = int(self.steps[row])
        for place, step in enumerate(kept_steps(last)):
            log_s, v, c = (torch.tensor(self.earlier_terms[name][row, place]) for name in Terms._fields)
            lnfs[step] = LNF(log_s, v, c)
        return History(lnfs | {last: self.lnf(seed, function)})

    def untrained(self) -> "Runs":
        """The same runs before their first step.

        >>> train("x1 & x2", heads=1, seeds=2).untrained().steps.tolist()
        [0, 0]
        """
        return train(self.functions, self.heads, self.seeds, recipe=self.recipe, steps=0)

    def prolonged(self, factor: int = 10, job: Job | None = None) -> "Runs":
        """The solved seeds, each trained for `factor` times the steps that it took, whatever its margin.

        >>> runs = train("x1 & x2", heads=1, seeds=2)
        >>> (runs.prolonged(3).steps / runs.steps).tolist()
        [3.0, 3.0]
        """
        if self.recipe.head_penalty:
            raise LensError("runs with a head_penalty can't be prolonged; train them with more steps")
        seeds = self.solved_seeds
        if not seeds:
            raise LensError("no seed is solved, so there is none to prolong")
        of_solved_seed = np.isin(self._labels()["seed"], seeds)
        step_limits = factor * self.steps[of_solved_seed]
        unending = replace(self.recipe, margin=math.inf)
        return _train(self.functions, self.heads, seeds, unending, step_limits, "cpu", job)

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return f"{int((self.margins > 0).sum()):,} of {len(self.margins):,} runs solved", self.to_frame()

    def encode(self) -> bytes:
        """The bytes that `save` writes."""
        arrays = {name: weight.numpy() for name, weight in self.weights._asdict().items()}
        arrays |= {"margins": self.margins, "steps": self.steps, "tables": np.stack([f.table for f in self.functions])}
        arrays |= {_EARLIER + name: values for name, values in self.earlier_terms.items()}
        details = {"names": [f.name for f in self.functions], "seeds": self.seeds, "recipe": asdict(self.recipe)}
        return encode_arrays("runs", arrays, details)

    def save(self, path: str | Path) -> None:
        """Write the runs as one safetensors file.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     train("x1 & x2", heads=1, seeds=2).save(f"{folder}/runs.safetensors")
        ...     Runs.load(f"{folder}/runs.safetensors").seeds
        [0, 1]
        """
        write_atomically(path, self.encode())

    @classmethod
    def load(cls, path: str | Path) -> "Runs":
        """The runs in a file that `save` wrote; see the example there."""
        arrays, details = load_arrays(path, "runs")
        functions = [BooleanFunction(*pair) for pair in zip(arrays["tables"], details["names"], strict=True)]
        # Format 1's runs all started without a ladder.
        return cls._of(functions, details["seeds"], Recipe(**{"ladder": 0.0} | details["recipe"]), arrays)

    @classmethod
    def _of(cls, functions: list[BooleanFunction], seeds: list[int], recipe: Recipe, arrays: Arrays) -> "Runs":
        weights = Weights(*(torch.from_numpy(arrays[name]) for name in Weights._fields))
        earlier = {name: arrays[_EARLIER + name] for name in Terms._fields if _EARLIER + name in arrays}
        return cls(functions, seeds, recipe, weights, arrays["margins"], arrays["steps"], earlier)


def train(
    function: FunctionLike | Sequence[BooleanFunction | str],
    heads: int,
    seeds: int | Iterable[int] = 16,
    *,
    recipe: str | Recipe = "default",
    history: bool = False,
    device: str | None = "cpu",
    job: Job | None = None,
    **changes: int | float | None,
) -> Runs:
    """Train a one-layer transformer for each seed (a count, or a list), and for each function if given a list.

    `changes` are fields of `Recipe`, such as steps=, margin=, width= and d_head=. On one machine's CPU, a seed's
    run is the same whatever trains beside it. `history` keeps the coefficients along the way, for `Runs.history`.

    >>> runs = train("x1 ^ x2", heads=2, seeds=4)
    >>> (runs.lnf().score() > 0).tolist()
    [False, True, True, False]
    """
    functions = _parse_functions(function)
    check_range("heads", heads, 1, limits.HEADS)
    seed_list = check_seeds(seeds)
    chosen = choose_recipe(recipe, **changes)
    step_limits = np.full(len(functions) * len(seed_list), chosen.steps)
    return _train(functions, heads, seed_list, chosen, step_limits, device, job, history)


def _parse_functions(given: FunctionLike | Sequence[BooleanFunction | str]) -> list[BooleanFunction]:
    # A list of numbers is one truth table.
    several = isinstance(given, list | tuple) and any(isinstance(item, BooleanFunction | str) for item in given)
    specs = cast(Sequence[FunctionLike], given if several else [given])
    functions = [BooleanFunction.parse(spec) for spec in specs]
    if len({function.bits for function in functions}) > 1:
        raise LensError("functions that train together need the same count of bits")
    return functions


def choose_recipe(recipe: str | Recipe, **changes: Any) -> Recipe:
    """The recipe, or the one of that name, with those of `changes` that are not None."""
    if isinstance(recipe, str):
        check_choice("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    for name in changes:
        check_choice("training option", name, asdict(recipe))
    given = {name: value for name, value in changes.items() if value is not None}
    return replace(recipe, **given)


def check_seeds(seeds: int | Iterable[int]) -> list[int]:
    """The seeds without repeats. A count n stands for 0 to n − 1."""
    if not isinstance(seeds, Iterable):
        check_range("the count of seeds", seeds, 1, limits.SEEDS)
        return list(range(seeds))
    # A huge range is refused without being listed.
    chosen = seeds if isinstance(seeds, range) else list(seeds)
    check_range("the count of seeds", len(chosen), 1, limits.SEEDS)
    for seed in chosen:
        check_range("a seed", seed, 0, 2**63 - 1)
    return list(dict.fromkeys(map(int, chosen)))


def _train(
    functions: list[BooleanFunction],
    heads: int,
    seeds: list[int],
    recipe: Recipe,
    step_limits: np.ndarray,
    device: str | None,
    job: Job | None,
    history: bool = False,
) -> Runs:
    job, kept = job or Job(), kept_steps(recipe.steps) if history else []
    shards = _shards(len(step_limits), functions[0].bits, heads, recipe, device)
    kept_values = len(step_limits) * len(kept) * 2 * heads * (2 * functions[0].bits + 1)
    check_range("the count of coefficients in all the histories", kept_values, 0, limits.TRAINED_WEIGHTS)
    tables = np.stack([function.table for function in functions])
    settings = {
        "functions": [function.name for function in functions[:100]],
        "data": digest(tables, step_limits),
        "heads": heads,
        "seeds": seeds,
        "history": history,
        **asdict(recipe),
    }
    device_type = pick_device(device).type
    if device_type == "mps":
        raise LensError("training is in float64, which MPS lacks; pass device='cpu'")
    if device_type != "cpu":
        # Another device rounds otherwise, and training then ends at other weights.
        settings["device"] = device_type

    work = partial(_train_shard, tables, heads, np.array(seeds), recipe, step_limits, kept, device)
    with job.running("training", lambda: settings) as whole_run:
        done = job.map("training", work, shards, settings)
        arrays = {name: np.concatenate([shard[name] for shard in done]) for name in done[0]}
        runs = Runs._of(functions, seeds, recipe, arrays)
        if whole_run:
            job.write(RUNS_FILE, runs.encode)
    return runs


def _shards(runs: int, bits: int, heads: int, recipe: Recipe, device: str | None) -> list[range]:
    """The runs that train together. Refuses more weights than the limit."""
    shapes = weight_shapes(bits, heads, recipe.width, recipe.head_width)
    weights_per_run = sum(math.prod(shape) for shape in shapes.values())
    all_weights = weights_per_run * max(runs, RUN_MULTIPLE)
    check_range("the count of weights in all runs", all_weights, 1, limits.TRAINED_WEIGHTS)

    activations_per_run = 2 * heads * min(2**bits, INPUT_BLOCK)
    on_cpu = pick_device(device).type == "cpu"
    values_per_shard = _SHARD_VALUES if on_cpu else _SHARD_VALUES * _GPU_SHARD_FACTOR
    runs_that_fit = values_per_shard / (weights_per_run + activations_per_run)
    per_shard = RUN_MULTIPLE * max(1, round(runs_that_fit / RUN_MULTIPLE))
    return [range(start, min(start + per_shard, runs)) for start in range(0, runs, per_shard)]


def _train_shard(
    tables: np.ndarray,
    heads: int,
    seeds: np.ndarray,
    recipe: Recipe,
    step_limits: np.ndarray,
    kept: list[int],
    device: str | None,
    rows: range,
) -> Arrays:
    function_rows, seed_rows = np.divmod(rows, len(seeds))
    where = pick_device(device)
    bits = tables.shape[1].bit_length() - 1
    start = initial_weights(bits, heads, recipe, seeds[seed_rows].tolist())
    weights, margins, steps, history = descend(
        Weights(*(weight.to(where) for weight in start)),
        torch.tensor(tables[function_rows], device=where),
        torch.tensor(step_limits[rows], device=where),
        recipe,
        kept,
    )
    results = {**weights._asdict(), "margins": margins, "steps": steps}
    results |= {_EARLIER + name: values for name, values in history.items()}
    return {name: tensor.cpu().numpy() for name, tensor in results.items()}
