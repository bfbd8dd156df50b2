"""The linear-fractional normal form of a one-layer attention model (Viswanathan's xorformer project).

    Φ(x) = c + Σ_h φ_h(x),    φ_h(x) = (A_h·x + b_h) / (C_h·x + d_h)

Trained attention logits can spread over thousands of nats, where these coefficients overflow or cancel. So an `LNF`
stores each token's logit and value, and the coefficients are views of those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from einops import rearrange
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
from lnf_lens.boolean.normal_form.plain_weights import plain_weights
from lnf_lens.boolean.normal_form.rounding import score_uncertainty
from lnf_lens.boolean.normal_form.simplest import simplest
from lnf_lens.boolean.normal_form.terms import Weights, head_outputs, presence, token_positions, token_terms
from lnf_lens.choices import HEAD_MODES
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.report.display import table_html, table_text

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

type Coefficients = Tensor | np.ndarray | np.number | pd.DataFrame | pd.Series | Sequence | int | float
Inputs = Tensor | np.ndarray | Sequence[Sequence[int]] | None
_BLOCK = 2**15
# A notebook shows the formulas of this many heads.
_SHOWN = 8
_EXACT_WAY = "To rebuild an LNF exactly, use lnf.to_model() or LNF(lnf.log_s, lnf.v, lnf.c)"


@dataclass(frozen=True, eq=False, repr=False)
class LNF:
    """A one-layer attention model as a formula: its score is c + Σ_h (A_h·x + b_h) / (C_h·x + d_h).

    Make one with `from_model`, `from_weights` or `from_coefficients`. It stores each head's attention logit `log_s` and
    readout value `v` for each token: a 0 at each position, a 1 at each position, and then the query.

    >>> xor = LNF.from_coefficients(A=[[0, 0], [0, 0]], b=[-29, 84], C=[[1, 1], [1, 1]], d=[1, 2], c=-13.25)
    >>> xor.heads, xor.bits
    (2, 2)
    >>> (xor.score() > 0).tolist()
    [False, True, True, False]
    """

    log_s: Float[Tensor, "head token"]
    v: Float[Tensor, "head token"]
    c: Float[Tensor, ""]
    _weights: Weights | None = None

    @classmethod
    def from_model(cls, model: "HookedTransformer", bits: int | None = None) -> "LNF":
        """The normal form of a one-layer, attention-only `HookedTransformer` whose tokens are 0, 1 and 2, the query.

        `bits` is by default one less than the model's n_ctx.

        >>> import lnf_lens as ll
        >>> model = ll.train("x1 & x2", heads=1, seeds=2).model()
        >>> (LNF.from_model(model).score() > 0).tolist()
        [False, False, False, True]
        """
        terms, weights = read_model(model, bits)
        return cls(terms.log_s[0], terms.v[0], terms.c[0], weights)

    @classmethod
    def from_weights(
        cls,
        token_embeddings: Coefficients,
        position_embeddings: Coefficients,
        W_Q: Coefficients,
        W_K: Coefficients,
        W_V: Coefficients,
        W_O: Coefficients,
        readout: Coefficients,
        threshold: Coefficients = 0.0,
        *,
        scale: float = 1.0,
    ) -> "LNF":
        """The normal form of one attention layer with no biases, from any framework's tensors or arrays.

        `token_embeddings` are [3, d_model], for 0, 1 and the query, and `position_embeddings` [bits + 1, d_model].
        Vectors are rows, as in TransformerLens: W_Q, W_K and W_V are [head, d_model, d_head], and W_O is
        [head, d_head, d_model]. So transpose the weights of a `torch.nn.Linear`. An attention logit is q·k times
        `scale`, and the score is `readout` · (the query's final stream) − `threshold`. Sharp attention loses nothing.

        >>> ones = [[[1.0]]]
        >>> mean_of_tokens = LNF.from_weights([[0], [3], [0]], [[0]] * 3, ones, ones, ones, ones, [1], threshold=1.5)
        >>> mean_of_tokens.score().tolist()
        [-1.5, -0.5, -0.5, 0.5]
        """
        given = (token_embeddings, position_embeddings, W_Q, W_K, W_V, W_O, readout, threshold, scale)
        weights = plain_weights(*given)
        terms = token_terms(weights)
        if not all(term.isfinite().all() for term in terms):
            raise LensError("the weights, and their products, must be finite")
        return cls(terms.log_s[0], terms.v[0], terms.c[0], weights)

    @classmethod
    def from_coefficients(
        cls,
        A: Coefficients,
        b: Coefficients,
        C: Coefficients,
        d: Coefficients,
        c: Coefficients = 0.0,
        *,
        tolerance: float = 1e-6,
    ) -> "LNF":
        """The normal form with the heads (A·x + b) / (C·x + d), and the constant c.

        `A` and `C` are [head, bit], and `b` and `d` [head]. Refuses coefficients that no head has, and those whose
        rounding could move a score by more than `tolerance`. `LNF(lnf.log_s, lnf.v, lnf.c)` copies any LNF exactly.

        >>> LNF.from_coefficients(A=[[0, 0]], b=[6], C=[[1, 1]], d=[1]).score().round().tolist()
        [6.0, 3.0, 3.0, 2.0]
        """
        try:
            given = [np.asarray(part) for part in (A, b, C, d, c)]
            A, b, C, d, c = (torch.tensor(part.astype(float)) for part in given)
        except (ValueError, TypeError, OverflowError) as error:
            raise LensError(f"the coefficients must be rectangular arrays of float64 numbers: {error}") from error
        _check_coefficients(A, b, C, d, c)
        _check_rounding(given, tolerance)
        log_s, v = construct.terms_from_coefficients(A, b, C, d)
        if not (log_s.isfinite().all() and v.isfinite().all()):
            raise LensError(f"float64 cannot carry the ratios of these coefficients. {_EXACT_WAY}")
        return cls(log_s, v, c.reshape(()))

    def to_model(self) -> "HookedTransformer":
        """A float64 `HookedTransformer` with this normal form.

        >>> LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]).to_model().cfg.n_heads
        1
        """
        if faulty := (~self.admissible()).nonzero()[:, 0].tolist():
            raise LensError(f"head {faulty[0]} does not treat a 1 alike at every position")
        return build_model(construct.weights_from_terms(self.log_s, self.v, self.c))

    @property
    def heads(self) -> int:
        """How many heads there are."""
        return len(self.log_s)

    @property
    def bits(self) -> int:
        """How many input bits the model reads."""
        return self.log_s.shape[1] // 2

    @cached_property
    def signed_logs(self) -> SignedLog:
        """All the coefficients by sign and logarithm, which never overflow as `A`, `b`, `C` and `d` can."""
        return signed_logs(self.log_s, self.v)

    @property
    def A(self) -> Float[Tensor, "head bit"]:
        """The numerators' slopes."""
        return self.signed_logs.value[:, : self.bits]

    @property
    def b(self) -> Float[Tensor, " head"]:
        """The numerators' constants."""
        return self.signed_logs.value[:, self.bits]

    @property
    def C(self) -> Float[Tensor, "head bit"]:
        """The denominators' slopes."""
        return self.signed_logs.value[:, self.bits + 1 : -1]

    @property
    def d(self) -> Float[Tensor, " head"]:
        """The denominators' constants."""
        return self.signed_logs.value[:, -1]

    @property
    def log_S(self) -> Float[Tensor, "head 2 bit"]:
        """The attention logit of a 0 and of a 1 at each position."""
        return rearrange(self.log_s[:, :-1], "head (value bit) -> head value bit", value=2)

    @property
    def S(self) -> Float[Tensor, "head 2 bit"]:
        """The unnormalised attention to a 0 and to a 1 at each position."""
        return self.log_S.exp()

    @property
    def V(self) -> Float[Tensor, "head 2 bit"]:
        """The readout value of a 0 and of a 1 at each position."""
        return rearrange(self.v[:, :-1], "head (value bit) -> head value bit", value=2)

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
        """The same function, with each head's coefficients divided by its d.

        >>> LNF.from_coefficients([[0, 0]], [6], [[1, 1]], [2]).normalized().b.round().tolist()
        [3.0]
        """
        log_d = self.signed_logs.log[:, -1:]
        return replace(self, log_s=self.log_s - log_d)

    def keep(self, heads: Sequence[int]) -> "LNF":
        """The normal form with only these heads, in this order, and the same c.

        >>> LNF.from_coefficients([[0], [0]], [5, 7], [[1], [1]], [1, 1]).keep([1]).b.round().tolist()
        [7.0]
        """
        return LNF(self.log_s[list(heads)], self.v[list(heads)], self.c)

    def admissible(self) -> Bool[Tensor, " head"]:
        """Whether an attention head has these terms: a 1 must shift the logit and the value alike at every position.

        >>> LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]).admissible().tolist()
        [True]
        """
        return _ones_add_alike(self.log_s) & _ones_add_alike(self.v)

    def _inputs(self, x: Inputs) -> Tensor:
        if x is None:
            return torch.from_numpy(cube(self.bits))
        x = x.cpu() if isinstance(x, Tensor) else torch.tensor(np.asarray(x))
        if x.ndim != 2 or x.shape[1] != self.bits or not ((x == 0) | (x == 1)).all():
            raise LensError(f"x must be 0s and 1s of shape [input, {self.bits}], not of shape {list(x.shape)}")
        return x.to(torch.int8)

    def _blocks(self, x: Inputs) -> Iterator[Float[Tensor, "input token"]]:
        inputs_per_block = max(64, _BLOCK // max(self.heads, 1))
        return map(presence, self._inputs(x).split(inputs_per_block))

    def contributions(self, x: Inputs = None) -> Float[Tensor, "input head"]:
        """Each head's φ on the inputs `x` [input, bit], which default to the whole cube.

        >>> LNF.from_coefficients([[0], [0]], [2, 8], [[1], [1]], [1, 1]).contributions([[1]]).round().tolist()
        [[1.0, 4.0]]
        """
        return torch.cat([head_outputs(self.log_s, self.v, present).T for present in self._blocks(x)])

    def score(self, x: Inputs = None) -> Float[Tensor, " input"]:
        """Φ, logit 1 minus logit 0, on the inputs `x` [input, bit], which default to the whole cube.

        >>> LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]).score([[0, 0], [1, 1]]).round().tolist()
        [-1.0, 3.0]
        """
        sums = [head_outputs(self.log_s, self.v, present).sum(0) for present in self._blocks(x)]
        return self.c + torch.cat(sums)

    def margin(self, function: BooleanFunction) -> float:
        """The least signed score over the truth table: positive just when this computes `function`.

        >>> lnf = LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1])
        >>> round(lnf.margin(BooleanFunction.parse("x1 | x2")), 6)
        1.0
        """
        if function.bits != self.bits:
            raise LensError(f"{function.name} has {function.bits} bits, and this model reads {self.bits}")
        return float((torch.from_numpy(function.signs) * self.score()).min())

    def score_drops(
        self, mode: str = "zero", *, flip: Sequence[int] = (0,), source: Sequence[int] = (0,)
    ) -> Float[Tensor, "input head"]:
        """How far editing each head lowers Φ on each input of the cube, in closed form.

        `flip` (for patch) and `source` (for edge) count positions from 0, and the query is the last. Times 2f − 1,
        these are the `logit_diff` drops that `sweep_heads` measures.

        >>> lnf = LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1])
        >>> lnf.score_drops("patch", flip=[0])[:, 0].round().tolist()
        [-2.0, -2.0, 2.0, 2.0]
        """
        check_choice("mode", mode, HEAD_MODES)
        if mode in ("edge", "edge_patch"):
            # An edge carries only what the head reads from the source positions.
            at_source = torch.isin(torch.tensor(token_positions(self.bits)), torch.tensor(source))
            written = replace(self, v=self.v * at_source).contributions()
        else:
            written = self.contributions()

        if mode in ("zero", "edge"):
            return written
        if mode == "mean":
            return written - written.mean(0)
        # An input's index is its bits, with x1 the highest.
        flipped_bits = sum(1 << (self.bits - 1 - bit) for bit in set(flip))
        counterfactual = torch.arange(len(written)) ^ flipped_bits
        return written - written[counterfactual]

    def to_frame(self) -> pd.DataFrame:
        """A row for each coefficient: head, term, bit, value and log10_scale.

        A coefficient is `value` × 10^`log10_scale`. The scale is 0 within float64's range, and `bit` is 0 for b and d.

        >>> LNF.from_coefficients([[2, 2]], [-1], [[0, 0]], [1]).to_frame()["term"].tolist()
        ['A', 'A', 'b', 'C', 'C', 'd']
        """
        return coefficient_frame(self.signed_logs)

    def _wide(self) -> pd.DataFrame:
        return wide_frame(self.to_frame()) if self.heads else pd.DataFrame()

    def __repr__(self) -> str:
        return f"LNF with c = {float(self.c):.4g} and {self.heads} heads\n{table_text(self._wide())}"

    def _repr_html_(self) -> str:
        table = self._wide()
        described = [simplest(*terms) for terms in zip(self.log_s[:_SHOWN].numpy(), self.v.numpy(), strict=False)]
        rows = [(head, each.text(), f"{each.explained:.0%}") for head, each in enumerate(described)]
        words = pd.DataFrame(rows, columns=["head", "adds about", "variance explained"])
        return table_html(words) + formula_html(float(self.c), table, self.bits, _SHOWN) + table_html(table)


def _check_coefficients(A: Tensor, b: Tensor, C: Tensor, d: Tensor, c: Tensor) -> None:
    slopes_agree = A.ndim == 2 and C.shape == A.shape
    constants_agree = b.shape == d.shape == A.shape[:1] and c.numel() == 1
    if not (slopes_agree and constants_agree):
        shapes = ", ".join(str(list(part.shape)) for part in (A, b, C, d, c))
        raise LensError(f"A, b, C, d, c need the shapes [head, bit], [head], [head, bit], [head], [], not {shapes}")
    check_range("the count of bits", A.shape[1], 1, limits.BITS)
    if not all(part.isfinite().all() for part in (A, b, C, d, c)):
        raise LensError(f"the coefficients must be finite. {_EXACT_WAY}")
    if reasons := construct.inadmissible(A, C, d):
        raise LensError(f"no attention head has these coefficients: {'; '.join(reasons)}. {_EXACT_WAY}")


def _check_rounding(given: list[np.ndarray], tolerance: float) -> None:
    """`given` is A, b, C, d and c in the types that they came in."""
    moved = score_uncertainty(*given)
    if moved > tolerance:
        is_narrow = any(part.dtype in (np.float16, np.float32) for part in given)
        advice = "; give them in float64" if is_narrow else ""
        raise LensError(
            f"the rounding of these coefficients could move a score by {moved:.2g}, which is more than "
            f"{tolerance:g}{advice}. {_EXACT_WAY}"
        )


def _ones_add_alike(terms: Float[Tensor, "head token"]) -> Bool[Tensor, " head"]:
    """Whether a 1 exceeds a 0 by the same amount at every position, to within rounding."""
    zeros, ones = terms[:, :-1].chunk(2, dim=1)
    gaps = ones - zeros
    rounding = 1e-9 * (1 + terms.abs().amax(1))
    return gaps.amax(1) - gaps.amin(1) <= rounding
