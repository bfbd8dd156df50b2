"""Certified head complexity for every class of functions on a few bits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations_with_replacement, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from lnf_lens import limits
from lnf_lens.boolean.complexity import batch, classes
from lnf_lens.boolean.complexity.certificate import Certificate, read_certificates
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.replace import current
from lnf_lens.jobs.store import Arrays, encode_arrays, load_arrays
from lnf_lens.progress import progress_bar
from lnf_lens.report import figures
from lnf_lens.report.display import Shown, counted
from lnf_lens.report.opening import WhatWasRun, python_call
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study

ATLAS_FILE = "atlas.safetensors"
_SHARD_CLASSES = 1250
_LARGE_SHARD_CLASSES = 12_000
_SHARD_FUNCTIONS = 2**25
_BOUND_ARRAYS = ("code", "lower", "upper")
_HARDEST_KEPT = 100
# In front of the names of the hardest classes' arrays.
_HARDEST = "hardest_"
_METHOD = (
    "Each class has two proofs, checked in exact integers: heads that compute it, and weights on its inputs which show "
    "that fewer can't. It is closed where the two meet."
)


@dataclass(frozen=True, eq=False, repr=False)
class Atlas(Shown):
    """Proved bounds on the head complexity of each class of functions, as `atlas` gives them.

    A class is the functions that differ by permuted inputs, all inputs negated, or the output negated. They need the
    same count of heads, so one of them stands for all.

    >>> atlas(2).to_frame()["upper"].tolist()
    [0, 1, 1, 1, 2]
    """

    bits: int
    arrays: Arrays
    # The arguments of `atlas` that chose only some of the classes.
    selection: dict[str, Any] = field(default_factory=dict)

    @property
    def has_every_proof(self) -> bool:
        """Past a million classes, it holds only the hardest ones' proofs. The rest stay in its job's shards."""
        return "heads" in self.arrays

    @cached_property
    def _sizes(self) -> Int[np.ndarray, " function"]:
        return classes.class_sizes(self.arrays["code"], self.bits)

    @property
    def coverage(self) -> str:
        """Words to follow a count of its classes. They are empty if it has all the functions."""
        functions, every = int(self._sizes.sum()), 2**2**self.bits
        return "" if functions == every else f" (a selection, with {functions:,} of the {every:,} functions)"

    def _frame(self, rows: np.ndarray | slice = slice(None)) -> pd.DataFrame:
        tables = [format(code, f"0{2**self.bits}b") for code in self.arrays["code"][rows].tolist()]
        bounds = {name: self.arrays[name][rows].astype(int) for name in ("lower", "upper")}
        return pd.DataFrame({"truth_table": tables, "class_size": self._sizes[rows], **bounds})

    def to_frame(self) -> pd.DataFrame:
        """A row a class: its least member's truth_table, its class_size, and the lower and upper bounds.

        >>> atlas(2).to_frame().tail(1)
          truth_table  class_size  lower  upper
        4        0110           2      2      2
        """
        return self._frame()

    def summary(self) -> pd.DataFrame:
        """How many classes and functions have each pair of bounds.

        >>> atlas(2).summary()["functions"].tolist()
        [2, 12, 2]
        """
        lower, upper = self.arrays["lower"], self.arrays["upper"]
        rows = []
        for bounds in combinations_with_replacement(range(int(upper.max()) + 1), 2):
            sizes = self._sizes[(lower == bounds[0]) & (upper == bounds[1])]
            if len(sizes):
                rows.append((*bounds, len(sizes), sizes.sum()))
        return pd.DataFrame(rows, columns=["lower", "upper", "classes", "functions"])

    def certificates(self) -> Iterator[Certificate]:
        """Each class's proofs, in the order of `to_frame`; without `has_every_proof`, those of the 100 hardest.

        >>> list(atlas(1).certificates())
        [H* = 0, H* = 1]
        """
        prefix = "" if self.has_every_proof else _HARDEST
        return batch.certificates(self.bits, {name: self.arrays[prefix + name] for name in batch.PROOF_ARRAYS})

    def plot(self) -> figures.Figure:
        """A bar chart of how many functions need each count of heads.

        >>> figure = atlas(2).plot()
        """
        summary = self.summary()
        lower, upper = summary["lower"].astype(str), summary["upper"].astype(str)
        summary["heads_needed"] = lower.where(lower == upper, lower + " to " + upper)
        figure = figures.bars(summary, "heads_needed", "functions", "functions (log scale)")
        return figure.update_yaxes(type="log", dtick=1).update_traces(texttemplate="%{y:,}", textposition="outside")

    def _preview(self) -> tuple[str, pd.DataFrame]:
        total = len(self.arrays["code"])
        closed = int((self.arrays["lower"] == self.arrays["upper"]).sum())
        return (
            f"{closed:,} of {total:,} classes on {self.bits} bits{self.coverage} are closed: their bounds meet.",
            self.summary(),
        )

    def report(self) -> Study:
        """The counts, the chart and any classes left open, as a `Study` that can be saved as a page.

        >>> atlas(2).report().title
        'Head complexity on 2 bits'
        """
        finding, summary = self._preview()
        chart = figures.captioned(
            self.plot(), "How many functions need each count of heads, on a scale of powers of 10."
        )
        sections = [Section("How many heads does each function need?", [finding], [chart, summary, _METHOD])]
        still_open = self._frame(self.arrays["lower"] < self.arrays["upper"])
        if len(still_open):
            sections.append(Section("Classes left open", evidence=[still_open]))
        tables = {"atlas": self._frame()} if self.has_every_proof else {}
        tables |= {"open": still_open, "counts": summary}
        closed = summary[summary["lower"] == summary["upper"]]
        needs = ", ".join(f"{row.functions:,} need {counted(row.upper, 'head')}" for row in closed.itertuples())
        answers = [finding, f"Of their functions, {needs or 'none is settled'}."]
        facts = {
            "Model": "one attention layer with no MLP or layer norm, whose heads are found by a search and not trained",
            "Data": f"{summary['functions'].sum():,} of the {2**2**self.bits:,} Boolean functions on {self.bits} bits",
        }
        what_was_run = WhatWasRun(facts, python_call("atlas", str(self.bits), **self.selection))
        return Study(f"Head complexity on {counted(self.bits, 'bit')}", sections, tables, answers, what_was_run)

    @classmethod
    def load(cls, path: str | Path) -> "Atlas":
        """The atlas in a job folder's atlas.safetensors. `lnf_lens.load` takes the folder itself."""
        arrays, details = load_arrays(path, "atlas")
        return cls(details["bits"], arrays, details.get("selection", {}))


