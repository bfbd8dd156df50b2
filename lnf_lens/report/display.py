"""How results show themselves in a notebook and in a terminal."""

import math
from dataclasses import dataclass
from html import escape

import pandas as pd


def head_name(head: tuple[int, int]) -> str:
    return f"L{head[0]}H{head[1]}"


def number(value: float) -> str:
    return f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    """As in "1 head" and "1,024 heads"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_ranges(numbers: list[int]) -> str:
    """As in "0, 3, 8 to 11"."""
    starts = [number for number in sorted(numbers) if number - 1 not in numbers]
    ends = [number for number in sorted(numbers) if number + 1 not in numbers]
    return ", ".join(
        str(start) if start == end else f"{start} to {end}" for start, end in zip(starts, ends, strict=True)
    )


def table_html(frame: pd.DataFrame, rows: int = 40) -> str:
    """Cells are escaped, and the classes keep MathJax from reading `$x$` as a formula."""
    classes = ["tex2jax_ignore", "mathjax_ignore"]
    return frame.to_html(index=False, max_rows=rows, float_format=number, na_rep="–", border=0, classes=classes)


def table_text(frame: pd.DataFrame, rows: int = 40) -> str:
    return frame.to_string(index=False, max_rows=rows, float_format=number, na_rep="-")


def captioned(caption: str, frame: pd.DataFrame) -> str:
    return f'<p class="tex2jax_ignore mathjax_ignore">{escape(caption)}</p>{table_html(frame)}'


class Shown:
    """A result that shows as a captioned table: by default, its `to_frame()`."""

    def to_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return (self.__doc__ or "").strip().splitlines()[0], self.to_frame()

    def __repr__(self) -> str:
        caption, frame = self._preview()
        return f"{caption}\n{table_text(frame)}"

    def _repr_html_(self) -> str:
        return captioned(*self._preview())


def visible(token: str) -> str:
    return token.replace("\n", "↵").replace("\t", "⇥")


@dataclass(frozen=True)
class TokenRow:
    """One example: its prompt's tokens, the positions that each belongs to, and its answers' and foils' tokens."""

    words: list[str]
    positions: list[list[str]]
    padding: int
    endings: dict[str, list[list[str]]]

    @property
    def labelled(self) -> list[tuple[str, list[str]]]:
        return list(zip(self.words, self.positions, strict=True))

    def html(self) -> str:
        scored = []
        for name, members in self.endings.items():
            tokens = members[0] if len(members) == 1 else [_members_text(members)]
            scored += [(token, [name]) for token in tokens]
        prompt, endings = ("".join(_box(*token) for token in part) for part in (self.labelled, scored))
        return f"{prompt} → {endings}"


def _box(token: str, names: list[str]) -> str:
    colour = "#ffd70066" if names else "#8882"
    label = f"<sub> {escape(', '.join(names))}</sub>" if names else ""
    style = f"background:{colour};margin:1px;white-space:pre-wrap;display:inline-block"
    return f'<span style="{style}">{escape(visible(token))}{label}</span>'


_MEMBERS_SHOWN = 8


def _members_text(members: list[list[str]]) -> str:
    """As in "[ Ann] [ the| nurse]"."""
    shown = [f"[{'|'.join(map(visible, tokens))}]" for tokens in members[:_MEMBERS_SHOWN]]
    if len(members) > _MEMBERS_SHOWN:
        shown.append(f"… ({len(members):,} in all)")
    return " ".join(shown)


class TokenView:
    """For each example, the tokens that the model is given and those that are scored."""

    def __init__(self, examples: dict[int, TokenRow]) -> None:
        self.rows = examples

    def to_frame(self) -> pd.DataFrame:
        """A row a prompt token. `index` is its position in its prompt, and `column` its place in `Prompts.tokens`."""
        rows = [
            (example, index, token, " ".join(names), row.padding + index)
            for example, row in self.rows.items()
            for index, (token, names) in enumerate(row.labelled)
        ]
        return pd.DataFrame(rows, columns=["example", "index", "token", "position", "column"])

    def __repr__(self) -> str:
        lines = []
        for example, row in self.rows.items():
            prompt = (visible(token) + (f"⟨{','.join(names)}⟩" if names else "") for token, names in row.labelled)
            endings = (f"  {name} {_members_text(members)}" for name, members in row.endings.items())
            lines.append(f"{example}: {'|'.join(prompt)}{''.join(endings)}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [f"<p>{example}: {row.html()}</p>" for example, row in self.rows.items()]
        return f'<div class="tex2jax_ignore mathjax_ignore" style="font-family:monospace">{"".join(rows)}</div>'


def with_interval(value: float, low: float, high: float, form: str = ".2f") -> str:
    """As in "0.89 [0.71, 1.05]"."""
    if math.isnan(value):
        return "undefined"
    # The z keeps a tiny negative number from showing as -0.
    return f"{value:z{form}}" if math.isnan(low) else f"{value:z{form}} [{low:z{form}}, {high:z{form}}]"
