"""One mechanism for all long work: deterministic shards, saved as they finish, here or on Dask."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lnf_lens import limits
from lnf_lens.digest import digest
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs import cluster
from lnf_lens.jobs.folder import RunFolder, check_folder, check_unlocked, claim
from lnf_lens.jobs.outputs import usual_outputs
from lnf_lens.jobs.store import Arrays, write_atomically
from lnf_lens.paths import expanded
from lnf_lens.progress import progress_bar


class Job:
    """Where work is saved and who does it. With no arguments: nowhere, and this process.

    With a `folder`, the same call made again does only the shards that are missing. `workers` starts a local Dask
    cluster; `scheduler` (an address) or `client` uses your own. `overwrite` replaces the run that the folder holds,
    once the new one is whole. `inputs` are files and folders that the run reads, and so must leave as they are.
    `command` is what a report gives as the way to repeat the run, in place of the Python call.

    >>> runs = ll.train("parity:3", heads=3, job=ll.Job("parity-runs", workers=2))
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        *,
        workers: int | None = None,
        scheduler: str | None = None,
        client: Any = None,
        overwrite: bool = False,
        inputs: Iterable[str | Path] = (),
        command: str | None = None,
    ) -> None:
        if sum(choice is not None for choice in (workers, scheduler, client)) > 1:
            raise LensError("give only one of workers, scheduler and client")
        if workers is not None:
            check_range("workers", workers, 1, limits.WORKERS)
        self.folder = None if folder is None else expanded(folder)
        self.command = command
        given = [inputs] if isinstance(inputs, str | Path) else inputs
        self._inputs = [path for path in map(expanded, given) if path.exists()]
        self._workers, self._scheduler, self._own_client, self._overwrite = workers, scheduler, client, overwrite
        self._stack: ExitStack | None = None
        self._claimed: RunFolder | None = None
        self._client: Any = None

    @property
    def distributed(self) -> bool:
        """Whether the work goes to Dask workers, as for `Job(workers=4)`."""
        return any(choice is not None for choice in (self._workers, self._scheduler, self._own_client))

    def check(self, kind: str, language: bool = False) -> None:
        """Refuse a folder that a run of this kind cannot use, before a model is loaded. `running` checks it too."""
        if self.folder is not None:
            check_unlocked(self.folder)
            check_folder(self.folder, kind, usual_outputs(kind, language), self._inputs, self._overwrite)

    @contextmanager
    def running(self, kind: str, settings: Callable[[], dict[str, Any]]) -> Iterator[bool]:
        """Hold the folder and the cluster for one run. Yields False to the runs that are parts of a larger one.

        `settings` says what makes this run differ from any other. It is called only if there is a folder. Where
        they cannot say so, their key "unrepeatable" gives the reason, and the run neither reuses nor saves a shard.
        """
        if self._stack is not None:
            yield False
            return
        with ExitStack() as stack:
            if self.folder is not None:
                self._claimed = stack.enter_context(claim(self.folder, kind, settings(), self._inputs, self._overwrite))
            self._stack, self._client = stack, self._own_client
            try:
                yield True
            finally:
                self._stack = self._claimed = self._client = None

    def write(self, name: str, content: Callable[[], bytes | Iterable[bytes]]) -> None:
        """Add a file to the running job's folder, if it has one."""
        if self._claimed:
            self._claimed.write(name, content())

    def note(self, **facts: Any) -> None:
        """Add facts to `run.json`, if there is one."""
        if self._claimed:
            self._claimed.note(**facts)

    def map[Shard](
        self,
        label: str,
        work: Callable[[Shard], Arrays],
        shards: Sequence[Shard],
        key: Any,
        proves: Callable[[Shard, Arrays], bool] | None = None,
    ) -> list[Arrays]:
        """`work` of each shard, in order.

        `key` tells this stage from the run's others with the same label. With None, no shard is reused or saved.
        Where a result can be checked by its content, `proves(shard, result)` saves those that other code computed.
        """
        results = dict(self.each(label, work, shards, key, proves))
        return [results[number] for number in range(len(shards))]

    def each[Shard](
        self,
        label: str,
        work: Callable[[Shard], Arrays],
        shards: Sequence[Shard],
        key: Any,
        proves: Callable[[Shard, Arrays], bool] | None = None,
    ) -> Iterator[tuple[int, Arrays]]:
        """`map` for results too large to hold together: each shard's number and result, as they come."""
        stage, missing = None, dict(enumerate(shards))
        if self._claimed and self._claimed.repeatable and key is not None:
            stage = self._claimed.stage(f"{label.replace(' ', '-')}-{digest(key, len(shards))}")
            for number, shard in enumerate(shards):
                if (saved := stage.load(number, partial(proves, shard) if proves else None)) is not None:
                    del missing[number]
                    yield number, saved
        with progress_bar(label, len(missing)) as bar:
            for number, arrays in self._run(work, missing):
                if stage:
                    write_atomically(stage.path(number), stage.encode(number, arrays))
                bar.update()
                yield number, arrays

    def _run[Shard](self, work: Callable[[Shard], Arrays], shards: dict[int, Shard]) -> Iterator[tuple[int, Arrays]]:
        if shards and self._client is None and self._stack is not None:
            if self._workers:
                self._client = self._stack.enter_context(cluster.local_client(self._workers))
            elif self._scheduler:
                self._client = self._stack.enter_context(cluster.remote_client(self._scheduler))
        if self._client is None or not shards:
            return ((number, work(shard)) for number, shard in shards.items())
        return cluster.run_on(self._client, work, shards)
