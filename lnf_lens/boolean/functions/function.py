"""A Boolean function, held as its truth table."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int8

from lnf_lens import limits
from lnf_lens.boolean.functions import families
from lnf_lens.boolean.functions.cube import cube, input_label
from lnf_lens.boolean.functions.expression import expression_table
from lnf_lens.errors import LensError, check_choice, check_range

if TYPE_CHECKING:
    import pandas as pd

type Table = Sequence[int | float | np.bool_ | np.number] | np.ndarray
_FAMILY = re.compile(r"([a-z][a-z_\- ]*)((?:\s*[:,]\s*[0-9]{1,18})+)")
_MASK = re.compile(r"0x([0-9a-f][0-9a-f_ ]*)")
_NEGATED = re.compile(r"(.*\S)\swith\s+((?:[~!]x[0-9]+[\s,]*)+)", re.IGNORECASE | re.DOTALL)
_FILE = re.compile(r".*\.(csv|tsv|txt|json|jsonl|ndjson|xlsx|xls|ods)", re.IGNORECASE)


class BooleanFunction:
    """A Boolean function of up to 20 bits, held as its truth table. `parse` makes one from text, a file or a callable.

    `table` lists the outputs in lexicographic order of the inputs, with x1 most significant.

    >>> BooleanFunction([0, 1, 1, 0], "xor")
    BooleanFunction('xor', bits=2)
    """

    def __init__(self, table: Table, name: str | None = None) -> None:
        values = np.asarray(table)
        if values.ndim != 1 or not np.isin(values, (0, 1)).all():
            raise LensError("a truth table is a flat sequence of 0s and 1s")
        self.bits = len(values).bit_length() - 1
        if len(values) < 2 or len(values) != 2**self.bits:
            raise LensError(f"a truth table's length must be a power of two (2, 4, 8, …), not {len(values):,}")
        check_range("the count of bits", self.bits, 1, limits.BITS)
        self.table: Bool[np.ndarray, " input"] = values.astype(bool)
        self.table.flags.writeable = False
        name = name or self.truth_table
        self.name = name if len(name) <= 64 else f"{name[:48]}… ({self.bits} bits)"

    @classmethod
    def parse(cls, spec: "FunctionLike", bits: int | None = None) -> "BooleanFunction":
        """The function of an expression, a truth table, a family such as "parity:4", a mask, a file or a callable.

        Bit k of a hexadecimal mask is the output where Σ x_i 2^(i − 1) = k. Text that ends as "f7 with ~x1, ~x3" does
        has those inputs negated. `bits` adds unused inputs to an expression, or gives the input count of a callable.

        >>> BooleanFunction.parse("x1 & ~x2").truth_table
        '0010'
        >>> BooleanFunction.parse("parity:2") == BooleanFunction.parse("0110")
        True
        """
        if bits is not None:
            check_range("bits", bits, 1, limits.BITS)
        function = cls._parse(spec, bits)
        if bits not in (None, function.bits):
            raise LensError(f"{function.name} has {function.bits} bits, not {bits}")
        return function

    @classmethod
    def _parse(cls, spec: "FunctionLike", bits: int | None) -> "BooleanFunction":
        if isinstance(spec, BooleanFunction):
            return spec
        if callable(spec):
            return cls.from_callable(spec, bits)
        if isinstance(spec, Path) or (isinstance(spec, str) and _FILE.fullmatch(spec)):
            return cls.from_file(spec)
        if not isinstance(spec, str):
            return cls(spec)
        text = spec.strip()
        if match := _NEGATED.fullmatch(text):
            return cls._parse(match[1].strip(), bits).with_negated(*re.findall("x[0-9]+", match[2].lower()))
        if re.search(r"\swith\s", text, re.IGNORECASE) and not _FILE.fullmatch(text):
            raise LensError("to negate inputs, list them as in: f7 with ~x1, ~x2")
        is_alias = text.lower() in families.ALIASES
        lowered = families.ALIASES.get(text.lower(), text.lower())
        if re.fullmatch(r"[01][01\s,_]*", lowered):
            digits = re.sub(r"[^01]", "", lowered)
            return cls(np.frombuffer(digits.encode(), np.uint8) - ord("0"), text if is_alias else None)
        if match := _MASK.fullmatch(lowered):
            return cls(families.mask_table(re.sub("[_ ]", "", match[1]), None if is_alias else bits), text)
        if match := _FAMILY.fullmatch(lowered):
            numbers = [int(number) for number in re.findall("[0-9]+", match[2])]
            family = re.sub(r"[\- ]", "_", match[1].strip())
            return cls(families.family_table(family, numbers), text)
        if lowered in families.NAMES:
            raise LensError(f"give the family its count of bits, as in {lowered}:4")
        return cls(expression_table(text, bits), text)

    @classmethod
    def from_callable(cls, function: Callable[..., Any], bits: int | None = None) -> "BooleanFunction":
        """The function of a callable with one argument a bit, or, given `bits`, of one that takes their tuple.

        With `bits=1`, both `lambda a: not a` and `lambda x: x[0]` mean what they say.

        >>> BooleanFunction.from_callable(lambda a, b: a or b).truth_table
        '0111'
        >>> BooleanFunction.from_callable(lambda x: sum(x) == 1, bits=3).truth_table
        '01101000'
        """
        parameters = list(inspect.signature(function).parameters.values())
        variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        required = sum(parameter.default is parameter.empty for parameter in parameters)
        if bits is None and variadic:
            raise LensError("give bits= for a callable that takes any number of arguments")
        takes_tuple = bits is not None and required == 1 and not variadic
        bits = required if bits is None else bits
        check_range("the count of bits", bits, 1, limits.BITS)
        if takes_tuple and bits == 1 and _outputs_on_one_bit(function) == {0, 1}:
            takes_tuple = False
        outputs = []
        for index, x in enumerate(map(tuple, cube(bits).tolist())):
            output = function(x) if takes_tuple else function(*x)
            if output not in (0, 1):
                hint = "; write `not x` in place of `~x`" if output in (-1, -2) else ""
                raise LensError(f"the callable gave {output!r} on {input_label(index, bits)}, not 0 or 1{hint}")
            outputs.append(output)
        # `not a` and `a == 1` accept a tuple too, and then give the same output on every input.
        seen = {int(output) for output in outputs}
        if takes_tuple and len(seen) == 1 and _outputs_on_one_bit(function) - seen:
            raise LensError(
                f"with bits={bits}, the callable's one argument is the tuple of all bits, but it is used as one "
                "bit; write x[0] for the first bit, or take one argument a bit and leave out bits="
            )
        name = getattr(function, "__name__", "<lambda>")
        return cls(outputs, None if name == "<lambda>" else name)

    @classmethod
    def from_file(cls, path: str | Path) -> "BooleanFunction":
        """The function in a table with the columns x1 … xn and `output`. Its rows may come in any order.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     BooleanFunction.parse("x1 ^ x2").to_frame().to_csv(f"{folder}/xor.csv", index=False)
        ...     BooleanFunction.from_file(f"{folder}/xor.csv").truth_table
        '0110'
        """
        from lnf_lens.boolean.functions.truth_file import read_truth_table

        return cls(read_truth_table(path), Path(path).name)

    def with_negated(self, *inputs: str) -> "BooleanFunction":
        """The function that first negates these inputs. That keeps the threshold degree, but can change H*.

        >>> BooleanFunction.parse("x1 & x2").with_negated("x2").truth_table
        '0010'
        """
        names = [f"x{bit + 1}" for bit in range(self.bits)]
        for name in inputs:
            check_choice("input", name, names)
        if len(set(inputs)) < len(inputs):
            raise LensError("name each input to negate once")
        if not inputs:
            return self
        table = np.flip(self.table.reshape([2] * self.bits), tuple(map(names.index, inputs)))
        return BooleanFunction(table.ravel(), f"{self.name} with {', '.join(f'~{name}' for name in inputs)}")

    @property
    def truth_table(self) -> str:
        """The outputs as text, such as "0110"."""
        return (self.table.view(np.uint8) + ord("0")).tobytes().decode()

    @property
    def inputs(self) -> Int8[np.ndarray, "input bit"]:
        """Every input, in the order of the truth table."""
        return cube(self.bits)

    @property
    def signs(self) -> Float[np.ndarray, " input"]:
        """+1 where the function is 1, and −1 elsewhere."""
        return 2.0 * self.table - 1

    def to_frame(self) -> "pd.DataFrame":
        """The truth table, as a row an input.

        >>> BooleanFunction.parse("~x1").to_frame()
           x1  output
        0   0       1
        1   1       0
        """
        import pandas as pd

        frame = pd.DataFrame(self.inputs, columns=[f"x{bit + 1}" for bit in range(self.bits)])
        return frame.assign(output=self.table.astype(int))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BooleanFunction) and np.array_equal(self.table, other.table)

    def __hash__(self) -> int:
        return hash(self.table.tobytes())

    def __repr__(self) -> str:
        return f"BooleanFunction({self.name!r}, bits={self.bits})"

    def _repr_html_(self) -> str:
        from lnf_lens.report.display import captioned

        return captioned(self.name, self.to_frame())


def _outputs_on_one_bit(function: Callable[..., Any]) -> set[int]:
    """What the callable gives on a bare 0 and a bare 1, or nothing if it needs a tuple."""
    try:
        outputs = [function(0), function(1)]
        return {int(output) for output in outputs} if all(output in (0, 1) for output in outputs) else set()
    except Exception:  # A callable written for a tuple may fail on a number in any way.
        return set()


FunctionLike = BooleanFunction | str | Path | Table | Callable[..., Any]
