"""A saved shard is believed only if it is the one that would be computed."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lnf_lens as ll
from lnf_lens.boolean.training import runs
from lnf_lens.digest import digest
from lnf_lens.jobs import folder, record
from lnf_lens.jobs.store import encode_arrays, load_arrays
from support.commands import ROOT

FORMAT_1 = ROOT / "tests/saved/v1"


def computed(place, key="key", overwrite=False, **settings):
    """The numbers of the shards that a run had to compute. Its result must be right whichever they are."""
    numbers = []

    def work(number):
        numbers.append(number)
        return {"square": np.array([number**2])}

    with (job := ll.Job(place, overwrite=overwrite)).running("squares", lambda: settings):
        assert [shard["square"].item() for shard in job.map("squares", work, range(3), key)] == [0, 1, 4]
        job.write("done.txt", lambda: b"done")
    return numbers


def shard_files(place):
    return sorted(place.glob("shards/*/*"))


def test_a_flipped_bit_in_any_byte_is_recomputed(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    assert computed(tmp_path) == [0, 1, 2] and computed(tmp_path) == []
    shard = shard_files(tmp_path)[1]
    whole = shard.read_bytes()
    for place in range(len(whole)):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        shard.write_bytes(flipped)
        assert computed(tmp_path) == [1], place


@pytest.mark.parametrize("length", [0, 5, 60, -1])
def test_a_truncated_shard_is_recomputed(length, tmp_path):
    computed(tmp_path)
    shard = shard_files(tmp_path)[2]
    shard.write_bytes(shard.read_bytes()[:length])
    assert computed(tmp_path) == [2]


def test_a_shard_of_another_number_stage_or_run_is_recomputed(tmp_path):
    own = tmp_path / "own"
    computed(own), computed(tmp_path / "stage", key="other"), computed(tmp_path / "run", seed=1)
    for other in (shard_files(own)[1], shard_files(tmp_path / "stage")[0], shard_files(tmp_path / "run")[0]):
        shutil.copy(other, shard_files(own)[0])
        assert computed(own) == [0]


@pytest.mark.parametrize("package", ["torch", "transformers", "lnf_lens_source"])
def test_shards_of_other_code_are_recomputed(package, tmp_path, monkeypatch):
    computed(tmp_path)
    assert package in record.packages()
    monkeypatch.setattr(folder, "packages", lambda: record.packages() | {package: "other"})
    assert computed(tmp_path) == [0, 1, 2]
    assert record.read_record(tmp_path)["packages"][package] == "other"


def test_what_cannot_be_fingerprinted_is_never_reused(tmp_path):
    assert computed(tmp_path / "a", key=None) == computed(tmp_path / "a", key=None) == [0, 1, 2]
    assert computed(tmp_path / "b", unrepeatable="it has hooks") == [0, 1, 2]
    computed(tmp_path / "c")
    for place, reason in (("b", "it has hooks"), ("b", None), ("c", "it has hooks")):
        with pytest.raises(ll.LensError, match="because it has hooks"):
            computed(tmp_path / place, unrepeatable=reason)
    assert computed(tmp_path / "c", overwrite=True, unrepeatable="it has hooks") == [0, 1, 2]
    assert not list(tmp_path.glob("*/shards/*/*"))


def test_training_on_another_device_is_another_run(tmp_path, monkeypatch):
    ll.train("0110", 2, 1, steps=1, job=ll.Job(tmp_path))
    monkeypatch.setattr(runs, "pick_device", torch.device)
    with pytest.raises(ll.LensError, match="differs in device"):
        ll.train("0110", 2, 1, steps=1, device="cuda", job=ll.Job(tmp_path))


def test_format_1_training_shards_are_recomputed(tmp_path):
    place = shutil.copytree(FORMAT_1 / "ablate", tmp_path / "ablate")
    (shard,) = shard_files(place)
    rerun = partial(ll.ablate_function, "x1 ^ x2", 3, 2, ["zero", "mean"], attention_rate=0.003, ladder=0.0)
    with pytest.raises(ll.LensError, match="differs in head_penalty, ladder"):
        rerun(job=ll.Job(place))
    # Given today's settings, the folder resumes, and trains into shards of its own.
    saved = json.loads((place / "run.json").read_text())
    saved["settings"] |= {"head_penalty": 0.0, "ladder": 0.0}
    (place / "run.json").write_text(json.dumps(saved))
    rerun(job=ll.Job(place))
    assert set(shard_files(place)) - {shard}


@pytest.mark.parametrize("name", ["code", "lower", "upper", "heads", "witness", "spare head"])
def test_an_atlas_shard_with_no_stamp_must_prove_itself(name, tmp_path):
    expected = ll.atlas(2, job=ll.Job(tmp_path)).arrays
    (shard,) = shard_files(tmp_path)
    arrays = load_arrays(shard, "shard")[0]
    if name == "spare head":
        arrays["heads"] = np.concatenate([arrays["heads"], arrays["heads"][:1]])
    else:
        arrays[name] = arrays[name][::-1]
    shard.write_bytes(encode_arrays("shard", arrays))
    np.testing.assert_equal(ll.atlas(2, job=ll.Job(tmp_path)).arrays, expected)


@dataclass
class Holder:
    value: object


def test_digests_follow_content():
    def long(middle):
        return np.concatenate([np.zeros(2000), [middle], np.zeros(2000)])

    forms = [
        lambda number: [long(number)],
        lambda number: Holder(torch.from_numpy(long(number))),
        lambda number: np.array([f"text {number}", None], dtype=object),
        lambda number: {"column": [pd.Timestamp(2020, 1, number), float("nan"), pd.NA, pd.NaT]},
        lambda number: (np.int64(number), Path("a"), range(3), {"b", "c"}),
    ]
    for form in forms:
        assert digest(form(1)) == digest(form(1)) != digest(form(2))
    for opaque in (object(), lambda: 0, pd.DataFrame({"a": [1]}), iter([1]), Holder(print)):
        with pytest.raises(ll.LensError, match="cannot be compared"):
            digest([opaque])


def test_digests_that_format_1_recorded_stand():
    settings = record.read_record(FORMAT_1 / "ablate")["settings"]
    assert digest(ll.BooleanFunction.parse("x1 ^ x2").table) == settings["data"]
    atlas = record.read_record(FORMAT_1 / "atlas")
    assert [f"atlas-{digest(atlas['settings'], 1)}"] == atlas["stages"]


def test_long_arrays_in_settings_are_compared_whole(tmp_path):
    layers = np.zeros(5000)
    computed(tmp_path, layers=layers)
    layers[2500] = 1
    with pytest.raises(ll.LensError, match="differs in layers"):
        computed(tmp_path, layers=layers)
