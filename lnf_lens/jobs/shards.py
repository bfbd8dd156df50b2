"""A stage's saved shards. One is believed only if it is whole, and was made for this very place."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lnf_lens.digest import digest
from lnf_lens.errors import LensError
from lnf_lens.jobs.store import Arrays, encode_arrays, load_arrays


@dataclass(frozen=True)
class Stage:
    """`maker` is a digest of the run's settings and of the code that computes it."""

    folder: Path
    maker: str

    def path(self, number: int) -> Path:
        return self.folder / f"{number:06}.safetensors"

    def _stamp(self, number: int) -> str:
        return digest(self.maker, self.folder.name, number)

    def encode(self, number: int, arrays: Arrays) -> bytes:
        return encode_arrays("shard", arrays, self._stamp(number))

    def load(self, number: int, proves: Callable[[Arrays], bool] | None) -> Arrays | None:
        """The shard's result, or None where it must be computed. `proves` can vouch for one without the stamp."""
        try:
            arrays, stamp = load_arrays(self.path(number), "shard")
        except LensError:
            return None
        believed = stamp == self._stamp(number) or (proves is not None and proves(arrays))
        return arrays if believed else None
