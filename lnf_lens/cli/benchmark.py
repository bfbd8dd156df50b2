"""`lnf-lens benchmark`."""

import inspect
from importlib import import_module
from typing import Annotated

from typer import Argument, Option

from lnf_lens.cli.options import choices

_HOMES = {
    **dict.fromkeys(("sweep", "peers", "memory", "tense"), "sweep"),
    **dict.fromkeys(("circuit_speed", "circuit_size"), "circuits"),
    **dict.fromkeys(("shares", "options", "subspace"), "shares"),
    **dict.fromkeys(("trainer", "solving", "normal_form"), "boolean"),
    **dict.fromkeys(("predictor", "head_penalty", "signature"), "probe"),
    **dict.fromkeys(("certify", "six_bits", "atlases", "shards"), "complexity"),
    **dict.fromkeys(("large", "storage"), "large"),
    "gpu": "gpu",
    "copies": "copies",
    "everything": "everything",
}
_SWEEP_MODES = ("zero", "edge", "mean", "patch")


def benchmark(
    names: Annotated[str, Argument(help=f"Any of {', '.join(_HOMES)}, with commas.")] = "trainer,sweep",
    model: Annotated[str, Option(help="The language model.")] = "openai-community/gpt2",
    mode: Annotated[str, Option(help="The modes that `sweep` times, with commas.")] = ",".join(_SWEEP_MODES),
    examples: Annotated[int, Option(min=2, help="Prompts for `sweep` and `storage`; functions for `six_bits`.")] = 100,
    seeds: Annotated[int, Option(min=2, help="Seeds for the benchmarks that train Boolean models.")] = 64,
) -> None:
    """Measure speed against a baseline in the same run. Leave the machine otherwise idle."""
    options = {"name": model, "modes": choices("mode", mode, _SWEEP_MODES), "examples": examples, "seeds": seeds}
    for name in choices("benchmark", names, tuple(_HOMES)) or []:
        measure = getattr(import_module(f"lnf_lens.benchmarks.{_HOMES[name]}"), name)
        print(f"\n{name}: {measure.__doc__}")
        header: list[str] = []
        for row in measure(*(options[wanted] for wanted in inspect.signature(measure).parameters)):
            if list(row) != header:
                print(_line(header := list(row)))
            print(_line([_cell(value) for value in row.values()]), flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value).replace("|", r"\|")


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
