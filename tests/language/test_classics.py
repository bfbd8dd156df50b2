import pytest
import torch

import lnf_lens as ll
from lnf_lens.language import classics

TABLES = [ll.indirect_object_table, ll.three_name_table, ll.greater_than_table]


@pytest.mark.parametrize("table", TABLES)
def test_a_table_follows_its_seed_and_refuses_bad_counts(table):
    assert len(table(7)) == 7 and table(7).equals(table(7)) and not table(7).equals(table(7, seed=1))
    with pytest.raises(ll.LensError, match="count"):
        table(0)


def test_every_word_and_start_year_has_the_promised_tokens(gpt2):
    def pieces(text):
        return gpt2.tokenizer.tokenize(f" {text}")

    for word in [*classics.NAMES, *classics.PLACES, *classics.THINGS, *classics.EVENTS]:
        assert len(pieces(word)) == 1, word
    for year in [*classics.START_YEARS, *range(1201, 1800, 100)]:
        assert pieces(year) == [f"Ġ{year // 100}", f"{year % 100:02}"]


def test_only_the_second_mention_changes(gpt2):
    prompts = ll.Prompts.from_frame(gpt2, ll.indirect_object_table(200))
    other = prompts.paired()
    assert len(prompts.lengths.unique()) > 2
    assert torch.equal(prompts.tokens != other.tokens, prompts.locate("s2"))
    for name, expected in {"io": prompts.answers, "s1": prompts.foils, "s2": prompts.foils}.items():
        assert torch.equal(prompts.tokens[prompts.locate(name)], expected[:, 0])
        assert torch.equal(prompts.locate(name), other.locate(name))
    assert torch.equal(other.tokens[other.locate("s2")], prompts.answers[:, 0])
    assert torch.equal(prompts.index_of("after_s1"), prompts.index_of("s1") + 1)
    assert (prompts.index_of("io") < prompts.index_of("s1")).sum() == 100


def test_three_names_differ(gpt2):
    prompts = ll.Prompts.from_frame(gpt2, ll.three_name_table(50))
    names = torch.stack([prompts.tokens[prompts.locate(name)] for name in ("io", "s1", "s2")], 1)
    assert all(len(set(row)) == 3 for row in names.tolist())


def test_the_answers_are_the_later_years(gpt2):
    table = ll.greater_than_table(50)
    prompts = ll.Prompts.from_frame(gpt2, table, verbatim=True)
    assert torch.equal(prompts.tokens != prompts.paired().tokens, prompts.locate("year"))
    for row in table.itertuples():
        year = int(row.prompt.split()[6]) % 100
        assert [int(each) for each in row.answer] == list(range(year + 1, 100))
        assert [int(each) for each in row.foil] == list(range(year + 1))
