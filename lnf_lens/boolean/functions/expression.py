"""Truth tables from expressions such as `x1 ^ (x2 and not x3)`. The text is parsed, never run."""

import operator
import re
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import cube
from lnf_lens.errors import LensError, check_range

_TOKEN = re.compile(r"\w+|&&|\|\||\S")
_VARIABLE = re.compile(r"x_?([0-9]{1,9})")
_NOT = ("~", "!", "¬", "not")
_CONSTANTS = {"0": 0, "false": 0, "1": -1, "true": -1}
# Each operator's precedence and meaning. A whole truth table is one Python integer.
_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    **dict.fromkeys(("&", "&&", "∧", "and"), (3, operator.and_)),
    **dict.fromkeys(("^", "⊕", "xor"), (2, operator.xor)),
    **dict.fromkeys(("|", "||", "∨", "or"), (1, operator.or_)),
    "nand": (3, lambda left, right: ~(left & right)),
    "xnor": (2, lambda left, right: ~(left ^ right)),
    "nor": (1, lambda left, right: ~(left | right)),
}


def expression_table(text: str, bits: int | None = None) -> Bool[np.ndarray, " input"]:
    """`not` binds tightest, then `and`, `xor` and `or`. `bits` defaults to the highest variable named."""
    if len(text) > limits.EXPRESSION_CHARACTERS:
        raise LensError(f"the expression is longer than the limit of {limits.EXPRESSION_CHARACTERS:,} characters")
    program = _postfix(text)
    variables = {word: int(match[1]) for word in set(program) if (match := _VARIABLE.fullmatch(word))}
    for word, number in variables.items():
        check_range(f"the number of variable {word}", number, 1, limits.BITS if bits is None else bits)
    bits = bits or max(variables.values(), default=1)
    columns = np.packbits(cube(bits).T, axis=1, bitorder="little")
    values = _CONSTANTS | {word: int.from_bytes(columns[n - 1].tobytes(), "little") for word, n in variables.items()}
    stack: list[int] = []
    for word in program:
        if word in _NOT:
            stack[-1] = ~stack[-1]
        elif word in _BINARY:
            stack[-2:] = [_BINARY[word][1](*stack[-2:])]
        else:
            stack.append(values[word])
    packed = (stack[0] % (1 << 2**bits)).to_bytes(columns.shape[1], "little")
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=2**bits, bitorder="little").astype(bool)


def _postfix(text: str) -> list[str]:
    """The shunting-yard algorithm, which needs no recursion however long the expression is."""
    program: list[str] = []
    waiting: list[str] = []
    wants_operand, depth = True, 0
    for match in _TOKEN.finditer(text):
        word = match[0].lower()
        if wants_operand and (word in _NOT or word == "("):
            waiting.append(word)
            depth += word == "("
            if depth > limits.EXPRESSION_NESTING:
                raise LensError(f"the expression nests deeper than the limit of {limits.EXPRESSION_NESTING:,}")
        elif wants_operand and (word in _CONSTANTS or _VARIABLE.fullmatch(word)):
            program.append(word)
            wants_operand = False
        elif not wants_operand and (word in _BINARY or (word == ")" and depth)):
            precedence = _BINARY[word][0] if word in _BINARY else 0
            while waiting and waiting[-1] != "(" and (waiting[-1] in _NOT or _BINARY[waiting[-1]][0] >= precedence):
                program.append(waiting.pop())
            if word == ")":
                waiting.pop()
                depth -= 1
            else:
                waiting.append(word)
                wants_operand = True
        else:
            expected = "a variable such as x1" if wants_operand else "an operator such as &, | or ^"
            raise LensError(
                f"expected {expected} at character {match.start() + 1} of the expression, not {match[0][:40]!r}"
            )
    if wants_operand or depth:
        raise LensError(f"the expression ends where {'a variable' if wants_operand else 'a )'} should follow")
    return program + waiting[::-1]
