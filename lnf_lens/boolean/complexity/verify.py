"""Checks a certificate with Python integers alone. It shares no code with the search.

Upper bound: `upper` admissible heads whose score c + Σ (A·x + b)/(C·x + d) is positive just where f is 1.

Lower bound: weights on some inputs, positive where f is 1 and negative where it is 0, whose sum against every
monomial of degree below `lower` is zero. Multiplying the score of H heads by their denominators gives a polynomial of
degree at most H with f's signs, and its sum against the weights is positive. So H is at least `lower`.
"""

from typing import Any

from lnf_lens.errors import LensError
from lnf_lens.limits import CERTIFY_BITS, VERIFY_WORK

FORMAT_VERSION = 1


def verify(certificate: Any) -> tuple[int, int]:
    """The proved (lower, upper) bounds. Raises `LensError`, naming the condition or the input that fails."""
    _fields(certificate, "the certificate", "format_version", "truth_table", "lower", "upper", "c", "heads", "witness")
    _require(certificate["format_version"] == FORMAT_VERSION, f"only format_version {FORMAT_VERSION} is known")
    table, lower, upper = certificate["truth_table"], certificate["lower"], certificate["upper"]
    _require(isinstance(table, str) and set(table) <= {"0", "1"}, "truth_table must be a string of 0s and 1s")
    bits = len(table).bit_length() - 1
    _require(1 <= bits <= CERTIFY_BITS and len(table) == 2**bits, f"truth_table needs 2^n entries, n ≤ {CERTIFY_BITS}")
    _integers([lower, upper, certificate["c"]], 3, "lower, upper and c")
    _require(0 <= lower <= upper, "the bounds must satisfy 0 ≤ lower ≤ upper")
    heads = certificate["heads"]
    _require(isinstance(heads, list) and len(heads) == upper, f"heads must list {upper} heads, as upper says")
    for number, head in enumerate(heads):
        _check_admissible(head, bits, f"head {number}")
    _check_witness(table, bits, lower, certificate["witness"])
    _check_signs(table, bits, certificate["c"], _merged(heads))
    return lower, upper


def _check_admissible(head: Any, bits: int, name: str) -> None:
    _fields(head, name, "A", "b", "C", "d")
    A, C = _integers(head["A"], bits, f"{name}: A"), _integers(head["C"], bits, f"{name}: C")
    _integers([head["b"], head["d"]], 2, f"{name}: b and d")
    _require(_one_sign(C), f"{name}: C must be all positive, all negative or all zero")
    _require(any(C) or _one_sign(A), f"{name}: with C = 0, A must be all positive, all negative or all zero")
    _require(head["d"] + min(sum(C), 0) > 0, f"{name}: the denominator must be positive on every input")


def _merged(heads: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same sum, with one fraction for each denominator and none that is zero."""
    numerators: dict[tuple[int, ...], list[list[int]]] = {}
    for head in heads:
        numerators.setdefault((*head["C"], head["d"]), []).append([*head["A"], head["b"]])
    fractions = []
    for (*C, d), rows in numerators.items():
        *A, b = map(sum, zip(*rows, strict=True))
        if any(A) or b:
            fractions.append({"A": A, "b": b, "C": C, "d": d})
    return fractions


def _check_signs(table: str, bits: int, c: int, heads: list[dict[str, Any]]) -> None:
    # Rounding each fraction down puts 2^64 × the score between `floor` and `floor + len(heads)`.
    floors = [c << 64] * len(table)
    for head in heads:
        above = _on_every_input([a << 64 for a in head["A"]], head["b"] << 64)
        below = _on_every_input(head["C"], head["d"])
        floors = [floor + top // bottom for floor, top, bottom in zip(floors, above, below, strict=True)]
    close = []
    for index, floor in enumerate(floors):
        x = format(index, f"0{bits}b")
        if -len(heads) < floor <= 0:
            close.append(x)
        else:
            _check_output(table, x, floor > 0)
    _check_work(len(close), heads)
    for x in close:
        _check_output(table, x, _exact_numerator(x, c, heads) > 0)


def _check_output(table: str, x: str, positive: bool) -> None:
    _require(positive == (table[int(x, 2)] == "1"), f"the heads give the wrong output on input {x}")


def _check_work(close_inputs: int, heads: list[dict[str, Any]]) -> None:
    # Adding fractions exactly takes time quadratic in their total length.
    length = sum(64 + max(map(int.bit_length, [*head["A"], head["b"], *head["C"], head["d"]])) for head in heads)
    if close_inputs * length**2 > VERIFY_WORK:
        raise LensError(
            f"the certificate is past the limit on exact work: the score is too close to zero to round on "
            f"{close_inputs:,} inputs. Remove heads that cancel, or multiply c and every A and b to widen the margin"
        )


def _on_every_input(slopes: list[int], constant: int) -> list[int]:
    values = [constant]
    for slope in reversed(slopes):
        values += [value + slope for value in values]
    return values


def _exact_numerator(x: str, c: int, heads: list[dict[str, Any]]) -> int:
    numerator, denominator = c, 1
    for head in heads:
        top = head["b"] + sum(a for a, bit in zip(head["A"], x, strict=True) if bit == "1")
        bottom = head["d"] + sum(a for a, bit in zip(head["C"], x, strict=True) if bit == "1")
        numerator, denominator = numerator * bottom + top * denominator, denominator * bottom
    return numerator


def _check_witness(table: str, bits: int, lower: int, witness: Any) -> None:
    _require(isinstance(witness, dict), "witness must map inputs to weights")
    _require(bool(witness) or lower == 0, "a lower bound above 0 needs a witness")
    sums = [0] * len(table)
    for x, weight in witness.items():
        _require(isinstance(x, str) and len(x) == bits and set(x) <= {"0", "1"}, f"witness: {x!r} is not an input")
        _integers([weight], 1, f"witness: the weight of input {x}")
        _require(weight > 0 if table[int(x, 2)] == "1" else weight < 0, f"witness: wrong sign on input {x}")
        sums[int(x, 2)] = weight
    # Afterwards sums[m] is the total weight of the inputs on which the monomial with m's bits is 1.
    for bit in (1 << place for place in range(bits)):
        sums = [total if m & bit else total + sums[m | bit] for m, total in enumerate(sums)]
    for m, total in enumerate(sums):
        if total and m.bit_count() < lower:
            monomial = "·".join(f"x{k + 1}" for k in range(bits) if m >> (bits - 1 - k) & 1) or "1"
            _require(False, f"witness: the sum against the monomial {monomial} is not zero")


def _one_sign(numbers: list[int]) -> bool:
    return len({(number > 0) - (number < 0) for number in numbers}) == 1


def _fields(value: Any, name: str, *keys: str) -> None:
    _require(isinstance(value, dict), f"{name} must be a JSON object")
    for key in keys:
        _require(key in value, f"{name} has no {key!r}")


def _integers(values: Any, count: int, name: str) -> list[int]:
    whole = isinstance(values, list) and len(values) == count and all(type(value) is int for value in values)
    _require(whole, f"{name} must be {count} integer(s)")
    return values


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise LensError(f"invalid certificate: {problem}")
