"""A prompt as a user's turn, up to the point in the model's reply where the answer is scored."""

import inspect
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from lnf_lens.errors import LensError
from lnf_lens.prompts.named_words import Text
from lnf_lens.tables.cells import check_characters

# Templates that print today's date would give other prompts each day. This one is Llama 3's own default.
DATE = datetime(2024, 7, 26)
# Holds a place while the template runs, since templates trim the white space at the ends of a message.
_STAND_IN = "\ue000"
_OPENING_TAG = re.compile(r"\s*<(\w+)>")
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def _with_fixed_date(template: str) -> str:
    """Transformers lets a template take only plain data, so the date can't be passed in as a function."""
    fixed = _TODAY.sub(lambda call: repr(DATE.strftime(call[2])), template)
    if "strftime_now(" in fixed:
        raise LensError(
            "the chat template reads the clock in a way that we can't fix; write the prompts out, without chat"
        )
    return fixed


class Chat:
    def __init__(self, tokenizer: Any, system: str | None, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._template = _with_fixed_date(tokenizer.get_chat_template(tools=options.get("tools")))
        self._check_options(options)
        check_characters(f"{system}{list(map(str, options.values()))}", "the system prompt or a template option")
        self._system = [] if system is None else [{"role": "system", "content": system}]
        probe = self._up_to_answer(_STAND_IN, "")
        if _STAND_IN not in probe:
            raise LensError("the chat template leaves out the user's turn; write the prompts out, without chat")
        if system and system.strip() not in probe:
            raise LensError("the chat template leaves out the system prompt; put it at the start of each prompt")
        self._turn_at = probe.index(_STAND_IN)

    def _check_options(self, options: Mapping[str, Any]) -> None:
        """A template ignores a name that it doesn't know, so a misspelt option would do nothing unseen."""
        known = set(re.findall(r"\w+", self._template))
        arguments = set(inspect.signature(self._tokenizer.apply_chat_template).parameters) - {"tools", "documents"}
        for name in options:
            if name not in known - arguments - {"messages"}:
                raise LensError(f"the model's chat template has no option {name!r}; see tokenizer.chat_template")

    def render(self, prompt: str, reply: str) -> Text:
        full = self._up_to_answer(prompt, reply)
        found = full.find(prompt.strip(), self._turn_at)
        if found < 0:
            raise LensError("the chat template rewrites this prompt; write it out in full, without chat")
        leading_space = len(prompt) - len(prompt.lstrip())
        return Text(full, prompt, found - leading_space, reply, len(full) - len(reply))

    def _up_to_answer(self, prompt: str, reply: str) -> str:
        turns = [*self._system, {"role": "user", "content": prompt}]
        tag = _OPENING_TAG.match(reply)
        if tag and f"</{tag[1]}>" not in reply:
            # The reply is still inside a block such as <think>, and a template can only write finished ones.
            opening = self._apply(turns, add_generation_prompt=True)
            return re.sub(rf"<{tag[1]}>\s*\Z", "", opening) + reply
        turns.append({"role": "assistant", "content": reply + _STAND_IN})
        return self._apply(turns, continue_final_message=True).removesuffix(_STAND_IN)

    def _apply(self, turns: list[dict[str, str]], **ending: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                turns, chat_template=self._template, tokenize=False, **ending, **self._options
            )
        except (TemplateError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise LensError(f"the model's chat template refuses these messages or options: {cause}") from error
