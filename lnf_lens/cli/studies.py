"""`lnf-lens probe` and `lnf-lens tense`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.boolean.training.recipe import RECIPES
from lnf_lens.choices import ALL_PARTS, DTYPES, PARTS, PREFIXES, STYLES, TASKS
from lnf_lens.cli import options as shared
from lnf_lens.cli.options import choice, choices, given


def probe(
    function: Annotated[str, Option(help=shared.FUNCTION_HELP)],
    min_heads: Annotated[
        int | None, Option(min=1, max=limits.SUBSET_HEADS - 1, help="H*. Default: the certified upper bound.")
    ] = None,
    extra_heads: Annotated[int | None, Option(min=1, help="Spare heads to train with. Default: 2.")] = None,
    seeds: shared.Seeds = None,
    steps: shared.Steps = None,
    recipes: Annotated[str | None, Option(help="default, published, or both (the default), with commas.")] = None,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Do a Boolean model's coefficients say which heads it needs?"""
    settings = given(min_heads=min_heads, extra_heads=extra_heads, seeds=seeds, steps=steps)
    settings |= given(recipes=choices("recipe", recipes, tuple(RECIPES)))
    parsed = ll.BooleanFunction.parse(function)
    place = out or shared.default_place("probe", parsed.name, [parsed.name, parsed.truth_table, settings])
    job = shared.make_job(place, overwrite, workers, scheduler, shared.function_file(function))
    job.check("probe")
    shared.finish(ll.probe_study(parsed, **settings, job=job), job)


def tense(
    model: Annotated[str, Option(help="A hub name or a local folder.")],
    parts: Annotated[
        str | None, Option(help=f"Any of {', '.join(ALL_PARTS)}, with commas. Default: the first six.")
    ] = None,
    task: shared.Task = None,
    style: shared.Style = None,
    prefix: Annotated[str | None, Option(help="fixed (the default), or the model's own generated paraphrase.")] = None,
    sentences: Annotated[Path | None, Option(help="Your own sentence table, or a Prime-LM file.")] = None,
    examples: Annotated[int | None, Option(min=8, max=limits.TENSE_EXAMPLES, help="Default: 100.")] = None,
    layers: shared.Layers = None,
    seed: shared.Seed = 0,
    dtype: shared.Dtype = None,
    storage: shared.Storage = None,
    device: shared.Device = None,
    revision: shared.Revision = None,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """How does a model carry a sentence's tense into its paraphrase?"""
    chosen = choices("part", parts, ALL_PARTS) or PARTS
    settings = given(task=choice("task", task, TASKS), style=choice("style", style, STYLES), examples=examples)
    settings |= given(prefix=choice("prefix", prefix, PREFIXES), layers=shared.layer_list(layers), seed=seed)
    loading = given(
        dtype=choice("dtype", dtype, DTYPES),
        storage=choice("storage", storage, DTYPES),
        device=device,
        revision=revision,
    )
    if sentences:
        from lnf_lens.language.corpus import read_corpus

        # A faulty file shows before the model downloads.
        read_corpus(sentences, settings.get("task", TASKS[0]))
    shared.make_job(out, overwrite, workers, scheduler, [model, sentences]).check("tense")
    study = ll.TenseStudy(ll.load_model(model, **loading), sentences=sentences, **settings)
    place = out or shared.default_place("tense", model, [study.identity(), sorted(chosen)])
    study.job = shared.make_job(place, overwrite, workers, scheduler, [model, sentences])
    shared.finish(study.run(chosen), study.job)
