"""What a report says was run."""

from dataclasses import dataclass, field
from typing import Any

from lnf_lens.report.display import TokenRow, in_ranges


@dataclass(frozen=True)
class WhatWasRun:
    """`facts` go by their labels, such as "Model". `command` repeats the run, and `prompt` is one that was given."""

    facts: dict[str, str] = field(default_factory=dict)
    command: str = ""
    prompt: TokenRow | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "WhatWasRun":
        """The reverse of `dataclasses.asdict`."""
        prompt = fields.get("prompt")
        return cls(fields.get("facts", {}), fields.get("command", ""), TokenRow(**prompt) if prompt else None)


def python_call(function: str, /, *given: str, **options: Any) -> str:
    """A call of `ll.function`. The first arguments are code already, and options that are None are left out."""
    named = [f"{name}={_code(value)}" for name, value in options.items() if value is not None]
    return f"ll.{function}({', '.join([*given, *named])})"


def _code(value: Any) -> str:
    is_long_count = isinstance(value, list) and len(value) > 4 and value == list(range(len(value)))
    return f"range({len(value)})" if is_long_count else repr(value)


def layers_fact(layers: list[int], count: int) -> str:
    return f"all {count}" if len(layers) == count else f"{in_ranges(layers)}, of 0 to {count - 1}"
