"""Shards on Dask, which is imported only when workers are asked for."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from lnf_lens.errors import LensError
from lnf_lens.jobs.store import Arrays

_CONNECT_SECONDS = 10
# A worker's threads share one model, so they would run under each other's hooks.
_ONE_AT_A_TIME = threading.Lock()


def _distributed() -> Any:
    try:
        import distributed
    except ImportError:
        raise LensError('workers need Dask; install it with: pip install "dask[distributed]"') from None
    return distributed


@contextmanager
def local_client(workers: int) -> Iterator[Any]:
    """Worker processes on loopback, each with its share of the cores and its own GPU where there are any."""
    distributed = _distributed()
    import dask

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), max(1, cores // workers))
    quiet = {"silence_logs": logging.CRITICAL, "host": "127.0.0.1"}
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": threads, "distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=0,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            **quiet,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.register_worker_callbacks(_keep_one_gpu)
        yield client


def _keep_one_gpu(dask_worker: Any) -> None:
    """Runs whenever a worker starts. Its name is its number, which it keeps when it is restarted."""
    os.environ["LOCAL_RANK"] = str(dask_worker.name)


@contextmanager
def remote_client(address: str) -> Iterator[Any]:
    try:
        client = _distributed().Client(address, set_as_default=False, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise LensError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        yield client


def run_on(client: Any, work: Callable[[Any], Arrays], shards: dict[int, Any]) -> Iterator[tuple[int, Arrays]]:
    """Each shard's number and result, as they finish."""
    distributed = _distributed()
    import dask

    # Work travels as bytes, or the scheduler too would open it and load the model. It is a task rather than scattered
    # data, so that Dask can rebuild it when a worker dies.
    pack = distributed.protocol.pickle.dumps
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        shared = client.submit(bytes, pack(work), pure=False)
    numbers = {client.submit(_call, shared, pack(shard), pure=False): number for number, shard in shards.items()}
    try:
        for future in distributed.as_completed(list(numbers), loop=client.loop):
            yield numbers[future], future.result()
            del numbers[future]
    except (distributed.KilledWorker, CancelledError) as error:
        raise LensError(f"the cluster lost a shard, as when workers run out of memory: {error}") from error
    finally:
        client.cancel([shared, *numbers])


@lru_cache(maxsize=1)
def _opened(work: bytes) -> Callable[[Any], Arrays]:
    return _distributed().protocol.pickle.loads(work)


def _call(work: bytes, shard: bytes) -> Arrays:
    with _ONE_AT_A_TIME:
        return _opened(work)(_distributed().protocol.pickle.loads(shard))
