"""Saved files open whole wherever they are read, or are refused."""

import json

import numpy as np
import pytest

import lnf_lens as ll
from lnf_lens.jobs.store import encode_arrays, load_arrays
from support.commands import run


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ll.atlas(2, job=ll.Job(folder / "atlas"))
    return folder, ll.ablate_function(seeds=2, job=ll.Job(folder / "ablate"))


@pytest.mark.parametrize("name", ["ablate/effects", "ablate/runs", "ablate/study", "atlas/atlas"])
def test_a_flipped_bit_is_noticed(name, saved, tmp_path):
    whole, random = (saved[0] / f"{name}.safetensors").read_bytes(), np.random.default_rng(0)
    for place in [*random.integers(len(whole), size=60), *range(0, 200, 3)]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << int(random.integers(8))
        (tmp_path / "file.safetensors").write_bytes(flipped)
        with pytest.raises(ll.LensError):
            ll.load(tmp_path / "file.safetensors")


def test_figures_open_whole_whichever_plotly_saved_them(saved, tmp_path):
    folder, ablation = saved
    details = load_arrays(folder / "ablate/study.safetensors", "study")[1]
    stored = [item for section in details["sections"] for item in section[2] if "figure" in item]
    for item in stored:
        figure = json.loads(item["figure"])
        assert not figure["layout"].get("template")
        figure["layout"]["template"] = {"data": {"scatterofanotherversion": [{}]}}
        item["figure"] = json.dumps(figure)
    (tmp_path / "study.safetensors").write_bytes(encode_arrays("study", {}, details))
    opened = ll.load(tmp_path / "study.safetensors").figures
    assert [json.loads(each.to_json()) for each in opened] == [
        json.loads(each.to_json()) for each in ablation.study.figures
    ]
    np.testing.assert_array_equal(opened[0].data[0].z, ablation.plot().data[0].z)


def test_numpy_numbers_are_saved_as_numbers(tmp_path):
    (tmp_path / "file").write_bytes(encode_arrays("labels", {}, [np.int64(3), np.float32(0.5), np.bool_(False)]))
    assert load_arrays(tmp_path / "file", "labels")[1] == [3, 0.5, False]


def test_a_tilde_is_the_home_folder(saved, tmp_path, monkeypatch):
    home, elsewhere, ablation = tmp_path / "home", tmp_path / "elsewhere", saved[1]
    elsewhere.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(elsewhere)
    runs = ll.train("0110", 2, 1, steps=1, job=ll.Job("~/runs"))
    assert run("certify", "0110", "--out", "~/proof.json") == run("verify", "~/proof.json") == 0
    for result in (runs, ablation.effects, ll.load("~/proof.json")):
        result.save("~/saved")
        assert type(result).load("~/saved").to_frame().shape == result.to_frame().shape
    ablation.study.save_report("~/report.html")
    assert {path.name for path in home.iterdir()} == {"runs", "proof.json", "saved", "report.html"}
    assert not list(elsewhere.iterdir())
