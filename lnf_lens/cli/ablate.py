"""`lnf-lens ablate`."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.choices import DTYPES, HEAD_MODES, STYLES, TASKS
from lnf_lens.cli import options as shared
from lnf_lens.cli.options import choice, choices, given
from lnf_lens.errors import LensError


def ablate(
    function: Annotated[str | None, Option(help=f"{shared.FUNCTION_HELP} Default: XOR.")] = None,
    heads: Annotated[int | None, Option(min=1, max=limits.HEADS, help="Heads to train. Default: 4.")] = None,
    seeds: shared.Seeds = None,
    steps: shared.Steps = None,
    model: Annotated[str | None, Option(help="A language model: a hub name or a local folder.")] = None,
    data: Annotated[Path | None, Option(help="A prompt table. Default: built-in tense prompts.")] = None,
    column: Annotated[
        list[str] | None, Option(metavar="OURS=YOURS", help="Which column of --data is which. May be repeated.")
    ] = None,
    examples: Annotated[
        int | None, Option(min=1, max=limits.EXAMPLES, help="Use so many prompts. Default: all, or 100 built-in.")
    ] = None,
    mode: Annotated[str | None, Option(help=f"Any of {', '.join(HEAD_MODES)}, with commas. Default: zero.")] = None,
    metric: Annotated[str | None, Option(help="Metrics such as logit_diff, prob_diff or kl, with commas.")] = None,
    component: Annotated[
        str | None, Option(help="Any of head (the default), q, k, v, attn, mlp and resid, with commas; or neuron.")
    ] = None,
    reference: Annotated[Path | None, Option(help="A table of prompts to take the means from.")] = None,
    per_position: Annotated[
        bool | None, Option("--per-position", help="Take a mean for each token, counted from the end.")
    ] = None,
    layers: shared.Layers = None,
    position: Annotated[
        str | None, Option(help="Named positions, token indices or each, with commas. Default: last.")
    ] = None,
    top: Annotated[int | None, Option(min=0, help="How many heads get a star.")] = None,
    chat: Annotated[bool | None, Option("--chat", help="Put each prompt in the model's chat template.")] = None,
    system: Annotated[str | None, Option(help="A system prompt, for chat prompts.")] = None,
    template_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A variable of the chat template. May be repeated.")
    ] = None,
    bos: Annotated[
        bool | None, Option("--bos/--no-bos", help="Start with BOS. Default: as the tokenizer does.")
    ] = None,
    verbatim: Annotated[bool | None, Option("--verbatim", help="Join prompt and answer exactly as typed.")] = None,
    task: shared.Task = None,
    style: shared.Style = None,
    dtype: shared.Dtype = None,
    device: shared.Device = None,
    revision: shared.Revision = None,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Which heads matter, in a Boolean model or in a language model?"""
    places = position and [int(p) if re.fullmatch("-?[0-9]+", p) else p.lower() for p in shared.listed(position)]
    sweep = given(mode=choices("mode", mode, HEAD_MODES), metric=shared.metrics(metric))
    sweep |= given(layers=shared.layer_list(layers), position=places, top=top)
    training = given(function=function, heads=heads, seeds=seeds, steps=steps)
    loading = given(dtype=choice("dtype", dtype, DTYPES), device=device, revision=revision)
    built_in = given(task=choice("task", task, TASKS), style=choice("style", style, STYLES))
    template = given(system=system, template_options=_template_options(template_option))

    if model is None:
        _refuse(given(system=system) | ({"template-option": True} if template_option else {}), "needs --model")
        _refuse(
            loading
            | built_in
            | given(data=data, column=column or None, examples=examples, chat=chat, bos=bos, verbatim=verbatim),
            "needs --model",
        )
        _refuse(given(component=component, reference=reference, **{"per-position": per_position}), "needs --model")
        parsed = ll.BooleanFunction.parse(training.pop("function", "x1 ^ x2"))
        place = out or shared.default_place("ablate", parsed.name, [parsed.name, parsed.truth_table, training, sweep])
        job = shared.make_job(place, overwrite, workers, scheduler, shared.function_file(function))
        job.check("ablate")
        shared.finish(ll.ablate_function(parsed, **training, **sweep, job=job), job)
        return

    _refuse(training, "is for Boolean functions, not with --model")
    _refuse(
        built_in if data else given(verbatim=verbatim, column=column or None),
        "is not for --data" if data else "needs --data",
    )
    if template and not chat and built_in.get("style") != "chat":
        raise LensError("--system and --template-option need --chat")
    reading = {"prepend_bos": bos, **given(chat=chat, verbatim=verbatim), **template}
    from_data = _read_prompts(data, _columns(column), reading, examples) if data else None
    from_reference = None
    if reference:
        # Of the user's headers, only the prompt's is sure to be in this file too.
        own_header = {ours: yours for ours, yours in _columns(column).items() if ours == "prompt"}
        from_reference = _read_prompts(reference, own_header, reading, answers=False)
    sweep |= given(component=shared.components(component), per_position=per_position)
    inputs = [model, data, reference]
    shared.make_job(out, overwrite, workers, scheduler, inputs).check("ablate", language=True)
    lm = ll.load_model(model, **loading)
    if from_data:
        prompts = from_data(lm)
    else:
        chosen = built_in | given(examples=examples, style="chat" if chat else None)
        prompts = ll.tense_prompts(lm, prepend_bos=bos, **template, **chosen)
    others = from_reference(lm) if from_reference else None
    settings = [shared.model_identity(lm), prompts.fingerprint(), others and others.fingerprint(), sweep]
    job = shared.make_job(out or shared.default_place("ablate", model, settings), overwrite, workers, scheduler, inputs)
    shared.finish(ll.ablate_model(lm, prompts, **sweep, reference=others, job=job), job)


def _read_prompts(
    path: Path, columns: dict[str, str], options: dict[str, Any], examples: int | None = None, answers: bool = True
) -> Callable[[Any], "ll.Prompts"]:
    """Reads the file at once, so that a bad one is refused before a model loads. Call the result with the model."""
    from lnf_lens.prompts.columns import prompt_table

    table = prompt_table(path, columns, answers).head(examples)
    return lambda lm: ll.Prompts.from_frame(lm, table, answers=answers, **options)


def _columns(pairs: list[str] | None) -> dict[str, str]:
    columns = {}
    for pair in pairs or []:
        ours, _, yours = pair.partition("=")
        if not ours or not yours:
            raise LensError(f"--column takes OURS=YOURS, as in prompt=clean, not {pair!r}")
        if ours in columns:
            raise LensError(f"--column names the {ours} twice")
        columns[ours] = yours
    return columns


def _template_options(pairs: list[str] | None) -> dict[str, Any] | None:
    if not pairs:
        return None
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise LensError(f"--template-option takes KEY=VALUE, as in enable_thinking=false, not {pair!r}")
        options[key.strip()] = _template_value(value)
    return options


def _template_value(text: str) -> Any:
    """JSON where it is JSON, and otherwise text. As text, `False` would count as true in a template."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def _refuse(options: dict[str, Any], reason: str) -> None:
    if options:
        raise LensError(f"--{next(iter(options))} {reason}")
