import errno
import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.engine import batches
from lnf_lens.jobs.store import encode_arrays
from support import tiny
from support.commands import run, snapshot

SMALL_SHARDS = (
    # A shell's background jobs start with Ctrl-C ignored.
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "import sys; from lnf_lens.studies import atlas; from lnf_lens.cli import main; "
    "atlas._SHARD_CLASSES = 30; print(flush=True); main(sys.argv[1:])"
)


def start_atlas(folder):
    """Returns once the imports are over."""
    command = [sys.executable, "-c", SMALL_SHARDS, "atlas", "--bits", "5", "--sample", "1800", "--out", folder]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.readline()
    return process


def wait_for_shards(process, folder, count):
    while len(snapshot(folder / "shards")) < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def finish_atlas(folder):
    process = start_atlas(folder)
    assert process.communicate()[1] == "" and process.returncode == 0
    return [(folder / name).read_bytes() for name in ("atlas.csv", "certificates.jsonl")]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return finish_atlas(tmp_path_factory.mktemp("whole"))


def test_sigkill_at_ten_random_moments(tmp_path, uninterrupted):
    moments, finished = random.Random(0), {}
    for _ in range(10):
        process = start_atlas(tmp_path)
        wait_for_shards(process, tmp_path, len(finished) + moments.randrange(4))
        time.sleep(moments.uniform(0, 0.08))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        earlier, finished = finished, snapshot(tmp_path / "shards")
        assert earlier.items() <= finished.items()
    assert 0 < len(finished) < 60
    assert finish_atlas(tmp_path) == uninterrupted
    assert finished.items() <= snapshot(tmp_path / "shards").items()
    assert not list(tmp_path.rglob("*.partial"))


def test_a_second_process_is_refused_and_ctrl_c_loses_nothing(tmp_path, uninterrupted):
    process = start_atlas(tmp_path)
    wait_for_shards(process, tmp_path, 3)
    with pytest.raises(ll.LensError, match="another process is writing"):
        ll.atlas(3, job=ll.Job(tmp_path, overwrite=True))
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].strip() == "interrupted; run the same command again to resume"
    assert process.returncode == 130
    finished = snapshot(tmp_path / "shards")
    assert finish_atlas(tmp_path) == uninterrupted
    assert finished.items() <= snapshot(tmp_path / "shards").items()


@pytest.mark.parametrize("failing", [2, 4, 9, 13])
def test_a_failed_write_during_a_sweep(failing, lm, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_CPU_BUDGET", 1)
    prompts, writes = ll.Prompts.from_frame(lm, tiny.frame()), iter(range(1, 1000))

    def full_disk(descriptor):
        if next(writes) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ll.sweep_heads(lm, prompts, "mean", job=ll.Job(tmp_path))
    finished = snapshot(tmp_path / "shards")
    with pytest.raises(ll.LensError, match="same call again"):
        ll.load(tmp_path)
    resumed = ll.sweep_heads(lm, prompts, "mean", job=ll.Job(tmp_path))
    assert finished.items() <= snapshot(tmp_path / "shards").items()
    np.testing.assert_array_equal(resumed.drop, ll.sweep_heads(lm, prompts, "mean").drop)
    pd.testing.assert_frame_equal(ll.load(tmp_path).to_frame(), resumed.to_frame())


def test_run_json_and_other_runs(lm, tiny_model, tmp_path):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    ll.sweep_heads(lm, prompts, job=ll.Job(tmp_path))
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format_version"] == 2 and {"torch", "transformer_lens"} <= record["packages"].keys()
    assert record["settings"]["data"] == prompts.fingerprint()
    assert record["settings"]["model"]["dtype"] == "float32" and "revision" in record["settings"]["model"]

    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    others = {
        "mode": lambda job: ll.sweep_heads(lm, prompts, "mean", job=job),
        "data": lambda job: ll.sweep_heads(lm, prompts.take([0, 1]), job=job),
        "model": lambda job: ll.sweep_heads(tiny_model("mistral"), prompts, job=job),
        "a sweep run": lambda job: ll.atlas(2, job=job),
    }
    for cause, other in others.items():
        with pytest.raises(ll.LensError, match=f"holds .*{cause}"):
            other(ll.Job(tmp_path))
    assert snapshot(tmp_path) == before

    ll.atlas(2, job=ll.Job(tmp_path, overwrite=True))
    assert (tmp_path / "notes.txt").read_text() == "mine" and not (tmp_path / "effects.safetensors").exists()


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_a_users_file_is_not_replaced(options, tmp_path, capsys):
    (tmp_path / "atlas.csv").write_text("mine")
    assert run("atlas", "--bits", 2, "--out", tmp_path, *options) == 1
    assert not (tmp_path / "shards").exists(), "found before the work"
    assert "atlas.csv is not from this run" in capsys.readouterr().err
    assert (tmp_path / "atlas.csv").read_text() == "mine"


def test_files_of_a_later_version_or_another_kind_are_named(tmp_path):
    later = encode_arrays("runs", {}).replace(b'format_version\\": 2', b'format_version\\": 7')
    for content, message in (
        (later, "format version 7"),
        (b"junk", "cannot read"),
        (encode_arrays("", {}), "no result"),
    ):
        (tmp_path / "file.safetensors").write_bytes(content)
        with pytest.raises(ll.LensError, match=message):
            ll.load(tmp_path / "file.safetensors")
