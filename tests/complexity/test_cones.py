"""The proof that two heads are too few."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lnf_lens as ll
from lnf_lens.boolean.complexity import verify
from lnf_lens.boolean.complexity.cones import ConeSearch
from lnf_lens.boolean.functions.cube import cube
from support.marks import replicated

EXAMPLES = Path(__file__).parents[2] / "examples" / "certificates"


def whole_search(function):
    search = ConeSearch(function, program_seconds=60)
    search.run(until=np.inf)
    assert search.finished
    return search.proof


def of_two_heads(seed, bits, even):
    """Random admissible heads, cut at their median. With `even`, the second is the first's mirror image."""
    random, spins = np.random.default_rng(seed), 2 * cube(bits) - 1

    def head():
        slopes = random.choice([-1, 1]) * random.dirichlet(np.ones(bits)) * random.uniform(0.5, 0.99)
        return (random.normal() + spins @ random.normal(size=bits)) / (1 + spins @ slopes)

    first = head()
    score = first + (first[::-1] if even else head())
    return ll.BooleanFunction(score > np.median(score))


@given(st.integers(0, 10**6), st.sampled_from([(6, True), (7, True), (8, False)]))
def test_no_function_of_two_heads_gets_a_proof(seed, shape):
    assert whole_search(of_two_heads(seed, *shape)) is None


def test_one_negated_input_takes_the_proof_away():
    assert whole_search(ll.BooleanFunction.parse("f7"))["rank"] == 3
    assert whole_search(ll.BooleanFunction.parse("f7 with ~x1")) is None


def test_a_function_that_is_not_even_gets_a_proof_of_rank_four():
    spins = 2 * cube(9).astype(int) - 1
    table = (spins[:, 5:] * (2 * spins[:, :4] - spins[:, 4:5])).sum(1) >= 0
    table[0] ^= True
    function = ll.BooleanFunction(table)
    search = ConeSearch(function, program_seconds=60)
    search.run(until=np.inf)
    assert search.proof["rank"] == 4
    verify._check_cones(function.truth_table, 9, search.proof)
    with pytest.raises(ll.LensError, match="is wrong"):
        verify._check_cones(function.with_negated("x1").truth_table, 9, search.proof)


@pytest.mark.parametrize(
    ("name", "seed"), [("f7", 0), ("f7", 1), *(replicated(name, seed) for name in ("f8", "f10") for seed in range(3))]
)
def test_three_heads_are_proved_however_the_inputs_are_permuted(name, seed):
    function = ll.BooleanFunction.parse(name)
    order = np.random.default_rng(seed).permutation(function.bits)
    result = ll.head_complexity(function.table.reshape([2] * function.bits).transpose(order).ravel())
    assert (result.lower, result.upper) == (3, 3)


def trees(tree):
    yield tree
    for half in tree.get("halves", []):
        yield from trees(half)


def first_with(key, fields):
    return next(tree for root in fields["cones"]["orthants"].values() for tree in trees(root) if key in tree)


def change_a_weight(fields):
    weights = first_with("t", fields)["weights"][0]
    weights[next(iter(weights))] += 1


def negate_t(fields):
    cone = first_with("t", fields)
    cone["t"] = [-t for t in cone["t"]]


def make_it_uneven(fields):
    """At an input that no weight is on, so that every identity still holds."""
    unweighed = next(index for index in range(128) if f'"{index:07b}"' not in json.dumps(fields))
    table = fields["truth_table"]
    fields["truth_table"] = table[:unweighed] + "10"[int(table[unweighed])] + table[unweighed + 1 :]


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda fields: fields["cones"]["orthants"].popitem(), "orthants has no"),
        (lambda fields: first_with("halves", fields)["halves"].pop(), "needs both halves"),
        (lambda fields: first_with("halves", fields)["halves"].reverse(), "is wrong"),
        (lambda fields: first_with("t", fields)["weights"].pop(), "each of its generators"),
        (lambda fields: first_with("t", fields).update(t=[0] * 4, weights=[{}] * 3), "weights on some inputs"),
        (change_a_weight, "is wrong"),
        (negate_t, "must not be negative"),
        (make_it_uneven, "needs an even function"),
        (lambda fields: fields["cones"].update(rank=4), "as many bits as the rank"),
        (lambda fields: fields["cones"].update(X=[1, 1, 2, 3]), "must split the bits"),
        (lambda fields: fields.update(cones=None), "monomial"),
        (lambda fields: fields.update(format_version=1), "from format_version 2 on"),
    ],
)
def test_tampering_is_named(tamper, message):
    fields = json.loads((EXAMPLES / "f7.json").read_text())
    assert verify.verify(fields) == (3, 3)
    tamper(fields)
    with pytest.raises(ll.LensError, match=message):
        verify.verify(fields)


def test_the_named_functions_are_their_definitions():
    f6 = [0x96696BD669B69669 >> sum(bit << i for i, bit in enumerate(x)) & 1 for x in product((0, 1), repeat=6)]
    f7 = [sum(z[4 + j] * (2 * z[j] - z[3]) for j in range(3)) > 0 for z in product((-1, 1), repeat=7)]
    assert ll.BooleanFunction.parse("f6") == ll.BooleanFunction(f6) == ll.BooleanFunction.parse("0x96696BD6_69B69669")
    assert ll.BooleanFunction.parse("F7") == ll.BooleanFunction(f7)
    assert ll.BooleanFunction.parse("f7 with ~x1") == ll.BooleanFunction(f7[64:] + f7[:64])
    assert ll.BooleanFunction.parse("0x2") == ll.BooleanFunction.parse("x1 & ~x2")


@pytest.mark.parametrize(
    ("spec", "message"),
    [("0x123", "leading zeros"), ("f7 with ~x8", "x8"), ("f7 with x1", "to negate"), ("f7 with ~x1 ~x1", "once")],
)
def test_bad_masks_and_negations_are_refused(spec, message):
    with pytest.raises(ll.LensError, match=message):
        ll.BooleanFunction.parse(spec)
