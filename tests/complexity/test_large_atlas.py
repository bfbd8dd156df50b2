"""An atlas that is too large to hold every proof, here at a small size."""

from pathlib import Path

import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens import limits
from lnf_lens.boolean.complexity.certificate import read_certificates
from lnf_lens.studies import atlas
from support.commands import read_csv, run

FIVE_BITS = Path(__file__).parents[2] / "examples" / "five-bit-atlas"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ATLAS_CLASSES", 500)
    monkeypatch.setattr(atlas, "_LARGE_SHARD_CLASSES", 300)
    monkeypatch.setattr(atlas, "_SHARD_FUNCTIONS", 2**13)
    ll.atlas(4, job=ll.Job(tmp_path))
    return tmp_path


def test_it_gives_the_counts_and_the_hardest_proofs(folder):
    assert read_csv(folder / "counts.csv")["functions"].tolist() == [2, 1880, 55692, 7960, 2]
    assert not (folder / "certificates.jsonl").exists()
    saved = ll.load(folder)
    bounds = saved.to_frame().set_index("truth_table")["upper"]
    hardest = list(read_certificates(folder / "hardest.jsonl"))
    assert len(hardest) == 100 and hardest == list(saved.certificates())
    assert all(certificate.lower == bounds[certificate.truth_table] for certificate in hardest)


def test_verify_needs_a_proof_of_every_class(folder, capsys):
    assert run("verify", folder) == 0
    assert "all 1,072 classes" in capsys.readouterr().out
    kept = (folder / "hardest.jsonl").read_text()
    (folder / "hardest.jsonl").write_text(kept.partition("\n")[2])
    assert run("verify", folder) == 1
    assert "does not hold this atlas's certificates" in capsys.readouterr().err
    next(folder.glob("shards/atlas-*/*.safetensors")).unlink()
    assert run("verify", folder) == 1
    assert "no proof for 268 of 1,072" in capsys.readouterr().err


def test_the_shipped_five_bit_atlas():
    """94,572 is the published count of threshold functions on five bits, with the two constants (OEIS A000609)."""
    counts = pd.read_csv(FIVE_BITS / "counts.csv")
    assert (counts["classes"].sum(), counts["functions"].sum()) == (9_340_584, 2**32)
    assert counts.query("upper <= 1")["functions"].sum() == 94_572
    assert (counts["lower"] == counts["upper"]).all()
    assert [each.upper - each.lower for each in read_certificates(FIVE_BITS / "hardest.jsonl")] == [0] * 100
