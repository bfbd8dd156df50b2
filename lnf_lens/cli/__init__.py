"""`lnf-lens`: arguments in, one library call, files out. Commands import the library only when they run."""

import io
import sys
from collections.abc import Callable, Sequence

import typer

from lnf_lens.cli import ablate, benchmark, circuit, complexity, options, studies
from lnf_lens.errors import LensError
from lnf_lens.progress import logging_progress

app = typer.Typer(
    help="What does each attention head do, and does it matter?",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS: list[Callable[..., None]] = [
    ablate.ablate,
    circuit.circuit,
    studies.probe,
    studies.tense,
    complexity.certify,
    complexity.verify,
    complexity.atlas,
    benchmark.benchmark,
]
for command in _COMMANDS:
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log in a narrow encoding lacks some of the findings' symbols.
        sys.stdout.reconfigure(errors="backslashreplace")
    options.typed_words.set(sys.argv[1:] if arguments is None else arguments)
    try:
        with logging_progress():
            status = app(arguments, prog_name="lnf-lens", standalone_mode=False)
    except (LensError, OSError, MemoryError, typer.TyperException) as error:
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error) or "out of memory"
        print(message if message.startswith("Usage:") else f"error: {' '.join(message.splitlines())}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    if status == 130:
        print("interrupted; run the same command again to resume", file=sys.stderr)
    sys.exit(status)
