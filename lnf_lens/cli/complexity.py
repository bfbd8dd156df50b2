"""`lnf-lens certify`, `verify` and `atlas`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.cli import options as shared
from lnf_lens.errors import LensError
from lnf_lens.paths import expanded

_SHOWN_OUTPUTS = 1024


def certify(
    function: Annotated[str, Argument(help=shared.FUNCTION_HELP)],
    budget: Annotated[float, Option(min=0, help="Seconds. Ctrl-C also ends the search, and keeps its proofs.")] = 60,
    seed: shared.Seed = 0,
    out: Annotated[Path | None, Option(help="The certificate's file. Default: under results/.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace whatever the file holds.")] = False,
) -> None:
    """Prove bounds on how many heads a Boolean function needs."""
    from lnf_lens.jobs.store import check_file_name, check_writable

    parsed = ll.BooleanFunction.parse(function)
    path = expanded(out or shared.default_place("certify", parsed.name, parsed.truth_table) / "certificate.json")
    check_file_name(path)
    check_writable(path.parent)
    if path.exists() and any(map(path.samefile, shared.function_file(function))):
        raise LensError(f"{path} is the function's own file; choose another for the certificate")
    earlier = None
    if path.exists() and not overwrite:
        try:
            earlier = ll.Certificate.load(path)
        except LensError:
            earlier = None
        if earlier is None or earlier.truth_table != parsed.truth_table:
            raise LensError(f"{path} is not a certificate for this function; choose another file, or pass --overwrite")
    result = ll.head_complexity(parsed, budget, seed)
    # A shorter search must not lose what an earlier one proved.
    certificate = result.certificate if earlier is None else earlier.tightened(result.certificate)
    certificate.save(path)
    print(f"{parsed.name}: {certificate!r}, proved in {result.seconds:.1f} s\nWrote {path}")


def verify(file: Annotated[Path, Argument(help="A certificate, a .jsonl of them, or an atlas's folder.")]) -> None:
    """Check a certificate's two proofs in exact integer arithmetic."""
    from lnf_lens.boolean.complexity.certificate import read_certificates

    if expanded(file).is_dir():
        from lnf_lens.studies.atlas import verify_atlas

        print(f"valid: {verify_atlas(expanded(file))}")
        return
    certificates = read_certificates(file)
    first, others = next(certificates), sum(1 for _ in certificates)
    if others:
        print(f"valid: all {1 + others:,} certificates")
        return
    table = first.truth_table
    shown = table if len(table) <= _SHOWN_OUTPUTS else f"{table[:_SHOWN_OUTPUTS]}…"
    print(f"valid: {first!r}\nfor the {len(table).bit_length() - 1}-bit function with the truth table {shown}")


def atlas(
    bits: Annotated[int, Option(min=1, max=limits.ATLAS_BITS, help="The count of input bits.")],
    sample: Annotated[
        int | None, Option(min=1, max=limits.ATLAS_CLASSES, help="Only the classes of so many random functions.")
    ] = None,
    part: Annotated[str | None, Option(help="Only one slice of the classes, as in 3/100.")] = None,
    seed: shared.Seed = 0,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Certify every class of functions on a few bits."""
    if part is not None and not re.fullmatch("[0-9]{1,9}/[0-9]{1,9}", part):
        raise LensError(f"--part takes a slice and the count of slices, as in 3/100, not {part!r}")
    settings = shared.given(sample=sample, seed=seed, part=part and tuple(map(int, part.split("/"))))
    place = out or shared.default_place("atlas", f"{bits} bits", [bits, settings])
    job = shared.make_job(place, overwrite, workers, scheduler)
    shared.finish(ll.atlas(bits, **settings, job=job), job)
