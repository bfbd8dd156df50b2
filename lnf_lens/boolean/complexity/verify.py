"""Checks a certificate with Python integers alone. It shares no code with the search.

Upper bound: `upper` admissible heads whose score c + Σ (A·x + b)/(C·x + d) is positive just where f is 1.

Lower bound: weights on some inputs, positive where f is 1 and negative where it is 0, whose sum against every
monomial of degree below `lower` is zero. Multiplying the score of H heads by their denominators gives a polynomial of
degree at most H with f's signs, and its sum against the weights is positive. So H is at least `lower`.

A lower bound of 3 can instead come from `cones`, and the weights then prove only 2. Write the inputs as spins
z = 2x − 1, and split the bits into X and Y. Two heads give a quadratic with f's signs. Let K hold its coefficients of
z_i z_k, for i in X and k in Y. K's rank is at most 4, and at that rank some Kg is negative throughout. Where
f(−z) = f(z), the same holds with 3 for a quadratic that has no linear terms. The proof covers ℝ^Y with cones. Each has
a vector t, and for each of its generators g some positive weights, whose signed sum against any such quadratic is
tᵀKg. So tᵀKg > 0 on the whole cone, and K's rank is |Y|. That is too much where |Y| is one more than the most, and
also where it is the most and every t ≥ 0.
"""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

from lnf_lens.errors import LensError
from lnf_lens.limits import CERTIFY_BITS, VERIFY_WORK

FORMAT_VERSION = 2


def verify(certificate: Any) -> tuple[int, int]:
    """The proved (lower, upper) bounds. Raises `LensError`, naming the condition or the input that fails."""
    _fields(certificate, "the certificate", "format_version", "truth_table", "lower", "upper", "c", "heads", "witness")
    version = certificate["format_version"]
    _require(version in (1, FORMAT_VERSION), f"only format_version 1 and {FORMAT_VERSION} are known")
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
    if certificate.get("cones") is None:
        _check_witness(table, bits, lower, certificate["witness"])
    else:
        _require(version > 1 and lower == 3, "cones prove a lower bound of 3, from format_version 2 on")
        _check_witness(table, bits, 2, certificate["witness"])
        _check_cones(table, bits, certificate["cones"])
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
        if -len(heads) < floor <= 0:
            close.append(index)
        elif (floor > 0) != (table[index] == "1"):
            _refuse_output(index, bits)
    if close:
        _check_work(len(close), heads)
    for index in close:
        if (_exact_numerator(format(index, f"0{bits}b"), c, heads) > 0) != (table[index] == "1"):
            _refuse_output(index, bits)


def _refuse_output(index: int, bits: int) -> None:
    _require(False, f"the heads give the wrong output on input {index:0{bits}b}")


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
        _check_weight(x, weight, bits, "witness")
        _require(weight > 0 if table[int(x, 2)] == "1" else weight < 0, f"witness: wrong sign on input {x}")
        sums[int(x, 2)] = weight
    # Afterwards sums[m] is the total weight of the inputs on which the monomial with m's bits is 1.
    for bit in (1 << place for place in range(bits)):
        sums = [total if m & bit else total + sums[m | bit] for m, total in enumerate(sums)]
    for m, total in enumerate(sums):
        if total and m.bit_count() < lower:
            monomial = "·".join(f"x{k + 1}" for k in range(bits) if m >> (bits - 1 - k) & 1) or "1"
            _require(False, f"witness: the sum against the monomial {monomial} is not zero")


