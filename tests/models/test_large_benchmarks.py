"""The benchmarks of narrow storage, at a tiny shape."""

import json

import torch
from safetensors.torch import load_file

from lnf_lens.benchmarks import large
from tests.support import tiny

SHAPE = {**tiny.GROUPED, "vocab_size": 128}


def test_a_made_up_checkpoint_is_sharded_and_swept(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(large, "_SHARD_BYTES", 20_000)
    size = large.write_checkpoint(tmp_path, SHAPE)
    shards = [load_file(file) for file in tmp_path.glob("*.safetensors")]
    weights = [weight for shard in shards for weight in shard.values()]
    assert len(shards) > 1
    assert {weight.dtype for weight in weights} == {torch.bfloat16}
    assert sum(weight.nbytes for weight in weights) == size

    large._sweep_and_report(str(tmp_path), 2)
    report = json.loads(capsys.readouterr().out)
    assert report["heads"] == 12
    assert report["peak GB"] > size / 1e9


def test_the_comparison_shows_the_rounding_of_a_float32_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(large, "random_prompts", lambda model, *_: large.Prompts.from_frame(model, tiny.frame()))
    (row,) = large.storage(str(tiny.save("llama", tmp_path)), 4)
    assert 1e-4 < row["largest difference"] < 0.2 * row["largest drop"]
