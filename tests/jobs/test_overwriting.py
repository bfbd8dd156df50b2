"""A folder loses nothing: not a finished run, and not a user's file."""

import errno
import itertools
import json
import os
import shutil
import tempfile

import numpy as np
import pytest

import lnf_lens as ll
from lnf_lens.jobs.outputs import usual_outputs
from lnf_lens.jobs.store import encode_arrays
from support import tiny
from support.commands import ROOT, run, snapshot


def small_run(folder, bits, overwrite=True, stop_at=None):
    """Saves an atlas that only says its `bits`, beside two tables. Returns the shards that it computed."""
    numbers = []

    def work(number):
        if number == stop_at:
            raise KeyboardInterrupt
        numbers.append(number)
        return {"bits": np.array([bits])}

    with (job := ll.Job(folder, overwrite=overwrite)).running("atlas", lambda: {"bits": bits}):
        assert [shard["bits"].item() for shard in job.map("atlas", work, range(3), "key")] == [bits] * 3
        job.write("atlas.csv", str(bits).encode)
        job.write("atlas.safetensors", lambda: encode_arrays("atlas", {}, {"bits": bits}))
        job.write(f"only-{bits}.csv", str(bits).encode)
    return numbers


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in snapshot(folder)}


def test_a_kill_at_any_step_leaves_one_whole_run(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    folder, copies, copying = tmp_path / "run", [], []
    small_run(folder, 1)
    small_run(tmp_path / "fresh", 2)

    def after_a_copy(step):
        def copy_then_step(*arguments, **options):
            if not copying:
                copying.append(True)
                copies.append(shutil.copytree(folder, tmp_path / f"killed-{len(copies)}"))
                copying.clear()
            return step(*arguments, **options)

        return copy_then_step

    # A copy made just before a step is what a kill there would leave.
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        small_run(folder, 2)

    seen = []
    for copy in copies:
        seen.append(ll.load(copy).bits)
        assert ll.load(copy / "atlas.safetensors").bits == seen[-1]
        tables = [path.read_text() for path in copy.glob("*.csv")]
        assert tables == ["1", "1"] if seen[-1] == 1 else len(set(tables)) <= 1
        finished = json.loads((folder / "run.json").read_text()) == recorded(copy)
        recomputed = small_run(copy, 2)
        assert seen[-1] == 1 or finished or not recomputed
        assert contents(copy) == contents(tmp_path / "fresh")
    assert [bits for bits, _ in itertools.groupby(seen)] == [1, 2]


def recorded(folder):
    return json.loads((folder / "run.json").read_text()) if (folder / "run.json").exists() else None


@pytest.mark.parametrize("earlier", [None, 1, 2])
def test_an_interrupted_overwrite_resumes_and_a_finished_one_is_recomputed(earlier, tmp_path):
    if earlier:
        small_run(tmp_path, earlier)
    with pytest.raises(KeyboardInterrupt):
        small_run(tmp_path, 2, stop_at=2)
    with pytest.raises(KeyboardInterrupt):
        small_run(tmp_path, 3, stop_at=0)
    assert not earlier or ll.load(tmp_path).bits == earlier
    assert small_run(tmp_path, 2) == [2]
    assert small_run(tmp_path, 2) == [0, 1, 2]


def test_an_overwrite_that_fails_keeps_the_finished_run(lm, tmp_path):
    prompts = ll.Prompts.from_frame(lm, tiny.frame())
    ll.ablate_model(lm, prompts, job=ll.Job(tmp_path))
    before = snapshot(tmp_path)
    with pytest.raises(ll.LensError, match="layer"):
        ll.ablate_model(lm, prompts, layers=[99], job=ll.Job(tmp_path, overwrite=True))
    assert snapshot(tmp_path) == before
    assert sorted(recorded(tmp_path)["outputs"]) == sorted(usual_outputs("ablate", language=True))


def test_an_edited_output_is_the_users(tmp_path):
    small_run(tmp_path, 1)
    (tmp_path / "only-1.csv").write_text("mine")
    small_run(tmp_path, 2)
    (tmp_path / "atlas.csv").write_text("mine")
    for overwrite in (False, True):
        with pytest.raises(ll.LensError, match=r"atlas\.csv has changed"):
            small_run(tmp_path, 2, overwrite)
    assert (tmp_path / "only-1.csv").read_text() == (tmp_path / "atlas.csv").read_text() == "mine"


def test_a_result_saved_over_an_output_is_the_users_and_a_damaged_one_is_rewritten(lm, tmp_path):
    prompts, path = ll.Prompts.from_frame(lm, tiny.frame()), tmp_path / "effects.safetensors"
    ll.sweep_heads(lm, prompts, job=ll.Job(tmp_path))
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        path.write_bytes(damaged)
        ll.sweep_heads(lm, prompts, job=ll.Job(tmp_path))
        assert path.read_bytes() == whole
    ll.load(path).select(layer=0).save(path)
    edited = path.read_bytes()
    for overwrite in (False, True):
        with pytest.raises(ll.LensError, match=r"effects\.safetensors has changed"):
            ll.sweep_heads(lm, prompts, job=ll.Job(tmp_path, overwrite=overwrite))
    assert path.read_bytes() == edited != whole


def test_a_file_under_an_unforeseen_name_is_kept_and_so_is_the_work(tmp_path):
    small_run(tmp_path, 1)
    (tmp_path / "only-2.csv").write_text("mine")
    with pytest.raises(ll.LensError, match="not from this run"):
        small_run(tmp_path, 2)
    assert ll.load(tmp_path).bits == 1
    (tmp_path / "only-2.csv").rename(tmp_path / "mine.csv")
    assert small_run(tmp_path, 2) == []


@pytest.mark.parametrize(
    "damage",
    [b"", b"{}", b'{"kind": "atl', b"\xff", {"outputs": None}, {"settings": []}, {"stages": [".."]}, {"kind": []}],
)
def test_overwrite_is_the_way_out_of_a_damaged_record(damage, tmp_path):
    ll.atlas(1, job=ll.Job(tmp_path))
    text = damage if isinstance(damage, bytes) else json.dumps(recorded(tmp_path) | damage).encode()
    (tmp_path / "run.json").write_bytes(text)
    before = contents(tmp_path)
    for call in (lambda: ll.load(tmp_path), lambda: small_run(tmp_path, 2, overwrite=False)):
        with pytest.raises(ll.LensError, match=r"damaged.*--overwrite"):
            call()
    small_run(tmp_path, 2)
    assert ll.load(tmp_path).bits == 2 and contents(tmp_path / "damaged-run-1") == before


def test_another_programs_run_json_is_kept(tmp_path):
    (tmp_path / "run.json").write_text('{"learning_rate": 1}')
    with pytest.raises(ll.LensError, match="not written by lnf_lens"):
        small_run(tmp_path, 1)


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What a command says in refusing, which it must do before it loads a model or searches."""

    def too_late(*arguments, **options):
        raise AssertionError("the work began")

    def refused(*arguments):
        with monkeypatch.context() as patch:
            for name in ("load_model", "head_complexity", "probe_study", "ablate_function"):
                patch.setattr(ll, name, too_late)
            assert run(*arguments) == 1
        return capsys.readouterr().err

    return refused


def test_inputs_are_never_written_over(lm, tmp_path, refusal):
    users, ours, model = (tmp_path / name for name in ("users", "ours", "model"))
    users.mkdir(), model.mkdir()
    tiny.frame().to_csv(users / "prompts.csv", index=False)
    ll.ablate_model(lm, ll.Prompts.from_frame(lm, tiny.frame()), job=ll.Job(ours))
    (tmp_path / "link.csv").symlink_to(ours / "prompts.csv")
    for name in ("heads.csv", "flips.csv"):
        (model / name).write_text("x1,output\n0,1\n1,0\n")
    (users / "heads.csv").write_text(
        "past,present,past_paraphrase,present_paraphrase\n"
        "Ann drove us home.,Ann drives us home.,We were driven home.,We are driven home.\n"
    )
    before = snapshot(tmp_path)
    for *command, out in (
        ("ablate", "--model", model, "--data", users / "prompts.csv", users),
        ("ablate", "--model", model, "--data", ours / "prompts.csv", ours),
        ("ablate", "--model", model, "--data", tmp_path / "link.csv", ours),
        ("ablate", "--model", model, model),
        ("tense", "--model", model, model),
        ("tense", "--model", model, "--sentences", users / "heads.csv", users),
        ("ablate", "--function", model / "heads.csv", model),
        ("probe", "--function", model / "flips.csv", model),
    ):
        assert "is an input" in refusal(*command, "--out", out, "--overwrite")
    assert "own file" in refusal("certify", model / "heads.csv", "--out", model / "heads.csv", "--overwrite")
    assert snapshot(tmp_path) == before


def test_an_unusable_out_shows_before_the_work(tmp_path, refusal, monkeypatch):
    def read_only(**options):
        raise OSError(errno.EROFS, "Read-only file system")

    (tmp_path / "file").write_text("mine")
    commands = [("ablate",), ("ablate", "--model", "m"), ("tense", "--model", "m"), ("probe", "--function", "0110")]
    for command in commands:
        assert "not a folder" in refusal(*command, "--out", tmp_path / "file")
    assert "is a folder" in refusal("certify", "0110", "--out", tmp_path, "--overwrite")
    for command in [*commands, ("certify", "0110")]:
        assert "not a folder" in refusal(*command, "--out", tmp_path / "file/below")
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "TemporaryFile", read_only)
            assert "Read-only" in refusal(*command, "--out", tmp_path / "new/below")


def test_the_foreseen_outputs_are_the_written_ones(tmp_path):
    ll.atlas(2, job=ll.Job(tmp_path))
    assert sorted([*recorded(tmp_path)["outputs"], "hardest.jsonl"]) == sorted(usual_outputs("atlas", language=False))
    released = recorded(ROOT / "tests/saved/v1/ablate")["outputs"]
    assert sorted(released) == sorted(usual_outputs("ablate", language=False))