def _check_cones(table: str, bits: int, proof: Any) -> None:
    _fields(proof, "cones", "rank", "X", "Y", "orthants")
    rank, X, Y = proof["rank"], proof["X"], proof["Y"]
    _require(rank in (3, 4), "cones: rank must be 3 or 4")
    _require(rank == 4 or table == table[::-1], "cones: rank 3 needs an even function, with f(−z) = f(z)")
    _require(isinstance(X, list) and isinstance(Y, list), "cones: X and Y must be lists")
    numbers = _integers(X + Y, bits, "cones: X and Y together")
    _require(sorted(numbers) == list(range(1, bits + 1)), f"cones: X and Y must split the bits 1 to {bits}")
    _require(len(Y) in (rank, rank + 1), "cones: Y must have as many bits as the rank, or one more")

    # X comes first in `numbers`, so a pair across the split is always (i, k).
    sets = [S for size in ((0, 2) if rank == 3 else (0, 1, 2)) for S in combinations(numbers, size)]
    for signs in map("".join, product("+-", repeat=len(Y))):
        # To show only that Kg is never 0, one of g and −g is enough.
        if len(Y) > rank and signs[0] == "-":
            continue
        _fields(proof["orthants"], "cones: orthants", signs)
        name = f"a cone in orthant {signs}"
        for generators, cone in _leaves(proof["orthants"][signs], signs, name):
            t = _integers(cone["t"], len(X), f"{name}: t")
            _require(len(Y) > rank or all(t_i >= 0 for t_i in t), f"{name}: t must not be negative")
            _require(isinstance(cone["weights"], list), f"{name}: weights must be a list")
            _require(len(cone["weights"]) == len(Y), f"{name} needs weights for each of its generators")
            for g, weights in zip(generators, cone["weights"], strict=True):
                totals = dict.fromkeys(sets, 0)
                for (i, t_i), (k, g_k) in product(zip(X, t, strict=True), zip(Y, g, strict=True)):
                    totals[i, k] = t_i * g_k
                _check_identities(table, bits, weights, totals, name)


def _leaves(tree: Any, signs: str, name: str) -> Iterator[tuple[list[list[int]], dict[str, Any]]]:
    """Each cone that the tree cuts an orthant into, with its generators."""
    axes = [[int(sign + "1") * (k == axis) for k in range(len(signs))] for axis, sign in enumerate(signs)]
    waiting = [(axes, tree)]
    while waiting:
        generators, cone = waiting.pop()
        _fields(cone, name)
        if "edge" not in cone:
            _fields(cone, name, "t", "weights")
            yield generators, cone
            continue
        first, second = _integers(cone["edge"], 2, f"{name}: edge")
        _require(0 <= first < second < len(signs), f"{name}: edge must name two of its generators, in order")
        halves = cone.get("halves")
        _require(isinstance(halves, list) and len(halves) == 2, f"{name} is halved, and needs both halves")
        # In each half, the sum of the edge's two ends replaces one of them.
        middle = [a + b for a, b in zip(generators[first], generators[second], strict=True)]
        for end, half in zip((first, second), halves, strict=True):
            waiting.append(([middle if place == end else g for place, g in enumerate(generators)], half))


def _check_identities(table: str, bits: int, weights: Any, totals: dict[tuple[int, ...], int], name: str) -> None:
    """For each set S of bits, Σ weight × f's sign × the spins in S must be its total."""
    _require(isinstance(weights, dict) and bool(weights), f"{name}: each generator needs weights on some inputs")
    signed = {}
    for x, weight in weights.items():
        _check_weight(x, weight, bits, name)
        _require(weight > 0, f"{name}: the weight of input {x} must be positive")
        signed[x] = weight if table[int(x, 2)] == "1" else -weight
    for S, total in totals.items():
        found = sum(weight * (-1) ** sum(x[bit - 1] == "0" for bit in S) for x, weight in signed.items())
        _require(found == total, f"{name}: the sum against the spins {list(S)} is wrong")


def _check_weight(x: Any, weight: Any, bits: int, name: str) -> None:
    _require(isinstance(x, str) and len(x) == bits and set(x) <= {"0", "1"}, f"{name}: {x!r} is not an input")
    _require(type(weight) is int, f"{name}: the weight of input {x} must be an integer")


def _one_sign(numbers: list[int]) -> bool:
    return len({(number > 0) - (number < 0) for number in numbers}) == 1


def _fields(value: Any, name: str, *keys: str) -> None:
    _require(isinstance(value, dict), f"{name} must be a JSON object")
    for key in keys:
        _require(key in value, f"{name} has no {key!r}")


def _integers(values: Any, count: int, name: str) -> list[int]:
    whole = isinstance(values, list) and len(values) == count and set(map(type, values)) <= {int}
    _require(whole, f"{name} must be integers, {count} in all")
    return values


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise LensError(f"invalid certificate: {problem}")
