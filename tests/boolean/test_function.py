from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lnf_lens as ll

parse = ll.BooleanFunction.parse

SPELLINGS = {"and": ["&", " AND ", "&&"], "or": ["|", " or "], "xor": ["^", " XOR "]}
MEANINGS = {"and": min, "or": max, "xor": lambda a, b: a ^ b}


@st.composite
def expressions(draw, depth=3):
    """Text, and what it means."""
    if depth == 0 or draw(st.booleans()):
        bit, negation = draw(st.integers(0, 3)), draw(st.sampled_from(["", "~", "not ", "!"]))
        return f"{negation}x{bit + 1}", lambda x: x[bit] ^ bool(negation)
    name = draw(st.sampled_from(list(MEANINGS)))
    (left, f), (right, g) = draw(expressions(depth - 1)), draw(expressions(depth - 1))
    return f"({left}{draw(st.sampled_from(SPELLINGS[name]))}{right})", lambda x: MEANINGS[name](f(x), g(x))


@given(expressions())
def test_expressions_mean_what_they_say(case):
    text, meaning = case
    assert parse(text, bits=4).table.tolist() == [bool(meaning(x)) for x in product((0, 1), repeat=4)]


@pytest.mark.parametrize(
    ("spec", "meaning"),
    [
        ("0010", lambda a, b: a and not b),
        ("x1 | x2 ^ x3 & not x1", lambda a, b, c: a | (b ^ (c & (1 - a)))),
        ("x1 nand x2", lambda a, b: not (a and b)),
        ("Parity:3", lambda a, b, c: (a + b + c) % 2),
        ("and:2", lambda a, b: a and b),
        ("or:2", lambda a, b: a or b),
        ("majority:4", lambda a, b, c, d: a + b + c + d > 2),
        ("threshold:3:1", lambda a, b, c: a + b + c >= 1),
        ("exact:3:2", lambda a, b, c: a + b + c == 2),
        ("equality:4", lambda a, b, c, d: (a, b) == (c, d)),
        ("inner-product:4", lambda a, b, c, d: (a * c + b * d) % 2),
        ("intersection:4", lambda a, b, c, d: (a and c) or (b and d)),
        ("multiplexer:6", lambda a, b, c, d, e, f: [c, d, e, f][2 * a + b]),
    ],
)
def test_tables_and_families(spec, meaning):
    assert parse(spec) == parse(meaning)


def test_the_two_published_examples():
    def f10(bits):
        x, y = 1 - 2 * np.array(bits[:5]), 1 - 2 * np.array(bits[5:])
        return x.sum() * y.sum() - 3 * x @ y > 0

    assert parse("f10") == parse(f10, bits=10)
    assert parse("f8") == parse(lambda x: sum(a != b for a, b in zip(x[:4], x[4:], strict=True)) >= 2, bits=8)


def test_random_functions_are_seeded_and_twenty_bits_work():
    assert parse("random:6:1") == parse("random:6:1") != parse("random:6:2")
    assert parse(" ^ ".join(f"x{k}" for k in range(1, 21))) == parse("parity:20")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("011", "power of two"),
        ("x1 &", "ends where a variable"),
        ("(x1", r"a \) should follow"),
        ("x1 x2", "character 4"),
        ("x0 & x1", "variable x0"),
        ("x21", "from 1 to 20"),
        ("parity:21", "from 1 to 20"),
        ("parity", "count of bits"),
        ("prity:3", "unknown family"),
        ("threshold:3", "threshold:BITS:K"),
        ("equality:3", "must be even"),
        ("__import__('os')", "expected a variable"),
        ("(" * 1001 + "x1" + ")" * 1001, "nests deeper"),
        (lambda a: ~a, "write `not x`"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "callable",
)
def test_bad_functions(spec, message):
    with pytest.raises(ll.LensError, match=message):
        parse(spec)


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (lambda a: not a, "10"),
        (lambda a: a == 1, "01"),
        (lambda a: 1 - a, "10"),
        (lambda x: x[0], "01"),
        (lambda x: x == (0,), "10"),
        (lambda x: sum(x) > 1, "00"),
        (lambda x: 1, "11"),
    ],
)
def test_one_argument_is_a_bit_or_a_tuple_as_the_callable_uses_it(function, table):
    assert parse(function, bits=1).truth_table == table


@pytest.mark.parametrize(
    ("function", "bits"), [(lambda a: not a, 2), (lambda a: a == 1, 3), (lambda a: a in (0, 1), 1)]
)
def test_a_tuple_used_as_a_bit_is_refused(function, bits):
    with pytest.raises(ll.LensError, match="used as one bit"):
        parse(function, bits=bits)
