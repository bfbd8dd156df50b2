"""`lnf-lens circuit`."""

import warnings
from typing import Annotated

from typer import Option

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.choices import DTYPES
from lnf_lens.cli import options as shared
from lnf_lens.cli import prompts as which
from lnf_lens.cli.options import choice, given, refuse
from lnf_lens.errors import LensError


def circuit(
    model: which.ModelName = None,
    data: which.Data = None,
    column: which.Column = None,
    examples: which.Examples = None,
    paths: Annotated[int | None, Option(min=1, help="The circuit's size. Default: 128.")] = None,
    explain: Annotated[float | None, Option(help="Or the fewest paths that explain this share of the KL.")] = None,
    metric: Annotated[str | None, Option(help="The metric of the estimates, such as logit_diff or prob_diff.")] = None,
    by_position: Annotated[
        bool | None, Option("--by-position", help="Give each path a named position, or the gap between two.")
    ] = None,
    learning_steps: Annotated[
        int | None, Option(min=0, max=limits.STEPS, help="Steps that improve the ranking. Default: 320.")
    ] = None,
    seed: shared.Seed = 0,
    function: Annotated[str | None, Option(help=f"In place of --model. {shared.FUNCTION_HELP}")] = None,
    heads: Annotated[int | None, Option(min=1, max=limits.HEADS, help="Heads to train. Default: 4.")] = None,
    flip: Annotated[
        str | None, Option(help="The bits that a counterfactual negates, with commas. Default: x1.")
    ] = None,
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
    """Which few paths between heads and MLPs do the work?"""
    search = given(paths=paths, explain=explain, by_position=by_position, learning_steps=learning_steps, seed=seed)
    search |= given(metric=shared.metrics(metric))
    loading = given(
        dtype=choice("dtype", dtype, DTYPES),
        storage=choice("storage", storage, DTYPES),
        device=device,
        revision=revision,
    )
    wanted = which.PromptOptions(data, column, examples, chat, system, template_option, bos, verbatim, task, style)
    if (model is None) == (function is None):
        raise LensError("give either --model, for a language model, or --function, for a Boolean one")
    if paths is not None and explain is not None:
        raise LensError("give either --paths or --explain, not both")

    inputs = [model, data, *shared.function_file(function)]
    if model is None:
        wanted.refuse_all("needs --model")
        refuse(loading, "needs --model")
        parsed = ll.BooleanFunction.parse(str(function))
        name, prompts = parsed.name, ll.Prompts.from_function(parsed, shared.listed((flip or "x1").lower()))
        shared.make_job(out, overwrite, workers, scheduler, inputs).check("circuit")
        subject = ll.train(parsed, heads or 4).model()
    else:
        refuse(given(heads=heads, flip=flip), "is for Boolean functions, not with --model")
        name, prompts_for = model, wanted.prompts(same_length=True)
        shared.make_job(out, overwrite, workers, scheduler, inputs).check("circuit")
        subject = ll.load_model(model, **loading)
        prompts = prompts_for(subject)

    from lnf_lens.circuits.task import RowsLeftOut

    place = out or shared.default_place(
        "circuit", name, [shared.model_identity(subject), prompts.fingerprint(), search]
    )
    job = shared.make_job(place, overwrite, workers, scheduler, inputs)
    # The findings name the rows that are left out.
    with warnings.catch_warnings(action="ignore", category=RowsLeftOut):
        shared.finish(ll.circuit_study(subject, prompts, name=name, **search, job=job), job)
