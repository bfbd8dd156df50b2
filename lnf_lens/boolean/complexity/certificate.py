"""Bounds on a function's head complexity, with their proofs."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lnf_lens import limits
from lnf_lens.boolean.complexity.verify import FORMAT_VERSION, verify
from lnf_lens.errors import LensError
from lnf_lens.paths import expanded

if TYPE_CHECKING:
    import pandas as pd

    from lnf_lens.boolean.functions.function import BooleanFunction
    from lnf_lens.boolean.normal_form.lnf import LNF


@dataclass(frozen=True, repr=False)
class Certificate:
    """`heads` and `c` prove the upper bound, and `witness` the lower. `verify` says how."""

    truth_table: str
    lower: int
    upper: int
    c: int
    heads: list[dict[str, Any]]
    witness: dict[str, int]

    @classmethod
    def of(cls, truth_table: str, lower: int, witness: dict[int, int], c: int, rows: list[list[int]]) -> "Certificate":
        """From a witness by input index, and a row A_1 … A_n, b, C_1 … C_n, d for each head."""
        n = len(truth_table).bit_length() - 1
        heads = [{"A": row[:n], "b": row[n], "C": row[n + 1 : -1], "d": row[-1]} for row in rows]
        weights = {format(index, f"0{n}b"): weight for index, weight in sorted(witness.items())}
        return cls(truth_table, lower, len(heads), c, heads, weights)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}

    def verify(self) -> "Certificate":
        verify(self.to_dict())
        return self

    def tightened(self, other: "Certificate") -> "Certificate":
        """The better proof of each bound, from this certificate or another of the same function."""
        below = other if other.lower > self.lower else self
        return replace(other if other.upper < self.upper else self, lower=below.lower, witness=below.witness)

    def encode(self) -> bytes:
        return json.dumps(self.to_dict()).encode() + b"\n"

    def save(self, path: str | Path) -> None:
        from lnf_lens.jobs.store import write_atomically

        write_atomically(path, self.encode())

    @classmethod
    def load(cls, path: str | Path) -> "Certificate":
        """Read one certificate, and verify it."""
        first, *others = read_certificates(path)
        if others:
            raise LensError(f"{path} holds {1 + len(others):,} certificates, not one")
        return first

    @property
    def function(self) -> "BooleanFunction":
        from lnf_lens.boolean.functions.function import BooleanFunction

        return BooleanFunction.parse(self.truth_table)

    def lnf(self) -> "LNF":
        """These heads in float64, checked on the whole truth table."""
        import numpy as np

        from lnf_lens.boolean.normal_form.lnf import LNF

        function = self.function
        A, b, C, d = ([head[name] for head in self.heads] for name in "AbCd")
        # A certificate's scores have any scale, so its margin is checked in place of an absolute tolerance.
        lnf = LNF.from_coefficients(
            np.reshape(A, (-1, function.bits)), b, np.reshape(C, (-1, function.bits)), d, self.c, tolerance=np.inf
        )
        margin, size = lnf.margin(function), float(lnf.contributions().abs().sum(1).max())
        if not margin > 1e-13 * size:
            raise LensError(
                f"float64 cannot carry this certificate: its margin comes to {margin:.2g} beside terms of {size:.2g}. "
                "The proof in integers still holds"
            )
        return lnf

    def to_model(self) -> Any:
        """A `HookedTransformer` with these heads, checked on the whole truth table."""
        from lnf_lens.boolean.normal_form.model import checked_model

        if self.upper > limits.HEADS:
            raise LensError(f"a model may have up to {limits.HEADS} heads, and this certificate has {self.upper:,}")
        return checked_model(self.lnf().to_model(), self.function)

    def to_frame(self) -> "pd.DataFrame":
        """A row a head."""
        import pandas as pd

        rows = [
            {f"A{k}": a for k, a in enumerate(head["A"], 1)}
            | {"b": head["b"]}
            | {f"C{k}": a for k, a in enumerate(head["C"], 1)}
            | {"d": head["d"]}
            for head in self.heads
        ]
        return pd.DataFrame(rows).rename_axis("head").reset_index()

    def __repr__(self) -> str:
        return f"H* = {self.upper}" if self.lower == self.upper else f"{self.lower} ≤ H* ≤ {self.upper}"

    def _repr_html_(self) -> str:
        from lnf_lens.report.display import captioned

        return captioned(f"{self!r}, with c = {self.c} and these heads", self.to_frame())


def read_certificates(path: str | Path) -> Iterator[Certificate]:
    """Each certificate of a JSON or JSON Lines file, verified."""
    path, number = expanded(path), 0
    lines = path.suffix.lower() == ".jsonl"
    if not path.is_file():
        raise LensError(f"there is no file {path}")
    if not lines and path.stat().st_size > limits.FILE_BYTES:
        raise LensError(f"{path} is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
    with path.open("rb") as file:
        for line, text in enumerate(file if lines else [file.read()], 1):
            if text.strip():
                try:
                    fields = json.loads(text)
                    verify(fields)
                except (ValueError, RecursionError) as error:
                    problem = error if isinstance(error, LensError) else f"not valid JSON: {error}"
                    raise LensError(f"{path}{f', line {line}' * lines}: {problem}") from error
                number += 1
                yield Certificate(*(fields[name] for name in Certificate.__annotations__))
    if not number:
        raise LensError(f"{path} is empty")
