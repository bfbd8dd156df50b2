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
    from transformer_lens import HookedTransformer

    from lnf_lens.boolean.functions.function import BooleanFunction
    from lnf_lens.boolean.normal_form.lnf import LNF


@dataclass(frozen=True, repr=False)
class Certificate:
    """Bounds on the fewest heads that compute a function, with proofs in integers that anyone can check.

    `heads` and `c` are a model that proves the upper bound, and `witness` proves the lower. Where two heads are too few
    although the threshold degree is 2, `cones` proves that. The module `lnf_lens.boolean.complexity.verify` says how.

    >>> import lnf_lens as ll
    >>> certificate = ll.head_complexity("x1 ^ x2").certificate
    >>> certificate.truth_table, certificate.lower, certificate.upper
    ('0110', 2, 2)
    """

    truth_table: str
    lower: int
    upper: int
    c: int
    heads: list[dict[str, Any]]
    witness: dict[str, int]
    cones: dict[str, Any] | None = None

    @classmethod
    def of(cls, truth_table: str, lower: int, witness: dict[int, int], c: int, rows: list[list[int]]) -> "Certificate":
        """From a witness by input index, and a row A_1 … A_n, b, C_1 … C_n, d for each head.

        >>> Certificate.of("01", lower=1, witness={0: -1, 1: 1}, c=0, rows=[[1, 0, 0, 1]]).verify()
        H* = 1
        """
        n = len(truth_table).bit_length() - 1
        heads = [{"A": row[:n], "b": row[n], "C": row[n + 1 : -1], "d": row[-1]} for row in rows]
        weights = {format(index, f"0{n}b"): weight for index, weight in sorted(witness.items())}
        return cls(truth_table, lower, len(heads), c, heads, weights)

    def to_dict(self) -> dict[str, Any]:
        """The fields of its JSON file.

        >>> import lnf_lens as ll
        >>> certificate = ll.head_complexity("x1 ^ x2").certificate
        >>> certificate.to_dict()["upper"]
        2
        """
        return {"format_version": FORMAT_VERSION, **vars(self)}

    def verify(self) -> "Certificate":
        """This certificate, once both proofs are checked exactly. A false one raises `LensError`.

        >>> import lnf_lens as ll
        >>> certificate = ll.head_complexity("x1 ^ x2").certificate
        >>> certificate.verify()
        H* = 2
        """
        verify(self.to_dict())
        return self

    def tightened(self, other: "Certificate") -> "Certificate":
        """The better proof of each bound, from this certificate or another of the same function.

        >>> import lnf_lens as ll
        >>> certificate = ll.head_complexity("x1 ^ x2").certificate
        >>> weaker = replace(certificate, lower=0, witness={})
        >>> weaker, weaker.tightened(certificate)
        (0 ≤ H* ≤ 2, H* = 2)
        """
        best_lower = other if other.lower > self.lower else self
        best_upper = other if other.upper < self.upper else self
        return replace(best_upper, lower=best_lower.lower, witness=best_lower.witness, cones=best_lower.cones)

    def encode(self) -> bytes:
        """The line of JSON that `save` writes."""
        return json.dumps(self.to_dict()).encode() + b"\n"

    def save(self, path: str | Path) -> None:
        """Write the certificate as a JSON file.

        >>> import tempfile
        >>> import lnf_lens as ll
        >>> certificate = ll.head_complexity("x1 ^ x2").certificate
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     certificate.save(f"{folder}/xor.json")
        ...     Certificate.load(f"{folder}/xor.json")
        H* = 2
        """
        from lnf_lens.jobs.store import write_atomically

        write_atomically(path, self.encode())

    @classmethod
    def load(cls, path: str | Path) -> "Certificate":
        """The one certificate in a file, verified; see the example at `save`."""
        first, *others = read_certificates(path)
        if others:
            raise LensError(f"{path} holds {1 + len(others):,} certificates, not one")
        return first

    @property
    def function(self) -> "BooleanFunction":
        """The function that the bounds are about."""
        from lnf_lens.boolean.functions.function import BooleanFunction

        return BooleanFunction.parse(self.truth_table)

    def lnf(self) -> "LNF":
        """These heads in float64, checked on the whole truth table.

        >>> import lnf_lens as ll
        >>> certificate = ll.head_complexity("x1 ^ x2").certificate
        >>> (certificate.lnf().score() > 0).tolist()
        [False, True, True, False]
        """
        import numpy as np

        from lnf_lens.boolean.normal_form.lnf import LNF

        function = self.function
        A, b, C, d = ([head[name] for head in self.heads] for name in "AbCd")
        # A certificate's scores have any scale, so its margin is checked in place of an absolute tolerance.
        lnf = LNF.from_coefficients(
            np.reshape(A, (-1, function.bits)), b, np.reshape(C, (-1, function.bits)), d, self.c, tolerance=np.inf
        )
        margin = lnf.margin(function)
        size = float(lnf.contributions().abs().sum(1).max())
        if not margin > 1e-13 * size:
            raise LensError(
                f"float64 cannot carry this certificate: its margin comes to {margin:.2g} beside terms of {size:.2g}. "
                "The proof in integers still holds"
            )
        return lnf

    def to_model(self) -> "HookedTransformer":
        """A `HookedTransformer` with these heads, checked on the whole truth table.

        >>> import lnf_lens as ll
        >>> certificate = ll.head_complexity("x1 ^ x2").certificate
        >>> certificate.to_model().cfg.n_heads
        2
        """
        from lnf_lens.boolean.normal_form.model import checked_model

        if self.upper > limits.HEADS:
            raise LensError(f"a model may have up to {limits.HEADS} heads, and this certificate has {self.upper:,}")
        return checked_model(self.lnf().to_model(), self.function)

    def to_frame(self) -> "pd.DataFrame":
        """The integer coefficients, as a row a head.

        >>> import lnf_lens as ll
        >>> certificate = ll.head_complexity("x1 ^ x2").certificate
        >>> list(certificate.to_frame().columns)
        ['head', 'A1', 'A2', 'b', 'C1', 'C2', 'd']
        """
        import pandas as pd

        rows = []
        for head in self.heads:
            A = {f"A{bit}": slope for bit, slope in enumerate(head["A"], start=1)}
            C = {f"C{bit}": slope for bit, slope in enumerate(head["C"], start=1)}
            rows.append({**A, "b": head["b"], **C, "d": head["d"]})
        return pd.DataFrame(rows).rename_axis("head").reset_index()

    def __repr__(self) -> str:
        return f"H* = {self.upper}" if self.lower == self.upper else f"{self.lower} ≤ H* ≤ {self.upper}"

    def _repr_html_(self) -> str:
        from lnf_lens.report.display import captioned

        return captioned(f"{self!r}, with c = {self.c} and these heads", self.to_frame())


def read_certificates(path: str | Path) -> Iterator[Certificate]:
    """Each certificate of a JSON or JSON Lines file, verified."""
    path = expanded(path)
    one_a_line = path.suffix.lower() == ".jsonl"
    if not path.is_file():
        raise LensError(f"there is no file {path}")
    if not one_a_line and path.stat().st_size > limits.FILE_BYTES:
        raise LensError(f"{path} is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
    is_empty = True
    with path.open("rb") as file:
        texts = file if one_a_line else [file.read()]
        for line, text in enumerate(texts, start=1):
            if text.strip():
                is_empty = False
                yield _verified(text, origin=f"{path}, line {line}" if one_a_line else str(path))
    if is_empty:
        raise LensError(f"{path} is empty")


def _verified(text: bytes, origin: str) -> Certificate:
    try:
        fields = json.loads(text)
        verify(fields)
    except LensError as error:
        raise LensError(f"{origin}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise LensError(f"{origin}: not valid JSON: {error}") from error
    return Certificate(**{name: fields.get(name) for name in Certificate.__annotations__})
