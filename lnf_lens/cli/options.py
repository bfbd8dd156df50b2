"""Options that several commands share, and the results folder that they name."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lnf_lens import limits
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_choice
from lnf_lens.paths import expanded

if TYPE_CHECKING:
    from lnf_lens.jobs.job import Job

typed_words: ContextVar[Sequence[str]] = ContextVar("typed_words", default=())
_PLACE_OPTIONS = ("--out", "--workers", "--scheduler")

FUNCTION_HELP = 'An expression ("x1 ^ x2"), a truth table (0110), a family (parity:4), a mask (0x96) or a file.'

Out = Annotated[Path | None, Option(help="The results folder. Default: under results/, named from the settings.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the folder's run, once the new one is whole.")]
Workers = Annotated[int | None, Option(min=1, max=limits.WORKERS, help="Start a local Dask cluster of this size.")]
Scheduler = Annotated[str | None, Option(help="The address of your own Dask scheduler.")]
Seed = Annotated[int, Option(min=0, help="Seeds the random choices.")]
Seeds = Annotated[int | None, Option(min=1, max=limits.SEEDS, help="How many seeds to train.")]
Steps = Annotated[int | None, Option(min=1, max=limits.STEPS, help="The most training steps.")]
Layers = Annotated[str | None, Option(help="Layers to sweep, as in 0,3,8-11. Default: all.")]
Dtype = Annotated[str | None, Option(help="The arithmetic: float32 (the default), float64, bfloat16 or float16.")]
Storage = Annotated[str | None, Option(help="The weights' dtype. Default: as stored if memory is short, else --dtype.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, or auto for all GPUs. Default: CUDA if there is one.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the hub.")]
Task = Annotated[str | None, Option(help="active_to_passive (the default), passive_to_active or same_verb.")]
Style = Annotated[str | None, Option(help="few_shot (the default), zero_shot or chat.")]


def given(**options: Any) -> dict[str, Any]:
    """Only what the user chose, so that each default stands once, in the library."""
    return {name: value for name, value in options.items() if value is not None}


def refuse(options: dict[str, Any], reason: str) -> None:
    if options:
        raise LensError(f"--{next(iter(options)).replace('_', '-')} {reason}")


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def choices(what: str, text: str | None, allowed: tuple[str, ...]) -> list[str] | None:
    """A comma-separated list, checked before any slow import."""
    if text is None:
        return None
    names = [name.lower().replace("-", "_") for name in listed(text)]
    for name in names or [text]:
        check_choice(what, name, allowed)
    return names


def choice(what: str, text: str | None, allowed: tuple[str, ...]) -> str | None:
    names = choices(what, text, allowed)
    if names and len(names) > 1:
        raise LensError(f"give one {what}, not {len(names)}")
    return names[0] if names else None


def metrics(text: str | None) -> list[str] | None:
    """Checked before a model downloads."""
    if text is None:
        return None
    from lnf_lens.engine.metrics import NAMED

    return choices("metric", text, tuple(NAMED))


def components(text: str | None) -> list[str] | None:
    if text is None:
        return None
    from lnf_lens.engine.sites import SITES

    return choices("component", text, tuple(SITES))


def layer_list(text: str | None) -> list[int] | None:
    if text is None:
        return None
    ranges = [re.fullmatch(r"([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?", part) for part in listed(text)]
    if not ranges or not all(match and int(match[1]) <= int(match[2] or match[1]) for match in ranges):
        raise LensError(f"--layers takes numbers and ranges, as in 0,3,8-11, not {text!r}")
    return [layer for match in ranges if match for layer in range(int(match[1]), int(match[2] or match[1]) + 1)]


def default_place(command: str, subject: str, settings: Any) -> Path:
    """The same settings give the same name, and any others another."""
    slug = re.sub(r"[^a-z0-9]+", "-", Path(subject).name.lower())[:32].strip("-")
    return Path("results") / f"{command}-{slug}-{digest(settings)[:8]}"


def function_file(function: str | None) -> list[Path]:
    """The file that a function is read from, if it is read from one."""
    path = expanded(function or "")
    # `Path.is_file` would raise on a truth table that is too long for a file's name.
    return [path] if os.path.isfile(path) else []  # noqa: PTH113


def make_job(
    folder: Path | None,
    overwrite: bool,
    workers: int | None,
    scheduler: str | None,
    inputs: Iterable[str | Path | None] = (),
) -> "Job":
    from lnf_lens.jobs.job import Job

    where: dict[str, Any] = {"workers": workers, "scheduler": scheduler, "overwrite": overwrite}
    return Job(folder, **where, inputs=filter(None, inputs), command=repeatable(typed_words.get()))


def repeatable(words: Sequence[str]) -> str:
    """The command as typed, less the options that say where it runs, which are no use to a report's reader."""
    kept, rest = ["lnf-lens"], iter(words)
    for word in rest:
        if word in _PLACE_OPTIONS:
            next(rest, None)
        elif word.partition("=")[0] not in (*_PLACE_OPTIONS, "--overwrite"):
            kept.append(word)
    return shlex.join(kept)


def finish(result: object, job: "Job") -> None:
    print(f"{result!r}\n\nWrote {job.folder}; open {job.folder}/report.html")


def model_identity(model: Any) -> dict[str, Any]:
    from lnf_lens.models.adapt import adapt

    return adapt(model).describe()
