import json

import pandas as pd
import pytest

from lnf_lens.circuits.exchange import frame_of_graph, graph_json
from lnf_lens.errors import LensError

SHAPE = {"n_layers": 2, "n_heads": 2, "d_model": 8, "parallel_attn_mlp": False}
ROWS = [("embed", "L0H1.k", -3.0), ("L0H1", "MLP0", 2.0), ("MLP0", "logits", 1.0)]
FRAME = pd.DataFrame(ROWS, columns=["sender", "receiver", "estimate"])


def test_a_circuit_is_written_in_their_names_and_comes_back():
    graph = json.loads(json.dumps(graph_json(FRAME, SHAPE)))
    kept = {name: edge["score"] for name, edge in graph["edges"].items() if edge["in_graph"]}
    assert kept == {"input->a0.h1<k>": -3, "a0.h1->m0": 2, "m0->logits": 1}
    assert {name for name, node in graph["nodes"].items() if node["in_graph"]} == {"input", "a0.h1", "m0", "logits"}
    frame, shape = frame_of_graph(graph)
    assert frame.equals(FRAME) and shape == SHAPE
    assert frame_of_graph(graph_json(FRAME[:0], SHAPE))[0].empty


@pytest.mark.parametrize(("parallel", "count"), [(False, 32_491), (True, 32_491 - 144)])
def test_every_edge_of_gpt2_is_listed(parallel, count):
    graph = graph_json(FRAME[:0], SHAPE | {"n_layers": 12, "n_heads": 12, "parallel_attn_mlp": parallel})
    assert (len(graph["nodes"]), len(graph["edges"])) == (158, count)


def test_importances_are_a_ranking():
    graph = graph_json(FRAME, SHAPE)
    for edge in graph["edges"].values():
        edge["in_graph"] = False
    frame, _ = frame_of_graph(graph)
    assert list(frame["rank"]) == list(range(1, 47))
    assert frame.head(3).drop(columns="rank").equals(FRAME)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"edges": []}, "not an EAP-IG graph"),
        ({"cfg": {}}, "n_layers"),
        ({"nodes": {"m0": {"neurons": [True]}}}, "neurons"),
        ({"nodes": {"m0": {"score": 1}}, "edges": {}}, "scores nodes"),
        ({"edges": {"m1->m0": {"score": 1}}}, "m1->m0"),
        ({"edges": {"m0->m1": {"score": "1"}}}, "a number"),
    ],
)
def test_bad_graphs_are_refused(change, cause):
    with pytest.raises(LensError, match=cause):
        frame_of_graph(graph_json(FRAME, SHAPE) | change)


def test_what_the_format_cannot_hold_is_refused():
    with pytest.raises(LensError, match="no positions"):
        graph_json(FRAME.assign(position="last"), SHAPE)
    with pytest.raises(LensError, match="no path from 'L0H1' to 'MLP0'"):
        graph_json(FRAME, SHAPE | {"parallel_attn_mlp": True})
