"""`find_circuit` with its defaults gives the published circuits of GPT-2. Each search takes minutes."""

import pytest

import lnf_lens as ll

pytestmark = pytest.mark.replicate

# Wang et al. 2023.
HEAD_CLASSES = {
    "name mover": {"L9H6", "L9H9", "L10H0"},
    "negative name mover": {"L10H7", "L11H10"},
    "S-inhibition": {"L7H3", "L7H9", "L8H6", "L8H10"},
    "induction": {"L5H5", "L5H8", "L5H9", "L6H9"},
    "duplicate token": {"L0H1", "L0H10", "L3H0"},
}


def senders(circuit):
    return set(circuit.to_frame()["sender"])


def test_the_indirect_object_circuit_has_a_head_of_each_class(gpt2):
    table = ll.indirect_object_table(200)[["prompt", "answer", "foil", "counterfactual", "group"]]
    found = senders(ll.find_circuit(gpt2, ll.Prompts.from_frame(gpt2, table), 128))
    assert [name for name, heads in HEAD_CLASSES.items() if not heads & found] == []


def test_the_greater_than_circuit_has_the_head_and_mlps_of_hanna_et_al(gpt2):
    prompts = ll.Prompts.from_frame(gpt2, ll.greater_than_table(200), verbatim=True)
    found = senders(ll.find_circuit(gpt2, prompts, 128, metric="prob_diff"))
    assert {"L9H1", "MLP8", "MLP9", "MLP10", "MLP11"} <= found
