"""A real scheduler and two worker processes, on loopback."""

import contextlib
import os
import signal
import socket

import distributed
import numpy as np
import pandas as pd
import psutil
import pytest

import lnf_lens as ll
from lnf_lens.boolean.training import runs
from lnf_lens.engine import batches
from lnf_lens.jobs import cluster, job
from lnf_lens.models import bridge
from lnf_lens.studies import atlas
from support import tiny


@pytest.fixture(scope="module")
def client():
    with cluster.local_client(2) as client:
        yield client


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(batches, "_CPU_BUDGET", 1)
    monkeypatch.setattr(runs, "_SHARD_VALUES", 1)
    monkeypatch.setattr(atlas, "_SHARD_CLASSES", 40)


def sweep(lm, job):
    prompts = ll.Prompts.from_frame(lm, pd.concat([tiny.frame()] * 4))
    return {"drop": ll.sweep_heads(lm, prompts, ["mean", "patch", "edge"], job=job).drop}


def training(lm, job):
    trained = ll.train("parity:3", 3, 128, steps=150, job=job)
    return {"margins": trained.margins, "steps": trained.steps, "W_Q": trained.weights.W_Q.numpy()}


def certifying(lm, job):
    return ll.atlas(5, sample=500, job=job).arrays


def assert_same(found, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-5 if name == "drop" else 0)


@pytest.mark.parametrize("work", [certifying, training, sweep])
def test_workers_equal_one_process_even_if_one_is_killed(work, lm, client, tmp_path, monkeypatch):
    expected = work(lm, None)
    client.wait_for_workers(2)
    assert_same(work(lm, ll.Job(client=client)), expected)

    victims, write = [next(iter(client.run(os.getpid).values()))], job.write_atomically

    def write_then_kill(*arguments):
        write(*arguments)
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)

    monkeypatch.setattr(job, "write_atomically", write_then_kill)
    assert_same(work(lm, ll.Job(tmp_path, scheduler=client.scheduler.address)), expected)
    assert not victims and len(list(tmp_path.glob("shards/*/*"))) >= 8


def test_each_worker_keeps_its_rank_when_it_is_restarted():
    """The rank chooses its GPU."""
    with cluster.local_client(1) as client:
        (before,) = client.run(os.getpid).values()
        client.restart()
        rank_and_process = client.submit(lambda: (os.environ.get("LOCAL_RANK"), os.getpid())).result()
    assert rank_and_process[0] == "0" and rank_and_process[1] != before


def test_workers_have_ranks_of_their_own(client):
    client.wait_for_workers(2)
    assert sorted(client.run(lambda: os.environ.get("LOCAL_RANK")).values()) == ["0", "1"]


def test_a_hooked_transformer_travels_and_a_loaded_model_loads_once(lm, client):
    model, prompts = ll.train("0110", 2, 4).model(), ll.Prompts.from_function(ll.BooleanFunction.parse("0110"))
    found = ll.sweep_heads(model, prompts, "mean", job=ll.Job(client=client))
    np.testing.assert_allclose(found.drop, ll.sweep_heads(model, prompts, "mean").drop, atol=1e-12)

    sweep(lm, ll.Job(client=client))
    assert max(client.run(lambda: bridge._on_worker.cache_info().misses).values()) == 1


def test_what_workers_cannot_rebuild_is_refused(tiny_folder, client):
    model = ll.load_model(tiny_folder("gpt2"), device="cpu")
    next(model.parameters()).data.add_(1)
    with pytest.raises(ll.LensError, match="weights differ"):
        sweep(model, ll.Job(client=client))
    model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: resid)
    with pytest.raises(ll.LensError, match="don't travel"):
        sweep(model, ll.Job(client=client))


def test_a_users_worker_with_several_threads(lm):
    bridge._on_worker.cache_clear()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1, "threads_per_worker": 4}
    with distributed.LocalCluster(**options) as own, distributed.Client(own, set_as_default=False) as client:
        assert_same(sweep(lm, ll.Job(client=client)), sweep(lm, None))
    assert bridge._on_worker.cache_info().misses == 0, "the scheduler, in this process, loaded the model"


def test_a_local_cluster_listens_on_loopback_only_and_shares_the_cores(client):
    client.wait_for_workers(2)
    hosts = set()
    for process in (psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())):
        hosts |= {link.laddr.ip for link in process.net_connections() if link.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}
    threads = client.run(lambda: int(os.environ["OMP_NUM_THREADS"])).values()
    assert sum(threads) <= max(2, os.cpu_count())


def test_an_absent_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with contextlib.closing(socket.socket()) as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ll.LensError, match="cannot reach a Dask scheduler"):
            ll.atlas(2, job=ll.Job(scheduler=f"tcp://127.0.0.1:{reserved.getsockname()[1]}"))
