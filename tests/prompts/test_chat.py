"""Chat prompts, under small templates with the habits of well-known models."""

import ast

import pandas as pd
import pytest

import lnf_lens as ll
from support import tiny
from support.commands import read_csv, run

# As in Qwen3: a reply opens with a thinking block, which the generation prompt lacks.
THINKING = (
    "{% for m in messages %}<{{ m.role }}>\n"
    "{% if m.role == 'assistant' and '</think>' not in m.content %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<end>\n{% endfor %}{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
# As in Mistral: a space stands before the reply, and there is no generation prompt.
SPACED = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }}[/INST]{% else %} {{ m.content | trim }}</s>{% endif %}"
    "{% endfor %}"
)
# As in Llama-3.2: today's date, and trimmed messages.
DATED = (
    "{% if date_string is not defined and strftime_now is defined %}"
    "{% set date_string = strftime_now('%d %b %Y') %}{% endif %}Date: {{ date_string }}\n"
    "{% for m in messages %}<{{ m.role }}>\n\n{{ m.content | trim }}<end>{% endfor %}"
)
ASKED = "<user>\nThe box?<end>\n<assistant>\n"


@pytest.fixture
def scored(lm, monkeypatch):
    def score(template, reply="", answer="was", **options):
        monkeypatch.setattr(lm.tokenizer, "chat_template", template)
        frame = pd.DataFrame([{"prompt": "The box?", "reply_start": reply, "answer": answer, "source": "box"}])
        prompts = ll.Prompts.from_frame(lm, frame, **{"chat": True, **options})
        assert lm.tokenizer.decode(prompts.tokens[prompts.locate("source")]) == " box"
        return lm.tokenizer.decode(prompts.tokens[0]), lm.tokenizer.decode(prompts.answers[0])

    return score


@pytest.mark.parametrize(
    ("template", "reply", "prompt", "answer"),
    [
        (THINKING, "", f"{ASKED}<think>\n\n</think>\n\n", "was"),
        (THINKING, "It", f"{ASKED}<think>\n\n</think>\n\nIt", " was"),
        (THINKING, "<think>\nHm</think>\nIt", f"{ASKED}<think>\nHm</think>\nIt", " was"),
        (THINKING, "<think>\nIt", f"{ASKED}<think>\nIt", " was"),
        (SPACED, "", "[INST] The box?[/INST]", " was"),
        (SPACED, "It ", "[INST] The box?[/INST] It", " was"),
        (DATED, "", "Date: 26 Jul 2024\n<user>\n\nThe box?<end><assistant>\n\n", "was"),
        (DATED, "It:\n", "Date: 26 Jul 2024\n<user>\n\nThe box?<end><assistant>\n\nIt:\n", "was"),
    ],
)
def test_the_template_writes_the_replys_start(template, reply, prompt, answer, scored):
    assert scored(template, reply) == (prompt, answer)
    if not reply:
        assert scored(template, answer=" was") == (prompt, answer)


def test_a_system_prompt_and_options_reach_the_template(scored):
    prompt, _ = scored(DATED, system="The box? Be brief.", template_options={"date_string": "1 May"})
    assert prompt.startswith("Date: 1 May\n<system>\n\nThe box? Be brief.<end><user>")


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (SPACED, {"system": "Be brief."}, "refuses .*no system role"),
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}", {"system": "Hi"}, "leaves out"),
        (DATED, {"template_options": {"date": "1 May"}}, "no option 'date'"),
        (THINKING, {"template_options": {"add_generation_prompt": True}}, "no option"),
        (DATED, {"system": "\ud83d"}, "lone surrogate"),
        (DATED, {"system": "Be brief.", "chat": False}, "pass chat=True"),
    ],
)
def test_what_would_be_ignored_is_refused(template, options, message, scored):
    with pytest.raises(ll.LensError, match=message):
        scored(template, **options)


def test_the_command_passes_a_system_prompt_and_options(tmp_path):
    folder = tiny.save("llama", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% if not loud %}Hush. {% endif %}" + DATED)
    options = ["--system", "Be brief.", "--template-option", "date_string=1 May", "--template-option", "loud=False"]
    assert run("ablate", "--model", folder, "--examples", 2, "--chat", *options, "--out", tmp_path / "out") == 0
    tokens = ast.literal_eval(read_csv(tmp_path / "out/prompts.csv")["scored_prompt"][0])
    assert "".join(tokens).startswith("Hush. Date: 1 May\n<system>\n\nBe brief.")
