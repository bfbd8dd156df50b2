"""Results back from a folder or a file."""

from collections.abc import Callable
from pathlib import Path

from lnf_lens.boolean.complexity.certificate import Certificate
from lnf_lens.boolean.training.runs import RUNS_FILE, Runs
from lnf_lens.circuits.circuit import CIRCUIT_FILE, Circuit
from lnf_lens.errors import LensError
from lnf_lens.interventions.effects import EFFECTS_FILE, Effects
from lnf_lens.jobs.record import RECORD, read_record
from lnf_lens.jobs.replace import current
from lnf_lens.jobs.store import saved_kind
from lnf_lens.paths import expanded
from lnf_lens.studies.atlas import ATLAS_FILE, Atlas
from lnf_lens.studies.study import STUDY_FILE, Study

_MAIN_FILES = {
    "sweep": EFFECTS_FILE,
    "ablate": EFFECTS_FILE,
    "circuit": CIRCUIT_FILE,
    "training": RUNS_FILE,
    "atlas": ATLAS_FILE,
    "probe": STUDY_FILE,
    "tense": STUDY_FILE,
}
_LOADERS: dict[str, Callable[[Path], Effects | Circuit | Runs | Atlas | Study]] = {
    "effects": Effects.load,
    "circuit": Circuit.load,
    "runs": Runs.load,
    "atlas": Atlas.load,
    "study": Study.load,
}


def load(path: str | Path) -> Effects | Circuit | Runs | Atlas | Study | Certificate:
    """The `Effects`, `Runs`, `Atlas`, `Study` or `Certificate` in a results folder or in one saved file.

    >>> import tempfile
    >>> import lnf_lens as ll
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = ll.atlas(2, job=ll.Job(f"{folder}/atlas"))
    ...     load(f"{folder}/atlas").bits
    2
    """
    path = expanded(path)
    if path.is_dir():
        kind = read_record(current(path / RECORD).parent)["kind"]
        if kind not in _MAIN_FILES or not current(path / _MAIN_FILES[kind]).exists():
            raise LensError(f"{path} holds only the shards of a {kind} run; make the same call again to get its result")
        path /= _MAIN_FILES[kind]
    path = current(path)
    if path.suffix == ".json":
        return Certificate.load(path)
    if (kind := saved_kind(path)) not in _LOADERS:
        raise LensError(f"{path} holds no result of lnf_lens")
    return _LOADERS[kind](path)
