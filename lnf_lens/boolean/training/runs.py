"""Training many seeds and functions at once, and the trained runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from lnf_lens import limits
from lnf_lens.boolean.functions.function import BooleanFunction, FunctionLike
from lnf_lens.boolean.normal_form.coefficients import coefficient_frame, signed_logs
from lnf_lens.boolean.normal_form.lnf import LNF
from lnf_lens.boolean.normal_form.model import build_model
from lnf_lens.boolean.normal_form.terms import Terms, Weights, token_terms
from lnf_lens.boolean.training.recipe import RECIPES, Recipe
from lnf_lens.boolean.training.trainer import INPUT_BLOCK, RUN_MULTIPLE, descend, initial_weights, weight_shapes
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays, encode_arrays, load_arrays, write_atomically
from lnf_lens.models.devices import pick_device
from lnf_lens.report.display import Shown

RUNS_FILE = "runs.safetensors"
# A shard's weights and activations number about this many: enough to hide Python, few enough to stay in cache.
_SHARD_VALUES = 2**20


@dataclass(frozen=True, eq=False, repr=False)
class Runs(Shown):
    """One run for each function and seed, in that order."""

    functions: list[BooleanFunction]
    seeds: list[int]
    recipe: Recipe
    weights: Weights
    margins: Float[np.ndarray, " run"]
    steps: Int[np.ndarray, " run"]

    @property
    def heads(self) -> int:
        return self.weights.W_Q.shape[1]

    @property
    def solved_seeds(self) -> list[int]:
        """The seeds that get every function's whole truth table right."""
        return np.array(self.seeds)[(self.margins > 0).reshape(-1, len(self.seeds)).all(0)].tolist()

    @cached_property
    def terms(self) -> Terms:
        return token_terms(self.weights)

    def _labels(self) -> pd.DataFrame:
        labels = pd.DataFrame({"seed": np.tile(self.seeds, len(self.functions))})
        if len(self.functions) > 1:
            labels.insert(0, "function", np.repeat([f.name for f in self.functions], len(self.seeds)))
        return labels

    def to_frame(self) -> pd.DataFrame:
        """`margin` is the least signed score over the truth table, and a run is `solved` where it is positive."""
        return self._labels().assign(solved=self.margins > 0, margin=self.margins, steps=self.steps)

    def coefficients(self, normalized: bool = True) -> pd.DataFrame:
        """Every run's `LNF.to_frame()`, divided by d unless `normalized` is false."""
        logs = signed_logs(self.terms.log_s, self.terms.v)
        frame, labels = coefficient_frame(logs.over_d() if normalized else logs), self._labels()
        return pd.concat(
            [labels.loc[labels.index.repeat(len(frame) // len(labels))].reset_index(drop=True), frame], axis=1
        )

    def _row(self, seed: int | None, function: FunctionLike | None) -> int:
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
                f"none of {len(self.seeds)} seeds solved {chosen.name} with {self.heads} head(s) in "
                f"{self.recipe.steps:,} steps; try more heads, seeds or steps"
            )
        return first + int(solved[0])

    def require_solved(self) -> None:
        for function in self.functions:
            self._row(None, function)

    def model(self, seed: int | None = None, function: FunctionLike | None = None) -> Any:
        """That seed's `HookedTransformer`; by default, the first that is solved."""
        row = self._row(seed, function)
        return build_model(Weights(*(weight[row : row + 1] for weight in self.weights)))

    def lnf(self, seed: int | None = None, function: FunctionLike | None = None) -> LNF:
        """The same as `LNF.from_model(self.model(seed))`, without building the model."""
        row = self._row(seed, function)
        log_s, v, c = (term[row] for term in self.terms)
        return LNF(log_s, v, c, Weights(*(weight[row : row + 1] for weight in self.weights)))

    def untrained(self) -> "Runs":
        """The same runs before their first step."""
        return train(self.functions, self.heads, self.seeds, recipe=self.recipe, steps=0)

    def prolonged(self, factor: int = 10, job: Job | None = None) -> "Runs":
        """The solved seeds, each trained for `factor` times the steps that it took, whatever its margin."""
        seeds = self.solved_seeds
        steps = factor * self.steps[np.isin(self._labels()["seed"], seeds)]
        return _train(self.functions, self.heads, seeds, replace(self.recipe, margin=math.inf), steps, "cpu", job)

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return f"{int((self.margins > 0).sum()):,} of {len(self.margins):,} runs solved", self.to_frame()

    def encode(self) -> bytes:
        arrays = {name: weight.numpy() for name, weight in self.weights._asdict().items()}
        arrays |= {"margins": self.margins, "steps": self.steps, "tables": np.stack([f.table for f in self.functions])}
        details = {"names": [f.name for f in self.functions], "seeds": self.seeds, "recipe": asdict(self.recipe)}
        return encode_arrays("runs", arrays, details)

    def save(self, path: str | Path) -> None:
        write_atomically(path, self.encode())

    @classmethod
    def load(cls, path: str | Path) -> "Runs":
        arrays, details = load_arrays(path, "runs")
        functions = list(map(BooleanFunction, arrays["tables"], details["names"]))
        return cls._of(functions, details["seeds"], Recipe(**details["recipe"]), arrays)

    @classmethod
    def _of(cls, functions: list[BooleanFunction], seeds: list[int], recipe: Recipe, arrays: Arrays) -> "Runs":
        weights = Weights(*(torch.from_numpy(arrays[name]) for name in Weights._fields))
        return cls(functions, seeds, recipe, weights, arrays["margins"], arrays["steps"])


def train(
    function: FunctionLike | Sequence[BooleanFunction | str],
    heads: int,
    seeds: int | Iterable[int] = 16,
    *,
    recipe: str | Recipe = "default",
    device: str | None = "cpu",
    job: Job | None = None,
    **changes: Any,
) -> Runs:
    """Train a one-layer transformer for each seed (a count, or a list), and for each function if given a list.

    `changes` are fields of `Recipe`, such as steps=, margin=, width= and d_head=. On one machine's CPU, a seed's
    run is the same whatever trains beside it.
    """
    several = isinstance(function, list | tuple) and any(isinstance(f, BooleanFunction | str) for f in function)
    functions = [BooleanFunction.parse(f) for f in (function if several else [function])]  # type: ignore[union-attr,arg-type]
    if len({f.bits for f in functions}) > 1:
        raise LensError("functions that train together need the same count of bits")
    check_range("heads", heads, 1, limits.HEADS)
    seed_list = check_seeds(seeds)
    chosen = choose_recipe(recipe, **changes)
    return _train(
        functions, heads, seed_list, chosen, np.full(len(functions) * len(seed_list), chosen.steps), device, job
    )


def choose_recipe(recipe: str | Recipe, **changes: Any) -> Recipe:
    if isinstance(recipe, str):
        check_choice("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    for name in changes:
        check_choice("training option", name, asdict(recipe))
    return replace(recipe, **{name: value for name, value in changes.items() if value is not None})


def check_seeds(seeds: int | Iterable[int]) -> list[int]:
    count = len(seeds := seeds if isinstance(seeds, range) else list(seeds)) if isinstance(seeds, Iterable) else seeds
    check_range("the count of seeds", count, 1, limits.SEEDS)
    chosen = seeds if isinstance(seeds, Iterable) else range(count)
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
) -> Runs:
    job, bits, count = job or Job(), functions[0].bits, len(step_limits)
    size = sum(map(math.prod, weight_shapes(bits, heads, recipe)))
    check_range("the count of weights in all runs", size * max(count, RUN_MULTIPLE), 1, limits.TRAINED_WEIGHTS)
    on_cpu = pick_device(device).type == "cpu"
    per_run = size + 2 * heads * min(2**bits, INPUT_BLOCK)
    per_shard = RUN_MULTIPLE * max(1, round(_SHARD_VALUES * (1 if on_cpu else 64) / per_run / RUN_MULTIPLE))
    tables = np.stack([f.table for f in functions])
    work = partial(_train_shard, tables, heads, np.array(seeds), recipe, step_limits, device)
    shards = [range(start, min(start + per_shard, count)) for start in range(0, count, per_shard)]
    settings = {"functions": [f.name for f in functions[:100]], "data": digest(tables, step_limits), "heads": heads}
    settings |= {"seeds": seeds, **asdict(recipe)}
    if not on_cpu:
        # Another device rounds otherwise, and training then ends at other weights.
        settings["device"] = pick_device(device).type
    with job.running("training", lambda: settings) as whole_run:
        done = job.map("training", work, shards, settings)
        runs = Runs._of(functions, seeds, recipe, {name: np.concatenate([s[name] for s in done]) for name in done[0]})
        if whole_run:
            job.write(RUNS_FILE, runs.encode)
    return runs


def _train_shard(
    tables: np.ndarray,
    heads: int,
    seeds: np.ndarray,
    recipe: Recipe,
    step_limits: np.ndarray,
    device: str | None,
    rows: range,
) -> Arrays:
    function_rows, seed_rows = np.divmod(rows, len(seeds))
    where = pick_device(device)
    start = initial_weights(tables.shape[1].bit_length() - 1, heads, recipe, seeds[seed_rows].tolist())
    weights, margins, steps = descend(
        Weights(*(weight.to(where) for weight in start)),
        torch.tensor(tables[function_rows], device=where),
        torch.tensor(step_limits[rows], device=where),
        recipe,
    )
    return {name: t.cpu().numpy() for name, t in (weights._asdict() | {"margins": margins, "steps": steps}).items()}
