"""Certified head complexity for every class of functions on a few bits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from lnf_lens import limits
from lnf_lens.boolean.complexity import batch, classes
from lnf_lens.boolean.complexity.certificate import Certificate
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.job import Job
from lnf_lens.jobs.store import Arrays, encode_arrays, load_arrays
from lnf_lens.report import figures
from lnf_lens.report.display import Shown
from lnf_lens.report.page import Section
from lnf_lens.studies.study import Study

ATLAS_FILE = "atlas.safetensors"
_SHARD_CLASSES = 1250
# Fewer slices of the five-bit classes would each exceed the limit on classes.
_LEAST_PARTS = 10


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

    @cached_property
    def _frame(self) -> pd.DataFrame:
        codes = self.arrays["code"]
        tables = [format(code, f"0{2**self.bits}b") for code in codes.tolist()]
        bounds = {name: self.arrays[name] for name in ("lower", "upper")}
        return pd.DataFrame({"truth_table": tables, "class_size": classes.class_sizes(codes, self.bits), **bounds})

    def to_frame(self) -> pd.DataFrame:
        """A row a class: its least member's truth_table, its class_size, and the lower and upper bounds.

        >>> atlas(2).to_frame().tail(1)
          truth_table  class_size  lower  upper
        4        0110           2      2      2
        """
        return self._frame.copy()

    def summary(self) -> pd.DataFrame:
        """How many classes and functions have each pair of bounds.

        >>> atlas(2).summary()["functions"].tolist()
        [2, 12, 2]
        """
        counts = {"classes": ("class_size", "size"), "functions": ("class_size", "sum")}
        return self._frame.groupby(["lower", "upper"], as_index=False).agg(**counts)

    def certificates(self) -> Iterator[Certificate]:
        """Each class's proofs, in the order of `to_frame`.

        >>> list(atlas(1).certificates())
        [H* = 0, H* = 1]
        """
        return batch.certificates(self.bits, self.arrays)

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
        total = len(self._frame)
        closed = int((self._frame["lower"] == self._frame["upper"]).sum())
        return f"{closed:,} of {total:,} classes on {self.bits} bits are closed: their bounds meet.", self.summary()

    def report(self) -> Study:
        """The counts, the chart and any classes left open, as a `Study` that can be saved as a page.

        >>> atlas(2).report().title
        'Head complexity on 2 bits'
        """
        finding, summary = self._preview()
        note = "A class is the functions that differ by permuted inputs, all inputs negated, or the output negated."
        sections = [Section("How many heads does each function need?", [finding], [self.plot(), summary, note])]
        if len(still_open := self._frame.query("lower < upper")):
            sections.append(Section("Classes left open", evidence=[still_open]))
        return Study(f"Head complexity on {self.bits} bits", sections, {"atlas": self._frame, "open": still_open})

    @classmethod
    def load(cls, path: str | Path) -> "Atlas":
        """The atlas in a job folder's atlas.safetensors. `lnf_lens.load` takes the folder itself."""
        arrays, details = load_arrays(path, "atlas")
        return cls(details["bits"], arrays)


def atlas(
    bits: int, *, sample: int | None = None, seed: int = 0, part: tuple[int, int] | None = None, job: Job | None = None
) -> Atlas:
    """Proved bounds on the head complexity of every class of functions on `bits` bits.

    For fewer classes, take those of `sample` random functions, or slice k of n (counted from 1) with `part=(k, n)`.

    >>> atlas(3).summary()["functions"].tolist()
    [2, 102, 150, 2]
    """
    check_range("bits for an atlas", bits, 1, limits.ATLAS_BITS)
    number, parts = part or (1, 1)
    if sample is not None and part is not None:
        raise LensError("give a sample or a part, not both")
    if sample is not None:
        check_range("sample", sample, 1, limits.ATLAS_CLASSES)
    elif bits == 5 and parts < _LEAST_PARTS:
        raise LensError(f"5 bits have 9,340,584 classes; give a sample, or one part of {_LEAST_PARTS} or more")
    check_range("the count of parts", parts, 1, 2**20)
    check_range("the part", number, 1, parts)
    check_range("seed", seed, 0, 2**63 - 1)
    job = job or Job()
    settings = {"bits": bits, "sample": sample, "seed": seed, "part": [number, parts]}
    with job.running("atlas", lambda: settings):
        if sample is None:
            codes = classes.classes_in_part(bits, number - 1, parts)
        else:
            codes = classes.sampled_classes(bits, sample, seed)
        if not len(codes):
            raise LensError(f"part {number} of {parts} has no class; use fewer parts")
        shards = np.array_split(codes, math.ceil(len(codes) / _SHARD_CLASSES))
        # The last shards are the hardest. Started first, they leave no worker idle at the end.
        hardest_first = shards[::-1]
        done = job.map("atlas", partial(batch.certify_many, bits), hardest_first, settings, partial(_proves, bits))
        in_order = done[::-1]
        result = Atlas(bits, {name: np.concatenate([shard[name] for shard in in_order]) for name in in_order[0]})
        if job.folder:
            job.write(ATLAS_FILE, partial(encode_arrays, "atlas", result.arrays, {"bits": bits}))
            job.write("certificates.jsonl", lambda: map(Certificate.encode, result.certificates()))
            result.report().publish(job)
    return result


def _proves(bits: int, codes: classes.Codes, arrays: Arrays) -> bool:
    """Whether a saved shard holds valid proofs for exactly these classes, whoever wrote it."""
    if arrays.keys() != {"code", "lower", "upper", "witness", "heads"}:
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