def atlas(
    bits: int, *, sample: int | None = None, seed: int = 0, part: tuple[int, int] | None = None, job: Job | None = None
) -> Atlas:
    """Proved bounds on the head complexity of every class of functions on `bits` bits.

    For fewer classes, take those of `sample` random functions, or slice k of n (counted from 1) with `part=(k, n)`.
    All of five bits take over an hour of one core, so give them a `job` with a folder and workers.

    >>> atlas(3).summary()["functions"].tolist()
    [2, 102, 150, 2]
    """
    check_range("bits for an atlas", bits, 1, limits.ATLAS_BITS)
    number, parts = part or (1, 1)
    if sample is not None and part is not None:
        raise LensError("give a sample or a part, not both")
    if sample is not None:
        check_range("sample", sample, 1, limits.ATLAS_CLASSES)
    check_range("the count of parts", parts, 1, 2**20)
    check_range("the part", number, 1, parts)
    check_range("seed", seed, 0, 2**63 - 1)
    job = job or Job()
    settings = {"bits": bits, "sample": sample, "seed": seed, "part": [number, parts]}
    with job.running("atlas", lambda: settings):
        codes = classes.sampled_classes(bits, sample, seed) if sample else _listed(bits, number - 1, parts, job)
        if not len(codes):
            raise LensError(f"part {number} of {parts} has no class; use fewer parts")
        selection = {"sample": sample, "seed": seed if sample else None, "part": part}
        result = replace(_certified(bits, codes, job, settings), selection=selection)
        if job.folder:
            job.write(
                ATLAS_FILE, partial(encode_arrays, "atlas", result.arrays, {"bits": bits, "selection": selection})
            )
            name = "certificates.jsonl" if result.has_every_proof else "hardest.jsonl"
            job.write(name, lambda: map(Certificate.encode, result.certificates()))
            report = result.report()
            report.opened_with(report.what_was_run, job).publish(job)
    return result


def _listed(bits: int, part: int, parts: int, job: Job) -> classes.Codes:
    """The classes of one part. A large part is sifted in slices, as shards."""
    slices = 2 ** (2**bits - 1) // parts // _SHARD_FUNCTIONS
    if slices < 2:
        return classes.classes_in_part(bits, part, parts)
    own = range(part * slices, (part + 1) * slices)
    found = job.map("classes", partial(_slice, bits, parts * slices), own, [bits, part, parts])
    return np.sort(np.concatenate([shard["code"] for shard in found]))


