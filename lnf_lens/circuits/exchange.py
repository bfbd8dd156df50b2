"""Circuits as the JSON graphs of EAP-IG (hannamw/EAP-IG), which the MIB circuit track uses too.

Their edge `a5.h5->a8.h6<v>` is our path from `L5H5` to `L8H6.v`. Their score is (counterfactual − clean) times a
gradient. Taken of a loss, such as the negated logit difference, it has the sign of our estimate: positive is a drop.
A file doesn't say what its gradient was taken of, so scores are copied with their sign unchanged.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lnf_lens.circuits.graph import Graph
from lnf_lens.errors import LensError, check_range

_SIZES = ("n_layers", "n_heads", "d_model")
_MOST_PATHS = 20_000_000

_Names = tuple[str, str]  # ours, then theirs


def shape_of(graph: Graph) -> dict[str, Any]:
    """The model's shape, as a JSON graph's `cfg` has it."""
    return {size: getattr(graph, size) for size in _SIZES} | {"parallel_attn_mlp": graph.parallel}


def fits_in_json(graph: Graph) -> bool:
    """A JSON graph has no positions, and lists every path of the model."""
    return graph.places is None and _about_how_many_paths(shape_of(graph)) <= _MOST_PATHS


def _about_how_many_paths(shape: Mapping[str, Any]) -> int:
    senders = shape["n_layers"] * (shape["n_heads"] + 1)
    receivers = shape["n_layers"] * (3 * shape["n_heads"] + 1)
    return senders * receivers // 2


def _checked_shape(config: Mapping[str, Any]) -> dict[str, Any]:
    for size in _SIZES:
        check_range(f"the graph's {size}", config.get(size), 1, 1_000_000)
    if config.get("parallel_attn_mlp") not in (True, False):
        raise LensError("the graph's parallel_attn_mlp must be true or false")
    shape = {size: int(config[size]) for size in _SIZES}
    if _about_how_many_paths(shape) > _MOST_PATHS:
        raise LensError(f"an EAP-IG graph lists every path, and this model has more than the limit of {_MOST_PATHS:,}")
    return shape | {"parallel_attn_mlp": bool(config["parallel_attn_mlp"])}


def _edges(shape: Mapping[str, Any]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Every edge of the model by its name, with our sender and receiver."""

    def joined(senders: list[_Names], receivers: list[_Names]) -> Iterator[tuple[str, tuple[str, str]]]:
        for sender, parent in senders:
            for receiver, child in receivers:
                yield f"{parent}->{child}", (sender, receiver)

    earlier = [("embed", "input")]
    for layer in range(shape["n_layers"]):
        heads = [(f"L{layer}H{head}", f"a{layer}.h{head}") for head in range(shape["n_heads"])]
        mlp = (f"MLP{layer}", f"m{layer}")
        ports = [(f"{ours}.{port}", f"{theirs}<{port}>") for ours, theirs in heads for port in "qkv"]
        yield from joined(earlier, ports)
        yield from joined(earlier if shape["parallel_attn_mlp"] else earlier + heads, [mlp])
        earlier = [*earlier, *heads, mlp]
    yield from joined(earlier, [("logits", "logits")])


def graph_json(frame: pd.DataFrame, shape: Mapping[str, Any]) -> dict[str, Any]:
    """What EAP-IG's `Graph.from_json` reads: every node and edge, with the frame's paths marked `in_graph`.

    `shape` has n_layers, n_heads, d_model and parallel_attn_mlp. An edge's `score` is the path's `estimate`, and 0
    where there is none, as in their unscored graphs.
    """
    if "position" in frame:
        raise LensError("an EAP-IG graph has no positions; find the circuit without by_position to write one")
    config = _checked_shape(shape)
    estimates = frame["estimate"].astype(float) if "estimate" in frame else [0.0] * len(frame)
    paths = zip(frame["sender"], frame["receiver"], strict=True)
    unwritten = dict(zip(paths, estimates, strict=True))
    nodes, edges = {}, {}
    for name, path in _edges(config):
        kept = path in unwritten
        score = unwritten.pop(path, 0.0)
        if math.isinf(score):
            raise LensError(f"the estimate from {path[0]} to {path[1]} is infinite, which JSON can't hold")
        edges[name] = {"score": 0.0 if math.isnan(score) else score, "in_graph": kept}
        for node in name.partition("<")[0].split("->"):
            if kept or node not in nodes:
                nodes[node] = {"in_graph": kept}
    if unwritten:
        sender, receiver = next(iter(unwritten))
        raise LensError(f"a model of this shape has no path from {sender!r} to {receiver!r}")
    nodes["logits"] = {"in_graph": True}
    return {"cfg": config, "nodes": nodes, "edges": edges}


def _check_graph(graph: Any) -> None:
    if not isinstance(graph, dict) or not all(isinstance(graph.get(key), dict) for key in ("cfg", "nodes", "edges")):
        raise LensError("not an EAP-IG graph: it must be a JSON object that holds the objects cfg, nodes and edges")
    for name, node in graph["nodes"].items():
        if not isinstance(node, dict):
            raise LensError(f"the graph's node {name!r} must be an object with in_graph")
        if "neurons" in node or "neurons_scores" in node:
            raise LensError("this graph is of neurons, and a circuit is of whole paths; export it at the edge level")
    for name, edge in graph["edges"].items():
        flagged = isinstance(edge, dict) and isinstance(edge.get("in_graph", False), bool)
        if not flagged or not isinstance(edge.get("score", 0), int | float):
            raise LensError(f"the graph's edge {name!r} must have a number as score, and true or false as in_graph")


def frame_of_graph(graph: Any) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The paths that are in an EAP-IG graph (sender, receiver, estimate), largest first, and the model's shape.

    A MIB importances file has scores but no edge in the graph. It is a ranking and no circuit: all of its paths come
    back, with a further column `rank` that counts from 1, so that `frame.head(128)` is a circuit.
    """
    _check_graph(graph)
    shape = _checked_shape(graph["cfg"])
    edges = graph["edges"]
    paths = {name: path for name, path in _edges(shape) if name in edges}
    if unknown := edges.keys() - paths.keys():
        raise LensError(f"the graph has the edge {min(unknown)!r}, which a model of its cfg lacks")
    kept = [name for name in paths if edges[name].get("in_graph")]
    is_ranking = not kept and any(edge.get("score") for edge in edges.values())
    if not kept and not is_ranking and any("score" in node for node in graph["nodes"].values()):
        raise LensError("this graph scores nodes and keeps no edge; choose its circuit with apply_topn, then export it")
    rows = [(*paths[name], edges[name].get("score", math.nan)) for name in (paths if is_ranking else kept)]
    frame = pd.DataFrame(rows, columns=["sender", "receiver", "estimate"]).astype({"estimate": float})
    frame = frame.sort_values("estimate", key=abs, ascending=False, kind="stable", ignore_index=True)
    if is_ranking:
        frame["rank"] = frame.index + 1
    return frame, shape
