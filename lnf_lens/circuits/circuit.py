"""A circuit as a thing to use: evaluate it, edit it, compare it, draw it and save it."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lnf_lens import limits
from lnf_lens.circuits.exchange import frame_of_graph, graph_json, shape_of
from lnf_lens.circuits.faithfulness import Faithfulness, evaluate, next_token_logits
from lnf_lens.circuits.fit import check_places
from lnf_lens.circuits.graph import Graph, Paths
from lnf_lens.circuits.places import in_reading_order, listed_positions, positions_in
from lnf_lens.circuits.ranking import best_paths
from lnf_lens.circuits.task import Rows, Task, Worker, left_out_sentence
from lnf_lens.engine.metrics import NAMED, Metric, MetricLike, choose_metric
from lnf_lens.errors import LensError, check_range
from lnf_lens.jobs.store import encode_arrays, load_arrays, write_atomically
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.paths import expanded
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.report import figures
from lnf_lens.report.display import Shown, with_interval
from lnf_lens.report.graph import circuit_figure
from lnf_lens.tables.read import tidy_name

CIRCUIT_FILE = "circuit.safetensors"
_NAMES = {
    "sender": (re.compile(r"embed|L\d{1,6}H\d{1,6}|MLP\d{1,6}"), "'embed', 'L9H9' or 'MLP3'"),
    "receiver": (re.compile(r"logits|L\d{1,6}H\d{1,6}\.[qkv]|MLP\d{1,6}"), "'L9H9.q', 'MLP3' or 'logits'"),
}
_ARRAYS = ("ranking", "estimates", "found_on", "held_out", "left_out")


@dataclass(frozen=True, eq=False)
class Search:
    """How a circuit was found. `ranking` and `estimates` cover every path, and the last three number the prompts."""

    graph: Graph
    metric: str
    ranking: Paths
    estimates: Float[np.ndarray, " path"]
    curve: pd.DataFrame
    found_on: Rows
    held_out: Rows
    left_out: Rows


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Shown):
    """Some of a model's paths. Run as a circuit, every other path carries what it does on the counterfactual.

    >>> circuit = ll.find_circuit(lm, prompts, paths=128)
    >>> frame = circuit.to_frame()
    >>> ll.Circuit.from_frame(frame[frame["sender"] != "L9H9"]).evaluate(lm, other_prompts)
    """

    _frame: pd.DataFrame
    # The named positions, for a circuit by position.
    positions: tuple[str, ...] | None = None
    search: Search | None = None
    # True where the positions are only those that the frame mentions, as after a trip through a CSV file.
    _positions_guessed: bool = False
    # The model's sizes, for a circuit that was read from a JSON graph.
    _json_shape: dict[str, Any] | None = None

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, positions: Sequence[str] | None = None) -> "Circuit":
        """From a row for each path, with `sender`, `receiver` and perhaps `position`. Other columns are kept.

        A gap such as "source..last" lies between two neighbours among `positions`, which the picture shows in this
        order. They default to those of the result that the frame came from. A CSV file loses these, and leaves the ones
        that the frame mentions; running the circuit is then refused if another position could change its meaning.

        >>> ll.Circuit.from_frame(ll.attribute(lm, prompts).to_frame().head(200))
        """
        if not isinstance(frame, pd.DataFrame):
            raise LensError(f"expected a pandas DataFrame, not a {type(frame).__name__}")
        known = frame.attrs.get("positions") if positions is None else listed_positions("positions", positions)
        frame = frame.rename(columns=tidy_name).reset_index(drop=True)
        if frame.columns.has_duplicates:
            raise LensError(f"the frame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}")
        for column in _NAMES:
            frame[column] = _tidy_parts(frame, column)
        if "position" not in frame:
            return cls(frame.drop_duplicates(list(_NAMES), ignore_index=True))
        if frame["position"].isna().any():
            raise LensError("a circuit by position needs a position in every row")
        frame["position"] = frame["position"].astype(str)
        mentioned = positions_in(frame["position"])
        named = tuple(known or mentioned)
        if unknown := set(mentioned) - {*named, "last"}:
            raise LensError(f"the position {unknown.pop()!r} is not among this circuit's: {', '.join(named)}")
        return cls(frame.drop_duplicates([*_NAMES, "position"], ignore_index=True), named, _positions_guessed=not known)

    def to_frame(self) -> pd.DataFrame:
        """A row for each path, the most needed first.

        `estimate` is from the prompts that the circuit was found on. `exact` is the drop from patching that one path in
        the whole model, on the held-out prompts.
        """
        frame = self._frame.copy()
        frame.attrs = {"positions": list(self.positions)} if self.positions and not self._positions_guessed else {}
        return frame

    def __len__(self) -> int:
        return len(self._frame)

    @property
    def _found(self) -> Search:
        if self.search is None:
            raise LensError(
                "this circuit did not come from find_circuit, so it has no ranking, curve or held-out prompts"
            )
        return self.search

    @property
    def curve(self) -> pd.DataFrame:
        """Faithfulness on the held-out prompts by size, for the `ranking`s "learned", "estimates" and "random"."""
        return self._found.curve.copy()

    @property
    def held_out(self) -> list[int]:
        """The numbers of the prompts that played no part in finding it, for `prompts.take`."""
        return self._found.held_out.tolist()

    @property
    def left_out(self) -> list[int]:
        """The numbers of the prompts whose counterfactuals have another length."""
        return self._found.left_out.tolist()

    def resized(self, paths: int) -> "Circuit":
        """The circuit of another size from the same ranking.

        >>> circuit.resized(32).plot()
        """
        found = self._found
        check_range("paths", paths, 1, limits.ATTRIBUTED_PARTS)
        kept = best_paths(found.graph, found.ranking, paths)
        return Circuit(found.graph.frame(kept).assign(estimate=found.estimates[kept]), self.positions, found)

    def _on(self, task: Task, metric: Metric) -> tuple[Worker, Paths]:
        places = None
        if self.positions is not None:
            places = self._frame["position"].unique().tolist()
            check_places(task, places, self.positions, self._positions_guessed)
        graph = Graph.of(task.adapter, places)
        self._check_shape(graph)
        return task.worker(metric, graph, self.positions), graph.numbers(self._frame)

    @property
    def _shape(self) -> dict[str, Any] | None:
        """The sizes of the circuit's model. A frame doesn't tell them."""
        return shape_of(self.search.graph) if self.search else self._json_shape

    def _check_shape(self, graph: Graph) -> None:
        own = self._shape
        if own and (own["n_layers"], own["n_heads"]) != (graph.n_layers, graph.n_heads):
            raise LensError(
                f"this circuit is of a model with {own['n_layers']} layers of {own['n_heads']} heads, and this one has "
                f"{graph.n_layers} of {graph.n_heads}; to use the paths anyway, pass its frame to Circuit.from_frame"
            )

    def evaluate(
        self, model: Model, prompts: Prompts, metric: MetricLike | None = None, without: bool = False
    ) -> Faithfulness:
        """How much of the model's behaviour on these prompts the circuit keeps or, with `without`, all the rest keeps.

        `metric` defaults by the prompts, whichever one the circuit was found with.

        >>> circuit.evaluate(lm, other_prompts).to_frame()
        """
        task = Task(model, prompts)
        if metric is None and not prompts.has_answers:
            metric = "kl"
        worker, paths = self._on(task, choose_metric(prompts, metric))
        return evaluate(task, worker, [paths], task.usable, without)[0]

    def logits(self, model: Model, prompts: Prompts, without: bool = False) -> Float[Tensor, "example vocab"]:
        """The next token's logits, with the model run as the circuit or `without` it. A row that is left out is NaN.

        >>> lm.tokenizer.batch_decode(circuit.logits(lm, prompts).argmax(1, keepdim=True))
        """
        task = Task(model, prompts)
        worker, paths = self._on(task, NAMED["kl"])
        found = task.per_example("running", worker, partial(next_token_logits, paths, without), task.usable, runs=2)
        logits = np.full((len(prompts), found["logits"].shape[1]), np.nan, found["logits"].dtype)
        logits[task.usable] = found["logits"]
        return torch.from_numpy(logits)

    def compare(self, other: "Circuit") -> "Comparison":
        """The paths that two circuits share, and those that only one has. Positions count only if both have them.

        >>> circuit.compare(other_circuit).overlap
        """
        if not isinstance(other, Circuit):
            raise LensError(f"expected a Circuit, not a {type(other).__name__}")
        keys = [*_NAMES, *(["position"] if self.positions and other.positions else [])]
        first, second = (each._frame[keys].drop_duplicates() for each in (self, other))
        merged = first.merge(second, how="outer", indicator="in")
        names = {"left_only": "first", "right_only": "second", "both": "both"}
        return Comparison(merged.assign(**{"in": merged["in"].astype(str).map(names)}))

    def plot(self, effect: str | None = None) -> figures.Figure:
        """The layered graph. `effect` is the column that gives widths and colours: by default `exact`, or `estimate`.

        >>> circuit.plot().show()
        """
        if effect is None:
            complete = [
                name for name in ("exact", "estimate") if name in self._frame and self._frame[name].notna().all()
            ]
            effect = complete[0] if complete else None
        elif effect not in self._frame.select_dtypes("number"):
            raise LensError(f"this circuit has no column of numbers named {effect!r}")
        label = f"{effect} drop in {self.search.metric}" if self.search else str(effect or "")
        return circuit_figure(self._frame, effect, label, self._places_in_order())

    def _places_in_order(self) -> Sequence[str]:
        if self.positions is None:
            return ()
        if self.search and self.search.graph.places:
            return self.search.graph.places
        return in_reading_order(self._frame["position"], self.positions)

    def plot_curve(self, measure: str = "kl_explained") -> figures.Figure:
        """`curve` as lines, for "kl_explained" or "recovered".

        >>> circuit.plot_curve("recovered").show()
        """
        labels = {"kl_explained": "share of the KL explained", "recovered": f"share of {self._found.metric} recovered"}
        if measure not in labels:
            raise LensError(f"unknown measure {measure!r}; choose from {', '.join(labels)}")
        curve = self.curve.rename(columns={f"{measure}_low": "low", f"{measure}_high": "high"})
        figure = figures.lines(curve, "paths", measure, labels[measure], "ranking")
        return figure.update_xaxes(type="log", dtick=None, tickvals=curve["paths"].unique())

    def findings(self) -> list[str]:
        """What was found, in words."""
        found = self.search
        if found is None or len(self) not in set(found.curve["paths"]):
            return [f"A circuit of {len(self):,} paths."]
        rows = found.curve[found.curve["paths"] == len(self)].set_index("ranking")
        ours = rows.loc["learned"]
        whole = np.array_equal(found.held_out, found.found_on)

        def share(name: str) -> str:
            # A mean over all the inputs is exact.
            low, high = (np.nan, np.nan) if whole else (ours[f"{name}_low"], ours[f"{name}_high"])
            return with_interval(ours[name], low, high, ".0%")

        kl, recovered = share("kl_explained"), share("recovered")
        tested_on = f"all {len(found.held_out):,} inputs" if whole else f"{len(found.held_out):,} held-out prompts"
        sentences = [
            f"On {tested_on}, these {len(self):,} of {found.graph.path_count:,} paths explain {kl} of the KL between "
            f"the prompts and their counterfactuals. Their share of the gap in {found.metric} is {recovered}.",
            f"As many of the largest estimates explain {rows['kl_explained']['estimates']:z.0%} of the KL, and as many "
            f"random connected paths {rows['kl_explained']['random']:z.0%}.",
        ]
        if not whole and np.isnan(ours["kl_explained_low"]):
            sentences.append("Those prompts are too few, or too unlike, for an interval, so the shares mean little.")
        elif not whole and np.isnan(ours["recovered_low"]):
            sentences.append(f"The gap in {found.metric} can't be told from zero there, so its share means little.")
        if len(found.left_out):
            total = len({*found.found_on, *found.held_out, *found.left_out})
            sentences.append(left_out_sentence(found.left_out, total))
        return sentences

    def _preview(self) -> tuple[str, pd.DataFrame]:
        return " ".join(self.findings()), self._frame.drop(columns=["low", "high"], errors="ignore").head(10)

    def to_json(self, path: str | Path, model: Model | None = None) -> None:
        """Write the JSON graph that EAP-IG and MIB read. A circuit from a frame needs the `model` for its shape.

        >>> circuit.to_json("circuit.json")
        """
        write_atomically(path, json.dumps(self.graph_json(model)).encode())

    def graph_json(self, model: Model | None = None) -> dict[str, Any]:
        """What `to_json` writes."""
        if model is not None:
            graph = Graph.of(adapt(model))
            self._check_shape(graph)
            return graph_json(self._frame, shape_of(graph))
        if self._shape is None:
            raise LensError("the graph lists all of the model's paths, so give the model too: to_json(path, lm)")
        return graph_json(self._frame, self._shape)

    @classmethod
    def from_json(cls, path: str | Path, paths: int | None = None) -> "Circuit":
        """Read a JSON graph of EAP-IG or MIB. Of a file with only scores, take the `paths` largest.

        >>> ll.Circuit.from_json("circuit.json").evaluate(lm, prompts)
        """
        try:
            if expanded(path).stat().st_size > limits.FILE_BYTES:
                raise LensError(f"it is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
            frame, shape = frame_of_graph(json.loads(expanded(path).read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            raise LensError(f"cannot read {path}: {error}") from error
        if ("rank" in frame) != (paths is not None):
            advice = "only scores; say how many to take, as in paths=200" if paths is None else "a circuit; drop paths="
            raise LensError(f"{path} holds {advice}")
        if paths is not None:
            check_range("paths", paths, 1, len(frame))
        return replace(cls.from_frame(frame.iloc[:paths]), _json_shape=shape)

    def encode(self) -> bytes:
        """The bytes that `save` writes."""
        details: dict[str, Any] = {
            "paths": self._frame.to_dict("list"),
            "positions": self.positions,
            "positions_guessed": self._positions_guessed,
            "json_shape": self._json_shape,
        }
        if self.search is None:
            return encode_arrays("circuit", {}, details)
        found = self.search
        details["search"] = {"graph": asdict(found.graph), "metric": found.metric, "curve": found.curve.to_dict("list")}
        return encode_arrays("circuit", {name: getattr(found, name) for name in _ARRAYS}, details)

    def save(self, path: str | Path) -> None:
        """Write one file, which `ll.load` opens.

        >>> circuit.save("circuit.safetensors")
        """
        write_atomically(path, self.encode())

    @classmethod
    def load(cls, path: str | Path) -> "Circuit":
        """Open a file that `save` wrote. `ll.load(path)` does the same."""
        arrays, details = load_arrays(path, "circuit")
        positions = None if details["positions"] is None else tuple(details["positions"])
        search = None
        if saved := details.get("search"):
            places = saved["graph"]["places"]
            graph = Graph(**saved["graph"] | {"places": None if places is None else tuple(places)})
            search = Search(graph, saved["metric"], curve=pd.DataFrame(saved["curve"]), **arrays)
        frame = pd.DataFrame(details["paths"])
        return cls(frame, positions, search, details.get("positions_guessed", False), details.get("json_shape"))


def _tidy_parts(frame: pd.DataFrame, column: str) -> pd.Series:
    """The names as we spell them, whatever their letter case."""
    if column not in frame:
        raise LensError(f"a circuit's frame needs a column {column!r}")
    pattern, examples = _NAMES[column]
    names = frame[column].astype(str).str.strip().str.upper()
    names = names.replace({"EMBED": "embed", "LOGITS": "logits"})
    names = names.map(lambda name: re.sub(r"\.[QKV]$", lambda match: match[0].lower(), name), na_action="ignore")
    for row, name in enumerate(names):
        if not isinstance(name, str) or not pattern.fullmatch(name):
            raise LensError(f"row {row}: a {column} is named like {examples}, not {frame[column].iloc[row]!r}")
    return names


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Shown):
    """Two circuits' paths, with a column `in` that says "both", "first" or "second".

    >>> circuit.compare(other_circuit).to_frame().query("`in` == 'both'")
    """

    _frame: pd.DataFrame

    @property
    def overlap(self) -> float:
        """The shared paths, as a share of those in either circuit."""
        return float((self._frame["in"] == "both").mean()) if len(self._frame) else 1.0

    def to_frame(self) -> pd.DataFrame:
        """A row for each path of either circuit."""
        return self._frame.copy()

    def _preview(self) -> tuple[str, pd.DataFrame]:
        counts = self._frame["in"].value_counts().reindex(["both", "first", "second"], fill_value=0)
        return f"The circuits share {self.overlap:.0%} of their paths", counts.rename("paths").reset_index()