def _slice(bits: int, slices: int, number: int) -> Arrays:
    return {"code": classes.classes_in_part(bits, number, slices)}


def _certified(bits: int, codes: classes.Codes, job: Job, settings: dict[str, Any]) -> Atlas:
    is_large = len(codes) > limits.ATLAS_CLASSES
    # Larger shards share more solutions, and smaller ones keep more workers busy.
    size = _LARGE_SHARD_CLASSES if is_large else _SHARD_CLASSES
    # The last shards are the hardest. Started first, they leave no worker idle at the end.
    shards = np.array_split(codes, math.ceil(len(codes) / size))[::-1]
    work, proves = partial(batch.certify_many, bits), partial(_proves, bits)
    if not is_large:
        in_order = job.map("atlas", work, shards, settings, proves)[::-1]
        return Atlas(bits, _joined(in_order, batch.PROOF_ARRAYS))

    bounds, candidates = {}, {}
    for number, arrays in job.each("atlas", work, shards, settings, proves):
        bounds[number] = {name: arrays[name].copy() for name in _BOUND_ARRAYS}
        candidates[number] = _hardest(arrays)
    numbers = sorted(bounds, reverse=True)
    hardest = _hardest(_joined([candidates[number] for number in numbers], [*batch.PROOF_ARRAYS, "steps"]))
    arrays = _joined([bounds[number] for number in numbers], _BOUND_ARRAYS)
    return Atlas(bits, arrays | {_HARDEST + name: values for name, values in hardest.items()})


def _joined(shards: list[Arrays], names: Sequence[str]) -> Arrays:
    return {name: np.concatenate([shard[name] for shard in shards]) for name in names}


def _hardest(arrays: Arrays) -> Arrays:
    """The proofs of the classes that took the most steps."""
    return batch.take(arrays, np.sort(np.argsort(-arrays["steps"], kind="stable")[:_HARDEST_KEPT]))


def _proves(bits: int, codes: classes.Codes, arrays: Arrays) -> bool:
    """Whether a saved shard holds valid proofs for exactly these classes, whoever wrote it."""
    if not arrays.keys() >= set(batch.PROOF_ARRAYS):
        return False
    signed = all(arrays[name].dtype.kind == "i" for name in ("lower", "upper", "witness", "heads"))
    same_classes = digest(arrays["code"]) == digest(codes)
    # Shards are joined end to end, so a spare head would shift every later class's.
    if not (signed and same_classes and arrays["upper"].sum() == len(arrays["heads"])):
        return False
    try:
        proved = [certificate.verify().upper for certificate in batch.certificates(bits, arrays)]
    except ValueError:
        return False
    return proved == arrays["upper"].tolist()


def verify_atlas(folder: Path) -> str:
    """What the folder's atlas covers, once each class's bounds are checked against a proof in its shards."""
    if not current(folder / ATLAS_FILE).exists():
        raise LensError(f"{folder} is a folder with no atlas; name one certificate's file")
    result = Atlas.load(current(folder / ATLAS_FILE))
    codes = result.arrays["code"]
    is_proved = np.zeros(len(codes), bool)
    files = sorted(folder.glob("shards/atlas-*/*.safetensors"))
    with progress_bar("verifying", len(files)) as bar:
        for file in files:
            shard, _ = load_arrays(file, "shard")
            if not _proves(result.bits, shard["code"], shard):
                raise LensError(f"{file} holds a proof that is not valid")
            rows = np.searchsorted(codes, shard["code"]).clip(max=len(codes) - 1)
            agrees = np.all([result.arrays[name][rows] == shard[name] for name in _BOUND_ARRAYS], axis=0)
            is_proved[rows[agrees]] = True
            bar.update()
    if not is_proved.all():
        raise LensError(f"the shards in {folder} have no proof for {(~is_proved).sum():,} of {len(codes):,} classes")
    name = "certificates.jsonl" if result.has_every_proof else "hardest.jsonl"
    if any(
        saved != own for saved, own in zip_longest(read_certificates(current(folder / name)), result.certificates())
    ):
        raise LensError(f"{folder / name} does not hold this atlas's certificates")
    return f"all {len(codes):,} classes{result.coverage}"
