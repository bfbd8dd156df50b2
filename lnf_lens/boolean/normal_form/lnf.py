"""The linear-fractional normal form of a one-layer attention model (Viswanathan's xorformer project).

    Φ(x) = c + Σ_h φ_h(x),    φ_h(x) = (A_h·x + b_h) / (C_h·x + d_h)

Trained attention logits can spread over thousands of nats, where these coefficients overflow or cancel. So an `LNF`
stores each token's logit and value, and the coefficients are views of those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import cube
from lnf_lens.boolean.functions.function import BooleanFunction
from lnf_lens.boolean.normal_form import construct
from lnf_lens.boolean.normal_form.coefficients import (
    SignedLog,
    coefficient_frame,
    formula_html,
    signed_logs,
    wide_frame,
)
from lnf_lens.boolean.normal_form.model import build_model, read_model
from lnf_lens.boolean.normal_form.rounding import score_uncertainty
from lnf_lens.boolean.normal_form.terms import Weights, head_outputs, presence
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.report.display import table_html, table_text

Inputs = Tensor | np.ndarray | Sequence[Sequence[int]] | None
_BLOCK = 2**15
_EXACT_WAY = "To rebuild an LNF exactly, use lnf.to_model() or LNF(lnf.log_s, lnf.v, lnf.c)"


@dataclass(frozen=True, eq=False, repr=False)
class LNF:
    """The `token` axis is a 0 at each position, a 1 at each position, and then the query."""

    log_s: Float[Tensor, "head token"]
    v: Float[Tensor, "head token"]
    c: Float[Tensor, ""]
    _weights: Weights | None = None

    @classmethod
    def from_model(cls, model: Any, bits: int | None = None) -> "LNF":
        """Read a one-layer, attention-only `HookedTransformer` whose tokens are 0, 1 and 2 for the query."""
        terms, weights = read_model(model, bits)
        return cls(terms.log_s[0], terms.v[0], terms.c[0], weights)

    @classmethod
    def from_coefficients(cls, A: Any, b: Any, C: Any, d: Any, c: Any = 0.0, *, tolerance: float = 1e-6) -> "LNF":
        """The heads (A·x + b) / (C·x + d), as in `from_coefficients([[0, 0]], [-29], [[1, 1]], [1])`.

        `A` and `C` are [head, bit], and `b` and `d` [head]. Refuses coefficients that no head has, and those whose
        rounding could move a score by more than `tolerance`. `LNF(lnf.log_s, lnf.v, lnf.c)` copies any LNF exactly.
        """
        try:
            given = [np.asarray(part) for part in (A, b, C, d, c)]
            A, b, C, d, c = (torch.tensor(part.astype(float)) for part in given)
        except (ValueError, TypeError, OverflowError) as error:
            raise LensError(f"the coefficients must be rectangular arrays of float64 numbers: {error}") from error
        if A.ndim != 2 or C.shape != A.shape or not b.shape == d.shape == A.shape[:1] or c.numel() != 1:
            shapes = ", ".join(str(list(part.shape)) for part in (A, b, C, d, c))
            raise LensError(f"A, b, C, d, c need the shapes [head, bit], [head], [head, bit], [head], [], not {shapes}")
        check_range("the count of bits", A.shape[1], 1, limits.BITS)
        if not all(part.isfinite().all() for part in (A, b, C, d, c)):
            raise LensError(f"the coefficients must be finite. {_EXACT_WAY}")
        if reasons := construct.inadmissible(A, C, d):
            raise LensError(f"no attention head has these coefficients: {'; '.join(reasons)}. {_EXACT_WAY}")
        if (moved := score_uncertainty(*given)) > tolerance:
            narrow = any(part.dtype in (np.float16, np.float32) for part in given)
            raise LensError(
                f"the rounding of these coefficients could move a score by {moved:.2g}, which is more than "
                f"{tolerance:g}{'; give them in float64' if narrow else ''}. {_EXACT_WAY}"
            )
        log_s, v = construct.terms_from_coefficients(A, b, C, d)
        if not (log_s.isfinite().all() and v.isfinite().all()):
            raise LensError(f"float64 cannot carry the ratios of these coefficients. {_EXACT_WAY}")
        return cls(log_s, v, c.reshape(()))

    def to_model(self) -> Any:
        """A float64 `HookedTransformer` with this normal form."""
        if not (admissible := self.admissible()).all():
            raise LensError(f"head {int((~admissible).nonzero()[0])} does not treat a 1 alike at every position")
        return build_model(construct.weights_from_terms(self.log_s, self.v, self.c))

    @property
    def heads(self) -> int:
        return len(self.log_s)

    @property
    def bits(self) -> int:
        return self.log_s.shape[1] // 2

    @cached_property
    def signed_logs(self) -> SignedLog:
        return signed_logs(self.log_s, self.v)

    @property
    def A(self) -> Float[Tensor, "head bit"]:
        return self.signed_logs.value[:, : self.bits]

    @property
    def b(self) -> Float[Tensor, " head"]:
        return self.signed_logs.value[:, self.bits]

    @property
    def C(self) -> Float[Tensor, "head bit"]:
        return self.signed_logs.value[:, self.bits + 1 : -1]

    @property
    def d(self) -> Float[Tensor, " head"]:
        return self.signed_logs.value[:, -1]

    @property
    def log_S(self) -> Float[Tensor, "head 2 bit"]:
        return self.log_s[:, :-1].unflatten(1, (2, self.bits))

    @property
    def S(self) -> Float[Tensor, "head 2 bit"]:
        """The unnormalised attention to a 0 and to a 1 at each position."""
        return self.log_S.exp()

    @property
    def V(self) -> Float[Tensor, "head 2 bit"]:
        """The readout value of a 0 and of a 1 at each position."""
        return self.v[:, :-1].unflatten(1, (2, self.bits))

    @property
    def _circuits(self) -> Weights:
        return self._weights or construct.weights_from_terms(self.log_s, self.v, self.c)

    @property
    def QK(self) -> Float[Tensor, "head d_model d_model"]:
        """W_Q W_Kᵀ, with any score scaling. It alone fixes C and d."""
        return self._circuits.W_Q[0] @ self._circuits.W_K[0].mT

    @property
    def OV(self) -> Float[Tensor, "head d_model d_model"]:
        """W_V W_O."""
        return self._circuits.W_V[0] @ self._circuits.W_O[0]

    def normalized(self) -> "LNF":
        """The same function, with each head's coefficients divided by its d."""
        return replace(self, log_s=self.log_s - self.signed_logs.log[:, -1:])

    def keep(self, heads: Sequence[int]) -> "LNF":
        return LNF(self.log_s[list(heads)], self.v[list(heads)], self.c)

    def admissible(self) -> Bool[Tensor, " head"]:
        """Whether an attention head has these terms: a 1 must shift the logit and the value alike at every position."""
        checks = []
        for by_bit, stored in ((self.log_S, self.log_s), (self.V, self.v)):
            gaps = by_bit[:, 1] - by_bit[:, 0]
            checks.append(gaps.amax(1) - gaps.amin(1) <= 1e-9 * (1 + stored.abs().amax(1)))
        return checks[0] & checks[1]

    def _inputs(self, x: Inputs) -> Tensor:
        if x is None:
            return torch.from_numpy(cube(self.bits))
        x = x.cpu() if isinstance(x, Tensor) else torch.tensor(np.asarray(x))
        if x.ndim != 2 or x.shape[1] != self.bits or not ((x == 0) | (x == 1)).all():
            raise LensError(f"x must be 0s and 1s of shape [input, {self.bits}], not of shape {list(x.shape)}")
        return x.to(torch.int8)

    def _blocks(self, x: Inputs) -> Iterator[Float[Tensor, "input token"]]:
        return map(presence, self._inputs(x).split(max(64, _BLOCK // max(self.heads, 1))))

    def contributions(self, x: Inputs = None) -> Float[Tensor, "input head"]:
        """Each head's φ on the inputs `x` [input, bit], which default to the whole cube."""
        return torch.cat([head_outputs(self.log_s, self.v, present).T for present in self._blocks(x)])

    def score(self, x: Inputs = None) -> Float[Tensor, " input"]:
        return self.c + torch.cat([head_outputs(self.log_s, self.v, present).sum(0) for present in self._blocks(x)])

    def margin(self, function: BooleanFunction) -> float:
        """The least signed score over the truth table: positive just when this computes `function`."""
        if function.bits != self.bits:
            raise LensError(f"{function.name} has {function.bits} bits, and this model reads {self.bits}")
        return float((torch.from_numpy(function.signs) * self.score()).min())

    def score_drops(
        self, mode: str = "zero", *, flip: Sequence[int] = (0,), source: Sequence[int] = (0,)
    ) -> Float[Tensor, "input head"]:
        """How far editing each head lowers Φ on each input of the cube, in closed form.

        `flip` (for patch) and `source` (for edge) count positions from 0, and the query is the last. Times 2f − 1,
        these are the `logit_diff` drops that `sweep_heads` measures.
        """
        check_choice("mode", mode, ("zero", "mean", "patch", "restore", "edge", "edge_patch"))
        if mode.startswith("edge"):
            at_source = torch.tensor([*range(self.bits), *range(self.bits + 1)])[:, None] == torch.tensor(source)
            written = replace(self, v=self.v * at_source.any(1)).contributions()
        else:
            written = self.contributions()
        if mode in ("zero", "edge"):
            return written
        if mode == "mean":
            return written - written.mean(0)
        return written - written[torch.arange(len(written)) ^ sum(1 << (self.bits - 1 - bit) for bit in set(flip))]

    def to_frame(self) -> pd.DataFrame:
        """head, term, bit, value, log10_scale: see `coefficient_frame`."""
        return coefficient_frame(self.signed_logs)

    def _wide(self) -> pd.DataFrame:
        return wide_frame(self.to_frame()) if self.heads else pd.DataFrame()

    def __repr__(self) -> str:
        return f"LNF with c = {float(self.c):.4g} and {self.heads} heads\n{table_text(self._wide())}"

    def _repr_html_(self) -> str:
        table = self._wide()
        return formula_html(float(self.c), table, self.bits) + table_html(table)
