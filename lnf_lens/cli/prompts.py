"""The options that say which prompts to use, for the commands that take a language model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.choices import STYLES, TASKS
from lnf_lens.cli.options import choice, given, refuse
from lnf_lens.errors import LensError

ModelName = Annotated[str | None, Option(help="A language model: a hub name or a local folder.")]
Data = Annotated[Path | None, Option(help="A prompt table. Default: built-in tense prompts.")]
Column = Annotated[
    list[str] | None, Option(metavar="OURS=YOURS", help="Which column of --data is which. May be repeated.")
]
Examples = Annotated[
    int | None, Option(min=1, max=limits.EXAMPLES, help="Use so many prompts. Default: all, or 100 built-in.")
]
Chat = Annotated[bool | None, Option("--chat", help="Put each prompt in the model's chat template.")]
System = Annotated[str | None, Option(help="A system prompt, for chat prompts.")]
TemplateOption = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="A variable of the chat template. May be repeated.")
]
Bos = Annotated[bool | None, Option("--bos/--no-bos", help="Start with BOS. Default: as the tokenizer does.")]
Verbatim = Annotated[bool | None, Option("--verbatim", help="Join prompt and answer exactly as typed.")]

# Files are read at once, so that a bad one is refused before a model loads. This then takes the model.
type ForModel = Callable[[Any], "ll.Prompts"]


@dataclass(frozen=True)
class PromptOptions:
    """Each is None unless the user gave it."""

    data: Path | None
    column: list[str] | None
    examples: int | None
    chat: bool | None
    system: str | None
    template_option: list[str] | None
    bos: bool | None
    verbatim: bool | None
    task: str | None
    style: str | None

    def refuse_all(self, reason: str) -> None:
        refuse({name: value for name, value in given(**vars(self)).items() if value != []}, reason)

    def prompts(self, **of_built_in: Any) -> ForModel:
        built_in = given(task=choice("task", self.task, TASKS), style=choice("style", self.style, STYLES))
        if self._template() and not self.chat and built_in.get("style") != "chat":
            raise LensError("--system and --template-option need --chat")
        if self.data:
            refuse(built_in, "is not for --data")
            return self._read(self.data, self._columns(), self.examples, answers=True)
        refuse(given(verbatim=self.verbatim, column=self.column or None), "needs --data")
        built_in |= given(examples=self.examples, style="chat" if self.chat else None)
        return lambda lm: ll.tense_prompts(lm, prepend_bos=self.bos, **self._template(), **built_in, **of_built_in)

    def reference(self, path: Path) -> ForModel:
        """Of the user's headers, only the prompt's is sure to be in this file too."""
        columns = {ours: yours for ours, yours in self._columns().items() if ours == "prompt"}
        return self._read(path, columns, None, answers=False)

    def _read(self, path: Path, columns: dict[str, str], examples: int | None, answers: bool) -> ForModel:
        from lnf_lens.prompts.columns import prompt_table

        table = prompt_table(path, columns, answers).head(examples)
        options = given(chat=self.chat or self.style == "chat" or None, verbatim=self.verbatim) | self._template()
        return lambda lm: ll.Prompts.from_frame(lm, table, answers=answers, prepend_bos=self.bos, **options)

    def _columns(self) -> dict[str, str]:
        columns = {}
        for pair in self.column or []:
            ours, _, yours = pair.partition("=")
            if not ours or not yours:
                raise LensError(f"--column takes OURS=YOURS, as in prompt=clean, not {pair!r}")
            if ours in columns:
                raise LensError(f"--column names the {ours} twice")
            columns[ours] = yours
        return columns

    def _template(self) -> dict[str, Any]:
        variables = {}
        for pair in self.template_option or []:
            key, equals, value = pair.partition("=")
            if not equals:
                raise LensError(f"--template-option takes KEY=VALUE, as in enable_thinking=false, not {pair!r}")
            variables[key.strip()] = _template_value(value)
        return given(system=self.system, template_options=variables or None)


def _template_value(text: str) -> Any:
    """JSON where it is JSON, and otherwise text. As text, `False` would count as true in a template."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError, RecursionError:
        return text
