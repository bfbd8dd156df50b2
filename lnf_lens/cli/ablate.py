"""`lnf-lens ablate`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.choices import DTYPES, HEAD_MODES
from lnf_lens.cli import options as shared
from lnf_lens.cli import prompts as which
from lnf_lens.cli.options import choice, choices, given, refuse


def ablate(
    function: Annotated[str | None, Option(help=f"{shared.FUNCTION_HELP} Default: XOR.")] = None,
    heads: Annotated[int | None, Option(min=1, max=limits.HEADS, help="Heads to train. Default: 4.")] = None,
    seeds: shared.Seeds = None,
    steps: shared.Steps = None,
    model: which.ModelName = None,
    data: which.Data = None,
    column: which.Column = None,
    examples: which.Examples = None,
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
    chat: which.Chat = None,
    system: which.System = None,
    template_option: which.TemplateOption = None,
    bos: which.Bos = None,
    verbatim: which.Verbatim = None,
    task: shared.Task = None,
    style: shared.Style = None,
    dtype: shared.Dtype = None,
    storage: shared.Storage = None,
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
    loading = given(
        dtype=choice("dtype", dtype, DTYPES),
        storage=choice("storage", storage, DTYPES),
        device=device,
        revision=revision,
    )
    wanted = which.PromptOptions(data, column, examples, chat, system, template_option, bos, verbatim, task, style)

    if model is None:
        wanted.refuse_all("needs --model")
        refuse(loading | given(component=component, reference=reference, per_position=per_position), "needs --model")
        parsed = ll.BooleanFunction.parse(training.pop("function", "x1 ^ x2"))
        place = out or shared.default_place("ablate", parsed.name, [parsed.name, parsed.truth_table, training, sweep])
        job = shared.make_job(place, overwrite, workers, scheduler, shared.function_file(function))
        job.check("ablate")
        shared.finish(ll.ablate_function(parsed, **training, **sweep, job=job), job)
        return

    refuse(training, "is for Boolean functions, not with --model")
    prompts_for, others_for = wanted.prompts(), wanted.reference(reference) if reference else None
    sweep |= given(component=shared.components(component), per_position=per_position)
    inputs = [model, data, reference]
    shared.make_job(out, overwrite, workers, scheduler, inputs).check("ablate", language=True)
    lm = ll.load_model(model, **loading)
    prompts, others = prompts_for(lm), others_for(lm) if others_for else None
    settings = [shared.model_identity(lm), prompts.fingerprint(), others and others.fingerprint(), sweep]
    job = shared.make_job(out or shared.default_place("ablate", model, settings), overwrite, workers, scheduler, inputs)
    shared.finish(ll.ablate_model(lm, prompts, **sweep, reference=others, job=job), job)
